"""A dataset's files: its folder, manifest, parts and sidecars."""

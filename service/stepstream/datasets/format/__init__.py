"""A dataset's files: its folder, manifest, parts, sidecars and journals."""

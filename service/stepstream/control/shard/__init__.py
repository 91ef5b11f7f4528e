"""A replay shard as a server."""

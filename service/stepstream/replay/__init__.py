"""A replay shard and its parts, as plain objects. Neither Ray nor JAX is imported here."""

"""Where a shard keeps steps: the ring, its memory, and the finished episodes."""

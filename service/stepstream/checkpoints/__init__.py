"""Checkpoints on disk, and the weights in them."""

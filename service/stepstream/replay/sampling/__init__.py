"""Choosing windows of a ring, and gathering them into batches."""

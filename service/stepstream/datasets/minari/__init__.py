"""Import from Minari, and export to it."""

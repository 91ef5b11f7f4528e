"""Typed calls between processes, and the sockets that carry them on one node."""

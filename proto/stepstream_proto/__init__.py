"""What crosses a process boundary: records, specs, chunks and their codec. NumPy and msgpack only."""

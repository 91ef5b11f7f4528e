"""The examples' scores over several seeds."""

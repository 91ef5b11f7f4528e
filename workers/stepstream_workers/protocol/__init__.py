"""The protocol that every JAX environment follows here, and the changing of its settings."""

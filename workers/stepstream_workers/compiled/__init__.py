"""The source of a JAX environment: lane rules, the scan over them, and the copy to the host."""

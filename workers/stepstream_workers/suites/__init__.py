"""Adapters for suites of JAX environments. Each module has `make(name, **kwargs)` and `names()`."""

"""Adapters for suites of environments.

A suite's module imports that suite, and has `make(name, **kwargs)`, `names()` and a subclass of `Adapter`.
Those of host environments, `gymnasium`, `ale` and `envpool`, return Gymnasium's objects, and need no adapter.
A module whose name begins with a suite's holds a part of that adapter. The others hold what adapters share.
"""

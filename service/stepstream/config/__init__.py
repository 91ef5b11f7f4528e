"""A run's settings: their schema, and loading them from a file, a dict and overrides. No Ray, no JAX.

`parse` reads text, `merge` lays overrides over it, Pydantic validates the result by `schema` and `values`,
and `checks` has the rules that span keys. `load` runs them in that order.
"""

from stepstream.config.load import ConfigSource, Overrides, load_config
from stepstream.config.schema import Config

__all__ = ["Config", "ConfigSource", "Overrides", "load_config"]

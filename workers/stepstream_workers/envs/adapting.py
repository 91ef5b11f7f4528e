"""From the objects that a user's code returns to Environments, by way of their suite's adapter if need be."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Mapping
from typing import TypeGuard

from stepstream_proto.pytrees import EnvParams
from stepstream_workers.envs.hosted import copies_of, is_host
from stepstream_workers.loading import ids
from stepstream_workers.loading.ids import takes
from stepstream_workers.loading.job import JobError
from stepstream_workers.loading.versions import check_version, package_name, package_of
from stepstream_workers.protocol.environment import Environment, as_environment, merging_like, missing_fields
from stepstream_workers.suites import adapter as adapters
from stepstream_workers.suites.layers import suite_of

_INHERITED = "render", "optional_info", "optional_params", "impl"
_RESET_ARGUMENTS, _STEP_ARGUMENTS = 3, 5  # of the protocol


def adapt(env: object, params: EnvParams = None) -> Environment:
    """A suite's own environment, wrapped or not, as an Environment.

    Every wrapper runs, but for the suite's own that only batch or reset. One that would make steps inexact is
    refused by name. `env` is not changed.

    Args:
        env: An object of gymnax, Brax, Jumanji, Craftax, navix, xminigrid, Myriad, MuJoCo Playground, JaxMARL
            or pgx; or an `(env, params)` pair, as `gymnax.make` returns. Or a `gymnasium.Env`, of which each
            lane gets a deep copy.
        params: The suite's own params, by the table below. A time limit among them is static, and the
            other fields can be published.

    Raises:
        ValueError: If `env` is no environment, or one of its wrappers is refused.

    | Suite | `params` | Time limit |
    | --- | --- | --- |
    | gymnax, Craftax | Its `EnvParams`; by default `env.default_params` | That of `params` |
    | xminigrid | Its `EnvParams`, required | That of `params` |
    | Myriad | Its params; by default `env.params` | `env.config.max_steps` |
    | Brax | None, or a dict of physical params | An `EpisodeWrapper`'s, else 1,000 |
    | Playground | None, a dict of the model's fields, or a domain randomiser | That, else `episode_length` |
    | JaxMARL, Jumanji, navix | None | The environment's |
    | pgx | None | None |

    Example:
        ```python
        env, params = gymnax.make("Breakout-MinAtar")
        adapted = adapt(LogWrapper(env), params)
        ```
    """
    if is_host(env):
        return copies_of(env).environment()
    if _is_pair(env):
        return adapt(env[0], env[1] if params is None else params)
    suite = suite_of(env)
    if suite is None or (suite != "myriad" and _follows_protocol(env)):
        read = as_environment(env, "the argument")
        return read if params is None else read._replace(params=params)
    check_version(suite)
    importlib.import_module(f"stepstream_workers.suites.{suite}")
    return adapters.ADAPTERS[suite](env, params).environment()


def read_environment(returned: object, origin: str) -> Environment:
    """What a factory returned, as an Environment. One that follows the protocol is taken as it is."""
    env = returned[0] if _is_pair(returned) else returned
    if not _follows_protocol(env) and suite_of(env) is not None:
        return adapt(returned)
    return as_environment(returned, origin)


def apply_wrapper(wrapper: ids.Id, env: Environment, kwargs: Mapping[str, object]) -> Environment:
    """Wraps `env`; or for a wrapper of a suite's kind, the suite's object that `env` adapts."""
    own = ids.load(wrapper, "function")
    if not _is_for_suites(own):
        wrapped = ids.call(wrapper, env, kwargs=kwargs)
        if not _is_for_suites(type(wrapped)):
            return _inheriting(
                as_environment(wrapped, f"what the wrapper {ids.describe(wrapper)} returned"), env
            )
    adapter = adapters.adapter_of(env)
    if adapter is None or adapter.suite == "myriad":
        raise JobError(
            f"the wrapper {ids.describe(wrapper)} is the wrong kind: it wraps a suite's own object, and is "
            "given a stepstream Environment. Use it on an environment of its suite, ahead of any wrapper "
            "that is a function (env) -> env"
        )
    theirs = _suites_of(own)
    if theirs and not {adapter.suite, *adapter.borrows_from}.intersection(theirs):
        raise JobError(
            f"the wrapper {ids.describe(wrapper)} is the wrong kind: it is for {theirs[0]}, "
            f"and the environment is {adapter.suite}'s"
        )
    outer = adapter.rewrapped(ids.call(wrapper, adapter.env, kwargs=kwargs))
    return outer.environment()._replace(
        config=env.config if outer.config == adapter.config else outer.config,  # it may bring a time limit
        params=env.params,
        sample_params_fn=env.sample_params_fn,
    )


def tells_wrappers_the_limit(env: Environment) -> bool:
    """Whether a suite's wrappers, such as LogWrapper, need `config.max_steps` to see a truncation."""
    adapter = adapters.adapter_of(env)
    return adapter is not None and bool(adapter.layers) and not adapter.limit_shapes_reward


def _inheriting(outer: Environment, inner: Environment) -> Environment:
    """Gives back the optional fields that a wrapper lost by making its Environment from scratch."""
    lost = [name for name in _INHERITED if getattr(outer, name) is Environment._field_defaults[name]]
    return merging_like(inner, outer._replace(**{name: getattr(inner, name) for name in lost}))


def _is_pair(value: object) -> TypeGuard[tuple[object, EnvParams]]:
    return type(value) is tuple and len(value) == 2


def _follows_protocol(env: object) -> bool:
    return not missing_fields(env) and takes(as_environment(env).step, _STEP_ARGUMENTS)


def _is_for_suites(wrapper: object) -> bool:
    """Whether it comes from a suite, or is a class whose `reset` or `step` cannot be the protocol's."""
    methods = {"reset": _RESET_ARGUMENTS, "step": _STEP_ARGUMENTS}
    for name, count in methods.items() if inspect.isclass(wrapper) else ():
        method = getattr(wrapper, name, None)
        is_static = isinstance(inspect.getattr_static(wrapper, name, None), staticmethod | classmethod)
        if callable(method) and not takes(method, count if is_static else count + 1):
            return True
    return bool(_suites_of(wrapper))


def _suites_of(wrapper: object) -> list[str]:
    """The suites that define a function, or a class or its bases. Myriad's wrappers follow the protocol."""
    definitions = getattr(wrapper, "__mro__", [wrapper])
    suites = {package_name(suite): suite for suite in ids.SUITES if suite != "myriad"}
    return [suites[package] for package in map(package_of, definitions) if package in suites]

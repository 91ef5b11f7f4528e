"""The environment protocol."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any, NamedTuple

import jax

from stepstream_workers.loading.job import JobError

StepResult = tuple[Any, Any, Any, Any, dict[str, Any]]  # obs, state, reward, done, info


class Environment(NamedTuple):
    """One environment, as pure functions. `step` never resets; the caller does.

    Attributes:
        config: Static settings. `config.max_steps` is the time limit.
        params: A pytree of numbers, or None. It is traced, so it can change without a recompile.
        get_action_space: `(config) -> space`.
        get_obs_shape: `(config) -> shape`, or a pytree of shapes.
        reset: `(key, params, config) -> (obs, state)`.
        step: `(key, state, action, params, config) -> (obs, state, reward, done, info)`.
        sample_params_fn: Optional, for domain randomisation: `(key, params) -> params` or `(key) -> params`.
        render: Optional, for `stepstream play`: `(state, params, config) -> uint8[height, width, 3]`.
        optional_info: The entries of `info` that are stored with each step only if `env.info` names them.
            It is read after `step` has been traced.
        optional_params: What replaces a `params` of None when `env.randomize` is set.
    """

    config: Any
    params: Any
    get_action_space: Callable[[Any], Any]
    get_obs_shape: Callable[[Any], Any]
    reset: Callable[[Any, Any, Any], tuple[Any, Any]]
    step: Callable[[Any, Any, Any, Any, Any], StepResult]
    sample_params_fn: Callable[..., Any] | None = None
    render: Callable[[Any, Any, Any], Any] | None = None
    optional_info: Container[str] = ()
    optional_params: Any = None


_REQUIRED = Environment._fields[:6]
_OPTIONAL = Environment._fields[6:]


def as_environment(env: Any, origin: str = "the argument") -> Environment:
    """Reads any object that has an Environment's fields. `origin` says in an error where it came from."""
    if isinstance(env, Environment):
        return env
    if missing := missing_fields(env):
        found = "None" if env is None else f"a {type(env).__name__} without {', '.join(missing)}"
        raise JobError(
            f"{origin} is {found}, not an environment; "
            f"make one with stepstream.envs.Environment({', '.join(_REQUIRED)})"
        )
    fields = {name: getattr(env, name) for name in _REQUIRED}
    optional = {name: getattr(env, name) for name in _OPTIONAL if hasattr(env, name)}
    return Environment(**fields, **optional)


def missing_fields(env: Any) -> list[str]:
    """Those that `env` would need to be read as an Environment."""
    return [name for name in _REQUIRED if not hasattr(env, name)]


def unpack(function: str, result: Any, names: str) -> tuple[Any, ...]:
    """What a user's function returned, if that is one value for each of the comma-separated `names`."""
    if not isinstance(result, tuple | list) or len(result) != names.count(",") + 1:
        got = f"{len(result)} values" if isinstance(result, tuple | list) else "one value"
        raise JobError(f"{function} returned {got}; it must return ({names})")
    return tuple(result)


def with_true_obs_shape(env: Environment) -> Environment:
    """Makes `get_obs_shape` report what `reset` returns. It traces `reset` and computes nothing."""

    def get_obs_shape(config: Any) -> Any:
        obs = jax.eval_shape(lambda: env.reset(jax.random.PRNGKey(0), env.params, config)[0])
        return jax.tree.map(lambda leaf: tuple(leaf.shape), obs)

    return env._replace(get_obs_shape=get_obs_shape)

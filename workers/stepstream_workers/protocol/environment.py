"""The environment protocol."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import Action, EnvParams, EnvState, Observation
from stepstream_proto.spaces import Space, as_space
from stepstream_proto.tree import Tree
from stepstream_workers.loading.ids import SUITES
from stepstream_workers.loading.job import JobError, as_job_error

StepResult = tuple[Observation, EnvState, jax.Array, jax.Array, dict[str, Tree]]
"""What `step` returns: `(obs, state, reward, done, info)`."""
State = TypeVar("State")


class Environment(NamedTuple):
    """One environment, as pure functions. `step` never resets; the caller does.

    Attributes:
        config: Static settings, in any object. `config.max_steps` is the time limit.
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
        n_agents: How many agents play. An observation's leaf that begins with an axis of that length has a
            row for each, which stacking must keep apart.
        takes_turns: Whether each observation is one agent's view, so that frames cannot be stacked.
        merge_reset: Optional: `(done, fresh, state) -> state`, one lane's state for its next step. `fresh` is
            from `reset`. Where `done` is false it must give `state`. By default, `done` selects every leaf.
        impl: Optional: the name of the simulator that computes its steps, which a resume cannot change.
            `warp` is MuJoCo Warp, for which `pure` does not unroll its loop on a GPU.

    Example:
        ```python
        def reset(key, params, config):
            x = jax.random.uniform(key, (1,))
            return x, x


        def step(key, x, action, params, config):
            x = x + jnp.where(action == 1, params["stride"], -params["stride"])
            return x, x, x[0], jnp.abs(x[0]) > 2, {}


        Environment(None, {"stride": 0.1}, lambda _: Discrete(2), lambda _: (1,), reset, step)
        ```
    """

    config: Any
    params: EnvParams
    get_action_space: Callable[[Any], Any]
    get_obs_shape: Callable[[Any], Tree]
    reset: Callable[[jax.Array, EnvParams, Any], tuple[Observation, EnvState]]
    step: Callable[[jax.Array, EnvState, Action, EnvParams, Any], StepResult]
    sample_params_fn: Callable[..., EnvParams] | None = None
    render: Callable[[EnvState, EnvParams, Any], Array] | None = None
    optional_info: Container[str] = ()
    optional_params: EnvParams = None
    n_agents: int = 1
    takes_turns: bool = False
    merge_reset: Callable[[jax.Array, EnvState, EnvState], EnvState] | None = None
    impl: str | None = None

    def __hash__(self) -> int:
        """By its functions, so that it can be a static argument of `jit` whatever its other fields hold."""
        return hash((self.reset, self.step))


_REQUIRED = Environment._fields[:6]


def read_space(space: object) -> Space:
    """`as_space`, for a space that the user's code returned."""
    with as_job_error():
        return as_space(space)


def as_environment(env: object, origin: str = "the argument") -> Environment:
    """Reads any object that has an Environment's fields. `origin` says in an error where it came from."""
    if isinstance(env, Environment):
        return env
    if missing := missing_fields(env):
        found = "None" if env is None else f"a {type(env).__name__} without {', '.join(missing)}"
        raise JobError(
            f"{origin} is {found}, not an environment; "
            f"make one with stepstream.envs.Environment({', '.join(_REQUIRED)}), "
            f"or give an environment of one of: {', '.join(SUITES)}"
        )
    names = set(Environment._fields) - {"impl"}  # a common name, which an object may use for anything
    return Environment(**{name: getattr(env, name) for name in names if hasattr(env, name)})


def missing_fields(env: object) -> list[str]:
    """The fields that `env` would need to be read as an Environment."""
    return [name for name in _REQUIRED if not hasattr(env, name)]


def unpack(function: str, result: object, names: str) -> tuple[Tree, ...]:
    """What a user's function returned, if that is one value for each of the comma-separated `names`."""
    if not isinstance(result, tuple | list) or len(result) != names.count(",") + 1:
        got = f"{len(result)} values" if isinstance(result, tuple | list) else "one value"
        raise JobError(f"{function} returned {got}; it must return ({names})")
    return tuple(result)


def first_shapes(env: Environment) -> Tree:
    """The shapes and dtypes of the observation and the state that `reset` returns."""
    return jax.eval_shape(lambda: env.reset(jax.random.PRNGKey(0), env.params, env.config))


def with_true_obs_shape(env: Environment) -> Environment:
    """Makes `get_obs_shape` report what `reset` returns. It traces `reset` and computes nothing."""

    def get_obs_shape(config: object) -> Tree:
        obs = first_shapes(env._replace(config=config))[0]
        return jax.tree.map(lambda leaf: tuple(leaf.shape), obs)

    return env._replace(get_obs_shape=get_obs_shape)


def merging_like(inner: Environment, outer: Environment) -> Environment:
    """A wrapper's environment, which applies `inner.merge_reset` to that part of its own state."""
    merge = inner.merge_reset
    if merge is None or outer.merge_reset not in (None, merge):
        return outer
    wanted, whole = first_shapes(inner)[1], first_shapes(outer)[1]

    def is_inner(node: Tree) -> bool:
        return form_of(node) == form_of(wanted)

    if sum(map(is_inner, jax.tree.leaves(whole, is_inner))) != 1:
        raise JobError(
            "the environment has a merge_reset, but its state cannot be told from the rest of a wrapper's; "
            "give the wrapper's Environment a merge_reset of its own"
        )

    def merge_reset(done: jax.Array, fresh: EnvState, state: EnvState) -> EnvState:
        def part(new: Tree, old: Tree) -> Tree:
            return merge(done, new, old) if is_inner(old) else jax.lax.select(done, new, old)

        return jax.tree.map(part, fresh, state, is_leaf=is_inner)

    return outer._replace(merge_reset=merge_reset)


def find_state(state: EnvState, cls: type[State]) -> State:
    """The first `cls` in `state`, which wrappers may have put inside states of their own."""
    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, cls)):
        if isinstance(node, cls):
            return node
    raise JobError(
        f"a wrapper's state, a {type(state).__name__}, does not hold the environment's {cls.__name__}; "
        "keep that in it, or give the wrapped environment a `render` of its own"
    )


def form_of(values: Tree) -> tuple[object, list[tuple[int, ...]]]:
    """A tree's structure and the shapes of its leaves, for comparing."""
    leaves, structure = jax.tree.flatten(values)
    return structure, [np.shape(leaf) for leaf in leaves]

"""From ids to environments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from stepstream_proto.pytrees import EnvParams
from stepstream_proto.tree import check_finite
from stepstream_workers.envs.adapting import apply_wrapper, read_environment, tells_wrappers_the_limit
from stepstream_workers.envs.hosted import HostEnv, Spare, host_of, is_host, least_size
from stepstream_workers.envs.wrappers import as_frame, make_array_obs_env
from stepstream_workers.loading import ids
from stepstream_workers.loading.ids import Id
from stepstream_workers.loading.job import Job, JobError, as_job_error
from stepstream_workers.protocol.environment import Environment, form_of, read_space
from stepstream_workers.protocol.settings import with_max_steps

Randomizer = Callable[[jax.Array, EnvParams], EnvParams]


def make_env(id: Id = "cartpole-control", **kwargs: object) -> Environment:
    """The environment that an id names.

    Args:
        id: A built-in or registered name, `suite/name`, `module:function`, `path/file.py:function`, or the
            function itself.
        **kwargs: The factory's arguments, as in `env.kwargs`.

    Raises:
        ValueError: If the id or an argument is unknown, or the factory returns no environment.

    Example:
        ```python
        env = make_env("cartpole-control", max_steps=200)
        obs, state = env.reset(jax.random.key(0), env.params, env.config)
        ```
    """
    return _make(id, kwargs)


def list_envs() -> dict[str, list[str]]:
    """Every id that needs no code from the user, under "built-in" or an installed suite's name.

    It imports each installed suite, which takes seconds.
    """
    installed = filter(ids.is_installed, ids.SUITES)
    return {"built-in": ids.env_names()} | {suite: ids.suite_ids(suite) for suite in installed}


def build_env(
    id: Id,
    kwargs: Mapping[str, object] | None = None,
    obs_to_array: Id | None = None,
    wrappers: Sequence[tuple[Id, Mapping[str, object]]] = (),
    *,
    max_episode_steps: int | None = None,
    randomized: bool = False,
    info: tuple[str, ...] | None = None,
) -> Environment:
    """The environment that a worker runs, before stacking.

    Its observations are arrays or pytrees of them, its action space is one of stepstream's, and its params
    can be traced. A `max_episode_steps` above `config.max_steps` replaces it, so that the environment does
    not end the episode first; a lower one is left to the caller. If it is `randomized`, an environment that
    has no params gets its `optional_params`. A host environment is played until it has shown that `info`.
    """
    env = _make(id, kwargs or {})
    if (host := host_of(env)) is not None:
        if randomized:
            raise JobError(
                f"env.randomize draws a JAX environment's params, and {host.name} is a host environment; "
                "draw them in its `reset`, or in a wrapper's"
            )
        return host.with_settings(wrappers, obs_to_array, max_episode_steps, info).environment()
    env = _limited(env, max_episode_steps)
    for wrapper, wrapper_kwargs in wrappers:
        env = apply_wrapper(wrapper, env, wrapper_kwargs)
        if tells_wrappers_the_limit(env):
            env = _limited(env, max_episode_steps)
    if randomized and env.params is None:
        env = env._replace(params=env.optional_params)
    _check_params(env.params, ids.describe(id))
    env = make_array_obs_env(env, as_frame if obs_to_array is None else ids.load(obs_to_array, "function"))
    return env._replace(get_action_space=lambda config: read_space(env.get_action_space(config)))


def env_of(job: Job) -> Environment:
    """`build_env` with a job's settings. Playground's default `impl` is that of the run that it resumes."""
    kwargs = job.env_kwargs
    if job.resumed_spec and isinstance(job.env, str) and job.env.startswith("playground/"):
        kwargs = {"impl": job.resumed_spec.get("impl", "jax"), **kwargs}
    return build_env(
        job.env,
        kwargs,
        job.obs_to_array,
        job.wrappers,
        max_episode_steps=job.max_episode_steps,
        randomized=bool(job.randomize),
        info=job.info,
    )


def build_randomizer(env_id: Id, randomize: Id | bool | None, env: Environment) -> Randomizer | None:
    """A `(key, params) -> params` that keeps the structure, shapes and dtypes of `params`.

    `randomize=True` takes the `sample_params_fn` of `env`, the built environment.
    """
    if randomize is None or randomize is False:
        return None
    if randomize is True:
        sample = env.sample_params_fn
        name = f"the sample_params_fn of {ids.describe(env_id)}"
        if sample is None:
            raise JobError(
                f"randomize is true, but {ids.describe(env_id)} has no sample_params_fn; "
                "set randomize to the id of a function (key, params) -> params"
            )
    else:
        sample, name = ids.load(randomize, "function"), ids.describe(randomize)
    takes_params = _takes_params(sample)

    def randomizer(key: jax.Array, params: EnvParams) -> EnvParams:
        drawn = sample(key, params) if takes_params else sample(key)
        if form_of(drawn) != form_of(params):
            raise JobError(
                f"{name} returned the shapes {jax.tree.map(np.shape, drawn)}, but the environment's params "
                f"have {jax.tree.map(np.shape, params)}; return the same tree with the same shapes"
            )
        return jax.tree_util.tree_map_with_path(lambda *leaf: _like(name, *leaf), drawn, params)

    return randomizer


def _make(id: Id, kwargs: Mapping[str, object]) -> Environment:
    made = ids.call(id, kwargs={**kwargs, **least_size(id, kwargs)})
    if is_host(made):
        return HostEnv(id, kwargs, spare=Spare([made])).environment()
    return read_environment(made, f"what {ids.describe(id)} returned")


def _limited(env: Environment, max_episode_steps: int | None) -> Environment:
    """The environment with `config.max_steps` replaced, if it must know of the limit."""
    limit = getattr(env.config, "max_steps", None)
    if max_episode_steps is None or limit is None:
        return env
    if max_episode_steps > limit or tells_wrappers_the_limit(env):
        return env._replace(config=with_max_steps(env.config, max_episode_steps))
    return env


def _check_params(params: EnvParams, name: str) -> None:
    with as_job_error():
        check_finite(params, f"{name}: params")
    for path, leaf in jax.tree_util.tree_leaves_with_path(params):
        if not isinstance(leaf, jax.Array) and not (
            isinstance(leaf, int | float | np.ndarray | np.generic) and np.asarray(leaf).dtype.kind in "biuf"
        ):
            raise JobError(
                f"{name}: params{jax.tree_util.keystr(path)} is a {type(leaf).__name__}, which JAX cannot "
                "trace; make params a dict or NamedTuple of numbers and arrays, and move the rest to config"
            )


def _takes_params(sample: Callable[..., EnvParams]) -> bool:
    """Whether a randomiser is `(key, params)`, and neither `(key)` nor `(key, scale=0.1)`."""
    parameters = list(inspect.signature(sample).parameters.values())
    if len(parameters) < 2 or parameters[1].kind in (parameters[1].KEYWORD_ONLY, parameters[1].VAR_KEYWORD):
        return False
    return parameters[1].default is inspect.Parameter.empty or parameters[1].name == "params"


def _like(name: str, path: tuple[object, ...], drawn: jax.Array, given: jax.Array) -> jax.Array:
    dtype = jnp.result_type(given)
    if jnp.issubdtype(jnp.result_type(drawn), jnp.floating) and not jnp.issubdtype(dtype, jnp.floating):
        raise JobError(
            f"{name} drew a float for params{jax.tree_util.keystr(path)}, which is {dtype}; "
            "make that param a float (1.0, not 1), or draw a whole number"
        )
    return jnp.asarray(drawn, dtype)

"""Host environments: those of Gymnasium's kind, which run outside JAX and hold their own state.

One appears as an Environment that gives its spaces and a first observation, which is all that a policy's
factory needs. Its `step` is a HostEnv, the recipe from which a worker makes the real ones.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeAlias

import jax

from stepstream_proto.tree import Tree
from stepstream_workers.loading import ids
from stepstream_workers.loading.job import Job, JobError
from stepstream_workers.protocol.environment import Environment, with_true_obs_shape

if TYPE_CHECKING:
    import gymnasium

    from stepstream_workers.simulators.sample import Sample

GymEnv: TypeAlias = "gymnasium.Env | gymnasium.vector.VectorEnv"
SIZE = "num_envs"
"""A factory that has this parameter is told how many lanes to make."""
_LIMIT = "max_episode_steps"
_MOST_UNASKED = 32


class HostConfig(NamedTuple):
    """A host environment's `config`."""

    max_steps: int | None = None
    """`env.max_episode_steps`. The environment may have a limit of its own."""


@dataclasses.dataclass(frozen=True, eq=False)
class HostEnv:
    """How to make a host environment, and how to read what it returns."""

    factory: ids.Id
    kwargs: Mapping[str, object] = dataclasses.field(default_factory=dict)
    wrappers: tuple[tuple[ids.Id, Mapping[str, object]], ...] = ()
    obs_to_array: ids.Id | None = None
    max_steps: int | None = None
    info: tuple[str, ...] | None = None
    spare: list[GymEnv] = dataclasses.field(default_factory=list, repr=False)
    """What the factory has already returned, as a Spare, if anything: enough for taking the sample."""

    @property
    def name(self) -> str:
        return ids.describe(self.factory)

    @property
    def convert(self) -> Callable[[Tree], Tree] | None:
        """`obs_to_array`, loaded."""
        return None if self.obs_to_array is None else ids.load(self.obs_to_array, "function")

    def takes(self, parameter: str) -> bool:
        """Whether the factory has that parameter, and the user has left it open."""
        return parameter not in self.kwargs and parameter in _parameters(self.factory)

    def with_settings(
        self,
        wrappers: Sequence[tuple[ids.Id, Mapping[str, object]]],
        obs_to_array: ids.Id | None,
        max_steps: int | None,
        info: tuple[str, ...] | None,
    ) -> HostEnv:
        """A copy with a config's `env` settings. It replaces a registered limit, and only lowers another."""
        kwargs = self.kwargs
        if (
            max_steps is not None
            and self.takes(_LIMIT)
            and str(self.factory).startswith(("envpool/", "gymnasium/"))
        ):
            kwargs = {**kwargs, _LIMIT: max_steps}
        return dataclasses.replace(
            self,
            kwargs=kwargs,
            wrappers=(*self.wrappers, *wrappers),
            obs_to_array=obs_to_array or self.obs_to_array,
            max_steps=max_steps or self.max_steps,
            info=info or self.info,
        )

    def make(self, lanes: int) -> GymEnv:
        """A new `gymnasium.Env`, or a `VectorEnv`, which has that many lanes if the factory can be told."""
        size = {SIZE: lanes} if self.takes(SIZE) else {}
        return self._wrapped(ids.call(self.factory, kwargs={**self.kwargs, **size}))

    @functools.cached_property
    def sample(self) -> Sample:
        """What a copy showed in its first steps. That copy is closed, so no lane bears a trace of it."""
        from stepstream_workers.simulators.sample import Sample  # imports Gymnasium
        from stepstream_workers.simulators.vectors import close

        env = self._wrapped(self.spare.pop()) if self.spare else self.make(1)
        try:
            return Sample(
                env,
                self.name,
                self.convert,
                self.info or (),
                has_limit=self.max_steps is not None,
                takes_size=self.takes(SIZE),
            )
        finally:
            close(env)

    def environment(self) -> Environment:
        """The Environment that stands for it."""

        def reset(key: jax.Array, params: None, config: HostConfig) -> tuple[Tree, None]:
            return jax.tree.map(jax.numpy.asarray, self.sample.frame), None

        config, spaces = HostConfig(self.max_steps), lambda config: self.sample.space
        return with_true_obs_shape(Environment(config, None, spaces, lambda config: None, reset, self))

    def __call__(self, *_: object) -> NoReturn:
        raise JobError(
            f"{self.name} is a host environment, so it has no `step` for JAX to trace. Workers step it; to "
            "change it, use Gymnasium's wrappers, and to step it yourself, Gymnasium's own API"
        )

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)} | {"spare": []}

    def _wrapped(self, env: GymEnv) -> GymEnv:
        from stepstream_workers.simulators.wrappers import with_true_totals  # imports Gymnasium

        with contextlib.ExitStack() as on_failure:
            on_failure.callback(env.close)
            for wrapper, kwargs in self.wrappers:
                _check_kind(wrapper, env)
                if not is_host(env := ids.call(wrapper, env, kwargs=kwargs)):
                    raise JobError(
                        f"the wrapper {ids.describe(wrapper)} returned a {type(env).__name__}; {self.name} "
                        "is a host environment, so it must return a gymnasium.Env or VectorEnv"
                    )
            on_failure.pop_all()
        return with_true_totals(env, self.max_steps)


class Spare(list[GymEnv]):
    """Environments that recipes share, and that are closed once none is left to take them."""

    def __del__(self) -> None:
        for env in self:
            env.close()


def is_host(env: object) -> bool:
    """Whether it is a `gymnasium.Env` or a `VectorEnv`."""
    gymnasium = sys.modules.get("gymnasium")
    return gymnasium is not None and isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv)


def host_of(env: Environment) -> HostEnv | None:
    """The recipe behind a host environment, or None for a JAX one."""
    return env.step if isinstance(env.step, HostEnv) else None


def check_asked_for(env: Environment, job: Job) -> None:
    """Refuses to make as many simulators as the default has lanes of a JAX environment."""
    if (host := host_of(env)) and job.envs_is_default and job.envs > _MOST_UNASKED and not job.is_eval:
        raise JobError(
            f"{host.name} is a host environment, and the default of workers.envs={job.envs} would make that "
            "many simulators in each worker; set workers.envs, for example to 32"
        )


def copies_of(env: GymEnv) -> HostEnv:
    """The recipe for an object that is made already: each lane gets a deep copy."""

    def factory() -> GymEnv:
        return copy.deepcopy(env)

    factory.__qualname__ = type(env.unwrapped).__name__
    return HostEnv(factory)


def least_size(factory: ids.Id, kwargs: Mapping[str, object]) -> dict[str, int]:
    """The argument without which a factory of vector environments cannot be called."""
    size = _parameters(factory).get(SIZE)
    return {SIZE: 1} if size is not None and size.default is size.empty and SIZE not in kwargs else {}


def _parameters(factory: ids.Id) -> Mapping[str, inspect.Parameter]:
    signature = ids.signature_of(ids.load(factory))
    return signature.parameters if signature else {}


def _check_kind(wrapper: ids.Id, env: GymEnv) -> None:
    gymnasium, kind = sys.modules["gymnasium"], ids.load(wrapper, "function")
    is_vector = isinstance(env, gymnasium.vector.VectorEnv)
    if inspect.isclass(kind) and issubclass(kind, gymnasium.Env if is_vector else gymnasium.vector.VectorEnv):
        given, where = ("a VectorEnv", ".vector") if is_vector else ("a single Env", "")
        raise JobError(
            f"the wrapper {ids.describe(wrapper)} is the wrong kind for {given}; "
            f"use one of the kind that gymnasium.wrappers{where} has"
        )

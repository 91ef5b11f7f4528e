"""Every key, with its type and its default. Rules that span keys are in `checks`."""

import inspect
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from stepstream.config import values
from stepstream.config.containers import overlay
from stepstream.config.plain import plain
from stepstream.config.values import Choice, Count, Duration, Flag, Id, Natural, Nullable, Real, Whole
from stepstream_proto.step_ids import MAX_WORKERS

EpisodeSteps = Annotated[Whole, Field(ge=1, le=2**31 - 1)]
Interval = Annotated[Duration, Field(gt=0)]
_DEFAULTS = Field(default={}, validate_default=True)
"""A section's default. Its parent validates it, so only one validator is ever built."""


class Section(BaseModel):
    """A frozen group of keys that refuses unknown ones."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def sections(cls) -> dict[str, type["Section"]]:
        """The sections inside this one, by key. `env.wrappers` holds a list of its section."""
        return {
            name: each
            for name, field in cls.model_fields.items()
            for each in typing.get_args(field.annotation) or [field.annotation]
            if inspect.isclass(each) and issubclass(each, Section)
        }

    @classmethod
    def all_keys(cls, at: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], type["Section"]]]:
        """Each key in this section or below it, except inside a list, with the section that has it."""
        for name in cls.model_fields:
            yield (*at, name), cls
            if name in cls.sections() and name != "wrappers":
                yield from cls.sections()[name].all_keys((*at, name))


class ShortSection(Section):
    """A section whose first key may be given as a bare value: `env: pendulum-control` sets `env.id`."""


class WrapperConfig(ShortSection):
    """A function that wraps the environment."""

    id: Id
    kwargs: values.Kwargs = {}


class EnvConfig(ShortSection):
    """The environment, and what is stored of it."""

    id: Id = "cartpole-control"
    kwargs: values.Kwargs = {}
    obs_to_array: Nullable[Id] = None
    max_episode_steps: Nullable[EpisodeSteps] = None
    wrappers: tuple[WrapperConfig, ...] = ()
    randomize: values.Randomizer = None
    randomize_on_reset: Flag = False
    info: values.InfoNames = None


class FrameStackConfig(ShortSection):
    """The stacking of frames into observations."""

    n_frames: Nullable[Annotated[Whole, Field(ge=1, le=256)]] = None
    padding: Choice[Literal["zero", "repeat"]] = "zero"
    layout: Choice[Literal["flat", "stacked", "channels"]] = "flat"
    keys: values.LeafNames = None


class PolicyConfig(ShortSection):
    """The policy that workers act with."""

    id: Id = "random"
    kwargs: values.Kwargs = {}
    weights: values.Paths = None


class WorkersConfig(ShortSection):
    """The workers, which step the environment."""

    count: Annotated[Whole, Field(ge=0, le=MAX_WORKERS)] = 2
    max_count: Nullable[Annotated[Whole, Field(ge=1, le=MAX_WORKERS)]] = None
    envs: Count = 1024
    unroll: Count = 128
    gpus: values.GpuShare = "auto"
    max_policy_lag: Nullable[Natural] = None
    reset: Choice[Literal["auto", "ended", "all"]] = "auto"
    max_restarts: Natural = 3
    stall_s: Interval = 600.0


class SequenceConfig(ShortSection):
    """The windows of steps that `sequences()` gives."""

    length: Count
    period: values.CountOrZero = 0  # The length, unless it is given.

    @model_validator(mode="after")
    def _default_period(self) -> Self:
        if not self.period:
            # Left out of the fields set, so that it follows a later override of the length.
            self.__dict__["period"] = self.length
            self.model_fields_set.discard("period")
        return self


class OfflineConfig(ShortSection):
    """A dataset that gives a share of every batch."""

    data: Nullable[values.PathText] = None
    share: values.Share = 0.5


class AddedConfig(ShortSection):
    """The episodes that `add_episodes` puts in a buffer."""

    capacity: values.NotBytes[Count] = 100_000
    share: Nullable[values.Share] = None


class ReplayConfig(Section):
    """How steps are stored and drawn."""

    mode: Choice[Literal["buffer", "queue"]] = "buffer"
    capacity: values.NotBytes[Count] = 1_000_000
    min_size: values.NotBytes[Natural] = 1
    shards: Count = 1
    sampler: Choice[Literal["uniform", "prioritized"]] = "uniform"
    alpha: Annotated[Real, Field(ge=0)] = 0.6
    beta: values.Fraction = 0.4
    beta_final: values.Fraction = 1.0
    beta_steps: Nullable[Count] = None
    n_step: Count = 1
    gamma: values.Fraction = 0.99
    sequence: SequenceConfig | None = None
    samples_per_insert: Nullable[Annotated[Real, Field(gt=0)]] = None
    compress: values.AutoFlag = "auto"
    shared_memory: Flag = True
    lease_s: Annotated[Duration, Field(ge=1)] = 6.0
    prefill: Nullable[values.PathText] = None
    offline: OfflineConfig = _DEFAULTS
    added: AddedConfig = _DEFAULTS


class RecordConfig(ShortSection):
    """The recording of a service's steps."""

    dir: Nullable[values.Folder] = None


class DatasetConfig(Section):
    """The files that `collect` and a recording write."""

    part_steps: Nullable[values.NotBytes[Count]] = None


class EvalConfig(Section):
    """The evaluation of weights. Of its `env`, only the keys that were given count: see `Config.eval_env`."""

    workers: Annotated[Whole, Field(ge=0, le=MAX_WORKERS)] = 0
    envs: Count = 32
    every: Natural = 1
    max_steps: EpisodeSteps = 10_000
    env: EnvConfig = _DEFAULTS


class CheckpointConfig(ShortSection):
    """Where checkpoints are saved, and how often."""

    dir: Nullable[values.Folder] = None
    every_s: Interval = 300.0
    keep: Count = 2


class ClusterConfig(Section):
    """How long to wait for a cluster."""

    start_timeout_s: Interval = 600.0
    autoscale_timeout_s: Annotated[Duration, Field(ge=0)] = 600.0


class Config(Section):
    """A run's settings, frozen, with an attribute for each key of the manual's config page.

    Make one with `load_config`, which also checks ids and the rules that span keys.

    Example:
        ```python
        config = stepstream.load_config("run.yaml", {"workers.count": 4})
        config.replay.gamma
        ```
    """

    name: values.Name | None = None
    backend: Choice[Literal["ray", "inline"]] = "ray"
    seed: Natural = 0
    env: EnvConfig = _DEFAULTS
    frame_stack: FrameStackConfig = _DEFAULTS
    policy: PolicyConfig = _DEFAULTS
    workers: WorkersConfig = _DEFAULTS
    replay: ReplayConfig = _DEFAULTS
    record: RecordConfig = _DEFAULTS
    dataset: DatasetConfig = _DEFAULTS
    eval: EvalConfig = _DEFAULTS
    checkpoint: CheckpointConfig = _DEFAULTS
    cluster: ClusterConfig = _DEFAULTS
    runtime_env: values.RuntimeEnv = {}

    @property
    def eval_env(self) -> EnvConfig:
        """The environment of evaluations: `env`, with the keys of `eval.env` laid over it.

        The `kwargs` of `env` are its factory's arguments, so another `id` does not inherit them.
        """
        given = {key: value for key, value in self.eval.env if key in self.eval.env.model_fields_set}
        if given.get("id", self.env.id) != self.env.id:
            given.setdefault("kwargs", {})
        elif "kwargs" in given:
            given["kwargs"] = overlay(self.env.kwargs, given["kwargs"])
        if given and self.env.info:  # which may name entries that are now absent; a score has them all
            given.setdefault("info", ())
        if given.get("randomize", True) is None:
            given.setdefault("randomize_on_reset", False)
        return self.env.model_copy(update=given)

    @property
    def chunk_steps(self) -> int:
        """Steps in one chunk."""
        return self.workers.envs * self.workers.unroll

    @property
    def slots(self) -> tuple[int, ...]:
        """Each worker's ring size in chunks: the capacity, rounded up, with the rest to lower workers."""
        if not self.workers.count:
            return ()
        each, rest = divmod(-(-self.replay.capacity // self.chunk_steps), self.workers.count)
        return (each + 1,) * rest + (each,) * (self.workers.count - rest)

    @property
    def all_slots(self) -> tuple[int, ...]:
        """`slots`, and a ring like the last for each worker that `scale` may add."""
        slots = self.slots
        return slots + slots[-1:] * ((self.workers.max_count or 0) - len(slots))

    def to_dict(self) -> dict[str, Any]:
        """Data that JSON can hold: functions as `module:qualname`, arrays as lists, the rest as text."""
        data: dict[str, Any] = {key: plain(_fields(value)) for key, value in self}
        given = self.eval.env.model_fields_set
        data["eval"]["env"] = {key: value for key, value in data["eval"]["env"].items() if key in given}
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, object]) -> Self:
        """Rebuilds what `to_dict` gave, without checking ids or touching files."""
        return cls.model_validate(data)


def _fields(value: object) -> object:
    """Sections as dicts. Anything else, the user's own models included, is left as it is."""
    if isinstance(value, Section):
        return {key: _fields(item) for key, item in value}
    return [_fields(item) for item in value] if isinstance(value, tuple) else value

"""Every key, with its default and its own rule. Rules that span keys are in `checks`."""

import enum
import functools
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic import PlainValidator as Rule

from stepstream.config import values
from stepstream.config.values import choice, count, optional, real

Function = str | Callable[..., Any]
Id = Annotated[Function, Rule(values.identifier)]
Kwargs = Annotated[dict[str, Any], Rule(values.keywords)]
Count = Annotated[int, Rule(count(1))]
OptionalCount = Annotated[int | None, Rule(optional(count(1)))]
OptionalPath = Annotated[str | None, Rule(optional(values.path))]
Flag = Annotated[bool, Rule(values.flag)]
Fraction = Annotated[float, Rule(real(0, 1))]
Seconds = Annotated[float, Rule(real(0, above=True))]

MAX_WORKERS = 65_535


class Section(BaseModel):
    """A frozen group of keys that refuses unknown ones."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
    # The key that a bare value stands for: `env: pendulum-control` sets `env.id`.
    main_key: ClassVar[str | None] = None


class WrapperConfig(Section):
    main_key = "id"
    id: Id
    kwargs: Kwargs = {}


class EnvConfig(Section):
    main_key = "id"
    id: Id = "cartpole-control"
    kwargs: Kwargs = {}
    obs_to_array: Annotated[Function | None, Rule(optional(values.identifier))] = None
    max_episode_steps: Annotated[int | None, Rule(optional(count(1, 2**31 - 1)))] = None
    wrappers: tuple[WrapperConfig, ...] = ()
    randomize: Annotated[Literal[True] | Function | None, Rule(optional(values.randomizer))] = None
    randomize_on_reset: Flag = False


class FrameStackConfig(Section):
    main_key = "n_frames"
    n_frames: Annotated[int | None, Rule(optional(count(1, 256)))] = None
    padding: Annotated[Literal["zero", "repeat"], Rule(choice("zero", "repeat"))] = "zero"
    layout: Annotated[Literal["flat", "stacked"], Rule(choice("flat", "stacked"))] = "flat"


class PolicyConfig(Section):
    main_key = "id"
    id: Id = "random"
    kwargs: Kwargs = {}
    weights: OptionalPath = None


class WorkersConfig(Section):
    main_key = "count"
    count: Annotated[int, Rule(values.count(1, MAX_WORKERS))] = 2
    envs: Count = 1024
    unroll: Count = 128
    gpus: Annotated[Literal["auto"] | float, Rule(values.gpus)] = "auto"
    max_policy_lag: Annotated[int | None, Rule(optional(values.count(0)))] = None
    reset: Annotated[Literal["auto", "ended", "all"], Rule(choice("auto", "ended", "all"))] = "auto"
    max_restarts: Annotated[int, Rule(values.count(0))] = 3
    stall_s: Seconds = 600.0


class SequenceConfig(Section):
    main_key = "length"
    length: Count
    period: Annotated[int, Rule(optional(count(1)))] = Field(default=0)  # The length, unless it is given.

    @model_validator(mode="after")
    def _default_period(self) -> Self:
        if not self.period:
            # Left out of the fields set, so that it follows a later override of the length.
            self.__dict__["period"] = self.length
            self.model_fields_set.discard("period")
        return self


class ReplayConfig(Section):
    mode: Annotated[Literal["buffer", "queue"], Rule(choice("buffer", "queue"))] = "buffer"
    capacity: Count = 1_000_000
    min_size: Annotated[int, Rule(count(0))] = 1
    shards: Count = 1
    sampler: Annotated[Literal["uniform", "prioritized"], Rule(choice("uniform", "prioritized"))] = "uniform"
    alpha: Annotated[float, Rule(real(0))] = 0.6
    beta: Fraction = 0.4
    beta_final: Fraction = 1.0
    beta_steps: OptionalCount = None
    n_step: Count = 1
    gamma: Fraction = 0.99
    sequence: SequenceConfig | None = None
    samples_per_insert: Annotated[float | None, Rule(optional(real(0, above=True)))] = None
    shared_memory: Flag = True
    lease_s: Annotated[float, Rule(real(1))] = 6.0
    prefill: OptionalPath = None


class DatasetConfig(Section):
    part_steps: OptionalCount = None


class EvalConfig(Section):
    workers: Annotated[int, Rule(count(0, MAX_WORKERS))] = 0
    envs: Count = 32
    every: Annotated[int, Rule(count(0))] = 1
    max_steps: Annotated[int, Rule(count(1, 2**31 - 1))] = 10_000


class CheckpointConfig(Section):
    main_key = "dir"
    dir: Annotated[str | None, Rule(optional(values.folder))] = None
    every_s: Seconds = 300.0
    keep: Count = 2


class ClusterConfig(Section):
    start_timeout_s: Seconds = 600.0
    autoscale_timeout_s: Annotated[float, Rule(real(0))] = 600.0


class Config(Section):
    """A run's settings. Make one with `load_config`, which also checks ids and the rules that span keys."""

    name: Annotated[str | None, Rule(values.name)] = None
    seed: Annotated[int, Rule(count(0))] = 0
    env: EnvConfig = Field(default_factory=EnvConfig)
    frame_stack: FrameStackConfig = Field(default_factory=FrameStackConfig)
    policy: PolicyConfig = Field(default_factory=PolicyConfig)
    workers: WorkersConfig = Field(default_factory=WorkersConfig)
    replay: ReplayConfig = Field(default_factory=ReplayConfig)
    dataset: DatasetConfig = Field(default_factory=DatasetConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    cluster: ClusterConfig = Field(default_factory=ClusterConfig)
    runtime_env: Annotated[dict[str, Any], Rule(values.runtime_env)] = {}

    @property
    def chunk_steps(self) -> int:
        """Steps in one chunk."""
        return self.workers.envs * self.workers.unroll

    @property
    def slots(self) -> tuple[int, ...]:
        """Each worker's ring size in chunks: the capacity, rounded up, with the rest to lower workers."""
        each, rest = divmod(-(-self.replay.capacity // self.chunk_steps), self.workers.count)
        return (each + 1,) * rest + (each,) * (self.workers.count - rest)

    def to_dict(self) -> dict[str, Any]:
        """Data that JSON can hold: functions as `module:qualname`, arrays as lists, the rest by `repr`."""
        return {key: _plain(value) for key, value in self}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Rebuilds what `to_dict` gave, without checking ids or touching files."""
        return cls.model_validate(data)


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return repr(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Section | Mapping):
        return {str(key): _plain(item) for key, item in dict(value).items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, functools.partial):
        return _plain(value.func)
    if callable(value):
        named = value if hasattr(value, "__qualname__") else type(value)
        return f"{getattr(named, '__module__', None)}:{named.__qualname__}"
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return repr(value)

"""Every key, with its type and its default. Rules that span keys are in `checks`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from stepstream.config import values
from stepstream.config.plain import plain
from stepstream.config.values import Choice, Count, Duration, Flag, Id, Natural, Nullable, Real, Whole

MAX_WORKERS = 65_535
EpisodeSteps = Annotated[Whole, Field(ge=1, le=2**31 - 1)]
Interval = Annotated[Duration, Field(gt=0)]


class Section(BaseModel):
    """A frozen group of keys that refuses unknown ones."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
    # The key that a bare value stands for: `env: pendulum-control` sets `env.id`.
    main_key: ClassVar[str | None] = None


class WrapperConfig(Section):
    main_key = "id"
    id: Id
    kwargs: values.Kwargs = {}


class EnvConfig(Section):
    main_key = "id"
    id: Id = "cartpole-control"
    kwargs: values.Kwargs = {}
    obs_to_array: Nullable[Id] = None
    max_episode_steps: Nullable[EpisodeSteps] = None
    wrappers: tuple[WrapperConfig, ...] = ()
    randomize: values.Randomizer = None
    randomize_on_reset: Flag = False
    info: values.InfoNames = None


class FrameStackConfig(Section):
    main_key = "n_frames"
    n_frames: Nullable[Annotated[Whole, Field(ge=1, le=256)]] = None
    padding: Choice[Literal["zero", "repeat"]] = "zero"
    layout: Choice[Literal["flat", "stacked", "channels"]] = "flat"


class PolicyConfig(Section):
    main_key = "id"
    id: Id = "random"
    kwargs: values.Kwargs = {}
    weights: values.Paths = None


class WorkersConfig(Section):
    main_key = "count"
    count: Annotated[Whole, Field(ge=1, le=MAX_WORKERS)] = 2
    max_count: Nullable[Annotated[Whole, Field(ge=1, le=MAX_WORKERS)]] = None
    envs: Count = 1024
    unroll: Count = 128
    gpus: values.GpuShare = "auto"
    max_policy_lag: Nullable[Natural] = None
    reset: Choice[Literal["auto", "ended", "all"]] = "auto"
    max_restarts: Natural = 3
    stall_s: Interval = 600.0


class SequenceConfig(Section):
    main_key = "length"
    length: Count
    period: values.CountOrZero = 0  # The length, unless it is given.

    @model_validator(mode="after")
    def _default_period(self) -> Self:
        if not self.period:
            # Left out of the fields set, so that it follows a later override of the length.
            self.__dict__["period"] = self.length
            self.model_fields_set.discard("period")
        return self


class OfflineConfig(Section):
    main_key = "data"
    data: Nullable[values.PathText] = None
    share: values.Share = 0.5


class ReplayConfig(Section):
    mode: Choice[Literal["buffer", "queue"]] = "buffer"
    capacity: Count = 1_000_000
    min_size: Natural = 1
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
    shared_memory: Flag = True
    lease_s: Annotated[Duration, Field(ge=1)] = 6.0
    prefill: Nullable[values.PathText] = None
    offline: OfflineConfig = Field(default_factory=OfflineConfig)


class RecordConfig(Section):
    main_key = "dir"
    dir: Nullable[values.Folder] = None


class DatasetConfig(Section):
    part_steps: Nullable[Count] = None


class EvalConfig(Section):
    workers: Annotated[Whole, Field(ge=0, le=MAX_WORKERS)] = 0
    envs: Count = 32
    every: Natural = 1
    max_steps: EpisodeSteps = 10_000


class CheckpointConfig(Section):
    main_key = "dir"
    dir: Nullable[values.Folder] = None
    every_s: Interval = 300.0
    keep: Count = 2


class ClusterConfig(Section):
    start_timeout_s: Interval = 600.0
    autoscale_timeout_s: Annotated[Duration, Field(ge=0)] = 600.0


class Config(Section):
    """A run's settings. Make one with `load_config`, which also checks ids and the rules that span keys."""

    name: values.Name | None = None
    backend: Choice[Literal["ray", "inline"]] = "ray"
    seed: Natural = 0
    env: EnvConfig = Field(default_factory=EnvConfig)
    frame_stack: FrameStackConfig = Field(default_factory=FrameStackConfig)
    policy: PolicyConfig = Field(default_factory=PolicyConfig)
    workers: WorkersConfig = Field(default_factory=WorkersConfig)
    replay: ReplayConfig = Field(default_factory=ReplayConfig)
    record: RecordConfig = Field(default_factory=RecordConfig)
    dataset: DatasetConfig = Field(default_factory=DatasetConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    cluster: ClusterConfig = Field(default_factory=ClusterConfig)
    runtime_env: values.RuntimeEnv = {}

    @property
    def chunk_steps(self) -> int:
        """Steps in one chunk."""
        return self.workers.envs * self.workers.unroll

    @property
    def slots(self) -> tuple[int, ...]:
        """Each worker's ring size in chunks: the capacity, rounded up, with the rest to lower workers."""
        each, rest = divmod(-(-self.replay.capacity // self.chunk_steps), self.workers.count)
        return (each + 1,) * rest + (each,) * (self.workers.count - rest)

    @property
    def all_slots(self) -> tuple[int, ...]:
        """`slots`, and a ring like the last for each worker that `scale` may add."""
        slots = self.slots
        return slots + slots[-1:] * ((self.workers.max_count or 0) - len(slots))

    def to_dict(self) -> dict[str, Any]:
        """Data that JSON can hold: functions as `module:qualname`, arrays as lists, the rest as text."""
        return {key: plain(_fields(value)) for key, value in self}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Rebuilds what `to_dict` gave, without checking ids or touching files."""
        return cls.model_validate(data)


def _fields(value: Any) -> Any:
    """Sections as dicts. Anything else, the user's own models included, is left as it is."""
    if isinstance(value, Section):
        return {key: _fields(item) for key, item in value}
    return [_fields(item) for item in value] if isinstance(value, tuple) else value

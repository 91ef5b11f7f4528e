"""A check's result, as text and as data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from stepstream.checking.findings import Finding
from stepstream.checking.plan import MemoryPlan
from stepstream.checking.speed import Speed, Tuning
from stepstream.config import Config
from stepstream.support.units import counted, short_size
from stepstream_proto import tree
from stepstream_proto.spec import ArraySpec, Spec
from stepstream_workers.loading.ids import describe


@dataclass
class Report:
    """What `check` found. A field is None where an error came first, or where it was not asked for.

    Attributes:
        config: The config that was checked.
        findings: The errors and the warnings.
        spec: The shapes and dtypes that a learner gets.
        steps: How many steps were played and looked at, over all lanes.
        episodes: How many episodes ended in them.
        memory: The bytes that a run takes.
        speed: The steps a second of one worker, without replay.
        tuning: The sizes that `tune` timed, and its suggestion.
    """

    config: Config
    findings: list[Finding] = field(default_factory=list)
    spec: Spec | None = None
    steps: int = 0
    episodes: int = 0
    memory: MemoryPlan | None = None
    speed: Speed | None = None
    tuning: Tuning | None = None

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_error]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.is_error]

    def to_dict(self) -> dict[str, object]:
        """What `--json` prints."""
        shapes = {name: {"shape": list(s.shape), "dtype": s.dtype.name} for name, s in self._shapes()}
        tuning = self.tuning
        return {
            "ok": not self.errors,
            "env": describe(self.config.env.id),
            "policy": describe(self.config.policy.id),
            "findings": [finding._asdict() for finding in self.findings],
            "steps": self.steps,
            "episodes": self.episodes,
            "shapes": shapes or None,
            "action_space": self.spec and repr(self.spec.action_space),
            "memory_bytes": self.memory and self.memory._asdict(),
            "speed": self.speed and self.speed._asdict(),
            "tuning": tuning and tuning._asdict() | {"trials": [t._asdict() for t in tuning.trials]},
        }

    def __str__(self) -> str:
        heading = f"{describe(self.config.env.id)}, with the policy {describe(self.config.policy.id)}"
        verdict = f"{counted(len(self.errors), 'error')}, {counted(len(self.warnings), 'warning')}"
        played = f" in {self.steps:,} steps and {counted(self.episodes, 'episode')}" if self.steps else ""
        ending = f"{'FAILED' if self.errors else 'OK'}: {verdict}{played}"
        return "\n\n".join([heading, *self._tables(), *map(str, self.findings), ending])

    def _tables(self) -> Iterator[str]:
        if self.spec is not None:
            rows = [*self._shapes(), ("action space", self.spec.action_space)]
            yield _table("A learner gets, for each step", rows)
        if self.memory is not None:
            yield _table("Memory", list(_memory_rows(self.config, self.memory)))
        if self.speed is not None:
            yield _table("Speed of one worker, without replay", [_speed_row(self.speed)])
        if self.tuning is not None:
            options = " ".join(f"--set {key}={value}" for key, value in self.tuning.overrides.items())
            yield _table("Tuning", [*map(_speed_row, sorted(self.tuning.trials)), ("suggested", options)])

    def _shapes(self) -> Iterator[tuple[str, ArraySpec]]:
        if (spec := self.spec) is not None:
            for name in ("obs", "info", "extras", "policy_state", "act"):
                for path, leaf in tree.items(getattr(spec, name)):
                    yield ".".join((name, *path)), leaf
            if spec.agents:
                yield "reward", spec.reward


class CheckError(ValueError):
    """The check found errors. `report` has them, and all else that it learned."""

    def __init__(self, report: Report) -> None:
        super().__init__("\n".join(map(str, report.errors)))
        self.report = report


def _memory_rows(config: Config, plan: MemoryPlan) -> Iterator[tuple[str, str]]:
    workers, shards = config.workers, config.replay.shards
    yield "a step", f"{plan.step:,.1f} bytes in replay" + ", or less where frames shrink" * plan.is_packed
    yield "a chunk", f"{short_size(plan.chunk)} ({workers.envs:,} envs × {workers.unroll:,} steps)"
    split = f", up to {short_size(plan.largest_shard)} in each of {shards} shards" if shards > 1 else ""
    steps = sum(config.all_slots) * config.chunk_steps or config.replay.added.capacity
    yield "replay", f"{short_size(plan.replay)} for {steps:,} steps{split}"
    if plan.added:
        yield (
            "added",
            f"{short_size(plan.added)} more, if add_episodes brings {config.replay.added.capacity:,} steps",
        )
    yield "device", f"{short_size(plan.device)} a worker; a large environment or policy needs more"
    where = " on another node than its shard, else none" if config.replay.shared_memory else ""
    yield "object store", f"{short_size(plan.object_store)} a worker{where}"
    if plan.worker_heap:
        yield "worker heap", f"up to {short_size(plan.worker_heap)} a worker, for unacknowledged chunks"


def _speed_row(speed: Speed) -> tuple[str, str]:
    return f"{speed.envs:,} envs × {speed.unroll:,}", f"{speed.steps_per_s:,.0f} steps/s on {speed.device}"


def _table(title: str, rows: Sequence[tuple[str, object]]) -> str:
    width = max(len(label) for label, _ in rows)
    return "\n".join([title, *(f"  {label:{width}}  {text}" for label, text in rows)])

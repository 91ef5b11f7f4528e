"""How much memory a run will take, worked out from shapes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax

from stepstream.checking.findings import Finding, warning
from stepstream.config import Config
from stepstream.replay.delivery.added_steps import lane_layout, lane_slots
from stepstream.replay.delivery.table import planned_bytes
from stepstream.replay.settings import ShardSettings
from stepstream.replay.store.packing import Packing
from stepstream.support.node_memory import memory_limit
from stepstream.support.units import short_size
from stepstream_proto.layout import Layout
from stepstream_proto.spec import Spec
from stepstream_workers.compiled.program import device_sections

_CHUNKS_ON_DEVICE = 2  # one being computed, one being sent
_GPU_WORKING_SPACE = 1 / 8  # of the buffers; a large policy or environment needs more
_WASTEFUL_OVERLAP = 1.5


class Sizes(NamedTuple):
    """What is needed to size a chunk of any `envs` and `unroll`."""

    spec: Spec
    lane_state_bytes: int
    weights_bytes: int
    ends_per_step: float
    on_gpu: bool = False
    on_host: bool = False
    """Whether the environment runs outside JAX, so that chunks are built in the host's memory."""

    def layout(self, envs: int, unroll: int) -> Layout:
        return Layout(dataclasses.replace(self.spec, envs=envs, unroll=unroll))

    def chunk_bytes(self, envs: int, unroll: int) -> int:
        layout = self.layout(envs, unroll)
        return layout.fixed_bytes + round(self.ends_per_step * envs * unroll * layout.ends.nbytes)

    def device_bytes(self, envs: int, unroll: int) -> int:
        """A worker's memory. On a device each step has room to end an episode, and a GPU packs a copy."""
        if self.on_host:
            return _CHUNKS_ON_DEVICE * (self.chunk_bytes(envs, unroll) + self.weights_bytes)
        state = envs * (self.lane_state_bytes + self.spec.reward.nbytes)  # with each return's rounding error
        chunk = sum(spec.nbytes for spec in device_sections(self.layout(envs, unroll)).values()) + state
        buffers = _CHUNKS_ON_DEVICE * chunk * (2 if self.on_gpu else 1) + state + 2 * self.weights_bytes
        return round(buffers * (1 + _GPU_WORKING_SPACE)) if self.on_gpu else buffers


class MemoryPlan(NamedTuple):
    """The memory that a run takes, in bytes."""

    step: float
    """In replay, with its share of final frames and priorities."""
    chunk: int
    replay: int
    """All shards, when full."""
    largest_shard: int
    device: int
    """For each worker. A large environment or policy needs working space beyond it."""
    object_store: int
    """For each worker that cannot write to its shard's memory; the others take none."""
    worker_heap: int
    """For each worker: in queue mode, the chunks that are not yet acknowledged."""
    is_packed: bool = False
    """Whether replay packs frames, so that its figures are the worst case, in which none shrinks."""
    added: int = 0
    """What a buffer's first shard takes besides, if `add_episodes` fills its room beside the workers'."""


def plan_memory(config: Config, sizes: Sizes) -> MemoryPlan:
    """The memory that a run of the config takes."""
    envs, unroll = config.workers.envs, config.workers.unroll
    layout, state = sizes.layout(envs, unroll), envs * sizes.lane_state_bytes
    chunk = sizes.chunk_bytes(envs, unroll)
    shards = [
        planned_bytes(settings, layout, state) + sum(settings.slots.values()) * (chunk - layout.fixed_bytes)
        for settings in (ShardSettings.of(config, index) for index in range(config.replay.shards))
    ]
    added = _added_bytes(config, layout.spec, sizes.ends_per_step) if config.replay.mode == "buffer" else 0
    if not (capacity := sum(config.all_slots) * config.chunk_steps):  # replay holds added episodes alone
        capacity, shards, added = config.replay.added.capacity, [added], 0
    return MemoryPlan(
        step=sum(shards) / capacity,
        chunk=chunk,
        replay=sum(shards),
        largest_shard=max(shards),
        device=sizes.device_bytes(envs, unroll),
        object_store=chunk + state,
        worker_heap=max(config.slots) * (chunk + state) if config.replay.mode == "queue" else 0,
        is_packed=config.replay.mode == "buffer" and bool(Packing.of(layout, config.replay.compress).leaves),
        added=added,
    )


def _added_bytes(config: Config, spec: Spec, ends_per_step: float) -> int:
    """The lane of added episodes when it is full, if they are as long as the environment's."""
    lane, settings = lane_layout(spec), ShardSettings.of(config, 0)
    slots = lane_slots(settings.added_capacity, lane.spec)
    ends = round(slots * lane.spec.unroll * ends_per_step) * lane.ends.nbytes
    return planned_bytes(dataclasses.replace(settings, all_slots=(slots,)), lane, 0) + ends


def memory_faults(config: Config, plan: MemoryPlan) -> Iterator[Finding]:
    """Finds a plan that does not fit. It only warns, since the config may be meant for larger machines."""
    host = memory_limit()
    device = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", host)
    added = plan.added if "added" in config.replay.model_fields_set else 0  # else few will add any
    fewer = "replay.capacity or replay.added.capacity," if added else "replay.capacity"
    for what, needed, limit, fix in (
        ("a replay shard", plan.largest_shard + added, host, f"lower {fewer} or raise replay.shards"),
        ("a worker", plan.device, device, "lower workers.envs or workers.unroll"),
    ):
        if needed > limit:
            yield warning(
                "memory",
                f"{what} needs {short_size(needed)}, and this machine has {short_size(limit)}; {fix}",
            )
    n_frames, unroll = config.frame_stack.n_frames or 1, config.workers.unroll
    if n_frames > 1 and (factor := (unroll + n_frames) / unroll) > _WASTEFUL_OVERLAP:
        yield warning(
            "memory",
            f"each chunk repeats frame_stack.n_frames={n_frames} steps, which at workers.unroll={unroll} "
            f"takes {factor:.3g} times the memory ({plan.step:,.0f} bytes a step); raise the unroll to "
            f"{8 * n_frames} or more",
        )

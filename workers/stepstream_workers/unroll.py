"""One worker's compiled unroll, and the state that it carries from chunk to chunk."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

import jax
import numpy as np

from stepstream_proto import params as wire
from stepstream_proto.chunk import Chunk, ResumeState
from stepstream_proto.codec import Buffer
from stepstream_proto.layout import Layout
from stepstream_proto.spec import ArraySpec
from stepstream_workers.job import Job
from stepstream_workers.keys import Purpose, StepKeys
from stepstream_workers.lane import Rules
from stepstream_workers.leaves import conform
from stepstream_workers.packing import Sections, StateCodec
from stepstream_workers.scan import Inputs, Lanes, Scan
from stepstream_workers.transfer import Parcel


class Pending(NamedTuple):
    """A chunk that the device may still be computing."""

    seq: int
    policy_version: int
    streak: int
    sections: Sections
    extra: Any
    """The lanes after the chunk, or the whole chunk as a parcel."""

    def wait(self) -> None:
        self.sections["ends_before"].block_until_ready()


class Unroll:
    """Makes a worker's chunks in order: `start`, then `dispatch` and `fetch` in turn.

    The next chunk may be dispatched before the last is fetched, so that computing overlaps sending. Under
    fixed weights, the steps depend only on the job, `worker` and the kind of device.

    `packed` copies each chunk to the host as one buffer; by default it does so on accelerators.
    """

    def __init__(self, job: Job, worker: int = 0, *, packed: bool | None = None) -> None:
        self.job, self.worker = job, worker
        self.rules = Rules(job)
        self.spec, self.layout = self.rules.spec, Layout(self.rules.spec)
        self.on_cpu = jax.default_backend() == "cpu"
        self.seq = self.policy_version = self.streak = 0
        self._last_version = 0
        self._weights, self._env_params = jax.device_put((self.rules.weights, self.rules.env_params))
        self._keys = StepKeys(job.seed)
        self._params_key = self._keys.get(worker, 0, 1)[0, Purpose.PARAMS]
        self._packed = not self.on_cpu if packed is None else packed
        self._scan = Scan(self.rules, self.layout, None if job.reset == "all" else self._block())
        self._first_lanes = jax.jit(self._scan.first_lanes).lower(self._inputs())
        self._state = StateCodec(self._first_lanes.out_info)
        self._begin: Any = None
        self._run: Any = None
        self._lanes: Lanes | None = None
        self._spare: list[Sections] = []

    @property
    def state_bytes(self) -> int:
        return self._state.nbytes

    def compile(self) -> None:
        """Compiles once; nothing that happens later compiles again."""
        if self._run is not None:
            return
        self._begin = self._first_lanes.compile()
        state = jax.eval_shape(self._state.split, self._first_lanes.out_info)
        self._parcel = Parcel(self.layout, {name: ArraySpec.of(part) for name, part in state.items()})
        self._run = self._compiled(self._scan)
        if self.job.reset == "auto" and not self.on_cpu:
            self.keep_faster_reset()

    def keep_faster_reset(self) -> None:
        """Times both ways to reset. On an accelerator, a loop whose length depends on data can be dear."""
        scan = Scan(self.rules, self.layout, None)
        timed = []
        for candidate in ((self._scan, self._run), (scan, self._compiled(scan))):
            (self._scan, self._run), self._spare = candidate, []
            self.start()
            seconds = []
            for _ in range(4):
                began = time.perf_counter()
                self.fetch(self.dispatch())
                seconds.append(time.perf_counter() - began)
            timed.append((min(seconds[1:]), self._scan, self._run))
        _, self._scan, self._run = min(timed, key=lambda entry: entry[0])
        self._spare, self._lanes = [], None

    def start(self, seq: int = 0) -> None:
        """Begins a fresh episode in every lane, with chunk `seq` next."""
        self.compile()
        self.seq, self.streak = seq, 0
        self._lanes = self._begin(self._inputs())

    def resume(self, state: ResumeState) -> None:
        """Carries on exactly where the chunk that had this state stopped."""
        self.compile()
        self.seq, self._last_version, self.streak = state.seq, state.policy_version, state.streak
        self._lanes = self._state.restore(state.data)

    def set_weights(self, encoded: Buffer, version: int) -> None:
        weights = conform(wire.decode_params(encoded), self.rules.weights, "the weights")
        self._weights, self.policy_version = jax.device_put(weights), version

    def set_env_params(self, encoded: Buffer) -> None:
        params = conform(wire.decode_params(encoded), self.rules.env_params, "the environment's params")
        self._env_params = jax.device_put(params)

    def next_streak(self) -> int:
        """How many chunks in a row will have the current version, once the next is dispatched."""
        return self.streak + 1 if self.policy_version == self._last_version else 1

    def dispatch(self) -> Pending:
        """Starts the next chunk, and returns without waiting for it."""
        if self._lanes is None:
            self.start()
        self._lanes, sections, parcel = self._run(self._lanes, self._buffers(), self._inputs())
        if self._packed:
            parcel.copy_to_host_async()
        extra = parcel if self._packed else self._lanes
        self.streak, self._last_version = self.next_streak(), self.policy_version
        self.seq += 1
        return Pending(self.seq - 1, self.policy_version, self.streak, sections, extra)

    def fetch(self, pending: Pending) -> Chunk:
        """Waits for the chunk. On a CPU its sections are views of the device's buffers.

        They stay valid, but drop them before the next `dispatch`, or it cannot reuse the buffers.
        """
        if self._packed:
            sections = self._parcel.unpack(pending.extra, pending.sections)
            state = self._state.take(sections)
        else:
            sections = {name: np.asarray(part) for name, part in pending.sections.items()}
            state = self._state.join(pending.extra)
        self._spare.append(pending.sections)
        resume = ResumeState(pending.seq + 1, pending.policy_version, pending.streak, state)
        for name in self.layout.ends.sections:
            sections[name] = sections[name][: sections["ends_before"][-1]]
        return Chunk(self.worker, pending.seq, pending.policy_version, sections, resume)

    def _buffers(self) -> Sections:
        if self._spare:
            return self._spare.pop(0)
        return {
            name: jax.device_put(np.zeros(s.shape, s.dtype), may_alias=False)
            for name, s in self._scan.sections.items()
        }

    def _block(self) -> int:
        return max(1, self.job.envs // 16)

    def _inputs(self) -> Inputs:
        job = self.job
        keys = self._keys.get(self.worker, self.seq * job.unroll, job.unroll + 1)
        first_lane = np.int32(0 if job.is_eval else self.worker * job.envs)
        first_start = np.int32(self.layout.first_start(self.seq))
        return Inputs(self._weights, self._env_params, keys, self._params_key, first_lane, first_start)

    def _compiled(self, scan: Scan) -> Any:
        def unroll(lanes: Lanes, sections: Sections, inputs: Inputs) -> tuple[Lanes, Sections, Any]:
            lanes, sections = scan.unroll(lanes, sections, inputs)
            parcel = self._parcel.pack(sections | self._state.split(lanes)) if self._packed else None
            return lanes, sections, parcel

        lanes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._first_lanes.out_info)
        sections = {name: jax.ShapeDtypeStruct(s.shape, s.dtype) for name, s in scan.sections.items()}
        # Without a parcel, `fetch` reads the resume state from the lanes, so they must outlive the next call.
        jitted = jax.jit(unroll, donate_argnums=(0, 1) if self._packed else 1, keep_unused=True)
        return jitted.lower(lanes, sections, self._inputs()).compile()

"""One worker's compiled unroll, and the state that it carries from chunk to chunk."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stepstream_proto.chunk import Chunk, ResumeState
from stepstream_proto.codec import Buffer
from stepstream_workers.compiled.lane import LaneRules
from stepstream_workers.compiled.packing import Sections
from stepstream_workers.compiled.scan import Inputs, Lanes, Scan, device_sections
from stepstream_workers.compiled.state import StateCodec
from stepstream_workers.compiled.transfer import MAY_HAVE_NAN, PackedCopy, Transfer, Views, shapes
from stepstream_workers.compiler import gpu_options
from stepstream_workers.envs.environment import Environment
from stepstream_workers.keys import Purpose
from stepstream_workers.leaves import ParamsDecoder
from stepstream_workers.loading.job import Job
from stepstream_workers.source import Source

_RESET_TRIAL_S = 0.25


class Pending(NamedTuple):
    """A chunk that the device may still be computing."""

    seq: int
    policy_version: int
    streak: int
    """How many chunks in a row, this one included, have that version."""
    sections: Sections
    begun: Any
    """What the transfer needs to finish."""

    def wait(self) -> None:
        """Returns when the chunk is computed, before it has reached the host. Call it before `fetch`."""
        self.sections["ends_before"].block_until_ready()


class Unroll(Source[Pending]):
    """The source of a JAX environment: one compiled scan for each chunk.

    Under fixed weights, the steps depend only on the job, `worker` and the kind of device. `packed` copies
    each chunk to the host as one buffer; by default it does so on accelerators.
    """

    rules: LaneRules

    def __init__(
        self, job: Job, worker: int = 0, *, packed: bool | None = None, env: Environment | None = None
    ) -> None:
        super().__init__(LaneRules(job, env), worker)
        weights = self.deal.stacked() if self.deal else self.rules.weights
        self._weights, self._env_params = jax.device_put((weights, self.rules.env_params))
        self._env_decoder = ParamsDecoder(self.rules.env_params, "the environment's params")
        self._params_key = self._keys.get(worker, 0, 1)[0, Purpose.PARAMS]
        self._scan = Scan(self.rules, self.layout, reset_all=job.reset == "all", deal=self.deal)
        self._first_lanes = jax.jit(self._scan.first_lanes).lower(self._inputs())
        lanes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._first_lanes.out_info)
        self._state = StateCodec(lanes)
        packed = not self.on_cpu if packed is None else packed
        self.transfer: Transfer = PackedCopy(self.layout, self._state) if packed else Views(self._state)
        self._begin: Any = None
        self._run: Any = None
        self._lanes: Lanes | None = None
        self._spare: list[Sections] = []

    @property
    def state_bytes(self) -> int:
        """The size of a resume state. During a very long episode it has four more bytes for each return."""
        return self._state.nbytes

    def compile(self) -> None:
        """Compiles once; nothing that happens later compiles again."""
        if self._run is not None:
            return
        self._begin = self._first_lanes.compile(self._options())
        self._run = self._compiled(self._scan)
        self.transfer.compile()
        if self.job.reset == "auto" and not (self.on_cpu or self.job.repeatable):
            self.keep_faster_reset()

    def keep_faster_reset(self) -> None:
        """Times both ways to reset. On an accelerator, resetting every lane can cost less than a loop."""
        programs = self._run, self._compiled(Scan(self.rules, self.layout, reset_all=True, deal=self.deal))
        rates = []
        for self._run in programs:
            rates.append(self.measure(_RESET_TRIAL_S))
        self._run = programs[rates.index(max(rates))]

    def measure(self, seconds: float) -> float:
        """Its own lanes are left as they were."""
        kept = self._lanes
        rate = super().measure(seconds)
        self._lanes = kept
        return rate

    def start(self, seq: int = 0) -> None:
        """Begins a fresh episode in every lane, with chunk `seq` next."""
        self.compile()
        self.seq, self.streak = seq, 0
        self._lanes = self._begin(self._inputs())

    def resume(self, state: ResumeState) -> None:
        """Carries on exactly where the chunk that had this state stopped."""
        self.compile()
        self._count_from(state)
        self._lanes = self._state.decode(state.data)

    def set_weights(self, encoded: Buffer, version: int) -> None:
        weights = self._weights_decoder.decode(encoded)
        self._weights, self.policy_version = weights if self.on_cpu else jax.device_put(weights), version

    def set_env_params(self, encoded: Buffer) -> None:
        params = self._env_decoder.decode(encoded)
        self._env_params = params if self.on_cpu else jax.device_put(params)

    def dispatch(self) -> Pending:
        """Starts the next chunk, and its copy to the host, and waits for neither."""
        if self._lanes is None:
            self.start()
        self._lanes, sections = self._run(self._lanes, self._buffers(), self._inputs())
        begun = self.transfer.begin(sections, self._lanes)
        return Pending(*self._number_chunk(), sections, begun)

    def fetch(self, pending: Pending) -> Chunk:
        """Waits until the chunk is on the host. Its sections view a CPU's buffers, or pinned memory.

        They stay valid, but drop them before the next `dispatch`, or it cannot reuse the memory.
        """
        sections, state = self.transfer.finish(pending.sections, pending.begun)
        self._spare.append(pending.sections)
        resume = ResumeState(pending.seq + 1, pending.policy_version, pending.streak, state)
        for name in self.layout.ends.sections:
            sections[name] = sections[name][: sections["ends_before"][-1]]
        may_have_nan = sections.pop(MAY_HAVE_NAN, True)
        chunk = Chunk(self.worker, pending.seq, pending.policy_version, sections, resume)
        if may_have_nan:
            self._look_for_nan(chunk)
        return chunk

    def _buffers(self) -> Sections:
        if self._spare:
            return self._spare.pop(0)
        specs = device_sections(self.layout)
        if self.on_cpu:  # which needs no compile
            return {
                name: jax.device_put(np.zeros(s.shape, s.dtype), may_alias=False) for name, s in specs.items()
            }
        return {name: jnp.zeros(s.shape, s.dtype) for name, s in specs.items()}

    def _inputs(self) -> Inputs:
        job = self.job
        keys = self._keys.get(self.worker, self.seq * job.unroll, job.unroll + 1)
        first_lane = np.int32(self._first_lane)
        first_start = np.int32(self.layout.first_start(self.seq))
        return Inputs(self._weights, self._env_params, keys, self._params_key, first_lane, first_start)

    def _options(self) -> dict[str, Any]:
        return {} if self.on_cpu else gpu_options(repeatable=self.job.repeatable)

    def _compiled(self, scan: Scan) -> Any:
        jitted = jax.jit(
            scan.unroll, donate_argnums=1 if self.transfer.keeps_lanes else (0, 1), keep_unused=True
        )
        sections = shapes(device_sections(self.layout))
        return jitted.lower(self._state.like, sections, self._inputs()).compile(self._options())

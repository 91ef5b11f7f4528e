"""The ChunkSource of a JAX environment: it drives the compiled program, and keeps its lanes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stepstream_proto import tree
from stepstream_proto.chunk import Chunk, ResumeState
from stepstream_proto.codec import Array, Buffer
from stepstream_proto.pytrees import EnvParams, Params
from stepstream_proto.spec import ArraySpec
from stepstream_workers import compiler
from stepstream_workers.compiled.env_params import LaneParams
from stepstream_workers.compiled.lane import LaneRules
from stepstream_workers.compiled.packing import Sections, shapes
from stepstream_workers.compiled.program import Cut, Inputs, Lanes, Program, Unrolled, device_sections
from stepstream_workers.compiled.state import StateCodec
from stepstream_workers.compiled.transfer import MAY_HAVE_NAN, Copy, PackedCopy
from stepstream_workers.keys import Purpose, step_keys
from stepstream_workers.loading.job import Job
from stepstream_workers.protocol.environment import Environment
from stepstream_workers.source import Source

_RESET_TRIAL_S = 0.25


class Pending(NamedTuple):
    """A chunk that the device may still be computing."""

    seq: int
    policy_version: int
    chunks_under_version: int
    """How many chunks in a row, this one included, have that version."""
    result: Unrolled
    copy: Copy | None
    """Its packed copy, on the way to the host. None where NumPy reads the result in place."""
    env_params: Array | None
    """What its resume state keeps of the published ones."""

    def wait(self) -> None:
        """Returns when the chunk is computed, before it has reached the host. Call it before `fetch`."""
        self.result.sections["ends_before"].block_until_ready()


class _Executables:
    """A Program's two functions, compiled, and its way to the host. A process's workers can share them.

    Each is compiled when it is first asked for: once for shared params, and once more for each other form.
    """

    def __init__(self, program: Program, *, packed: bool) -> None:
        self.program, self._repeatable = program, program.rules.job.repeatable
        self._firsts: dict[bool, Callable[..., Lanes]] = {}
        self._unrolls: dict[tuple[bool, ...], Callable[..., Unrolled]] = {}
        self.codec = StateCodec(program.lane_shapes())
        self.buffers = device_sections(program.layout) | (self.codec.sections if packed else {})
        """What the device writes for each chunk: its sections, and for a packed copy the resume state."""
        self.transfer = PackedCopy(program.layout, self.buffers) if packed else None
        self.is_compiled = False

    def compile(self, inputs: Inputs, per_lane: bool) -> None:
        self.first_lanes(inputs._replace(cut=None), per_lane)
        self.unroll(inputs, per_lane)
        if self.transfer:
            self.transfer.compile()
        self.is_compiled = True

    def first_lanes(self, inputs: Inputs, per_lane: bool) -> Callable[..., Lanes]:
        """`program.first_lanes`, for inputs of that form."""
        if per_lane not in self._firsts:
            begin = dataclasses.replace(self.program, per_lane=per_lane).first_lanes
            self._firsts[per_lane] = compiler.compiled(begin, inputs, repeatable=self._repeatable)
        return self._firsts[per_lane]

    def unroll(self, inputs: Inputs, per_lane: bool) -> Callable[..., Unrolled]:
        """`program.unroll`, which fills its buffers in place. The lanes stay, unless they go in the copy."""
        if (form := (self.program.reset_all, per_lane, inputs.cut is None)) not in self._unrolls:
            self._unrolls[form] = self._compile_unroll(
                dataclasses.replace(self.program, per_lane=per_lane), inputs
            )
        return self._unrolls[form]

    def _compile_unroll(self, program: Program, inputs: Inputs) -> Callable[..., Unrolled]:
        def unroll(lanes: Lanes, buffers: Sections, inputs: Inputs) -> Unrolled:
            out = program.unroll(lanes, buffers, inputs)
            state = self.codec.to_sections(out.lanes) if self.transfer else {}
            return out._replace(sections=out.sections | state, taken=None)

        arguments = self.codec.like, shapes(self.buffers), inputs
        donate = (0, 1) if self.transfer else (1,)
        return compiler.compiled(unroll, *arguments, donate=donate, repeatable=self._repeatable)


class Unroll(Source[Pending]):
    """The source of a JAX environment: one call of its compiled Program for each chunk.

    Under fixed weights, the steps depend only on the job, `worker` and the kind of device.

    Args:
        packed: whether to copy each chunk to the host as one buffer. By default it does on accelerators.
        env: the job's environment, if that is built already.
        like: another worker's source of the same job, whose rules and executables this one shares.
        watch: whether to keep each chunk's last step in `watched`.
    """

    rules: LaneRules

    def __init__(
        self,
        job: Job,
        worker: int = 0,
        *,
        packed: bool | None = None,
        env: Environment | None = None,
        like: Unroll | None = None,
        watch: bool = False,
    ) -> None:
        super().__init__(like.rules if like else LaneRules(job, env), worker)
        weights = self.assignment.stacked() if self.assignment else self.rules.weights
        self._weights = jax.device_put(weights)
        self.reseed(job.seed)
        leaves, self._weights_structure = jax.tree.flatten(self._weights)
        self._weights_forms = _forms(leaves)
        self._env_params = LaneParams(self.rules.env_params, self.layout, self._first_lane)
        if like and not self.assignment:  # whose blocks are compiled in, and differ from worker to worker
            self._compiled: _Executables = like._compiled
        else:
            program = Program(
                self.rules, self.layout, self.assignment, reset_all=job.reset == "all", watch=watch
            )
            packed = not self.on_cpu if packed is None else packed
            self._compiled = _Executables(program, packed=packed)
        self.transfer = self._compiled.transfer
        self.state_bytes = self._compiled.codec.nbytes  # a very long episode adds four for each return
        self._lanes: Lanes | None = None
        self._spare: list[Sections] = []

    def compile(self) -> None:
        """Compiles the program, once. Only the first reset and the first per-lane params compile again."""
        if self._compiled.is_compiled:
            return
        params, cut, per_lane = self._env_params.next_chunk()
        self._compiled.compile(self._inputs(params, cut), per_lane)
        if self.job.reset == "auto" and not (self.on_cpu or self.job.repeatable):
            self.keep_faster_reset()

    def keep_faster_reset(self) -> None:
        """Times both ways to reset. On an accelerator, resetting every lane can cost less than a loop."""
        compiled, rate = self._compiled, self.measure(_RESET_TRIAL_S)
        resetting_ended = compiled.program
        compiled.program = dataclasses.replace(resetting_ended, reset_all=True)
        if self.measure(_RESET_TRIAL_S) <= rate:
            compiled.program = resetting_ended

    def measure(self, seconds: float) -> float:
        """Steps a second over a short trial, which leaves the lanes unchanged."""
        kept = self._lanes, self._env_params.in_use
        rate = super().measure(seconds)
        self._lanes, self._env_params.in_use = kept
        return rate

    def reseed(self, seed: int) -> None:
        super().reseed(seed)
        self._params_key = jax.device_put(step_keys(seed, self.worker, 0, 1)[0, Purpose.PARAMS])

    def start(self, seq: int = 0) -> None:
        """Begins a fresh episode in every lane, with chunk `seq` next."""
        self.compile()
        self.seq, self.chunks_under_version = seq, 0
        self._env_params.in_use = params = self._env_params.newest
        inputs = self._inputs(params.values)
        self._lanes = self._compiled.first_lanes(inputs, params.per_lane)(inputs)

    def resume(self, state: ResumeState) -> None:
        """Carries on exactly where the chunk that had this state stopped."""
        self.compile()
        self._count_from(state)
        self._lanes, params = self._compiled.codec.decode(state.data)
        self._env_params.restore(params)

    def set_weights(self, encoded: Buffer, version: int) -> None:
        weights = self._weights_decoder.decode(encoded)
        self._weights, self.policy_version = weights if self.on_cpu else jax.device_put(weights), version

    def copy_weights(self, weights: Params) -> Params | None:
        """A copy for `use_weights`, which waits for no computation and outlives the original's donation.

        None unless they are JAX arrays on its device, in just the form that the program takes.
        """
        try:
            leaves = self._weights_structure.flatten_up_to(weights)  # type: ignore[attr-defined]
        except ValueError:
            return None
        if not all(isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return None
        return self._copy(weights) if _forms(leaves) == self._weights_forms else None

    def use_weights(self, weights: Params, version: int) -> None:
        """Like `set_weights`, for what `copy_weights` gave. `dispatch` does not wait for their values."""
        self._weights, self.policy_version = weights, version

    @functools.cached_property
    def _copy(self) -> Callable[[Params], Params]:
        return compiler.compiled(lambda weights: jax.tree.map(jnp.copy, weights), self._weights)

    def set_env_params(self, encoded: Buffer, per_lane: bool = False, resets: int = 0) -> None:
        self._env_params.publish(encoded, per_lane, resets)

    def dispatch(self) -> Pending:
        """Starts the next chunk, and its copy to the host, and waits for neither."""
        if self._lanes is None:
            self.start()
        buffers = self._spare.pop(0) if self._spare else tree.map_leaves(self._zeros, self._compiled.buffers)
        params, cut, per_lane = self._env_params.next_chunk()
        inputs = self._inputs(params, cut)
        result = self._compiled.unroll(inputs, per_lane)(self._lanes, buffers, inputs)
        self._lanes, self._env_params.in_use = result.lanes, self._env_params.newest
        copy = self.transfer.begin(result.sections) if self.transfer else None
        return Pending(*self._number_chunk(), result, copy, self._env_params.in_use.saved)

    def fetch(self, pending: Pending) -> Chunk:
        """Waits until the chunk is on the host. Its sections view a CPU's buffers, or pinned memory.

        They stay valid, but drop them before the next `dispatch`, or it cannot reuse the memory.
        """
        lanes, buffers, self.watched, _ = pending.result
        if self.transfer and pending.copy:
            sections = self.transfer.finish(buffers, pending.copy)
            state = self._compiled.codec.pop_encoded(sections, pending.env_params)
        else:
            sections = {name: np.asarray(part) for name, part in buffers.items()}
            state = self._compiled.codec.encode(lanes, pending.env_params)
        self._spare.append(buffers)
        resume = ResumeState(pending.seq + 1, pending.policy_version, pending.chunks_under_version, state)
        for name in self.layout.ends.sections:
            sections[name] = sections[name][: sections["ends_before"][-1]]
        may_have_nan = sections.pop(MAY_HAVE_NAN, True)
        chunk = Chunk(self.worker, pending.seq, pending.policy_version, sections, resume)
        if may_have_nan:
            self._look_for_nan(chunk)
        return chunk

    def _zeros(self, spec: ArraySpec) -> jax.Array:
        if self.on_cpu:  # which needs no compile
            zeros: jax.Array = jax.device_put(np.zeros(spec.shape, spec.dtype), may_alias=False)
            return zeros
        return jnp.zeros(spec.shape, spec.dtype)

    def _inputs(self, env_params: EnvParams, cut: Cut | None = None) -> Inputs:
        keys = self._keys.get(self.worker, self.seq * self.job.unroll, self.job.unroll + 1)
        firsts = np.array([self._first_lane, self.layout.first_start(self.seq)], np.int32)
        return Inputs(self._weights, env_params, keys, self._params_key, firsts[0, ...], firsts[1, ...], cut)


def _forms(leaves: list[jax.Array]) -> list[object]:
    """All that a compiled program fixes of its arguments."""
    return [(jax.typeof(leaf), leaf.sharding) for leaf in leaves]

"""What every ChunkSource of a worker does alike: it numbers its chunks, takes weights, and times itself."""

from __future__ import annotations

import abc
import time
from typing import NamedTuple

import jax

from stepstream_proto.chunk import Chunk, ResumeState
from stepstream_proto.layout import Layout
from stepstream_proto.pytrees import EnvParams, EnvState
from stepstream_proto.roles import ChunkSource, Pending
from stepstream_proto.tree import Tree
from stepstream_workers.assignment import assignment_of
from stepstream_workers.keys import StepKeys
from stepstream_workers.leaves import ParamsDecoder
from stepstream_workers.loading.job import as_job_error
from stepstream_workers.nans import NanFinder
from stepstream_workers.rules import Rules


class Watched(NamedTuple):
    """A JAX environment's side of one step, which no chunk holds. Every leaf has the leading axis `envs`."""

    state: EnvState = None
    next_state: EnvState = None
    """What the action led to, before any reset."""
    env_params: EnvParams = None
    """None unless they are drawn at each reset."""
    said_done: Tree = None
    """The environment's own `done`, as a float."""


class Source(ChunkSource[Pending]):
    """Makes a worker's chunks in order: `start`, then `dispatch` and `fetch` in turn.

    The next chunk may be dispatched before the last is fetched, so that computing overlaps sending. New
    weights and environment parameters take effect with the next `dispatch`.
    """

    state_bytes = 0
    """The size of the resume state that replay keeps. 0: the source cannot carry on where it stopped."""

    def __init__(self, rules: Rules, worker: int) -> None:
        self.rules, self.job, self.worker = rules, rules.job, worker
        with as_job_error():
            self.spec, self.layout = rules.spec, Layout(rules.spec)
        self.on_cpu = jax.default_backend() == "cpu"
        self.seq = self.policy_version = self.chunks_under_version = 0
        self.first_nan: str | None = None
        """Where the first NaN reward or observation that it fetched was."""
        self.watched = Watched()
        """The last step that it fetched, if it was made to watch."""
        self._last_version = 0
        self._weights_decoder = ParamsDecoder(rules.weights, "the weights")
        self._keys = StepKeys(self.job.seed)
        self._first_lane = 0 if self.job.is_eval else worker * self.job.envs
        """The number of its lane 0, counted over all workers."""
        self.assignment = assignment_of(rules, self._first_lane, self.job.envs)
        self._nans = NanFinder(self.layout, rules.never_nan)

    @abc.abstractmethod
    def compile(self) -> None:
        """Does all that is slow about starting, once."""

    def close(self) -> None:
        """Frees what would outlive it, such as a simulator's processes."""

    def reseed(self, seed: int) -> None:
        """Takes the keys of another `job.seed` from the next `start` on. The weights stay as they are."""
        self._keys = StepKeys(seed)

    def next_chunks_under_version(self) -> int:
        """How many chunks in a row will have the current version, once the next is dispatched."""
        return self.chunks_under_version + 1 if self.policy_version == self._last_version else 1

    def measure(self, seconds: float) -> float:
        """Steps a second on throwaway episodes, run as the loop does. Call `start` or `resume` after it."""
        kept = self.seq, self.chunks_under_version, self._last_version, self.first_nan
        self.start()
        first, pending = self.dispatch(), self.dispatch()
        self.fetch(first)
        # The clock runs from one fetch to another, so each chunk is counted with the time that it took.
        chunks, began, elapsed = 0, time.perf_counter(), 0.0
        while elapsed < seconds or chunks < 2:
            ready, pending = pending, self.dispatch()
            self.fetch(ready)
            chunks, elapsed = chunks + 1, time.perf_counter() - began
        self.fetch(pending)
        self.seq, self.chunks_under_version, self._last_version, self.first_nan = kept
        return chunks * self.spec.chunk_steps / elapsed

    def _number_chunk(self) -> tuple[int, int, int]:
        """The seq, policy version and `chunks_under_version` of the chunk that is being dispatched."""
        self.chunks_under_version, self._last_version = self.next_chunks_under_version(), self.policy_version
        self.seq += 1
        return self.seq - 1, self.policy_version, self.chunks_under_version

    def _count_from(self, state: ResumeState) -> None:
        self.seq, self._last_version = state.seq, state.policy_version
        self.chunks_under_version = state.chunks_under_version

    def _look_for_nan(self, chunk: Chunk) -> None:
        self.first_nan = self.first_nan or self._nans.find(chunk)

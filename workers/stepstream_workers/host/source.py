"""The ChunkSource of a host environment: a loop in Python that acts, steps, and fills a chunk."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from stepstream_proto import tree
from stepstream_proto.builder import ChunkBuilder
from stepstream_proto.chunk import Chunk, ResumeState
from stepstream_proto.codec import Array, Buffer
from stepstream_proto.last_info import Finished, LastInfo, concatenate
from stepstream_proto.pytrees import Params
from stepstream_proto.records import Evaluation
from stepstream_proto.spec import MASK_NAME
from stepstream_proto.tree import Tree
from stepstream_workers import device
from stepstream_workers.assignment import WeightAssignment
from stepstream_workers.envs.hosted import check_asked_for
from stepstream_workers.host.agents import Agent, JaxAgent, NumpyAgent, RandomAgent, Seen
from stepstream_workers.host.lanes import make_groups
from stepstream_workers.host.own_globals import OwnGlobals, seed_globals
from stepstream_workers.host.rules import HostRules
from stepstream_workers.keys import Purpose, episode_seeds
from stepstream_workers.loading.job import Job
from stepstream_workers.policy import HostPolicy
from stepstream_workers.protocol.environment import Environment
from stepstream_workers.simulators.stepping import UNSEEDED, Simulator
from stepstream_workers.source import Source


class LazyChunk(NamedTuple):
    """A chunk that is computed when it is first waited for, on the thread that waits."""

    wait: Callable[[], Chunk]


class _Group(NamedTuple):
    """Lanes that act together, and then step together."""

    lanes: slice
    simulator: Simulator
    agent: Agent


class HostSource(Source[LazyChunk]):
    """Steps host environments. Wait for its chunks in order, and for all of them before `start` or `resume`.

    Where the policy and the environments can run at once, the lanes form two groups: one acts while the other
    steps.

    A simulator's state cannot be saved. So a chunk's resume state is empty, and its sink must leave a gap
    before a new process's first chunk. But under fixed weights the source runs one step ahead, and that step
    is the resume state: a new process marks it truncated, and starts fresh episodes after it, with no gap.
    """

    rules: HostRules

    def __init__(self, job: Job, worker: int, env: Environment) -> None:
        self._globals, self._opened = OwnGlobals(), contextlib.ExitStack()
        with self._globals:
            seed_globals(job.seed)
            super().__init__(HostRules(job, env), worker)
        self._is_numpy = isinstance(self.rules.policy, HostPolicy)
        self._weights = self._placed(self.rules.weights)
        self.on_cpu = True  # whatever runs the policy, this thread makes the chunk
        self._builder = ChunkBuilder(self.layout)
        self._programs: dict[tuple[int, WeightAssignment | None], Callable[..., Tree]] = {}
        self._build_action = tree.flatten(self.spec.act)[1].builder()
        self._groups: list[_Group] = []
        self._seen: list[Seen] = []
        """What each group last saw. Empty until the lanes have been reset."""
        self._t = 0
        """The next step of the open chunk."""
        self._cut_at = -1
        """The number of the step that truncates every lane, in an evaluation or for a reset."""
        self._resets = self._resets_served = 0

    def compile(self) -> None:
        """Makes the environments, and compiles the policy."""
        if self._groups:
            return
        rules, start, groups = self.rules, 0, []
        check_asked_for(rules.env, self.job)
        with self._globals, contextlib.ExitStack() as opened:
            seed_globals(self.job.seed, self.worker)
            for simulator in make_groups(rules.host, rules.fields, self.job.envs, self._n_groups(), opened):
                lanes = slice(start, start := start + simulator.lanes)
                groups.append(_Group(lanes, simulator, self._agent(lanes)))
            self._groups, self._opened = groups, opened.pop_all()

    def start(self, seq: int = 0) -> None:
        self.compile()
        self.seq, self.chunks_under_version, self._t, self._seen, self._cut_at = seq, 0, 0, [], -1
        self._builder, self._resets_served = ChunkBuilder(self.layout), self._resets

    def resume(self, state: ResumeState) -> None:
        self.start()
        self._count_from(state)
        self._builder.restore_first_step(state.data)
        self._t = 1

    def set_weights(self, encoded: Buffer, version: int) -> None:
        self._weights, self.policy_version = self._placed(self._weights_decoder.decode(encoded)), version

    def set_env_params(self, encoded: Buffer, per_lane: bool = False, resets: int = 0) -> None:
        """Notes a reset. A host environment has no params, so the learner could publish only None."""
        self._resets = resets

    def dispatch(self) -> LazyChunk:
        self.compile()
        is_reset, self._resets_served = self._resets > self._resets_served, self._resets
        make = functools.partial(self._make_chunk, self._weights, is_reset, *self._number_chunk())
        return LazyChunk(functools.cache(make))

    def fetch(self, pending: LazyChunk) -> Chunk:
        chunk = pending.wait()
        self._look_for_nan(chunk)
        return chunk

    def evaluate(self, max_steps: int) -> Evaluation:
        """The score of each lane's first game, which is truncated at `max_steps`."""
        self.start()
        reader, parts = LastInfo(self.layout, all_extras=True), list[Finished]()
        running, self._cut_at = np.ones(self.spec.envs, bool), max_steps - 1
        while running.any():
            chunk = self.fetch(self.dispatch())
            parts.append(reader.read(chunk, self._cut_at - chunk.seq * self.spec.unroll))
            running[parts[-1].lanes] = False
        returns, lengths, lanes = map(np.concatenate, zip(*(part[:3] for part in parts), strict=True))
        info = concatenate([reader.info(p.info, p.late) for p in parts], [len(p.lanes) for p in parts])
        first = np.unique(lanes, return_index=True)[1]
        extras = map(np.concatenate, zip(*(part.extras for part in parts), strict=True))
        score = returns, lengths, info, reader.extras(extras)
        return Evaluation(self.policy_version, *tree.map_leaves(lambda leaf: leaf[first], score))

    def close(self) -> None:
        """Closes every environment, even if one raises. Starting again makes new ones."""
        self._groups, self._seen = [], []
        with self._globals:
            self._opened.close()

    def _n_groups(self) -> int:
        """Two if the policy can act while the environments step, and the steps may depend on that.

        A VectorEnv may share a generator among its lanes, and a product's rounding may follow the batch's
        size. So the number of cores has no say for a user's vector, or in a job that must repeat.
        """
        sample = self.rules.host.sample
        has_cores = device.own_threads() > 1 and not self.job.repeatable
        on_cpu = has_cores if sample.native or not sample.is_vector else sample.in_background
        overlaps = on_cpu or jax.default_backend() != "cpu"
        return 2 if overlaps and not self._is_numpy else 1

    def _agent(self, lanes: slice) -> Agent:
        if self._is_numpy:
            return NumpyAgent(
                self.rules, lambda t: self._builder.observations(t), self._first_lane, self.assignment
            )
        if self.job.policy == "random" and not any(
            MASK_NAME in path for path, _ in tree.items(self.spec.frame)
        ):
            return RandomAgent(self.rules, lanes)
        return JaxAgent(self.rules, self._programs, lanes, self._first_lane, self._weights)

    def _placed(self, weights: Params) -> Params:
        return self.rules.with_static(weights) if self._is_numpy else jax.device_put(weights)

    def _make_chunk(
        self, weights: Params, is_reset: bool, seq: int, version: int, chunks_under_version: int
    ) -> Chunk:
        if is_reset:
            self._cut_at = seq * self.spec.unroll
        self._advance(weights, seq, self.spec.unroll)
        sections, state, self._t = self._builder.finish(), np.empty(0, np.uint8), 0
        if self.job.has_fixed_weights:
            self._advance(weights, seq + 1, 1)
            state = self._builder.save_first_step()
        return Chunk(
            self.worker, seq, version, sections, ResumeState(seq + 1, version, chunks_under_version, state)
        )

    def _advance(self, weights: Params, seq: int, stop: int) -> None:
        """Takes the open chunk's steps up to `stop`, in every lane."""
        keys = self._keys.get(self.worker, seq * self.spec.unroll, self.spec.unroll + 1)
        sample, seeds = self.rules.host.sample, np.broadcast_to(UNSEEDED, (stop + 1, self.spec.envs))
        if not sample.loads_to_seed:
            seeds = episode_seeds(keys[: stop + 1], self.spec.envs)
        with self._globals:
            if not self._seen:
                seed_globals(*keys[self._t, Purpose.STEP].tolist())
                [first] = episode_seeds(keys[self._t, None], self.spec.envs)
                if sample.native and sample.native.has_one_seed:  # and so the same, however they are grouped
                    first = first[0] // 2 + np.arange(len(first))
                self._seen = [self._reset(group, first[group.lanes]) for group in self._groups]
            turns = (
                self._turns(index, weights, seq, keys[:, Purpose.ACT], seeds)
                for index in range(len(self._groups))
            )
            for _ in itertools.zip_longest(*turns):
                pass
        self._t = stop

    def _reset(self, group: _Group, seeds: Array) -> Seen:
        frame = group.simulator.reset(seeds)
        self._builder.begin(self._t, group.lanes, frame)
        rewards = np.zeros((len(seeds), *self.spec.reward.shape), np.float32)
        return Seen(frame, rewards, np.ones(len(seeds), bool))

    def _turns(self, index: int, weights: Params, seq: int, keys: Array, seeds: Array) -> Iterator[None]:
        """One group's steps. It gives way to the other group whenever it has started work elsewhere."""
        (lanes, simulator, agent), builder = self._groups[index], self._builder
        limit, period, first_start = (
            self.rules.host.max_steps,
            self.spec.state_period,
            self.layout.first_start(seq),
        )
        for t in range(self._t, len(seeds) - 1):
            agent.start(weights, t, keys, self._seen[index])
            if not simulator.in_background:
                yield
            place, offset = divmod(t - first_start, period or 1)
            acted = agent.finish(with_state := bool(period and not offset))
            simulator.send(self._build_action(iter(acted.action)))
            if simulator.in_background:
                yield
            most = 0 if seq * self.spec.unroll + t == self._cut_at else limit
            results = simulator.receive(None if most is None else builder.lengths[lanes] >= most - 1)
            if with_state:
                builder.add_policy_state(place, lanes, acted.state)
            ended = builder.add(t, lanes, acted.action, acted.extras, results)
            if ended.size:
                first = simulator.begin(ended, seeds[t + 1, lanes][ended])
                builder.begin(t + 1, ended + lanes.start, first)
                for leaf, fresh in zip(results.frame, first, strict=True):
                    leaf[ended] = fresh
            is_first = results.terminated | results.truncated
            self._seen[index] = Seen(results.frame, results.reward.astype(np.float32), is_first)

"""The table against a brute-force model, under any order of inserts, losses and priority updates."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from replay_rig import Rig, numbers

import probe
from stepstream.replay.settings import RowKind
from stepstream_proto.chunk import Chunk
from stepstream_proto.stacks import step_batch

SETUPS = st.fixed_dictionaries(
    {
        "slots": st.lists(st.integers(1, 5), min_size=1, max_size=3),
        "alpha": st.sampled_from([0.5, None]),
        "sequence": st.none() | st.tuples(st.integers(1, 9), st.integers(1, 7)),
        "seed": st.integers(0, 99),
        "envs": st.sampled_from([3, 1, 2]),
        "unroll": st.sampled_from([3, 1, 2, 5]),
        "n_frames": st.sampled_from([4, None, 1, 2, 7]),
        "padding": st.sampled_from(["zero", "repeat"]),
        "layout": st.sampled_from(["flat", "stacked", "channels"]),
        "n_step": st.sampled_from([3, 1, 2, 6]),
        "gamma": st.sampled_from([0.9, 1.0, 0.0]),
        "frames": st.sampled_from(probe.FRAMES),
    }
)
WORKERS = st.integers(0, 2)


class TableModel(RuleBasedStateMachine):
    @initialize(setup=SETUPS)
    def build(self, setup):
        self.rig = Rig(**setup)
        self.priorities, self.given, self.default = {}, set(), 1.0
        self.ever, self.stale = [], 0

    @rule(worker=WORKERS, n=st.integers(1, 3), lost=st.sampled_from([0, 0, 0, 1, 4]))
    def insert(self, worker, n, lost):
        rig = self.rig
        worker %= len(rig.held)
        if lost:
            rig.lose(worker, lost)
        for _ in range(n):
            given = [self.priorities[key] for key in self.given if key in self.priorities]
            self.default = max(given, default=self.default)
            complete = rig.insert(worker).complete()
            self.ever += [key for key in complete if key not in self.priorities]
            self.priorities = {key: self.priorities.get(key, self.default) for key in complete}
        self.check()

    @rule(seed=st.integers(0, 999))
    def update(self, seed):
        if self.rig.settings.alpha is None or not self.ever:
            return
        rng = np.random.default_rng(seed)
        keys, values = rng.choice(self.ever, 6).tolist(), rng.integers(1, 4, 6).tolist()
        self.rig.update(keys, np.square(values) * rng.choice([-1, 1], 6))
        for key, value in zip(keys, values, strict=True):
            if key in self.priorities:
                self.priorities[key] = value
                self.given.add(key)
            else:
                self.stale += 1
        assert self.rig.selector.stale_updates == self.stale
        self.check()

    @rule(worker=WORKERS)
    def read_chunks(self, worker):
        rig = self.rig
        worker %= len(rig.held)
        found = {seq: rig.table.ring.encoded(worker, seq) for seq in range(-2, rig.heads[worker] + 2)}
        held = [seq for seq, encoded in found.items() if encoded is not None]
        assert held == list(rig.held[worker])
        for seq in held[:1]:
            batch = step_batch(Chunk.decode(found[seq], rig.table.layout), rig.table.layout)
            assert (batch.worker, batch.seq, batch.policy_version) == (worker, seq, seq)
            rig.oracle.check(batch)

    def check(self):
        rig, table, keys = self.rig, self.rig.table, sorted(self.priorities)
        assert table.held == sum(map(len, rig.held))
        assert table.mass(RowKind(bool(rig.length))) == sum(self.priorities.values())
        assert np.unique(rig.drawn_keys(100 * len(keys) + 1)).tolist() == keys
        if keys:
            batch = rig.sample(min(2 * len(keys), 64))
            rig.oracle.check(batch)
            assert batch.weight.tolist() == [self.priorities[key] for key in numbers(batch.key).tolist()]
            steps = batch.transitions if rig.length else batch
            assert (steps.policy_version == rig.oracle.locate(steps.key)[2] // rig.oracle.unroll).all()


@pytest.mark.parametrize("examples", [50, pytest.param(150, marks=pytest.mark.slow)])
def test_the_table_holds_exactly_the_models_windows(examples):
    run_state_machine_as_test(TableModel, settings=settings(max_examples=examples, stateful_step_count=20))

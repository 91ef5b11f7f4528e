"""What a learner receives from the running service, against each suite's own API."""

import itertools

import numpy as np
import pytest
from suite_oracles import LANES, SEED, SERVED, STEPS, Trace, assert_matches_suite, each

import stepstream
from stepstream.envs import make_env
from stepstream_proto import tree

pytestmark = pytest.mark.suite
UNROLL = 16
SMALL = {"count": 1, "envs": LANES, "unroll": UNROLL, "gpus": 0}


def served_trace(case):
    config = {
        "backend": "inline",
        "seed": SEED,
        "env": {"id": case.id, "kwargs": case.env_kwargs},
        "workers": SMALL,
        "replay": {"mode": "queue", "capacity": LANES * STEPS},
    }
    with stepstream.start(config) as run:
        batches = list(itertools.islice(run.steps(timeout=300), STEPS // UNROLL))
    assert [batch.seq for batch in batches] == list(range(len(batches)))

    def joined(field):
        return tree.map_leaves(
            lambda *parts: np.concatenate(parts), *(getattr(b.step, field) for b in batches)
        )

    fields = ("act", "obs", "reward", "is_terminated", "is_truncated", "init_obs")
    return Trace(batches[0].first_obs, *map(joined, fields))


@each(SERVED)
def test_service_equals_the_suite_step_for_step(case):
    trace = served_trace(case)
    assert_matches_suite(case, trace)
    if case.suite == "jumanji":
        assert_actions_were_allowed(trace)


def assert_actions_were_allowed(trace):
    def mask(obs):
        return dict(tree.items(obs))[("action_mask",)]

    after = mask(trace.obs).copy()
    ended = (trace.terminated | trace.truncated).astype(bool)
    after[ended] = mask(trace.init_obs)[ended]
    before = np.concatenate([mask(trace.first_obs)[None], after[:-1]])
    assert not before.all()
    for t, lane in np.ndindex(STEPS, LANES):
        allowed, action = before[t, lane], np.atleast_1d(trace.act[t, lane])
        is_by_agent = trace.reward.ndim == 3
        assert allowed[(np.arange(len(action)), action) if is_by_agent else tuple(action)].all()


def test_a_learner_samples_jumanjis_stacked_pytrees_with_their_masks():
    config = {"backend": "inline", "env": "jumanji/Minesweeper-v0", "frame_stack": 2, "workers": SMALL}
    with stepstream.start(config, {"replay.capacity": LANES * STEPS}) as run:
        batch = run.sample(64, timeout=300)
    assert (batch.obs.board.shape, batch.obs.action_mask.shape) == ((64, 200), (64, 10, 10))
    np.testing.assert_array_equal(batch.next_obs.board[:, :100], batch.obs.board[:, 100:])
    square = np.arange(64), *batch.act.T
    assert batch.obs.action_mask[square].all() and not batch.next_obs.action_mask[square].any()


def test_a_learner_publishes_params_to_gymnax(cluster):
    config = {"env": "gymnax/CartPole-v1", "workers": SMALL, "replay": {"mode": "queue", "capacity": 1024}}
    with stepstream.start(config) as run:
        batches = itertools.islice(run.steps(timeout=300), 200)
        assert not next(batches).step.is_terminated.all()
        run.publish_env_params(make_env("gymnax/CartPole-v1", x_threshold=0.0).params)
        assert any(batch.step.is_terminated.all() for batch in batches)

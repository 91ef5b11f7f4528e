"""What a Policy and a HostPolicy are given on a host environment, and what is stored of them."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gym_envs import Oracle, Walk, assert_same, chunks, done

from stepstream import HostPolicy, Policy
from stepstream_proto import tree
from stepstream_proto.params import encode_params
from stepstream_proto.stacks import step_batch
from stepstream_workers import device
from stepstream_workers.building import source_of
from stepstream_workers.evaluation import evaluate
from stepstream_workers.keys import Purpose, lane_keys
from stepstream_workers.loading.job import Job


def extras_of(params, obs, state, ctx):
    seen = {"obs": obs["pixels"], "state": state, "gain": params["gain"] + 0 * ctx.lane}
    return seen | {name: getattr(ctx, name) for name in ("lane", "prev_action", "prev_reward", "is_first")}


def jax_policy(env, key):
    def act(params, key, obs, state, ctx):
        extras = extras_of(params, obs, state, ctx) | {"key": key}
        return jax.random.randint(key, (), 0, 3), state + 0.5, extras

    return Policy(act, {"gain": jnp.float32(1)}, 10)


def host_policy(env, key):
    def act(params, rng, obs, state, ctx):
        extras = tree.map_leaves(np.array, extras_of(params, obs, state, ctx))
        for given in obs["pixels"], ctx.prev_action, ctx.is_first:
            given[:] = 1  # which must reach nothing that is stored
        return rng.integers(3, size=len(state)), state + 0.5, extras

    return HostPolicy(act, collections.OrderedDict(gain=np.float32(1), count=np.int64(0)), 10)


BOTH = pytest.mark.parametrize("policy", [jax_policy, host_policy])


@BOTH
@pytest.mark.parametrize(
    ("layout", "padding", "threads"), [("flat", "zero", 1), ("channels", "repeat", 2), (None, "zero", 2)]
)
def test_a_policy_sees_the_stacks_that_are_stored_and_its_own_past(
    policy, layout, padding, threads, monkeypatch
):
    monkeypatch.setattr(device, "_threads", threads)
    stacking = {"n_frames": 3, "layout": layout, "padding": padding} if layout else {}
    batches = chunks(3, worker=1, env=Walk, policy=policy, workers=2, state_period=5, **stacking)
    age, action, reward = np.zeros((3, 4))
    for batch in batches:
        obs, step = batch.first_obs["pixels"], batch.step
        assert_same(batch.first_state, 10 + age / 2)
        for t, ended in enumerate(done(step)):
            seen = {name: leaf[t] for name, leaf in batch.extras.items() if name != "key"}
            past = {"prev_action": action, "prev_reward": reward, "is_first": age == 0}
            assert_same(seen, past | {"obs": obs, "state": 10 + age / 2, "lane": 4 + np.arange(4), "gain": 1})
            if policy is jax_policy:
                assert_same(batch.extras["key"][t], lane_keys(0, 1, 5 * batch.seq + t, 4, Purpose.ACT))
            age, action, reward = (np.where(ended, 0, x) for x in (age + 1, step.act[t], step.reward[t]))
            obs = np.where(
                ended.reshape(-1, *[1] * (obs.ndim - 1)), step.init_obs["pixels"][t], step.obs["pixels"][t]
            )
    assert sum(done(batch.step).sum() for batch in batches) > 4


@BOTH
def test_a_policys_steps_are_gymnasiums_and_repeat(policy):
    oracle, batches = Oracle(Walk), chunks(3, env=Walk, policy=policy)
    for batch in batches:
        oracle.check(batch)
    assert_same(batches, chunks(3, env=Walk, policy=policy))
    assert len({batch.step.act.tobytes() for batch in batches}) == 3


@BOTH
def test_a_chunk_has_the_weights_that_stood_when_it_was_dispatched(policy):
    source = source_of(Job(env=Walk, policy=policy, envs=2, unroll=2))
    source.start()
    first = source.dispatch()
    source.set_weights(encode_params(source.rules.weights | {"gain": np.float32(7)}), 1)
    batches = [step_batch(source.fetch(each), source.layout) for each in (first, source.dispatch())]
    assert [(b.policy_version, *np.unique(b.extras["gain"])) for b in batches] == [(0, 1), (1, 7)]


@BOTH
def test_policy_states_are_stored_at_their_period_across_chunks(policy):
    source = source_of(Job(env=Walk, policy=policy, envs=2, unroll=4, state_period=3))
    source.start()
    for seq in range(3):
        chunk = source.fetch(source.dispatch())
        due = step_batch(chunk, source.layout).extras["state"][source.layout.first_start(seq) :: 3]
        assert_same(source.layout.starts.read(chunk.sections)[: len(due)], due)


def test_a_typed_key_may_be_a_policys_state():
    def policy(env, key):
        def act(params, key, obs, state, ctx):
            state, own = jax.random.split(state)
            return jax.random.randint(own, (), 0, 3), state, {}

        return Policy(act, None, jax.random.key(5))

    [batch] = chunks(1, env=Walk, policy=policy, state_period=5)
    assert_same(batch.first_state, np.tile(np.uint32([0, 5]), (4, 1)))
    assert len(set(batch.step.act[0])) == 1


def test_a_factory_can_ask_a_host_environment_for_its_shapes():
    def policy(env, key):
        assert env.get_obs_shape(env.config) == {"pixels": (12,), "place": (4,)}
        assert env.reset(key, env.params, env.config)[0]["pixels"].dtype == np.uint8
        return Policy(lambda *_: (env.get_action_space(env.config).n - 1, None, None))

    assert (chunks(1, env=Walk, policy=policy, n_frames=2)[0].step.act == 2).all()


@BOTH
def test_evaluation_scores_each_lanes_first_episode_and_the_same_ones_each_time(policy):
    source = source_of(Job(env=Walk, policy=policy, envs=4, unroll=3, is_eval=True))
    first, again = evaluate(source, 100), evaluate(source, 100)
    step = chunks(1, env=Walk, policy=policy, unroll=7)[0].step
    lengths = done(step).argmax(axis=0) + 1
    assert_same(first.lengths, lengths)
    np.testing.assert_allclose(first.returns, step.reward.cumsum(axis=0)[lengths - 1, range(4)], rtol=1e-6)
    assert_same((first.returns, first.info["t"]), (again.returns, lengths))

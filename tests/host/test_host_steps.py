"""A host source's steps, against Gymnasium's own API under the same seeds and actions."""

import functools
import logging

import gymnasium as gym
import numpy as np
import pytest
from gym_envs import Oracle, Walk, assert_same, chunks, done
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector

from stepstream_proto import tree
from stepstream_proto.chunk import Chunk
from stepstream_proto.last_info import LastInfo
from stepstream_proto.stacks import step_batch
from stepstream_workers import device
from stepstream_workers.building import source_of
from stepstream_workers.loading.job import Job
from stepstream_workers.random_policy import random_policy

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:.*share the same object")
MODES = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)


def checked(oracle, n=4, **settings):
    batches = chunks(n, **settings)
    for batch in batches:
        oracle.check(batch)
    assert len(oracle.ends) >= 4
    return batches


@pytest.mark.parametrize(
    ("name", "limit"), [("CartPole-v1", None), ("Pendulum-v1", 6), ("Blackjack-v1", None)]
)
def test_a_registered_environment(name, limit):
    oracle = Oracle(lambda: gym.make(name, max_episode_steps=limit), seed=3)
    checked(oracle, worker=2, env=f"gymnasium/{name}", seed=3, unroll=12, max_episode_steps=limit)


def test_a_limit_above_the_registered_one_replaces_it():
    [batch] = chunks(1, env="gymnasium/Pendulum-v1", envs=1, unroll=210, max_episode_steps=205)
    assert np.flatnonzero(batch.step.is_truncated).tolist() == [204]


@pytest.mark.parametrize(
    ("n_frames", "padding", "unroll"), [(3, "zero", 5), (4, "repeat", 1), (2, "zero", 9)]
)
def test_stacks_of_dict_observations_in_reused_buffers(n_frames, padding, unroll):
    stacking = {"n_frames": n_frames, "padding": padding}
    batches = checked(Oracle(Walk, **stacking), 12, env=Walk, unroll=unroll, layout="stacked", **stacking)
    assert batches[0].step.obs["place"].dtype == np.float64
    assert set(batches[0].step.info) == {"t", "more"}


def test_steps_depend_on_neither_the_unroll_nor_the_groups(monkeypatch):
    def steps(threads, unroll):
        monkeypatch.setattr(device, "_threads", threads)
        batches = chunks(12 // unroll, env=Walk, envs=5, unroll=unroll)
        return tree.map_leaves(lambda *parts: np.concatenate(parts), *(batch.step for batch in batches))

    assert_same(steps(1, 12), steps(2, 3))


@MODES
@pytest.mark.parametrize("limit", [None, 3])
def test_a_sync_vector_in_every_mode(mode, limit):
    def make():
        return SyncVectorEnv([Walk] * 2, copy=False, autoreset_mode=mode)

    checked(Oracle(Walk, limit=limit), env=make, envs=6, max_episode_steps=limit)


@MODES
@pytest.mark.parametrize("shared_memory", [True, False])
def test_an_async_vector_in_every_mode(mode, shared_memory):
    def make(num_envs):
        return AsyncVectorEnv([Walk] * num_envs, shared_memory, copy=False, autoreset_mode=mode)

    checked(Oracle(Walk), env=make)


@MODES
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("limit", [None, 3])
def test_a_wrapped_vector_in_every_mode(mode, kind, limit):
    def make(num_envs=3):
        return vector.TransformReward(kind([Walk] * num_envs, copy=False, autoreset_mode=mode), lambda r: -r)

    def single():
        return gym.wrappers.TransformReward(Walk(), lambda reward: -reward)

    if limit and kind is AsyncVectorEnv and mode is AutoresetMode.SAME_STEP:
        make = functools.partial(make, 1)
    oracle = Oracle(single, limit=limit, reseeds=bool(limit) or mode is not AutoresetMode.SAME_STEP)
    checked(oracle, env=make, max_episode_steps=limit)


@MODES
def test_a_vector_whose_info_is_a_list(mode):
    def make(num_envs):
        return vector.DictInfoToList(SyncVectorEnv([Walk] * num_envs, autoreset_mode=mode))

    batches = checked(Oracle(Walk, reseeds=mode is not AutoresetMode.SAME_STEP), env=make)
    assert batches[0].step.info["t"].all()


def test_a_wrapper_that_keeps_totals_gives_each_lane_a_copy_and_says_what_that_costs(caplog):
    def make():
        return vector.RecordEpisodeStatistics(SyncVectorEnv([Walk] * 2))

    with caplog.at_level(logging.WARNING):
        batches = chunks(4, env=make, info=("episode",))
    assert "RecordEpisodeStatistics" in caplog.text and "2 times the work" in caplog.text
    oracle, lengths = Oracle(Walk), []
    for batch in batches:
        oracle.check(batch._replace(step=batch.step._replace(info={})))
        lengths += batch.step.info["episode"]["l"][done(batch.step)].tolist()
    assert lengths == [length for _, length, _ in oracle.ends]


def test_a_native_vector_in_next_step_mode_stores_no_reset_as_a_step():
    class OneLane(gym.Env):
        def __init__(self):
            self.env = gym.make_vec("CartPole-v1", 1, "vector_entry_point")

        def reset(self, seed):
            return self.env.reset(seed=seed)[0][0], {}

        def step(self, action):
            return *(value[0] for value in self.env.step(np.array([action]))[:4]), {}

    def make(num_envs):
        return gym.make_vec("CartPole-v1", num_envs, "vector_entry_point")

    batches = checked(Oracle(OneLane), env=make, unroll=12)
    assert all((batch.step.reward == 1).all() for batch in batches)  # a reset step has none


def test_a_native_vector_in_same_step_mode_with_batched_final_observations():
    class Batched(VectorWrapper):
        def step(self, actions):
            *stepped, info = self.env.step(actions)
            if "final_obs" in info:
                finals = [each or self.single_observation_space.sample() for each in info["final_obs"]]
                info["final_obs"] = tree.map_leaves(lambda *leaves: np.stack(leaves), *finals)
            return *stepped, info

    def make(num_envs):
        return Batched(SyncVectorEnv([Walk] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP))

    checked(Oracle(Walk, reseeds=False), env=make)


def test_wrappers_and_obs_to_array_from_the_config():
    def convert(obs):
        return {"x": obs[:2].astype(np.float16)}

    def single():
        env = gym.wrappers.NormalizeReward(gym.wrappers.FlattenObservation(Walk()), gamma=0.5)
        return gym.wrappers.TransformObservation(env, convert, None)

    wrappers = ("gymnasium.wrappers:FlattenObservation", {}), (gym.wrappers.NormalizeReward, {"gamma": 0.5})
    checked(Oracle(single), env=Walk, wrappers=wrappers, obs_to_array=convert)


def test_obs_to_array_is_given_one_lane_of_a_vector():
    def make(num_envs):
        return vector.ClipReward(SyncVectorEnv([Walk] * num_envs), max_reward=1e9)

    def single():
        return gym.wrappers.TransformObservation(Walk(), lambda obs: obs["place"][::-1], None)

    checked(Oracle(single), env=make, obs_to_array=lambda obs: obs["place"][::-1])


class Team(gym.Env):
    """Composite actions, which it checks and then overwrites, and a reward for each of two agents."""

    observation_space = spaces.Discrete(5)
    action_space = spaces.Dict(
        move=spaces.Box(-1, 1, (2,), np.float64),
        keys=spaces.Tuple([spaces.Discrete(2, start=4), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])]),
    )

    def reset(self, *, seed=None, options=None):
        self.t = seed % 2
        return self.t, {}

    def step(self, action):
        assert np.abs(action["move"]).max() <= 1 and self.action_space["keys"].contains(action["keys"])
        reward, self.t = action["move"].astype(np.float32) + action["keys"][0], self.t + 1
        action["move"][:] = 9
        return self.t, reward, self.t == 4, False, {}


def test_composite_actions_and_a_reward_for_each_agent():
    batches = checked(Oracle(Team), env=Team)
    assert batches[0].step.reward.shape == (5, 4, 2)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_chunks_ends_have_each_episodes_totals_and_last_info(mode):
    def make(num_envs):
        return VectorWrapper(SyncVectorEnv([Walk] * num_envs, autoreset_mode=mode))

    source = source_of(Job(env=make if mode else Walk, envs=4, unroll=6, info=("won",)))
    oracle, found = Oracle(Walk, reseeds=mode is not AutoresetMode.SAME_STEP), []
    source.start()
    for _ in range(3):
        chunk = Chunk.decode(source.fetch(source.dispatch()).encode(), source.layout)
        oracle.check(step_batch(chunk, source.layout))
        ends, last = source.layout.ends.read(chunk.sections), LastInfo(source.layout)
        info = last.info(*last.read(chunk)[3:5])
        found += zip(ends.episode_return, ends.length, info["t"], info["won"], strict=True)
    assert found == [(np.float32(total), n, info["t"], info["won"]) for total, n, info in oracle.ends]
    assert {won for *_, won in found} == {False, True}


@pytest.mark.parametrize("unroll", [1, 4])
def test_under_fixed_weights_a_new_source_truncates_the_step_that_the_last_took_ahead(unroll):
    job = Job(env=Walk, envs=4, unroll=unroll, n_frames=3, layout="stacked", has_fixed_weights=True)
    oracle, state = Oracle(Walk, n_frames=3), None
    for _ in range(4):
        source = source_of(job)
        source.resume(state) if state else source.start()
        for index in range(2):
            chunk = source.fetch(source.dispatch())
            oracle.check(step_batch(chunk, source.layout), cut_first_step=bool(state) and not index)
            lengths = source.layout.ends.read(chunk.sections).length.tolist()
            assert lengths == [length for _, length, _ in oracle.ends[len(oracle.ends) - len(lengths) :]]
        state = chunk.resume
    assert oracle.next_seq == 8


@pytest.mark.parametrize("env", [Walk, Team])
def test_random_actions_drawn_a_chunk_at_a_time_are_those_drawn_at_each_step(env):
    assert_same(chunks(3, env=env, has_fixed_weights=True), chunks(3, env=env, policy=random_policy))


def test_running_ahead_changes_no_step():
    assert_same(chunks(3, env=Walk, n_frames=2), chunks(3, env=Walk, n_frames=2, has_fixed_weights=True))

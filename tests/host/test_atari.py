"""`ale/`, against ALE's own vector environment in its default mode."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from ale_py import AtariEnv, AtariVectorEnv
from gym_envs import assert_same, chunks, done, finished, scores
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from stepstream import HostPolicy, Policy
from stepstream_workers.building import source_of
from stepstream_workers.keys import Purpose, lane_keys
from stepstream_workers.loading.job import Job, JobError


def fire(env, key):
    return Policy(lambda params, key, obs, state, ctx: (1, None, {}))


@pytest.mark.parametrize("settings", [{}, {"max_num_frames_per_episode": 200, "grayscale": False}])
def test_each_lane_is_ales_own_game_without_its_reset_steps(settings):
    [batch] = chunks(1, env="ale/breakout", env_kwargs=settings, envs=2, unroll=300)
    step, seeds = batch.step, lane_keys(0, 0, 0, 2, Purpose.RESET)[:, 1] >> 1
    for lane, seed in enumerate(seeds.tolist()):
        own = {"stack_num": 1, "repeat_action_probability": 0.25, "reward_clipping": False}
        env = AtariVectorEnv("breakout", 1, **own | settings)
        assert_same(batch.first_obs[lane], env.reset(seed=seed)[0][0, 0])
        for t in range(300):
            obs, *results, info = env.step(step.act[t, lane : lane + 1])
            found = step.obs, step.reward, step.is_terminated, step.is_truncated, step.info["lives"]
            assert_same([each[t, lane] for each in found], [obs[0, 0], *np.ravel(results), info["lives"][0]])
            if done(step)[t, lane]:
                assert_same(step.init_obs[t, lane], env.step(np.zeros(1, int))[0][0, 0])
    assert (step.is_truncated if settings else step.is_terminated).any(axis=0).all()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_factory_may_return_ales_own_vector(mode):
    settings = {"max_num_frames_per_episode": 100}

    def make(num_envs):
        own = {"stack_num": 1, "repeat_action_probability": 0.25, "reward_clipping": False}
        return AtariVectorEnv("pong", num_envs, autoreset_mode=mode, **own | settings)

    [theirs] = chunks(1, env=make, envs=1, unroll=60, obs_to_array=lambda obs: obs[0], info=())
    assert_same(theirs, *chunks(1, env="ale/pong", env_kwargs=settings, envs=1, unroll=60, info=()))
    assert theirs.step.is_truncated.sum() >= 2


def never_fire(env, key):
    return HostPolicy(lambda params, rng, obs, state, ctx: (np.zeros(len(obs), int), state, {}))


def test_with_episodic_life_a_game_goes_on_after_an_episode_until_its_last_life():
    settings = {"episodic_life": True, "use_fire_reset": False}
    [batch] = chunks(1, env="ale/breakout", env_kwargs=settings, policy=fire, envs=1, unroll=400)
    step = batch.step
    ends = np.flatnonzero(step.is_terminated)
    assert step.info["lives"][ends[:6], 0].tolist() == [4, 3, 2, 1, 0, 4]
    is_same_frame = [np.array_equal(step.obs[t], step.init_obs[t]) for t in ends[:5]]
    assert is_same_frame == [True, True, True, True, False]


def test_each_life_begins_with_a_step_of_fire_that_no_episode_includes():
    settings = {"repeat_action_probability": 0.0}
    job = {"env_kwargs": settings | {"episodic_life": True}, "policy": never_fire, "envs": 2, "unroll": 250}
    [batch] = chunks(1, env="ale/breakout", **job)
    step, seeds = batch.step, lane_keys(0, 0, 0, 2, Purpose.RESET)[:, 1] >> 1
    assert (step.is_terminated.sum(axis=0) > 5).all()
    for lane, seed in enumerate(seeds.tolist()):
        env = AtariVectorEnv("breakout", 1, stack_num=1, **settings)
        env.reset(seed=seed)
        assert_same(batch.first_obs[lane], env.step(np.array([1]))[0][0, 0])
        for t in range(250):
            obs, _, is_over, _, _ = env.step(np.array([0]))
            assert_same(step.obs[t, lane], obs[0, 0])
            if is_over[0]:
                env.step(np.array([0]))  # its reset
            if step.is_terminated[t, lane]:
                assert_same(step.init_obs[t, lane], env.step(np.array([1]))[0][0, 0])


@pytest.mark.parametrize("fires", [False, True])
def test_scores_are_whole_games_unclipped_while_the_learner_gets_clipped_lives(fires):
    def job(**kwargs):
        own = {"episodic_life": True, "use_fire_reset": fires, "max_num_frames_per_episode": 1600}
        return {"env": "ale/space_invaders", "env_kwargs": own | kwargs, "envs": 1, "unroll": 410}

    [clipped], [true] = chunks(1, **job(reward_clipping=True)), chunks(1, **job())
    assert_same(clipped.step.reward, true.step.reward.clip(-1, 1))
    assert sorted(clipped.step.info) == ["episode_frame_number", "lives"]
    last = np.flatnonzero(true.step.is_truncated | (true.step.info["lives"] == 0))[0]
    score, first_life = true.step.reward[: last + 1].sum(), np.flatnonzero(done(true.step))[0]
    assert first_life < last and score > clipped.step.reward.sum()

    episodes, log = finished(1, **job(reward_clipping=True))
    assert (episodes.returns.tolist(), episodes.lengths.tolist()) == ([score], [last + 1])
    assert log.latest_totals() == (score, 1)
    for steps in 1000, first_life + 1:
        [evaluation] = scores(steps, **job(reward_clipping=True))
        length = min(steps, last + 1)
        assert (*evaluation.returns, *evaluation.lengths) == (true.step.reward[:length].sum(), length)


@pytest.mark.parametrize("is_vector", [False, True])
def test_gymnasiums_atari_loads_its_rom_only_as_the_worker_starts(monkeypatch, is_vector):
    def make():
        return gym.make("ALE/Breakout-v5", max_episode_steps=4, obs_type="ram")

    env = (lambda: VectorWrapper(SyncVectorEnv([make]))) if is_vector else make
    with contextlib.closing(source_of(Job(env=env, envs=1, unroll=8))) as source:
        source.start()
        source.fetch(source.dispatch())
        monkeypatch.setattr(AtariEnv, "load_game", lambda _: pytest.fail("it loaded the ROM again"))
        assert source.fetch(source.dispatch()).n_ends == 2


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("Pong", {}, "did you mean 'pong'"),
        ("pong", {"stack_num": 4}, "frame_stack.n_frames"),
        ("pong", {"frame_skip": 2}, "did you mean 'frameskip'"),
        ("pong", {"frameskip": 0}, "frameskip=0 is not from 1"),
        ("pong", {"grayscale": "no"}, "'no' is no bool"),
        ("pong", {"repeat_action_probability": 25}, "not from 0 to 1"),
    ],
)
def test_a_bad_name_or_setting_is_refused_by_its_cause(name, kwargs, message):
    with pytest.raises(JobError, match=message):
        chunks(1, env=f"ale/{name}", env_kwargs=kwargs)

"""`ale/`, against ALE's own vector environment in its default mode."""

import numpy as np
import pytest
from ale_py import AtariVectorEnv
from gym_envs import assert_same, chunks, done

from stepstream import Policy
from stepstream_workers.keys import Purpose, lane_keys
from stepstream_workers.loading.job import JobError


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


def test_with_episodic_life_a_game_goes_on_after_an_episode_until_its_last_life():
    [batch] = chunks(
        1, env="ale/breakout", env_kwargs={"episodic_life": True}, policy=fire, envs=1, unroll=400
    )
    step = batch.step
    ends = np.flatnonzero(step.is_terminated)
    assert step.info["lives"][ends[:6], 0].tolist() == [4, 3, 2, 1, 0, 4]
    is_same_frame = [np.array_equal(step.obs[t], step.init_obs[t]) for t in ends[:5]]
    assert is_same_frame == [True, True, True, True, False]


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

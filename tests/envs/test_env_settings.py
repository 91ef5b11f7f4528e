"""A config's randomisation, wrappers and time limit, through the compiled unroll."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stepstream import load_config
from stepstream.envs import Discrete, Environment, make_env
from stepstream.runtime.jobs import job_of
from stepstream_proto.params import encode_params
from stepstream_proto.stacks import step_batch
from stepstream_workers.compiled.unroll import Unroll
from stepstream_workers.envs import build_env, build_randomizer

LANES, EPISODE = 8, 3
KEY = np.zeros(2, np.uint32)
traces = []


class Limit(NamedTuple):
    max_steps: int = EPISODE


def showing_wind(config=Limit()):  # noqa: B008
    """Its observation is the `wind` that `reset` or `step` was given."""

    def reset(key, params, config):
        return params["wind"][None], 0

    def step(key, t, action, params, config):
        traces.append(params)
        return params["wind"][None], t + 1, 1.0, t + 1 >= config.max_steps, {}

    params = {"wind": np.float32(10), "gusts": 2}
    return Environment(config, params, lambda _: Discrete(2), lambda _: (1,), reset, step, gusty)


def gusty(key, params):
    return params | {"wind": params["wind"] + jax.random.uniform(key)}


def shift_reward(env, scale=1.0, add=0.0):
    def step(*args):
        obs, state, reward, done, info = env.step(*args)
        return obs, state, reward * scale + add, done, info

    return env._replace(step=step)


def unroll_of(**env):
    workers = {"count": 1, "envs": LANES, "unroll": 2 * EPISODE}
    return Unroll(job_of(load_config({"env": {"id": showing_wind, **env}, "workers": workers})))


def next_batch(unroll):
    return step_batch(unroll.fetch(unroll.dispatch()), unroll.layout)


def publish(unroll, wind):
    unroll.set_env_params(encode_params({"wind": wind, "gusts": 2}))


def test_each_lane_keeps_its_own_draw_and_follows_published_params_without_a_recompile():
    unroll = unroll_of(randomize=True)
    first, second = next_batch(unroll), next_batch(unroll)
    drawn = first.first_obs
    assert len(np.unique(drawn)) == LANES and ((drawn >= 10) & (drawn < 11)).all()
    assert (first.step.obs == drawn).all() and (second.step.obs == drawn).all()
    assert (second.step.init_obs[EPISODE - 1] == drawn).all()

    traced = len(traces)
    for wind in (20.0, 30.0):
        publish(unroll, wind)
        np.testing.assert_allclose(next_batch(unroll).step.obs[0], drawn + wind - 10, atol=1e-5)
    assert len(traces) == traced


def test_params_drawn_at_each_reset_last_one_episode():
    unroll = unroll_of(randomize=gusty, randomize_on_reset=True)
    batch = next_batch(unroll)
    episodes = batch.step.obs.reshape(2, EPISODE, LANES)
    assert (episodes == episodes[:, :1]).all() and len(np.unique(episodes)) == 2 * LANES
    assert (batch.first_obs == batch.step.obs[0]).all()
    assert (batch.step.init_obs[EPISODE - 1] == batch.step.obs[EPISODE]).all()

    publish(unroll, 20.0)
    assert np.floor(next_batch(unroll).step.obs[:, 0, 0]).tolist() == [10] * EPISODE + [20] * EPISODE


def test_wrappers_apply_in_order_before_the_converter_and_params_are_shared_by_default():
    wrappers = [{"id": shift_reward, "kwargs": {"add": 2}}, {"id": shift_reward, "kwargs": {"scale": 10}}]
    unroll = unroll_of(wrappers=wrappers, obs_to_array=lambda obs: jnp.tile(obs, 2), max_episode_steps=5)
    step = next_batch(unroll).step
    assert (step.reward == 30).all() and step.obs[0].tolist() == [[10, 10]] * LANES
    assert step.is_truncated[:, 0].tolist() == [0, 0, 0, 0, 1, 0] and not step.is_terminated.any()

    with pytest.raises(ValueError, match="differ at wind"):
        publish(unroll, np.zeros(2, np.float32))
    publish(unroll, 20.0)
    assert (next_batch(unroll).step.obs == 20).all()


@pytest.mark.parametrize(("id", "drawn"), [("cartpole-control", 4), ("pendulum-control", 2)])
def test_built_in_params_are_drawn_within_a_fifth(id, drawn):
    params = make_env(id).params
    factors = np.divide(jax.jit(build_randomizer(id, True, build_env(id)))(KEY, params), params)
    assert np.count_nonzero(factors != 1) == drawn and (abs(factors - 1) <= 0.2).all()


def test_a_sampler_may_take_the_key_alone_as_myriads_do():
    randomize = build_randomizer(
        showing_wind, lambda key, most=4.0: {"wind": most, "gusts": 1}, build_env(showing_wind)
    )
    assert randomize(KEY, showing_wind().params) == {"wind": 4, "gusts": 1}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"id": "catch-pixels", "randomize": True}, "catch-pixels has no sample_params_fn"),
        ({"randomize": lambda key: {"wind": 1.0}}, "return the same tree with the same shapes"),
        ({"randomize": lambda key: {"wind": 1.0, "gusts": 1.5}}, r"drew a float for params\['gusts'\]"),
        ({"wrappers": [{"id": lambda env: None}]}, "what the wrapper .* returned is None"),
        ({"wrappers": [{"id": shift_reward, "kwargs": {"scal": 2}}]}, "did you mean 'scale'"),
        ({"wrappers": ["shift_reward"]}, "names no function"),
        ({"id": lambda: showing_wind()._replace(params={"mode": "calm"})}, r"params\['mode'\] is a str"),
    ],
)
def test_bad_settings_are_refused(env, message):
    with pytest.raises(ValueError, match=message):
        unroll_of(**env).compile()


@dataclasses.dataclass(frozen=True)
class Nested:
    task: Limit

    @property
    def max_steps(self):
        return self.task.max_steps


class Plain:
    max_steps = EPISODE


@pytest.mark.parametrize("config", [Limit(), Nested(Limit()), Plain(), Plain])
def test_a_later_time_limit_reaches_any_kind_of_config(config):
    assert build_env(showing_wind, {"config": config}, max_episode_steps=9).config.max_steps == 9
    assert config.max_steps == EPISODE

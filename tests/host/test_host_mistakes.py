"""Mistakes with host environments are refused by their cause; `check` and `play` work on them."""

import dataclasses

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gym_envs import Walk, chunks, done
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import stepstream
from stepstream import HostPolicy, load_config
from stepstream.checking import CheckError
from stepstream.envs import make_env
from stepstream_workers.loading.job import Job, JobError
from stepstream_workers.loading.shipping import pack_job, unpack_job
from stepstream_workers.playing import player_of

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
SHARED = Walk()


def changed(observation_space=None, reset=None, step=None):
    """A factory of CartPole with other results."""

    class Changed(gym.Wrapper):
        def reset(self, **kwargs):
            return (reset or tuple)(self.env.reset(**kwargs))

        def step(self, action):
            return (step or tuple)(self.env.step(action))

    def make():
        env = Changed(gym.make("CartPole-v1"))
        env.observation_space = observation_space or env.observation_space
        return env

    return make


def acting(act, params=None):
    return lambda env, key: HostPolicy(lambda *_: act, params)


def at_the_end(obs):
    return {"env": changed(step=lambda r: (obs if r[2] else r[0], *r[1:])), "unroll": 99}


def later(first, then):
    """A policy whose extras change after an episode's first step."""

    def act(params, rng, obs, state, ctx):
        return [0] * 4, None, first if ctx.is_first.all() else then

    return lambda env, key: HostPolicy(act)


class Undeclared(gym.vector.VectorEnv):
    """It resets in the same step, and does not say so."""

    def __init__(self, makers):
        inner = SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)
        vars(self).update(
            {name: value for name, value in vars(inner).items() if name.endswith(("space", "num_envs"))}
        )
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self.reset, self.step = inner.reset, inner.step


class NoFinal(VectorWrapper):
    def step(self, actions):
        return *self.env.step(actions)[:4], {}


class Module:
    def state_dict(self):
        return {}

    def __call__(self):
        pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "gymnasium/Cartpole-v1"}, "did you mean 'CartPole-v1'"),
        ({"env": "gymnasium/absent_package:Maze-v0"}, "absent_package"),
        ({"env": "gymnasium/CartPole-v1", "env_kwargs": {"gravty": 1}}, "env.kwargs.*'gravty'"),
        ({"env": lambda: SHARED}, "the same object twice"),
        ({"env": lambda: SyncVectorEnv([Walk] * 3)}, "workers.envs=4 is no multiple of the 3 lanes"),
        ({"env": lambda: SyncVectorEnv([Walk] * 3), "is_eval": True}, "eval.envs=4"),
        ({"env": lambda num_envs: SyncVectorEnv([Walk] * 3)}, "heed its num_envs"),
        (
            {"env": lambda num_envs: SyncVectorEnv([Walk] * num_envs), "env_kwargs": {"num_envs": 3}},
            "leave out env.kwargs.num_envs",
        ),
        (
            {"env": lambda: NoFinal(SyncVectorEnv([Walk], autoreset_mode=AutoresetMode.SAME_STEP))},
            "final_obs",
        ),
        ({"env": changed(reset=lambda result: result[0])}, r"env.reset returned one value"),
        ({"env": changed(step=lambda result: result[:4])}, r"env.step returned 4 values"),
        ({"env": changed(step=lambda r: (r[0], {"a": 1}, *r[2:]))}, "a dict for reward"),
        ({"env": changed(step=lambda r: (*r[:2], np.zeros(2, bool), *r[3:]))}, "ends as a whole"),
        (
            {"env": changed(spaces.Box(0, 1, (1, 4)))},
            r"obs is float32\[4\], but its space is of float32\[1, 4\]",
        ),
        ({"env": changed(spaces.Box(0, 9, (4,), np.uint8))}, "correct the observation_space"),
        ({"env": changed(spaces.Text(9))}, "Text space.*env.obs_to_array"),
        (
            {
                "env": changed(step=lambda r: (*r[:4], {"x": 0.5 if r[2] else np.int8(0)})),
                "unroll": 99,
                "info": ("x",),
            },
            r"info\['x'\] is 0.5",
        ),
        (at_the_end(obs=np.ones(1, np.float32)), r"obs is array\(\[1.\].*at first it was float32\[4\]"),
        (
            {
                "env": changed(step=lambda r: (*r[:4], {"x": 2**53 + 1 if r[2] else 0})),
                "unroll": 99,
                "info": ("x",),
            },
            r"info\['x'\] is 9007199254740993",
        ),
        (
            {"env": changed(step=lambda r: (r[0], None if r[2] else 1, *r[2:])), "unroll": 99},
            "reward is None",
        ),
        ({"env": Walk, "envs": 1024, "envs_is_default": True}, "set workers.envs, for example to 32"),
        (
            {"env": lambda: VectorWrapper(gym.vector.AsyncVectorEnv([Walk], shared_memory=False))},
            "would give a reset as a step",
        ),
        (at_the_end(obs=None), "obs is None"),
        (
            {
                "env": changed(
                    spaces.Box(0, 9, (), np.uint8), lambda r: (0, {}), lambda r: (np.int64(300), *r[1:])
                )
            },
            "obs is np.int64.300",
        ),
        (
            {"env": changed(step=lambda r: (r[0], 1.0 if r[2] else np.ones(2), *r[2:])), "unroll": 99},
            "the reward is 1.0",
        ),
        (
            {
                "env": changed(step=lambda r: (*r[:4], {"x": np.ones(1 if r[2] else 3)})),
                "unroll": 99,
                "info": ("x",),
            },
            r"info\['x'\] is array",
        ),
        ({"env": lambda: Undeclared([Walk] * 4), "unroll": 9}, "does not say so"),
        (
            {"env": "gymnasium/Pendulum-v1", "policy": acting((np.zeros((1, 4)), None, {}))},
            "axis of lanes first",
        ),
        (
            {"env": Walk, "policy": later({"logp": np.zeros(4)}, {"value": np.zeros(4)})},
            "'value'.* for extras",
        ),
        (
            {"env": Walk, "policy": later({"v": np.zeros(4, int)}, {"v": np.full(4, 0.5)})},
            r"float64\[4\]} for extras",
        ),
        ({"env": "CartPole-v1"}, "write gymnasium/CartPole-v1"),
        ({"env": "gym/CartPole-v1"}, "did you mean 'gymnasium'"),
        (
            {"env": "ale/pong", "envs": 1, "policy": acting(([6], None, {}))},
            r"action 6, which is not in Discrete\(6",
        ),
        ({"env": Walk, "info": ("wno",)}, "did you mean 'won'"),
        ({"env": Walk, "randomize": True}, "Walk is a host environment"),
        (
            {"env": Walk, "wrappers": (("gymnasium.wrappers.vector:ClipReward", {}),)},
            "wrong kind for a single",
        ),
        ({"env": Walk, "wrappers": ((lambda env: None, {}),)}, "must return a gymnasium.Env"),
        ({"env": "cartpole-control", "policy": acting(None)}, "cartpole-control is a JAX environment"),
        ({"env": Walk, "policy": acting((0, None, {}))}, "for each of 4 lanes"),
        ({"env": Walk, "policy": acting((np.zeros(4), None, {}))}, "return an integer"),
        ({"env": Walk, "policy": acting(([0] * 4, None, {"v": 1.0}))}, r"shape \(\) for extras.v"),
        ({"env": Walk, "policy": acting(([0] * 4, np.zeros(4), {}))}, "the policy's state"),
        ({"env": Walk, "policy": acting(None, Module())}, r"state_dict\(\)"),
    ],
)
def test_a_mistake_is_refused_by_its_cause(settings, message):
    with pytest.raises(JobError, match=message):
        chunks(2, **settings)


def test_an_entry_that_is_left_out_of_the_info_may_change():
    env = changed(step=lambda r: (*r[:4], {"x": 0.5 if r[2] else 0, "place": [1, 2]}))
    [batch] = chunks(1, env=env, unroll=99, info=("place",))
    assert done(batch.step).any() and list(batch.step.info) == ["place"]
    assert (batch.step.info["place"] == [1, 2]).all()


def test_a_class_is_a_factory():
    assert load_config({"env": Walk}).env.id is Walk


def test_an_environment_that_refuses_illegal_moves_starts():
    class Strict(gym.Env):
        action_space = spaces.Discrete(50)
        observation_space = spaces.Dict(action_mask=spaces.MultiBinary(50))

        def reset(self, **_):
            return {"action_mask": np.eye(50, dtype=np.int8)[7]}, {}

        def step(self, action):
            assert action == 7
            return self.reset()[0], 0.0, False, False, {}

    assert (chunks(1, env=Strict)[0].step.act == 7).all()


def test_a_flat_mask_keeps_the_first_multi_discrete_action_legal():
    class Strict(gym.Env):
        action_space, observation_space = spaces.MultiDiscrete([20, 30]), spaces.Discrete(1)

        def reset(self, **_):
            return 0, {"action_mask": np.isin(np.arange(50), [7, 29])}

        def step(self, action):
            assert action.tolist() == [7, 9]
            return 0, 0.0, False, False, {}

    assert len(chunks(1, env=Strict, policy=acting(([[7, 9]] * 4, None, {})))) == 1


def test_an_action_at_a_64_bit_bound_is_in_its_space():
    class Bounded(gym.Env):
        action_space = observation_space = spaces.Box(-0.1, 0.1, (1,), np.float64)

        def reset(self, **_):
            return np.zeros(1), {}

        def step(self, action):
            return action, 0.0, False, False, {}

    [batch] = chunks(1, env=Bounded, policy=acting(([[0.1], [-0.1], [0.0625], [0]], None, {})))
    assert batch.step.obs[0, :, 0].tolist() == [0.1, -0.1, 0.0625, 0]


def test_a_job_takes_along_what_the_script_registered_with_gymnasiums_own_classes(monkeypatch):
    own = dict(gym.registry)
    for name, base in ("Pendulum-v1", "Pendulum-v1"), ("LongPole-v0", "CartPole-v1"):
        monkeypatch.setitem(gym.registry, name, dataclasses.replace(own[base], id=name, max_episode_steps=7))
    packed = pack_job(Job(env="gymnasium/Pendulum-v1"), cloudpickle.Pickler)
    gym.registry["Pendulum-v1"] = own["Pendulum-v1"]
    del gym.registry["LongPole-v0"]
    unpack_job(packed)
    assert [gym.spec(name).max_episode_steps for name in ("Pendulum-v1", "LongPole-v0")] == [7, 7]


def test_make_env_gives_the_spaces_and_says_why_there_is_no_step():
    env = make_env("gymnasium/Acrobot-v1")
    assert (env.get_obs_shape(env.config), env.get_action_space(env.config).n) == ((6,), 3)
    with pytest.raises(JobError, match="host environment"):
        env.step(None, None, 0, None, env.config)


def test_a_host_suite_has_fewer_lanes_by_default():
    config = load_config({"env": "ale/pong"})
    assert config.workers.envs == 32
    assert load_config(config, {"workers.envs": 1024}).workers.envs == 1024
    assert load_config(config, {"env": "cartpole-control"}).workers.envs == 1024


@pytest.mark.slow
def test_check_takes_a_class():
    assert stepstream.check(Walk, {"workers.envs": 8}, measure=False).episodes


@pytest.mark.slow
def test_check_passes_a_sound_object_and_measures_it():
    report = stepstream.check(gym.make("CartPole-v1"), {"workers.envs": 8})
    assert not report.findings and report.episodes >= 32
    assert report.speed.steps_per_s > 0 and report.memory.step > 16


def test_check_refuses_a_factory_without_workers_envs_as_start_does():
    with pytest.raises(CheckError, match=r"\[setup\].*set workers.envs, for example to 32"):
        stepstream.check(lambda: Walk())


def test_check_plans_32_lanes_of_an_object():
    report = stepstream.check(Walk(), {"backend": "inline"}, steps=8, measure=False)
    assert report.config.workers.envs == 32


class SelfResetting(gym.Wrapper):
    def step(self, action):
        obs, *rest = self.env.step(action)
        return self.env.reset()[0] if rest[1] else obs, *rest


class Unseeded(gym.Wrapper):
    def reset(self, seed=None, options=None):
        return self.env.reset()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "kind"),
    [
        (changed(step=lambda r: (r[0], np.nan if r[2] else 1.0, *r[2:])), "nan"),
        (changed(step=lambda r: 1 / 0 if r[2] else r), "crash"),
        (lambda: SelfResetting(gym.make("CartPole-v1")), "self-reset"),
        (lambda: Unseeded(gym.make("CartPole-v1")), "host-random"),
    ],
)
def test_check_finds_a_fault(env, kind):
    try:
        report = stepstream.check(env, {"workers.envs": 32}, measure=False)
    except CheckError as error:
        report = error.report
    assert kind in [finding.kind for finding in report.findings]


def test_play_draws_every_state_from_the_first_to_the_last():
    player = player_of(Job(env=Walk))
    played = player.play(100)
    step = chunks(1, env=Walk, envs=1, unroll=7)[0].step
    assert played.length == done(step).argmax() + 1
    assert played.episode_return == pytest.approx(step.reward[: played.length].sum())
    assert [picture[0, 0, 0] for picture in player.pictures(played)] == [0, *range(2, played.length + 2)]


def test_play_shows_an_observed_image_where_nothing_renders():
    player = player_of(Job(env=lambda: SyncVectorEnv([Walk] * 2)))
    played = player.play(100)
    [batch] = chunks(1, env=Walk, envs=2, unroll=7)
    seen = [batch.first_obs["pixels"][0], *batch.step.obs["pixels"][: played.length, 0]]
    np.testing.assert_array_equal([picture[..., 2] for picture in player.pictures(played)], seen)
    with pytest.raises(JobError, match="nothing to draw"):
        player_of(Job(env=changed()))

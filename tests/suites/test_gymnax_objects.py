"""gymnax's own objects and wrappers, and wrappers in the style of PureJaxRL."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from own_objects import KEY, ends, run, sent, traced_info

import stepstream
from stepstream.envs import adapt, make_env
from stepstream_workers.envs import build_env
from stepstream_workers.envs.hosted import host_of

pytestmark = pytest.mark.suite
RIGHT = [1] * 12  # the pole falls within these
LOG = "gymnax.wrappers:LogWrapper", {}


@pytest.fixture
def gymnax():
    import gymnax.wrappers

    return gymnax


@pytest.fixture
def cartpole(gymnax):
    return gymnax.make("CartPole-v1")[0]


@pytest.fixture(scope="module")
def plain():
    return run(make_env("gymnax/CartPole-v1"), RIGHT)


class Wrapper:
    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)


class Scaled(Wrapper):
    @functools.partial(jax.jit, static_argnums=0)
    def step(self, key, state, action, params=None):
        obs, state, reward, terminated, truncated, info = self._env.step(key, state, action, params)
        return obs, state, 10 * reward, terminated, truncated, info | {"raw": {"reward": reward}}


class OneDone(Wrapper):
    def step(self, key, state, action, params=None):
        obs, state, reward, done, _ = self._env.step(key, state, action, params)
        return obs, state, -reward, done, {}


class Halved(Wrapper):
    def step_env(self, key, state, action, params):
        obs, state, reward, terminated, info = self._env.step_env(key, state, action, params)
        return obs, state, reward / 2, terminated, info


class Endless(Wrapper):
    def step(self, key, state, action, params=None):
        obs, state, reward, terminated, truncated, info = self._env.step(key, state, action, params)
        return obs, state, reward, jnp.bool_(False), truncated, info | {"fell": terminated}


class Repeated(Wrapper):
    def step(self, key, state, action, params=None):
        return self._env.step(key, self._env.step(key, state, action, params)[1], action, params)


class VecEnv(Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.reset = jax.vmap(env.reset, in_axes=(0, None))
        self.step = jax.vmap(env.step, in_axes=(0, 0, 0, None))


class Batch(Wrapper):
    def reset(self, key, params=None):
        return jax.vmap(self._env.reset, in_axes=(0, None))(jax.random.split(key, 4), params)

    def step(self, key, state, action, params=None):
        return jax.vmap(self._env.step, in_axes=(None, 0, None, None))(key, state, action, params)


class AutoReset(Wrapper):
    def step(self, key, state, action, params=None):
        obs, state, *rest = self._env.step(key, state, action, params)
        fresh = self._env.reset(key, params)
        return *jax.tree.map(functools.partial(jnp.where, rest[1]), fresh, (obs, state)), *rest


class Bound(Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self._own_step = env.step

    def step(self, key, state, action, params=None):
        return self._own_step(key, state, action, params)


def assert_same_steps(actual, expected):
    np.testing.assert_allclose(actual.obs, expected.obs, 1e-5, 1e-6)
    assert ends(actual.terminated) == ends(expected.terminated) is not None


def test_an_object_or_a_pair_is_the_same_as_its_id(gymnax, plain):
    env, params = gymnax.make("CartPole-v1")
    for adapted in adapt(env), adapt((env, params)), make_env(lambda: env), make_env(lambda: (env, params)):
        assert (adapted.config.max_steps, adapted.params) == (500, make_env("gymnax/CartPole-v1").params)
    assert_same_steps(run(adapt(env), RIGHT), plain)
    changed = make_env(lambda: (env, params.replace(max_steps_in_episode=4, gravity=1.0)))
    assert (changed.config.max_steps, changed.params.gravity) == (4, 1.0)


def test_every_wrapper_runs_and_the_final_observation_is_true(gymnax, cartpole, plain):
    inner = gymnax.wrappers.FlattenObservationWrapper(cartpole)
    env = sent(adapt(gymnax.wrappers.LogWrapper(Scaled(inner))))
    steps, fall = run(env, RIGHT), ends(plain.terminated)
    assert_same_steps(steps, plain)
    assert steps.info["returned_episode_returns"][fall - 1] == steps.reward[:fall].sum() == 10 * fall
    assert set(steps.info) == env.optional_info >= {"raw/reward", "returned_episode"}
    assert not {"final_observation", "discount"} & set(steps.info)
    assert inner._env is cartpole


@pytest.mark.parametrize("limit", [4, 600])
def test_env_wrappers_takes_a_suites_class_which_then_sees_max_episode_steps(limit):
    env = build_env("gymnax/Pendulum-v1", wrappers=[(Scaled, {}), LOG], max_episode_steps=limit)
    steps = run(env, np.zeros((limit, 1)))
    assert ends(steps.truncated) == ends(steps.info["returned_episode"]) == limit
    assert steps.info["returned_episode_returns"][-1] == pytest.approx(
        10 * steps.info["raw/reward"].sum(), 1e-3
    )
    assert not steps.terminated.any()


def test_env_wrappers_takes_a_function_that_returns_a_suites_wrapper(gymnax):
    flat = [(lambda env: gymnax.wrappers.FlattenObservationWrapper(env), {})]
    env = build_env("gymnax/Breakout-MinAtar", {"max_steps": 7}, wrappers=flat)
    assert (env.get_obs_shape(env.config), env.config.max_steps) == ((400,), 7)


def test_check_passes_a_wrapped_object(gymnax, cartpole):
    env = gymnax.wrappers.LogWrapper(gymnax.wrappers.StickyActionWrapper(cartpole, 0.25))
    assert stepstream.check(env, measure=False).findings == []


@pytest.mark.parametrize("early", [2, 0])
def test_one_done_without_info_is_still_taken_apart(gymnax, cartpole, plain, early):
    limit = ends(plain.terminated) - early
    params = cartpole.default_params.replace(max_steps_in_episode=limit)
    steps = run(adapt(OneDone(gymnax.wrappers.LegacyStepAPIWrapper(cartpole)), params), RIGHT[:limit])
    assert (ends(steps.truncated), ends(steps.terminated)) == (limit, None if early else limit)
    assert (steps.reward == -1).all()


def test_a_wrapper_of_step_env_runs_too(cartpole):
    assert run(adapt(Scaled(Halved(cartpole))), RIGHT[:2]).reward.tolist() == [5, 5]


def test_a_wrapper_that_hides_an_end_gets_the_suites_reset(cartpole, plain):
    steps, fall = run(adapt(Endless(cartpole)), RIGHT), ends(plain.terminated)
    assert ends(steps.info["fell"]) == fall and steps.info["fell"].sum() == 1 and not steps.terminated.any()
    assert np.abs(steps.obs[fall - 1]).max() <= 0.05 < np.abs(plain.obs[fall - 1]).max()


def test_a_wrapper_that_repeats_actions_is_truncated_by_the_suites_clock(gymnax):
    env, params = gymnax.make("Pendulum-v1")
    steps = run(adapt(Repeated(env), params.replace(max_steps_in_episode=6)), np.zeros((6, 1)))
    assert ends(steps.truncated) == 3


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (VecEnv, "VecEnv sets `reset` or `step` in its constructor.*leave it out"),
        (lambda env: Scaled(Batch(env)), "Batch .*leave it out"),
        (lambda env: Scaled(AutoReset(Scaled(env))), "AutoReset resets the environment in its `step`"),
        (Bound, "Bound does not step the environment in its attribute `_env`"),
        (OneDone, "(?s)OneDone cannot step.*LegacyStepAPIWrapper"),
        (lambda env: Halved(Scaled(env)), "Halved overrides .* skip the Scaled"),
        (lambda env: (env, {"gravity": 1}), "params is a dict, not gymnax's EnvParams"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(cartpole, wrap, message):
    with pytest.raises(ValueError, match=message):
        adapt(wrap(cartpole))


def test_another_interface_or_an_overridden_step_is_refused_by_name(gymnax, cartpole):
    class Mine(type(cartpole)):
        def step(self, key, state, action, params=None):
            return super().step(key, state, 1 - action, params)

    class Stateful(gymnax.wrappers.purerl.GymnaxWrapper):
        def step(self, action):
            pass

    with pytest.raises(ValueError, match="Mine overrides `step`"):
        adapt(Mine())
    with pytest.raises(ValueError, match="Stateful does not have gymnax's own"):
        adapt(Stateful(cartpole))
    assert host_of(adapt(gymnax.wrappers.GymnaxToGymWrapper(cartpole))), "it is a gymnasium.Env"


def passing_on(env):
    return stepstream.envs.Environment(*env[:5], lambda *args: env.step(*args))


@pytest.mark.parametrize(
    ("id", "before"), [("cartpole-control", []), ("gymnax/CartPole-v1", [(passing_on, {})])]
)
def test_a_suites_wrapper_on_an_environment_is_the_wrong_kind(id, before):
    with pytest.raises(ValueError, match="LogWrapper is the wrong kind"):
        build_env(id, wrappers=[*before, LOG])


def test_a_later_wrapper_keeps_render_and_the_optional_info():
    env = build_env("gymnax/Breakout-MinAtar", wrappers=[LOG, (passing_on, {})])
    names = traced_info(env)
    assert names and all(name in env.optional_info for name in names)
    bare = make_env("gymnax/Breakout-MinAtar")
    pictures = [e.render(e.reset(KEY, e.params, e.config)[1], e.params, e.config) for e in (env, bare)]
    np.testing.assert_array_equal(*pictures)


def test_a_wrapped_object_that_a_factory_closes_over_reaches_a_fresh_process(gymnax):
    env, params = gymnax.make("CartPole-v1")
    env = gymnax.wrappers.LogWrapper(gymnax.wrappers.FlattenObservationWrapper(env))
    assert stepstream.check(lambda: (env, params), measure=False, steps=64).findings == []


def test_its_own_params_are_published_and_given_back(gymnax, cluster):
    env, params = gymnax.make("CartPole-v1")
    with stepstream.start({"env": lambda: (env, params), "workers": {"count": 1, "envs": 2}}) as service:
        service.publish_env_params(params.replace(gravity=12.0))
        assert service.env_params(like=params) == params.replace(gravity=12.0)
        with pytest.raises(ValueError, match="at max_steps_in_episode, which is static: got 9, expected 500"):
            service.publish_env_params(params.replace(max_steps_in_episode=9))

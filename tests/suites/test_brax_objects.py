"""Brax's own objects and wrappers, its metrics, and its params."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from own_objects import KEY, ends, run, sent, traced_info

import stepstream
from stepstream.envs import adapt
from stepstream_workers.envs import build_env, build_randomizer
from stepstream_workers.envs.build import env_of
from stepstream_workers.loading.job import Job

pytestmark = pytest.mark.suite
PUSH = np.ones((6, 1), np.float32)


@pytest.fixture
def envs():
    from brax import envs

    return envs


@pytest.fixture
def slide(envs):
    """It moves by its action, and ends beyond 3.5."""

    class Slide(envs.Env):
        observation_size, action_size, backend = 1, 1, "none"

        def reset(self, rng):
            zero = jnp.float32(0)
            return envs.State(None, jax.random.uniform(rng, (1,), maxval=0.1), zero, zero, {"speed": zero})

        def step(self, state, action):
            obs = state.obs + action
            done = (obs[0] > 3.5).astype(jnp.float32)
            return state.replace(obs=obs, reward=action[0], done=done, metrics={"speed": action[0]})

    return Slide()


@pytest.mark.parametrize(
    ("length", "repeat", "terminated", "truncated"),
    [(3, 1, None, 3), (4, 1, 4, 4), (9, 2, 2, None), (1, 2, None, 1)],
)
def test_the_training_wrappers_keep_their_limit_and_repeat(
    envs, slide, length, repeat, terminated, truncated
):
    steps = run(sent(adapt(envs.training.wrap(slide, length, repeat))), PUSH[: terminated or truncated])
    assert (ends(steps.terminated), ends(steps.truncated)) == (terminated, truncated)
    np.testing.assert_array_equal(np.floor(steps.obs[:, 0]), np.cumsum(steps.reward))
    assert (steps.reward == repeat).all() and set(steps.info) == {"speed"}


def test_env_wrappers_brings_a_limit_which_max_episode_steps_replaces(slide):
    timer = [("brax.envs.wrappers.training:EpisodeWrapper", {"episode_length": 2, "action_repeat": 1})]
    assert ends(run(build_env(lambda: slide, wrappers=timer), 0 * PUSH).truncated) == 2
    assert ends(run(build_env(lambda: slide, wrappers=timer, max_episode_steps=5), 0 * PUSH).truncated) == 5


def test_a_users_wrapper_runs_unless_it_may_expect_a_batch(envs, slide):
    class Backwards(envs.Wrapper):
        def step(self, state, action):
            return self.env.step(state, -action)

    class Restarting(envs.training.AutoResetWrapper): ...

    class AsAnotherSuite:
        def __init__(self, env):
            self._env = env

        def step(self, key, state, action, params=None): ...

    assert ends(run(adapt(Backwards(envs.training.AutoResetWrapper(slide))), -PUSH).terminated) == 4
    for env, message in [
        (Backwards(envs.training.VmapWrapper(slide)), "Backwards is outside VmapWrapper"),
        (Restarting(slide), "Restarting batches or resets"),
        (AsAnotherSuite(slide), "AsAnotherSuite does not have brax's own `step`"),
        (envs.training.wrap(envs.training.wrap(slide)), "two EpisodeWrappers"),
        ((slide, {"mass": 1}), "takes no params"),
    ]:
        with pytest.raises(ValueError, match=message):
            adapt(env)


def test_what_create_returns_is_taken_with_its_metrics(envs):
    created = envs.create("hopper", episode_length=40, batch_size=8, backend="spring")
    env = adapt(created)
    assert (env.config.max_steps, env.get_obs_shape(env.config), env.params) == (40, (11,), None)
    assert traced_info(env, np.zeros(3)) == env.optional_info >= {"x_position", "reward_forward"}
    with pytest.raises(ValueError, match=r"set env\.randomize"):
        adapt(envs.training.wrap(created.unwrapped, randomization_fn=lambda system: (system, None)))
    for params, message in [({"mas": 1}, "did you mean 'mass'"), ({"gravity": [1, 2]}, r"shape \(3,\)")]:
        with pytest.raises(ValueError, match=message):
            adapt(created, params)


def test_there_are_params_only_when_it_is_randomised(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # for the log that MuJoCo writes about this model
    job = Job(env="brax/halfcheetah", env_kwargs={"backend": "spring"})  # its gears are whole numbers
    assert env_of(job).params is None
    own = [(lambda env: env._replace(params={"wind": 1.0}), {})]
    assert env_of(dataclasses.replace(job, randomize=True, wrappers=own)).params == {"wind": 1.0}
    env = env_of(dataclasses.replace(job, randomize=True))
    factors = build_randomizer(job.env, True, env)(KEY, env.params).gear / env.params.gear
    assert ((factors >= 0.8) & (factors <= 1.2) & (factors != 1)).all()


@pytest.mark.parametrize("backend", ["generalized", "mjx"])
def test_each_param_acts_and_the_defaults_change_nothing(envs, backend):
    from stepstream_workers.suites.brax_physics import system_with

    bare = envs.get_environment("inverted_pendulum", backend=backend)
    env = adapt(bare, {})

    @jax.jit
    def pushed(params):
        return env.step(KEY, env.reset(KEY, params, env.config)[1], PUSH[0], params, env.config)[0]

    usual = pushed(env.params)
    rebuilt = system_with(bare.sys, env.params, backend)
    for ours, theirs in zip(jax.tree.leaves(rebuilt), jax.tree.leaves(bare.sys), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    for name in ("mass", "gear", "damping", "armature", "gravity"):
        changed = env.params._replace(**{name: 3 * getattr(env.params, name) + np.float32(1)})
        assert np.abs(pushed(changed) - usual).max() > 1e-3, name


@pytest.mark.parametrize("backend", ["spring", "positional"])
def test_a_param_is_refused_if_and_only_if_the_backend_ignores_it(envs, backend):
    bare = envs.get_environment("inverted_pendulum", backend=backend)
    env = adapt(bare, {})

    @jax.jit
    def pushed(params):
        return env.step(KEY, env.reset(KEY, params, env.config)[1], PUSH[0], params, env.config)[0]

    for name in ("mass", "gear", "damping", "armature", "gravity"):
        change = {name: 3 * getattr(env.params, name) + np.float32(1)}
        if np.array_equal(pushed(env.params._replace(**change)), pushed(env.params)):
            with pytest.raises(ValueError, match=f"{backend} backend ignores {name}"):
                adapt(bare, change)
        else:
            np.testing.assert_array_equal(getattr(adapt(bare, change).params, name), change[name])
    adapt(bare, env.params)


def test_a_learner_publishes_params_to_randomised_lanes():
    env = {"id": "brax/inverted_pendulum", "kwargs": {"backend": "spring", "max_steps": 1}, "randomize": True}
    workers = {"count": 1, "envs": 16, "unroll": 4, "gpus": 0}
    with stepstream.start(
        {"backend": "inline", "env": env, "workers": workers, "replay": {"mode": "queue", "capacity": 256}}
    ) as run:
        speeds = (np.abs(batch.step.obs[..., 2]).max() for batch in run.steps(timeout=300))
        assert next(speeds) > 0.2
        params = run.env_params()
        run.publish_env_params(params._replace(gear=0 * params.gear))
        assert any(speed < 0.05 for speed, _ in zip(speeds, range(200), strict=False))


def test_friction_reaches_the_contacts(envs):
    from brax import contact

    from stepstream_workers.suites.brax_physics import system_with

    bare = envs.get_environment("hopper", backend="spring")

    @jax.jit
    def friction(params):
        return contact.get(system_with(bare.sys, params, "spring"), bare.reset(KEY).pipeline_state.x).friction

    np.testing.assert_allclose(friction(adapt(bare, {"friction": 0.125}).params)[:, 0], 0.125)

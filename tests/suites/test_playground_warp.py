"""Playground on MuJoCo Warp, against the unwrapped task. The hopper falls, so it has real contacts."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stepstream
from stepstream import pure
from stepstream.envs import adapt, make_env
from stepstream_workers.building import source_of
from stepstream_workers.envs.build import env_of
from stepstream_workers.keys import Purpose, lane_keys
from stepstream_workers.loading.job import Job

pytestmark = pytest.mark.suite
ID, SEED, LANES, UNROLL, LIMIT = "playground/HopperHop", 3, 6, 16, 14
GRAVITY = np.array([0, 0, -1], np.float32)


def stumbling():
    """A wrapper of Playground's kind, under which lanes terminate at different steps."""
    from mujoco_playground import wrapper

    class Stumbling(wrapper.Wrapper):
        def step(self, state, action):
            state = self.env.step(state, action)
            return state.replace(done=jnp.float32(action[0] > 0.9))

    return Stumbling


def config(**kwargs):
    return {
        "seed": SEED,
        "env": {"id": ID, "kwargs": {"impl": "warp", "max_steps": LIMIT} | kwargs, "wrappers": [stumbling()]},
        "workers": {"count": 1, "envs": LANES, "unroll": UNROLL, "gpus": 0},
    }


def served(settings, rounds, resume=False, **overrides):
    overrides = {"replay.mode": "queue", "workers.max_policy_lag": 0, "backend": "inline"} | overrides
    with stepstream.start(settings, overrides, resume=resume) as run:
        steps = []
        for rollout in itertools.islice(run.rollouts(timeout=300), rounds):
            steps.append(rollout.transitions)
            run.publish(run.params())
        if "checkpoint" in overrides:
            run.checkpoint()
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *steps)


@functools.cache
def unwrapped():
    """The task's own reset and step, for all lanes, and `Data.where` to choose between their states."""
    from mujoco_playground import registry

    task = registry.load("HopperHop", config_overrides={"impl": "warp", "naconmax": 200})
    task._mjx_model = model = task.mjx_model.tree_replace({"opt._impl.warn_overflow": 0})

    def call(method, gravity, *arguments):
        task._mjx_model = model.tree_replace({"opt.gravity": gravity})
        return method(*arguments)

    def merge(done, fresh, state):
        return state.replace(
            data=state.data.where(done, fresh.data), obs=jnp.where(done, fresh.obs, state.obs)
        )

    functions = functools.partial(call, task.reset), functools.partial(call, task.step), merge
    return [jax.jit(jax.vmap(function)) for function in functions]


def assert_unwrapped(steps, seed=SEED, gravity=9.81):
    """The steps are the task's under the same keys and actions, with contacts and both kinds of end."""
    reset, step, merge = unwrapped()
    gravity = np.broadcast_to(np.float32(gravity)[..., None] * GRAVITY, (LANES, 3))
    state, length, contacts = reset(gravity, lane_keys(seed, 0, 0, LANES, Purpose.RESET)), np.zeros(LANES), 0
    for t, action in enumerate(np.asarray(steps.act)):
        np.testing.assert_allclose(steps.obs[t], state.obs, 1e-3, 1e-3)
        state, length = step(gravity, state, action), length + 1
        np.testing.assert_allclose(steps.next_obs[t], state.obs, 1e-3, 1e-3)
        np.testing.assert_allclose(steps.reward[t], state.reward, 1e-3, 1e-3)
        np.testing.assert_array_equal(steps.is_terminated[t], action[:, 0] > 0.9)
        np.testing.assert_array_equal(steps.is_truncated[t], length == LIMIT)
        done, contacts = (action[:, 0] > 0.9) | (length == LIMIT), contacts + int(state.data._impl.nacon[0])
        state = merge(done, reset(gravity, lane_keys(seed, 0, t + 1, LANES, Purpose.RESET)), state)
        length[done] = 0
    assert contacts and np.any(steps.is_terminated) and np.any(steps.is_truncated)


def test_a_service_gives_the_unwrapped_tasks_steps(backend):
    assert_unwrapped(served(config(), 2, backend=backend))


def test_a_resumed_run_carries_on_in_its_episodes_and_may_reset_all_lanes(tmp_path):
    parts = [served(config(), 1, True, checkpoint=tmp_path, **{"workers.reset": "all"}) for _ in range(2)]
    assert_unwrapped(jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts))


def test_each_seed_of_a_vmap_has_its_own_gravity_and_room_for_its_contacts():
    workers = pure.Workers(config(), {"env.randomize": lambda key, params: params})

    def first_rollout(seed, gravity):
        state = workers.init(seed, workers.env_params | {"gravity": gravity * GRAVITY})
        return workers.rollout(state, None)[1].transitions

    seeds, gravities = np.array([SEED, 8]), np.float32([9.81, 30])
    both = jax.jit(jax.vmap(first_rollout))(seeds, gravities)
    for i in range(2):
        assert_unwrapped(jax.tree.map(lambda leaf, i=i: leaf[i], both), seeds[i], gravities[i])


def test_each_lane_has_its_own_physics_and_an_evaluation_scores_them():
    workers = pure.Workers(config(), {"env.randomize": lambda key, params: params, "eval.envs": 2})
    gravities = np.linspace(5, 30, LANES, dtype=np.float32)
    params = jax.tree.map(lambda leaf: np.stack([leaf] * LANES), workers.env_params)
    state = workers.init(SEED, params | {"gravity": gravities[:, None] * GRAVITY}, per_lane=True)
    state, rollout = workers.rollout(state, None)
    assert_unwrapped(rollout.transitions, gravity=gravities)
    state, _ = workers.unroll(state, None, reset=True)
    assert (workers.episodes(state).lengths > 0).all()
    assert (workers.evaluate(None).lengths <= LIMIT).all()


def test_a_policy_plans_with_the_simulator_under_a_stack_and_repeats():
    def planner(env, key):
        def act(params, key, obs, state, ctx):
            def outcome(action):
                return env.step(key, ctx.env_state, action, ctx.env_params, env.config)[0]

            actions = jax.random.uniform(key, (2, 4), minval=-1, maxval=0.8)
            return actions[1], state, {"foreseen": jax.vmap(outcome)(actions)[1]}

        return stepstream.Policy(act)

    steps = served(config(action_repeat=2, max_steps=3) | {"policy": planner, "frame_stack": 2}, 1)
    assert steps.obs.shape[-1] == 30 and steps.is_truncated.any()
    np.testing.assert_allclose(steps.extras["foreseen"], steps.next_obs, 1e-5, 1e-5)


def test_an_overflow_of_constraint_rows_is_an_error(backend):
    with pytest.raises(stepstream.ServiceError, match=r"overflowed \(NEFC\).*raise njmax"):
        served(config(njmax=2), 1, backend=backend)


def test_an_overflow_of_contacts_is_an_error_even_where_only_the_score_is_used():
    workers = pure.Workers(config(naconmax=1, max_steps=60), {"env.wrappers": [], "eval.envs": LANES})
    with pytest.raises(Exception, match=r"overflowed \(.*PHASE\).*raise contacts_per_lane"):
        jax.block_until_ready(jax.jit(lambda: workers.evaluate(None).returns)())


def test_the_buffers_grow_with_the_lanes_of_every_vmap():
    env = make_env(ID, impl="warp", contacts_per_lane=7)
    reset = jax.vmap(jax.vmap(lambda key: env.reset(key, None, env.config)[0]))
    assert "tensor<1050x3x3xf32>" in jax.jit(reset).lower(np.zeros((3, 50, 2), np.uint32)).as_text()


def test_check_passes_a_tasks_own_object():
    from mujoco_playground import registry

    task = registry.load("HopperHop", config_overrides={"naconmax": 500, "episode_length": 5})
    assert adapt(task).impl == "warp"
    assert stepstream.check({"env": lambda: task, "backend": "inline"}, measure=False).findings == []


def test_the_default_follows_the_device_but_not_in_a_resumed_run(monkeypatch):
    job = Job(env="playground/PendulumSwingup", envs=2)
    on_jax = source_of(job).spec.to_data()
    on_warp = source_of(dataclasses.replace(job, env_kwargs={"impl": "warp"})).spec.to_data()
    assert "impl" not in on_jax and on_warp == on_jax | {"impl": "warp"}
    assert env_of(dataclasses.replace(job, resumed_spec=on_warp)).impl == "warp"
    monkeypatch.setattr("stepstream_workers.suites.playground._is_on_cuda", lambda: True)
    assert env_of(job).impl == "warp"
    from_scratch = (lambda env: stepstream.envs.Environment(*env[:6]), {})
    assert env_of(dataclasses.replace(job, wrappers=(from_scratch,))).impl == "warp"
    assert env_of(dataclasses.replace(job, resumed_spec=on_jax)).impl is None
    assert env_of(dataclasses.replace(job, env_kwargs={"impl": "jax"})).impl is None


def test_a_users_own_warp_environment_resets_through_merge_reset():
    from mujoco_playground import registry

    task = registry.load("HopperHop", config_overrides={"naconmax": 200})
    task._mjx_model = task.mjx_model.tree_replace({"opt._impl.warn_overflow": 0})
    first = task.reset

    def reset(key, params, config):
        state = first(key)
        return state.obs, state.data

    def step(key, data, action, params, config):
        state = task.step(first(key).replace(data=data), action)
        return state.obs, state.data, state.reward, False, {"terminated": action[0] > 0.9}

    own = stepstream.envs.Environment(
        None, None, lambda _: stepstream.envs.Box(-1, 1, (4,)), None, reset, step
    )
    merging = own._replace(merge_reset=lambda done, fresh, data: data.where(done, fresh))
    assert_unwrapped(served(config() | {"env": {"id": lambda: merging, "max_episode_steps": LIMIT}}, 2))
    with pytest.raises(ValueError, match=r"lanes share its state\._impl.*needs a merge_reset"):
        pure.Workers({"env": lambda: own})

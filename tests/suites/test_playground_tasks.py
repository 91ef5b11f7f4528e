"""MuJoCo Playground's own objects and wrappers, its metrics, and its params. Nothing here downloads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from own_objects import KEY, ends, run, sent, step_keys, traced_info

from stepstream.envs import adapt, make_env
from stepstream_workers.envs import build_randomizer
from stepstream_workers.envs.build import env_of
from stepstream_workers.loading import ids
from stepstream_workers.loading.job import Job

pytestmark = pytest.mark.suite
PUSH = np.ones((6, 1), np.float32)


@pytest.fixture(scope="module")
def playground():
    import mujoco_playground

    return mujoco_playground


@pytest.fixture(scope="module")
def cartpole(playground):
    return playground.registry.load("CartpoleBalance", config_overrides={"impl": "jax"})


@pytest.fixture
def slide(playground, cartpole):
    """Makes a task that moves by its action, is done only between 2.5 and 3.5, and observes a mass too."""
    from ml_collections import ConfigDict

    class Slide(playground.MjxEnv):
        xml_path, action_size, mj_model, mjx_model = "", 1, None, None

        def __init__(self, **settings):
            super().__init__(ConfigDict({"ctrl_dt": 1, "sim_dt": 1} | settings))
            self.mjx_model, self.observe = cartpole.mjx_model, self._observe

        def _observe(self, place):
            return {"state": place, "privileged_state": self.mjx_model.body_mass[1:2]}

        def reset(self, rng):
            zero, place = jnp.float32(0), jax.random.uniform(rng, (1,), maxval=0.1)
            return playground.State(None, self.observe(place), zero, zero, {"speed": zero}, {"rng": rng})

        def step(self, state, action):
            place = state.obs["state"] + action
            state.metrics["speed"] = action[0]  # in place, as Playground's own tasks do
            done = jnp.float32(jnp.abs(place[0] - 3) < 0.5)
            return state.replace(obs=self.observe(place), reward=action[0], done=done)

    return Slide


def heavier(model, keys):
    """A domain randomiser in Playground's form."""
    masses = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, minval=2, maxval=3))(keys)
    in_axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": masses}), in_axes


@pytest.mark.parametrize(
    ("length", "repeat", "rewards", "terminated", "truncated"),
    [(2, 1, [1, 1], None, 2), (3, 1, [1, 1, 1], 3, 3), (9, 2, [2, 1], 2, None), (2, 2, [2], None, 1)],
)
def test_the_configs_limit_and_repeat_apply(slide, length, repeat, rewards, terminated, truncated):
    steps = run(adapt(slide(episode_length=length, action_repeat=repeat)), PUSH[: len(rewards)])
    assert (ends(steps.terminated), ends(steps.truncated)) == (terminated, truncated)
    assert steps.reward.tolist() == rewards and set(steps.info) == {"speed"}
    np.testing.assert_array_equal(np.floor(steps.obs["state"][:, 0]), np.cumsum(rewards))


def test_the_training_wrappers_keep_their_limit_but_lose_no_final_observation(playground, slide):
    steps = run(adapt(playground.wrapper.wrap_for_brax_training(slide(), 2)), PUSH[:2])
    assert (ends(steps.terminated), ends(steps.truncated)) == (None, 2)
    assert np.floor(steps.obs["state"][:, 0]).tolist() == [1, 2]


def test_a_domain_randomiser_draws_what_it_draws_in_the_suite(playground, slide):
    task, keys = slide(), step_keys(4)
    theirs = playground.wrapper.BraxDomainRandomizationVmapWrapper(task, lambda model: heavier(model, keys))
    job = Job(env=lambda: (task, heavier), randomize=True)
    env = env_of(job)
    draw = build_randomizer(job.env, True, env)
    masses = jax.vmap(lambda key: env.reset(key, draw(key, env.params), env.config)[0]["privileged_state"])(
        keys
    )
    np.testing.assert_allclose(masses, heavier(task.mjx_model, keys)[0].body_mass[:, 1:2], rtol=1e-6)
    assert len(np.unique(masses)) == 4 and env_of(Job(env=job.env)).params is None
    with pytest.raises(ValueError, match=r"give stepstream \(env, randomizer\)"):
        adapt(theirs)


def test_params_reach_the_physics(cartpole):
    env = sent(adapt(cartpole, {}))

    @jax.jit
    def speed(params):
        return env.step(KEY, env.reset(KEY, params, env.config)[1], PUSH[0], params, env.config)[0][3]

    usual, drawn = speed(env.params), env.sample_params_fn(KEY, env.params)
    factors = drawn["body_mass"][1:] / env.params["body_mass"][1:]
    assert ((factors >= 0.8) & (factors <= 1.2)).all() and speed(drawn) != usual
    assert speed(env.params | {"actuator_gear": 0 * env.params["actuator_gear"]}) < usual / 2


def test_an_id_has_the_tasks_limit_and_metrics():
    env = make_env("playground/CartpoleBalance", action_repeat=4)
    assert (env.config.max_steps, env.params) == (250, None)
    assert traced_info(env, PUSH[0]) == env.optional_info >= {"reward/upright", "reward/centered"}


def test_a_task_that_would_download_is_neither_listed_nor_loaded(monkeypatch, tmp_path):
    monkeypatch.setattr("stepstream_workers.suites.playground.MENAGERIE", tmp_path / "absent")
    monkeypatch.setattr("mujoco_playground.registry.load", pytest.fail)
    listed = ids.suite_ids("playground")
    assert "playground/WalkerWalk" in listed and "playground/Go1Getup" not in listed
    with pytest.raises(ValueError, match="needs the robots of MuJoCo Menagerie"):
        make_env("playground/Go1Getup")


def test_reacher_is_listed_only_where_it_loads(playground):
    try:
        playground.registry.load("ReacherEasy", config_overrides={"impl": "jax"})
    except AttributeError:
        with pytest.raises(ValueError, match="not supported: Playground mistakes MuJoCo"):
            make_env("playground/ReacherEasy")
    else:
        assert "playground/ReacherEasy" in ids.suite_ids("playground")


def test_refusals_name_the_cause(playground, cartpole):
    for kwargs, message in [
        ({"impl": "cpp"}, "give 'jax' or 'warp'"),
        ({"naconmax": 9, "contacts_per_lane": 2}, "both size the contact buffers"),
        ({"impl": "warp", "naconmax": -1}, "naconmax=-1 is no size"),
        ({"vision": True}, "without vision"),
        ({"action_repaet": 2}, "did you mean 'action_repeat'"),
        ({"action_repeat": 0}, "action_repeat=0 is no count"),
        ({"sim_dt": "fast"}, "cannot be made with sim_dt='fast'"),
        ({"max_steps": 5, "episode_length": 6}, "give one"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_env("playground/CartpoleBalance", **kwargs)
    for params, message in [
        ({"body_mas": 1}, "did you mean 'body_mass'"),
        ({"gravity": [1, 2]}, r"array of shape \(3,\)"),
        (lambda model, keys: (model, None), "varies no field"),
        (lambda model: model, "does not work as a domain randomiser"),
    ]:
        with pytest.raises(ValueError, match=message):
            adapt(cartpole, params)
    with pytest.raises(ValueError, match="Warp has one impratio for all lanes"):
        adapt(playground.registry.load("CartpoleBalance"), {"impratio": 2})

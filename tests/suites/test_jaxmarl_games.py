"""JaxMARL's own objects and wrappers, its time limits, and the random policy under its masks."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from own_objects import KEY, ends, run, sent, step_keys

from stepstream.envs import adapt, make_env, make_frame_stack_env
from stepstream_workers.envs import build_env
from stepstream_workers.loading import ids
from stepstream_workers.random_policy import random_policy

pytestmark = pytest.mark.suite


@pytest.fixture
def jaxmarl():
    import jaxmarl

    return jaxmarl


@pytest.fixture
def race(jaxmarl):
    """Makes a game in which each agent adds its action to its place, and is out at 3. It ends with both."""
    from jaxmarl.environments import MultiAgentEnv, spaces

    class Race(MultiAgentEnv):
        max_steps = 4

        def __init__(self, *masks):
            super().__init__(2)
            self.masks = dict(zip(self.agents, map(np.array, masks), strict=True))
            self.action_spaces = {agent: spaces.Discrete(len(mask)) for agent, mask in self.masks.items()}

        def reset(self, key):
            return dict.fromkeys(self.agents, jnp.zeros(1)), {"places": jnp.zeros(2), "t": 0}

        def step_env(self, key, state, actions):
            places, t = state["places"] + jnp.stack([actions[one] for one in self.agents]), state["t"] + 1
            out = (places >= 3) | (t >= self.max_steps)
            dones = dict(zip(self.agents, out, strict=True)) | {"__all__": out.all()}
            obs = dict(zip(self.agents, places[:, None], strict=True))
            return obs, {"places": places, "t": t}, actions, dones, {"effort": actions}

        def get_avail_actions(self, state):
            return self.masks

    return Race


@pytest.mark.parametrize(
    ("action", "out", "terminated", "truncated"),
    [([1, 0], [3, None], None, 4), ([2, 1], [2, 3], 3, None)],
)
def test_a_users_game_ends_as_a_whole_and_says_who_is_out(race, action, out, terminated, truncated):
    steps = run(adapt(race([1, 1, 1], [1, 1, 1])), [action] * (terminated or truncated))
    assert (ends(steps.terminated), ends(steps.truncated)) == (terminated, truncated)
    assert list(map(ends, steps.info["agent_terminated"].T)) == out
    assert (steps.reward == action).all() and (steps.info["effort"] == action).all()
    np.testing.assert_array_equal(steps.obs["observation"][..., 0], steps.reward.cumsum(0))


@pytest.mark.parametrize(
    ("masks", "allowed"),
    [(([0, 1], [1, 1]), [{1}, {0, 1}]), (([1, 0], [0, 1, 1]), [{0}, {1, 2}])],
    ids=["alike", "unlike"],
)
def test_the_random_policy_keeps_to_each_agents_mask(race, masks, allowed):
    env = adapt(race(*masks))
    obs, act = env.reset(KEY, None, env.config)[0], random_policy(env, KEY).act
    ctx = types.SimpleNamespace(prev_reward=np.zeros(2))
    actions = jax.jit(jax.vmap(lambda key: act(None, key, obs, None, ctx)[0]))(step_keys(64))
    by_agent = actions.values() if isinstance(actions, dict) else actions.T
    assert [set(own.tolist()) for own in by_agent] == allowed


def test_a_log_wrapper_sees_mpe_truncated_on_time_even_beyond_its_own_limit(jaxmarl):
    wrappers = [("jaxmarl.wrappers.baselines:LogWrapper", {})]
    env = build_env(lambda: jaxmarl.make("MPE_simple_v3"), wrappers=wrappers, max_episode_steps=30)
    steps = run(sent(env), np.ones((30, 1), int))
    assert ends(steps.truncated) == ends(steps.info["returned_episode"][:, 0]) == 30
    assert not steps.terminated.any() and not steps.info["agent_terminated"].any()
    np.testing.assert_allclose(steps.info["returned_episode_returns"][-1], steps.reward.sum(0), rtol=1e-5)


def test_a_stack_keeps_the_agents_apart_or_is_refused():
    env = build_env("jaxmarl/MPE_simple_spread_v3")
    with pytest.raises(ValueError, match=r"rows of 3 agents, at observation \(3, 18\).*stacked.*channels"):
        make_frame_stack_env(env, 4)
    for layout, shape in ("stacked", (4, 3, 18)), ("channels", (3, 18, 4)):
        assert make_frame_stack_env(env, 4, layout=layout).get_obs_shape(env.config)["observation"] == shape
    unlike = make_frame_stack_env(build_env("jaxmarl/MPE_simple_speaker_listener_v4"), 4)
    assert unlike.get_obs_shape(unlike.config)["observation"] == {"speaker_0": (12,), "listener_0": (44,)}


def test_smax_takes_a_scenario_by_name_and_can_be_sent():
    env = sent(make_env("jaxmarl/HeuristicEnemySMAX", scenario="3m"))
    shapes = {"observation": (3, 75), "action_mask": (3, 8), "world_state": (72,)}
    assert (env.get_obs_shape(env.config), env.config.max_steps) == (shapes, 100)


def test_mpe_is_drawn_in_silence(capsys):
    env = make_env("jaxmarl/MPE_simple_v3")
    states = [env.reset(key, None, env.config)[1] for key in step_keys(2)]
    first, second = (env.render(state, None, env.config) for state in states)
    assert (first.ndim, first.dtype) == (3, np.uint8) and (first != second).any()
    assert capsys.readouterr().out == ""


def test_refusals_name_the_cause(jaxmarl, race):
    from jaxmarl.wrappers.baselines import CTRolloutManager

    class Restarting(race):
        def step(self, key, state, actions): ...

    listed, game = ids.suite_ids("jaxmarl"), jaxmarl.make("MPE_simple_v3")
    assert "jaxmarl/hanabi" in listed and "jaxmarl/ant_4x2" not in listed
    for make, message in [
        (lambda: make_env("jaxmarl/MPE_simple_spread"), "did you mean 'MPE_simple_spread_v3'"),
        (lambda: make_env("jaxmarl/ant_4x2"), "not supported: JaxMARL has deprecated"),
        (lambda: make_env("jaxmarl/MPE_simple_spread_v3", num_agent=2), "did you mean 'num_agents'"),
        (lambda: make_env("jaxmarl/overcooked", layout="cramped"), "did you mean 'cramped_room'"),
        (lambda: make_env("jaxmarl/SMAX", scenario="4m"), "cannot be made with scenario='4m'"),
        (lambda: adapt(game, {"dt": 1}), "takes no params"),
        (lambda: adapt(CTRolloutManager(game, batch_size=2)), "CTRolloutManager batches"),
        (lambda: adapt(Restarting([1], [1])), "Restarting overrides `step`"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()

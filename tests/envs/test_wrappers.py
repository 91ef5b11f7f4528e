"""The two observation wrappers."""

from types import SimpleNamespace

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stepstream
from stepstream.envs import (
    Discrete,
    Environment,
    FrameStackState,
    make_array_obs_env,
    make_env,
    make_frame_stack_env,
)
from stepstream_workers.envs.build import build_env

KEY = jax.random.PRNGKey(0)


def counter(observe):
    """Its state starts at 1 and grows by the action; `observe(state)` is the observation."""

    def step(key, state, action, params, config):
        return observe(state + action), state + action, 0.5, False, {"before": state}

    return Environment(None, None, lambda _: Discrete(3), lambda _: None, lambda *_: (observe(1), 1), step)


def observations(env, n_steps):
    obs, state = env.reset(KEY, env.params, env.config)
    seen = [obs]
    for _ in range(n_steps):
        obs, state, *_ = env.step(KEY, state, 1, env.params, env.config)
        seen.append(obs)
    return seen


def position_and_angle(obs):
    return jnp.array([obs.x, obs.theta])


def test_array_obs_uses_to_array():
    env = make_env()
    array_env = make_array_obs_env(env)
    obs, _ = array_env.reset(KEY, array_env.params, array_env.config)
    named, _ = env.reset(KEY, env.params, env.config)
    assert obs.shape == array_env.get_obs_shape(array_env.config) == (4,)
    assert obs.tolist() == [named.x, named.x_dot, named.theta, named.theta_dot]


def test_array_obs_takes_a_converter():
    env = make_env()
    partial_env = make_array_obs_env(env, obs_to_array=position_and_angle)
    assert partial_env.get_obs_shape(partial_env.config) == (2,)
    for named, obs in zip(observations(env, 1), observations(partial_env, 1), strict=True):
        assert obs.tolist() == [named.x, named.theta]


def test_frame_stack_starts_with_zeros_and_the_first_frame_last():
    inner = make_env("cartpole-control")
    env = make_frame_stack_env(inner, n_frames=4)
    obs, state = env.reset(KEY, env.params, env.config)
    first, inner_state = inner.reset(KEY, inner.params, inner.config)
    assert obs.shape == env.get_obs_shape(env.config) == (16,)
    assert isinstance(state, FrameStackState) and FrameStackState._fields == ("env_state", "obs_buffer")
    assert state.env_state == inner_state
    assert state.obs_buffer.tolist() == [[0] * 4] * 3 + [first.to_array().tolist()]
    np.testing.assert_array_equal(obs, state.obs_buffer.ravel())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[0, 0, 0, 0, 1, -1], [0, 0, 1, -1, 2, -2], [1, -1, 2, -2, 3, -3], [2, -2, 3, -3, 4, -4]]),
        ({"padding": "repeat"}, [[1, -1, 1, -1, 1, -1], [1, -1, 1, -1, 2, -2], [1, -1, 2, -2, 3, -3]]),
        ({"layout": "stacked"}, [[[0, 0], [0, 0], [1, -1]], [[0, 0], [1, -1], [2, -2]]]),
    ],
)
def test_padding_and_layout(options, expected):
    env = make_frame_stack_env(counter(lambda n: np.array([n, -n], np.int32)), 3, **options)
    assert [obs.tolist() for obs in observations(env, len(expected) - 1)] == expected


def test_one_frame_is_the_observation_itself():
    env = make_frame_stack_env(counter(lambda n: np.array([n, -n], np.int32)), 1)
    assert [obs.tolist() for obs in observations(env, 1)] == [[1, -1], [2, -2]]


@pytest.mark.parametrize("dtype", [np.uint8, np.bool_, np.float16, jnp.bfloat16])
@pytest.mark.parametrize(
    ("layout", "shape"), [("flat", (24,)), ("stacked", (4, 2, 3)), ("channels", (2, 3, 4))]
)
def test_dtypes_are_kept(dtype, layout, shape):
    inner = make_array_obs_env(counter(lambda n: jnp.full((2, 3), n, dtype)))
    env = make_frame_stack_env(inner, 4, layout=layout)
    assert jax.eval_shape(lambda: observations(env, 1)) == [jax.ShapeDtypeStruct(shape, dtype)] * 2


def test_a_pytree_is_stacked_leaf_by_leaf_but_for_its_action_mask():
    def observe(n):
        return {"count": np.int32(n), "grid": np.full((2, 2), n, np.uint8), "action_mask": np.arange(3) < n}

    env = make_frame_stack_env(counter(observe), 2)
    assert env.get_obs_shape(env.config) == {"count": (2,), "grid": (8,), "action_mask": (3,)}
    assert jax.tree.map(lambda leaf: leaf.tolist(), observations(env, 1)[1]) == {
        "count": [1, 2],
        "grid": [1, 1, 1, 1, 2, 2, 2, 2],
        "action_mask": [True, True, False],
    }


def test_wrappers_pass_the_rest_of_a_step_through():
    env = make_frame_stack_env(make_array_obs_env(counter(lambda n: np.int32(n))), 2)
    _, state = env.reset(KEY, None, None)
    _, state, *rest = env.step(KEY, state, 2, None, None)
    assert (state.env_state, rest) == (3, [0.5, False, {"before": 1}])


@pytest.mark.parametrize(
    ("wrap", "shape"),
    [
        (lambda env: make_frame_stack_env(make_array_obs_env(env, position_and_angle), 3), (6,)),
        (lambda env: make_array_obs_env(make_frame_stack_env(env, 3)), (12,)),
        (lambda env: make_array_obs_env(make_frame_stack_env(env, 3), lambda obs: obs[::2]), (6,)),
        (lambda env: make_frame_stack_env(make_frame_stack_env(env, 2), 3, layout="stacked"), (3, 8)),
    ],
)
def test_wrappers_compose_and_report_the_shape_they_return(wrap, shape):
    env = wrap(make_env())
    assert env.get_obs_shape(env.config) == shape
    assert [obs.shape for obs in jax.eval_shape(lambda: observations(env, 1))] == [shape, shape]


def test_under_jit_vmap_and_scan_a_stack_is_the_last_frames_and_traces_once():
    inner = make_array_obs_env(make_env(), position_and_angle)
    traces = []

    def rollout(env, key, params):
        traces.append(env)

        def step(state, t):
            obs, state, *_ = env.step(key, state, t % 2, params, env.config)
            return state, obs

        first, state = env.reset(key, params, env.config)
        return jnp.concatenate([first[None], jax.lax.scan(step, state, np.arange(5))[1]])

    @jax.jit
    @lambda function: jax.vmap(function, in_axes=(0, None))
    def both(key, params):
        return rollout(inner, key, params), rollout(make_frame_stack_env(inner, 3), key, params)

    keys = np.arange(8, dtype=np.uint32).reshape(4, 2)
    both(keys, inner.params._replace(gravity=np.float32(1)))
    frames, stacks = map(np.asarray, both(keys, inner.params))
    padded = np.pad(frames, ((0, 0), (2, 0), (0, 0)))
    np.testing.assert_allclose(stacks, np.dstack([padded[:, i : i + 6] for i in range(3)]), atol=1e-6)
    assert len(traces) == 2


def test_any_object_with_the_fields_is_an_environment():
    fields = counter(lambda n: np.int32(n))._asdict()
    del fields["sample_params_fn"]
    assert observations(make_frame_stack_env(SimpleNamespace(**fields), 2), 1)[1].tolist() == [1, 2]
    del fields["step"]
    with pytest.raises(ValueError, match="SimpleNamespace without step, not an environment"):
        make_frame_stack_env(SimpleNamespace(**fields), 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_frames": 0}, "n_frames=0"),
        ({"n_frames": 2.5}, "n_frames=2.5"),
        ({"n_frames": True}, "n_frames=True"),
        ({"n_frames": 2, "padding": "zeros"}, "padding='zeros' is unknown; did you mean 'zero'"),
        ({"n_frames": 2, "layout": "stack"}, "did you mean 'stacked'"),
    ],
)
def test_bad_stacking_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        make_frame_stack_env(make_env(), **options)


def test_an_observation_that_cannot_become_an_array_is_refused():
    with pytest.raises(ValueError, match=r"dict, which is no array.*pass obs_to_array"):
        observations(make_array_obs_env(counter(lambda n: {"n": n})), 0)
    with pytest.raises(ValueError, match="obs_to_array='x' cannot be called"):
        make_array_obs_env(make_env(), "x")


@pytest.mark.parametrize(
    ("function", "place", "name"),
    [("reset", 0, "observation"), ("reset", 1, "state"), ("step", 0, "observation"), ("step", 4, "info")],
)
def test_a_tree_from_the_environment_that_contains_itself_is_refused(function, place, name):
    env = make_env("cartpole-control")

    def looping(*arguments):
        results = list(getattr(env, function)(*arguments))
        results[place] = {"x": jnp.zeros(1)}
        results[place]["again"] = results[place]
        return tuple(results)

    with pytest.raises(ValueError, match=f"the {name} from env.{function} contains itself at again"):
        stepstream.check(env._replace(**{function: looping}), measure=False)


def test_env_params_that_contain_themselves_are_refused():
    params = {}
    params["again"] = params
    with pytest.raises(ValueError, match="params contains itself at again"):
        stepstream.check(make_env()._replace(params=params), measure=False)


def test_a_config_cannot_stack_players_who_take_turns_or_flatten_agents_into_one_row():
    pair = make_array_obs_env(make_env(), lambda obs: obs.to_array().reshape(2, 2))._replace(n_agents=2)
    with pytest.raises(ValueError, match=r"would join the rows of 2 agents, at the root \(2, 2\)"):
        stepstream.check({"env": lambda: pair, "frame_stack": 3}, measure=False)
    with pytest.raises(ValueError, match="would mix the views of 2 players"):
        stepstream.check({"env": lambda: pair._replace(takes_turns=True), "frame_stack": 3}, measure=False)
    assert make_frame_stack_env(pair, 3, layout="stacked").get_obs_shape(pair.config) == (3, 2, 2)


def test_an_environment_can_be_a_static_argument_whatever_it_offers():
    env = make_env()._replace(optional_info={"score"}, optional_params=np.zeros(2))
    reset = jax.jit(lambda env, key: env.reset(key, env.params, env.config)[1], static_argnums=0)
    assert reset(env, jax.random.key(0)).t == 0


def test_a_built_environment_can_be_sent_to_a_worker():
    env = build_env("cartpole-control", wrappers=[(lambda env: env, {})], max_episode_steps=30)
    sent = cloudpickle.loads(cloudpickle.dumps(env))
    assert sent.get_action_space(sent.config).n == 2

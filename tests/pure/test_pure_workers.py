"""pure.Workers give a service's steps, however they are called."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import probe
import stepstream
from stepstream import pure
from stepstream_proto import tree
from stepstream_proto.chunk import Chunk
from stepstream_proto.layout import Layout
from stepstream_proto.stacks import step_batch

LOCK_STEP = {"workers.max_policy_lag": 0, "replay.mode": "queue"}


def network(env, key):
    """A policy whose every action depends on float arithmetic, so that a last bit soon shows."""
    size = int(np.prod(env.get_obs_shape(env.config)))
    first, second = jax.random.split(key)
    is_discrete = hasattr(env.get_action_space(env.config), "n")

    def act(params, key, obs, state, ctx):
        hidden = jnp.tanh(obs @ params["first"] + state)
        mean = hidden @ params["second"]
        action = mean + 0.3 * jax.random.normal(key, (1,))
        return action > 0 if is_discrete else action, hidden, {"mean": mean}

    params = {  # in ways that XLA would round otherwise than eager JAX does
        "first": jax.nn.relu(jax.random.normal(first, (size, 32)) / 3) * 0.7 - 0.1,
        "second": 0.3 * jax.random.normal(second, (32, 1)),
    }
    return stepstream.Policy(act, params, np.zeros(32, np.float32))


PENDULUM = {
    "seed": 3,
    "env": {"id": "pendulum-control", "max_episode_steps": 11},
    "policy": network,
    "workers": {"count": 3, "envs": 20, "unroll": 8},
}


def assert_same(found, expected):
    found, expected = (dict(tree.items(jax.device_get(side))) for side in (found, expected))
    assert found.keys() == expected.keys()
    for path, leaf in expected.items():
        np.testing.assert_array_equal(found[path], leaf, err_msg=tree.label(path), strict=True)


def service_rollouts(config, overrides, rounds):
    with stepstream.start(config, LOCK_STEP | overrides) as run:
        found, params = [], run.params()
        for _, rollout in zip(range(rounds), run.rollouts(), strict=False):
            found.append(rollout)
            run.publish(params)
    return tree.map_leaves(lambda *leaves: np.stack(leaves), *found)


def scanned(workers, seed, rounds):
    params = workers.init_params(seed)
    return jax.lax.scan(lambda state, _: workers.rollout(state, params), workers.init(seed), length=rounds)[1]


@pytest.mark.parametrize("backend", ["inline", pytest.param("ray", marks=pytest.mark.slow)], indirect=True)
def test_a_traced_seed_gives_the_services_rollouts_bit_for_bit(backend):
    workers = pure.Workers(PENDULUM, {"seed": 0})
    found = jax.jit(lambda seed: scanned(workers, seed, 4))(3)
    assert found.transitions.is_truncated.any()
    assert_same(found, service_rollouts(PENDULUM, {"backend": backend}, 4))


@pytest.mark.parametrize(("policy", "count"), [("random", 2), (network, 1)])
def test_a_fixed_seed_gives_the_services_cartpole_bit_for_bit(policy, count):
    config = {"seed": 3, "policy": policy, "workers": {"count": count, "envs": 64, "unroll": 32}}
    workers = pure.Workers(config, {"seed": 0})
    found = jax.jit(lambda: scanned(workers, 3, 2))()
    assert_same(found, service_rollouts(config, {"backend": "inline"}, 2))


@pytest.mark.parametrize("reset", ["ended", "all"])
def test_each_seed_of_a_vmap_gives_its_own_services_rollouts(reset):
    config = probe.config(env={"kwargs": {"frames": "tree"}}, frame_stack={"n_frames": 3})
    workers = pure.Workers(config, {"workers.reset": reset})
    found = jax.jit(jax.vmap(lambda seed: scanned(workers, seed, 3)))(jnp.array([0, 7]))
    expected = service_rollouts(config, {"backend": "inline", "seed": 7}, 3)
    assert_same(jax.tree.map(lambda leaf: leaf[1], found), expected)
    assert (found.transitions.reward[0] != found.transitions.reward[1]).any()


@pytest.mark.parametrize("layout", ["flat", "channels"])
def test_chunks_and_rollouts_are_the_same_steps_and_may_alternate(layout):
    stack = {"n_frames": 4, "padding": "repeat", "layout": layout}
    kwargs = {"frames": "masked", "agents": 2}
    config = probe.config(seed=2**40 + 1, env={"kwargs": kwargs}, frame_stack=stack, workers={"unroll": 2})
    workers = pure.Workers(config)
    oracle, state = probe.Oracle.of(workers.config), workers.init()
    for seq in range(8):
        after, rollout = workers.rollout(state, probe.weights(seq))
        other, chunks = jax.device_get(workers.unroll(state, probe.weights(seq)))
        oracle.check(jax.device_get(rollout))
        assert_same(after, other)
        for worker in range(2):
            sections = {name: section[worker] for name, section in chunks.sections.items()}
            for name in Layout(workers.spec).ends.sections:
                sections[name] = sections[name][: sections["ends_before"][-1]]
            chunk = Chunk(worker, int(chunks.seq[worker]), int(chunks.policy_version[worker]), sections)
            oracle.check(step_batch(chunk, Layout(workers.spec)))
        state = other if seq % 2 else after


def test_episodes_are_each_lanes_latest():
    workers = pure.Workers(probe.config(workers={"envs": 16, "unroll": 3}))
    state, totals, expected = workers.init(), np.zeros(32, np.float32), {}
    for seq in range(4):
        state, (steps, _) = jax.device_get(workers.rollout(state, probe.weights(seq)))
        for t, lane in np.ndindex(3, 32):
            totals[lane] += steps.reward[t, lane]
            if steps.is_terminated[t, lane] or steps.is_truncated[t, lane]:
                expected[lane] = totals[lane], steps.info["step"][t, lane], seq, steps.extras["key"][t, lane]
                totals[lane] = 0
        found = jax.device_get(workers.episodes(state))
        assert seq or 0 < len(expected) < 32
        np.testing.assert_array_equal(found.info["step"], found.lengths)
        for lane in found.lanes:
            own = found.returns, found.lengths, found.policy_versions, found.extras["key"]
            np.testing.assert_equal(tuple(x[lane] for x in own), expected.get(lane, (np.nan, 0, -1, 0)))


def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    with pytest.raises(stepstream.ConfigError, match="gymnasium/CartPole-v1 is a host environment"):
        pure.Workers({"env": "gymnasium/CartPole-v1"})
    for key, value in ("record.dir", str(tmp_path)), ("checkpoint.dir", str(tmp_path)), ("eval.every", 5):
        with pytest.raises(stepstream.ConfigError, match=f"{key} needs a service"):
            pure.Workers(probe.config(eval={"workers": 1}), {key: value})


def test_bad_arguments_are_refused_by_name():
    workers = pure.Workers(PENDULUM)
    state, params = workers.init(), workers.init_params()
    with pytest.raises(ValueError, match=r"the weights differ at second: got float32\[32\]"):
        workers.rollout(state, params | {"second": params["second"][:, 0]})
    with pytest.raises(ValueError, match="the environment's params differ at"):
        workers.rollout(state, params, env_params={"unknown": 1.0})
    with pytest.raises(ValueError, match="vmap over several states"):
        workers.episodes(jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), state))
    for seed in jax.random.key(0), jax.random.PRNGKey(0), 0.5:
        with pytest.raises(TypeError, match="a seed is one integer"):
            workers.init(seed)
    with pytest.raises(ValueError, match="seed=-1"):
        workers.init(-1)


def test_it_needs_neither_ray_nor_numba():
    code = "import sys, stepstream; stepstream.pure.Workers(); print({'ray', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_workers_made_inside_a_trace_give_weights_with_their_functions():
    def make_policy(env, key):
        def act(params, key, obs, state, ctx):
            return params["squash"](obs @ params["w"]) > 0, state, {}

        return stepstream.Policy(act, {"w": jax.random.normal(key, (4,)), "squash": jnp.tanh})

    def train(seed):
        workers = pure.Workers({"policy": make_policy, "workers": {"count": 1, "envs": 2, "unroll": 3}})
        params = workers.init_params(seed)
        assert params["squash"] is jnp.tanh
        return workers.rollout(workers.init(seed), params)[1].transitions.reward

    assert jax.eval_shape(train, 0).shape == (3, 2)

"""The workers' side of learner.py: its network in JAX, reading the weights by their PyTorch names."""

import itertools

import jax
import jax.numpy as jnp

import stepstream

LAYERS = "0", "2", "4"  # the Linear modules' places in the learner's nn.Sequential


def advantages(weights, x):
    for name in LAYERS:
        x = weights[f"{name}.weight"] @ x + weights[f"{name}.bias"]
        x = x if name == LAYERS[-1] else jax.nn.relu(x)
    return x[1:]  # the first output is the state's value


def make_policy(env, key):
    (n_inputs,), n_actions = env.get_obs_shape(env.config), env.get_action_space(env.config).n

    def act(weights, key, obs, state, ctx):
        epsilon = 0 if ctx.is_eval else 0.7 ** (1 + 7 * ctx.lane / (ctx.n_lanes - 1))
        coin, pick = jax.random.uniform(key, (2,))
        return (
            jnp.where(coin < epsilon, (pick * n_actions).astype(int), advantages(weights, obs).argmax()),
            state,
            {},
        )

    init, weights = jax.nn.initializers.lecun_uniform(in_axis=1, out_axis=0), {}
    sizes = itertools.pairwise([n_inputs, 64, 64, 1 + n_actions])
    for name, (n_in, n_out), layer_key in zip(LAYERS, sizes, jax.random.split(key, 3), strict=True):
        weights |= {f"{name}.weight": init(layer_key, (n_out, n_in)), f"{name}.bias": jnp.zeros(n_out)}
    return stepstream.Policy(act, weights)

"""The PPO of examples/breakout.py in a plain gymnax loop: its network and its update, but no stepstream.

A real difference between its scores and the example's would be a fault in the steps that workers give.
"""

import argparse
import os
from types import SimpleNamespace
from typing import NamedTuple

import gymnax
import jax
import jax.numpy as jnp

from examples import breakout

ENV, ENV_PARAMS = gymnax.make("Breakout-MinAtar")
AGENT = breakout.Agent(ENV.num_actions)
GAMMA, EVAL_LANES = breakout.CONFIG["replay"]["gamma"], breakout.CONFIG["eval"]["envs"]


class Steps(NamedTuple):
    """The fields of a `Transition` that the example reads."""

    obs: jax.Array
    act: jax.Array
    reward: jax.Array
    discount: jax.Array
    next_obs: jax.Array
    is_truncated: jax.Array
    extras: dict[str, jax.Array]


def reset(key, lanes):
    return jax.vmap(ENV.reset, (0, None))(jax.random.split(key, lanes), ENV_PARAMS)


def step(params, games, key):
    obs, state = games
    act_key, step_key = jax.random.split(key)
    log_probs, value = AGENT.apply(params, obs)
    action = jax.random.categorical(act_key, log_probs)
    keys = jax.random.split(step_key, len(obs))
    results = jax.vmap(ENV.step, (0, 0, 0, None))(keys, state, action, ENV_PARAMS)
    new_obs, state, reward, terminated, truncated, info = results
    extras = {"log_prob": log_probs[jnp.arange(len(obs)), action], "value": value}
    discount = jnp.where(terminated, 0, GAMMA)
    steps = Steps(obs, action, reward, discount, info["final_observation"], truncated & ~terminated, extras)
    return (new_obs, state), steps


@jax.jit
def rollout(params, games, key):
    keys = jax.random.split(key, breakout.UNROLL)
    return jax.lax.scan(lambda games, key: step(params, games, key), games, keys)


@jax.jit
def evaluate(params, key):
    """The mean return of each lane's first episode."""

    def play(carry):
        key, games, playing, returns = carry
        key, step_key = jax.random.split(key)
        games, steps = step(params, games, step_key)
        goes_on = (steps.discount > 0) & ~steps.is_truncated
        return key, games, playing & goes_on, returns + playing * steps.reward

    key, reset_key = jax.random.split(key)
    first = key, reset(reset_key, EVAL_LANES), jnp.ones(EVAL_LANES, bool), jnp.zeros(EVAL_LANES)
    return jax.lax.while_loop(lambda carry: carry[2].any(), play, first)[3].mean()


def train(seed, rounds_per_score):
    """Yields the rounds so far and the score, as often as the example does."""
    init_key, reset_key, eval_key, play_key = jax.random.split(jax.random.key(seed), 4)
    games = reset(reset_key, breakout.LANES)
    run = SimpleNamespace(
        spec=SimpleNamespace(action_space=ENV.action_space(ENV_PARAMS)),
        params=lambda: AGENT.init(init_key, games[0][0]),
        config=SimpleNamespace(seed=seed),
    )
    n_rounds = breakout.N_SCORES * rounds_per_score
    learner = breakout.new_learner(run, n_rounds)
    model, key = learner.model, learner.key
    yield 0, evaluate(model.params, eval_key)
    for count in range(1, n_rounds + 1):
        games, steps = rollout(model.params, games, jax.random.fold_in(play_key, count))
        model, key = breakout.learn(model, key, steps)
        if count % rounds_per_score == 0:
            yield count, evaluate(model.params, eval_key)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=10_000_000, help="learn from this many")
    parser.add_argument("--csv", type=argparse.FileType("w", 1), default=os.devnull, help="for the curve")
    args = parser.parse_args()

    print("updates,steps,return", file=args.csv)
    for rounds, score in train(args.seed, args.steps // (breakout.N_SCORES * breakout.ROUND_STEPS)):
        updates, steps = rounds * breakout.EPOCHS * breakout.MINIBATCHES, rounds * breakout.ROUND_STEPS
        print(f"{updates},{steps},{score:.2f}", file=args.csv)
    print(f"sampled return {score:.2f}")


if __name__ == "__main__":
    main()

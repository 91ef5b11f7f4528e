"""Prioritized level replay: PPO picks the mazes that it has most to learn from.

It trains on a pool of generated mazes, most of them easy, and is scored on others that need a detour.
"""

import argparse
import itertools
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import stepstream
from stepstream.envs import Discrete, Environment

SIZE, VIEW = 9, 5  # the maze's side, and that of the square which the agent sees
MOVES = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]], np.int32)
LANES, POOL, HELD_OUT = 128, 2_000, 500
TEMPERATURE, STALENESS = 1.0, 0.1  # of level replay
EPOCHS, MINIBATCHES, LAMBDA, CLIP = 2, 8, 0.9, 0.2
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2e-3))


class Maze(NamedTuple):
    walls: jax.Array
    start: jax.Array
    goal: jax.Array


def generate(key):
    """A maze whose goal can be reached, and how many steps its walls add to the way there."""
    density_key, walls_key, start_key, goal_key = jax.random.split(key, 4)
    start = jax.random.randint(start_key, (2,), 0, SIZE)
    walls = jax.random.uniform(walls_key, (SIZE, SIZE)) < jax.random.uniform(density_key, maxval=0.4)
    walls = walls.at[*start].set(False)

    def spread(_, steps):
        around = jnp.pad(steps, 1, constant_values=jnp.inf)
        nearest = jnp.stack([jnp.roll(around, move, (0, 1)) for move in MOVES]).min(0)[1:-1, 1:-1]
        return jnp.where(walls, jnp.inf, jnp.minimum(steps, nearest + 1))

    steps = jax.lax.fori_loop(0, 2 * SIZE, spread, jnp.full((SIZE, SIZE), jnp.inf).at[*start].set(0))
    cell = jax.random.categorical(goal_key, jnp.where(jnp.isfinite(steps), 0, -jnp.inf).ravel())
    goal = jnp.stack(jnp.divmod(cell, SIZE))
    return Maze(walls, start, goal), steps[*goal] - jnp.abs(goal - start).sum()


def make_env():
    """The params are a maze. The agent sees nearby walls, its own trail, and where the goal lies."""

    def observe(place, trail, maze):
        layers = jnp.pad(maze.walls, VIEW // 2, constant_values=True), jnp.pad(trail, VIEW // 2)
        near = [jax.lax.dynamic_slice(layer, place, (VIEW, VIEW)).ravel() for layer in layers]
        return jnp.concatenate([*near, jnp.sign(maze.goal - place), (maze.goal - place) / SIZE])

    def reset(key, maze, config):
        state = maze.start, jnp.zeros((SIZE, SIZE), bool)
        return observe(*state, maze), state

    def step(key, state, action, maze, config):
        place, trail = state
        ahead = (place + jnp.asarray(MOVES)[action]).clip(0, SIZE - 1)
        state = jnp.where(maze.walls[*ahead], place, ahead), trail.at[*place].set(True)
        arrived = (state[0] == maze.goal).all()
        return observe(*state, maze), state, arrived * 1.0, arrived, {}

    empty = Maze(jnp.zeros((SIZE, SIZE), bool), jnp.array([0, 0]), jnp.array([4, 4]))
    return Environment(None, empty, lambda _: Discrete(4), lambda _: (2 * VIEW**2 + 4,), reset, step)


def network(layers, x):
    """The actions' logits, and the value."""
    for layer in layers[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    out = x @ layers[-1]["w"] + layers[-1]["b"]
    return out[..., :4], out[..., 4]


def make_policy(env, key):
    def act(params, key, obs, state, ctx):
        logits, _ = network(params, obs)
        action = jax.random.categorical(key, logits)
        return action, state, {"log_prob": jax.nn.log_softmax(logits)[action]}

    shapes = itertools.pairwise([*env.get_obs_shape(env.config), 64, 64, 5])
    init, keys = jax.nn.initializers.lecun_uniform(), jax.random.split(key, 3)
    layers = [{"w": init(k, shape), "b": jnp.zeros(shape[1])} for k, shape in zip(keys, shapes, strict=True)]
    return stepstream.Policy(act, layers)


CONFIG = {
    "backend": "inline",  # in lock-step, Ray gives the same steps
    "env": {"id": make_env, "max_episode_steps": 40},
    "policy": make_policy,
    "workers": {"count": 1, "envs": LANES, "unroll": 48, "max_policy_lag": 0},
    "replay": {"mode": "queue", "capacity": 48 * LANES, "gamma": 0.97},
    "eval": {"workers": 1, "envs": HELD_OUT, "every": 0},
}


def loss(params, obs, action, old_log_prob, advantage, backup):
    logits, value = network(params, obs)
    log_probs = jax.nn.log_softmax(logits)
    ratio = jnp.exp(log_probs[jnp.arange(len(action)), action] - old_log_prob)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
    return (4 * optax.l2_loss(value, backup) - gain - 0.02 * entropy).mean()


@jax.jit
def learn(params, opt_state, key, steps):
    """One round of PPO. It also gives each lane's mean absolute advantage, which is its level's score."""
    values, next_values = (network(params, obs)[1] for obs in (steps.obs, steps.next_obs))
    errors = steps.reward + steps.discount * next_values - values
    carries = jnp.where(steps.is_truncated, 0, LAMBDA * steps.discount)

    def back_up(later, inputs):
        advantage = inputs[0] + inputs[1] * later
        return advantage, advantage

    advantages = jax.lax.scan(back_up, jnp.zeros(LANES), (errors, carries), reverse=True)[1]
    columns = steps.obs, steps.act, steps.extras["log_prob"], advantages, advantages + values
    columns = [x.reshape(-1, *x.shape[2:]) for x in columns]

    def update(state, rows):
        change, opt_state = OPTIMIZER.update(jax.grad(loss)(state[0], *(x[rows] for x in columns)), state[1])
        return (optax.apply_updates(state[0], change), opt_state), None

    order = jax.random.uniform(key, (EPOCHS, values.size)).argsort().reshape(EPOCHS * MINIBATCHES, -1)
    (params, opt_state), _ = jax.lax.scan(update, (params, opt_state), order)
    return params, opt_state, jnp.abs(advantages[1:]).mean(0)  # step 0 ended the level before


def replay_chances(scores, ages):
    """Each level's chance: by the rank of its score, and a little by the rounds since it was played."""
    by_rank = (1.0 + (-scores).argsort().argsort()) ** (-1 / TEMPERATURE)
    return (1 - STALENESS) * by_rank / by_rank.sum() + STALENESS * ages / ages.sum()


def take(mazes, rows):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[rows], mazes)


def train(pool, held_out, seed, rounds, prioritized):
    """The share of the held-out mazes that the agent solves after that many rounds."""
    rng, chosen = np.random.default_rng(seed), None
    scores, ages = np.full(POOL, np.inf), np.ones(POOL)  # a level that was never played ranks first
    with stepstream.start(CONFIG, {"seed": seed}) as run:
        params = run.params()
        opt_state, keys = OPTIMIZER.init(params), jax.random.split(jax.random.key(seed), rounds)
        for key, rollout in zip(keys, run.rollouts(), strict=False):
            params, opt_state, lane_scores = learn(params, opt_state, key, rollout.transitions)
            if chosen is not None:  # the first rollout is of the environment's own, empty maze
                scores[chosen], ages[chosen] = lane_scores, 0
            ages += 1
            chances = replay_chances(scores, ages) if prioritized else None
            chosen = rng.choice(POOL, LANES, replace=False, p=chances)
            run.publish_env_params(take(pool, chosen), per_lane=True, reset=True)
            run.publish(params)  # which lets the worker make its next chunk
        return run.evaluate(env_params=held_out, per_lane=True).mean_return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--uniform", action="store_true", help="pick levels at random")
    parser.add_argument("--rounds", type=int, default=200, help="train for this many rollouts")
    parser.add_argument("--csv", type=argparse.FileType("w", 1), default=os.devnull, help="for the score")
    args = parser.parse_args()

    mazes, detours = jax.jit(jax.vmap(generate))(jax.random.split(jax.random.key(0), POOL + 40 * HELD_OUT))
    pool = take(mazes, np.arange(POOL))
    held_out = take(mazes, POOL + np.flatnonzero(detours[POOL:] >= 4)[:HELD_OUT])
    solved = train(pool, held_out, args.seed, args.rounds, prioritized=not args.uniform)
    updates, steps = args.rounds * EPOCHS * MINIBATCHES, args.rounds * LANES * CONFIG["workers"]["unroll"]
    print(f"updates,steps,solved\n{updates},{steps},{solved:.3f}", file=args.csv)
    print(f"share of held-out mazes solved {solved:.3f}")


if __name__ == "__main__":
    main()

"""AlphaZero learns pgx's tic-tac-toe by playing against itself, until a perfect player cannot beat it.

The policy searches with mctx, from `ctx.env_state` and through the real `env.step`. The network learns to
predict what the search chose, and who then won. It needs `pip install 'stepstream[pgx]' mctx optax`.
"""

import argparse
import functools
import itertools
import os
import sys

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import optax

import stepstream

# JAX would take 75% of the GPU at once, and the workers may be on the same one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

SIMULATIONS, SCORED_SIMULATIONS = 16, 64  # for each move
EXPLORE = 0.4  # the share of random moves, without which it meets only its own favourite games
EPOCHS, MINIBATCHES = 4, 8  # for each rollout
SCORE_EVERY = 20  # rollouts
UPDATES = 3_200
OPTIMIZER = optax.adam(optax.linear_schedule(5e-3, 2e-4, UPDATES))
LINES = [0o007, 0o070, 0o700, 0o111, 0o222, 0o444, 0o421, 0o124]  # a board is a bit for each of its 9 cells


def network(layers, obs):
    """The logit of each move, and the position's value to the player who is to move."""
    x = obs["observation"].reshape(*obs["current_player"].shape, -1).astype(jnp.float32)
    for layer in layers[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    x = x @ layers[-1]["w"] + layers[-1]["b"]
    return jnp.where(obs["action_mask"], x[..., :-1], -1e9), jnp.tanh(x[..., -1])


def search(env, layers, key, obs, ctx):
    """One lane's move, its value, and the improved policy. mctx takes a batch of positions, here of one."""

    def expand(key, action, node):
        state, mover = node
        obs, state, rewards, done, _ = env.step(key, state, action, ctx.env_params, env.config)
        discount = jnp.where(done, 0.0, -1.0)  # the next position's value is the opponent's
        logits, value = network(layers, obs)
        output = mctx.RecurrentFnOutput(
            reward=rewards[mover], discount=discount, prior_logits=logits, value=value
        )
        return output, (state, obs["current_player"])

    logits, value = network(layers, obs)
    root = mctx.RootFnOutput(
        prior_logits=logits, value=value, embedding=(ctx.env_state, obs["current_player"])
    )
    found = mctx.gumbel_muzero_policy(
        None,
        key,
        jax.tree.map(lambda x: x[None], root),
        lambda _, *args: jax.vmap(expand, (None, 0, 0))(*args),
        SCORED_SIMULATIONS if ctx.is_eval else SIMULATIONS,
        invalid_actions=~obs["action_mask"][None],
        gumbel_scale=0.0 if ctx.is_eval else 1.0,
    )
    action = found.action[0]
    return action, found.search_tree.summary().qvalues[0, action], found.action_weights[0]


def perfect_moves():
    """`bool[own cells, the other's cells, move]`: the best moves in every position, by minimax."""
    best = np.zeros((512, 512, 9), bool)

    @functools.cache
    def value(own, other):
        if any(other & line == line for line in LINES):
            return -1
        results = {move: -value(other, own | 1 << move) for move in range(9) if not (own | other) >> move & 1}
        top = max(results.values(), default=0)
        best[own, other] = [results.get(move) == top for move in range(9)]
        return top

    value(0, 0)
    return jnp.asarray(best)


def make_policy(env, key):
    """In an evaluation, player 0 searches and player 1 makes any perfect move. pgx draws who begins."""

    def act(layers, key, obs, state, ctx):
        search_key, explore_key, other_key = jax.random.split(key, 3)
        action, value, improved = search(env, layers, search_key, obs, ctx)
        if ctx.is_eval:
            own, other = (1 << jnp.arange(9)) @ obs["observation"].reshape(9, 2).astype(int)
            is_replaced, choices = obs["current_player"] == 1, best[own, other]
        else:
            is_replaced, choices = jax.random.bernoulli(explore_key, EXPLORE), obs["action_mask"]
        action = jnp.where(is_replaced, jax.random.categorical(other_key, jnp.log(choices * 1.0)), action)
        return action, state, {"improved": improved, "value": value, "is_random": is_replaced}

    best, init = perfect_moves(), jax.nn.initializers.lecun_uniform()
    shapes = zip(jax.random.split(key, 3), itertools.pairwise([18, 128, 128, 10]), strict=True)
    return stepstream.Policy(act, [{"w": init(k, shape), "b": jnp.zeros(shape[1])} for k, shape in shapes])


CONFIG = {
    "backend": "inline",
    "env": "pgx/tic_tac_toe",
    "policy": make_policy,
    "workers": {"count": 1, "envs": 64, "unroll": 16, "max_policy_lag": 0},
    "replay": {"mode": "queue", "capacity": 2_048, "gamma": 1.0},
    "eval": {"workers": 1, "envs": 100, "every": 0},
}


def outcomes(layers, steps):
    """Each game's result for the mover of each step. After a random move, the search's value stands in."""
    rewards = jnp.take_along_axis(steps.reward, steps.obs["current_player"][..., None], -1)[..., 0]

    def back_up(later, inputs):
        reward, discount, extras = inputs
        outcome = jnp.where(extras["is_random"], extras["value"], reward - discount * later)
        return outcome, outcome

    last = network(layers, jax.tree.map(lambda x: x[-1], steps.next_obs))[1]
    return jax.lax.scan(back_up, last, (rewards, steps.discount, steps.extras), reverse=True)[1]


def loss(layers, obs, improved, outcome):
    logits, values = network(layers, obs)
    return optax.softmax_cross_entropy(logits, improved).mean() + optax.l2_loss(values, outcome).mean()


@jax.jit
def learn(layers, opt_state, steps):
    """`steps` are [unroll, lanes]. A minibatch is all the steps of some lanes."""

    def update(state, batch):
        layers, opt_state = state
        change, opt_state = OPTIMIZER.update(jax.grad(loss)(layers, *batch), opt_state)
        return (optax.apply_updates(layers, change), opt_state), None

    columns = steps.obs, steps.extras["improved"], outcomes(layers, steps)
    batches = jax.tree.map(lambda x: jnp.stack(jnp.split(x, MINIBATCHES, axis=1) * EPOCHS), columns)
    return jax.lax.scan(update, (layers, opt_state), batches)[0]


def games_lost(run):
    return int((run.evaluate().returns[:, 0] < 0).sum())


def train(run):
    """Yields the number of updates so far, the moves learned from and the games lost of 100, for ever."""
    layers, n_steps = run.params(), 0
    opt_state = OPTIMIZER.init(layers)
    yield 0, 0, games_lost(run)
    for rollout in run.rollouts():
        layers, opt_state = learn(layers, opt_state, rollout.transitions)
        version = run.publish(layers)  # which lets the worker make one more chunk
        n_steps += rollout.transitions.discount.size
        if version % SCORE_EVERY == 0:
            yield version * EPOCHS * MINIBATCHES, n_steps, games_lost(run)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=UPDATES, help="train for this many")
    parser.add_argument("--csv", type=argparse.FileType("w", 1), default=os.devnull, help="for the curve")
    args = parser.parse_args()

    print("updates,steps,lost", file=args.csv)
    with stepstream.start(CONFIG, {"seed": args.seed}) as run:
        for updates, steps, lost in train(run):
            print(f"{updates},{steps},{lost}", file=args.csv)
            print(f"{updates:7,} updates {steps:11,} steps   lost {lost:3}", flush=True)
            if updates >= args.updates:
                break
    print(f"lost {lost} of 100 games against a perfect player ({'short of' if lost else 'reached'} 0)")
    return 1 if lost else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

"""Double DQN balances CartPole, from stacks of four frames that workers stream into replay.

With --config it learns another task that has vector observations and discrete actions, in JAX or not.
"""

import argparse
import itertools
import os
import sys

import jax
import jax.numpy as jnp
import optax
from tqdm import tqdm

import stepstream

# JAX would take 75% of the GPU at once, and the workers may be on the same one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

BATCH = 256
UPDATES_PER_PUBLISH = 50  # in one jitted call
EXPLORE_UPDATES = 3_000  # ε falls from 1 to 0.02 over these
OPTIMIZER = optax.chain(optax.clip_by_global_norm(10), optax.adam(1e-3))


def init_mlp(key, *sizes):
    init, keys = jax.nn.initializers.lecun_uniform(), jax.random.split(key, len(sizes) - 1)
    shapes = itertools.pairwise(sizes)
    return [{"w": init(k, shape), "b": jnp.zeros(shape[1])} for k, shape in zip(keys, shapes, strict=True)]


def mlp(layers, x):
    for layer in layers[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


def make_policy(env, key):
    """Runs on the workers. `act` is written for one environment; they vectorise and compile it."""
    (n_inputs,), n_actions = env.get_obs_shape(env.config), env.get_action_space(env.config).n

    def act(params, key, obs, state, ctx):
        greedy = mlp(params["q"], obs).argmax()
        if ctx.is_eval:
            return greedy, state, {}
        coin, pick = jax.random.uniform(key, (2,))
        return jnp.where(coin < params["epsilon"], (pick * n_actions).astype(int), greedy), state, {}

    return stepstream.Policy(act, {"q": init_mlp(key, n_inputs, 64, 64, n_actions), "epsilon": 1.0})


CONFIG = {
    "env": "cartpole-control",
    "frame_stack": {"n_frames": 4},
    "workers": {"count": 2, "envs": 128, "unroll": 64},
    # With `samples_per_insert`, workers wait for the learner instead of taking its CPU.
    "replay": {"capacity": 500_000, "n_step": 3, "gamma": 0.99, "samples_per_insert": 1},
    "eval": {"workers": 1, "envs": 100, "every": 0},  # scores when `run.evaluate()` asks
}


def loss(q, target, batch):
    rows = jnp.arange(BATCH)
    next_value = mlp(target, batch.next_obs)[rows, mlp(q, batch.next_obs).argmax(-1)]
    # `reward` and `discount` already cover n steps, terminations and time limits.
    return optax.l2_loss(
        mlp(q, batch.obs)[rows, batch.act], batch.reward + batch.discount * next_value
    ).mean()


@jax.jit
def learn(state, rows):
    def update(state, batch):
        q, target, opt_state = state
        change, opt_state = OPTIMIZER.update(jax.grad(loss)(q, target, batch), opt_state)
        q = optax.apply_updates(q, change)
        return (q, optax.incremental_update(q, target, 0.01), opt_state), None

    batches = jax.tree.map(lambda x: x.reshape(-1, BATCH, *x.shape[1:]), rows)
    return jax.lax.scan(update, state, batches)[0]


def train(run, score_every):
    """Yields the number of updates so far and the greedy return, for ever."""
    q, updates = run.params()["q"], 0
    state = q, q, OPTIMIZER.init(q)
    for rows in run.batches(UPDATES_PER_PUBLISH * BATCH):
        if updates % score_every == 0:
            yield updates, run.evaluate().mean_return
        state = learn(state, rows)
        updates += UPDATES_PER_PUBLISH
        run.publish({"q": state[0], "epsilon": max(0.02, 1 - updates / EXPLORE_UPDATES)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=["ray", "inline"], help="inline runs in this process alone")
    parser.add_argument("--config", default=CONFIG, metavar="FILE", help="a service in place of CartPole's")
    parser.add_argument("--record", metavar="DIR", help="also write every step to this dataset")
    parser.add_argument("--target", type=float, default=475, help="the greedy return to reach")
    parser.add_argument("--updates", type=int, default=30_000, help="give up after this many")
    parser.add_argument("--keep-going", action="store_true", help="take them all, even past the target")
    parser.add_argument("--score-every", type=int, default=250, metavar="UPDATES")
    parser.add_argument("--csv", type=argparse.FileType("w", 1), default=os.devnull, help="for the curve")
    args = parser.parse_args()
    if args.score_every < 1 or args.score_every % UPDATES_PER_PUBLISH:
        parser.error(f"--score-every {args.score_every} must be a positive multiple of {UPDATES_PER_PUBLISH}")

    overrides = {"seed": args.seed, "policy": make_policy, "record": args.record}
    if args.backend:
        overrides["backend"] = args.backend
    print("starting and compiling the workers")
    print("updates,steps,return", file=args.csv)
    with (
        stepstream.start(args.config, overrides) as run,
        tqdm(total=args.updates, unit=" updates", disable=None) as bar,
    ):
        for updates, score in train(run, args.score_every):
            steps = run.stats().steps_stored
            print(f"{updates},{steps},{score:.2f}", file=args.csv)
            bar.update(updates - bar.n)
            bar.write(f"{updates:7,} updates {steps:11,} steps   return {score:7.2f}")
            if (score >= args.target and not args.keep_going) or updates >= args.updates:
                break
    print(f"greedy return {score:.2f} ({'reached' if score >= args.target else 'short of'} {args.target:g})")
    return 0 if score >= args.target else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

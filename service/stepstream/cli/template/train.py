"""The learner: DQN on the steps that the workers stream into replay. It saves its weights as weights.bin."""

import argparse
import os
from pathlib import Path

import jax
import jax.numpy as jnp

import stepstream
from policy import q_values

# JAX would take 75% of a GPU at once, and the workers may be on the same one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

CONFIG = Path(__file__).with_name("config.yaml")
BATCH = 256
UPDATES = 2_000
PUBLISH_EVERY = 50  # also when the target network is renewed
REPORT_EVERY = 250
LEARNING_RATE = 1e-3


def loss(weights, target, batch):
    chosen = q_values(weights, batch.obs)[jnp.arange(BATCH), batch.act]
    # `reward` and `discount` already allow for n steps, terminations and time limits.
    wanted = batch.reward + batch.discount * q_values(target, batch.next_obs).max(-1)
    return jnp.mean((chosen - wanted) ** 2)


@jax.jit
def update(weights, squares, target, batch):
    """One step of RMSProp, whose state is `squares`. Any Optax optimiser would do as well."""
    grads = jax.grad(loss)(weights, target, batch)
    squares = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g**2, squares, grads)
    weights = jax.tree.map(lambda w, g, s: w - LEARNING_RATE * g / (s**0.5 + 1e-5), weights, grads, squares)
    return weights, squares


def train(run, updates=UPDATES, out=None):
    weights = target = run.params()
    squares = jax.tree.map(jnp.zeros_like, weights)
    for count, batch in zip(range(1, updates + 1), run.batches(BATCH), strict=False):
        weights, squares = update(weights, squares, target, batch)
        if count % PUBLISH_EVERY == 0:
            run.publish(target := weights)
        if count % REPORT_EVERY == 0 and len((episodes := run.episodes()).returns):
            returns, success = episodes.returns.mean(), episodes.info["success"].mean()
            print(f"{count:6,} updates   return {returns:6.2f}   success {success:4.0%}", flush=True)
        if out and (count % REPORT_EVERY == 0 or count == updates):  # so that a stop keeps what was learnt
            stepstream.save_params(out, weights)
    return weights


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    service = os.environ.get("STEPSTREAM_NAME")  # `stepstream serve` and `submit` set it for their learner
    parser.add_argument("--connect", default=service, metavar="NAME", help="learn from a running service")
    parser.add_argument("--updates", type=int, default=UPDATES)
    parser.add_argument("--out", default="weights.bin", metavar="FILE")
    args = parser.parse_args()

    if "STEPSTREAM_SUBMITTED" in os.environ and not os.path.isabs(args.out):
        parser.error("Ray deletes a job's folder, so give --out an absolute path on shared storage")
    with stepstream.connect(args.connect) if args.connect else stepstream.start(CONFIG) as run:
        train(run, args.updates, args.out)
    print(f"wrote {args.out}; `stepstream play` takes it as --weights")


if __name__ == "__main__":
    main()

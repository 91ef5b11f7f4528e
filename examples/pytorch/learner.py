"""Double DQN in PyTorch, with no JAX. It attaches to `stepstream serve examples/pytorch/service.yaml`."""

import argparse
import copy
import os
import sys

import torch
from torch import nn
from tqdm import tqdm

import stepstream

TARGET = 475
BATCH = 256
UPDATES_PER_PUBLISH = 25
UPDATES_PER_SCORE = 100
REWARD_SCALE = 0.1


def q_values(net, obs):
    """A duelling head: the state's value, then each action's advantage."""
    out = net(obs)
    return out[:, :1] + out[:, 1:] - out[:, 1:].mean(-1, keepdim=True)


def loss(net, target, batch):
    # The arrays are the learner's own, so the tensors share their memory.
    obs, act, reward, next_obs, discount = map(
        torch.from_numpy, (batch.obs, batch.act, batch.reward, batch.next_obs, batch.discount)
    )
    rows = torch.arange(BATCH)
    with torch.no_grad():
        next_value = q_values(target, next_obs)[rows, q_values(net, next_obs).argmax(-1)]
    return nn.functional.mse_loss(
        q_values(net, obs)[rows, act], REWARD_SCALE * reward + discount * next_value
    )


def train(run):
    """Yields the number of updates so far and the greedy return, for ever."""
    (n_inputs,), n_actions = run.spec.obs_shape, run.spec.action_space.n
    net = nn.Sequential(
        nn.Linear(n_inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1 + n_actions)
    )
    # The service keeps the weights and the replay, so a learner carries on from wherever the last one left.
    net.load_state_dict({name: torch.tensor(array) for name, array in run.params().items()})
    target, optimizer = copy.deepcopy(net), torch.optim.Adam(net.parameters(), 2e-3, fused=True)
    for updates, batch in enumerate(run.batches(BATCH)):
        if updates % UPDATES_PER_SCORE == 0:
            yield updates, run.evaluate().mean_return
        optimizer.zero_grad()
        loss(net, target, batch).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 10)
        optimizer.step()
        if (updates + 1) % UPDATES_PER_PUBLISH == 0:
            target.load_state_dict(net.state_dict())
            run.publish(net.state_dict())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", default="cartpole-pytorch", help="the service's; its config sets the seed")
    parser.add_argument("--address", help="the Ray cluster's; by default, look on this machine")
    parser.add_argument("--updates", type=int, default=30_000, help="give up after this many")
    parser.add_argument("--csv", type=argparse.FileType("w", 1), default=os.devnull, help="for the curve")
    args = parser.parse_args()

    torch.set_num_threads(1)  # more only slow a network this small
    print("updates,steps,return", file=args.csv)
    with (
        stepstream.connect(args.name, args.address, timeout=300) as run,
        tqdm(total=args.updates, unit=" updates", disable=None) as bar,
    ):
        for updates, score in train(run):
            steps = run.stats().steps_stored
            print(f"{updates},{steps},{score:.2f}", file=args.csv)
            bar.update(updates - bar.n)
            bar.write(f"{updates:7,} updates {steps:11,} steps   return {score:7.2f}")
            if score >= TARGET or updates >= args.updates:
                break
    print(f"greedy return {score:.2f} ({'reached' if score >= TARGET else 'short of'} {TARGET})")
    return 0 if score >= TARGET else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

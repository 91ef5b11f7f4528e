"""Which node each actor should run on."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import NamedTuple


class Placement(NamedTuple):
    workers: list[str]
    """Evaluation workers come last."""
    shards: list[str]


def place(room: Mapping[str, float], workers: int, shards: int, eval_workers: int = 0) -> Placement:
    """Spreads workers over the nodes in proportion to `room`, keeping each shard with most of its workers."""
    counts = dict.fromkeys(room, 0)
    chosen = []
    for _ in range(workers + eval_workers):
        node = min(room, key=lambda n: (counts[n] >= room[n], counts[n] / room[n], -room[n]))
        counts[node] += 1
        chosen.append(node)
    largest_first = sorted(room, key=lambda node: -counts[node])
    by_shard = sorted(range(workers), key=lambda worker: worker % shards)
    nodes = dict(zip(by_shard, sorted(chosen[:workers], key=largest_first.index), strict=True))
    homes = [
        collections.Counter(nodes[w] for w in range(s, workers, shards)).most_common(1)[0][0]
        for s in range(shards)
    ]
    return Placement([nodes[worker] for worker in range(workers)] + chosen[workers:], homes)

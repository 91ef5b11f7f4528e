"""Placement: which node each actor should run on."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from stepstream.runtime.ray.driver import load

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup


class GpuGrant(NamedTuple):
    """The GPUs that were found for a service's workers. The default is none, so they use CPUs."""

    share: float = 0.0
    """Of one GPU, for each worker."""
    room: Mapping[str, float] = {}
    """How many workers fit on each node."""
    unusable: tuple[str, ...] = ()
    """The nodes whose GPUs JAX cannot use."""
    cards: "PlacementGroup | None" = None
    """Whole GPUs that are held for the workers, one in each bundle. Remove the group to release them.

    Ray packs shares onto as few cards as hold them, and has no option against that. So where it would leave
    one idle, each worker names its bundle.
    """

    def emptiest_card(
        self, taken: Sequence[int | None], node: str | None, avoid: Collection[str]
    ) -> int | None:
        """The card for one more worker, on `node` if that has room. `taken` has each running worker's.

        It is None if no card outside the nodes in `avoid` has room. Ray then looks for another GPU.
        """
        nodes: dict[int, str] = bundle_nodes(self.cards) if self.cards else {}
        free = [
            card
            for card, at in nodes.items()
            if at and at not in avoid and taken.count(card) < round(1 / self.share)
        ]
        return min(free, key=lambda card: (nodes[card] != node, taken.count(card)), default=None)

    def options(self, card: int | None) -> dict[str, object]:
        """Ray's options for a worker, which hold on whatever node it is restarted."""
        # An autoscaler adds no node of a type that declares no memory for a worker that asks for any.
        options: dict[str, object] = {"num_gpus": self.share} | ({"memory": None} if self.share else {})
        if self.cards and card is not None:
            return options | in_bundle(self.cards, card)
        return options | {"label_selector": away_from(self.unusable) if self.unusable else None}


class Placement(NamedTuple):
    """The id of each actor's node."""

    workers: list[str]
    """Evaluation workers come last."""
    shards: list[str]


def place(room: Mapping[str, float], workers: int, shards: int, eval_workers: int = 0) -> Placement:
    """Spreads workers over the nodes in proportion to `room`, keeping each shard with most of its workers."""
    chosen: list[str] = []
    for _ in range(workers + eval_workers):
        chosen.append(emptiest(room, chosen))
    largest_first = sorted(room, key=chosen.count, reverse=True)
    by_shard = sorted(range(workers), key=lambda worker: worker % max(shards, 1))
    nodes = dict(zip(by_shard, sorted(chosen[:workers], key=largest_first.index), strict=True))
    homes = [
        collections.Counter([nodes[w] for w in range(s, workers, shards)] or chosen).most_common(1)[0][0]
        for s in range(shards)
    ]
    return Placement([nodes[worker] for worker in range(workers)] + chosen[workers:], homes)


def node_room(gpus: GpuGrant) -> dict[str, float]:
    """How many workers each node should hold. A head with no CPU gets none, unless it is alone."""
    nodes = {node["NodeID"]: node["Resources"] for node in load().nodes() if node["Alive"]}
    room = {node: gpus.room.get(node, 0) if gpus.share else has.get("CPU", 0) for node, has in nodes.items()}
    return {node: count for node, count in room.items() if count} or dict.fromkeys(nodes, 1.0)


def emptiest(room: Mapping[str, float], busy: Sequence[str]) -> str:
    """The node for one more worker, where `busy` has the node of each that runs. Empty if there is none."""
    counts = collections.Counter(busy)
    return min(room, key=lambda node: (counts[node] / room[node], -room[node]), default="")


def near(node: str | None) -> dict[str, object]:
    """Ray's options for an actor that should run on `node`, and move if that is lost. None is anywhere."""
    strategy = node and load("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy(node, soft=True)
    # Ray ignores the strategy of an actor that asks for no resource at all, hence the one byte of memory.
    return {"num_cpus": 0, "memory": 1, "scheduling_strategy": strategy}


def in_bundle(group: "PlacementGroup", bundle: int) -> dict[str, object]:
    """Ray's options for a task or an actor that takes its resources from that bundle."""
    strategy = load("ray.util.scheduling_strategies").PlacementGroupSchedulingStrategy(group, bundle)
    return {"scheduling_strategy": strategy}


def bundle_nodes(group: "PlacementGroup") -> dict[int, str]:
    """The id of each bundle's node, which is empty while it has none."""
    return dict(load().util.placement_group_table(group)["bundles_to_node_id"])


def away_from(nodes: Collection[str]) -> dict[str, str]:
    """Ray's label selector for every other node."""
    return {"ray.io/node-id": f"!in({','.join(nodes)})"}

"""Whole GPUs that a service holds, so that it can spread its workers over them.

Ray packs shares of a GPU onto as few cards as hold them, and has no option against that. So the service
reserves each card as a bundle of a placement group, and names a bundle for each worker.
"""

from __future__ import annotations

import collections
from collections.abc import Collection
from typing import TYPE_CHECKING

from stepstream.runtime.ray.driver import load

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup


class Cards:
    """A placement group with one whole GPU in each bundle, and the workers on each: at most `per_card`."""

    def __init__(self, group: PlacementGroup, per_card: int) -> None:
        self._group, self._per_card = group, per_card
        self.of_worker: dict[int, int] = {}

    def assign(self, worker: int, node: str | None, avoid: Collection[str]) -> dict[str, object]:
        """Ray's options that put the worker on the emptiest card, on `node` if that has room.

        They are empty if no card outside the nodes in `avoid` has room. Ray then looks for another GPU.
        """
        nodes = load().util.placement_group_table(self._group)["bundles_to_node_id"]
        workers = collections.Counter(self.of_worker.values())
        free = [
            card for card, at in nodes.items() if at and at not in avoid and workers[card] < self._per_card
        ]
        if not free:
            return {}
        card = self.of_worker[worker] = min(free, key=lambda card: (nodes[card] != node, workers[card]))
        in_bundle = load("ray.util.scheduling_strategies").PlacementGroupSchedulingStrategy
        return {"scheduling_strategy": in_bundle(self._group, card), "label_selector": None}

    def release(self) -> None:
        load().util.remove_placement_group(self._group)

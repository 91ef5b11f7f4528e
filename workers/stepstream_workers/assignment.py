"""Lanes assigned to several sets of weights, so that one collection has the steps of many policies.

Each set gets a block of neighbouring lanes, counted over all workers. So a worker holds only the sets that it
needs, and each set acts on its lanes as one batch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import numpy as np

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import Params
from stepstream_proto.tree import Tree
from stepstream_workers.rules import Rules


class WeightAssignment:
    """The weights of the lanes `lanes`, which are counted over all workers."""

    def __init__(self, rules: Rules, lanes: range) -> None:
        job = rules.job
        self.policies: Array = (np.array(lanes) * len(job.dealt_weights) // (job.workers * job.envs)).astype(
            np.int32
        )
        """Each lane's set, which is its `policy_version`."""
        own, firsts, counts = np.unique(self.policies, return_index=True, return_counts=True)
        self.blocks = [slice(first, first + count) for first, count in zip(firsts, counts, strict=True)]
        self.weights = [
            rules.read_weights(job.dealt_weights[index], f"policy.weights[{index}]") for index in own
        ]
        """The set of each block."""
        self._padded = np.minimum(firsts[:, None] + np.arange(counts.max()), (firsts + counts - 1)[:, None])
        self._back = np.concatenate([block * counts.max() + np.arange(n) for block, n in enumerate(counts)])

    def stacked(self) -> Params:
        """The weights, with a leading axis of blocks."""
        return jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), *self.weights)

    def vmap(self, function: Callable[..., Tree], weights: Params, *values: Tree) -> Tree:
        """`function(weights, *values)` of one lane, for `stacked` weights and all lanes' values."""
        padded = jax.tree.map(lambda leaf: jax.numpy.asarray(leaf)[self._padded], values)
        results = jax.vmap(vmap_lanes(function, None))(weights, *padded)
        return jax.tree.map(
            lambda leaf: leaf.reshape(self._padded.size, *leaf.shape[2:])[self._back], results
        )


def assignment_of(rules: Rules, first_lane: int, lanes: int) -> WeightAssignment | None:
    """The WeightAssignment of a run of lanes, or None unless the job has several sets of weights."""
    return WeightAssignment(rules, range(first_lane, first_lane + lanes)) if rules.job.dealt_weights else None


def vmap_lanes(function: Callable[..., Tree], assignment: WeightAssignment | None) -> Callable[..., Tree]:
    """`function(weights, *values)` over the values' leading axis. By default, all share the weights."""
    if assignment is not None:
        return functools.partial(assignment.vmap, function)
    return lambda weights, *values: jax.vmap(lambda *own: function(weights, *own))(*values)

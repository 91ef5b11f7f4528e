"""An episode's last `info`, from a chunk: what was stored with its last step, and what only with its end."""

from __future__ import annotations

import math

import numpy as np

from stepstream_proto import tree
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.layout import Layout
from stepstream_proto.spec import Spec
from stepstream_proto.tree import Tree

MAX_NUMBERS = 256
"""A larger entry of `info` is no summary of an episode, and is not kept as one."""


def small_entries(info: Tree) -> Tree:
    """The entries of at most MAX_NUMBERS numbers. An `info` that is no dict counts as one entry."""

    def is_small(entry: Tree) -> bool:
        return sum(math.prod(getattr(leaf, "shape", ())) for leaf in tree.leaves(entry)) <= MAX_NUMBERS

    if isinstance(info, dict):
        return {name: entry for name, entry in info.items() if is_small(entry)}
    return info if is_small(info) else {}


def last_info_specs(spec: Spec) -> Tree:
    """The specs of an episode's last `info`."""
    return _joined(small_entries(spec.info), spec.end_info)


class LastInfo:
    """A reader of the last `info` of each episode that ends in a chunk."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self.specs = layout, last_info_specs(layout.spec)
        leaves, self.structure = tree.flatten(self.specs)
        self.nbytes = sum(leaf.nbytes for leaf in leaves)
        self.scalars = {
            "/".join(path): index
            for index, (path, leaf) in enumerate(tree.items(self.specs))
            if not leaf.shape
        }
        """Which of the leaves are single numbers, by name."""
        columns = dict(tree.items(_joined(layout.steps.columns.info, layout.ends.columns.info)))
        self._columns = [columns[path] for path in self.structure.paths()]

    def read(self, chunk: Chunk) -> list[Array]:
        """Copies of the leaves, each with a row for each of the chunk's ends."""
        layout, sections = self._layout, chunk.sections
        found, places = [], None
        for column in self._columns:
            if column.section in layout.ends.sections:
                found.append(column.read(sections).copy())
                continue
            if places is None:
                t = np.repeat(np.arange(layout.spec.unroll), np.diff(sections["ends_before"]))
                places = layout.ends.columns.lane.read(sections), t + layout.spec.depth - 1
            found.append(column.read(sections)[places])
        return found


def _joined(with_steps: Tree, with_ends: Tree) -> Tree:
    if with_ends is None:
        return with_steps
    return with_steps | with_ends if tree.leaves(with_steps) else with_ends

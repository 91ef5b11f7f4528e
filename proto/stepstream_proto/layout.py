"""Where each value sits in a chunk.

A chunk is a few arrays, its *sections*. A step's values lie side by side in one *record*, and a lane's
records follow each other, so that a whole transition is a few neighbouring cache lines. Values are grouped
by element width into one section each, which needs no padding and no conversion on the device.

    steps<width>   [envs, depth + unroll, n]   record `depth - 1 + t`: the newest frame that action `t` saw,
                                               and that action's results; the others hold a frame only
    ends<width>    [episodes ended, n]         the final frame, return, length, lane and `end_info`, in order
                                               of (t, lane)
    ends_before    [unroll + 1]                how many episodes had ended before step `t`
    starts<width>  [starts, envs, n]           the policy's state, at every `state_period`-th step
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.spec import ArraySpec, Spec
from stepstream_proto.tree import Tree
from stepstream_proto.windows import steps_to_start

# A step's `marks`: two flags, the steps since its episode began, and its rank among the step's ends.
TERMINATED, TRUNCATED, ENDED = 1, 2, 3
AGE_SHIFT, MAX_AGE = 2, 255
RANK_SHIFT, MAX_ENVS = 10, 1 << 22
MAX_LENGTH = 2**31 - 1
"""Where an episode's stored length stops growing."""

_I32, _U32 = (ArraySpec((), np.dtype(name)) for name in ("int32", "uint32"))


@tree.known
class StepFields(NamedTuple):
    """The values of a step's record. The leaves are specs, columns or arrays, as their user needs."""

    marks: Tree
    reward: Tree
    frame: Tree
    act: Tree
    info: Tree
    extras: Tree


@tree.known
class EndFields(NamedTuple):
    """The values of an ended episode's record, with leaves as in StepFields."""

    episode_return: Tree
    length: Tree
    lane: Tree
    frame: Tree
    info: Tree = None


@dataclass(frozen=True)
class Column:
    """One leaf's place in a record."""

    section: str
    offset: int
    """In elements."""
    spec: ArraySpec

    def read(self, sections: Mapping[str, Array]) -> Array:
        """A view of its values, with the section's leading axes."""
        values = sections[self.section][..., self.offset : self.offset + self.spec.size]
        return values.view(self.spec.dtype).reshape(values.shape[:-1] + self.spec.shape)


class RecordType:
    """A tree of values, laid out as one record in each of a few sections."""

    def __init__(self, prefix: str, specs: Tree) -> None:
        self.sections: dict[str, ArraySpec] = {}
        self.columns = tree.map_leaves(lambda leaf: self._add(prefix, leaf), specs)

    def _add(self, prefix: str, leaf: ArraySpec) -> Column:
        if leaf.dtype.kind == "c":
            raise ValueError(f"complex values ({leaf}) are not supported; split them into two real arrays")
        name = f"{prefix}{leaf.dtype.itemsize}"
        offset = self.sections[name].size if name in self.sections else 0
        self.sections[name] = ArraySpec((offset + leaf.size,), np.dtype(f"u{leaf.dtype.itemsize}"))
        return Column(name, offset, leaf)

    @property
    def nbytes(self) -> int:
        return sum(section.nbytes for section in self.sections.values())

    def shaped(self, *leading: int) -> dict[str, ArraySpec]:
        return {name: ArraySpec((*leading, *s.shape), s.dtype) for name, s in self.sections.items()}

    def read(self, sections: Mapping[str, Array]) -> Tree:
        return tree.map_leaves(lambda column: column.read(sections), self.columns)


class Layout:
    """The sections of every chunk of one Spec."""

    def __init__(self, spec: Spec) -> None:
        if spec.envs > MAX_ENVS:
            raise ValueError(f"workers.envs={spec.envs} is over the limit of {MAX_ENVS}; use more workers")
        if spec.depth > MAX_AGE + 1:
            raise ValueError(
                f"frame_stack.n_frames={spec.depth} is over the limit of {MAX_AGE + 1}; lower it"
            )
        self.spec = spec
        self.steps = RecordType(
            "steps", StepFields(_U32, spec.reward, spec.frame, spec.act, spec.info, spec.extras)
        )
        self.ends = RecordType("ends", EndFields(spec.reward, _I32, _I32, spec.frame, spec.end_info))
        self.starts = RecordType("starts", spec.policy_state if spec.state_period else None)
        self.n_starts = -(-spec.unroll // spec.state_period) if spec.state_period else 0
        self.fixed = {
            "ends_before": ArraySpec((spec.unroll + 1,), np.dtype(np.int32)),
            **self.steps.shaped(spec.envs, spec.depth + spec.unroll),
            **self.starts.shaped(self.n_starts, spec.envs),
        }
        """Every section but the ends, whose length differs from chunk to chunk."""
        self.fixed_bytes = sum(section.nbytes for section in self.fixed.values())

    def first_start(self, seq: int) -> int:
        """The step of chunk `seq` whose policy state is `starts[0]`."""
        return int(steps_to_start(seq * self.spec.unroll, self.spec.state_period or 1))

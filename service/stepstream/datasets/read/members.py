"""A member: one stored dataset, among those that a reader takes as one or beside a live replay."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stepstream.datasets.format.catalog import Catalog, stored_sums
from stepstream.datasets.format.columns import Columns
from stepstream.datasets.format.store import Location
from stepstream_proto import tree
from stepstream_proto.spaces import Discrete, parts
from stepstream_proto.spec import ArraySpec, Spec
from stepstream_proto.step_ids import MAX_WORKERS
from stepstream_proto.tree import Tree

UNKNOWN_SPACE = "action_space"
"""A manifest's setting that is None if its action space is no more than the actions' dtype."""


class Member(NamedTuple):
    """A dataset's parts. Its workers and lanes are numbered on from those of the members before it."""

    catalog: Catalog
    first_worker: int = 0
    first_lane: int = 0

    @property
    def label(self) -> str:
        return self.catalog.store.label

    @property
    def is_written(self) -> bool:
        """Whether it is of episodes from outside, which lie in one lane, in chunks of one step."""
        return self.catalog.manifest.origin == "write"

    @property
    def longest_lane(self) -> int:
        """The most consecutive steps that it has."""
        return max((stretch.stop - stretch.start for stretch in self.catalog.stretches), default=0)

    def has_states(self, spec: Spec, period: int) -> bool:
        """Whether it has the policy's state, as `spec` describes it, every `period` steps."""
        own = self.catalog.spec
        is_same = tree.items(own.policy_state) == tree.items(spec.policy_state)
        return is_same and own.state_period is not None and period % own.state_period == 0

    def check_fits(self, spec: Spec, other: str, *, in_full: bool = False) -> None:
        """Raises ValueError unless its steps can be read as those of `spec`, which are `other`'s.

        A float may have another width, and so may an integer. `in_full`, it must have all that `spec` stores.
        """
        own, faults, needs_states = self.catalog.spec, [], in_full and spec.state_period is not None
        for name in ("frame", "act", "reward", "info", "extras", *["policy_state"] * needs_states):
            has, needs = (dict(tree.items(getattr(side, name))) for side in (own, spec))
            is_optional = name in ("info", "extras")
            for path in needs if is_optional else {**needs, **has}:
                if not _fits(has.get(path), needs.get(path)) and (path in has or in_full or not is_optional):
                    label = ".".join(("obs" if name == "frame" else name, *path))
                    faults.append(
                        f"{label} is {has.get(path, 'absent')} there and {needs.get(path, 'absent')} here"
                    )
        if self.knows_space and own.action_space != spec.action_space:
            faults.append(f"the action space is {own.action_space} there and {spec.action_space} here")
        if needs_states and (own.state_period is None or (spec.state_period or 1) % own.state_period):
            kept = f"every {own.state_period} steps" if own.state_period else "at no step"
            faults.append(
                f"it has the policy's state {kept}, and replay.sequence.period is {spec.state_period}"
            )
        if faults := faults or list(self._overflows(spec)):
            advice = ". Collect it with this config's env, policy and replay.sequence" if in_full else ""
            raise ValueError(f"{self.label} does not fit {other}: {'; '.join(faults)}{advice}")

    def _overflows(self, spec: Spec) -> Iterator[str]:
        """Its integers that `spec` has no room for: in a narrower dtype, or in a discrete action space."""
        own, wanted = Columns(self.catalog.spec), Columns(spec)
        dtypes, limits = {column.name: column.spec.dtype for column in wanted.stored}, {}
        for column in own.stored:
            if (
                dtype := dtypes.get(column.name, column.spec.dtype)
            ).kind in "iu" and dtype != column.spec.dtype:
                limits[column.name] = np.iinfo(dtype).min, np.iinfo(dtype).max
        for column, space in zip(own.act, tree.leaves(parts(spec.action_space)), strict=True):
            if isinstance(space, Discrete) and not self.knows_space:
                limits[column.name] = 0, space.n - 1
        sums = stored_sums(self.catalog.store, self.catalog.parts) if limits else {}
        for name, (low, high) in limits.items():
            least, most = (sums[name].min.min(), sums[name].max.max()) if name in sums else (low, high)
            if least < low or most > high:
                yield f"{name} is {least:.0f} to {most:.0f} there, and can only be {low} to {high} here"

    @property
    def knows_space(self) -> bool:
        return self.catalog.manifest.settings.get(UNKNOWN_SPACE, True) is not None


def open_member(path: Location) -> Member:
    """The dataset there. Raises DatasetError if there is none, or a part is missing or of the wrong size."""
    catalog = Catalog.opened(path)
    catalog.raise_if_any(catalog.faults)
    return Member(catalog)


def open_members(paths: Sequence[Location]) -> tuple[list[Member], Spec]:
    """The members, and the spec that they share: the first's, with the `info` and `extras` of all."""
    members, workers, lanes = [], 0, 0
    for path in paths:
        members.append(member := open_member(path)._replace(first_worker=workers, first_lane=lanes))
        workers += member.catalog.manifest.workers
        lanes += member.catalog.manifest.workers * member.catalog.spec.envs
    if workers > MAX_WORKERS:
        raise ValueError(
            f"the datasets have {workers:,} workers between them, and keys have room for {MAX_WORKERS:,}"
        )
    spec = members[0].catalog.spec
    space = next((m.catalog.spec.action_space for m in members if m.knows_space), spec.action_space)
    for member in members[1:]:
        own = member.catalog.spec
        info, extras = _union(spec.info, own.info), _union(spec.extras, own.extras)
        spec = dataclasses.replace(spec, info=info, extras=extras, action_space=space)
        member.check_fits(spec, "the datasets before it")
    if len(members) > 1:
        members[0].check_fits(spec, "the datasets after it")
    return members, spec


def _union(first: Tree, second: Tree) -> Tree:
    if isinstance(first, dict) and isinstance(second, dict):
        return second | {key: _union(value, second.get(key)) for key, value in first.items()}
    return first if tree.leaves(first) or second is None else second


def _fits(stored: ArraySpec | None, wanted: ArraySpec | None) -> bool:
    """Whether it can be cast. Integers are narrowed only from 64 bits to 32, as JAX does."""
    if stored is None or wanted is None or stored.shape != wanted.shape:
        return False
    kinds = stored.dtype.kind + wanted.dtype.kind
    is_wider = kinds in ("ii", "uu", "ui") and np.can_cast(stored.dtype, wanted.dtype)
    is_narrowed = kinds in ("ii", "uu") and (stored.dtype.itemsize, wanted.dtype.itemsize) == (8, 4)
    return stored == wanted or kinds == "ff" or is_wider or is_narrowed

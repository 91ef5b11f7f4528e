"""What a shard's table and its lane of added episodes share: a ring that learners draw rows from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Generic, TypeVar

import numpy as np

from stepstream.replay.sampling.by_id import locate
from stepstream.replay.sampling.draws import Drawn, Feedback, Request, ShardStatus
from stepstream.replay.sampling.selectors import RingSelector
from stepstream.replay.settings import RowKind, ShardSettings
from stepstream.replay.store.ring import EMPTY, Ring
from stepstream_proto.codec import Array
from stepstream_proto.roles import Selection

S = TypeVar("S", bound=RingSelector)


class Store(Generic[S]):
    """A ring, with a selector for each kind of row. `seqs` is what the shard knows its slots to hold."""

    def __init__(self, ring: Ring, seqs: Array, settings: ShardSettings, selector: type[S]) -> None:
        self.ring, self.seqs = ring, seqs
        self.selectors = {kind: selector(ring, seqs, settings, kind) for kind in settings.row_kinds}
        self.selector = self.selectors[max(self.selectors)]
        """Of sequences if there are any, and otherwise of transitions. Priorities are this one's."""

    @property
    def nbytes(self) -> int:
        return self.ring.nbytes + self.selector.nbytes

    def mass(self, kind: RowKind) -> float:
        return self.selectors[kind].mass if kind in self.selectors else 0

    def status(self) -> ShardStatus:
        """What can be sampled here. The shard's own counts are left at 0."""
        masses = self.mass(RowKind.TRANSITION), self.mass(RowKind.SEQUENCE)
        return ShardStatus(0, self.ring.handle, 0, masses, *self.selector.extremes)

    def on_feedback(self, feedback: Feedback) -> None:
        """Takes a learner's priorities."""
        self.selector.highest_elsewhere = feedback.highest_elsewhere
        if feedback.ids is not None and feedback.priorities is not None:
            self.selector.update(feedback.ids, feedback.priorities)

    def draw(self, status: ShardStatus, request: Request | None) -> Drawn:
        """The rows that the request wants, where they are still stored, and else the selector's."""
        from stepstream.replay.sampling.packed_rows import gather  # loads Numba, which a queue never needs

        if request is None or not status.masses[request.kind]:
            return Drawn(status)
        selector, wanted = self.selectors[request.kind], request.wanted

        def select(randoms: Array) -> Selection:
            selection = selector.select(randoms)
            if wanted is not None and len(selection.rows) == len(wanted):
                rows = self.locate(wanted)
                np.copyto(selection.rows, rows, where=rows[:, :1] != EMPTY)
            return selection

        randoms = np.array(request.randoms)  # writable, as the kernels were compiled for
        if not request.gather:
            return Drawn(status, select(randoms))
        return Drawn(status, None, *gather(selector.reader, select, randoms, request.goal_decay))

    def locate(self, ids: Array) -> Array:
        """The row of each id. Its slot is EMPTY if that step is not stored."""
        return locate(self.ring, self.ring.seqs.copy(), ids)  # a copy, since workers write on

    def replace_states(self, ids: Array, states: Mapping[str, Array]) -> int:
        """Stores the records of `states` at those steps where a sequence starts. No worker may be writing.

        Returns how many of the steps the ring holds.
        """
        ring, (slot, lane, t, seq) = self.ring, self.locate(ids).T
        period = ring.layout.spec.state_period or 1
        chosen = np.flatnonzero((slot != EMPTY) & ((seq * ring.layout.spec.unroll + t) % period == 0))
        ring.state_edits[slot[chosen]] += 1
        for name, records in states.items():
            ring.sections[name][slot[chosen], t[chosen] // period, lane[chosen]] = records[chosen]
        ring.state_edits[slot[chosen]] += 1
        return int(np.count_nonzero(slot != EMPTY))

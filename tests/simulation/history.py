"""What truly happened in a schedule, and the guarantees that are held against it."""

import functools
import itertools

import numpy as np

from protocol_rig import LAYOUT
from stepstream_proto.chunk import Chunk, ResumeState

_TOTALS = ("head", "produced", "stored", "lost", "episodes")
_FRAME = LAYOUT.steps.columns.frame


@functools.cache
def _sections(mark):
    """One episode ends in it, and its return is the mark."""
    sections = {n: np.zeros(s.shape, s.dtype) for n, s in (LAYOUT.fixed | LAYOUT.ends.shaped(1)).items()}
    sections["ends_before"][-1] = 1
    _FRAME.read(sections)[...] = LAYOUT.ends.columns.episode_return.read(sections)[...] = mark
    return sections


class History:
    """Each chunk that is made has a mark of its own, in its frames and in its resume state."""

    def __init__(self):
        self._marks = itertools.count()
        self._made = {}  # by mark: the chunk's name, and the mark of the one that it carries on from
        self._stored = {}  # by name: its mark
        self._episodes, self.acknowledged = set(), set()
        self.half_acknowledged = set()
        """The learner asked for more, but had no answer: either outcome is right."""
        self.unrecorded = set()
        """Acknowledged by a learner that died before a ledger said so, and so perhaps counted as lost."""

    def make(self, worker, seq, state):
        mark = next(self._marks)
        self._made[mark] = (worker, seq), state and int(state.data.view(np.int64)[0])
        resume = ResumeState(seq + 1, 0, 1, np.array([mark], np.int64).view(np.uint8))
        return Chunk(worker, seq, 0, _sections(mark), resume)

    def store(self, chunk):
        """It has reached a ring, where learners can see it."""
        name, mark = self.name(chunk), int(_FRAME.read(chunk.sections).flat[0])
        assert self._stored.setdefault(name, mark) == mark, f"the name {name} was reused"
        before = self._stored.get((chunk.worker, chunk.seq - 1))
        assert before in (None, self._made[mark][1]), f"no gap before {name}, where lanes start afresh"

    def name(self, chunk):
        name = chunk.worker, chunk.seq
        assert self._made[int(_FRAME.read(chunk.sections).flat[0])][0] == name, f"{name} has wrong steps"
        return name

    def hand_out(self, names, in_other_hands):
        repeated = set(names) & (self.acknowledged | in_other_hands)
        assert not repeated, f"{repeated} came out again"

    def read_episodes(self, episodes):
        for mark in episodes.returns.tolist():
            assert mark not in self._episodes, f"the episode of {self._made[mark][0]} came out again"
            self._episodes.add(mark)

    def check_recording(self, chunks, gaps):
        """`chunks` are the (name, mark) of each that is in the recording, and `gaps` the names after gaps."""
        recorded = dict(chunks)
        for name, mark in chunks:
            made_as, carries_on_from = self._made[mark]
            assert made_as == name, f"{made_as} is recorded as {name}, and so perhaps twice"
            if name[1]:
                follows = (
                    carries_on_from is not None and recorded.get((name[0], name[1] - 1)) == carries_on_from
                )
                assert follows != (name in gaps), f"the recording is wrong about a gap before {name}"
        for name, mark in self._stored.items():
            assert recorded.get(name) == mark, f"the recording lacks the {name} that replay had"

    def check_ledger(self, before, after):
        for worker, account in after.accounts.items():
            assert account.stored + account.lost >= account.head, f"a chunk is in no total: {account}"
            assert account.episodes <= account.stored <= account.head, f"counted twice: {account}"
            for name in _TOTALS if before else ():
                assert getattr(account, name) >= getattr(before.accounts[worker], name), f"{name} fell"
        for name in ("sampled", "redelivered") if before else ():
            assert getattr(after, name) >= getattr(before, name), f"{name} fell"

    def check_loss(self, worker, account, surely_kept, perhaps_kept):
        least, most = (
            account.head - sum(w == worker for w, _ in kept) for kept in (perhaps_kept, surely_kept)
        )
        assert all(seq < account.head for w, seq in self._stored if w == worker), "a chunk is past the head"
        assert least <= account.lost <= most, f"worker {worker} lost {least} to {most}, not {account.lost}"

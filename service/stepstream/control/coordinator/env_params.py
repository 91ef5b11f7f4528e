"""Environment parameters on their way to lanes: an encoded tree, whose header also says how to take it up.

That travels in the same bytes, so whatever keeps or restores the parameters keeps it too.
"""

from __future__ import annotations

from typing import NamedTuple

from stepstream_proto import codec, tree
from stepstream_proto.codec import Array
from stepstream_proto.params import Signature
from stepstream_proto.spec import ArraySpec


class Delivery(NamedTuple):
    """How lanes take up a tree of environment parameters."""

    per_lane: bool = False
    """Whether every leaf has a leading axis of lanes."""
    resets: int = 0
    """How many publishes so far have asked for a reset. A worker that skips a version still sees it rise."""

    @staticmethod
    def of(data: Array) -> Delivery:
        return Delivery(*codec.unpack(data).get("delivery", ()))

    def added_to(self, data: Array) -> Array:
        """The encoded tree, with this in its header."""
        return data if self == Delivery() else codec.pack(codec.unpack(data) | {"delivery": self})


def one_lane(leaves: Signature, lanes: int | None, what: str) -> Signature:
    """One lane's leaves. With `lanes`, raises ValueError unless each has a leading axis of that length."""
    if lanes is None:
        return leaves
    if not leaves:
        raise ValueError(f"per_lane=True needs arrays, and {what} have none; a host environment takes none")
    for path, leaf in leaves.items():
        if leaf.shape[:1] != (lanes,):
            length = f"a length of {leaf.shape[0]}" if leaf.shape else "no axis"
            raise ValueError(
                f"{what} have {length} at {tree.label(path)}, but there are {lanes} lanes; with "
                "per_lane=True every leaf needs a leading axis with an entry for each"
            )
    return {path: ArraySpec(leaf.shape[1:], leaf.dtype) for path, leaf in leaves.items()}

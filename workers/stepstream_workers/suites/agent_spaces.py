"""The joint action space of several agents."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from stepstream_proto.spaces import Box, Dict, Discrete, Space
from stepstream_workers.protocol.environment import read_space


def joint_space(spaces: Mapping[str, object]) -> Space:
    """The agents' spaces as one: a Box with a row for each, if they have one kind and shape, or a Dict."""
    own = {agent: _as_space(space) for agent, space in spaces.items()}
    first, *others = members = list(own.values())
    if isinstance(first, Discrete) and all(other == first for other in others):
        return Box(0, first.n - 1, (len(members),), first.dtype)
    boxes = [member for member in members if isinstance(member, Box)]
    if len(boxes) == len(members) and len({(box.shape, box.dtype) for box in boxes}) == 1:
        low, high = np.stack([box.low for box in boxes]), np.stack([box.high for box in boxes])
        return Box(low, high, dtype=boxes[0].dtype)
    return Dict(own)


def _as_space(space: object) -> Space:
    if hasattr(space, "num_categories"):  # JaxMARL's MultiDiscrete
        return Box(0, np.asarray(space.num_categories) - 1, dtype=np.int32)
    return read_space(space)

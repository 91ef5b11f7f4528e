"""A learner's weights and environment parameters as bytes, checked against what the workers built."""

from __future__ import annotations

import pickle
from collections.abc import Callable

from stepstream.control.coordinator.env_params import one_lane
from stepstream.control.messages import ENV, POLICY
from stepstream.support.logs import log
from stepstream_proto import codec, tree
from stepstream_proto.codec import Array
from stepstream_proto.params import check_same, decode_params, encode_params, signature
from stepstream_proto.spec import Spec
from stepstream_proto.static import check_static
from stepstream_proto.tree import Tree

_NAMES = {POLICY: "the published weights", ENV: "the published environment parameters"}


class Encoder:
    """One learner's encoder. `description` is the SPEC channel's content, from `producer.description`."""

    def __init__(self, description: Array) -> None:
        spec, self._static, self._leaves, moved = pickle.loads(description.data)
        self.spec = Spec.from_data(spec)
        self.moved_env_params: list[str] = moved
        """Fields of a suite's own params that the workers' have None for."""
        self._last_checked: dict[str, object] = {}
        self._has_published_nan = False

    def encode(
        self,
        channel: str,
        params: Tree,
        what: str,
        lanes: int | None = None,
        on_nan: Callable[[str], None] | None = None,
    ) -> Array:
        """Raises ValueError, which calls the tree `what`, unless it has the channel's leaves.

        It has them once, or with `lanes` for each of that many.
        """
        check_static(params, self._static[channel], what)
        if channel == ENV and self.moved_env_params:
            params = tree.without(params, self.moved_env_params)
        data = encode_params(params, lambda: self._leaves[channel], on_nan)
        if (shapes := (codec.header(data), lanes)) != self._last_checked.get(channel):
            check_same(one_lane(signature(decode_params(data)), lanes, what), self._leaves[channel], what)
            self._last_checked[channel] = shapes
        return data

    def publish(
        self, channel: str, params: Tree, send: Callable[[Array], int], lanes: int | None = None
    ) -> int:
        """Encodes the tree, and returns the version that `send` gives it. It warns of the first NaN."""
        nans: list[str] = []
        on_nan = None if self._has_published_nan else nans.append
        version = send(self.encode(channel, params, _NAMES[channel], lanes, on_nan))
        if nans:
            self._has_published_nan = True
            message = "%s have a NaN at %s, in version %d; later NaNs get no warning"
            log.warning(message, _NAMES[channel], nans[0], version)
        return version

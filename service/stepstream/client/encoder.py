"""A learner's weights and environment parameters as bytes, checked against what the workers built."""

from __future__ import annotations

import logging
from collections.abc import Callable

from stepstream.control.coordinator.weights import NAMES
from stepstream.control.messages import ENV
from stepstream_proto import codec, tree
from stepstream_proto.codec import Array
from stepstream_proto.params import Signature, decode_params, encode_params, signature
from stepstream_proto.spec import Spec
from stepstream_proto.static import check_static
from stepstream_proto.tree import Tree

log = logging.getLogger("stepstream")


class Encoder:
    """One learner's encoder. `description` is the SPEC channel's content, from `Producer.describe`."""

    def __init__(self, description: Array) -> None:
        spec, self._static, moved = codec.unpack(description)
        self.spec = Spec.from_data(spec)
        self.moved_env_params: list[str] = moved
        """Fields of a suite's own params that the workers' have None for."""
        self._signatures: dict[str, Signature] = {}
        self._has_published_nan = False

    def encode(
        self,
        channel: str,
        params: Tree,
        what: str,
        current: Callable[[], Array],
        on_nan: Callable[[str], None] | None = None,
    ) -> Array:
        """`current` fetches the channel, whose dtypes Python's numbers take. Errors call the tree `what`."""

        def expected() -> Signature:
            if channel not in self._signatures:
                self._signatures[channel] = signature(decode_params(current()))
            return self._signatures[channel]

        check_static(params, self._static[channel], what)
        if channel == ENV and self.moved_env_params:
            params = tree.without(params, self.moved_env_params)
        return encode_params(params, expected, on_nan)

    def publish(
        self, channel: str, params: Tree, current: Callable[[], Array], send: Callable[[Array], int]
    ) -> int:
        """Encodes the tree, and returns the version that `send` gives it. It warns of the first NaN."""
        nans: list[str] = []
        on_nan = None if self._has_published_nan else nans.append
        version = send(self.encode(channel, params, NAMES[channel], current, on_nan))
        if nans:
            self._has_published_nan = True
            message = "%s have a NaN at %s, in version %d; later NaNs get no warning"
            log.warning(message, NAMES[channel], nans[0], version)
        return version

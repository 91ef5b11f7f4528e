"""An inline service's weights and environment parameters.

A learner publishes right after it has called its update, which JAX is then still computing. To encode those
weights would wait for it, and leave the device idle while Python prepares the next chunk. So weights that the
workers' program can take as they are stay on the device, and are encoded at the next publish, or on demand.
"""

from __future__ import annotations

import secrets
from collections.abc import Sequence

from stepstream.client.encoder import Encoder
from stepstream.control.coordinator.weights import WeightStore
from stepstream.control.messages import POLICY, SPEC
from stepstream.control.producer import Producer
from stepstream_proto.pytrees import Params
from stepstream_proto.tree import Tree
from stepstream_workers.compiled.unroll import Unroll


class InlineWeights:
    """Publishes to `store`, and so to `producers`, the first of which has described itself there."""

    def __init__(self, store: WeightStore, producers: Sequence[Producer]) -> None:
        self._store, self.encoder = store, Encoder(store.blobs[SPEC].data)
        self._compiled = {each: each.source for each in producers if isinstance(each.source, Unroll)}
        self._on_device: tuple[int, Params] | None = None

    @property
    def version(self) -> int:
        """Of the newest weights."""
        return self._on_device[0] if self._on_device else self._store.version(POLICY)

    def publish(self, params: Tree) -> int:
        self.encoded()
        first = next(iter(self._compiled.values()), None)
        if first is None or (weights := first.copy_weights(params)) is None:
            return self._encode(params)
        self._on_device = self.version + 1, weights
        for producer, source in self._compiled.items():
            source.use_weights(weights, self.version)
            producer.applied = producer.applied | {POLICY: self.version}
        return self.version

    def encoded(self) -> WeightStore:
        """The store, with the newest version in it."""
        if self._on_device and self._on_device[0] > self._store.version(POLICY):
            self._encode(self._on_device[1])
        self._on_device = None
        return self._store

    def _encode(self, params: Tree) -> int:
        return self.encoder.publish(
            POLICY, params, lambda data: self._store.publish(POLICY, data, secrets.token_hex(8), 0)
        )

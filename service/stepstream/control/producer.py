"""A worker's source, kept on the newest weights and environment parameters. Both backends run it."""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stepstream.control.coordinator.env_params import Delivery
from stepstream.control.coordinator.weights import Channels
from stepstream.control.messages import ENV, POLICY, SPEC, Blob
from stepstream.errors import ConfigError, DatasetError, ServiceError, WriteFailed
from stepstream.support.logs import log
from stepstream_proto.codec import Array
from stepstream_proto.params import decode_params, encode_params, signature
from stepstream_workers.loading.job import JobError
from stepstream_workers.tracebacks import user_traceback

if TYPE_CHECKING:
    from stepstream.config.schema import EvalConfig
    from stepstream_workers.source import Source

UNPUBLISHED = -1
"""The policy version of weights that are only scored."""


class EvalSettings(NamedTuple):
    """The config's `eval` section, as plain data."""

    envs: int
    every: int
    max_steps: int

    @staticmethod
    def of(config: EvalConfig) -> EvalSettings:
        return EvalSettings(config.envs, config.every, config.max_steps)


class Producer:
    """A worker's source. Making it puts the code's own version 0 on `channels` that lack one.

    A checkpoint's version 0 wins over what the code makes today.
    """

    def __init__(self, source: Source[Any], channels: Channels) -> None:
        self.source = source
        self._channels = channels
        self.applied: dict[str, int] = {}
        """The version of each channel that the source has."""
        self._nans: list[str] = []
        rules = self.source.rules
        for channel, params in ((POLICY, rules.weights), (ENV, rules.env_params)):
            channels.keep({channel: Blob(0, own := encode_params(params))})
            self.applied[channel] = 0 if np.array_equal(channels.blobs[channel].data, own) else UNPUBLISHED
        if self.applied[POLICY] == 0:
            encode_params(rules.weights, on_nan=self._nans.append)
        if source.worker == 0 and self.applied[ENV] < 0 and channels.version(ENV) == 0:
            log.warning(
                "the checkpoint's environment params win over the code's; publish_env_params changes them"
            )

    @property
    def first_nan(self) -> str | None:
        """Where it first met a NaN: in the policy's own weights, or in a step."""
        if self._nans:
            return f"the weight at {self._nans[0]} is NaN in policy version 0"
        return self.source.first_nan

    def describe(self) -> None:
        """Puts its `description` on the SPEC channel."""
        self._channels.keep({SPEC: Blob(0, description(self.source))})

    def refresh(self) -> None:
        """Gives the source what is new on the channels."""
        blobs = self._channels.blobs
        if blobs[ENV].version > self.applied[ENV]:
            self.source.set_env_params(blobs[ENV].data, *Delivery.of(blobs[ENV].data))
        if blobs[POLICY].version > self.applied[POLICY]:
            self.source.set_weights(blobs[POLICY].data, blobs[POLICY].version)
        self.applied = {channel: max(own, blobs[channel].version) for channel, own in self.applied.items()}


def description(source: Source[Any]) -> Array:
    """The source's Spec, with what a learner needs to check the trees that it sends there."""
    rules = source.rules
    static = {POLICY: rules.static_weights(), ENV: rules.static_env_params()}
    trees = {POLICY: rules.weights, ENV: rules.env_params}
    leaves = {channel: signature(decode_params(encode_params(own))) for channel, own in trees.items()}
    described = source.spec.to_data(), static, leaves, rules.moved_env_params()
    return np.frombuffer(pickle.dumps(described), np.uint8)


def explain(error: BaseException, worker: int) -> Exception:
    """What a learner is told of a worker's error. A refusal stays short; the rest keep their traceback."""
    if isinstance(error, JobError | ConfigError):
        return ConfigError(str(error))
    if type(error) is DatasetError or isinstance(error, WriteFailed):
        return error
    return ServiceError(f"worker {worker} raised:\n{user_traceback(error)}")

"""The service's own part of a checkpoint: its config, its weights, and the learner's state."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NotRequired, TypedDict

from stepstream.checkpoints.folder import LEARNER_FILE, SERVICE_FILE, Checkpoints, read_file, write_file
from stepstream.control.messages import ENV, POLICY, Blob
from stepstream.control.plan import Plan
from stepstream.support.logs import log
from stepstream.support.redaction import storable
from stepstream_proto.codec import Array


class LearnerState(TypedDict):
    """What a checkpoint's learner file holds."""

    state: Array
    episode_heads: NotRequired[list[tuple[tuple[int, int], ...]]]


class CheckpointWriter:
    """Numbers and finishes a service's checkpoints, on either backend, and keeps the newest `keep`."""

    def __init__(self, plan: Plan, keep: int) -> None:
        self._plan, self._keep, self.store = plan, keep, Checkpoints(plan.checkpoint_dir or "")
        self.newest = self._last_tried = plan.resumed.number
        self.saved_at = time.monotonic()
        """When the newest was saved, or else when the service started."""

    def write(self, write_shards: Callable[[int], tuple[Mapping[str, Blob], LearnerState | None]]) -> str:
        """Returns the new one's folder. `write_shards` gets its number, and returns what else it holds."""
        # Never that of an attempt that was given up, which a shard may still be writing.
        number = self._last_tried = max([self._last_tried, *self.store.numbers()]) + 1
        try:
            self._finish(self.store.path(number), *write_shards(number))
            self.newest, self.saved_at = number, time.monotonic()
        finally:
            self.store.prune(self._keep, self._plan.resumed.passed_over)
        return str(self.store.path(number))

    def _finish(self, folder: Path, channels: Mapping[str, Blob], learner: LearnerState | None) -> None:
        """Writes the last files of a checkpoint whose shards are saved, which makes it whole."""
        if learner is not None:
            write_file(folder / LEARNER_FILE, dict(learner))
        saved = {
            "config": storable(self._plan.config_data),
            "code_files": self._plan.code_files,
            "jax_settings": self._plan.jax_settings,
            "slots": self._plan.slots,
            "has_learner": learner is not None,
            "channels": {channel: channels[channel] for channel in (POLICY, ENV)},
        }
        write_file(folder / SERVICE_FILE, saved)


def resumed_channels(plan: Plan) -> dict[str, Blob]:
    """The weights and environment parameters that the service carries on from. It warns of changed code."""
    if not plan.resumed.number:
        return {}
    saved = read_file(Checkpoints(plan.checkpoint_dir or "").path(plan.resumed.number) / SERVICE_FILE)
    settings = saved.get("jax_settings", {})
    today = settings | plan.jax_settings | plan.code_files  # a process without JAX has none of its settings
    for key, before in (saved.get("code_files", {}) | settings).items():
        if today.get(key) != before:
            log.warning("%s is %s, but the checkpoint's steps came from %s", key, today.get(key), before)
    return {
        name: Blob(version, data.copy(), token) for name, (version, data, token) in saved["channels"].items()
    }

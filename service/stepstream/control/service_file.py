"""The service's own part of a checkpoint: its config, its weights, and the learner's state."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import NotRequired, TypedDict

from stepstream.checkpoints.folder import LEARNER_FILE, SERVICE_FILE, Checkpoints, read_file, write_file
from stepstream.control.messages import Blob
from stepstream.control.plan import Plan
from stepstream.support.redaction import storable
from stepstream_proto.codec import Array

log = logging.getLogger("stepstream")


class LearnerState(TypedDict):
    """What a checkpoint's learner file holds."""

    state: Array
    episode_heads: NotRequired[list[tuple[tuple[int, int], ...]]]


def finish_checkpoint(
    plan: Plan, number: int, channels: Mapping[str, Blob], learner: LearnerState | None
) -> None:
    """Writes the last files of a checkpoint whose shards are saved, which makes it whole."""
    folder = Checkpoints(plan.checkpoint_dir or "").path(number)
    if learner is not None:
        write_file(folder / LEARNER_FILE, dict(learner))
    saved = {
        "config": storable(plan.config_data),
        "code_files": plan.code_files,
        "jax_settings": plan.jax_settings,
        "slots": plan.slots,
        "has_learner": learner is not None,
        "channels": dict(channels),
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

"""What checkpoints and datasets record of the job that made their steps."""

from __future__ import annotations

import hashlib
import os

from stepstream_workers.loading.job import FileFunction, Job


def code_files(job: Job) -> dict[str, str]:
    """The settings that name a user's file, each as its name and a hash of its text, but not its folder."""
    ids = {
        "env.id": job.env,
        "env.obs_to_array": job.obs_to_array,
        "env.randomize": job.randomize,
        "policy.id": job.policy,
    } | {f"env.wrappers.{index}.id": id for index, (id, _) in enumerate(job.wrappers)}
    return {
        key: f"{os.path.basename(id.path)}:{id.name} (text {short_hash(id.source.encode())})"
        for key, id in ids.items()
        if isinstance(id, FileFunction)
    }


def jax_settings_text(job: Job) -> dict[str, str]:
    """The job's JAX settings as text. A process without JAX has none, so compare those that both have."""
    return {name: str(value) for name, value in job.jax_settings.items()}


def short_hash(data: bytes) -> str:
    """The first 16 digits of its SHA-256."""
    return hashlib.sha256(data).hexdigest()[:16]

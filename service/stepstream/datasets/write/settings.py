"""The settings that decide a dataset's rows, which a resume may therefore not change."""

from stepstream.config import Config
from stepstream.config.fingerprint import STEP_KEYS, Fingerprint, fingerprint
from stepstream_workers.loading.job import Job
from stepstream_workers.loading.provenance import code_files, jax_settings_text, short_hash


def settings_of(config: Config, job: Job) -> Fingerprint:
    """A dataset's fingerprint. A file counts by its content and not its place, which differs between jobs."""
    settings = fingerprint(config.to_dict(), (*STEP_KEYS, "dataset"))
    settings["replay.sequence.period"] = job.state_period
    if job.reset == "all":  # a manifest without this key means `ended`
        settings["workers.reset"] = job.reset
    settings |= code_files(job) | jax_settings_text(job)
    files = job.dealt_weights or ([] if job.weights is None else [job.weights])
    settings["policy.weights"] = f"sha256 {' '.join(map(short_hash, files))}" if files else None
    return settings


def recording_settings(config: Config, job: Job) -> Fingerprint:
    """A recording's fingerprint. Episode ids are spaced by the most workers that the service may run."""
    own = {"workers.count": job.workers, "replay.sequence.period": job.state_period}
    return fingerprint(config.to_dict(), STEP_KEYS) | own

"""A job as the bytes that a worker gets, with what else of this process decides its results.

That is JAX's settings, and the environments that were registered here. A wish for whole tracebacks goes too.
`start`, `collect` and `check` all send a job this way. JAX is imported only where it is set up already.
"""

from __future__ import annotations

import contextlib
import io
import logging
import os
import pickle
import sys
from collections.abc import Container
from typing import Any

from stepstream_workers import tracebacks
from stepstream_workers.loading import ids
from stepstream_workers.loading.job import JAX_SETTINGS, Job, JobError
from stepstream_workers.loading.pytree_pickling import with_pytree_classes
from stepstream_workers.suites.registries import gymnasium_registration

log = logging.getLogger("stepstream")


def pack_job(job: Job, pickler: Any) -> bytes:
    """`pickler` is cloudpickle's Pickler, or Ray's copy of it."""
    pickler = with_pytree_classes(pickler)

    def dumps(value: Any) -> bytes:
        pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()

    registrations = [dumps(tracebacks.show_all_frames)] if tracebacks.shows_all_frames() else []
    for registration in (*ids.registrations(), *gymnasium_registration(job.env)):
        with contextlib.suppress(Exception):  # most jobs do not need it, and one that does fails by its name
            registrations.append(dumps(registration))
    try:
        return pickle.dumps((job.jax_settings, registrations, dumps(job)))
    except Exception as error:
        raise JobError(
            f"the environment, the policy or their kwargs cannot be sent to workers: {error}"
        ) from error


def unpack_job(packed: Any) -> Job:
    """Sets this process up like the one that packed it. Choose JAX's device first."""
    import jax

    settings, registrations, pickled = pickle.loads(packed)
    for name, value in settings.items():  # before any array is unpickled
        if name in jax.config.values:
            jax.config.update(name, value)
    for registration in registrations:
        try:
            pickle.loads(registration)()
        except Exception as error:
            log.warning("an environment that the script registered is missing here: %r", error)
    job: Job = pickle.loads(pickled)
    return job


def jax_settings(variables: Container[str]) -> dict[str, Any]:
    """This process's, but for those that the `variables` of its workers set."""
    if "jax" not in sys.modules and not any(name.upper() in os.environ for name in JAX_SETTINGS):
        return {}
    import jax

    values = jax.config.values
    return {name: values[name] for name in JAX_SETTINGS if name in values and name.upper() not in variables}

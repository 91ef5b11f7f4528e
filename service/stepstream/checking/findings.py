"""What a check finds, and how an exception in the user's code becomes a finding."""

from __future__ import annotations

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator
from typing import NamedTuple

import jax

from stepstream.errors import ConfigError
from stepstream_workers.loading.job import JobError
from stepstream_workers.tracebacks import (
    is_from_user_code,
    keep_user_frames,
    shows_all_frames,
    user_traceback,
)

_NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Finding(NamedTuple):
    """One error or warning."""

    kind: str
    """What went wrong. Of errors: setup, crash, jit, vmap, shape, dtype, nan, action, done, self-reset,
    merge-reset or worker.

    Of warnings: reset-key, host-random, no-end, memory, and the doubtful cases of dtype, nan, action, done,
    self-reset and worker.
    """
    message: str
    is_error: bool = True
    traceback: str = ""
    """The user's own frames, where their code raised."""

    def __str__(self) -> str:
        heading = f"{'error' if self.is_error else 'warning'} [{self.kind}]: {self.message}"
        return f"{heading}\n{self.traceback}".rstrip()


def warning(kind: str, message: str) -> Finding:
    """A finding that does not fail the check."""
    return Finding(kind, message, is_error=False)


@dataclasses.dataclass(eq=False)
class Fatal(Exception):
    """A finding after which no other check can run."""

    finding: Finding


@contextlib.contextmanager
def running(what: str, *, under_vmap: bool = False) -> Iterator[None]:
    """Raises Fatal for whatever the block raises. `under_vmap` says that it worked for one lane."""
    try:
        yield
    except Fatal:
        raise
    except Exception as error:
        raise Fatal(_finding(what, error, under_vmap)) from error


def _finding(what: str, error: Exception, under_vmap: bool) -> Finding:
    said = f"{type(error).__name__}: {error}"
    whole = user_traceback(error) if is_from_user_code(error) or shows_all_frames() else said
    keep_user_frames(error)
    where = "".join(traceback.format_tb(error.__traceback__))
    if isinstance(error, _NEEDS_A_VALUE):
        message = (
            f"{what} cannot be jitted: it needs the value of a traced array. Use jnp.where or lax.cond for "
            "`if`, jax.numpy for NumPy, and keep sizes in config"
        )
        return Finding("jit", message, traceback=where + said.partition("\n")[0])
    if isinstance(error, JobError | ConfigError):
        return Finding("setup", str(error), traceback=where)
    if under_vmap:
        return Finding("vmap", f"{what} works for one lane, but cannot be vmapped", traceback=whole)
    return Finding("crash", f"{what} raised {type(error).__name__}", traceback=whole)

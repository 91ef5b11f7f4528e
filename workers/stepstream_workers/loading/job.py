"""What a worker is asked to run, as plain data. No JAX: the driver builds it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepstream_workers.loading.ids import Id

JAX_SETTINGS = (
    "jax_enable_x64",
    "jax_explicit_x64_dtypes",
    "jax_default_dtype_bits",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_random_seed_offset",
    "jax_high_dynamic_range_gumbel",
    "jax_softmax_custom_jvp",
    "jax_use_direct_linearize",
    "jax_disable_most_optimizations",
    "jax_optimization_level",
    "jax_exec_time_optimization_effort",
)
"""JAX's settings that can change a value. A version of JAX has most of them."""


class JobError(ValueError):
    """The user's settings, or what their code returned, break a rule. The message says all: no traceback."""


@contextlib.contextmanager
def as_job_error() -> Iterator[None]:
    """Around stepstream_proto's checks of what the user's code made, but never around that code itself."""
    try:
        yield
    except ValueError as error:
        raise JobError(str(error)) from None


@dataclass(frozen=True)
class Job:
    """The settings that decide a worker's steps. Each field is the config key of that name."""

    env: Id = "cartpole-control"
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    obs_to_array: Id | None = None
    wrappers: tuple[tuple[Id, Mapping[str, Any]], ...] = ()
    max_episode_steps: int | None = None
    randomize: Id | bool | None = None
    randomize_on_reset: bool = False
    info: tuple[str, ...] | None = None
    keeps_end_info: bool = True
    """Whether a chunk has room for each episode's last `info`, beyond what it has with each step."""

    n_frames: int | None = None
    padding: str = "zero"
    layout: str = "flat"

    policy: Id = "random"
    policy_kwargs: Mapping[str, Any] = field(default_factory=dict)
    weights: bytes | None = field(default=None, repr=False)
    """Encoded parameters that replace the policy's own as version 0."""
    dealt_weights: tuple[bytes, ...] = field(default=(), repr=False)
    """Several sets of them, among which the lanes are dealt. `weights` is then the first."""

    seed: int = 0
    workers: int = 1
    envs: int = 1024
    unroll: int = 128
    reset: str = "auto"
    state_period: int | None = None
    """The steps between stored policy states; None stores none."""
    is_eval: bool = False
    repeatable: bool = False
    """Whether every run must give the same bits, which on a GPU costs some speed."""
    has_fixed_weights: bool = False
    """Whether the weights never change, so that a source may take steps ahead of its chunks."""
    jax_settings: Mapping[str, Any] = field(default_factory=dict)
    """Those of the process that made the job, which a worker takes on as it unpacks it."""

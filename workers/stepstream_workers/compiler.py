"""Compiles a worker's programs: XLA's options for a GPU, and a cache that spares a second start the compile.

An entry's name is a hash of the lowered program and its constants, so a changed function, closure or global
never finds an old one. Where JAX's own cache is on, as in a worker's process, that does the same and covers
more. But it can be turned on only for a whole process, which is not ours to do in a learner's.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import jax
import jaxlib.version
import numpy as np
from jax.experimental import serialize_executable
from jax.extend.core import Literal

from stepstream_proto.files import write_atomically
from stepstream_proto.tree import Tree
from stepstream_workers import device
from stepstream_workers.leaves import is_key
from stepstream_workers.loading.job import JAX_SETTINGS

Options = dict[str, str | bool]
Result = TypeVar("Result")

GRAPHS: Options = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
    )
}
"""What XLA puts into a CUDA graph anyway, and WHILE: outside one, a loop's every test stops the host."""
FIRST_JAXLIB_FOR_GRAPHS = 0, 10
"""Older ones take WHILE, but can abort at a loop's second run: https://github.com/openxla/xla/pull/35760."""
REPEATABLE: Options = {"xla_gpu_deterministic_ops": True, "xla_gpu_enable_triton_gemm": False}
"""No kernel is chosen by timing, and no scatter races. Products go to cuBLAS, as Triton's need timing."""

_stderr_lock = threading.Lock()


def compiled(
    function: Callable[..., Result], *arguments: Tree, donate: tuple[int, ...] = (), repeatable: bool = False
) -> Callable[..., Result]:
    """`function`, compiled or loaded for the shapes of `arguments`. Under `jax.disable_jit` it runs eagerly.

    Args:
        donate: the positions of the arguments that it may overwrite.
        repeatable: whether it must give the same bits in every run, which on a GPU costs some speed.
    """

    @functools.cache
    def executable() -> Callable[..., Result]:
        traced = jax.jit(function, donate_argnums=donate, keep_unused=True).trace(*arguments)
        on_cpu = jax.default_backend() == "cpu"
        return _load_or_compile(traced, {} if on_cpu else gpu_options(repeatable=repeatable))

    def call(*values: Tree) -> Result:
        return function(*jax.device_put(values)) if _setting("jax_disable_jit") else executable()(*values)

    if not _setting("jax_disable_jit"):
        executable()
    return call


def gpu_options(*, repeatable: bool) -> Options:
    """XLA's options for a worker's programs on a GPU. One that the user has set in XLA_FLAGS is left out."""
    graphs = GRAPHS if jaxlib.version.__version_info__ >= FIRST_JAXLIB_FOR_GRAPHS else {}
    options = {name: value for name, value in graphs.items() if _is_accepted(name, value)}
    if repeatable:
        options |= REPEATABLE
    chosen = {flag.lstrip("-").partition("=")[0] for flag in os.environ.get("XLA_FLAGS", "").split()}
    return {name: value for name, value in options.items() if name not in chosen}


def _load_or_compile(traced: jax.stages.Traced, options: Options) -> jax.stages.Compiled:
    lowered: jax.stages.Lowered = traced.lower()
    if (entry := _cache_entry(lowered, traced.jaxpr, options)) is None:
        return lowered.compile(options)
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError, jax.errors.JaxRuntimeError):
        stored, target = entry.read_bytes(), _device()
        with _without_false_alarms():
            loaded: jax.stages.Compiled = serialize_executable.deserialize_and_load(
                stored, lowered.in_tree, lowered.out_tree, target.client, [target]
            )
        return loaded
    executable = lowered.compile(options)
    # JAX refuses to serialise a program that has parts outside its text, which the name would not cover.
    with contextlib.suppress(OSError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
        write_atomically(entry, [serialize_executable.serialize(executable)[0]])
        device.trim(entry.parent)
    return executable


def _cache_entry(lowered: jax.stages.Lowered, jaxpr: object, options: Options) -> Path | None:
    """The program's file, or None if it is not to be kept in one."""
    if _setting("jax_compilation_cache_dir") or not _setting("jax_enable_compilation_cache"):
        return None
    text, target = lowered.as_text(), _device()
    if "callback" in text or (folder := device.cache_folder()) is None:  # the text has only their numbers
        return None
    software = jax.__version__, jaxlib.version.__version__, target.client.platform_version
    hardware = target.id, target.device_kind, np.show_config(mode="dicts").get("SIMD Extensions")
    settings = options, os.environ.get("XLA_FLAGS"), [_setting(name) for name in JAX_SETTINGS]
    name = hashlib.sha256(f"{software}{hardware}{settings}{text}".encode())
    if "jax.const" in text:  # a newer JAX keeps large constants out of the text, but in the stored program
        for constant in _constants(jaxpr):
            name.update(np.asarray(jax.random.key_data(constant) if is_key(constant) else constant).tobytes())
    return folder / f"{name.hexdigest()}-cache"


def _constants(part: object) -> Iterator[jax.Array]:
    """The arrays that a jaxpr closes over or has as literals, and those of the jaxprs within it."""
    yield from getattr(part, "consts", ())
    for equation in getattr(part, "eqns", ()):
        yield from (value.val for value in equation.invars if isinstance(value, Literal))
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple | list) else [value]:
                yield from _constants(inner)


@contextlib.contextmanager
def _without_false_alarms() -> Iterator[None]:
    """Holds back standard error, and then passes on all but one of XLA's messages.

    On a CPU with AVX-512, XLA's loader takes its own tuning hints for instructions that the machine lacks,
    and warns of crashes. It logs from C++, with no switch that could be set for one call.
    """
    with _stderr_lock, tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if b"Target machine feature +prefer-no-" not in line)


def _device() -> jax.Device:
    """The device that JAX compiles for, which `jax.default_device` may have chosen."""
    return jax.device_put(np.int32(0)).device


def _setting(name: str) -> object:
    return getattr(jax.config, name, None)


@functools.cache
def _is_accepted(name: str, value: str | bool) -> bool:
    """Whether XLA takes the option. It is tried on an empty program, which has no faults of its own."""
    try:
        jax.jit(lambda x: x).lower(np.int32(0)).compile({name: value})
    except jax.errors.JaxRuntimeError as error:
        logging.getLogger("stepstream").warning(
            "JAX %s refuses %s (%s), so workers may be slower; upgrade JAX", jax.__version__, name, error
        )
        return False
    return True

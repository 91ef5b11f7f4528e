"""Compiles a worker's programs for a GPU that is only described, and reads what XLA made of them."""

import collections
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from stepstream_workers import compiler
from stepstream_workers.compiled.unroll import Unroll

_BYTES = {"pred": 1, "8": 1, "16": 2, "32": 4, "64": 8}
_compile = jax.stages.Lowered.compile


def described_gpu(path):
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.devices()  # which loads the CUDA plugin
    text = Path(path).read_text()
    return topologies.get_topology_desc(platform="cuda", target_config=text, topology="1x1x1").devices[0]


class Thunk(NamedTuple):
    """One operation of the program that the host runs, with the kinds of those that it lies within."""

    kind: str
    within: tuple[str, ...]


class Program(NamedTuple):
    """One compiled program: its optimised HLO, the options that XLA used, and its thunks and memory."""

    hlo: str
    settings: str
    thunks: list[Thunk]
    memory: object


class CompiledWorker(NamedTuple):
    spec: object
    chunk_bytes: int
    unroll: Program
    packers: list[Program]


def compile_and_read(lowered, folder, options=None):
    """The executable, its name, and its Program, which is None if it has no thunks. XLA dumps to `folder`."""
    dump = Path(tempfile.mkdtemp(dir=folder))
    compiled = _compile(lowered, (options or {}) | {"xla_dump_to": str(dump)})
    if not (sequences := sorted(dump.glob("*.thunk_sequence*.txt"))):
        return compiled, None, None
    last = sequences[-1]  # after the pass that makes graphs
    settings = "".join(path.read_text() for path in dump.glob("*.debug_options"))
    program = Program(compiled.as_text(), settings, read_thunks(last.read_text()), compiled.memory_analysis())
    return compiled, last.name.split(".")[1], program


def compile_for(gpu, job, folder):
    """The programs of the same `compile()` that a worker calls."""
    programs = collections.defaultdict(list)

    def dumping(lowered, compiler_options=None):
        compiled, name, program = compile_and_read(lowered, folder, compiler_options)
        programs[name].append(program)
        return compiled

    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
        source = Unroll(job)
        with (
            jax.default_device(gpu),
            mock.patch.object(jax.stages.Lowered, "compile", dumping),
            mock.patch.object(compiler, "_cache_entry", lambda *_: None),
        ):
            source.compile()
    [unroll] = programs["jit_unroll"]
    return CompiledWorker(source.spec, source.layout.fixed_bytes, unroll, programs["jit__pack"])


def read_thunks(text):
    thunks, open_thunks = [], []
    for indent, kind in re.findall(r"^( *)\d+: (k\w+)", text, re.MULTILINE):
        open_thunks = [outer for outer in open_thunks if outer[0] < len(indent)]
        thunks.append(Thunk(kind, tuple(outer[1] for outer in open_thunks)))
        open_thunks.append((len(indent), kind))
    assert thunks, "XLA's dump has another format"
    return thunks


def host_waits(program):
    """The loops and branches that make the host read the device. Only the step loop has a known length."""
    assert re.search(r"^ENTRY .*? while\([^\n]*known_trip_count", program.hlo, re.MULTILINE | re.DOTALL)
    outside = [t for t in program.thunks if "kCommandBuffer" not in t.within]
    return [t for t in outside if t.kind == "kConditional" or (t.kind == "kWhile" and t.within)]


def host_transfers(program):
    """All that crosses to the host in any program: copies, callbacks, and loops' and branches' tests."""
    crossing = r".*(?:S\(5\)|callback| (?:infeed|outfeed|send|recv)\().*"
    lines = re.findall(crossing, re.sub(r"metadata=\{.*?\}", "", program.hlo[program.hlo.index("\n%") :]))
    loops = [line for line in re.findall(r" while\(.*", program.hlo) if "known_trip_count" not in line]
    branches = [t for t in program.thunks if t.kind == "kConditional" and "kCommandBuffer" not in t.within]
    return lines + loops + branches


def launches_a_step(program):
    """What the host launches for each step; nothing, if the step loop itself is in a graph."""
    in_loop = [t.kind for t in program.thunks if t.within == ("kWhile",)]
    return in_loop[1:]  # the first is the loop's condition, which a known length makes needless


def largest_copy_in_a_loop(program):
    """In bytes, among the copies and transposes of every computation that the entry's loops reach."""
    bodies = dict(
        re.findall(r"^(?:ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", program.hlo, re.MULTILINE | re.DOTALL)
    )
    waiting, reached = re.findall(r"body=(%[\w.-]+)", program.hlo), set()
    assert waiting
    while waiting:
        if (name := waiting.pop()) in bodies and name not in reached:
            reached.add(name)
            waiting += re.findall(r"%[\w.-]+", bodies[name])
    return largest_copy("".join(bodies[name] for name in reached))


def largest_copy(text):
    """In bytes, among the copies and transposes of some HLO."""
    largest = 0
    for bits, shape in re.findall(r"= (?:[a-z]+?)?(pred|\d+)\[([\d,]*)\]\S* (?:copy|transpose)\(", text):
        size = _BYTES[bits]
        for length in filter(None, shape.split(",")):
            size *= int(length)
        largest = max(largest, size)
    return largest


def racing_scatters(program):
    """Scatters that may write one place from two threads."""
    return [line for line in re.findall(r" scatter\(.*", program.hlo) if "unique_indices=true" not in line]


def peak_bytes(worker):
    """One chunk is computed while another is on its way, and each has a packed copy."""
    own = worker.unroll.memory
    running = own.argument_size_in_bytes + own.temp_size_in_bytes + own.output_size_in_bytes
    packed = [each.memory.output_size_in_bytes + each.memory.temp_size_in_bytes for each in worker.packers]
    return running + 2 * max(packed, default=0)


def figures(worker):
    """A program's kernels and peak memory, in one line; `-s` shows it."""
    program = worker.unroll
    in_loop = collections.Counter(t.kind for t in program.thunks if "kWhile" in t.within)
    return (
        f"{len(launches_a_step(program))} launches a step, {len(host_waits(program))} host waits, "
        f"in the loop {dict(in_loop)}, largest copy {largest_copy_in_a_loop(program):,} B, "
        f"donated {program.memory.alias_size_in_bytes / 1e6:.0f} MB, peak {peak_bytes(worker) / 1e6:.0f} MB"
    )

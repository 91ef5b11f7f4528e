"""A learner's command, made fit for a job: which Python it runs, and which of the user's files it needs.

The job's folder stands for the one that the command was given in, so a relative path keeps its meaning.
"""

import ast
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stepstream.config import Config

_OUTSIDE = "stepstream_learner"
"""Where a script from outside the current folder goes."""


@dataclass(frozen=True)
class Learner:
    """The program that a job runs beside its service."""

    command: tuple[str, ...]
    runs_python: bool
    """Whether the command's first word stands for the job's own Python."""
    gpus: float
    files: Mapping[str, Path]
    """By their names in the job's folder."""
    module: str | None
    """The top-level module that `python -m` runs."""
    starts_service: bool
    """Whether it calls `stepstream.start`, so that the job starts none."""


def plan_learner(
    command: Sequence[str], config: Config, config_file: str, gpus: float = 0, serve: bool | None = None
) -> Learner:
    """With `serve=None`, the script shows whether it starts its own service. Raises ValueError."""
    if not (math.isfinite(gpus) and (gpus == 0 or 0.0001 <= gpus < 1 or (gpus > 0 and gpus % 1 == 0))):
        raise ValueError(f"--learner-gpus={gpus:g} must be a whole number, or a share of one such as 0.5")
    words = ["python", *command] if command[0].endswith(".py") else list(command)
    runs_python = _is_local_python(words[0])
    working_dir = config.runtime_env.get("working_dir")
    root, files = Path(working_dir or ".").resolve(), {}
    source, module = None, None
    kind, index = _entry_point(words) if runs_python else (None, 0)
    if kind == "module":
        module, path = words[index].partition(".")[0], root / words[index].replace(".", "/")
        source = next(filter(os.path.isfile, [Path(f"{path}.py"), path / "__main__.py"]), None)
    elif (
        kind == "script" and root.is_dir()
    ):  # A working_dir may also be an archive, which we cannot see into.
        source = _place_script(words, index, root, may_move=not working_dir)
        files = {os.path.normpath(words[index]): source} if source else {}
    starts_service = (source is not None and _only_starts(source)) if serve is None else not serve
    if working_dir:  # It goes whole.
        return Learner(tuple(words), runs_python, gpus, {}, None, starts_service)
    named = [name for word in words[runs_python:] for name in (word, word.partition("=")[2])]
    if starts_service:
        named += [os.path.relpath(path) for path in (config_file, *_files_of(config))]
    files |= {os.path.normpath(name): Path(name).absolute() for name in named if _is_file_here(name)}
    return Learner(tuple(words), runs_python, gpus, files, module, starts_service)


def _is_local_python(program: str) -> bool:
    """Whether it names a Python of this machine. Any other absolute path is one on the cluster."""
    folder, name = os.path.split(program)
    is_here = not os.path.isabs(folder) or folder == os.path.dirname(sys.executable)
    return is_here and re.fullmatch(r"python[0-9.]*", name) is not None


def _entry_point(words: Sequence[str]) -> tuple[str | None, int]:
    """Whether Python is to run a script or a module, and which word names it."""
    for index, word in enumerate(words[1:], 1):
        if word == "-m" and index + 1 < len(words):
            return "module", index + 1
        if word == "-c":
            break
        if word.endswith(".py") and not word.startswith("-"):
            return "script", index
    return None, 0


def _place_script(words: list[str], index: int, root: Path, may_move: bool) -> Path | None:
    """Makes that word the script's name in the job. Returns its file, or None for one on the cluster."""
    given = words[index]
    path = Path(os.path.normpath(root / given))
    if not os.path.isfile(path):
        if os.path.isabs(given):
            return None
        raise ValueError(f"the learner's script {given} is not in {root}; check the path")
    if path.is_relative_to(root):
        words[index] = given if _is_inside(given) else f"./{path.relative_to(root)}"
    elif may_move:
        words[index] = f"{_OUTSIDE}/{path.name}"
    else:
        raise ValueError(f"the learner's script {given} must be inside runtime_env.working_dir, {root}")
    return path


def _is_inside(name: str) -> bool:
    return not os.path.isabs(name) and ".." not in Path(name).parts


def _is_file_here(name: str) -> bool:
    return _is_inside(name) and os.path.isfile(name)


def _files_of(config: Config) -> Iterator[str]:
    env, weights = config.env, config.policy.weights or ()
    for id in (env.id, env.obs_to_array, env.randomize, config.policy.id, *(w.id for w in env.wrappers)):
        if isinstance(id, str) and (file := id.rpartition(":")[0]).endswith(".py"):
            yield file
    yield from [weights] if isinstance(weights, str) else weights


def _only_starts(script: Path) -> bool:
    """Whether the script uses `stepstream.start`, and not `stepstream.connect`."""
    try:
        nodes = list(ast.walk(ast.parse(script.read_bytes(), script)))
    except SyntaxError:  # The cluster's Python may be newer. If not, it reports this with a traceback.
        return False
    imports = [alias for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names = {"stepstream"} | {alias.asname for alias in imports if alias.name == "stepstream"}
    used = set()
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in names:
            used.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module == "stepstream":
            used |= {alias.name for alias in node.names}
    return "start" in used and "connect" not in used

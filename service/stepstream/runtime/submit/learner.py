"""A learner's command, made fit for a job: which Python it runs, and which of the user's files it needs.

The job's folder stands for the one that the command was given in, so a relative path keeps its meaning.
"""

import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stepstream.config import Config
from stepstream.config.load import text_ids, weight_files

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
    """The user's files that it needs, by their names in the job's folder."""
    module: str | None
    """The top-level module that `python -m` runs."""
    starts_service: bool
    """Whether it calls `stepstream.start`, as `--no-serve` says, so that the job starts none."""


def plan_learner(
    command: Sequence[str], config: Config, config_file: str, gpus: float = 0, serve: bool = True
) -> Learner:
    """The learner that `command` runs. With `serve=False` it starts the service itself. Raises ValueError."""
    if not (math.isfinite(gpus) and (gpus == 0 or 0.0001 <= gpus < 1 or (gpus > 0 and gpus % 1 == 0))):
        raise ValueError(f"--learner-gpus={gpus:g} must be a whole number, or a share of one such as 0.5")
    words = ["python", *command] if command[0].endswith(".py") else list(command)
    runs_python = _is_local_python(words[0])
    working_dir = config.runtime_env.get("working_dir")
    root, module = Path(working_dir or ".").resolve(), None
    files: dict[str, Path] = {}
    # The first of Python's arguments that says what it is to run.
    entry = next(
        (word for word in words[1:] if runs_python and re.fullmatch(r"(?s)-[mc]|[^-].*\.py", word)), ""
    )
    if entry == "-m" and entry != words[-1]:
        module = words[words.index(entry) + 1].partition(".")[0]
    elif entry.endswith(".py") and root.is_dir():  # We cannot see into a working_dir that is an archive.
        words[words.index(entry)], files = _place_script(entry, root, may_move=not working_dir)
    if working_dir:  # It goes whole.
        return Learner(tuple(words), runs_python, gpus, {}, None, not serve)
    named = [name for word in words[runs_python:] for name in (word, word.partition("=")[2])]
    if not serve:
        code = (id.rpartition(":")[0] for _, id, _ in text_ids(config) if ".py:" in id)
        named += map(os.path.relpath, (config_file, *code, *weight_files(config)))
    here = (name for name in named if _is_inside(name) and os.path.isfile(name))
    files |= {os.path.normpath(name): Path(name).absolute() for name in here}
    return Learner(tuple(words), runs_python, gpus, files, module, not serve)


def _is_local_python(program: str) -> bool:
    """Whether it names a Python of this machine. Any other absolute path is one on the cluster."""
    folder, name = os.path.split(program)
    is_here = not os.path.isabs(folder) or folder == os.path.dirname(sys.executable)
    return is_here and re.fullmatch(r"python[0-9.]*", name) is not None


def _place_script(given: str, root: Path, may_move: bool) -> tuple[str, dict[str, Path]]:
    """The script's name in the job, and its file by that name, unless it is already on the cluster."""
    path = Path(os.path.normpath(root / given))
    if not os.path.isfile(path):
        if os.path.isabs(given):
            return given, {}
        raise ValueError(f"the learner's script {given} is not in {root}; check the path")
    if path.is_relative_to(root):
        name = given if _is_inside(given) else f"./{path.relative_to(root)}"
    elif may_move:
        name = f"{_OUTSIDE}/{path.name}"
    else:
        raise ValueError(f"the learner's script {given} must be inside runtime_env.working_dir, {root}")
    return name, {os.path.normpath(name): path}


def _is_inside(name: str) -> bool:
    """Whether a path stays below the folder that it starts at."""
    return not os.path.isabs(name) and ".." not in Path(name).parts

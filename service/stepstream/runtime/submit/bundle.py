"""The folder that goes with a job: stepstream, the config, and the user's code, weights and learner.

Ray copies it to every node and puts it on the import path.
"""

import ast
import contextlib
import importlib.machinery
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from stepstream.checkpoints.weight_files import load_params
from stepstream.config import Config
from stepstream.config.schema import Section
from stepstream.errors import ConfigError
from stepstream.runtime.submit.learner import Learner
from stepstream_proto.params import save_params

PACKAGE = "stepstream_job"
_OWN = ("stepstream", "stepstream_proto", "stepstream_workers")
_MAX_BYTES = 100 << 20
# The job's program hands the config that lies beside it to the command.
_MAIN = """import os, sys
from stepstream.cli import main

sys.argv.insert(2, os.path.join(os.path.dirname(__file__), "config.yaml"))
main()
"""


def write_bundle(config: Config, folder: Path, learner: Learner | None = None) -> None:
    """Fills `folder`. Its `stepstream_job/config.yaml` points at the copies, and has no `runtime_env`."""
    settings = _settings(config)
    bundle = _JobFiles(settings.pop("runtime_env", {}).get("working_dir"))
    env, policy = settings.get("env", {}), settings.get("policy", {})
    ids = [(env, "id"), (env, "obs_to_array"), (env, "randomize"), (policy, "id")]
    for section, key in ids + [(wrapper, "id") for wrapper in env.get("wrappers", [])]:
        if isinstance(section.get(key), str):
            section[key] = bundle.add_id(section[key])
    if weights := policy.get("weights"):
        is_one = isinstance(weights, str)
        files = {"weights": weights} if is_one else {f"weights-{i}": file for i, file in enumerate(weights)}
        for name, file in files.items():
            if os.path.isdir(file):  # a checkpoint, whose replay stays behind
                (folder / PACKAGE).mkdir(parents=True, exist_ok=True)
                save_params(folder / PACKAGE / name, load_params(file))
            else:
                bundle.add(f"{PACKAGE}/{name}", Path(file))
        policy["weights"] = "weights" if is_one else list(files)
    if learner is not None:
        bundle.add_learner(learner)
    # Quoted, so that the text "1e3" is not read back as a number.
    bundle.write(folder, yaml.safe_dump(settings, default_style='"', sort_keys=False))


class _JobFiles:
    """The files that a job needs, by their names in the bundle."""

    def __init__(self, working_dir: str | None) -> None:
        self._working_dir = Path(working_dir).resolve() if working_dir else None
        self._files: dict[str, Path] = {}
        for name in _OWN:
            self._add_tree(name, Path(importlib.import_module(name).__path__[0]))
        self.add(f"{PACKAGE}/inventory.py", Path(__file__).with_name("inventory.py"))

    def add(self, name: str, path: Path) -> bool:
        """Adds one file, and returns whether it is new."""
        if name not in self._files:
            self._files[name] = path
            return True
        if not self._files[name].samefile(path):
            raise ConfigError(f"{self._files[name]} and {path} would both be {name} in the job; rename one")
        return False

    def add_id(self, id: str) -> str:
        """Adds the code that `id` needs, and returns what the id is called in the job."""
        where, _, function = id.rpartition(":")
        if not where.endswith(".py"):
            if where:
                self._add_module(where.partition(".")[0], Path.cwd())
            return id
        path = Path(where).resolve()
        if self._working_dir and path.is_relative_to(self._working_dir):  # There it keeps its data files.
            return f"./{path.relative_to(self._working_dir)}:{function}"
        # At the top, its siblings can import it; but there it must not hide another module.
        on_top = _own_module(path.stem, path.parent) == path and self._files.get(path.name, path) == path
        name = path.name if on_top else f"{PACKAGE}/{len(self._files)}/{path.name}"
        self._add_source(name, path, path.parent)
        return f"../{name}:{function}"

    def add_learner(self, learner: Learner) -> None:
        """What its code imports goes to the top, where workers find it too."""
        for name, path in learner.files.items():
            self.add(name, path)
            with _first_on_path(path.parent):
                for imported in _imports(path):
                    self._add_module(imported, path.parent)
        if learner.module:
            with _first_on_path(Path.cwd()):
                self._add_module(learner.module, Path.cwd())

    def write(self, folder: Path, config_text: str) -> None:
        sizes = {path: path.stat().st_size for path in self._files.values()}
        if sum(sizes.values()) > _MAX_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            raise ConfigError(
                f"the job's files are over {_MAX_BYTES >> 20} MB, and the largest is {largest} "
                f"({sizes[largest] >> 20} MB); keep large files on storage that the cluster can read"
            )
        contents = {name: path.read_bytes() for name, path in self._files.items()}
        contents[f"{PACKAGE}/config.yaml"] = config_text.encode()
        contents[f"{PACKAGE}/__main__.py"] = _MAIN.encode()
        for name, data in contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)

    def _add_module(self, name: str, folder: Path) -> None:
        path = _own_module(name, folder)
        if path is None:
            return
        if path.is_file():
            self._add_source(path.name, path, path.parent)
            return
        for file in self._add_tree(name, path):
            for imported in _imports(file):
                self._add_module(imported, path.parent)

    def _add_source(self, name: str, path: Path, folder: Path) -> None:
        if self.add(name, path):
            for imported in _imports(path):
                self._add_module(imported, folder)

    def _add_tree(self, name: str, root: Path) -> list[Path]:
        """Adds a folder without its hidden files, and returns those that are new."""
        added = []
        for folder, folders, files in os.walk(root):
            folders[:] = [each for each in folders if each != "__pycache__" and not each.startswith(".")]
            for path in (Path(folder, file) for file in files if not file.startswith(".")):
                if path.is_file() and self.add(f"{name}/{path.relative_to(root).as_posix()}", path):
                    added.append(path)
        return added


@contextlib.contextmanager
def _first_on_path(folder: Path) -> Iterator[None]:
    """As Python has a script's folder, so that a module there hides an installed one."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _own_module(name: str, folder: Path) -> Path | None:
    """The file or folder of a top-level module of the user's, or None for an installed or a missing one."""
    if not name.isidentifier() or name in _OWN or name in sys.stdlib_module_names or name == "__main__":
        return None
    spec = importlib.util.find_spec(name) or importlib.machinery.PathFinder.find_spec(name, [str(folder)])
    place = spec and next(iter(spec.submodule_search_locations or []), spec.origin)
    if not place:
        return None
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    path = Path(place).resolve()
    return None if any(path.is_relative_to(Path(each).resolve()) for each in installed) else path


def _imports(path: Path) -> Iterator[str]:
    if path.suffix != ".py":
        return
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # If the job loads this file, it reports that with a traceback.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _settings(value: Any) -> Any:
    """A config as plain data, with only the keys that were set, so that the rest stay defaults."""
    if isinstance(value, Section):
        return {key: _settings(item) for key, item in value if key in value.model_fields_set}
    return [_settings(item) for item in value] if isinstance(value, tuple) else value

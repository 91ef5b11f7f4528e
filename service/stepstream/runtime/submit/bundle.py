"""The folder that goes with a job: stepstream, the config, and the user's code, weights and learner.

Ray copies it to every node and puts it on the import path.
"""

import ast
import importlib.machinery
import importlib.util
import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from stepstream.checkpoints.weight_files import load_params
from stepstream.config import Config
from stepstream.config.load import text_ids, weight_files
from stepstream.config.merge import assign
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
    settings = config.model_dump(exclude={"runtime_env"}, exclude_unset=True, warnings=False)
    bundle, own = _JobFiles(), folder / PACKAGE
    own.mkdir(parents=True)
    for name in _OWN:
        bundle.add_tree(name, Path(importlib.import_module(name).__path__[0]))
    bundle.add(f"{PACKAGE}/inventory.py", Path(__file__).with_name("inventory.py"))
    for key, id, _ in text_ids(config):
        where, _, function = id.rpartition(":")
        if where.endswith(".py"):
            name = bundle.add_file(Path(where).resolve(), config.runtime_env.get("working_dir"))
            assign(settings, key, f"{name}:{function}")
        else:
            bundle.add_module(where.partition(".")[0], [*sys.path, os.getcwd()])
    weights = {f"weights-{index}": file for index, file in enumerate(weight_files(config))}
    for name, file in weights.items():
        if os.path.isdir(file):  # a checkpoint, whose replay stays behind
            save_params(own / name, load_params(file))
        else:
            bundle.add(f"{PACKAGE}/{name}", Path(file))
        settings["policy"]["weights"] = list(weights)
    if learner is not None:  # As Python has it, a module beside the script hides an installed one.
        for name, path in learner.files.items():
            bundle.add(name, path, [str(path.parent), *sys.path])
        bundle.add_module(learner.module or "", [os.getcwd(), *sys.path])
    bundle.copy_to(folder)
    # Quoted, so that the text "1e3" is not read back as a number.
    (own / "config.yaml").write_text(yaml.safe_dump(settings, default_style='"', sort_keys=False))
    (own / "__main__.py").write_text(_MAIN)


class _JobFiles:
    """The files that a job needs, by their names in the bundle.

    Given a `search` path, a method also adds the user's modules that the new files import. Those go to the
    top, where workers find them too.
    """

    def __init__(self) -> None:
        self._files: dict[str, Path] = {}
        self._packages: set[Path] = set()

    def add(self, name: str, path: Path, search: Sequence[str] = ()) -> None:
        if name not in self._files:
            self._files[name] = path
            for imported in _imports(path) if search and path.suffix == ".py" else ():
                self.add_module(imported, search)
        elif not self._files[name].samefile(path):
            raise ConfigError(f"{self._files[name]} and {path} would both be {name} in the job; rename one")

    def add_file(self, path: Path, working_dir: str | None) -> str:
        """Adds the file of an id, and returns its path as the job's config is to give it."""
        if working_dir and path.is_relative_to(root := Path(working_dir).resolve()):
            return f"./{path.relative_to(root)}"  # There it keeps its data files.
        search = [*sys.path, str(path.parent)]
        # At the top, its siblings can import it; but there it must not hide another module.
        on_top = _own_module(path.stem, search) == path and self._files.get(path.name, path) == path
        name = path.name if on_top else f"{PACKAGE}/{len(self._files)}/{path.name}"
        self.add(name, path, search)
        return f"../{name}"

    def add_module(self, name: str, search: Sequence[str]) -> None:
        """Adds a top-level module or package, if it is the user's own."""
        if (path := _own_module(name, search)) and path.is_file():
            self.add(path.name, path, search)
        elif path and path not in self._packages:
            self._packages.add(path)
            self.add_tree(name, path, search)

    def add_tree(self, name: str, root: Path, search: Sequence[str] = ()) -> None:
        """Adds a folder without its hidden files."""
        for folder, folders, files in os.walk(root):
            folders[:] = [each for each in folders if each != "__pycache__" and not each.startswith(".")]
            for path in filter(
                Path.is_file, (Path(folder, file) for file in files if not file.startswith("."))
            ):
                self.add(f"{name}/{path.relative_to(root).as_posix()}", path, search)

    def copy_to(self, folder: Path) -> None:
        sizes = {path: path.stat().st_size for path in self._files.values()}
        if sum(sizes.values()) > _MAX_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            raise ConfigError(
                f"the job's files are over {_MAX_BYTES >> 20} MB, and the largest is {largest} "
                f"({sizes[largest] >> 20} MB); keep large files on storage that the cluster can read"
            )
        for name, path in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)


def _own_module(name: str, search: Sequence[str]) -> Path | None:
    """The file or folder of a top-level module of the user's, or None for an installed or a missing one."""
    if not name.isidentifier() or name in _OWN or name in sys.stdlib_module_names or name == "__main__":
        return None
    spec = importlib.machinery.PathFinder.find_spec(name, search) or importlib.util.find_spec(name)
    place = spec and next(iter(spec.submodule_search_locations or []), spec.origin)
    if not place:
        return None
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    path = Path(place).resolve()
    return None if any(path.is_relative_to(Path(each).resolve()) for each in installed) else path


def _imports(path: Path) -> Iterator[str]:
    """The top-level modules that a Python file imports."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # If the job loads this file, it reports that with a traceback.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]

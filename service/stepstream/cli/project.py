"""`stepstream init` and `stepstream schema`. The files that `init` copies are in `template/`."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

_TEMPLATE = Path(__file__).with_name("template")
_SCHEMA = "config.schema.json"
_FILES = {
    "environment.py": "the task, as two pure functions",
    "policy.py": "the network, and how workers act with it",
    "train.py": "the learner",
    "config.yaml": "the settings",
    "test_project.py": "its tests, for pytest",
    _SCHEMA: "lets an editor complete and check the settings",
}


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="It is made if need be.")] = Path("."),
) -> None:
    """Write a small project that runs as it is: environment, policy, learner, config and test."""
    folder = Path(os.path.expanduser(folder))
    if os.path.lexists(folder) and not folder.is_dir():
        raise ValueError(f"{folder} is not a folder; name a folder, or a new one")
    if taken := [name for name in _FILES if os.path.lexists(folder / name)]:
        raise ValueError(f"{folder.absolute()} has {', '.join(taken)} already; name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    print(f"writing to {typer.format_filename(folder.absolute())}:")
    for name, job in _FILES.items():
        with (folder / name).open("xb") as file:
            file.write(_schema_text().encode() if name == _SCHEMA else (_TEMPLATE / name).read_bytes())
        print(f"  {name:20}{job}")
    print("next:")
    if not folder.samefile("."):
        shown = typer.format_filename(folder)
        print(f"  cd {shlex.quote('./' + shown if shown.startswith('-') else shown)}")
    print("  stepstream check config.yaml\n  python train.py")


def schema() -> None:
    """Print the JSON schema of a config file, with which an editor completes and checks one."""
    print(_schema_text(), end="")


def _schema_text() -> str:
    from stepstream.config.json_schema import json_schema

    return json.dumps(json_schema(), indent=2) + "\n"

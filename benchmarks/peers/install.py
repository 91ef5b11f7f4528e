"""The peers' venvs, which are kept in the user's cache folder."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import venv
from collections.abc import Iterable
from pathlib import Path

TORCH = "torch==2.13.0"
SIMULATORS = ["ale-py==0.12.*", "box2d>=2.3.10", "pygame-ce>=2.5", "opencv-python-headless"]
REQUIREMENTS = {
    "torch": [TORCH, "torchrl==0.15.*", "ray[rllib]==2.61.*", "setuptools", "envpool==1.2.*", *SIMULATORS],
    "reverb": ["dm-reverb==0.14.0", "tensorflow==2.14.*", "numpy<2", "gymnasium>=1,<2"],
    "flashbax": ["flashbax==0.1.3"],
    "sample-factory": [TORCH, "sample-factory==2.1.1", "setuptools", *SIMULATORS[:3]],
    "cpprb": ["cpprb==11.*"],
    "sbx": [TORCH, "sbx-rl==0.28.*", "jax==0.10.1", "gymnasium==1.3.*", *SIMULATORS[1:3]],
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9"],
}


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stepstream", "peers")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--install", action="store_true", help="install the peers, and measure nothing")
    parser.add_argument("--venvs", type=Path, default=default_folder(), help="default: %(default)s")


def install_all(folder: Path, names: Iterable[str]) -> int:
    """Returns an exit code. One that fails is reported, and the rest are still installed."""
    failures = 0
    for name in names:
        try:
            print(install(folder, name))
        except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
            print(f"{name} could not be installed: {error}", file=sys.stderr)
            failures += 1
    return int(failures > 0)


def installed(folder: Path, name: str) -> Path | None:
    """The venv's Python, if it was completed with the same requirements."""
    python, stamp = folder / name / "bin" / "python", folder / name / ".installed"
    is_ready = stamp.exists() and python.exists() and stamp.read_text() == json.dumps(REQUIREMENTS[name])
    return python if is_ready else None


def install(folder: Path, name: str) -> Path:
    """Returns the venv's Python. One that is installed already needs no network."""
    python, stamp, wanted = folder / name / "bin" / "python", folder / name / ".installed", REQUIREMENTS[name]
    if installed(folder, name):
        return python
    if name == "reverb" and sys.version_info[:2] != (3, 11):
        raise RuntimeError("Reverb has no build for Python after 3.11; run this command with 3.11")
    print(f"installing {' '.join(wanted)} into {folder / name}", file=sys.stderr, flush=True)
    if not python.exists():
        venv.create(folder / name, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
    if TORCH in wanted:  # by pip, whose settings may name a CPU build, several GB smaller
        subprocess.run([*pip, "--disable-pip-version-check", TORCH], check=True)
    uv = shutil.which("uv", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    # Without bytecode, a peer would compile its modules while it is timed.
    installer = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python] if uv else pip
    subprocess.run([*installer, *wanted], check=True)
    if name == "torch":
        subprocess.run([python, "-P", Path(__file__).with_name("torchrl_extension.py")], check=True)
    stamp.write_text(json.dumps(wanted))
    return python

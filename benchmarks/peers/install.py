"""The peers' venvs, which are kept in the user's cache folder."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

TORCH = "torch==2.13.0"
REQUIREMENTS = {
    "torch": [TORCH, "torchrl==0.15.*", "ray[rllib]==2.61.*", "setuptools"],
    "reverb": ["dm-reverb==0.14.0", "tensorflow==2.14.*", "numpy<2", "gymnasium>=1,<2"],
    "flashbax": ["flashbax==0.1.3"],
    "cpprb": ["cpprb==11.*"],
}


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stepstream", "peers")


def install(folder: Path, name: str) -> Path:
    """Returns the venv's Python. A venv that was completed with the same requirements needs no network."""
    python, stamp, wanted = folder / name / "bin" / "python", folder / name / ".installed", REQUIREMENTS[name]
    if stamp.exists() and python.exists() and stamp.read_text() == json.dumps(wanted):
        return python
    if name == "reverb" and sys.version_info[:2] != (3, 11):
        raise RuntimeError("Reverb has no build for Python after 3.11; run this command with 3.11")
    print(f"installing {' '.join(wanted)} into {folder / name}", file=sys.stderr, flush=True)
    if not python.exists():
        venv.create(folder / name, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
    if name == "torch":  # by pip, whose settings may name a CPU build, several GB smaller
        subprocess.run([*pip, "--disable-pip-version-check", TORCH], check=True)
    uv = shutil.which("uv", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    # Without bytecode, a peer would compile its modules while it is timed.
    installer = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python] if uv else pip
    subprocess.run([*installer, *wanted], check=True)
    if name == "torch":
        subprocess.run([python, "-P", Path(__file__).with_name("torchrl_extension.py")], check=True)
    stamp.write_text(json.dumps(wanted))
    return python

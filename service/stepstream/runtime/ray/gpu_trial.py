"""A trial of whether JAX can compute on a GPU. It runs on the GPU's node, in the workers' runtime_env."""

import importlib.metadata
import os
import re
import subprocess
import sys

PLUGIN = re.compile(r"jax[-_](cuda|rocm)\d+[-_]plugin")
"""The names of the packages that give JAX a GPU."""

_TIMEOUT_S = 120
# A plugin may list a GPU and still be unable to compile for it.
_PROGRAM = """
import jax, numpy
matrix = jax.device_put(numpy.ones((8, 8), "float32"), jax.devices("gpu")[0])
(matrix @ matrix).block_until_ready()
"""


def why_unusable(obey_platforms: bool) -> str | None:
    """The cause and its fix, or None if the GPU that this process was given works.

    With `obey_platforms`, a JAX_PLATFORMS that names no GPU is a cause. JAX runs in a process of its own,
    since a broken plugin may crash, hang, or print pages.
    """
    platforms = os.environ.get("JAX_PLATFORMS")
    if obey_platforms and platforms and not {"cuda", "gpu", "rocm"} & set(platforms.split(",")):
        return f"JAX_PLATFORMS={platforms} is set there. Unset it, or give workers.gpus a number"
    variables = os.environ | {"JAX_PLATFORMS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-P", "-c", _PROGRAM]
    try:
        trial = subprocess.run(command, env=variables, capture_output=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"it did not answer in {_TIMEOUT_S} s. See whether `nvidia-smi` does"
    if trial.returncode == 0:
        return None
    install = '`pip install "jax[cuda13]"` there ("jax[cuda12]" for a driver before 580)'
    if not any(PLUGIN.fullmatch(each.name or "") for each in importlib.metadata.distributions()):
        return f"it has no CUDA plugin. Run {install}"
    # JAX logs a plugin's own error and carries on, so the first error is the cause.
    error = re.search(r"^[\w.]*(Error|Exception): .*", trial.stderr.decode(errors="replace"), re.MULTILINE)
    cause = error[0][:500] if error else f"exit code {trial.returncode}"
    return f"its plugin fails ({cause}). Check the driver with `nvidia-smi`, and run {install}"

"""GPUs that Ray counts and JAX cannot use, on a real Ray."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ray_nodes import declare_plugin

from stepstream.runtime.ray.gpu_trial import why_unusable

pytestmark = pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine's GPU may be usable")

README = (Path(__file__).parents[2] / "README.md").read_text()
EXAMPLE = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]
EXPLICIT = """
import sys
assert "jax" not in sys.modules
try:
    stepstream.start({"workers": {"count": 1, "gpus": 1}})
except stepstream.ServiceError as error:
    print(error)
"""
# As much of NVIDIA's management library as Ray calls to count GPUs.
NVML = """
#include <string.h>
int nvmlInitWithFlags(int flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { *handle = (void *)8; return 0; }
int nvmlDeviceGetName(void *handle, char *name, unsigned size) { strcpy(name, "NVIDIA H100"); return 0; }
"""


def run_example(script, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=inherited | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    steps, refusal = done.stdout.splitlines()[-2:]
    assert int(steps) > 0
    assert re.match(r"workers.gpus=1 cannot be met: .* no CUDA plugin.* or set workers.gpus=0", refusal)
    [note] = re.findall("workers use CPUs.*", done.stderr)
    assert 'pip install "jax[cuda13]"' in note


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler, to stand in for NVML")
def test_the_readmes_example_runs_where_embedded_ray_finds_a_gpu(tmp_path):
    library = tmp_path / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=NVML, text=True, check=True)
    run_example(EXAMPLE + EXPLICIT, LD_LIBRARY_PATH=str(tmp_path))


@pytest.mark.slow
def test_the_readmes_example_runs_on_a_ray_with_a_declared_gpu(tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray looks for a cloud.
    start = "import ray; ray.init('local', num_gpus=1, include_dashboard=False)\n"
    loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    run_example(start + EXAMPLE + EXPLICIT, HOME=str(tmp_path), RAY_worker_niceness="0", **loopback)


def test_auto_obeys_the_users_jax_platforms(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert why_unusable(obey_platforms=True).startswith("JAX_PLATFORMS=cpu is set")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise RuntimeError('Outdated cuDNN')", "RuntimeError: Outdated cuDNN"),
        pytest.param("import os; os.kill(os.getpid(), 9)", "exit code -9", marks=pytest.mark.slow),
    ],
)
def test_a_broken_plugin_is_named_by_its_own_error(code, cause, tmp_path, monkeypatch):
    declare_plugin(tmp_path)
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/xla_cuda12.py").write_text(f"def initialize():\n    {code}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    assert why_unusable(obey_platforms=False).startswith(f"its plugin fails ({cause})")

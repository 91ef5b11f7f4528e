"""A config's `runtime_env`, made fit for Ray."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from stepstream.errors import ConfigError
from stepstream.runtime.ray import connection, driver, embedded

_UPLOAD_S = 600
# Ray uploads local folders only for a new job, so a short one is started for that alone.
_UPLOADER = """
import json, sys, ray
address, folders = json.load(sys.stdin)
try:
    ray.init(address, runtime_env=folders, log_to_driver=False, logging_level="ERROR")
except Exception as error:
    sys.exit(str(error))
print(json.dumps(dict(ray.get_runtime_context().runtime_env)))
"""


def parse_runtime_env(runtime_env: Mapping[str, object]) -> dict[str, Any]:
    """The settings in Ray's own form, with requirements files read. Raises ConfigError if Ray refuses."""
    try:
        return dict(driver.load("ray.runtime_env").RuntimeEnv(**runtime_env))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Ray refuses the runtime_env: {error}") from None


def upload_runtime_env(runtime_env: Mapping[str, object]) -> dict[str, object] | None:
    """The settings for an actor, or None. It cannot name local folders, so they go to the cluster first."""
    if not runtime_env:
        return None
    settings = parse_runtime_env(runtime_env)
    excludes = settings.pop("excludes", [])
    folders = {key: settings[key] for key in ("working_dir", "py_modules") if settings.get(key)}
    if not folders:
        return settings
    with connection.open_cluster() as cluster:
        variables = os.environ | {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
        variables |= embedded.variables(cluster.token) if cluster.token else {}
        variables.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)  # Or it would count as part of this process's job.
        request = json.dumps([cluster.address, folders | {"excludes": excludes}], default=os.fspath)
        command = [sys.executable, "-P", "-c", _UPLOADER]
        try:
            done = subprocess.run(
                command, input=request, env=variables, capture_output=True, text=True, timeout=_UPLOAD_S
            )
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"waited {_UPLOAD_S} s for Ray to upload the runtime_env's folders") from None
    if done.returncode:
        raise ConfigError(
            f"runtime_env.{' or '.join(folders)} cannot be uploaded: {done.stderr[-1000:].strip()}"
        )
    uploaded = json.loads(done.stdout.splitlines()[-1])
    return settings | {key: uploaded[key] for key in folders}

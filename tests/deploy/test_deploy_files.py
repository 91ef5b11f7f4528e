"""The files in deploy/, against the schemas of the tools that read them."""

import copy
import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.version import Version

from stepstream.config import load_config
from stepstream.runtime.ray.autoscaler import launcher_gpu_limit

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
RAYJOB_SCHEMA = Path(os.environ.get("RAYJOB_SCHEMA") or ROOT.parent / "shared/data/rayjob-v1.schema.json")
CONFIG_MAP, RAYJOB = yaml.safe_load_all((DEPLOY / "rayjob.yaml").read_text())
LAUNCHER = yaml.safe_load((DEPLOY / "ray-cluster.yaml").read_text())


def test_the_example_configs_load_and_can_share_a_cluster():
    names = [load_config(path).name for path in (DEPLOY / "configs").iterdir()]
    assert len(set(names)) == len(names) >= 4


def test_the_slurm_script_takes_the_memory_of_its_whole_nodes():
    header = (DEPLOY / "slurm.sbatch").read_text().partition("\nset ")[0]  # sbatch reads no further.
    assert {"--exclusive", "--mem=0"} <= set(re.findall(r"^#SBATCH (\S+)$", header, re.MULTILINE))


def test_the_launcher_file_meets_rays_schema():
    ray = Path(importlib.util.find_spec("ray").origin).parent
    schema = json.loads((ray / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(LAUNCHER, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(LAUNCHER | {"max_worker": 1}, schema)


def test_the_launcher_file_can_supply_its_example_config():
    workers = load_config(DEPLOY / "configs/gpu-cluster.yaml").workers
    assert launcher_gpu_limit(LAUNCHER) == workers.count * workers.gpus


def test_the_launchers_gpu_nodes_get_their_gpu_an_image_and_a_shard_each():
    types = LAUNCHER["available_node_types"]
    assert "--gpus all" in LAUNCHER["docker"]["worker_run_options"]
    assert "--gpus all" not in LAUNCHER["docker"]["run_options"]  # Docker refuses it on the CPU head.
    assert all(each["node_config"]["ImageId"] for each in types.values())
    assert load_config(DEPLOY / "configs/gpu-cluster.yaml").replay.shards == types["gpu"]["max_workers"]


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("cards", "extra"),
    [
        ("580.65.06, 9.0", "cuda13"),
        ("575.57.08, 9.0", "cuda"),
        ("580.65.06, 12.0\n580.65.06, 7.0", "cuda"),  # CUDA 13 has dropped Volta.
        ("470.256.02, 8.0", None),
        ("NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver.", None),
    ],
)
def test_make_run_would_install_the_cuda_build_that_suits_the_driver(cards, extra, tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{cards}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    plan = subprocess.check_output(["make", "--dry-run", "run"], cwd=tmp_path, env=variables, text=True)
    assert set(re.findall(r"\.\[dev,(\w+)\]", plan)) == {extra} - {None}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extra in {*extras, None}


def closed(schema):
    """Also refuses unknown fields, as Kubernetes does."""
    if not isinstance(schema, dict):
        return schema
    copied = {key: closed(value) for key, value in schema.items()}
    return {"additionalProperties": False} | copied if "properties" in schema else copied


@pytest.mark.skipif(
    not RAYJOB_SCHEMA.exists(), reason="set RAYJOB_SCHEMA to the schema in KubeRay's RayJob CRD"
)
def test_the_rayjob_meets_kuberays_schema():
    validator = jsonschema.Draft7Validator(closed(json.loads(RAYJOB_SCHEMA.read_text())))
    validator.validate(RAYJOB)
    misspelt = copy.deepcopy(RAYJOB)
    misspelt["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["maxReplica"] = 1
    assert not validator.is_valid(misspelt)


def test_the_rayjob_serves_its_config_map_on_enough_gpus(tmp_path):
    cluster = RAYJOB["spec"]["rayClusterSpec"]
    head = cluster["headGroupSpec"]["template"]["spec"]
    [volume], [mount] = head["volumes"], head["containers"][0]["volumeMounts"]
    assert (volume["name"], volume["configMap"]["name"]) == (mount["name"], CONFIG_MAP["metadata"]["name"])
    [(name, text)] = CONFIG_MAP["data"].items()
    assert shlex.split(RAYJOB["spec"]["entrypoint"]) == [
        "stepstream",
        "serve",
        f"{mount['mountPath']}/{name}",
    ]

    (tmp_path / name).write_text(text)
    config, [group] = load_config(tmp_path / name), cluster["workerGroupSpecs"]
    each = group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert config.frame_stack.n_frames == 4
    assert config.workers.count * config.workers.gpus == group["maxReplicas"] * each
    assert config.replay.shards == group["maxReplicas"]


def test_the_dockerfile_copies_what_exists_and_has_the_rayjobs_ray():
    text = (DEPLOY / "Dockerfile").read_text()
    sources = [source for line in re.findall(r"^COPY (.*)", text, re.M) for source in line.split()[:-1]]
    allowed = (DEPLOY / "Dockerfile.dockerignore").read_text().split()
    assert {"proto", "workers", "service", "pyproject.toml"} <= set(sources)
    assert [each for each in sources if not (ROOT / each).exists() or f"!{each}" not in allowed] == []
    assert f"ARG RAY={RAYJOB['spec']['rayClusterSpec']['rayVersion']}\n" in text


def test_the_range_of_ray_is_what_ci_tests():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [allowed] = (need.specifier for need in map(Requirement, dependencies) if need.name == "ray")
    oldest = Version(re.search(r"^OLDEST_RAY=(\S+)", (ROOT / ".ci/run").read_text(), re.M)[1])
    newest = Version(importlib.metadata.version("ray"))
    assert allowed == f">=2.{oldest.minor},<2.{newest.minor + 1}"

import os

import pytest

from stepstream import ConfigError
from stepstream.support.node_memory import check_replay_fits, memory_limit

MB = 1_000_000
V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"


@pytest.fixture(autouse=True)
def rays_defaults(monkeypatch):
    for name in ("RAY_memory_usage_threshold", "RAY_memory_monitor_refresh_ms"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("group", "root", "kind", "limits"),
    [
        ("0::/", "/", V2, {"": 100 * MB}),  # A container with a cgroup namespace.
        ("0::/slurm/job_7/step_0", "/", V2, {"slurm/job_7": 100 * MB, "slurm/job_7/step_0": "max", "x": MB}),
        ("4:memory:/slurm/job_7\n3:cpu,cpuacct:/x", "/", V1, {"": 2**63, "slurm/job_7": 100 * MB, "x": MB}),
        ("4:memory:/docker/ab/job", "/docker/ab", V1, {"": 200 * MB, "job": 100 * MB}),
    ],
)
def test_the_tightest_cgroup_above_the_process_counts(group, root, kind, limits, tmp_path):
    (tmp_path / "cgroup").write_text(f"{group}\n")
    (tmp_path / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:2 {root} {tmp_path}/fs rw shared:4 - {kind}\n"
    )
    for folder, limit in limits.items():
        path = tmp_path / "fs" / folder / ("memory.max" if kind == V2 else "memory.limit_in_bytes")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{limit}\n")
    assert memory_limit(tmp_path) == 95 * MB


def test_without_cgroups_it_is_the_machines_memory_up_to_rays_threshold(tmp_path, monkeypatch):
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert memory_limit(tmp_path) == int(0.95 * total)
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.5")
    assert memory_limit(tmp_path) == total // 2
    monkeypatch.setenv("RAY_memory_monitor_refresh_ms", "0")
    assert memory_limit(tmp_path) == total


def test_a_size_that_fits_the_node_but_that_ray_would_kill_is_refused():
    total = memory_limit() / 0.95
    check_replay_fits(int(0.94 * total), 1000, 1)
    with pytest.raises(ConfigError, match="a service may take 95%"):
        check_replay_fits(int(0.96 * total), 1000, 1)

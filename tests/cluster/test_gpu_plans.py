import pytest

from stepstream import ConfigError
from stepstream.config import load_config
from stepstream.runtime.ray.autoscaler import launcher_gpu_limit
from stepstream.runtime.ray.gpus import GpuCount, GpuRequest, wait_for_gpus
from stepstream.runtime.ray.placement import place


def config(count, gpus, **sections):
    return load_config({"workers": {"count": count, "gpus": gpus}, **sections})


@pytest.mark.parametrize(
    ("count", "gpus", "supply", "share"),
    [
        (2, "auto", GpuCount(0, 0), 0),
        (2, "auto", GpuCount(4, 4), 1),
        (3, "auto", GpuCount(1, 1), 0.3333),
        (3, "auto", GpuCount(2, 2), 0.5),
        (2, "auto", GpuCount(2, 0.5), 0.25),
        (10, 0.1, GpuCount(1, 1), 0.1),
    ],
)
def test_each_workers_share(count, gpus, supply, share):
    assert GpuRequest(config(count, gpus)).largest_share(supply.free) == share


def test_evaluation_workers_take_a_share_too():
    assert GpuRequest(config(1, "auto", eval={"workers": 1})).largest_share(1) == 0.5


@pytest.mark.parametrize(
    ("count", "gpus", "supply", "message"),
    [
        (2, 1, GpuCount(0, 0), "needs 2 GPUs, but the cluster has 0 GPUs; set workers.gpus to auto or 0"),
        (3, 0.6, GpuCount(2, 2), "needs 3 GPUs"),  # A share never spans two.
        (2, 1, GpuCount(2, 1), "has 2 GPUs, 1 of them free"),
        (1, "auto", GpuCount(1, 0), "finds no room"),
    ],
)
def test_too_few_gpus(count, gpus, supply, message):
    request = GpuRequest(config(count, gpus))
    assert request.largest_share(supply.free) == 0
    assert message in str(request.refusal(supply))


def test_a_launcher_files_limit():
    types = {"head": {"resources": {"GPU": 1}, "max_workers": 0}, "big": {"resources": {"GPU": 4}}}
    launcher = {"head_node_type": "head", "max_workers": 2, "available_node_types": types}
    assert launcher_gpu_limit(launcher) == 9
    types["unstated"] = {"max_workers": 1}
    assert launcher_gpu_limit(launcher) is None


def test_a_cluster_that_cannot_grow_refuses_without_waiting(cluster):
    with pytest.raises(ConfigError, match="needs 999 GPUs"):
        wait_for_gpus(config(999, 1), pytest.fail)


def test_waiting_for_an_autoscaler_is_reported_and_ends(cluster, monkeypatch, caplog):
    import ray

    monkeypatch.setattr("stepstream.runtime.ray.gpus.gpu_limit", lambda: 100)
    with pytest.raises(TimeoutError, match="waited 3 s for the autoscaler"):
        wait_for_gpus(config(100, 1, cluster={"autoscale_timeout_s": 3}), pytest.fail)
    assert "waiting for the autoscaler to add" in caplog.messages[0]
    assert "of 100 workers" in caplog.messages[0]
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}

    with pytest.raises(ConfigError, match="even at the autoscaler's limit"):
        wait_for_gpus(config(101, 1), pytest.fail)


def test_workers_are_placed_without_shards():
    assert place({"a": 2, "b": 1}, workers=3, shards=0) == (["a", "a", "b"], [])


@pytest.mark.parametrize(("limit", "share"), [(8, 1), (4, 0.5)])
def test_auto_counts_on_the_gpus_that_an_autoscaler_can_add_for_scaling(cluster, monkeypatch, limit, share):
    import ray

    monkeypatch.setattr("stepstream.runtime.ray.gpus.gpu_limit", lambda: limit)
    before, workers = set(ray.util.placement_group_table()), {"count": 2, "max_count": 8}
    with pytest.raises(TimeoutError, match="for the autoscaler"):
        wait_for_gpus(load_config({"workers": workers, "cluster": {"autoscale_timeout_s": 0.1}}), print)
    [group] = (group for name, group in ray.util.placement_group_table().items() if name not in before)
    assert list(group["bundles"].values()) == [{"GPU": share}] * 2

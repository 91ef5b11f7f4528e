"""What goes wrong in a user's code or settings reaches them, and leaves the cluster usable."""

import collections
import re

import pytest
from service_rig import config, slow, slow_on_ray

import probe
import stepstream


def test_an_error_in_a_notebooks_policy_arrives_with_its_traceback(backend):
    def make_policy(env, key):
        def my_broken_act(params, key, obs, state, ctx):
            return {}["no such key"]

        return stepstream.Policy(my_broken_act)

    with pytest.raises(
        stepstream.ServiceError, match=r"(?s)my_broken_act.*KeyError: 'no such key'"
    ) as caught:
        stepstream.start(config(backend=backend, policy={"id": make_policy}, workers={"count": 1}))
    assert re.findall(r'File "(.*)"', str(caught.value)) == [__file__]


@pytest.mark.slow
def test_whole_tracebacks_can_be_asked_for_after_the_cluster_has_started(cluster, monkeypatch):
    monkeypatch.setenv("JAX_TRACEBACK_FILTERING", "off")
    with pytest.raises(
        stepstream.ServiceError, match=r"(?s)stepstream_workers.*jax/_src.*<lambda>.*ZeroDivision"
    ):
        policy = {"id": lambda env, key: stepstream.Policy(lambda *_: 1 / 0)}
        stepstream.start(config(policy=policy, workers={"count": 1}))


@slow_on_ray
def test_a_capacity_beyond_memory_gets_a_short_message(backend):
    with pytest.raises(stepstream.ConfigError, match=r"^replay.capacity=\S+ needs \S+ GiB") as caught:
        stepstream.start({"backend": backend, "workers.count": 1, "replay.capacity": "1e12"})
    assert "Traceback" not in str(caught.value)


@pytest.mark.parametrize(
    ("backend", "how", "message"),
    [
        ("inline", "raise", "the simulator gave up"),
        slow("ray", "raise", "the simulator gave up"),
        slow("ray", "exit", "died 2 times"),
    ],
    indirect=["backend"],
)
def test_a_worker_that_keeps_crashing_stops_the_service_with_its_error(backend, how, message):
    def make_policy(env, key):
        import os

        import jax

        def sabotage(version):
            if version and how == "exit":
                os._exit(3)
            if version:
                raise RuntimeError("the simulator gave up")

        def act(params, key, obs, state, ctx):
            jax.debug.callback(sabotage, params["version"])
            return 0, state, {}

        return stepstream.Policy(act, {"version": 0})

    workers = {"count": 1, "max_restarts": 1 if how == "exit" else 3}
    with stepstream.start(config(backend=backend, policy={"id": make_policy}, workers=workers)) as run:
        run.publish(probe.weights(1))
        with pytest.raises(stepstream.ServiceError, match=message):
            collections.deque(run.batches(8), 0)
        with pytest.raises(stepstream.ServiceError, match=message):
            run.wait(60)


def test_connecting_to_nothing_says_what_runs(cluster):
    with pytest.raises(TimeoutError, match=r"a service named 'absent'; the cluster at \S+ runs none"):
        stepstream.connect("absent", timeout=0.2)

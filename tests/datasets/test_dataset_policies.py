"""Several sets of weights in one collection: lanes are dealt evenly, and each row says which acted."""

import json

import numpy as np
import pytest
from making import PLAIN, files, joined, make, oracle_of

import probe
import stepstream
from stepstream import ConfigError, HostPolicy, Policy, load_config, open_dataset, save_params
from stepstream.runtime.jobs import job_of
from stepstream_proto.stacks import step_batch
from stepstream_workers.building import source_of


@pytest.fixture
def weights(tmp_path):
    """Three files, whose order by number is not their order by text. Each acts with its index."""
    for index, name in enumerate(["w2", "w10", "w11"]):
        save_params(tmp_path / f"{name}.bin", probe.weights(index))
    return str(tmp_path / "w*.bin")


def test_rows_say_which_acted_and_inspect_gives_returns_for_each(weights, tmp_path, command):
    overrides = {"policy.weights": weights}
    data = open_dataset(folder := make(tmp_path / "data", PLAIN, 7, overrides=overrides))
    every = joined(data.batches(64))
    oracle_of(PLAIN).check(every)  # in which the action is the version
    by_lane = [set(every.policy_version[every.extras["lane"] == lane].tolist()) for lane in range(8)]
    assert by_lane == [{0}] * 3 + [{1}] * 3 + [{2}] * 2
    for batch in data.steps():
        oracle_of(PLAIN).check(batch.transitions())
    policies = json.loads(command("inspect", folder, "--json")[1])["policies"]
    for version, own in enumerate(policies):
        returns = [episode.reward.sum() for episode in data.episodes() if episode.act[0] == version]
        assert (own["episodes"], own["returns"]["mean"]) == (len(returns), pytest.approx(np.mean(returns)))
    assert len(policies) == 3 and "episodes of w10.bin" in command("inspect", folder)[1]

    before = files(folder)
    (folder / "part-00001-0000000003.parquet").unlink()
    assert files(make(folder, PLAIN, 7, resume=True, overrides=overrides)) == before
    save_params(tmp_path / "w11.bin", probe.weights(5))
    with pytest.raises(ConfigError, match=r"policy\.weights is"):
        make(folder, PLAIN, 8, resume=True, overrides=overrides)


@pytest.mark.parametrize("kind", [Policy, HostPolicy])
def test_a_host_environments_lanes_are_dealt_too(tmp_path, kind, monkeypatch):
    def policy(env, key):
        def act(params, key, obs, state, ctx):
            return ctx.lane * 0, state + 1, {"who": params + 0 * ctx.lane, "lane": ctx.lane, "age": state}

        return kind(act, np.int32(0), np.int32(0))

    monkeypatch.setattr("stepstream_workers.device.own_threads", lambda: 2)  # for two groups of lanes
    for index in range(4):
        save_params(tmp_path / str(index), np.int32(10 + index))
    weights = [tmp_path / str(index) for index in range(4)]
    settings = {
        "env": "gymnasium/CartPole-v1",
        "policy": {"id": policy, "weights": weights},
        "workers": {"envs": 5, "unroll": 3},
    }
    source = source_of(job_of(load_config(settings, replay=False)), 1)
    extras = step_batch(source.fetch(source.dispatch()), source.layout).extras
    assert extras["who"].tolist() == [[12, 12, 12, 13, 13]] * 3 and source.assignment.policies.tolist() == [
        2,
        2,
        2,
        3,
        3,
    ]
    assert extras["lane"][2].tolist() == [5, 6, 7, 8, 9] and extras["age"][:, 4].tolist() == [0, 1, 2]


def test_what_cannot_be_dealt_is_refused(weights, tmp_path):
    with pytest.raises(ConfigError, match="a service acts with one policy"):
        stepstream.start(PLAIN, {"policy.weights": weights})
    for settings, message in [
        ({"policy.weights": weights, "workers.envs": 1}, "3 files, and each needs a lane"),
        ({"policy.weights": [weights, "none*.bin"]}, r"no file .*none\*"),
        ({"policy.weights": []}, "a list of those"),
    ]:
        with pytest.raises(ConfigError, match=message):
            load_config(PLAIN, settings, replay=False)
    save_params(tmp_path / "w12.bin", {"other": np.zeros(3)})
    with pytest.raises(ValueError, match=r"policy\.weights\[3\]"):
        make(tmp_path / "data", PLAIN, 1, overrides={"policy.weights": weights})

"""A reward for each agent, on both backends."""

import numpy as np
import pytest
from service_rig import slow_on_ray, wait_until

import probe
import stepstream


@slow_on_ray
def test_batches_episodes_statistics_and_scores(backend):
    config = probe.config(
        backend=backend,
        env={"kwargs": {"agents": 2}},
        workers={"max_policy_lag": 1},
        replay={"shards": 2, "sampler": "prioritized", "n_step": 3},
        eval={"workers": 1, "envs": 5},
    )
    with stepstream.start(config) as run:
        oracle = probe.Oracle.of(run.config)
        wait_until(lambda: run.sample(32) and run.stats().steps_stored == 128)
        oracle.check(batch := run.sample(500))
        with pytest.raises(ValueError, match="one number for each key"):
            run.update_priorities(batch.key, batch.reward)
        episodes, stats, score = run.episodes(), run.stats(), run.evaluate()
        assert run.episodes().returns.shape == (0, 2)

    wanted = np.concatenate([oracle.episodes(worker, 0, 16)[0] for worker in range(2)])
    probe.assert_same(episodes.returns, wanted)
    latest = np.array(list(dict(zip(episodes.lanes.tolist(), wanted, strict=True)).values()))
    assert (stats.mean_return, stats.mean_agent_returns) == (latest.mean(), tuple(latest.mean(axis=0)))
    assert stats.to_dict()["agent_return/1"] == latest[:, 1].mean()
    assert score.returns.shape == (5, 2) and score.mean_agent_returns == tuple(score.returns.mean(axis=0))

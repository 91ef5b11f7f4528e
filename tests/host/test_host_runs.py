"""What a learner gets from a service of host environments, on either backend."""

import inspect
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from gym_envs import Walk, assert_same, chunks

import stepstream
from service.service_rig import slow_on_ray
from stepstream_proto import tree

STORED = Path(__file__).parent / "stored-v1"
WORKERS = {"count": 1, "envs": 2, "unroll": 4}


@slow_on_ray
def test_a_checkpoint_and_a_dataset_whose_info_is_integers_resume(backend, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    config = {"env": f"{tmp_path}/counting.py:Counting", "workers": WORKERS, "backend": backend}
    queue = {"replay": {"mode": "queue", "capacity": 16}, "checkpoint": str(tmp_path / "checkpoints")}
    with stepstream.start(config | queue, resume=True) as run:
        batches = list(itertools.islice(run.steps(), 4))
    assert [batch.seq for batch in batches] == [0, 1, 3, 4]
    stepstream.collect(config, 32, tmp_path / "dataset", resume=True)
    batches += stepstream.open_dataset(tmp_path / "dataset").steps()
    assert len(batches) == 8
    for batch in batches:
        assert batch.step.info["t"].dtype == np.int64
        assert_same(batch.step.info["t"], batch.step.obs[..., 0])


@slow_on_ray
def test_episodes_stats_and_evaluations_count_atari_games_at_their_true_score(backend):
    kwargs = {"episodic_life": True, "reward_clipping": True}
    config = {
        "backend": backend,
        "env": {"id": "ale/space_invaders", "kwargs": kwargs},
        "workers": {"count": 1, "envs": 1, "unroll": 200, "max_policy_lag": 0},
        "replay": {"mode": "queue"},
        "eval": {"workers": 1, "envs": 1, "every": 0},
    }
    with stepstream.start(config) as run:
        steps, lives = run.steps(), 0
        while not len((episodes := run.episodes()).returns):
            step = next(steps).step
            lives += step.is_terminated.sum()
            assert step.reward.max() <= 1
            run.publish(run.params())
        stats, score = run.stats(), run.evaluate()
    assert lives >= 2 and stats.episodes == 1 and episodes.info["lives"].tolist() == [0]
    assert stats.mean_return == episodes.returns[0] and score.info["lives"].tolist() == [0]
    for total in stats.mean_return, score.mean_return:
        assert total >= 50 and total % 5 == 0  # an invader is worth 5 to 30


@slow_on_ray
def test_a_factory_needs_a_number_of_lanes(backend):
    with pytest.raises(stepstream.ConfigError, match=r"set workers\.envs"):
        stepstream.start({"backend": backend, "env": lambda: Walk()}).sample(1)


@slow_on_ray
def test_in_lock_step_each_worker_makes_the_steps_that_its_source_makes_alone(backend):
    workers = {"count": 2, "envs": 4, "unroll": 5, "max_policy_lag": 0}
    env = f"{inspect.getfile(Walk)}:Walk"
    alone = [chunks(2, worker, env=Walk, workers=2) for worker in (0, 1)]
    with stepstream.start(
        {"backend": backend, "env": env, "workers": workers, "replay": {"mode": "queue"}}
    ) as run:
        for seq, rollout in enumerate(itertools.islice(run.rollouts(), 2)):
            both = (batches[seq].transitions()[:9] for batches in alone)
            assert_same(
                rollout.transitions[:9], tree.map_leaves(lambda *each: np.concatenate(each, 1), *both)
            )
            run.publish(run.params())

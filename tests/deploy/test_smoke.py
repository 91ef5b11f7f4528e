"""The whole service, once: CI also runs this on the oldest and the newest JAX."""

from pathlib import Path

import numpy as np

import stepstream

CONFIG = Path(__file__).parents[2] / "deploy/configs/cartpole.yaml"


def test_the_example_config_streams_stacked_transitions(cluster):
    overrides = {"name": None, "workers": {"count": 1, "envs": 8, "unroll": 16}, "replay.capacity": 1024}
    with stepstream.start(CONFIG, overrides=overrides) as run:
        batch = run.sample(64, timeout=60)
    assert batch.obs.shape == (64, 16)
    assert batch.next_obs[:, -4:].any(axis=1).all()
    np.testing.assert_array_equal(batch.next_obs[:, :-4], batch.obs[:, 4:])

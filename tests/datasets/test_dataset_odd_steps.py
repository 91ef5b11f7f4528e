"""Large images, bfloat16, an empty leaf, unbounded actions and NaN rewards, against the unroll itself."""

import json
from typing import Any, NamedTuple

import numpy as np
import pytest
from making import make, rows, unroll_of

from probe import assert_same
from stepstream import load_config, open_dataset
from stepstream.runtime.jobs import job_of
from stepstream_proto import tree
from stepstream_proto.stacks import step_batch


class View(NamedTuple):
    image: Any
    level: Any


class Settings(NamedTuple):
    max_steps: int = 5


def make_env():
    import jax.numpy as jnp

    from stepstream.envs import Box, Environment

    def view(key):
        image = (jnp.arange(32 * 33, dtype=np.uint32) * key[0] >> 8).astype(np.uint8).reshape(32, 33)
        return View(image, (key[1] % 97).astype(jnp.bfloat16))

    def step(key, state, action, params, config):
        return view(key), state, jnp.nan, False, {"nothing": jnp.zeros(0), "a/b": action[0]}

    space, shapes = Box([-np.inf, 0], [np.inf, 1]), View((32, 33), ())
    return Environment(
        Settings(), None, lambda _: space, lambda _: shapes, lambda key, *_: (view(key), 0), step
    )


CONFIG = {
    "env": {"id": make_env},
    "frame_stack": {"n_frames": 2, "layout": "stacked"},
    "workers": {"count": 1, "envs": 2, "unroll": 4},
}


def as_bytes(values):
    return tree.map_leaves(lambda leaf: (leaf.shape, leaf.dtype.name, leaf.tobytes()), values)


def test_they_come_back_bit_for_bit(tmp_path, command):
    make(tmp_path, CONFIG, 1)
    assert list(open_dataset(tmp_path).episodes()) == []
    assert json.loads(command("inspect", tmp_path, "--json")[1])["lengths"]["min"] is None
    dataset = open_dataset(make(tmp_path, CONFIG, 3, resume=True))
    unroll = unroll_of(job_of(load_config(CONFIG, replay=False)), 0)
    unroll.start()
    assert dataset.spec == unroll.spec
    batches = list(dataset.steps())
    for batch in batches:
        assert as_bytes(batch[:3]) == as_bytes(step_batch(unroll.fetch(unroll.dispatch()), unroll.layout)[:3])
    assert rows(tmp_path)["obs.image"][0].as_py() == batches[0].step.obs.image[0, 0, -1].tobytes()
    assert next(dataset.batches(24, n_step=2)).info["nothing"].shape == (24, 0)
    json.loads((tmp_path / "_manifest.json").read_text(), parse_constant=pytest.fail)
    summary = json.loads(command("inspect", tmp_path, "--json")[1], parse_constant=pytest.fail)
    assert (summary["truncated"], summary["returns"]["mean"], summary["lengths"]["mean"]) == (4, None, 5)


def test_minari_takes_them(tmp_path, monkeypatch, command):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    folder = make(tmp_path / "data", CONFIG, 2)
    code, _, errors = command("export", folder, "--minari", "odd-v0")
    assert code == 0, errors
    theirs, ours = minari.load_dataset("odd-v0")[0], next(open_dataset(folder).episodes())
    assert_same(theirs.observations, {"image": ours.obs.image, "level": ours.obs.level.astype(np.float32)})
    assert_same(
        (theirs.actions, theirs.infos),
        (ours.act, {"info": {"a%2Fb": ours.info["a/b"]}, "policy_version": ours.policy_version}),
    )

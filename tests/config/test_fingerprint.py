"""An unchanged script resumes what another process stored, and a changed setting is refused by name."""

import functools
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import fingerprint_values
import numpy as np
import pytest
from fingerprint_values import Plain, config_of, kwargs, ramp

from stepstream import ConfigError, load_config
from stepstream.checkpoints.folder import SERVICE_FILE, Checkpoints, write_file
from stepstream.config.fingerprint import STEP_KEYS, changes, fingerprint
from stepstream.datasets.write.resuming import check_settings
from stepstream.datasets.write.settings import settings_of
from stepstream.runtime.jobs import job_of

RELEASED = json.loads(Path(__file__).with_name("released_settings.json").read_text())
IN_THE_REPR = ["nan", "nested_nan", "set", "set_of_sets", "dataclass", "dataclass_with_set", "array", "text"]
"""The values whose change shows in what the release stored."""


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """By another process, with other addresses and another order of sets."""
    path = tmp_path_factory.mktemp("stored") / "settings.json"
    command = [sys.executable, fingerprint_values.__file__, path]
    subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": "random"}, check=True, timeout=60)
    return json.loads(path.read_text())


def save(store, number, config):
    write_file(store.shard_file(number, 0), {})
    write_file(store.path(number) / SERVICE_FILE, {"config": config})


@pytest.fixture(params=["checkpoint", "dataset"])
def resume(request, tmp_path):
    def checkpoint(stored, config):
        save(store := Checkpoints(tmp_path), 1, stored["checkpoint"])
        return store.prepare(config, resume=True).number == 1

    def dataset(stored, config):
        manifest = types.SimpleNamespace(settings=stored["dataset"], origin="collect")
        return check_settings(manifest, settings_of(config, job_of(config)), "data") is None

    return checkpoint if request.param == "checkpoint" else dataset


def test_an_unchanged_script_resumes(resume, stored):
    assert resume(stored, config_of(kwargs(1)))
    assert resume(RELEASED, config_of(kwargs(1)))


def test_either_backend_resumes_what_the_other_stored(resume, stored):
    assert stored["checkpoint"]["backend"] == "ray"
    assert resume(stored, load_config(config_of(kwargs(1)), {"backend": "inline"}))


@pytest.mark.parametrize("name", kwargs(1))
def test_a_changed_value_is_refused_by_name(resume, stored, name):
    for settings in [stored, RELEASED] if name in IN_THE_REPR else [stored]:
        with pytest.raises(ConfigError, match=rf"env\.kwargs\.{name}\b") as caught:
            resume(settings, config_of(kwargs(1) | {name: kwargs(2)[name]}))
        assert str(caught.value).count("env.kwargs.") == 1


def changed(before, now):
    return changes(*(fingerprint(load_config(each).to_dict(), STEP_KEYS) for each in (before, now)))


def test_a_long_array_is_named_where_it_differs():
    before, now = ({"env.kwargs.table": ramp(n, 2000)} for n in (1, 2))
    assert changed(before, now) == [("env.kwargs.table[1000]", "2", "1")]


def test_the_arguments_of_a_partial_factory_count():
    one, again, two = ({"env": functools.partial(ramp, size=n)} for n in (1, 1, 2))
    assert changed(one, again) == []
    assert [change.key for change in changed(one, two)] == ["env.id"]


def test_an_added_or_removed_kwarg_or_wrapper_counts():
    assert changed({}, {"env.kwargs.a": None}) == [("env.kwargs.a", "null", "unset")]
    assert changed({"env.wrappers": "a:b"}, {}) == [("env.wrappers.0.id", "unset", '"a:b"')]


def test_a_key_that_is_newer_than_the_stored_settings_counts_only_once_it_is_set():
    stored = fingerprint(load_config().to_dict(), STEP_KEYS)
    older = {key: value for key, value in stored.items() if key != "frame_stack.padding"}
    assert changes(older, stored) == []
    assert changes(older, stored | {"frame_stack.padding": "repeat"})[0].key == "frame_stack.padding"


def test_an_object_as_a_key_inside_a_list_is_no_change():
    before, now = ({"env.kwargs.a": [{Plain(0): 1}]} for _ in range(2))
    assert changed(before, now) == []


def test_getstate_leaves_out_what_is_no_setting():
    class Timed(Plain):
        def __getstate__(self):
            return {}

    assert changed({"env.kwargs.a": Timed(1)}, {"env.kwargs.a": Timed(2)}) == []


def test_a_long_chain_of_objects_that_refer_to_each_other_is_hashed():
    def graph(last):
        nodes = [Plain([]) for _ in range(3000)]
        for node, after in zip(nodes, [*nodes[1:], last], strict=True):
            node.value += [after, after, nodes[0]]
        return {"env.kwargs.graph": nodes[0]}

    assert changed(graph(np.float32(1)), graph(np.float32(1))) == []
    assert len(changed(graph(1), graph(2))) == 1


def test_a_graph_whose_nodes_hold_sets_of_each_other_is_hashed():
    def graph(scale):
        nodes = [Plain(index * scale) for index in range(60)]
        for index, node in enumerate(nodes):
            node.neighbours, node.all = {nodes[index - 1], nodes[index - 7], nodes[index - 11]}, nodes
        return {"env.kwargs.graph": nodes[0]}

    assert changed(graph(1), graph(1)) == []
    assert len(changed(graph(1), graph(2))) == 1


def test_a_damaged_checkpoints_number_stays_taken(tmp_path, caplog):
    store, config = Checkpoints(tmp_path), load_config()
    for number in (1, 2):
        save(store, number, config.to_dict())
    store.shard_file(2, 0).write_bytes(b"damaged")
    assert store.prepare(config, resume=True).number == 1
    store.prune(keep=1)
    caplog.clear()
    assert (store.prepare(config, resume=True).number, store.numbers(), store.finished()) == (1, [2, 1], [1])
    assert caplog.text == ""


def test_actors_load_no_pydantic_with_checkpoints():
    code = "import sys, stepstream.checkpoints.folder; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0

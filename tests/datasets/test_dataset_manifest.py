"""No edit of a manifest changes what is read while `verify()` passes."""

import json
import shutil
from pathlib import Path

import pytest

from stepstream import open_dataset
from stepstream.datasets import DatasetError
from stepstream.datasets.format import manifest as manifest_module
from stepstream.datasets.format.store import Store
from stepstream_proto import tree

RELEASED = Path(__file__).with_name("format_v1")
WORDS = {"zero": "repeat", "flat": "stacked", "int32": "uint32", "float32": "float16", "dict": "named"}


def edits(node, path=()):
    """(path, new value) for each single value in some JSON."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from edits(node[key], (*path, key))
    elif isinstance(node, str):
        yield path, WORDS.get(node, node + "x")
    else:
        yield path, 2 if node is None else not node if isinstance(node, bool) else node + 1


def edit(folder, text, changes):
    manifest = json.loads(text)
    for path, value in changes.items():
        node = manifest
        for key in path[:-1]:
            node = node[key]
        node[path[-1]] = value
    (folder / "_manifest.json").write_text(json.dumps(manifest))


def verified(folder):
    """All that decides what a reader gives, or None if the dataset is refused."""
    try:
        data = open_dataset(folder)
        data.verify()
    except DatasetError:
        return None
    sequence = data.config["replay"]["sequence"]
    return (
        tree.flatten(data.spec.to_data()),
        data.manifest.workers,
        data.manifest.parts,
        sequence,
        data.complete,
    )


def unnoticed(folder):
    """The paths at which an edit passes `verify()` and yet changes something."""
    text, sound = (folder / "_manifest.json").read_text(), verified(folder)
    assert sound is not None
    found = []
    for path, value in edits(json.loads(text)):
        is_read = path[0] != "config" or path[1] in ("replay", "workers", "frame_stack")
        if is_read and (path[0] != "parts" or path[1] == 1):
            edit(folder, text, {path: value})
            if verified(folder) not in (None, sound):
                found.append(path)
    return found


def test_no_edit_of_a_new_manifest_goes_unnoticed(rich, tmp_path):
    assert unnoticed(shutil.copytree(rich, tmp_path / "copy")) == []


def test_a_manifest_without_a_checksum_is_checked_against_its_copies_and_files(tmp_path):
    found = unnoticed(shutil.copytree(RELEASED, tmp_path / "copy"))
    # These have no second copy: the docs list them.
    assert [path for path in found if "structure" not in path] == [
        ("chunks",),
        ("config", "replay", "sequence", "length"),
        ("spec", "action_space", "dtype"),
        ("spec", "action_space", "n"),
    ]
    assert all(path[-1] in (0, 1) for path in found if "structure" in path)  # a container's kind and name


@pytest.mark.parametrize(
    ("path", "setting", "value", "message"),
    [
        (("workers",), "workers.count", 3, "count of workers does not fit"),
        (("spec", "envs"), "workers.envs", 1, "envs, n_frames or frame"),
        (("spec", "unroll"), "workers.unroll", 3, "unroll does not fit"),
        (("spec", "n_frames"), "frame_stack.n_frames", 2, "envs, n_frames or frame"),
    ],
)
def test_the_files_belie_an_edit_of_every_copy(tmp_path, path, setting, value, message):
    folder = shutil.copytree(RELEASED, tmp_path / "copy")
    paths = path, ("settings", setting), ("config", *setting.split("."))
    edit(folder, (folder / "_manifest.json").read_text(), dict.fromkeys(paths, value))
    with pytest.raises(DatasetError, match=rf"_manifest\.json is damaged .*{message}.*restore it"):
        open_dataset(folder).verify()


def test_the_files_belie_another_shape_of_the_same_size(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "copy")
    changes = {("spec", "act", "leaves", 0, 0): [1], ("columns", "act"): "int32[1]"}
    edit(folder, (folder / "_manifest.json").read_text(), changes)
    with pytest.raises(DatasetError, match="columns do not fit"):
        open_dataset(folder).verify()


def test_reformatting_is_no_edit(spare):
    path = spare / "_manifest.json"
    manifest = json.loads(path.read_text(), parse_float=lambda text: json.loads(text.removesuffix(".0")))
    path.write_text(json.dumps(manifest, sort_keys=True, indent="\t"), newline="\r\n")
    assert verified(spare) is not None


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("workers",), 10**12, "workers: .* 32768"),
        (("spec", "envs"), 10**12, "its envs, unroll"),
        (("spec", "n_frames"), 10**9, "its envs, unroll"),
        (("spec", "unroll"), 10**12, "cannot have 3 chunks"),
        (("spec", "act", "leaves", 0, 0), [10**9, 10**9], "Overflow"),
        (("spec", "act", "leaves", 0, 0), [2 * 10**9], "cannot have row groups"),
        (("parts", 1, "chunks"), 10**11, "cannot have 100,000,000,000 chunks"),
        (("parts", 1, "seq"), 10**30, "cannot have .* from chunk"),
        (("parts", 1, "group_span"), 10**12, "cannot have row groups"),
    ],
)
def test_a_size_that_no_writer_gives_is_refused_at_once(spare, path, value, message):
    edit(spare, (spare / "_manifest.json").read_text(), {path: value})
    with pytest.raises(DatasetError, match=rf"_manifest\.json is damaged .*{message}"):
        open_dataset(spare)


def test_a_huge_manifest_is_refused_unread_and_none_is_written(spare, monkeypatch):
    manifest, path = open_dataset(spare).manifest, spare / "_manifest.json"
    monkeypatch.setattr(manifest_module, "MOST_MANIFEST_BYTES", path.stat().st_size - 100)
    with open(path, "r+b") as file:
        file.truncate(1 << 36)
    with pytest.raises(DatasetError, match="it has 68,719,476,736 bytes"):
        open_dataset(spare)
    manifest.write(Store(spare))
    data = open_dataset(spare)
    assert (len(data), data.complete) == (512, True) and len(data.manifest.parts) < len(manifest.parts)

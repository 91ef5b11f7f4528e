"""A write cut off anywhere, damage and changed settings: the rows stay those of an undisturbed run."""

import errno
import itertools
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from making import PLAIN, ROUND, files, flip_byte, make, oracle_of, rows

import probe
from stepstream import ConfigError, collect, open_dataset, save_params
from stepstream.datasets import DatasetError
from stepstream.datasets.format.catalog import Catalog
from stepstream.datasets.format.store import PendingFile, Store
from stepstream.datasets.write.assignments import Built
from stepstream.datasets.write.planner import Planner
from stepstream.datasets.write.resuming import check_built, mark_destination

MIDDLE = "part-00001-0000000003.parquet"


class Killed(BaseException):
    pass


def test_a_job_cut_off_at_any_rename_leaves_whole_parts_and_resumes_to_the_same_files(tmp_path, monkeypatch):
    want, rename = files(make(tmp_path / "calm", PLAIN, 4)), Store.rename
    # The renames are the manifest, a sidecar and a part four times over, and the manifest again.
    for cut in 0, 1, 2, 3, 4, 6, 9:
        folder, count = tmp_path / str(cut), itertools.count()

        def die_there(*arguments, count=count, cut=cut):
            if "marker" not in arguments[-1] and next(count) >= cut:
                raise Killed
            rename(*arguments)

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(Store, "rename", die_there)
            patch.setattr(Store, "remove", lambda *_: None)  # the dead do not tidy up
            make(folder, PLAIN, 4)
        parts = {name: digest for name, digest in files(folder).items() if name.endswith(".parquet")}
        assert len(parts) == max(0, cut - 1) // 2
        assert parts.items() <= want.items()
        if parts:
            unfinished = open_dataset(folder)
            assert (
                len(unfinished)
                == len(pq.read_table(folder))
                == sum(len(b.reward) for b in unfinished.batches(9))
            )
            assert unfinished.complete == (cut == 9)
        assert files(make(folder, PLAIN, 4, resume=True)) == want


def test_a_larger_steps_extends_and_rewrites_no_part(plain, tmp_path):
    make(tmp_path, PLAIN, 1, resume=True)
    make(tmp_path, PLAIN, 5, resume=True)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*part-*")}
    make(tmp_path, PLAIN, 8, resume=True)
    assert rows(tmp_path) == rows(plain)
    assert {path: path.stat().st_mtime_ns for path in before} == before
    for batch in open_dataset(tmp_path).steps():
        oracle_of(PLAIN).check(batch)


@pytest.mark.parametrize("room", [2, 3000, 9000, 25_000])
def test_a_full_disk_leaves_no_draft_and_can_be_resumed(plain, tmp_path, monkeypatch, room):
    make(tmp_path, PLAIN, 1)
    write, left = PendingFile.write, [room]

    def write_until_full(draft, data):
        if "manifest" not in draft.name and "marker" not in draft.name:
            left[0] -= len(data)
            if left[0] < 0:
                raise OSError(errno.ENOSPC, "No space left on device")
        return write(draft, data)

    with monkeypatch.context() as patch, pytest.raises(OSError) as raised:
        patch.setattr(PendingFile, "write", write_until_full)
        make(tmp_path, PLAIN, 8, resume=True)
    assert "the disk is full" in str(raised.value)
    assert not list(tmp_path.glob("_draft-[0-9]*"))
    open_dataset(tmp_path).verify()
    assert rows(make(tmp_path, PLAIN, 8, resume=True)) == rows(plain)


@pytest.mark.parametrize("lost", [[3], [0, 3], [0, 6]])
def test_missing_parts_are_named_and_made_again(plain, spare, lost):
    names = [f"part-00001-{seq:010}.parquet" for seq in lost]
    for name in names:
        (spare / name).unlink()
    with pytest.raises(DatasetError, match=".*".join(f"{name} is missing" for name in names)):
        open_dataset(spare)
    assert rows(make(spare, PLAIN, 8, resume=True)) == rows(plain)
    open_dataset(spare).verify()


def test_a_gap_is_not_filled_with_steps_that_lead_elsewhere(spare):
    (spare / MIDDLE).unlink()
    manifest = json.loads((spare / "_manifest.json").read_text())
    manifest["parts"][-1]["opens"] = "as on another kind of device"
    (spare / "_manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DatasetError, match=f"{MIDDLE} cannot be made again"):
        make(spare, PLAIN, 8, resume=True)
    assert not (spare / MIDDLE).exists()


DAMAGE = {
    "a flipped bit": (lambda f: flip_byte(f / MIDDLE, 700), f"{MIDDLE} is damaged"),
    "cut short": (lambda f: (f / MIDDLE).write_bytes((f / MIDDLE).read_bytes()[:-9]), f"{MIDDLE} is damaged"),
    "deleted": (lambda f: (f / MIDDLE).unlink(), f"{MIDDLE} is missing"),
    "no sidecar": (lambda f: (f / "_part-00001-0000000003.state").unlink(), f"{MIDDLE}, is missing"),
    "bad sidecar": (lambda f: flip_byte(f / "_part-00001-0000000003.state", -9), f"{MIDDLE}, is damaged"),
    "a stray copy": (lambda f: shutil.copy(f / MIDDLE, f / "copy.parquet"), "copy.parquet is not a part"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_inspect_names_the_damaged_part_and_reading_refuses_it(spare, command, kind):
    damage, message = DAMAGE[kind]
    damage(spare)
    code, out, errors = command("inspect", spare)
    assert code == 1 and "1 missing or damaged" in out and message in errors
    to_delete = {"deleted": None, "a stray copy": "copy.parquet"}.get(kind, MIDDLE)
    assert f"Delete {to_delete};" in errors if to_delete else "Delete" not in errors
    with pytest.raises(DatasetError, match=message):
        open_dataset(spare).verify()
    if kind != "bad sidecar":  # which reading may not need
        with pytest.raises(DatasetError, match=message):
            list(open_dataset(spare).steps())


def test_inspect_prints_counts_returns_and_lengths(plain, command):
    code, out, _ = command("inspect", plain, "--json")
    summary, oracle = json.loads(out), oracle_of(PLAIN)
    returns, lengths, _ = map(
        np.concatenate, zip(*(oracle.episodes(w, 0, 64) for w in range(2)), strict=True)
    )
    assert (code, summary["steps"], summary["parts"], summary["verified"]) == (0, 512, 6, True)
    assert (summary["episodes"], summary["terminated"]) == (
        len(returns),
        rows(plain)["is_terminated"].to_numpy().sum(),
    )
    for name, want in ("returns", returns), ("lengths", lengths):
        figures = {"mean": want.mean(), "std": want.std(), "min": want.min(), "max": want.max()}
        assert summary[name] == pytest.approx(figures, rel=1e-5)
    assert "all match" in command("inspect", plain)[1]
    assert "not checked" in command("inspect", plain, "--no-verify")[1]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("seed", 1, "seed is 1, but was 0"),
        ("workers.count", 1, "workers.count is 1, but was 2"),
        ("workers.envs", 2, "workers.envs is 2, but was 4"),
        ("workers.unroll", 4, "workers.unroll is 4, but was 8"),
        ("workers.reset", "all", 'workers.reset is "all", but was unset'),
        ("frame_stack.n_frames", 2, "frame_stack.n_frames is 2, but was 3"),
        ("env.kwargs.longest", 3, "env.kwargs.longest is 3, but was unset"),
        ("policy.id", "random", 'policy.id is "random", but was "probe.py:make_policy'),
        ("dataset.part_steps", 10, "dataset.part_steps is 10, but was 96"),
    ],
)
def test_a_changed_setting_is_refused_by_name(spare, key, value, message):
    before = files(spare)
    with pytest.raises(ConfigError, match=message):
        collect(PLAIN, 20 * ROUND, spare, resume=True, overrides={key: value})
    assert files(spare) == before


def test_files_count_by_content_and_not_by_place(spare, tmp_path):
    moved = shutil.copy(probe.__file__, tmp_path)
    overrides = {"env.id": f"{moved}:make_env", "workers.gpus": "auto", "name": "other", "replay.capacity": 9}
    before = files(spare)
    done = collect(PLAIN, 8 * ROUND - 5, spare, resume=True, overrides=overrides)
    assert (done.steps, done.new_steps, files(spare)) == (512, 0, before)
    with open(moved, "a") as file:
        file.write("N_ACTIONS = 2\n")
    with pytest.raises(ConfigError, match=r"env\.id is .probe\.py:make_env \(text"):
        collect(PLAIN, 8 * ROUND, spare, resume=True, overrides=overrides)


def test_other_weights_are_refused_by_name(spare, tmp_path):
    save_params(tmp_path / "weights", probe.weights(4))
    with pytest.raises(ConfigError, match=r"policy\.weights is .sha256 \w+., but was null"):
        collect(PLAIN, 9 * ROUND, spare, resume=True, overrides={"policy.weights": tmp_path / "weights"})
    manifest = open_dataset(spare).manifest
    same = Built(manifest.spec, manifest.weights_sha256, manifest.env_params_sha256, {}, "cpu")
    check_built(manifest, same, "spare")
    with pytest.raises(ConfigError, match="the policy's weights have sha256 abc"):
        check_built(manifest, same._replace(weights_sha256="abc"), "spare")
    with pytest.raises(ConfigError, match="impl is warp, but was None"):
        check_built(manifest, same._replace(spec=manifest.spec | {"impl": "warp"}), "spare")


def test_a_folder_that_cannot_be_used_is_refused_untouched(spare, tmp_path):
    before = files(spare)
    with pytest.raises(ConfigError, match=r"not empty.*--resume"):
        collect(PLAIN, 9 * ROUND, spare)
    with pytest.raises(ConfigError, match="give --steps=512 or more"):
        collect(PLAIN, 2 * ROUND, spare, resume=True)
    with Store(spare).claimed(), pytest.raises(ConfigError, match="another collection or service is writing"):
        collect(PLAIN, 9 * ROUND, spare, resume=True)
    with pytest.raises(ConfigError, match="it is a file"):
        collect(PLAIN, ROUND, spare / MIDDLE)
    for resume in False, True:
        with pytest.raises(ConfigError, match=r"not empty \(it has 'spare'\)"):
            collect(PLAIN, ROUND, tmp_path, resume=resume)
    assert files(spare) == before
    (spare / MIDDLE).write_bytes(b"")
    with pytest.raises(DatasetError, match=f"{MIDDLE} is damaged"):
        collect(PLAIN, 9 * ROUND, spare, resume=True)
    (spare / "_manifest.json").unlink()
    with pytest.raises(ConfigError, match=r"parts but not its _manifest\.json"):
        collect(PLAIN, 9 * ROUND, spare, resume=True)


@pytest.mark.parametrize("steps", ["0", "-5", "lots", "1.5", "1e30"])
def test_a_bad_count_of_steps_is_refused_before_the_folder_is_made(tmp_path, command, steps):
    (tmp_path / "config.json").write_text(json.dumps(PLAIN))
    code, _, errors = command(
        "collect", tmp_path / "config.json", f"--steps={steps}", "--out", tmp_path / "out"
    )
    assert code == 1 and errors.startswith(f"error: steps='{steps}' must be")
    assert not (tmp_path / "out").exists()


def test_of_two_jobs_in_a_folder_that_has_no_lock_the_earlier_stops(spare):
    def job():
        found = Catalog.of(store := Store(spare))
        mark_destination(store, None)
        return store, Planner(store, found.manifest, 8, found.parts)

    (store, earlier), (_, later) = job(), job()
    with pytest.raises(ConfigError, match="another collection has begun to write"):
        earlier.save()
    store.remove_drafts()  # which leaves the later job's alone
    later.save()

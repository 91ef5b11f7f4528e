"""The Python in the pages on datasets runs as it stands, and other loaders give exact transitions."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import stepstream
from probe import assert_same
from stepstream_proto import tree

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs"
# In a process of its own, since loaders fork. It saves what each gave, for the test to compare.
AROUND = """
import pickle, stepstream
from stepstream.runtime.ray import open_cluster
from stepstream_proto import tree
with open_cluster():
    for out in "data", "more":
        stepstream.collect({"workers": {"count": 1, "envs": 16, "unroll": 50}}, 2400, out)
    exec(open("snippets.py").read())
    whole = list(DataLoader(data.batches(100, n_step=3), batch_size=None, num_workers=2))
    as_it_is = next(iter(DataLoader(data, batch_size=8, num_workers=1)))
    tensors = tree.map_leaves(lambda leaf: leaf.numpy(), (whole, from_torch, as_it_is))
    pickle.dump((*tensors, from_grain, table.take_batch(5000), str(table.schema())), open("found", "wb"))
"""


def test_the_snippets_run_and_every_loader_gives_the_same_transitions(tmp_path, monkeypatch):
    for module in "torch", "grain", "polars", "datasets":
        if subprocess.run(
            [sys.executable, "-c", f"import importlib.util as u; assert u.find_spec({module!r}).origin"]
        ).returncode:
            pytest.skip(f"needs {module}: pip install torch grain polars datasets")
    pages = (DOCS / "offline.md").read_text() + (DOCS / "datasets.md").read_text().partition(
        "## Episodes from outside"
    )[2]
    (tmp_path / "snippets.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", pages, re.S)))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = subprocess.run(
        [sys.executable, "-c", AROUND], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0 and "\n63\n" in f"\n{done.stdout}", done.stdout + done.stderr
    whole, from_torch, as_it_is, from_grain, from_ray, schema = pickle.loads(
        (tmp_path / "found").read_bytes()
    )

    data = stepstream.open_dataset(tmp_path / "data", n_frames=4)

    def rows_of(found, n_step=3):
        every = next(data.batches(2400, n_step=n_step))
        order = np.argsort(every.key[:, 0])[found[:, 0]]  # one worker's keys count from 0
        return tree.map_leaves(lambda leaf: leaf[order], every)

    whole = tree.map_leaves(lambda *leaves: np.concatenate(leaves), *whole)
    for batch in whole, from_torch, from_grain:
        assert_same(batch, rows_of(batch.key))
    assert_same(as_it_is, rows_of(as_it_is.key, 1))
    assert sorted(whole.key[:, 0]) == sorted(from_ray["key"][:, 0]) == list(range(2400))
    assert_same(from_ray, {".".join(path): leaf for path, leaf in tree.items(rows_of(from_ray["key"]))})
    assert re.search(r"obs +ArrowTensorType\w*\(shape=\(16,\), dtype=float\)", schema)

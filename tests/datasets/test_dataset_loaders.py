"""Each pass of PyTorch's DataLoader gives every row once, in a new order."""

import itertools
import json
import subprocess
import sys

import pytest
from making import keys

from stepstream import open_dataset

# In a process of its own, since loaders fork. The iterators are made before PyTorch is imported.
PROGRAM = """
import json, sys, stepstream
data = stepstream.open_dataset(sys.argv[1])
ranks = [data.batches(50, shard=(rank, 2), buffer_bytes=40_000) for rank in range(2)]
begun = data.batches(50)
import torch
from torch.utils.data import DataLoader

def order(loader):
    return [key for batch in loader for key in batch.key.numpy().view("u8").ravel().tolist()]

found = {}
for name, options in json.loads(sys.argv[2]).items():
    loaders = [DataLoader(rank, batch_size=None, **options) for rank in ranks]
    found[name] = [[order(loader) for loader in loaders] for _ in range(3)]
loader = DataLoader(begun, batch_size=None)
order(loader), next(iter(loader))
resumed = data.batches(50, start=json.loads(json.dumps(begun.state())))
assert order(DataLoader(resumed, batch_size=None)) == order(loader) != []
try:
    order(DataLoader(begun, batch_size=None, num_workers=1))
except ValueError as error:
    assert "num_workers=0" in str(error)
    print(json.dumps(found))
"""


def test_every_pass_has_each_row_once_in_a_new_order_whatever_each_ranks_torch_seed(plain):
    if subprocess.run([sys.executable, "-c", "import torch"], capture_output=True).returncode:
        pytest.skip("needs PyTorch")
    loaders = {
        "workers": {"num_workers": 2},
        "persistent": {"num_workers": 2, "persistent_workers": True},
        "none": {},
    }
    done = subprocess.run([sys.executable, "-c", PROGRAM, plain, json.dumps(loaders)], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    every = sorted(keys(next(open_dataset(plain).batches(512))))
    for name, passes in json.loads(done.stdout).items():
        assert all(sorted(first + second) == every for first, second in passes), name
        assert len({tuple(order) for ranks in passes for order in ranks}) == 6, name


def test_for_anything_else_an_iterator_stays_at_its_end(plain):
    batches = open_dataset(plain).batches(100)
    assert len(list(batches)) == 6 and not list(itertools.islice(batches, 9))


@pytest.mark.slow
def test_to_ray_has_every_transition_once(cluster, plain):
    data = open_dataset(plain)
    found, wanted = data.to_ray(n_step=2).take_batch(1000), data.transitions(n_step=2)[range(len(data))]
    rows = [
        sorted(zip(key.tolist(), obs.tolist(), strict=True))
        for key, obs in [(found["key"], found["next_obs"]), (wanted.key, wanted.next_obs)]
    ]
    assert rows[0] == rows[1] and len(rows[0]) == 512

"""A worker's sums are right on a jaxlib whose CPU fusions get them wrong."""

import subprocess
import sys

CODE = """
from stepstream_workers import device
device.prepare(0)
import jax, numpy as np
rows = np.random.default_rng(0).random((40_000, 3), np.float32)
squares = jax.jit(jax.vmap(lambda row: ((np.eye(3, dtype=np.float32) @ jax.numpy.asarray(row)) ** 2).sum()))
np.testing.assert_allclose(squares(rows), (rows**2).sum(1), atol=1e-5)
"""


def test_a_fused_sum_over_many_rows():
    subprocess.run([sys.executable, "-c", CODE], check=True)

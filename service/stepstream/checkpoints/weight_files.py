"""Weights from the disk: a file of `save_params`, or a checkpoint."""

from __future__ import annotations

import os
from pathlib import Path

from stepstream.checkpoints.folder import SERVICE_FILE, Checkpoints, read_weights
from stepstream_proto import params
from stepstream_proto.like import as_like
from stepstream_proto.tree import Tree


def load_params(path: str | os.PathLike[str], *, like: Tree = None) -> Tree:
    """Reads weights, as NumPy arrays or in the classes of `like`. Nothing is unpickled or imported.

    Args:
        path: A file from `save_params`, a checkpoint, or a `checkpoint.dir`, which means its newest.
        like: A tree of the same structure, whose classes the result takes.

    Example:
        ```python
        model = stepstream.load_params("runs/cartpole", like=model)
        ```
    """
    found = _from_checkpoint(Path(path)) if os.path.isdir(path) else params.load_params(path)
    return as_like(found, like, f"the weights in {os.fspath(path)}")


def _from_checkpoint(folder: Path) -> Tree:
    if not (folder / SERVICE_FILE).exists():
        if not (numbers := Checkpoints(folder).finished()):
            raise ValueError(f"{folder} is a folder, but no checkpoint, and it holds none")
        folder = Checkpoints(folder).path(numbers[0])
    return params.decode_params(read_weights(folder)[1])

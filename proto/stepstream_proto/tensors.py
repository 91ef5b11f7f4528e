"""PyTorch's tensors to and from NumPy arrays, with no import of PyTorch.

PyTorch converts none of the dtypes that NumPy has from ml_dtypes, such as bfloat16, so those cross as bytes.
"""

from __future__ import annotations

import sys

import numpy as np

from stepstream_proto.codec import Array, dtype_named
from stepstream_proto.tree import Tree

_NOT_NUMPYS = "bfloat", "float8"


def is_tensor(value: object) -> bool:
    """Whether it is a PyTorch tensor."""
    return hasattr(value, "detach")


def to_numpy(value: Tree) -> Array:
    """`np.asarray`, which also takes a tensor of any device and numeric dtype, with or without a gradient."""
    if not is_tensor(value):
        return np.asarray(value)
    tensor = value.detach().cpu()
    name = str(tensor.dtype).removeprefix("torch.")
    if not name.startswith(_NOT_NUMPYS):
        return np.asarray(tensor)
    dtype = dtype_named(name)
    return np.asarray(tensor.view(getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"))).view(dtype)


def tensor_like(array: Array, like: Tree) -> Tree:
    """A copy of an array of the dtype of the tensor `like`, as a tensor on that one's device."""
    torch = sys.modules["torch"]
    words = array.view(f"i{array.itemsize}") if array.dtype.name.startswith(_NOT_NUMPYS) else array
    return torch.tensor(words).view(like.dtype).to(like.device)

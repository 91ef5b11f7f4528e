"""A dataset's columns: their names, their Arrow types, and their values as NumPy arrays."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.spec import ArraySpec, Spec
from stepstream_proto.tree import Tree

BLOB_BYTES = 1024
"""A uint8 array of this size or more is one binary value, which is far cheaper to read than a list."""


@dataclass(frozen=True)
class ParquetColumn:
    """The column that holds one leaf of a step. A `sparse` one is null in most rows."""

    name: str
    spec: ArraySpec
    sparse: bool = False

    @cached_property
    def is_blob(self) -> bool:
        return self.spec.dtype == np.uint8 and self.spec.size >= BLOB_BYTES

    @property
    def is_list(self) -> bool:
        return bool(self.spec.shape) and not self.is_blob

    @cached_property
    def stored(self) -> np.dtype[np.generic]:
        """The dtype in the file. Floats of under 32 bits, which few readers know, are widened exactly."""
        dtype = self.spec.dtype
        return np.dtype(np.float32) if "float" in dtype.name and dtype.itemsize < 4 else dtype

    @property
    def type(self) -> pa.DataType:
        element = pa.from_numpy_dtype(self.stored)
        if not self.spec.shape:
            return element
        if self.is_blob:
            return pa.binary() if self.sparse else pa.binary(self.spec.size)
        # A null in a fixed-size list would take a whole list's room.
        return pa.list_(pa.field("element", element, False), -1 if self.sparse else self.spec.size)

    @property
    def field(self) -> pa.Field:
        about = {"shape": json.dumps(self.spec.shape), "dtype": self.spec.dtype.name}
        return pa.field(self.name, self.type, self.sparse, about if self.spec.shape else None)

    def from_arrow(self, table: pa.Table, rows: int) -> Array:
        """`[rows, ...]`: the entries that are not null. It may be read-only."""
        if not self.spec.size or not rows:
            return np.zeros((rows, *self.spec.shape), self.spec.dtype)
        column = table.column(self.name)
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if self.is_blob:
            flat = np.frombuffer(array.buffers()[-1], np.uint8, rows * self.spec.size)
        else:
            flat = _to_numpy(array.flatten() if self.spec.shape else array.drop_null(), self.stored)
        return flat.astype(self.spec.dtype, copy=False).reshape(rows, *self.spec.shape)


class Columns:
    """All the columns of a dataset of that Spec. A tree's columns are a list, in the order of its leaves."""

    def __init__(self, spec: Spec) -> None:
        self._taken: set[str] = set()
        self.worker, self.lane, self.t = map(self._scalar, ("worker", "lane", "t"), ("i4", "i4", "i8"))
        self.episode, self.version = self._scalar("episode", "i8"), self._scalar("policy_version", "i4")
        self.act, self.obs = self._tree("act", spec.act), self._tree("obs", spec.frame)
        self.reward = ParquetColumn(self._unique("reward"), spec.reward)
        self.terminated, self.truncated = (self._scalar(n, "i1") for n in ("is_terminated", "is_truncated"))
        self.info = self._tree("info", spec.info)
        self.init_obs = self._tree("init_obs", spec.frame, sparse=True)
        self.extras = self._tree("extras", spec.extras)
        self.state = self._tree("policy_state", spec.policy_state if spec.state_period else None, sparse=True)
        self.values = [*self.act, *self.info, *self.extras]
        ordered = [
            *(self.worker, self.lane, self.t, self.episode, self.version),
            *(*self.act, *self.obs, self.reward, self.terminated, self.truncated),
            *(*self.info, *self.init_obs, *self.extras, *self.state),
        ]
        self.stored = [column for column in ordered if column.spec.size]
        """The columns that a file has, in its order. An empty array needs none."""
        self.schema = pa.schema([column.field for column in self.stored])
        self.row_bytes = sum(column.spec.nbytes for column in self.stored if not column.sparse) + sum(
            -(-column.spec.nbytes // (spec.state_period or 1)) for column in self.state
        )
        """A row's size in memory, not counting `init_obs`."""

    def describe(self) -> dict[str, str]:
        """Each stored column's dtype and shape, as the manifest lists them."""
        return {column.name: repr(column.spec) for column in self.stored}

    def _scalar(self, name: str, dtype: str) -> ParquetColumn:
        return ParquetColumn(self._unique(name), ArraySpec((), np.dtype(dtype)))

    def _tree(self, root: str, specs: Tree, *, sparse: bool = False) -> list[ParquetColumn]:
        return [
            ParquetColumn(self._unique(".".join((root, *path))), s, sparse) for path, s in tree.items(specs)
        ]

    def _unique(self, name: str) -> str:
        """A name that no column has yet: keys may hold dots, or differ only in case, which SQL ignores."""
        while name.casefold() in self._taken:
            name += "_"
        self._taken.add(name.casefold())
        return name


def _to_numpy(array: pa.Array, dtype: np.dtype[np.generic]) -> Array:
    """A view of the array's buffer, since PyArrow's own `to_numpy` imports pandas where it is installed."""
    data, stop = array.buffers()[1], array.offset + len(array)
    if dtype.kind == "b":
        bits = np.unpackbits(np.frombuffer(data, np.uint8), count=stop, bitorder="little")
        return bits[array.offset :].view(bool)
    return np.frombuffer(data, dtype, stop)[array.offset :]

"""The one wire format: a versioned msgpack header, then raw arrays, each aligned to 64 bytes.

    magic (4 bytes) | version u32 | header length u64 | header | padding | array | padding | array ...

The header holds any msgpack value; an array in it is a reference to its bytes. Nothing is pickled.
"""

from __future__ import annotations

import functools
import math
import re
import struct
from collections.abc import Iterator
from typing import Any

import msgpack
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
"""A NumPy array, of any dtype."""
Buffer = bytes | bytearray | memoryview | Array

VERSION = 1
ALIGNMENT = 64
_MAGIC = b"SSTR"
_PREFIX = struct.Struct("<4sIQ")
_ARRAY = 1
_NUMPY_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
_ML_DTYPE = re.compile(r"bfloat16|float8_\w+")


class DecodeError(ValueError):
    """The bytes are damaged, cut short, or not of a format that this release reads."""


def aligned(n_bytes: int) -> int:
    """The least multiple of ALIGNMENT that holds that many bytes."""
    return -(-n_bytes // ALIGNMENT) * ALIGNMENT


def empty_bytes(n_bytes: int) -> Array:
    """Uninitialised, aligned bytes."""
    raw = np.empty(n_bytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + n_bytes]


@functools.lru_cache(maxsize=64)
def dtype_named(name: str) -> np.dtype[np.generic]:
    """The numeric dtype of that name; anything else is refused."""
    if _NUMPY_DTYPE.fullmatch(name):
        return np.dtype(name)
    if _ML_DTYPE.fullmatch(name):
        import ml_dtypes

        if hasattr(ml_dtypes, name):
            return np.dtype(name)  # a name that NumPy learns from ml_dtypes
    raise ValueError(f"arrays of dtype {name} cannot be sent or stored; use a numeric or boolean dtype")


@functools.lru_cache(maxsize=4096)
def _place(
    dtype: np.dtype[np.generic], shape: tuple[int, ...], after: int
) -> tuple[np.dtype[np.generic], msgpack.ExtType, int, int]:
    """For an array that follows byte `after`: its stored dtype, its header entry, its start and its end."""
    offset = aligned(after)
    reference = msgpack.ExtType(_ARRAY, msgpack.packb((dtype.name, shape, offset)))
    return dtype_named(dtype.name), reference, offset, offset + math.prod(shape) * dtype.itemsize


def _plan(value: object) -> tuple[bytes, list[tuple[int, Array]], int]:
    """The prefix and header, each array with its offset from their end, and the arrays' length."""
    arrays: list[tuple[int, Array]] = []
    end = 0

    def refer(item: object) -> object:
        nonlocal end
        if not isinstance(item, np.ndarray):
            if isinstance(item, np.generic):
                return item.item()
            raise ValueError(f"a {type(item).__name__} cannot be sent or stored; use arrays and plain data")
        dtype, reference, offset, end = _place(item.dtype, item.shape, end)
        arrays.append((offset, item if item.dtype is dtype else item.astype(dtype, copy=False)))
        return reference

    body = msgpack.packb(value, default=refer)
    head = _PREFIX.pack(_MAGIC, VERSION, len(body)) + body
    return head.ljust(aligned(len(head)), b"\0"), arrays, end


def pack(value: object) -> Array:
    """The value as one flat buffer. Each array's bytes are copied once."""
    head, arrays, size = _plan(value)
    out = empty_bytes(len(head) + size)
    out.data[: len(head)] = head
    body, end = out.data[len(head) :], 0
    for offset, array in arrays:
        if end < offset:
            body[end:offset] = bytes(offset - end)
        end = offset + array.nbytes
        np.ndarray(array.shape, array.dtype, body, offset)[...] = array
    return out


def pieces(value: object) -> Iterator[memoryview]:
    """The bytes of `pack(value)` in order, without copying contiguous arrays: for writing to a file."""
    head, arrays, _ = _plan(value)
    yield memoryview(head)
    end = 0
    for offset, array in arrays:
        yield memoryview(bytes(offset - end))
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        end = offset + array.nbytes


def array_bytes(packed: Array) -> Array:
    """The part of a packed value that holds its arrays, with zeros between them."""
    return packed[aligned(_PREFIX.size + _PREFIX.unpack_from(packed.data)[2]) :]


def header(packed: Array) -> tuple[bytes, int]:
    """All of a packed value but its arrays' contents. Two with equal headers differ in nothing else."""
    return packed[: _PREFIX.size + _PREFIX.unpack_from(packed.data)[2]].tobytes(), packed.size


def unpack(buffer: Buffer) -> Any:
    """The packed value, with tuples as lists and arrays as views of `buffer`. Raises only DecodeError."""
    data = np.frombuffer(buffer, np.uint8)
    if data.size < _PREFIX.size or bytes(data[:4]) != _MAGIC:
        raise DecodeError("not stepstream data: it does not start with the format's mark")
    _, version, header_bytes = _PREFIX.unpack(bytes(data[: _PREFIX.size]))
    if version != VERSION:
        raise DecodeError(f"the data has format version {version}; this release reads {VERSION}")
    start = aligned(_PREFIX.size + header_bytes)
    if start > data.size:
        raise DecodeError(f"the data is cut short: {data.size} bytes, with a header of {header_bytes}")

    def resolve(code: int, reference: bytes) -> Array:
        name, shape, offset = msgpack.unpackb(reference)
        if code != _ARRAY or not all(type(n) is int and n >= 0 for n in (*shape, offset)):
            raise ValueError("a malformed array reference")
        dtype = dtype_named(name)
        end = start + offset + math.prod(shape) * dtype.itemsize
        if end > data.size:
            raise ValueError(f"an array ends at byte {end} of {data.size}")
        return data[start + offset : end].view(dtype).reshape(shape)

    try:
        body = data[_PREFIX.size : _PREFIX.size + header_bytes].data
        return msgpack.unpackb(body, ext_hook=resolve, strict_map_key=False)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise DecodeError(f"the data is damaged: {error}") from error

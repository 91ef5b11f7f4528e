"""Encodes NumPy arrays as an ordinary Parquet file, with one data page for each column of a row group.

PyArrow's writer visits every row of a list to learn its length, and that alone costs more than making a
CartPole step. Every list here has one known length, so its levels are a fixed pattern and a page is a few
whole-array operations. PyArrow still compresses, and does all the reading.

The structs and their numbered fields are those of `parquet.thrift`, in Apache's parquet-format.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from stepstream.datasets.format.columns import Columns, ParquetColumn
from stepstream_proto.codec import Array

Struct = dict[int, object]
"""A Thrift struct, by field number. An `int` is an i32, an `np.int64` an i64, and None is left out."""
Piece = bytes | Array
"""Some of a file's bytes."""

_MAGIC = b"PAR1"
_BOOLEAN, _INT32, _INT64, _FLOAT, _DOUBLE, _BYTE_ARRAY, _FIXED_LEN_BYTE_ARRAY = 0, 1, 2, 4, 5, 6, 7
_TYPES = {"b1": _BOOLEAN, "i8": _INT64, "u8": _INT64, "f4": _FLOAT, "f8": _DOUBLE}
_CONVERTED_TYPES = {"list": 3, "u1": 11, "u2": 12, "u4": 13, "u8": 14, "i1": 15, "i2": 16}
_REQUIRED, _OPTIONAL, _REPEATED = 0, 1, 2
_PLAIN, _RLE, _RLE_DICTIONARY, _BYTE_STREAM_SPLIT = 0, 3, 8, 9
_UNCOMPRESSED, _ZSTD, _LZ4_RAW = 0, 6, 7
_CODECS = {_ZSTD: pa.Codec("zstd", 1), _LZ4_RAW: pa.Codec("lz4_raw")}
_DATA_PAGE, _DICTIONARY_PAGE = 0, 2
_MAX_PAGE_BYTES = 2**31 - 1
_SAMPLE_VALUES = 1 << 15
_NOISE_RATIO = 0.86
"""Floats are noise if a sample of them compresses to more than this share of its size."""


class Cells(NamedTuple):
    """One column of a row group."""

    values: Array
    """`[entries, ...]`, or any shape in the same order: an entry for each row that is not null."""
    present: Array | None = None
    """For a sparse column, `bool[rows]`: the rows that are not null."""


class ParquetEncoder:
    """Gives a file's bytes to `write`: each row group's as it is added, and last the footer's."""

    def __init__(self, columns: Columns, write: Callable[[bytes | memoryview], object]) -> None:
        self._columns, self._sink = columns, write
        self._groups: list[Struct] = []
        self._offset = self._rows = 0

    def add(self, rows: int, group: Mapping[str, Cells]) -> None:
        """Writes a row group of that many rows. `group` has the cells of each stored column, by name."""
        if not self._offset:
            self._write(_MAGIC)
        chunks = [self._column_chunk(column, rows, group[column.name]) for column in self._columns.stored]
        uncompressed = np.array([chunk[6] for chunk in chunks]).sum()
        self._groups.append({1: [{2: np.int64(0), 3: c} for c in chunks], 2: uncompressed, 3: np.int64(rows)})
        self._rows += rows

    def finish(self) -> None:
        """Writes the FileMetaData. Its Arrow schema tells PyArrow of fixed sizes, and of arrays' shapes."""
        stored = self._columns.stored
        footer = {
            1: 2,
            2: [{4: "schema", 5: len(stored)}, *(e for column in stored for e in _schema_elements(column))],
            3: np.int64(self._rows),
            4: self._groups,
            5: [{1: "ARROW:schema", 2: base64.b64encode(self._columns.schema.serialize())}],
            6: "stepstream version 1",
            7: [{1: {}}] * len(stored),  # statistics follow each type's own order
        }
        data = _thrift(footer)[1]
        self._write(data, len(data).to_bytes(4, "little"), _MAGIC)

    def _column_chunk(self, column: ParquetColumn, rows: int, cells: Cells) -> Struct:
        """Writes the column's pages, and returns their ColumnMetaData."""
        count, levels = _levels(column, rows, cells.present)
        values = _encode(column, cells.values.astype(column.stored, copy=False))
        start, uncompressed = self._offset, 0
        if values.dictionary is not None:
            header: Struct = {1: _DICTIONARY_PAGE, 7: {1: len(values.dictionary), 2: _PLAIN}}
            uncompressed += self._page(header, [values.dictionary], values.codec)
        data_start, header = (
            self._offset,
            {1: _DATA_PAGE, 5: {1: count, 2: values.encoding, 3: _RLE, 4: _RLE}},
        )
        uncompressed += self._page(header, [levels, *values.pieces], values.codec)
        return {
            1: _physical_type(column),
            2: sorted({_PLAIN, _RLE, values.encoding}),
            3: [column.name, "list", "element"] if column.is_list else [column.name],
            4: values.codec,
            5: np.int64(count),
            6: np.int64(uncompressed),
            7: np.int64(self._offset - start),
            9: np.int64(data_start),
            11: None if values.dictionary is None else np.int64(start),
            12: None if column.is_list or column.sparse else values.statistics,
        }

    def _page(self, header: Struct, pieces: list[Piece], codec: int) -> int:
        """Writes a PageHeader and its page. Returns their size before compression."""
        body: list[Array] = [np.frombuffer(piece, np.uint8) for piece in pieces]
        if (size := sum(map(len, body))) > _MAX_PAGE_BYTES:
            raise ValueError(f"a Parquet page cannot hold {size:,} bytes; lower workers.envs")
        if codec != _UNCOMPRESSED:
            whole = np.concatenate(body) if size > len(body[-1]) else body[-1]
            body = [np.frombuffer(_CODECS[codec].compress(whole), np.uint8)]
        crc = 0
        for piece in body:
            crc = zlib.crc32(piece.data, crc)
        signed_crc = crc - (crc >> 31 << 32)
        encoded = _thrift(header | {2: size, 3: sum(map(len, body)), 4: signed_crc})[1]
        self._write(encoded, *(piece.data for piece in body))
        return len(encoded) + size

    def _write(self, *pieces: bytes | memoryview) -> None:
        for piece in pieces:
            self._sink(piece)
            self._offset += len(piece)


class _Values(NamedTuple):
    """A page's values, encoded but not yet compressed."""

    encoding: int
    pieces: list[Piece]
    codec: int = _ZSTD
    dictionary: Array | None = None
    statistics: Struct | None = None


def _encode(column: ParquetColumn, values: Array) -> _Values:
    if values.size and values.dtype.kind in "iu" and not column.is_blob:
        return _encode_integers(values)
    flat = np.ascontiguousarray(values).reshape(-1)
    if not flat.size or (column.is_blob and not column.sparse):
        return _Values(_PLAIN, [flat])
    if column.is_blob:  # each has its length before it
        blobs = flat.reshape(-1, column.spec.size)
        lengths = np.full((len(blobs), 1), column.spec.size, np.uint32).view(np.uint8)
        return _Values(_PLAIN, [np.hstack([lengths, blobs])])
    if flat.dtype == bool:
        return _Values(_PLAIN, [np.packbits(flat, bitorder="little")])
    bits = flat.view(f"u{flat.itemsize}")
    if bits[0] == bits[-1] and (bits == bits[0]).all():
        return _encode_integers(bits)._replace(statistics=None)
    # Compressing noise would take longer than all the rest of a file. A sparse column's levels do shrink.
    sample = _split_bytes(flat[:_SAMPLE_VALUES])
    if len(_CODECS[_LZ4_RAW].compress(sample)) > _NOISE_RATIO * sample.size:
        return _Values(_PLAIN, [flat], _LZ4_RAW if column.sparse else _UNCOMPRESSED)
    return _Values(_BYTE_STREAM_SPLIT, [_split_bytes(flat)])


def _encode_integers(values: Array) -> _Values:
    """A page of integers. A small range is its own dictionary, so that no value need be looked up."""
    physical, n = np.dtype(f"{values.dtype.kind}{max(4, values.itemsize)}"), values.size
    distinct = values[tuple(slice(None if stride else 1) for stride in values.strides)]  # if broadcast
    low, high = distinct.min(), distinct.max()
    statistics: Struct = {
        3: np.int64(0),
        5: high.astype(physical).tobytes(),
        6: low.astype(physical).tobytes(),
    }
    count = int(high) - int(low) + 1
    if count > min(1 << 16, n // 8):
        return _Values(_PLAIN, [np.ascontiguousarray(values, physical)], statistics=statistics)
    bits = 1 if count <= 2 else 8 if count <= 256 else 16
    indexes: Array = np.zeros(n + -n % 8, np.uint16 if bits == 16 else np.uint8)
    # Both terms wrap around alike, so their difference is right.
    indexes[:n].reshape(values.shape)[...] = distinct.astype(indexes.dtype) - low.astype(indexes.dtype)
    packed = np.packbits(indexes, bitorder="little") if bits == 1 else indexes
    pieces: list[Piece] = [bytes([bits]) + _packed_run_header(n), packed]
    return _Values(_RLE_DICTIONARY, pieces, _ZSTD, np.arange(count, dtype=physical) + low, statistics)


def _split_bytes(floats: Array) -> Array:
    """Every float's first byte, then every float's second, and so on."""
    return floats.view(np.uint8).reshape(len(floats), floats.itemsize).T.copy().reshape(-1)


def _levels(column: ParquetColumn, rows: int, present: Array | None) -> tuple[int, bytes]:
    """How many values and nulls a page has, and the levels that say where its lists and nulls are.

    A repetition level is 0 where a row begins, and 1 within its list. A definition level is 0 at a null.
    """
    size, runs = column.spec.size, []
    if not column.is_list:
        count = rows
        if present is not None:
            runs = [_packed_run(count, present)]
    elif present is None:
        count = rows * size
        eight_rows = np.packbits(np.arange(8 * size) % size != 0, bitorder="little").tobytes()
        repetition = (eight_rows * -(-rows // 8))[: -(-count // 8)]
        runs = [_packed_run_header(count) + repetition, _varint(count << 1) + b"\1"]
    else:
        filled = np.flatnonzero(present)
        count = rows + len(filled) * (size - 1)
        places = (filled + np.arange(len(filled)) * (size - 1))[:, None] + np.arange(size)
        is_within, two_bits = np.zeros(count, bool), np.zeros((count, 2), bool)
        is_within[places[:, 1:]] = two_bits[places, 1] = True  # an element's definition level is 2
        runs = [_packed_run(count, is_within), _packed_run(count, two_bits)]
    return count, b"".join(len(run).to_bytes(4, "little") + run for run in runs)


def _packed_run(count: int, bits: Array) -> bytes:
    """A run of `count` levels, from `bool[count]` or `bool[count, bits a level]`."""
    nbytes = -(-count // 8) * bits[0].size
    return _packed_run_header(count) + np.packbits(bits, bitorder="little").tobytes().ljust(nbytes, b"\0")


def _packed_run_header(count: int) -> bytes:
    """Opens a bit-packed run, which holds whole groups of 8 values."""
    return _varint(-(-count // 8) << 1 | 1)


def _physical_type(column: ParquetColumn) -> int:
    if column.is_blob:
        return _BYTE_ARRAY if column.sparse else _FIXED_LEN_BYTE_ARRAY
    return _TYPES.get(column.stored.str[1:], _INT32)


def _schema_elements(column: ParquetColumn) -> list[Struct]:
    top: Struct = {3: _OPTIONAL if column.sparse else _REQUIRED, 4: column.name}
    if column.is_blob:
        return [top | {1: _physical_type(column), 2: None if column.sparse else column.spec.size}]
    leaf: Struct = {1: _physical_type(column), 6: _CONVERTED_TYPES.get(column.stored.str[1:])}
    if not column.is_list:
        return [top | leaf]
    return [
        top | {5: 1, 6: _CONVERTED_TYPES["list"]},
        {3: _REPEATED, 4: "list", 5: 1},
        leaf | {3: _REQUIRED, 4: "element"},
    ]


def _thrift(value: object) -> tuple[int, bytes]:
    """A value's type code and bytes in Thrift's compact protocol."""
    if isinstance(value, int):
        return 5, _varint(value << 1 ^ value >> 63)
    if isinstance(value, np.integer):
        return 6, _thrift(int(value))[1]
    if isinstance(value, str | bytes):
        data = value.encode() if isinstance(value, str) else value
        return 8, _varint(len(data)) + data
    if isinstance(value, list):
        kinds, items = zip(*map(_thrift, value), strict=True)
        size = _varint(len(items)) if len(items) >= 15 else b""
        return 9, bytes([min(len(items), 15) << 4 | kinds[0]]) + size + b"".join(items)
    assert isinstance(value, dict)
    data, last = b"", 0
    for number in sorted(value):
        if value[number] is not None:
            kind, field = _thrift(value[number])
            data, last = data + bytes([number - last << 4 | kind]) + field, number
    return 12, data + b"\0"


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)

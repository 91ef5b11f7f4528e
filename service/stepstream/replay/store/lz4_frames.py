"""Packs frames with LZ4, and unpacks them.

Each frame is one LZ4 block of its own, so any frame can be read without another. A *reference* to one is two
int64: its offset among the packed bytes, and its size there. A size of 0 stands for a frame of zeros, and the
frame's own size for one that is stored as it is.

A frame unpacks in under a microsecond. A call for each would cost as much again, and then wait for the GIL.
So a run of blocks is laid out as one *stream*, in what LZ4 calls its frame format, for one call to unpack.
That call does not say where each block's bytes end, and a torn block of the wrong length would shift its
sound neighbours. So a *seal* follows each: eight uncompressed bytes that must come out in their place.
"""

from __future__ import annotations

import random

import lz4.block
import numpy as np
import pyarrow as pa

from stepstream.support import native
from stepstream.support.native import CACHE_LINE, inlined, kernel
from stepstream_proto.codec import Array

_FRAMES_AHEAD, _PREFETCH_BYTES = 8, 32 * CACHE_LINE
_NOT_FOUND = -1
_HEADERS = {
    64 << 10: bytes.fromhex("04224d18 60 40 82"),
    256 << 10: bytes.fromhex("04224d18 60 50 fb"),
    1 << 20: bytes.fromhex("04224d18 60 60 51"),
}
"""By a stream's largest block: the magic number, "independent blocks", that size, and a checksum of those."""
_RUN_BYTES = 2 * max(_HEADERS)
"""What one call unpacks, which the cache holds. A frame that no header allows thus makes a run by itself."""
_SIZE_BYTES, _SEAL_BYTES, _STORED = 4, 8, 1 << 31
_STREAMS = pa.Codec("lz4")  # unlike `lz4.frame`, it does not copy its result
_seals = random.Random()


def pack(frames: Array, limit: int) -> tuple[Array, Array]:
    """The rows of `uint8[n, bytes]`, end to end, and their sizes. One that would pass `limit` is copied."""
    blocks = [lz4.block.compress(frame, store_size=False) for frame in frames]
    kept = [block if len(block) <= limit else frames[i] for i, block in enumerate(blocks)]
    return np.frombuffer(bytearray().join(kept), np.uint8), np.fromiter(map(len, kept), np.int64, len(kept))


def unpack(packed: Array, references: Array, targets: Array, nbytes: int, recent: int = 1) -> bool:
    """Writes the frame that each reference names to its target. Both are addresses, and may be the same.

    A frame that is among the `recent` last is not unpacked again. It is safe on any references and any bytes,
    as a torn read may bring, and returns whether all made sense. Those that do are written all the same.
    """
    blocks, copies, is_sound = _plan(packed.ctypes.data, len(packed), references, targets, nbytes, recent)
    count = max(_RUN_BYTES // nbytes, 1)
    for first in range(0, len(blocks), count):
        run = blocks[first : first + count]
        if len(run) == 1 or not _unpack_together(packed, run, copies, nbytes):
            for block in run:
                is_sound &= _unpack_alone(packed, block, copies, nbytes)
    return is_sound


def _unpack_together(packed: Array, blocks: Array, copies: Array, nbytes: int) -> bool:
    """Writes all of the blocks' frames; or none, if one is unsound."""
    largest = min(size for size in _HEADERS if size >= nbytes)
    seal = _seals.getrandbits(62)  # new each time, since memory that is not written may hold the last
    stream = _stream(np.frombuffer(_HEADERS[largest], np.uint8), packed.ctypes.data, blocks, seal)
    room = len(blocks) * (nbytes + _SEAL_BYTES) + largest  # with less to spare, LZ4 goes through a buffer
    try:
        frames = _STREAMS.decompress(stream, room)
    except OSError:
        return False
    seals = np.ndarray(len(blocks), np.int64, frames, nbytes, (nbytes + _SEAL_BYTES,))
    if is_sealed := bool((seals == np.arange(seal, seal + len(blocks))).all()):
        _deliver(frames.address, blocks, copies, nbytes)
    return is_sealed


def _unpack_alone(packed: Array, block: Array, copies: Array, nbytes: int) -> bool:
    at, size, _ = block
    still = packed[at : at + size].tobytes()  # LZ4 needs bytes that hold still
    try:
        frame = np.frombuffer(lz4.block.decompress(still, uncompressed_size=nbytes), np.uint8)
    except lz4.block.LZ4BlockError:
        return False
    if is_whole := len(frame) == nbytes:
        _deliver(frame.ctypes.data, block[None], copies, nbytes)
    return is_whole


@inlined
def _find(seen: Array, at: int, size: int) -> int:
    """The row of `seen` that begins with that reference, or _NOT_FOUND."""
    for row in range(len(seen)):
        if seen[row, 0] == at and seen[row, 1] == size:
            return row
    return _NOT_FOUND


@kernel
def _plan(
    packed: int, end: int, references: Array, targets: Array, nbytes: int, recent: int
) -> tuple[Array, Array, bool]:
    """Writes the frames that are not compressed, lists the others, and says if all references made sense.

    A row of `blocks` is a reference, then its last row of `copies`. That is a target, then the row before.
    """
    blocks, copies = np.empty((len(targets), 3), np.int64), np.empty((len(targets), 2), np.int64)
    n, is_sound = 0, True
    for i in range(len(targets)):
        if i + native.AHEAD < len(targets):
            native.prefetch(references[i + native.AHEAD])
        at, size = native.load_i64(references[i]), native.load_i64(references[i] + 8)
        if not (0 <= size <= nbytes and 0 <= at <= end - size):
            is_sound = False
        elif size == 0:
            native.zero(targets[i], nbytes)
        elif size == nbytes:
            native.copy(targets[i], packed + at, nbytes)
        else:
            oldest = max(n - recent, 0)
            found = _find(blocks[oldest:n], at, size)
            row = n if found == _NOT_FOUND else oldest + found
            if row == n:
                blocks[n, 0], blocks[n, 1], blocks[n, 2] = at, size, _NOT_FOUND
                n += 1
            copies[i, 0], copies[i, 1] = targets[i], blocks[row, 2]
            blocks[row, 2] = i
    native.drain()
    return blocks[:n], copies, is_sound


@kernel
def _stream(header: Array, packed: int, blocks: Array, seal: int) -> Array:
    """The header; each block and each seal, after its size; and a size of 0. The seals count up."""
    between = 2 * _SIZE_BYTES + _SEAL_BYTES
    stream = np.empty(len(header) + blocks[:, 1].sum() + len(blocks) * between + _SIZE_BYTES, np.uint8)
    native.memcpy(native.address_of(stream), native.address_of(header), len(header))
    to = native.address_of(stream) + len(header)
    for i in range(len(blocks)):
        if i + _FRAMES_AHEAD < len(blocks):
            at, size = blocks[i + _FRAMES_AHEAD, 0], blocks[i + _FRAMES_AHEAD, 1]
            for offset in range(0, min(size + CACHE_LINE, _PREFETCH_BYTES), CACHE_LINE):
                native.prefetch(packed + at + offset)
        at, size = blocks[i, 0], blocks[i, 1]
        native.store_i32(to, size)
        native.memcpy(to + _SIZE_BYTES, packed + at, size)
        to += size + between
        native.store_i32(to - _SEAL_BYTES - _SIZE_BYTES, _STORED | _SEAL_BYTES)
        native.store_i64(to - _SEAL_BYTES, seal + i)
    native.store_i32(to, 0)
    return stream


@kernel
def _deliver(frames: int, blocks: Array, copies: Array, nbytes: int) -> None:
    """Copies the blocks' unpacked frames, which lie a seal apart, to their targets."""
    for i in range(len(blocks)):
        row = blocks[i, 2]
        while row != _NOT_FOUND:
            native.copy(copies[row, 0], frames + i * (nbytes + _SEAL_BYTES), nbytes)
            row = copies[row, 1]
    native.drain()


@kernel
def collect(packed: int, references: Array, recent: int, to: int) -> int:
    """Copies the frames that the references name to the address `to`, and makes them name the copies.

    A frame that is among the `recent` last is copied once. Returns the bytes used.
    """
    seen, oldest, used = np.zeros((recent, 3), np.int64), 0, 0
    for i in range(len(references)):
        if i + _FRAMES_AHEAD < len(references):
            native.prefetch(packed + native.load_i64(references[i + _FRAMES_AHEAD]))
        at, size = native.load_i64(references[i]), native.load_i64(references[i] + 8)
        row = _find(seen, at, size)
        if size and row == _NOT_FOUND:
            row, oldest = oldest, (oldest + 1) % recent
            seen[row, 0], seen[row, 1], seen[row, 2] = at, size, used
            native.memcpy(to + used, packed + at, size)
            used += size
        native.store_i64(references[i], seen[row, 2] if size else 0)
    return used

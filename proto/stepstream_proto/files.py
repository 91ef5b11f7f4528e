"""Files that appear whole or not at all, and that carry a version and a checksum.

A file is written under another name, flushed to the disk and then renamed, so a crash leaves the old file or
the new one. Its content is one value in the wire format (`codec`). Reading checks the CRC-32 first, so damage
is an error and never a wrong value.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import os
import secrets
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stepstream_proto import codec
from stepstream_proto.codec import Array, DecodeError

PathLike = str | os.PathLike[str]
_CRC_BYTES = 4


class VersionError(DecodeError):
    """The file is of a format version that this release does not read."""


@dataclasses.dataclass(frozen=True)
class FileFormat(abc.ABC):
    """One kind of file: a dict of arrays and plain data, with `version` stored under `version_key`."""

    version_key: str
    version: int
    earlier: tuple[int, ...] = ()
    """Other versions that it reads."""

    @abc.abstractmethod
    def encode(self, content: Mapping[str, object]) -> Iterator[memoryview]:
        """The file's bytes, in pieces."""

    @abc.abstractmethod
    def decode(self, data: Array) -> dict[str, Any]:
        """The content of a file's bytes (`uint8[n]`), with arrays as views. Raises only DecodeError."""

    def write(self, path: PathLike, content: Mapping[str, object]) -> None:
        """Writes the file, whole or not at all."""
        write_atomically(path, self.encode(content))

    def _of_this_version(self, value: object) -> dict[str, Any]:
        if not isinstance(value, dict) or type(version := value.get(self.version_key)) is not int:
            raise DecodeError(f"it has no {self.version_key}, so it is another kind of file")
        if version not in (self.version, *self.earlier):
            raise VersionError(f"its format version is {version}; this release reads {self.version}")
        return value


class EnvelopeFormat(FileFormat):
    """A file of packed content in an envelope with its version and CRC-32: weights and sidecars."""

    def encode(self, content: Mapping[str, object]) -> Iterator[memoryview]:
        body = codec.pack(content)
        return codec.pieces({self.version_key: self.version, "crc32": zlib.crc32(body.data), "body": body})

    def decode(self, data: Array) -> dict[str, Any]:
        match self._of_this_version(codec.unpack(data)):
            case {"crc32": int(crc), "body": np.ndarray(ndim=1) as body}:
                if zlib.crc32(body.view(np.uint8).data) != crc:
                    raise DecodeError("its checksum does not match")
                if isinstance(content := codec.unpack(body), dict):
                    return content
        raise DecodeError("it has no content")


class TrailerFormat(FileFormat):
    """A file of the content and its version, then their CRC-32: checkpoints. No array is copied."""

    def encode(self, content: Mapping[str, object]) -> Iterator[memoryview]:
        crc = 0
        for piece in codec.pieces({self.version_key: self.version, **content}):
            crc = zlib.crc32(piece, crc)
            yield piece
        yield memoryview(crc.to_bytes(_CRC_BYTES, "little"))

    def decode(self, data: Array) -> dict[str, Any]:
        body, trailer = data[:-_CRC_BYTES], data[-_CRC_BYTES:]
        if zlib.crc32(body.data).to_bytes(_CRC_BYTES, "little") != trailer.tobytes():
            raise DecodeError("its checksum does not match")
        return self._of_this_version(codec.unpack(body))


def write_atomically(path: PathLike, pieces: Iterable[bytes | memoryview]) -> None:
    """Writes a local file, and its folder if need be. Once this returns, the file survives a power cut."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(target.parent)


def sync_folder(folder: PathLike) -> None:
    """Makes a rename in the folder survive a power cut, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

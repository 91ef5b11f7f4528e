"""Checkpoints on disk.

    DIR/ckpt-00000007/shard-0.bin ...   each shard's snapshot
    DIR/ckpt-00000007/service.bin       config and weights; written last, so it marks a whole checkpoint

Each file is one value in the wire format (`stepstream_proto.codec`), then the CRC-32 of those bytes.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stepstream import folders
from stepstream.errors import ConfigError
from stepstream_proto import codec
from stepstream_proto.codec import DecodeError

VERSION = 1
SERVICE_FILE = "service.bin"
_FOLDER = re.compile(r"ckpt-([0-9]{8})")
_FIXED = re.compile(
    r"seed|(env|frame_stack)\..*|policy\.(id|kwargs.*)|workers\.(count|envs|unroll)"
    r"|replay\.(mode|capacity|shards|sampler|alpha|n_step|sequence.*)"
)
"""The settings that give stored steps, priorities and resume states their meaning."""

log = logging.getLogger("stepstream")


def write_file(path: Path, content: Mapping[str, Any]) -> None:
    """The file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, crc = path.with_suffix(f".{os.getpid()}.partial"), 0
    try:
        with open(partial, "wb") as file:
            for piece in codec.pieces({"checkpoint_version": VERSION, **content}):
                crc = zlib.crc32(piece, crc)
                file.write(piece)
            file.write(crc.to_bytes(4, "little"))
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    folders.sync(path.parent)


def read_file(path: Path) -> dict[str, Any]:
    """Arrays are views of the mapped file. Damage is a DecodeError, and a later format a ConfigError."""
    try:
        data = np.memmap(path, np.uint8, "r")
    except (FileNotFoundError, ValueError):
        raise DecodeError(f"{path} is missing or empty") from None
    if zlib.crc32(data[:-4].data).to_bytes(4, "little") != data[-4:].tobytes():
        raise DecodeError(f"{path} does not match its checksum")
    content = codec.unpack(data[:-4])
    if not isinstance(content, dict) or type(version := content.get("checkpoint_version")) is not int:
        raise DecodeError(f"{path} is not a checkpoint")
    if version != VERSION:
        raise ConfigError(
            f"{path} has format version {version}, and this release reads {VERSION}; upgrade it"
        )
    return content


class Checkpoints:
    """The numbered checkpoints in one folder."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)

    def path(self, number: int) -> Path:
        return self.folder / f"ckpt-{number:08d}"

    def shard_file(self, number: int, index: int) -> Path:
        return self.path(number) / f"shard-{index}.bin"

    def numbers(self) -> list[int]:
        """Newest first, finished or not."""
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        return sorted((int(found[1]) for name in names if (found := _FOLDER.fullmatch(name))), reverse=True)

    def finished(self) -> list[int]:
        return [number for number in self.numbers() if (self.path(number) / SERVICE_FILE).exists()]

    def prune(self, keep: int) -> None:
        """Removes unfinished checkpoints too, so call it while none is being written."""
        kept = self.finished()[:keep]
        for number in self.numbers():
            if number not in kept:
                (self.path(number) / SERVICE_FILE).unlink(missing_ok=True)
                shutil.rmtree(self.path(number), ignore_errors=True)

    def claimed(self) -> contextlib.AbstractContextManager[None]:
        """Makes the folder, and keeps other services out of it until the block or this process ends."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = os.open(self.folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise ConfigError(f"checkpoint.dir={self.folder} cannot be written: {error.strerror}") from None
        in_use = f"checkpoint.dir={self.folder} is in use by another service; give each its own folder"
        return folders.exclusive(lock, self.folder, in_use)

    def prepare(self, config: Mapping[str, Any], *, resume: bool) -> int | None:
        """Before a service starts: the checkpoint to resume from, which is then the newest in the folder.

        A damaged one is renamed, never removed. With none at all, a resumed service starts afresh.
        """
        found = self.finished()
        if found and not resume:
            raise ConfigError(
                f"checkpoint.dir={self.folder} already holds checkpoints; carry on from them with --resume "
                "(resume=True), or choose another folder"
            )
        for number in self.numbers():
            if number > max(found, default=0):
                log.warning("%s lacks %s, so it is unfinished and will go", self.path(number), SERVICE_FILE)
        damaged: dict[int, DecodeError] = {}
        for number in found:
            try:
                self._verify(number, config)
            except DecodeError as error:
                damaged[number] = error
                continue
            for bad, why in damaged.items():
                aside = self.path(bad).with_name(f"{self.path(bad).name}.damaged-{os.urandom(2).hex()}")
                self.path(bad).rename(aside)
                log.warning("%s; moved it to %s, and falling back to checkpoint %d", why, aside.name, number)
            return number
        if damaged:
            reasons = "; ".join(map(str, damaged.values()))
            raise ConfigError(
                f"every checkpoint in {self.folder} is damaged: {reasons}. Move them away to start afresh"
            )
        return None

    def _verify(self, number: int, config: Mapping[str, Any]) -> None:
        saved = read_file(self.path(number) / SERVICE_FILE).get("config")
        if not isinstance(saved, dict):
            raise DecodeError(f"{self.path(number) / SERVICE_FILE} holds no config")
        before, now = dict(_settings(saved)), dict(_settings(config))
        # A key that only one side has is new in this release, unless it is one of the user's own.
        keys = [k for k in before | now if (k in before and k in now) or "kwargs" in k or "sequence" in k]
        changed = [f"{k}={now.get(k)!r} (was {before.get(k)!r})" for k in keys if before.get(k) != now.get(k)]
        if changed:
            raise ConfigError(
                f"{self.path(number)} was saved with other settings: {', '.join(changed)}; set them back, "
                "or choose another checkpoint.dir"
            )
        for index in range(config["replay"]["shards"]):
            read_file(self.shard_file(number, index))


def _settings(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{key}.")
        elif _FIXED.fullmatch(name := f"{prefix}{key}"):
            yield name, _without_folders(value)


def _without_folders(value: Any) -> Any:
    """Each Ray job unpacks the user's files in a folder of its own."""
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    return os.path.basename(value) if isinstance(value, str) and ".py:" in value else value

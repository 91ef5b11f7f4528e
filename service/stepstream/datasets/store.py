"""A dataset's folder, on a disk or in an object store. A file appears in it whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
from pyarrow import fs

from stepstream import folders
from stepstream.errors import ConfigError
from stepstream.redaction import public_url

Location = str | os.PathLike[str]

DRAFT_PREFIX = "_draft-"
"""Parquet readers pass over names that start with an underscore, and no draft's name ends in `.parquet`."""
_BLOCK_BYTES = 1 << 22


class Store:
    """Making one touches nothing."""

    def __init__(self, location: Location) -> None:
        text = os.fspath(location)
        if not text:
            raise ValueError("the dataset's path is empty; give a folder or a URL such as s3://bucket/name")
        if "://" in text:
            self.location = text
            self.label = public_url(text)
            """For messages: without credentials."""
            try:
                self._fs, root = fs.FileSystem.from_uri(text)
            except (pa.ArrowException, OSError, ImportError) as error:
                why = str(error).replace(text, self.label)
                raise ValueError(
                    f"cannot use {self.label} ({why}); give a folder, or a URL such as s3://bucket/name"
                ) from None
        else:
            self.location = self.label = root = os.path.abspath(os.path.expanduser(text))
            self._fs = fs.LocalFileSystem()
        self._root: str = root.rstrip("/") or "/"
        self.is_local: bool = self._fs.type_name == "local"

    def path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def sizes(self) -> dict[str, int]:
        """Each entry's name and bytes. A folder that does not exist is empty."""
        if not self.is_local:
            entries = self._fs.get_file_info(fs.FileSelector(self._root, allow_not_found=True))
            return {entry.base_name: entry.size or 0 for entry in entries}
        sizes = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self._root) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):  # a draft that has just been published
                    sizes[entry.name] = entry.stat().st_size
        return sizes

    def has(self, name: str) -> bool:
        return bool(self._fs.get_file_info(self.path(name)).type != fs.FileType.NotFound)

    def open(self, name: str) -> Any:
        return self._fs.open_input_file(self.path(name))

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return bytes(file.read())

    def sha256(self, name: str) -> str:
        digest = hashlib.sha256()
        with self.open(name) as file:
            while block := file.read_buffer(_BLOCK_BYTES):
                digest.update(block)
        return digest.hexdigest()

    def write(self, name: str, pieces: Iterable[bytes | memoryview], owner: str) -> None:
        draft = Draft(self, owner)
        try:
            for piece in pieces:
                draft.write(piece)
            draft.finish()
            draft.publish(name)
        except BaseException:
            draft.discard()
            raise

    def remove(self, name: str) -> None:
        """As far as it can: what is left behind is a draft, which harms nothing."""
        with contextlib.suppress(OSError):
            self._fs.delete_file(self.path(name))

    def remove_drafts(self, owner: str | None = None) -> None:
        prefix = DRAFT_PREFIX if owner is None else f"{DRAFT_PREFIX}{owner}-"
        with contextlib.suppress(OSError):
            for name in self.sizes():
                if name.startswith(prefix):
                    self.remove(name)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder, and keeps other collections out where it can be locked. Death ends the claim."""
        if not self.is_local:
            yield
            return
        is_new = not os.path.isdir(self._root)
        try:
            os.makedirs(self._root, exist_ok=True)
            folder = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            why = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise ConfigError(f"cannot use {self.label} as a folder: {why}; choose another --out") from None
        in_use = f"another collection is writing to {self.label}; stop it, or choose another --out"
        with folders.exclusive(folder, self.label, in_use):
            try:
                yield
            finally:
                if is_new:
                    with contextlib.suppress(OSError):
                        os.rmdir(self._root)  # only if it is still empty

    def write_error(self, error: OSError) -> OSError:
        """The same error, saying where it happened and what to do."""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            why, fix = f"the disk is full ({os.strerror(error.errno)})", "free some space"
        else:
            why, fix = str(error), "fix that"
        explained = OSError(
            f"cannot write to {self.label}: {why}. Finished parts are kept; {fix}, then run again with "
            "--resume"
        )
        explained.errno = error.errno
        return explained

    def _create(self, name: str) -> Any:
        if self.is_local:
            return open(self.path(name), "xb", buffering=1 << 16)
        return self._fs.open_output_stream(self.path(name), compression=None)

    def _rename(self, old: str, new: str) -> None:
        self._fs.move(self.path(old), self.path(new))
        if self.is_local:
            folders.sync(self._root)


class Draft:
    """A file being written under a name that no reader looks for. It counts and hashes what it is given."""

    closed = False
    """For PyArrow, which takes this for a file."""

    def __init__(self, store: Store, owner: str) -> None:
        self._store, self.name = store, f"{DRAFT_PREFIX}{owner}-{secrets.token_hex(8)}"
        self._file, self._digest = store._create(self.name), hashlib.sha256()
        self.nbytes = 0

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()

    def write(self, data: Any) -> int:
        if self._file is not None:  # Parquet's writer adds a footer even to a file that was given up
            self._file.write(data)
            self._digest.update(data)
            self.nbytes += len(data)
        return len(data)

    def finish(self) -> None:
        """Returns once the bytes would survive a power cut."""
        self._file.flush()
        if self._store.is_local:
            os.fsync(self._file.fileno())
            if hasattr(os, "posix_fadvise"):  # so that the next part reuses these pages, and evicts no others
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._file.close()

    def publish(self, name: str) -> None:
        self._store._rename(self.name, name)

    def discard(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):
                file.close()
            self._store.remove(self.name)

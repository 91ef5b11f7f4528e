"""A dataset's folder, on a disk or in an object store. A file appears in it whole or not at all.

An object store or a network file system fails now and then for a moment. Each operation here is therefore
safe to repeat, and is repeated after such an error, for up to RETRY_FOR_S.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import itertools
import os
import re
import secrets
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from tempfile import SpooledTemporaryFile
from typing import IO, TypeVar

import pyarrow as pa
from pyarrow import fs

from stepstream.errors import ConfigError, WriteFailed
from stepstream.support import locks
from stepstream.support.logs import log
from stepstream.support.redaction import public_url
from stepstream.support.waiting import Deadline, retry
from stepstream_proto.files import sync_folder

T = TypeVar("T")
Location = str | os.PathLike[str]

DRAFT_PREFIX = "_draft-"
"""Starts the name of each file being written. Parquet readers pass over names that start with `_`."""
RETRY_FOR_S = 120.0
_LONGEST_PAUSE_S = 5.0
_GCS_RETRY_S = 5
"""How long Google's client repeats a request itself, in silence. Its own default is 15 minutes."""
_BLOCK_BYTES = 4 << 20
_UPLOAD_BYTES = 64 << 20
"""The most of a file that waits in memory: for its end, and then for the network."""

# A network file system reports a server that does not answer as EIO, and one that restarted as ESTALE.
_TRANSIENT_ERRNOS = {
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.ETIMEDOUT, errno.ENOTCONN),
    *(errno.ECONNRESET, errno.ECONNABORTED, errno.ECONNREFUSED, errno.EHOSTDOWN, errno.EHOSTUNREACH),
    *(errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH),
}
# PyArrow raises a plain OSError for the errors of S3 and GCS, and gives their kind only in its text.
_UNREACHABLE = "AWS Error NETWORK_CONNECTION"
_TRANSIENT_TEXT = re.compile(
    rf"{_UNREACHABLE}|AWS Error (INTERNAL_FAILURE|SERVICE_UNAVAILABLE|SLOW_DOWN|THROTTLING|REQUEST_TIMEOUT"
    r"|NO_SUCH_UPLOAD|UNKNOWN \(HTTP status (408|429|500|502|503|504)\))"
    r"|google::cloud::Status\((UNAVAILABLE|DEADLINE_EXCEEDED|INTERNAL|RESOURCE_EXHAUSTED)"
)


def is_transient(error: BaseException) -> bool:
    """Whether trying again may succeed: not so for a full disk, a refusal, or a missing file or bucket."""
    return isinstance(error, OSError) and (
        error.errno in _TRANSIENT_ERRNOS or _TRANSIENT_TEXT.search(str(error)) is not None
    )


def _with_few_retries(url: str) -> str:
    """The URL, with a limit on the retries of Google's client unless it sets one."""
    parts = urllib.parse.urlsplit(url)
    if parts.scheme not in ("gs", "gcs") or "retry_limit_seconds" in urllib.parse.parse_qs(parts.query):
        return url
    return parts._replace(query=f"{parts.query}&retry_limit_seconds={_GCS_RETRY_S}".lstrip("&")).geturl()


class Store:
    """The folder at a path or URL. It need not exist: `claimed` makes it."""

    def __init__(self, location: Location) -> None:
        text = os.fspath(location)
        if not text:
            raise ValueError("the dataset's path is empty; give a folder or a URL such as s3://bucket/name")
        if "://" in text:
            self.location = text
            self.label = public_url(text)
            """The location as messages show it, without credentials."""
            try:
                self._fs, root = fs.FileSystem.from_uri(_with_few_retries(text))
            except (pa.ArrowException, OSError, ImportError) as error:
                why = str(error).replace(_with_few_retries(text), self.label)
                raise ValueError(
                    f"cannot use {self.label} ({why}); give a folder, or a URL such as s3://bucket/name"
                ) from None
        else:
            self.location = self.label = root = os.path.abspath(os.path.expanduser(text))
            self._fs = fs.LocalFileSystem()
        self._root: str = root.rstrip("/") or "/"
        self.is_local: bool = self._fs.type_name == "local"
        self._has_answered = False
        self.marker: str | None = None
        """The file by which this process has marked the folder as its own. The next writer removes it."""

    def path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def retrying(self, what: str, attempt: Callable[[], T]) -> T:
        """The result of `attempt`, repeated after each transient error. In the end it raises the last."""
        deadline, failures = Deadline(RETRY_FOR_S, what), itertools.count()

        def again(error: Exception) -> bool:
            # A server that has never been reached more likely has a mistyped address than a bad moment.
            if not is_transient(error) or (_UNREACHABLE in str(error) and not self._has_answered):
                return False
            if next(failures) == 0:
                log.warning(
                    "cannot %s in %s (%s); trying again for up to %g s", what, self.label, error, RETRY_FOR_S
                )
            return deadline.left > 0

        result = retry(attempt, again, longest_pause_s=_LONGEST_PAUSE_S)
        self._has_answered = True
        return result

    def sizes(self) -> dict[str, int]:
        """Each entry's name and bytes. A folder that does not exist is empty."""
        return self.retrying("list the files", self._list)

    def names(self) -> list[str]:
        """The entries that make a folder not empty, in order."""
        return sorted(n for n in self.sizes() if not n.startswith(DRAFT_PREFIX) and n != "lost+found")

    def has(self, name: str) -> bool:
        return self.retrying(f"look for {name}", lambda: self._exists(name))

    def reading(self, name: str, read: Callable[[pa.NativeFile], T]) -> T:
        """What `read` makes of the open file. After a transient error it is given the file again."""

        def attempt() -> T:
            with self._fs.open_input_file(self.path(name)) as file:
                return read(file)

        return self.retrying(f"read {name}", attempt)

    def read(self, name: str) -> bytes:
        return self.reading(name, lambda file: bytes(file.read()))

    def sha256(self, name: str) -> str:
        return self.reading(name, lambda file: hashlib.file_digest(file, "sha256").hexdigest())

    def write(self, name: str, pieces: Iterable[bytes | memoryview], owner: str) -> None:
        """Writes a small file, in place of any of that name."""
        data = b"".join(pieces)

        def attempt() -> PendingFile:
            with (file := PendingFile(self, owner)).discarded_on_error():
                file.write(data)
                file.finish()
            return file

        # An upload repeats itself, but what a file system failed to write must be written afresh.
        file = self.retrying(f"write {name}", attempt) if self.is_local else attempt()
        with file.discarded_on_error():
            self.rename(file.name, name)

    def rename(self, old: str, new: str) -> None:
        """Gives a finished file its name, in place of any file that has it."""
        tries = itertools.count()

        def attempt() -> None:
            # A rename that seemed to fail may have been done, and only its answer lost.
            if next(tries) == 0 or self._exists(old) or not self._exists(new):
                self._fs.move(self.path(old), self.path(new))

        self.retrying(f"name {new}", attempt)
        if self.is_local:
            sync_folder(self._root)

    def remove(self, name: str) -> None:
        """Removes an unfinished file, if it can at the first try: one that is left behind does no harm."""
        with contextlib.suppress(OSError):
            self._fs.delete_file(self.path(name))

    def remove_drafts(self, owner: str | None = None) -> None:
        """Removes the unfinished files of that owner, or of all, unless another job has taken over."""
        prefix = DRAFT_PREFIX if owner is None else f"{DRAFT_PREFIX}{owner}-"
        with contextlib.suppress(OSError):
            for name in (names := self._list()):
                if name.startswith(prefix) and (self.marker is None or self.marker in names):
                    self.remove(name)

    @contextlib.contextmanager
    def claimed(self, option: str = "--out") -> Iterator[None]:
        """Makes the folder and, where it can be locked, keeps other writers out of it for the block."""
        if not self.is_local:
            yield
            return
        is_new = not os.path.isdir(self._root)
        try:
            os.makedirs(self._root, exist_ok=True)
            folder = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            why = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise ConfigError(
                f"cannot use {self.label} as a folder: {why}; choose another {option}"
            ) from None
        in_use = (
            f"another collection or service is writing to {self.label}; stop it, or choose another {option}"
        )
        with locks.exclusive(folder, self.label, in_use):
            try:
                yield
            finally:
                if is_new:
                    with contextlib.suppress(OSError):
                        os.rmdir(self._root)  # only if it is still empty

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Raises an OSError in the block as a WriteFailed, which says where it happened and what to do."""
        try:
            yield
        except OSError as error:
            why, fix = str(error), "fix that"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                disk = (
                    "the disk" if self.is_local else "the disk of TMPDIR, where parts wait for their upload,"
                )
                why, fix = f"{disk} is full ({os.strerror(error.errno)})", "free some space"
            failed = WriteFailed(
                f"cannot write to {self.label}: {why}. Finished parts are kept; {fix}, then run again with "
                "--resume"
            )
            failed.errno, failed.is_transient = error.errno, is_transient(error)
            raise failed from None

    def _list(self) -> dict[str, int]:
        entries = self._fs.get_file_info(fs.FileSelector(self._root, allow_not_found=True))
        return {entry.base_name: entry.size or 0 for entry in entries}

    def _exists(self, name: str) -> bool:
        return bool(self._fs.get_file_info(self.path(name)).type != fs.FileType.NotFound)

    def _upload(self, source: IO[bytes], name: str) -> None:
        with self._fs.open_output_stream(self.path(name), compression=None) as target:
            while block := source.read(_BLOCK_BYTES):
                target.write(block)
                if source.tell() % _UPLOAD_BYTES == 0:
                    target.flush()


class Overlay(Store):
    """A folder as it is listed now, under a layer in memory that takes every write. It pickles."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._listed, self.is_local = super().sizes(), False
        self._files: dict[str, bytes] = {}

    def sizes(self) -> dict[str, int]:
        return self._listed | {name: len(data) for name, data in self._files.items()}

    def reading(self, name: str, read: Callable[[pa.NativeFile], T]) -> T:
        return (
            read(pa.BufferReader(self._files[name])) if name in self._files else super().reading(name, read)
        )

    def rename(self, old: str, new: str) -> None:
        self._files[new] = self._files.pop(old)

    def remove(self, name: str) -> None:
        self._files.pop(name, None)

    def _upload(self, source: IO[bytes], name: str) -> None:
        self._files[name] = source.read()


class PendingFile:
    """A file being written, under a `name` that no reader looks for. It counts and hashes its bytes.

    If its writer dies, `Store.remove_drafts(owner)` removes what is left. On a disk it is written in place,
    so after an error in `write` or `finish` it must be made again from its start.
    """

    def __init__(self, store: Store, owner: str) -> None:
        self._store, self._owner = store, owner
        self.name, self.nbytes, self.digest = self._new_name(), 0, hashlib.sha256()
        # For an object store it waits until it is whole, so that a failed upload can start again.
        self._file: IO[bytes] = (
            open(store.path(self.name), "xb") if store.is_local else SpooledTemporaryFile(_UPLOAD_BYTES)  # noqa: SIM115
        )

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self.digest.update(data)
        self.nbytes += len(data)

    def finish(self) -> None:
        """Returns once the store has all the bytes, and would keep them through a power cut."""
        if self._store.is_local:
            self._file.flush()
            os.fsync(self._file.fileno())
            if hasattr(os, "posix_fadvise"):  # so that the next part reuses these pages, and evicts no others
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        else:
            self._store.retrying("upload a file", self._upload)
        self._file.close()

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        self._store.remove(self.name)

    @contextlib.contextmanager
    def discarded_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.discard()
            raise

    def _upload(self) -> None:
        self.name = self._new_name()  # an upload that failed may yet arrive, cut short, under its own
        self._file.seek(0)
        try:
            self._store._upload(self._file, self.name)
        except OSError:
            self._store.remove(self.name)
            raise

    def _new_name(self) -> str:
        return f"{DRAFT_PREFIX}{self._owner}-{secrets.token_hex(8)}"

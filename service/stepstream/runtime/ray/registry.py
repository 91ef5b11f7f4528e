"""The registry of services on this machine's embedded Rays, by which a second process finds one by name.

Each has a file in a folder of this user's alone. A file counts only while its owner holds its lock, so the
record of a process that was killed means nothing.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import stat
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from stepstream.errors import ClusterError, ConfigError
from stepstream.support.locks import exclusive

_VERSION = 1
_NETWORK = "/proc/self/ns/net"


@dataclass(frozen=True)
class ServiceRecord:
    """How to join the embedded Ray that a service runs on, and the id of the process that owns it."""

    name: str
    address: str
    token: str = field(repr=False)
    pid: int


@contextlib.contextmanager
def announced(record: ServiceRecord) -> Iterator[None]:
    """Makes the service findable for the length of the block. Raises ConfigError if its name is in use."""
    path = _path(record.name)
    with contextlib.ExitStack() as held:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # One announcement at a time.
            for each in path.parent.iterdir():
                if _text_if_live(each) is None:
                    each.unlink(missing_ok=True)
            in_use = f"name={record.name!r} is in use"
            if other := _read(path):
                raise ConfigError(
                    f"{in_use} by process {other.pid}; stop that service, or choose another name"
                )
            aside = path.with_suffix(".new")  # So that no reader sees half of it.
            aside.write_text(json.dumps({"version": _VERSION, **asdict(record)}))
            held.enter_context(exclusive(os.open(aside, os.O_RDWR), path.parent, in_use))
            aside.replace(path)
        finally:
            fcntl.flock(folder, fcntl.LOCK_UN)
            os.close(folder)
        yield
        if os.getpid() == record.pid:  # Not a forked child.
            path.unlink(missing_ok=True)


def find(name: str) -> ServiceRecord | None:
    """The record of the live service `name`, if there is one."""
    return _read(_path(name))


def names() -> list[str]:
    """The names of this user's live embedded services."""
    records = map(_read, _folder().glob(f"{_network()}-*.json"))
    return sorted(record.name for record in records if record)


def _read(path: Path) -> ServiceRecord | None:
    if (text := _text_if_live(path)) is None:
        return None
    fields = json.loads(text)
    if fields.pop("version") != _VERSION:
        raise ClusterError(f"another version of stepstream wrote {path}; use the same one in both processes")
    return ServiceRecord(**fields)


def _text_if_live(path: Path) -> str | None:
    with contextlib.suppress(FileNotFoundError), path.open(encoding="ascii") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read()
    return None


def _path(name: str) -> Path:
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
    return _folder() / f"{_network()}-{digest}.json"


def _network() -> int:
    """The id of this network namespace: containers may share the folder, but not a loopback address."""
    return os.stat(_NETWORK).st_ino if os.path.exists(_NETWORK) else 0


def _folder() -> Path:
    # Not under TMPDIR or XDG_RUNTIME_DIR, which differ between a terminal, a notebook and a batch job.
    base = os.environ.get("STEPSTREAM_RUNTIME_DIR") or "/tmp"
    folder = Path(base, f"stepstream-{os.getuid()}").absolute()
    fix = "set STEPSTREAM_RUNTIME_DIR to a folder of yours"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except OSError as error:
        raise ClusterError(f"cannot make {folder}: {error.strerror}; {fix}") from None
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise ClusterError(
            f"{folder} holds tokens, so it must be yours alone (mode 700); remove it, or {fix}"
        )
    return folder

import shutil
import sys

import making
import pytest

from stepstream.datasets.format import parts


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """8 chunks of each worker: parts of 3, 3 and 2 chunks, in row groups of 2 chunks. Not to be changed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "GROUP_ROWS", 64)
        return making.make(tmp_path_factory.mktemp("plain"), making.PLAIN, 8)


@pytest.fixture(scope="session")
def rich(tmp_path_factory):
    """10 chunks of each worker, in row groups of half a chunk. Not to be changed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "GROUP_BYTES", 1000)
        return making.make(tmp_path_factory.mktemp("rich"), making.RICH, 10)


@pytest.fixture
def spare(plain, tmp_path):
    """A copy of `plain`."""
    return shutil.copytree(plain, tmp_path / "spare")


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `stepstream` in this process, and returns its exit code, output and errors."""
    from stepstream.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["stepstream", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return run

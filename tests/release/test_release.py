"""What each release stored is still what the tests read."""

import hashlib
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CHECKSUMS = [line.split("  ") for line in (HERE / "fixtures.sha256").read_text().splitlines()]


@pytest.mark.parametrize(("sha256", "path"), CHECKSUMS, ids=[path for _, path in CHECKSUMS])
def test_a_stored_fixture_is_as_the_release_wrote_it(sha256, path):
    assert hashlib.sha256((HERE.parent / path).read_bytes()).hexdigest() == sha256

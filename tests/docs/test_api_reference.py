"""The API reference builds without a warning, and has every public name."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import stepstream
import stepstream.envs
from stepstream.datasets import Dataset

pytest.importorskip("mkdocstrings", reason="needs the `docs` extra")

ROOT = Path(__file__).parents[2]


def build(site, config="mkdocs.yml"):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "-f", config, "-d", site]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


@pytest.fixture(scope="module")
def html(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    done = build(site)
    assert done.returncode == 0, done.stderr
    return (site / "index.html").read_text()


def test_every_public_name_has_an_entry(html):
    public = {
        "stepstream": stepstream.__all__,
        "stepstream.envs": stepstream.envs.__all__,
        "stepstream.Run": [name for name in vars(stepstream.Run) if not name.startswith("_")],
        "stepstream.datasets.Dataset": [name for name in vars(Dataset) if not name.startswith("_")],
    }
    wanted = {f"{owner}.{name}" for owner, names in public.items() for name in names}
    assert wanted - set(re.findall(r'<h\d id="([\w.]+)"', html)) == set()


def test_a_field_comes_with_its_docstring(html):
    entry = html.partition('id="stepstream.Transition.discount"')[2].partition("<h")[0]
    assert "termination" in entry


@pytest.mark.parametrize("text", ["::: stepstream.missing", "[it][stepstream.missing]"])
def test_a_broken_reference_fails_the_build(tmp_path, text):
    (tmp_path / "pages").mkdir()
    (tmp_path / "pages/index.md").write_text(text)
    (tmp_path / "mkdocs.yml").write_text(f"INHERIT: {ROOT / 'mkdocs.yml'}\ndocs_dir: pages\n")
    done = build(tmp_path / "site", tmp_path / "mkdocs.yml")
    assert done.returncode != 0 and "stepstream.missing" in done.stderr

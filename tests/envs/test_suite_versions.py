"""A suite that is too old is named, from stepstream's own metadata. The suites here are empty stand-ins."""

import pytest

import stepstream
from stepstream.cli.check import envs
from stepstream.envs import adapt
from stepstream_workers.loading import ids


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(module, distribution, version):
        (tmp_path / f"{module}.py").write_text("raise AssertionError('it must not be imported')")
        folder = tmp_path / f"{distribution.replace('-', '_')}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize(
    ("suite", "distribution", "needed"),
    [("gymnax", "gymnax", ">=1.1,<2"), ("myriad", "myriad-jax", ">=0.2,<0.3")],
)
def test_an_old_suite_is_named_as_the_config_loads(install, capsys, suite, distribution, needed):
    install(suite, distribution, "0.0.9")
    message = f"{distribution} 0.0.9 is too old: stepstream needs {distribution}{needed}; "
    with pytest.raises(ValueError, match=rf'{message}.*pip install ".\[{suite}\]"'):
        stepstream.load_config({"env": f"{suite}/Any"})
    ids.check_id(f"{suite}/Any", "env", extras=False)  # the workers may have another
    envs(suite)
    assert message in capsys.readouterr().out


@pytest.mark.parametrize("version", ["0.14.0", "0.15.0rc1", "7.0"])
def test_a_suite_that_is_new_enough_or_newer_passes(install, version):
    install("brax", "brax", version)
    assert stepstream.load_config({"env": "brax/ant"}).env.id == "brax/ant"


def test_an_object_of_an_old_suite_is_named(install):
    install("gymnax", "gymnax", "0.0.9")
    old = type("Environment", (), {"__module__": "gymnax.environments.environment"})
    with pytest.raises(ValueError, match=r"gymnax 0\.0\.9 is too old"):
        adapt(old())

"""Which frames a traceback keeps."""

import json
import os
import re
import sys

import jax
import jax.numpy as jnp
import pytest

import stepstream
from stepstream.cli import main
from stepstream.support.units import parse_count
from stepstream_workers.loading import ids
from stepstream_workers.tracebacks import VARIABLE, user_traceback


@pytest.fixture(autouse=True)
def filtering_on(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)


def traceback_of(function, *args):
    """As the caller's own frame is the test's, it is left out."""
    try:
        function(*args)
    except Exception as error:
        return user_traceback(error.with_traceback(error.__traceback__.tb_next))
    pytest.fail("it did not raise")


def functions(text):
    return re.findall(r'File ".*", line \d+, in (.*)', text)


def parse():
    return json.loads("{")


def outer():
    return ids.call(jax.jit(parse))


def test_only_the_users_frames_stay_and_one_line_says_how_to_see_all():
    text = traceback_of(ids.call, outer)
    assert functions(text) == ["outer", "parse"]
    assert 'json.loads("{")' in text and "JSONDecodeError" in text and text.count(VARIABLE) == 1


def test_the_variable_keeps_every_frame(monkeypatch):
    monkeypatch.setenv(VARIABLE, "off")
    assert functions(traceback_of(ids.call, parse))[-4:] == ["parse", "loads", "decode", "raw_decode"]


def test_an_error_of_our_own_keeps_every_frame():
    text = traceback_of(ids.call, parse_count, None)
    assert functions(text) == ["call", "parse_count"] and VARIABLE not in text


def test_causes_and_groups_are_cut_too():
    def grouped():
        try:
            ids.call(parse)
        except ValueError as error:
            raise ExceptionGroup("mine", [error]) from error

    assert set(functions(traceback_of(ids.call, grouped))) == {"grouped", "parse"}


def test_a_syntax_error_shows_its_line(tmp_path):
    (tmp_path / "typo.py").write_text("def make(:\n")
    text = traceback_of(ids.load, f"{tmp_path}/typo.py:make")
    assert functions(text) == [] and "def make(:" in text


def test_a_callbacks_error_which_xla_gives_as_text_is_cut_too():
    def give_up(value):
        raise RuntimeError("gave up")

    compiled = jax.jit(lambda x: jax.pure_callback(give_up, x, x)).lower(jnp.zeros(())).compile()
    text = traceback_of(lambda: compiled(jnp.zeros(())).block_until_ready())
    assert "give_up" in functions(text) and "RuntimeError: gave up" in text
    assert "/jax/" not in text


def raising(env, key, name):
    def act(*_):
        raise {"ValueError": ValueError, "OSError": OSError, "KeyError": KeyError}[name]("mine")

    return stepstream.Policy(act)


@pytest.mark.parametrize("name", ["ValueError", "OSError", "KeyError"])
def test_play_shows_where_the_users_code_raised(name, tmp_path, monkeypatch, capsys):
    config = tmp_path / "run.json"
    config.write_text(json.dumps({"policy": {"id": f"{__name__}:raising", "kwargs": {"name": name}}}))
    monkeypatch.setattr("os.environ", dict(os.environ))  # which `play` changes
    monkeypatch.setattr(sys, "argv", ["stepstream", "play", str(config), f"--out={tmp_path}/out.gif"])
    with pytest.raises(SystemExit, match="1"):
        main()
    error = capsys.readouterr().err
    assert functions(error) == ["act"] and f"{name}: " in error

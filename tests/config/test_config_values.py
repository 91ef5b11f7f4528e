"""Durations, spellings in kwargs, and files that try to be larger than they are."""

import json
import math
import sys
import tracemalloc

import pytest

from stepstream import ConfigError, load_config
from stepstream.cli import main

DURATIONS = [
    f"{section}.{key}"
    for section, keys in load_config().to_dict().items()
    if isinstance(keys, dict)
    for key in keys
    if key.endswith("_s")
]


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "run.yaml").write_text(text)
        return load_config(tmp_path / "run.yaml")

    return load


@pytest.mark.parametrize("key", DURATIONS)
def test_every_duration_takes_s_m_and_h_and_no_millions(load, key):
    section, name = key.split(".")
    for text, seconds in {
        "90": 90,
        "90s": 90,
        "5m": 300,
        "5 m": 300,
        "1.5h": 5400,
        "1e3": 1e3,
        "2k": 2e3,
        "1B": 1e9,
    }.items():
        for config in load(f"{key}: {text}"), load_config(None, f"{key}={text}"), load_config({key: text}):
            assert config.to_dict()[section][name] == seconds
    for text, why in {
        "5M": "ends in M",
        "5ms": "must be .* 30s, 5m",
        "-1m": "must be a",
    }.items():
        with pytest.raises(ConfigError, match=f"line 1: {key}={text} {why}"):
            load(f"{key}: {text}")


def test_m_is_still_millions_in_a_count_and_s_is_nothing(load):
    assert load("replay: {capacity: 5m}").replay.capacity == 5_000_000
    with pytest.raises(ConfigError, match=r"replay\.capacity=5s must be a whole number"):
        load("replay: {capacity: 5s}")


@pytest.mark.parametrize(
    ("text", "seconds"), [(None, 5), ("0", 0), ("2.5", 2.5), ("2m", 120), ("inf", math.inf)]
)
def test_a_flag_takes_a_duration(monkeypatch, text, seconds):
    timeouts = []
    monkeypatch.setattr("stepstream.service.stop", lambda name, address, timeout: timeouts.append(timeout))
    monkeypatch.setattr(sys, "argv", ["stepstream", "stop", "run", *([f"--timeout={text}"] if text else [])])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert timeouts == [seconds]


@pytest.mark.parametrize("command", [["serve"], ["submit", "--address=http://127.0.0.1:1"]])
@pytest.mark.parametrize(("text", "why"), [("5M", "ends in M"), ("-1", "at least 0"), ("nan", "must be a")])
def test_a_bad_duration_names_its_flag(monkeypatch, capsys, command, text, why):
    monkeypatch.setattr(sys, "argv", ["stepstream", *command, "absent.yaml", f"--seconds={text}"])
    with pytest.raises(SystemExit, match="2"):
        main()
    error = capsys.readouterr().err
    assert "--seconds" in error and why in error


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("1_000", 1000), ("0X1f", 31), (".5e3", 500.0), ("1.", 1.0), ("-.INF", -math.inf), ("oFF", False)],
        *[(text, text) for text in ("0o7", "1:30", "2020-01-01", "1.2.3", "1e", "inf", "y", "2k", "=", "<<")],
        *[
            ("!!str 3", "3"),
            ("!!float 3", 3.0),
            ("!!python/tuple [1]", [1]),
            ("{a:, b:{}}", {"a": None, "b": {}}),
        ],
        ("{1: a, '2': b, no: c}", {1: "a", "2": "b", "no": "c"}),
        ("{<<: {a: 1}, <<: {a: 2}}", {"a": 1}),
        ("{<<: [{a: 1}, {a: 2}]}", {"a": 1}),
    ],
)
def test_a_kwarg_is_read_as_the_first_release_read_it(load, text, value):
    assert repr(load(f"env:\n  kwargs:\n    x: {text}").env.kwargs["x"]) == repr(value)


def test_json_with_tabs_may_have_a_comment_and_a_trailing_comma(load):
    assert load('{\n\t"seed": 3,\t# why\n\t"workers": {"count": 1,},\n}').seed == 3


def test_json_is_read_as_json(load):
    data = {"name": "😀", "env": {"kwargs": {"a": math.inf, "b": 1e-7, "c": "no"}}}
    config = load(json.dumps(data, indent="\t"))
    assert (config.name, config.env.kwargs) == (data["name"], data["env"]["kwargs"])
    assert load('{"runtime_env": {"env_vars": {"A": 1.10, "B": true}}}').runtime_env == {
        "env_vars": {"A": "1.10", "B": "true"}
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n "seed": 1,\n "sede": 2\n}', "line 3: unknown key sede"),
        ('{\n\t"seed": 1\n\t"name": "a"\n}', "line 3: not valid YAML: expected ',' or '}'"),
        ('{\n\t"seed": 1,\n\t"seed": 2\n}', "line 3: seed is given twice"),
        ('name: "\\ud83d\\ude00"', "type the character"),
        ('name: "\\U99999999"', "not valid YAML"),
        ("env: {kwargs: {a: {1: x, 01: y}}}", "env.kwargs.a.01 is given twice"),
        ("env: {kwargs: {a: {1: x, '1': y}}}", "env.kwargs.a.1 is given twice"),
        ("[" * 5000, "nests without end"),
        ("? env.kwargs" + ".a" * 5000 + "\n: 1", "over 100 levels deep"),
    ],
    ids=range(9),
)
def test_text_that_cannot_be_read_is_refused_by_its_cause(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


def aliases(first, each, levels, last):
    """A file in which each level has ten aliases of the one before."""
    lines = [f"    a{i + 1}: &a{i + 1} {each.format(', '.join([f'*a{i}'] * 10))}" for i in range(levels)]
    return "\n".join(["env:", "  kwargs:", f"    a0: &a0 {first}", *lines, last.format(f"*a{levels}")])


LONG = "x" * 20_000
PLACES = ["", "name: {}", "replay: {{mode: {}}}", "policy: {}", "runtime_env: {{env_vars: {{A: {}}}}}"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("first", "each", "levels"),
    [(LONG, "[{}]", 5), ("[]", "[{}]", 30), ("{a: 1}", "{{<<: [{}]}}", 30), (f"{{? {LONG}: 1}}", "[{}]", 5)],
    ids=["text", "lists", "merges", "keys"],
)
def test_aliases_that_multiply_are_refused_before_they_are_written_out(load, first, each, levels, place):
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match="with its aliases written out it is over 64 MB"):
            load(aliases(first, each, levels, place))
        assert tracemalloc.get_traced_memory()[1] < 20 << 20  # Reading reserves 16 MB.
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("levels", [0, 2])
@pytest.mark.parametrize("place", [*PLACES[1:4], "seed: {}", "replay: {}", "policy: {{weights: {}}}"])
def test_a_large_value_gives_a_short_message(load, place, levels):
    with pytest.raises(ConfigError) as caught:
        load(aliases(LONG, "[{}]", levels, place))
    assert len(str(caught.value)) < 800


def test_aliases_within_the_limit_become_copies(load):
    kwargs = load(aliases("[1]", "[{}]", 2, "")).env.kwargs
    assert kwargs["a2"] == [[[1]] * 10] * 10 and kwargs["a1"][0] is not kwargs["a0"]

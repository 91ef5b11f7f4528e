"""`check` names each fault, and no other."""

import broken_envs
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stepstream
from stepstream.checking import CheckError
from stepstream.checking.resets import self_reset_faults
from stepstream.envs import Box, Discrete

INLINE = {"backend": "inline"}
"""A fresh process takes seconds to start. `test_fresh_process.py` has what it finds."""


def checked(env_fault=None, policy_fault=None, steps=16, **overrides):
    config = {
        "env": {"id": broken_envs.walk, "kwargs": {"fault": env_fault}},
        "policy": {"id": broken_envs.nudge, "kwargs": {"fault": policy_fault}},
    }
    return stepstream.check(config, overrides | INLINE, steps=steps, measure=False)


def only_error(*faults, **options):
    with pytest.raises(CheckError) as raised:
        checked(*faults, **options)
    (finding,) = raised.value.report.findings
    assert finding.is_error and finding.message in str(raised.value)
    return finding


@pytest.mark.parametrize("quirk", [None, "clears its total"])
def test_a_sound_environment_passes(quirk):
    report = checked(quirk)
    assert report.findings == [] and report.steps == 16 * 32 and report.episodes >= 2 * 32


def test_it_finds_the_same_without_jit():
    with jax.disable_jit():
        assert only_error("nan obs", steps=4).message == "obs is NaN at step 4 of an episode"


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("obs shape", "shape", "obs has shape (2,) after env.reset, but (1,) after env.step"),
        ("state shape", "shape", "state['x'] has shape () after env.reset, but (1,)"),
        ("state tree", "shape", "'extra'"),
        ("obs dtype", "dtype", "obs is float32 after env.reset, but float16 after env.step"),
        ("state dtype", "dtype", "state['total'] is float32 after env.reset, but int32"),
        ("resets", "self-reset", "env.step resets by itself"),
        ("resets at the limit", "self-reset", "state['t'] is back at its start"),
        ("resets on failure", "self-reset", "the final observation is lost"),
        ("nan reset", "nan", "after env.reset"),
        ("nan obs", "nan", "obs is NaN at step 4 of an episode"),
        ("infinite reward", "nan", "the reward is infinite at step 3"),
        ("infinite reward of an agent", "nan", "the reward of agent 1 is infinite at step 3"),
        ("done without a flag", "done", "so the episode goes on"),
        ("fractional done", "done", "returned 0.5 for done"),
        ("matrix reward", "setup", "reward of shape (2, 2)"),
        ("four results", "setup", "env.step returned 4 values"),
    ],
)
def test_a_broken_environment(fault, kind, words):
    finding = only_error(fault)
    assert finding.kind == kind and words in finding.message


@pytest.mark.parametrize(
    ("faults", "kind", "words", "line"),
    [
        (["python if"], "jit", "env.step cannot be jitted", "1.0 if x > 0"),
        (["numpy"], "jit", "env.step cannot be jitted", "np.sin(x)"),
        (["in place"], "jit", "env.step cannot be jitted", "action[0] = 0"),
        (["python in reset"], "jit", "env.reset cannot be jitted", 'float(state["x"])'),
        (["ordered callback"], "vmap", "env.step works for one lane, but cannot be vmapped", "io_callback("),
        (["raises"], "crash", "env.step raised KeyError", 'params["sped"]'),
        ([None, "python if"], "jit", "the policy nudge cannot be jitted", "if ctx.is_first"),
        ([None, "callback"], "vmap", "policy.act works for one lane, but cannot be vmapped", "pure_callback"),
    ],
)
def test_code_that_cannot_be_traced_is_shown_by_its_own_line(faults, kind, words, line):
    finding = only_error(*faults)
    assert finding.kind == kind and words in finding.message
    assert line in finding.traceback and "site-packages" not in finding.traceback


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [("outside", "action", "which is outside Box(low=-1.0, high=1.0"), ("nan", "nan", "the action is NaN")],
)
def test_a_broken_policy(fault, kind, words):
    finding = only_error(None, fault)
    assert finding.kind == kind and words in finding.message


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"env_fault": "ignores key"}, "reset-key"),
        ({"env_fault": "host noise"}, "host-random"),
        ({"env_fault": "python number"}, "dtype"),
        ({"env_fault": "nan info"}, "nan"),
        ({"env_fault": "resets its observation"}, "self-reset"),
        ({"env_fault": "flag without done"}, "done"),
        ({"env_fault": "reward for done"}, "done"),
        ({"env.randomize": lambda key: {"speed": 0.17}}, "reset-key"),
        ({"steps": 2, "replay.capacity": "1e13"}, "no-end memory"),
    ],
)
def test_warnings_do_not_fail(options, kind):
    report = checked(**options)
    assert [finding.kind for finding in report.warnings] == kind.split() and not report.errors


@pytest.mark.parametrize(("action", "kinds"), [(0, []), (1, ["action"])])
def test_an_action_that_the_mask_forbids(action, kinds):
    obs = {"action_mask": np.array([True, False])}
    env = broken_envs.walk()._replace(
        get_action_space=lambda _: Discrete(2),
        reset=lambda key, *_: (obs, key),
        step=lambda key, state, *_: (obs, state, 0.0, False, {}),
    )
    policy = {"policy": lambda *_: stepstream.Policy(lambda *_: (action, None, {}))}
    assert [
        finding.kind for finding in stepstream.check(env, policy | INLINE, steps=8, measure=False).warnings
    ] == kinds


@pytest.mark.parametrize("action", [None, [0, 0]])
def test_each_agents_row_of_a_mask_is_obeyed_by_the_random_policy_and_checked(action):
    obs = {"action_mask": np.array([[True, False], [False, True]])}
    env = broken_envs.walk()._replace(
        get_action_space=lambda _: Box(0, [1, 1], dtype=np.int32),
        reset=lambda key, *_: (obs, key),
        step=lambda key, state, *_: (obs, state, np.ones(2), False, {}),
    )
    policy = {"policy": lambda *_: stepstream.Policy(lambda *_: (np.array(action), None, {}))}
    report = stepstream.check(env, (policy if action else {}) | INLINE, steps=8, measure=False)
    wanted = ["the policy chose 0 for agent 1, which the action_mask forbids"] if action else []
    assert [finding.message for finding in report.warnings] == wanted
    assert report.to_dict()["shapes"]["reward"] == {"shape": [2], "dtype": "float32"}


def test_randomised_params_are_played_too():
    def draw(key):
        return {"speed": jnp.sqrt(key[0] % 8 - 0.5) / 10}

    assert only_error(**{"env.randomize": draw}).kind == "nan"


@pytest.mark.parametrize("resets", [True, False])
def test_a_self_reset_is_found_without_a_counter_in_a_large_random_state(resets):
    rng = np.random.default_rng(0)

    def start():
        state = {"map": rng.random(4000) < 0.002, "place": rng.normal(size=2)}
        return {f"{tree}.{name}": leaf for tree in ("state", "obs") for name, leaf in state.items()}

    def ending():
        before = start() | dict.fromkeys(["state.place", "obs.place"], rng.normal(size=2) + 9)
        return before, start() if resets else before

    found = self_reset_faults([start() for _ in range(256)], [ending() for _ in range(64)])
    assert [finding.is_error for finding in found] == [True] * resets


def test_an_environment_or_its_factory_may_stand_for_the_config():
    for given in (broken_envs.walk("obs shape"), lambda: broken_envs.walk("obs shape")):
        with pytest.raises(CheckError, match="obs has shape"):
            stepstream.check(given)
    with pytest.raises(ValueError, match="steps=0 plays nothing"):
        stepstream.check(steps=0)


def test_a_state_may_hold_a_typed_key():
    def reset(key, params, config):
        return jnp.zeros(2), jax.random.wrap_key_data(key)

    def step(key, state, action, params, config):
        return jnp.ones(2), state, 0.0, False, {}

    env = broken_envs.walk()._replace(reset=reset, step=step)
    assert (
        stepstream.check(env, {"policy": broken_envs.nudge} | INLINE, steps=8, measure=False).findings == []
    )

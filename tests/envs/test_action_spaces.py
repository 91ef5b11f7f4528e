"""Action spaces, and the random policy over them."""

import json
from types import SimpleNamespace

import gymnasium
import jax
import numpy as np
import pytest

from stepstream.envs import Box, Dict, Discrete, Tuple, make_env
from stepstream_proto.spaces import as_space, space_from_data, space_to_data
from stepstream_workers.keys import Purpose, lane_keys
from stepstream_workers.random_policy import random_policy

KEYS = lane_keys(0, 0, 0, 3000, Purpose.ACT)


def random_actions(space, obs=None):
    act = random_policy(make_env()._replace(get_action_space=lambda _: space), KEYS[0]).act
    actions = np.asarray(jax.jit(jax.vmap(lambda key: act(None, key, obs, None, None)[0]))(KEYS))
    assert actions.dtype == space.dtype and all(space.contains(action) for action in actions)
    return actions


@pytest.mark.parametrize(
    ("space", "mask", "allowed"),
    [
        (Discrete(3), None, [0, 1, 2]),
        (Box(-1, 0, (2,), np.int32), None, [[-1, -1], [-1, 0], [0, -1], [0, 0]]),
        (Discrete(4), [0, 1, 0, 1], [1, 3]),
        (Discrete(2), [0, 0], [0, 1]),
        (Box(0, [1, 2], dtype=np.int32), [[0, 0, 1], [1, 1, 0]], [[0, 2], [1, 0], [1, 1]]),
        (Box(0, 2, (2,), np.int32), [[0, 0, 1], [1, 1, 0]], [[2, 0], [2, 1]]),
    ],
)
def test_the_random_policy_is_uniform_over_what_is_allowed(space, mask, allowed):
    obs = None if mask is None else {"action_mask": np.array(mask, bool)}
    seen, counts = np.unique(random_actions(space, obs), axis=0, return_counts=True)
    assert seen.tolist() == allowed
    np.testing.assert_allclose(counts / len(KEYS), 1 / len(allowed), atol=0.04)


def test_open_ended_boxes_give_finite_actions():
    actions = random_actions(Box([-2, 1, -np.inf, -np.inf], [2, np.inf, -1, np.inf]))
    assert np.isfinite(actions).all() and (actions.std(0) > 0.5).all()


def test_a_mask_that_does_not_fit_the_space_is_refused():
    with pytest.raises(ValueError, match=r"action_mask of shape \(3,\) to Discrete"):
        random_actions(Discrete(2), {"action_mask": np.ones(3, bool)})


@pytest.mark.parametrize(
    ("space", "outside"),
    [
        (Discrete(2), [-1, 2, 0.5, [0], np.nan]),
        (Box(-1, 1, (1,)), [[1.1], [-2], 0, [0, 0], [np.nan]]),
        (as_space(gymnasium.spaces.Discrete(3, start=-1)), [-2, 2, 0.5, [0], np.nan]),
    ],
)
def test_contains_refuses(space, outside):
    assert not any(space.contains(action) for action in outside)


THEIRS = gymnasium.spaces
NESTED = Dict({"move": Box(0, [2, 3], dtype=np.int32), "aim": Tuple([Discrete(3), Box(-1, 1, (2,))])})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (THEIRS.Discrete(3), Discrete(3)),
        (THEIRS.Discrete(3, start=-1), Box(-1, 1, (), np.int32)),
        (THEIRS.Box(-1, 2, (2,), np.float64), Box(-1, 2, (2,))),
        (THEIRS.MultiDiscrete([3, 4], start=[0, 1]), Box([0, 1], [2, 4], dtype=np.int32)),
        (THEIRS.MultiBinary([2, 3]), Box(0, 1, (2, 3), np.int8)),
        (
            THEIRS.Dict(
                move=THEIRS.MultiDiscrete([3, 4]),
                aim=THEIRS.Tuple([THEIRS.Discrete(3), THEIRS.Box(-1, 1, (2,))]),
            ),
            NESTED,
        ),
    ],
)
def test_gymnasiums_spaces_are_read_and_hold_our_samples(theirs, ours):
    assert as_space(theirs) == ours == space_from_data(json.loads(json.dumps(space_to_data(ours))))
    for key in KEYS[:20]:
        action = jax.tree.map(np.asarray, ours.sample(key))
        assert theirs.contains(action) and ours.contains(action)


def test_a_space_with_bounds_is_a_box_whatever_else_it_has():
    space = SimpleNamespace(n=5, shape=(3,), low=0, high=4, dtype=np.int32)
    assert as_space(space) == Box(0, 4, (3,), np.int32)


def test_gymnaxs_spaces_are_read():
    spaces = pytest.importorskip("gymnax.environments.spaces")
    theirs = spaces.Dict({"a": spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))])})
    assert as_space(theirs) == Dict({"a": NESTED["aim"]})


def test_a_nested_space_refuses_another_form_or_a_part_outside():
    aim = (2, np.zeros(2))
    assert NESTED.contains({"move": [2, 3], "aim": aim})
    for action in {"move": [3, 3], "aim": aim}, {"move": [2, 3]}, {"move": [2, 3], "aim": aim[:1]}, 0:
        assert not NESTED.contains(action)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Discrete(0),
        lambda: Discrete(1.5),
        lambda: Box(1, 0, (1,)),
        lambda: as_space(gymnasium.spaces.Text(3)),
        lambda: as_space(gymnasium.spaces.OneOf([gymnasium.spaces.Discrete(3)])),
        lambda: as_space(2),
    ],
)
def test_empty_and_unknown_spaces_are_refused(make):
    with pytest.raises(ValueError, match=r"has no action|is empty|is not supported"):
        make()

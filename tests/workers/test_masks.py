"""Each form of an action mask: the random policy obeys it, and `check` finds an action that does not."""

import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from gymnasium import spaces

from stepstream.checking.values import masked_actions
from stepstream_proto.spaces import as_space
from stepstream_workers.random_policy import random_policy

TWO_AND_THREE = spaces.MultiDiscrete([2, 3])
ONE_ARRAY = {
    "end to end": (TWO_AND_THREE, [0, 1, 1, 0, 1], {(1, 0), (1, 2)}),
    "with starts": (spaces.MultiDiscrete([2, 3], start=[5, -1]), [0, 1, 1, 0, 1], {(6, -1), (6, 1)}),
    "a choice with no option left": (TWO_AND_THREE, [0, 0, 0, 1, 0], {(0, 1), (1, 1)}),
    "a Discrete with a start": (spaces.Discrete(3, start=-1), [1, 0, 1], {(-1,), (1,)}),
    "padded rows": (spaces.MultiDiscrete([3, 2]), [[0, 0, 1], [1, 0, 1]], {(2, 0)}),
    "combinations": (TWO_AND_THREE, [[1, 0, 0], [0, 0, 1]], {(0, 0), (1, 2)}),
    "a grid of choices": (spaces.MultiDiscrete([[2], [3]]), [0, 1, 1, 0, 1], {(1, 0), (1, 2)}),
}


def drawn(space, mask):
    policy = random_policy(SimpleNamespace(get_action_space=lambda _: space, config=None), None)
    keys = np.random.default_rng(0).integers(2**32, size=(200, 2), dtype=np.uint32)
    actions = jax.jit(jax.vmap(lambda key: policy.act(None, key, {"action_mask": mask}, None, None)[0]))(keys)
    assert as_space(space).contains(jax.tree.map(lambda x: np.asarray(x)[0], actions))
    return set(map(tuple, np.hstack([np.reshape(leaf, (200, -1)) for leaf in jax.tree.leaves(actions)])))


@pytest.mark.parametrize(("space", "mask", "allowed"), ONE_ARRAY.values(), ids=ONE_ARRAY)
def test_the_random_policy_draws_all_that_is_allowed_and_nothing_else(space, mask, allowed):
    assert drawn(space, np.int8(mask)) == allowed


@pytest.mark.parametrize("space", [TWO_AND_THREE, spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])])
def test_a_tuple_of_masks_has_one_for_each_choice(space):
    assert drawn(space, (np.int8([0, 1]), np.int8([1, 0, 1]))) == {(1, 0), (1, 2)}


@pytest.mark.parametrize(("space", "mask", "allowed"), ONE_ARRAY.values(), ids=ONE_ARRAY)
def test_check_warns_of_all_that_is_forbidden_and_nothing_else(space, mask, allowed):
    box = as_space(space)
    spec = SimpleNamespace(action_space=box, envs=1, agents=None)
    for action in itertools.product(*map(range, box.low.flat, (box.high + 1).flat)):
        found = masked_actions(np.reshape(action, (1, *box.shape)), {"action_mask": np.int8([mask])}, spec)
        assert len(list(found)) == (action not in allowed)

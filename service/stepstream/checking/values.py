"""Faults that one step's values show, over a few lanes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from stepstream.checking.findings import Finding, warning
from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.pytrees import Action, Observation
from stepstream_proto.spaces import Discrete, Space, parts
from stepstream_proto.spec import Spec
from stepstream_proto.tree import Tree
from stepstream_workers.envs.stacking import is_action_mask
from stepstream_workers.leaves import raw
from stepstream_workers.masks import choices, is_of_combinations, option_places

Leaves = dict[str, Array]
"""Arrays by what a finding calls them, such as `state['x']`."""


def named_leaves(trees: Mapping[str, Tree]) -> Leaves:
    """The leaves of some named trees, on the host."""
    return {
        name + jax.tree_util.keystr(path): np.asarray(raw(leaf))
        for name, values in trees.items()
        for path, leaf in jax.tree_util.tree_leaves_with_path(values)
    }


def bad_numbers(finite: dict[str, Tree], others: dict[str, Tree], length: Array | None) -> Iterator[Finding]:
    """Finds NaN and infinity. In `others`, where both serve as placeholders, only NaN gets a warning."""
    for trees, is_error in (finite, True), (others, False):
        for name, leaf in named_leaves(trees).items():
            is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
            if is_float and (bad := ~np.isfinite(leaf) if is_error else np.isnan(leaf)).any():
                place = tuple(np.argwhere(bad)[0])
                when = "after env.reset" if length is None else f"at step {length[place[0]]} of an episode"
                value = "NaN" if np.isnan(leaf[place]) else "infinite"
                yield Finding("nan", f"{name} is {value} {when}", is_error)


def bad_actions(actions: Action, space: Space) -> Iterator[Finding]:
    """Finds actions outside the space."""
    for part, chosen in zip(tree.leaves(parts(space)), map(np.asarray, tree.leaves(actions)), strict=True):
        low, high = (0, part.n - 1) if isinstance(part, Discrete) else (part.low, part.high)
        if (outside := np.argwhere((chosen < low) | (chosen > high))).size:
            action = chosen[outside[0, 0]].tolist()
            yield Finding("action", f"the policy chose {action}, which is outside {part}; clip or rescale it")


def masked_actions(actions: Action, frame: Observation, spec: Spec) -> Iterator[Finding]:
    """Finds discrete actions that the action mask forbids, where it allows any."""
    if (found := choices(spec.action_space)) is None:
        return
    first, options = found
    chosen = ((actions.astype(int) - first) % options).reshape(spec.envs, -1)
    for path, leaf in jax.tree_util.tree_leaves_with_path(frame):
        if not is_action_mask(path):
            continue
        mask, shape = leaf.reshape(spec.envs, -1) != 0, leaf.shape[1:]
        if is_of_combinations(shape, options, bool(spec.agents)):
            rows, taken = mask[:, None], np.ravel_multi_index(chosen.T, shape)[:, None]
        elif (places := option_places(shape, options)) is not None:
            rows, taken = mask[:, places] & (places >= 0), chosen
        else:
            continue
        forbidden = rows.any(-1) & ~np.take_along_axis(rows, taken[..., None], -1)[..., 0]
        for lane, row in np.argwhere(forbidden)[:1]:
            is_agents = rows.shape[1] == spec.agents
            what = f"{actions[lane].flat[row]} for agent {row}" if is_agents else actions[lane].tolist()
            yield warning("action", f"the policy chose {what}, which the action_mask forbids")


def bad_dones(said: Array, terminated: Array, ended: Array) -> Iterator[Finding]:
    """Finds where `said`, the environment's own `done`, contradicts the overruling flags in `info`."""
    if (odd := said[(said != 0) & (said != 1)]).size:
        message = f"env.step returned {odd[0]:g} for done; its results are obs, state, reward, done, info"
        yield Finding("done", message)
    elif np.any((said != 0) & ~ended):
        message = "done is set, but info's terminated and truncated are not, so the episode goes on; set one"
        yield Finding("done", message)
    elif np.any((said == 0) & terminated):
        yield warning("done", "info's terminated is set, but done is not; the episode ends all the same")

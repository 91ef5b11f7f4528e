"""The built-in policy: uniform over the action space, or over what the observation's action mask allows."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from stepstream_proto.pytrees import Action, Extras, Observation, Params, PolicyState
from stepstream_proto.spaces import Box, Dict, Discrete, Space, as_space
from stepstream_workers.envs.environment import Environment
from stepstream_workers.envs.stacking import is_action_mask
from stepstream_workers.loading.job import JobError
from stepstream_workers.policy import Context, Policy


def random_policy(env: Environment, key: jax.Array) -> Policy:
    """The factory of the policy `random`."""
    space = as_space(env.get_action_space(env.config))

    def act(
        params: Params, key: jax.Array, obs: Observation, state: PolicyState, ctx: Context
    ) -> tuple[Action, PolicyState, Extras]:
        masks = [item for item in jax.tree_util.tree_leaves_with_path(obs) if is_action_mask(item[0])]
        by_name = {getattr(path[-1], "key", None): mask for path, mask in masks}
        if isinstance(space, Dict) and by_name.keys() & space.spaces.keys():
            return _masked_by_name(key, by_name, space), state, {}
        if masks:
            has_agents = jnp.ndim(getattr(ctx, "prev_reward", 0)) > 0  # called by hand, it needs no ctx
            return _masked(key, masks[0][1], space, has_agents), state, {}
        if isinstance(space, Discrete) and space.n <= 1024:
            # A worker's keys are hashes already, and for so few actions the modulo's bias is under 1e-6.
            return (key[1] % np.uint32(space.n)).astype(space.dtype), state, {}
        return space.sample(key), state, {}

    return Policy(act)


def _masked_by_name(key: jax.Array, masks: dict[object, jax.Array], space: Dict) -> dict[str, jax.Array]:
    """Each member of the space under the mask of its own name, if there is one."""
    keys = jax.random.split(key, len(space.spaces))
    return {
        name: _masked(own, masks[name], member, has_agents=False) if name in masks else member.sample(own)
        for own, (name, member) in zip(keys, space.spaces.items(), strict=True)
    }


def _masked(key: jax.Array, mask: jax.Array, space: Space, has_agents: bool) -> jax.Array:
    """An action that the mask allows.

    For several choices at once, the mask is of their combinations, or has a row for each choice. Two choices
    of two fit both. They are then taken as rows only in a game of several agents.
    """
    if isinstance(space, Discrete):
        if mask.shape == (space.n,):
            return _choose(key[1], mask).astype(space.dtype)
    elif isinstance(space, Box) and space.dtype.kind in "iu" and len(space.shape) == 1:
        sizes = tuple(int(n) for n in space.high - space.low + 1)
        has_rows = mask.shape == (len(sizes), max(sizes))
        if mask.shape == sizes and not (has_rows and has_agents):
            chosen = jnp.stack(jnp.unravel_index(_choose(key[1], mask.ravel()), sizes))
            return chosen.astype(space.dtype) + space.low
        if has_rows:
            chosen = jax.vmap(_choose)(jax.random.bits(key, space.shape, np.uint32), mask)
            return chosen.astype(space.dtype) + space.low
    raise JobError(f"the random policy cannot apply an action_mask of shape {mask.shape} to {space}")


def _choose(bits: jax.Array, mask: jax.Array) -> jax.Array:
    """One of the allowed indices, or any index where none is allowed."""
    allowed = (mask != 0) | ~jnp.any(mask != 0)
    so_far = jnp.cumsum(allowed, dtype=np.uint32)
    return jnp.argmax(so_far > bits % so_far[-1])

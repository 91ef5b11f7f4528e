"""The built-in policy: uniform over the action space, or over what the observation's action mask allows."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import Action, Extras, Observation, Params, PolicyState
from stepstream_proto.spaces import Dict, Discrete, Space, Tuple, as_space
from stepstream_workers.envs.stacking import is_action_mask
from stepstream_workers.loading.job import JobError
from stepstream_workers.masks import choices, is_of_combinations, option_places
from stepstream_workers.policy import Context, Policy
from stepstream_workers.protocol.environment import Environment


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
            return _masked(key, [mask for _, mask in masks], space, has_agents), state, {}
        if isinstance(space, Discrete) and space.n <= 1024:
            # A worker's keys are hashes already, and for so few actions the modulo's bias is under 1e-6.
            return (key[1] % np.uint32(space.n)).astype(space.dtype), state, {}
        return space.sample(key), state, {}

    return Policy(act)


def _masked_by_name(key: jax.Array, masks: dict[object, jax.Array], space: Dict) -> dict[str, jax.Array]:
    """Each member of the space under the mask of its own name, if there is one."""
    keys = jax.random.split(key, len(space.spaces))
    return {
        name: _masked(own, [masks[name]], member, has_agents=False) if name in masks else member.sample(own)
        for own, (name, member) in zip(keys, space.spaces.items(), strict=True)
    }


def _masked(key: jax.Array, masks: list[jax.Array], space: Space, has_agents: bool) -> Action:
    """An action that the first of `masks` allows; or all of them, if there is one for each choice."""
    if isinstance(space, Tuple) and len(masks) == len(space.spaces):
        members = zip(jax.random.split(key, len(masks)), masks, space.spaces, strict=True)
        return tuple(_masked(own, [mask], member, has_agents=False) for own, mask, member in members)
    mask = jnp.asarray(masks[0])
    if (found := choices(space)) is not None:
        first, options = found
        if [each.shape for each in masks] == [(n,) for n in options.flat]:
            mask = jnp.concatenate(masks)
        if is_of_combinations(mask.shape, options, has_agents):
            chosen = jnp.unravel_index(_choose(key[1], mask.ravel()), mask.shape)
            return jnp.stack(chosen).astype(first.dtype) + first
        if (places := option_places(mask.shape, options)) is not None:
            bits = jax.random.bits(key, (len(places),), np.uint32) if options.ndim else key[1:2]
            rows = mask.ravel()[places] if options.ndim else mask[None]
            return jax.vmap(_choose)(bits, rows, places >= 0).reshape(first.shape).astype(first.dtype) + first
    raise JobError(f"the random policy cannot apply an action_mask of shape {mask.shape} to {space}")


def _choose(bits: jax.Array, mask: jax.Array, exists: Array | bool = True) -> jax.Array:
    """The index of an option that the mask allows, or of any that exists where it allows none."""
    allowed = (mask != 0) & exists
    so_far = jnp.cumsum(jnp.where(allowed.any(), allowed, exists), dtype=np.uint32)
    return jnp.argmax(so_far > bits % so_far[-1])

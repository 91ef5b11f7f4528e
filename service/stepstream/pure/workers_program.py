"""From a config to the Program that a service's workers would run, and to its arguments as traced values."""

from __future__ import annotations

import dataclasses
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stepstream.config import Config
from stepstream.config.load import weight_files
from stepstream.control.coordinator.env_params import one_lane
from stepstream.errors import ConfigError
from stepstream_proto import tree
from stepstream_proto.layout import Layout
from stepstream_proto.params import check_same
from stepstream_proto.pytrees import EnvParams, Params
from stepstream_proto.static import check_static
from stepstream_proto.tree import Tree
from stepstream_workers.compiled.lane import LaneRules
from stepstream_workers.compiled.program import Cut, Inputs, Program
from stepstream_workers.envs.build import env_of
from stepstream_workers.envs.hosted import host_of
from stepstream_workers.keys import Purpose, Wide, stream_keys
from stepstream_workers.leaves import cast, specs
from stepstream_workers.loading.job import Job, JobError, as_job_error
from stepstream_workers.protocol.environment import Environment

Seed: TypeAlias = int | np.integer | np.ndarray | jax.Array
"""One integer, which may be traced."""

_OPERATIONS_A_TURN = 3200
"""An accelerator's loop takes several steps a turn, up to this size. More would be slow to compile."""
_SMALL_STEP_BYTES = 1 << 20
"""Up to this, over all lanes, an accelerator moves a step's records in less time than it starts a kernel."""


def refuse_service_keys(config: Config) -> None:
    """Raises ConfigError for a key that asks for what only a service does."""
    gpus, on_cpu = config.workers.gpus, _is_on_cpu()
    for key, is_asked, advice in (
        ("record.dir", config.record.dir, "write the steps with `write_dataset`"),
        ("checkpoint.dir", config.checkpoint.dir, "save the state yourself, as it is a pytree"),
        ("runtime_env", config.runtime_env, "set up this process instead"),
        ("eval.every", "every" in config.eval.model_fields_set and config.eval.every, "call `evaluate`"),
        ("workers.gpus", gpus != "auto" and bool(gpus) == on_cpu, "choose the device with JAX_PLATFORMS"),
        ("policy.weights", len(weight_files(config)) > 1, "name one file, or index stacked ones by ctx.lane"),
    ):
        if is_asked:
            raise ConfigError(
                f"{key} needs a service, and stepstream.pure only computes in your own program; "
                f"remove it and {advice}, or use stepstream.start"
            )


def program_of(job: Job, reset: str, env: Environment | None = None) -> Program:
    """The job's program. `reset` is the config's `workers.reset`, and `env` is built if it is not given.

    On an accelerator `auto` resets all lanes. The loop over ended ones would stop the host at every step,
    unless XLA has options that only the outermost `jit` can give it. MuJoCo Warp stops it in any case.
    """
    try:
        env = env or env_of(dataclasses.replace(job, envs_is_default=False))
        if (host := host_of(env)) is not None:
            raise JobError(
                f"{host.name} is a host environment, which JAX cannot trace, so stepstream.pure cannot run "
                "it; use stepstream.start, with backend=inline to stay in this process"
            )
        rules = LaneRules(job, env)
        with as_job_error():
            layout = Layout(rules.spec)
    except JobError as error:
        raise ConfigError(str(error)) from None
    if _is_on_cpu() or reset == "ended" or rules.spec.impl == "warp":
        return Program(rules, layout, reset_all=reset == "all")
    return Program(
        rules,
        layout,
        reset_all=True,
        steps_a_turn=max((n for n in (2, 4) if n * rules.operations <= _OPERATIONS_A_TURN), default=1),
        packs_late=rules.spec.envs * layout.steps.nbytes <= _SMALL_STEP_BYTES,
    )


def fitted(program: Program, env_params: EnvParams) -> Program:
    """The program for checked `env_params`, which have a leading axis of lanes or have not."""
    pairs = zip(jax.tree.leaves(env_params), jax.tree.leaves(program.rules.env_params), strict=True)
    return dataclasses.replace(program, per_lane=any(given.ndim > own.ndim for given, own in pairs))


def inputs_of(
    program: Program,
    weights: Params,
    env_params: EnvParams,
    stream: Wide,
    worker: Tree,
    seq: jax.Array,
    cut: Cut | None = None,
) -> Inputs:
    """The arguments of one worker's chunk `seq`, which is uint32. Params for each lane are all workers'."""
    spec = program.layout.spec
    first_lane, period = worker * spec.envs, spec.state_period or 1

    def own(params: EnvParams) -> EnvParams:
        if not program.per_lane:
            return params
        return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, first_lane, spec.envs), params)

    # XLA would fold constant params into the arithmetic, and so round otherwise than in a service.
    weights, env_params, cut = lax.optimization_barrier((weights, env_params, cut))
    return Inputs(
        weights,
        own(env_params),
        stream_keys(stream, Wide(seq).times(Wide.of(spec.unroll)), spec.unroll + 1, jnp),
        stream_keys(stream, Wide.of(0), 1, jnp)[0, Purpose.PARAMS],
        first_lane,
        (seq % period * (-spec.unroll % period) % period).astype(np.int32),
        cut and Cut(cut.is_due, own(cut.env_params)),
    )


def as_seed(seed: Seed) -> Wide:
    """A seed's 64 bits. One that is not traced stays on the host."""
    if np.ndim(seed) or not jnp.issubdtype(getattr(seed, "dtype", type(seed)), np.integer):
        raise TypeError(
            f"a seed is one integer, not {seed!r}; jax.random.bits(key) makes one of a key, and jax.vmap "
            "takes several"
        )
    if isinstance(seed, jax.core.Tracer):
        seed = seed.reshape(1)
        high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
        return Wide(seed.astype(np.uint32), high.astype(np.uint32))
    if not 0 <= int(seed) < 2**64:
        raise ValueError(f"seed={seed} must be from 0 to 2**64 - 1")
    return Wide.of(int(seed))


def checked_weights(rules: LaneRules, params: Params) -> Params:
    """The arrays of `params`. Raises ValueError unless they are like the policy's own."""
    check_static(jax.tree.map(_unless_traced, params), rules.static_weights(), "the weights")
    return _like(rules.arrays(params), rules.weights, "the weights")


def checked_env_params(rules: LaneRules, env_params: EnvParams, per_lane: bool) -> EnvParams:
    """`env_params` as arrays. Raises ValueError unless they, or each lane's, are like the environment's."""
    what, job = "the environment's params", rules.job
    check_static(jax.tree.map(_unless_traced, env_params), rules.static_env_params(), what)
    return _like(env_params, rules.env_params, what, job.workers * job.envs if per_lane else None)


def _like(values: Tree, like: Tree, what: str, lanes: int | None = None) -> Tree:
    """`values` in the node types of `like`, with which its leaves must agree, in each of any `lanes`."""
    given = {path: jnp.asarray(leaf) for path, leaf in tree.items(values)}
    expected = dict(tree.items(specs(like)))
    check_same(one_lane({path: specs(leaf) for path, leaf in given.items()}, lanes, what), expected, what)
    return cast(jax.tree.unflatten(jax.tree.structure(like), [given[path] for path in expected]), like)


def _unless_traced(leaf: Tree) -> Tree:
    return None if isinstance(leaf, jax.core.Tracer) else leaf


def _is_on_cpu() -> bool:
    return jax.default_backend() == "cpu"

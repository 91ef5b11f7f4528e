"""A host environment and its policy, built, with the shape and dtype of every value that they make."""

from __future__ import annotations

import dataclasses
import functools
import logging

import jax
import numpy as np

from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.last_info import LATE, LATE_BYTES, SCORE, score_entry, small_entries
from stepstream_proto.pytrees import Action, Extras, Observation, Params, PolicyState
from stepstream_proto.spaces import ArraySpace, map_actions
from stepstream_proto.spec import ArraySpec, Spec, reward_spec, stacked_leaves
from stepstream_proto.stacks import observations
from stepstream_proto.tree import Tree
from stepstream_workers.envs.hosted import host_of
from stepstream_workers.host.lanes import check_lanes
from stepstream_workers.info import split_info
from stepstream_workers.leaves import specs, strong, zero_action
from stepstream_workers.loading.job import Job, JobError, as_job_error
from stepstream_workers.policy import Context, HostPolicy
from stepstream_workers.protocol.environment import Environment, unpack
from stepstream_workers.rules import Rules, check_action
from stepstream_workers.simulators.fields import Fields
from stepstream_workers.simulators.sample import Sample

log = logging.getLogger("stepstream")


class HostRules(Rules):
    """The Rules of a host environment. `first_state` is one lane's policy state at an episode's start."""

    def __init__(self, job: Job, env: Environment) -> None:
        host = host_of(env)
        assert host is not None
        self.host, sample = host, host.sample
        check_lanes(host, job)
        if job.is_eval and sample.drifting:
            raise JobError(
                f"{host.name} cannot be evaluated or played under {sample.drifting}: each copy keeps its own "
                "running statistics, so a score would not be training's, nor the same twice. Normalise in "
                "the policy and the learner, with statistics that are part of the weights; or give the "
                "wrapper fixed ones, and set its update_running_mean to False"
            )
        with as_job_error():
            stacked_leaves(sample.frame, job.stack_keys)
        super().__init__(job, env)
        with as_job_error():
            reward = reward_spec(sample.reward_shape)
        info, end_info = _info_specs(sample, job, reward)
        self.spec = Spec(
            frame=specs(sample.frame),
            act=specs(zero_action(self.space)),
            info=info,
            extras=None,
            policy_state=None,
            action_space=self.space,
            envs=job.envs,
            unroll=job.unroll,
            n_frames=job.n_frames,
            padding=job.padding,
            layout=job.layout,
            state_period=job.state_period,
            end_info=end_info,
            reward=reward,
            stack_keys=job.stack_keys,
        )
        self.fields = Fields(self.spec, host.convert, is_named=job.info is not None)
        if isinstance(self.policy, HostPolicy):
            self.first_state, extras = self._try_out()
        else:
            self.first_state, extras = self.trace_policy(strong(sample.frame), reward)
        self.spec = dataclasses.replace(self.spec, extras=specs(extras), policy_state=specs(self.first_state))

    def act_on_host(
        self, params: Params, rng: np.random.Generator, obs: Observation, state: PolicyState, ctx: Context
    ) -> tuple[Action, PolicyState, Extras]:
        """A HostPolicy's actions, in the space's dtypes, its state and its extras, as NumPy arrays."""
        acted = self.policy.act(params, rng, obs, state, ctx)
        action, state, extras = unpack("policy.act", acted, "action, state, extras")
        with as_job_error():
            action = map_actions(functools.partial(self._in_space, len(ctx.lane)), self.space, action)
        return action, state, {} if extras is None else extras

    def _in_space(self, lanes: int, space: ArraySpace, action: Action) -> Action:
        check_action(space, action := as_numpy(action, "the action"), (lanes,))
        if action.ndim > 1 and len(action) != lanes:
            raise JobError(
                f"policy.act returned an action of shape {action.shape}; put the axis of lanes first"
            )
        return action.reshape(-1, *space.shape).astype(jax.dtypes.canonicalize_dtype(space.dtype))

    def _try_out(self) -> tuple[PolicyState, Extras]:
        """A HostPolicy's first state, in the dtypes of its later ones, and its extras, for one lane."""
        lanes, spec = self.job.envs, self.spec
        if hasattr(self.policy.params, "state_dict"):
            raise JobError("a HostPolicy's params must be arrays, not a module; give its state_dict()")

        def each_lane(values: Tree) -> Tree:
            return tree.map_leaves(lambda leaf: np.repeat(leaf[None], lanes, axis=0), values)

        def one_lane(name: str, values: Tree) -> Tree:
            for path, leaf in tree.items(values := tree.map_leaves(lambda x: as_numpy(x, name), values)):
                if leaf.shape[:1] != (lanes,):
                    raise JobError(
                        f"policy.act returned the shape {leaf.shape} for {'.'.join((name, *path))}; a "
                        f"HostPolicy's results have a leading axis of lanes, here {lanes}"
                    )
            return tree.map_leaves(lambda leaf: leaf[0, ...], values)

        given = tree.map_leaves(lambda leaf: as_numpy(leaf, "the state"), self.policy.state)
        frames = tree.leaves(each_lane(self.host.sample.frame))

        def call(state: PolicyState) -> tuple[PolicyState, Extras]:
            obs = observations(
                spec, [np.stack([leaf] * spec.depth, 1) for leaf in frames], np.zeros(lanes, int)
            )
            before = zero_action(self.space), np.zeros(spec.reward.shape, np.float32), np.array(True)
            ctx = self.context(np.arange(lanes, dtype=np.int32), *each_lane(before))
            params, rng = self.with_static(self.weights), np.random.default_rng(0)
            _, state, extras = self.act_on_host(params, rng, obs, each_lane(state), ctx)
            return one_lane("state", state), one_lane("extras", extras)

        state, _ = call(given)
        before, after = (str(tree.map_leaves(lambda leaf: list(leaf.shape), each)) for each in (given, state))
        if before != after:
            raise JobError(
                f"the policy's state has the shapes {before} in HostPolicy.state but {after} in a lane of "
                "what policy.act returns; they must agree"
            )
        first = tree.map_leaves(lambda leaf, like: leaf.astype(like.dtype), given, state)
        return first, call(first)[1]  # whose dtypes may follow the state's


def _info_specs(sample: Sample, job: Job, reward: ArraySpec) -> tuple[Tree, Tree]:
    """What is kept of `info` with each step, and with each episode's end. An evaluation needs only ends."""
    info, _ = split_info(
        sample.info, dataclasses.replace(job, is_eval=False), sample.native.unstored if sample.native else ()
    )
    end_info = specs(small_entries(sample.info))
    if not sample.has_fixed_info:
        end_info[LATE] = ArraySpec((LATE_BYTES,), np.dtype(np.uint8))
    if sample.has_score:
        end_info |= specs(score_entry(np.zeros(reward.shape), np.zeros(()), np.False_))
    if job.is_eval:
        return {SCORE: end_info[SCORE]} if sample.has_score and job.keeps_score else {}, end_info
    info = specs(info)
    if job.resumed_spec:
        resumed = Spec.from_data(dict(job.resumed_spec))
        info, end_info = resumed.info, resumed.end_info or end_info
    end_info = end_info if job.keeps_end_info else None
    if sample.has_score and SCORE not in (end_info or ()) and not job.has_fixed_weights:
        log.warning(
            "the checkpoint has no room for true scores, so episodes() and stats() sum the learner's "
            "rewards, life by life; evaluate() gives the true score"
        )
    return info, end_info


def as_numpy(value: object, name: str) -> Array:
    """An array of what a HostPolicy returned, which may be a PyTorch tensor on any device."""
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        value = tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor  # which NumPy lacks
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise JobError(
            f"a HostPolicy has a {type(value).__name__} for {name}; it must be an array of numbers"
        )
    return array

"""The rules that span keys. Each yields its faults: the dotted key to point at, and the message."""

import operator
import re
import sys
from collections.abc import Iterator
from typing import TypeVar

from stepstream.config.schema import Config, Section
from stepstream_workers.loading.ids import HOST_SUITES

Fault = tuple[str, str]
S = TypeVar("S", bound=Section)

MAX_CHUNK_STEPS = 2**29 - 1
HOST_ENVS = 32
_ATARI_STEPS = 27_000
"""A whole game: 108,000 frames, at 4 a step."""
_ONLY_IN_BUFFERS = "sampler", "sequence", "n_step", "samples_per_insert", "prefill", "offline", "added"


def worker_faults(config: Config, *, has_replay: bool) -> Iterator[Fault]:
    """Settings that no worker could run, with or without replay."""
    workers = config.workers
    if not (workers.count or has_replay):
        yield (
            "workers.count",
            "workers.count=0 makes no steps, and suits only a service that evaluates or is given episodes; "
            "raise it to 1",
        )
    if config.backend == "inline" and config.runtime_env:
        yield (
            "runtime_env",
            "runtime_env sets up Ray's processes, and backend=inline starts none; give this process those "
            "packages and variables and remove it, or set backend=ray",
        )
    if config.chunk_steps > MAX_CHUNK_STEPS:
        yield (
            "workers.envs",
            f"workers.envs={workers.envs:_} × workers.unroll={workers.unroll:_} is over the "
            f"{MAX_CHUNK_STEPS:_} steps that a chunk can hold; lower either",
        )
    if isinstance(files := config.policy.weights, tuple) and len(files) > workers.count * workers.envs > 0:
        yield (
            "policy.weights",
            f"policy.weights has {len(files)} files, and each needs a lane of its own; raise "
            f"workers.count={workers.count} × workers.envs={workers.envs} to that",
        )
    for name, env in (("env", config.env), ("eval.env", config.eval_env)):
        if env.randomize_on_reset and env.randomize is None:
            yield (
                f"{name}.randomize_on_reset",
                f"{name}.randomize_on_reset=true has nothing to draw from; set {name}.randomize to true or a "
                "function",
            )
    if config.frame_stack.keys is not None and not (config.frame_stack.keys and config.frame_stack.n_frames):
        yield (
            "frame_stack.keys",
            "frame_stack.keys stacks nothing; name a leaf and set frame_stack.n_frames, or leave it out",
        )


def replay_faults(config: Config) -> Iterator[Fault]:
    """Settings under which replay could not work, or would wait for ever."""
    replay, workers = config.replay, config.workers
    if replay.shards > workers.count > 0:
        yield (
            "replay.shards",
            f"replay.shards={replay.shards} is more than workers.count={workers.count}, and each worker "
            "feeds one shard; lower replay.shards or raise workers.count",
        )
    if workers.max_count is not None and workers.max_count < workers.count:
        yield (
            "workers.max_count",
            f"workers.max_count={workers.max_count} is below workers.count={workers.count}; raise it, or "
            "leave it out",
        )
    if replay.offline.data is None:
        yield from _unmet(config, ["replay.offline.share"], "replay.offline.data, a dataset")
    if replay.offline.data and replay.offline.share + (replay.added.share or 0) > 1:
        yield (
            "replay.added.share",
            f"replay.added.share={replay.added.share:g} and replay.offline.share={replay.offline.share:g} "
            "are more than a whole batch; lower either",
        )
    for name, path in (
        ("replay.prefill", replay.prefill),
        ("replay.offline.data", replay.offline.data),
        ("checkpoint.dir", config.checkpoint.dir),
    ):
        if path is not None and path == config.record.dir:
            yield "record.dir", f"record.dir={path} is also {name}; give the recording its own folder"
    if replay.mode == "queue":
        if replay.compress is True:
            yield (
                "replay.compress",
                "replay.compress=true needs replay.mode=buffer, as a queue's chunks are read in place; "
                "remove it or change the mode",
            )
        need = (
            "replay.mode=buffer, as a queue hands out each chunk once and whole; remove it or change the mode"
        )
        yield from _unmet(config, [f"replay.{name}" for name in _ONLY_IN_BUFFERS], need)
    if workers.count:
        yield from _lag_faults(config)
        yield from _capacity_faults(config)
    else:
        yield from _workerless_faults(config)


def check_scale(config: Config, workers: int) -> None:
    """Refuses a number of workers that a running service cannot have."""
    replay, most = config.replay, config.workers.max_count or config.workers.count
    if not most:
        raise ValueError("scale needs a service that began with workers, and this one has workers.count=0")
    if workers > most:
        raise ValueError(
            f"workers={workers} is more than workers.max_count={most}; start the service with a higher one"
        )
    if workers < replay.shards:
        raise ValueError(f"workers={workers} is fewer than replay.shards={replay.shards}, and each needs one")
    chunks = sum(config.all_slots[:workers])
    if replay.mode == "buffer" and (lag := config.workers.max_policy_lag) is not None:
        chunks = min(chunks, workers * (lag + 1))
    if replay.min_size > chunks * config.chunk_steps:
        raise ValueError(
            f"workers={workers} could fill replay with only {chunks * config.chunk_steps:_} steps, and "
            f"replay.min_size={replay.min_size:_}; keep more workers"
        )


def with_env_defaults(config: Config) -> Config:
    """The config with the defaults that suit its environment, as far as `env.id` shows what that is."""
    id, gymnasium = config.env.id, sys.modules.get("gymnasium")
    if str(id).partition("/")[0] in HOST_SUITES or (
        gymnasium and isinstance(id, type) and issubclass(id, gymnasium.Env | gymnasium.vector.VectorEnv)
    ):
        config = _with_default(config, "workers.envs", HOST_ENVS)
    if re.match(r"ale/|gymnasium/ALE/|envpool/.*-v5$", str(config.eval_env.id)):
        config = _with_default(config, "eval.max_steps", _ATARI_STEPS)
    return config


def with_enough_capacity(config: Config) -> Config:
    """The config with a default `replay.capacity` raised, if need be, to the least that works.

    By default added episodes have no more room than that, since a step may be large. Without workers they
    have all of it.
    """
    config = _with_default(config, "replay.capacity", least_capacity(config))
    replay = config.replay
    added = min(replay.capacity, replay.added.capacity) if config.workers.count else replay.capacity
    return _with_default(config, "replay.added.capacity", added) if replay.mode == "buffer" else config


def least_capacity(config: Config) -> int:
    """`replay.capacity`, or more if it holds less than `replay.min_size`, or no window for some worker."""
    size, count = config.chunk_steps, config.workers.count
    chunks = max(count * _slots_needed(config), _ceil_div(config.replay.min_size, size))
    return chunks * size if count and sum(config.slots) < chunks else config.replay.capacity


def _with_default(section: S, key: str, value: int) -> S:
    """The section with another default for a dotted key. It stays unset, so an override works it out anew."""
    name, _, rest = key.partition(".")
    if not rest and name in section.model_fields_set:
        return section
    changed = _with_default(getattr(section, name), rest, value) if rest else value
    return section.model_construct(set(section.model_fields_set), **dict(section) | {name: changed})


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _slots_needed(config: Config) -> int:
    """The least chunks in a worker's ring with which it always holds a complete window."""
    sequence, unroll = config.replay.sequence, config.workers.unroll
    window = config.replay.n_step
    if sequence:
        # Unless sequences start where chunks do, the ring's first may start most of a period in.
        window = max(window, sequence.length + (sequence.period - 1 if unroll % sequence.period else 0))
    return 1 + _ceil_div(window - 1, unroll)


def _longest_window(config: Config) -> tuple[int, str]:
    """The most steps that one row spans, and the setting that says so."""
    replay = config.replay
    if replay.sequence and replay.sequence.length >= replay.n_step:
        return replay.sequence.length, f"replay.sequence.length={replay.sequence.length}"
    return replay.n_step, f"replay.n_step={replay.n_step}"


def _capacity_faults(config: Config) -> Iterator[Fault]:
    replay, count, chunk = config.replay, config.workers.count, config.chunk_steps
    needed = _slots_needed(config)
    if min(config.slots) < needed:
        each = "a chunk" if needed == 1 else f"{needed} chunks, for {_longest_window(config)[1]},"
        yield (
            "replay.capacity",
            f"replay.capacity={replay.capacity:_} is too small: each worker needs {each} of "
            f"{chunk:_} steps; raise it to {count * needed * chunk:_} or lower workers.envs",
        )
    held = sum(config.slots) * chunk
    if replay.min_size > held:
        yield (
            "replay.min_size",
            f"replay.min_size={replay.min_size:_} is more than the {held:_} steps that replay holds; "
            "lower it or raise replay.capacity",
        )


def _unmet(config: Config, keys: list[str], need: str) -> Iterator[Fault]:
    """A fault for each of the keys that has left its default, since the config lacks what they `need`."""
    for key in keys:
        value, default = map(operator.attrgetter(key), (config, Config()))
        if value != default:
            yield key, f"{key if isinstance(value, Section) else f'{key}={value}'} needs {need}"


def _workerless_faults(config: Config) -> Iterator[Fault]:
    keys = ["workers.max_count", "replay.prefill", "record.dir"]
    yield from _unmet(config, keys, "workers, and workers.count=0; change either")
    if (replay := config.replay).mode == "buffer" and replay.min_size > replay.added.capacity:
        yield (
            "replay.min_size",
            f"replay.min_size={replay.min_size:_} is more than replay.added.capacity="
            f"{replay.added.capacity:_}, and workers.count=0 makes no steps; lower it or raise that capacity",
        )


def _lag_faults(config: Config) -> Iterator[Fault]:
    replay, workers = config.replay, config.workers
    if workers.max_policy_lag is None or replay.mode == "queue":
        return
    lag, chunks = f"workers.max_policy_lag={workers.max_policy_lag}", workers.max_policy_lag + 1
    if replay.samples_per_insert is not None:
        yield (
            "replay.samples_per_insert",
            f"replay.samples_per_insert={replay.samples_per_insert:g} with {lag} can deadlock: the learner "
            "would wait for steps while workers wait for weights; remove one of them",
        )
    made = workers.count * chunks * config.chunk_steps
    if replay.min_size > made:
        yield (
            "replay.min_size",
            f"replay.min_size={replay.min_size:_} would deadlock: with {lag}, workers make {made:_} steps "
            "and then wait for new weights; lower replay.min_size or raise the lag",
        )
    window, setting = _longest_window(config)
    if window > chunks * workers.unroll:
        yield (
            "workers.max_policy_lag",
            f"{setting} would deadlock: with {lag}, a lane makes {chunks * workers.unroll} steps and then "
            f"waits for new weights; raise the lag to {_ceil_div(window, workers.unroll) - 1} or raise "
            "workers.unroll",
        )

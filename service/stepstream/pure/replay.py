"""Replay on the learner's device, as pure functions."""

from __future__ import annotations

from typing import NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from stepstream.config import Config, load_config
from stepstream.config.schema import ReplayConfig
from stepstream.errors import ConfigError
from stepstream.pure import gather
from stepstream.pure.indices import add_up_to, all_mapped
from stepstream.pure.ring import Ring, RingState
from stepstream.pure.selectors import Prioritized, Uniform
from stepstream.pure.sumtree import MAX_UPDATES
from stepstream.support.arguments import whole
from stepstream_proto import tree
from stepstream_proto.device_chunk import DeviceChunk
from stepstream_proto.layout import Layout
from stepstream_proto.records import Sequence, Transition
from stepstream_proto.spec import ArraySpec, Spec
from stepstream_proto.tree import Tree
from stepstream_proto.windows import WindowRule

_KEYS = (
    *("capacity", "min_size", "n_step", "gamma", "sequence"),
    *("sampler", "alpha", "beta", "beta_final", "beta_steps"),
)
_SERVICE_KEYS = "mode", "shards", "shared_memory", "lease_s", "compress", "added"
"""How a service keeps and sends its own steps. A config may have them, since they change no chunk's rows."""
_MAX_ROWS = 2**29
"""The most records, so that an int32 can count a few laps of them."""


class ChunkMaker(Protocol):
    """What a Replay needs to know of `pure.Workers` or a `Run`."""

    @property
    def spec(self) -> Spec: ...

    @property
    def config(self) -> Config: ...


class Buffer(NamedTuple):
    """The contents of a `Replay`: a pytree of arrays, to carry, donate, map over or save."""

    ring: RingState
    selectors: dict[str, Tree]
    added: jax.Array
    """int32: the steps added so far, up to `min_size`."""


class Replay:
    """A replay buffer on the device, whose methods work under `jit`, `scan` and `vmap`.

    It stores each frame once, and gives the rows that a service's buffer does. A buffer is updated in place
    when it is a loop's carry or a donated argument; any other call that returns one has to copy it.

    Args:
        source: The `Workers` or `Run` whose chunks it takes.
        final_frames: How many episodes' final frames to keep: by default, one for every 8 steps of
            `capacity`. Under shorter episodes the oldest steps go early, with their final frames.
        **keys: Keys of the config's `replay`, which win over the source's: `capacity`, `min_size`, `n_step`,
            `gamma`, `sequence`, `sampler`, `alpha`, `beta`, `beta_final` and `beta_steps`.

    Raises:
        ConfigError: For a key that is wrong, or that only a service can honour.

    Example:
        ```python
        replay = pure.Replay(workers, capacity=100_000, n_step=3)
        state, chunk = workers.unroll(state, params)
        buffer = replay.add(replay.init(), chunk)
        batch = replay.sample(buffer, key, 256)
        ```
    """

    def __init__(self, source: ChunkMaker, *, final_frames: int | None = None, **keys: object) -> None:
        if not isinstance(getattr(source, "spec", None), Spec):
            raise TypeError(f"Replay takes pure.Workers or a Run, not a {type(source).__name__}")
        self.spec: Spec = source.spec
        """The shapes and dtypes of its steps."""
        config = _config(source, keys)
        self.config: ReplayConfig = config.replay
        """Its settings, with every default filled in."""
        replay, rules = config.replay, {"sample": WindowRule(config.replay.n_step, 1, cut=True)}
        if replay.sequence:
            rules["sequences"] = WindowRule(replay.sequence.length, replay.sequence.period, cut=False)
        kind, rule = list(rules.items())[-1]
        self._ring = ring = Ring(
            Layout(self.spec),
            len(config.all_slots),
            max(config.slots) * self.spec.unroll,
            rule._replace(length=max(rule.length, replay.n_step)),
            None if final_frames is None else whole("final_frames", final_frames, 0),
        )
        if ring.zero_row > _MAX_ROWS:
            raise ConfigError(
                f"replay.capacity={replay.capacity:_} needs {ring.zero_row:_} records with its final frames, "
                f"and a device can index {_MAX_ROWS:_}; lower it"
            )
        self._selectors: dict[str, Uniform | Prioritized] = (
            {kind: Prioritized(ring, rule, replay)}
            if replay.sampler == "prioritized"
            else {kind: Uniform(ring, rule) for kind, rule in rules.items()}
        )
        self._min_size = max(replay.min_size, 1)
        self.init, self.add = jax.jit(self.init), jax.jit(self.add)  # type: ignore[method-assign]
        self._update = jax.jit(self._with_priorities)
        self._draw = jax.jit(self._drawn, static_argnums=(0, 3))

    def init(self) -> Buffer:
        """An empty buffer."""
        selectors = {kind: selector.init() for kind, selector in self._selectors.items()}
        return Buffer(self._ring.init(), selectors, jnp.int32(0))

    def add(self, buffer: Buffer, chunk: DeviceChunk) -> Buffer:
        """The buffer with a chunk from `Workers.unroll` or `Run.chunks` in it, in place of its oldest steps.

        Workers may come in any order. No stack, return or sequence spans a chunk that is missing, or a
        restart.
        """
        self._check_buffer(buffer)
        self._check_chunk(chunk)
        ring, added = self._ring.add(buffer.ring, chunk)
        selectors = {
            kind: selector.add(buffer.selectors[kind], ring, chunk.worker, added)
            for kind, selector in self._selectors.items()
        }
        steps = len(chunk.worker) * self.spec.chunk_steps
        return Buffer(ring, selectors, add_up_to(buffer.added, steps, self._min_size))

    def size(self, buffer: Buffer) -> jax.Array:
        """The steps that it holds: in the end `capacity`, unless episodes are short or chunks are lost."""
        return self._ring.size(buffer.ring)

    def can_sample(self, buffer: Buffer) -> jax.Array:
        """Whether `min_size` steps have been added, and there is a row to draw.

        Under `vmap` it waits until every buffer that has `min_size` steps has a row. So seeds that add alike
        get one value, and a `lax.cond` on it stays a branch.
        """
        has_rows = [selector.has_any(buffer.selectors[kind]) for kind, selector in self._selectors.items()]
        has_steps = buffer.added >= self._min_size
        return jnp.logical_and(has_steps, all_mapped(jnp.stack(has_rows) | ~has_steps))

    def sample(self, buffer: Buffer, key: jax.Array, n: int) -> Transition:
        """`n` independent n-step transitions. With no row to draw, they mean nothing and weigh 0."""
        if "sample" not in self._selectors:
            raise ValueError("with replay.sequence, priorities belong to sequences; call sequences()")
        return cast(Transition, self._draw("sample", buffer, key, whole("n", n, 1)))

    def sequences(self, buffer: Buffer, key: jax.Array, n: int) -> Sequence:
        """`n` of the sequences that `replay.sequence` describes, drawn as in `sample`."""
        if "sequences" not in self._selectors:
            raise ValueError("sequences() needs replay.sequence, such as {'length': 80, 'period': 40}")
        return cast(Sequence, self._draw("sequences", buffer, key, whole("n", n, 1)))

    def update_priorities(self, buffer: Buffer, keys: ArrayLike, priorities: ArrayLike) -> Buffer:
        """The buffer with new priorities for the rows of those keys. Of two for one row, the last wins.

        A priority that is not finite, or whose row has gone, changes nothing, and `ignored` counts it. `beta`
        moves to `beta_final` with the steps that are given priorities.
        """
        return cast(Buffer, self._update(buffer, jnp.asarray(keys), jnp.asarray(priorities, np.float32)))

    def ignored(self, buffer: Buffer) -> dict[str, jax.Array]:
        """How many priorities were ignored: as `stale`, since their row had gone, and as `not_finite`."""
        stale, not_finite = buffer.selectors[self._prioritized("ignored")[0]].ignored
        return {"stale": stale, "not_finite": not_finite}

    def _drawn(self, kind: str, buffer: Buffer, key: jax.Array, n: int) -> Transition | Sequence:
        self._check_buffer(buffer)
        config, rows = self.config, self._selectors[kind].draw(buffer.selectors[kind], key, n)
        if config.sequence and kind == "sequences":
            return gather.sequences(self._ring, buffer.ring, rows, config.sequence.length, config.gamma)
        return gather.transitions(self._ring, buffer.ring, rows, config.n_step, config.gamma)

    def _with_priorities(self, buffer: Buffer, keys: jax.Array, priorities: jax.Array) -> Buffer:
        kind, selector = self._prioritized("update_priorities")
        self._check_buffer(buffer)
        if ArraySpec.of(keys) != ArraySpec((*priorities.shape, 2), np.dtype(np.uint32)):
            raise ValueError(
                f"keys are {ArraySpec.of(keys)} and priorities {ArraySpec.of(priorities)}; give a batch's "
                "`key`, and one priority for each of its rows"
            )
        whole("the number of priorities", priorities.size, 0, MAX_UPDATES)
        updated = selector.update(
            buffer.selectors[kind], buffer.ring, keys.reshape(-1, 2), priorities.ravel()
        )
        return buffer._replace(selectors={kind: updated})

    def _prioritized(self, call: str) -> tuple[str, Prioritized]:
        kind, selector = next(iter(self._selectors.items()))
        if not isinstance(selector, Prioritized):
            raise ValueError(f"{call}() needs replay.sampler=prioritized")
        return kind, selector

    def _check_buffer(self, buffer: object) -> None:
        """No index is checked on the device, so the arrays of another Replay would be misread in silence."""
        if jax.tree.map(np.shape, buffer) != jax.tree.map(np.shape, jax.eval_shape(self.init)):
            raise ValueError(
                "the buffer is not one of this Replay's; begin with init(), and vmap over several"
            )

    def _check_chunk(self, chunk: object) -> None:
        if not isinstance(chunk, DeviceChunk):
            raise TypeError(
                f"add takes a chunk of Workers.unroll or Run.chunks, not a {type(chunk).__name__}"
            )
        layout, k = self._ring.layout, min(np.size(chunk.worker), self._ring.workers)
        ends = np.shape(chunk.sections.get("ends4", ()))[1:2]
        wanted = {
            name: ArraySpec((k, *spec.shape), spec.dtype)
            for name, spec in (layout.fixed | layout.ends.shaped(*ends)).items()
        }
        if (found := tree.map_leaves(ArraySpec.of, chunk.sections)) != wanted:
            raise ValueError(
                f"the chunk has sections {found}, not {wanted}; add one at a time, from its own source"
            )


def _config(source: ChunkMaker, keys: dict[str, object]) -> Config:
    """The source's workers, with the `replay` keys that a Replay honours. It refuses any other."""
    spec, replay, workers = source.spec, source.config.replay, source.config.workers
    defaults = ReplayConfig()
    for name in ReplayConfig.model_fields.keys() - _KEYS:
        default = getattr(defaults, name)
        value = keys.get(name, default if name in _SERVICE_KEYS else getattr(replay, name))
        if value not in (default, None):
            raise ConfigError(
                f"replay.{name} needs a service, and pure.Replay cannot honour it; remove it, or "
                f"pass {name}=None"
            )
    if not workers.count:
        raise ConfigError("workers.count=0 makes no chunks for a Replay; raise it")
    sizes = {"count": workers.count, "max_count": workers.max_count, "envs": spec.envs, "unroll": spec.unroll}
    own = {name: value for name, value in keys.items() if name in _KEYS or not hasattr(defaults, name)}
    given = replay.model_dump(include=set(_KEYS), exclude_unset=True)
    config = load_config({"workers": sizes, "replay": given}, {"replay": own})
    sequence, stored = config.replay.sequence, spec.state_period
    if sequence and tree.leaves(spec.policy_state) and (not stored or sequence.period % stored):
        raise ConfigError(
            f"replay.sequence.period={sequence.period} needs the policy's state where workers do "
            "not keep it; set replay.sequence in their config"
        )
    return config

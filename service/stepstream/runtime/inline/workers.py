"""Workers in the learner's process: each makes one chunk when it is told to, and stores it in its shard."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import TYPE_CHECKING

import jax

from stepstream.config import Config
from stepstream.control.producer import Producer, explain
from stepstream.control.shard.opening import allocate
from stepstream.errors import ConfigError, ServiceError
from stepstream.replay.delivery.ledger import Shape
from stepstream.replay.delivery.shard import Shard
from stepstream.support.logs import log
from stepstream_proto.chunk import Chunk
from stepstream_proto.roles import ChunkSink, PendingChunk, Start
from stepstream_workers.loop import Clock, Loop

if TYPE_CHECKING:
    from stepstream.datasets.write.assignments import RecordingSetup


def device_kind(config: Config) -> str:
    """The kind of this process's default device, which inline workers run on. Another choice is refused."""
    device, gpus = jax.devices()[0], config.workers.gpus
    if gpus != "auto" and bool(gpus) == (device.platform == "cpu"):
        raise ConfigError(
            f"workers.gpus={gpus:g}, but backend=inline runs on this process's default JAX device, {device}; "
            "set workers.gpus=auto, or choose the device with JAX_PLATFORMS"
        )
    kind: str = device.device_kind
    return kind


def failure(error: Exception, worker: int) -> Exception:
    """The error that Ray's backend would raise. For one in the user's code, a debugger finds its frames."""
    explained = explain(error, worker)
    return explained.with_traceback(error.__traceback__) if type(explained) is ServiceError else explained


def warn_of_nan(producer: Producer) -> bool:
    """Returns whether the worker has met one."""
    if producer.first_nan is not None:
        log.warning("%s; later NaNs get no warning", producer.first_nan)
    return producer.first_nan is not None


class Uninterrupted:
    """A block that Ctrl-C waits for, so that it cannot leave a shard with half a change."""

    def __enter__(self) -> None:
        self._frames: list[FrameType | None] = []
        self._handler = signal.getsignal(signal.SIGINT)
        if callable(self._handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, lambda _, frame: self._frames.append(frame))
        else:
            self._handler = None

    def __exit__(self, kind: object, error: object, frames: TracebackType | None) -> None:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._handler)
            if self._frames:
                self._handler(signal.SIGINT, self._frames[0])


class ShardSink:
    """The ChunkSink of a worker whose shard is in the same process."""

    def __init__(self, shard: Shard, worker: int, shape: Shape) -> None:
        self._shard, self._worker, self._shape = shard, worker, shape
        allocate(shard, shape)
        shard.resume(worker, shape)

    @property
    def lost(self) -> int:
        return self._shard.accounts[self._worker].lost

    @property
    def delivered(self) -> int:
        """The seq below which no chunk will be made again."""
        return self._shard.next_seqs[self._worker]

    def starts(self) -> Iterator[Start]:
        """Where the last stored chunk stopped, each time that it is asked."""
        shard, worker = self._shard, self._worker
        while True:
            state = shard.state(worker)
            if state is not None and not self._shape.state_bytes:  # a simulator's was not saved: leave a gap
                shard.put(worker, shard.accounts[worker].incarnation, (), state.seq + 1)
                state = None
            yield Start(shard.next_seqs[worker], state)

    def may_start(self, seq: int, policy_version: int) -> bool:
        return True

    def send(self, chunk: Chunk) -> None:
        self._shard.store(chunk)


class InlineWorker:
    """One worker's source and sink. `opened` closes them."""

    def __init__(
        self,
        producer: Producer,
        shard: Shard,
        record: RecordingSetup | None,
        device: str,
        clock: Clock,
        opened: contextlib.ExitStack,
    ) -> None:
        self.producer, self.shard, self._clock = producer, shard, clock
        source = producer.source
        self.number = source.worker
        replay = ShardSink(shard, self.number, Shape(source.spec.to_data(), source.state_bytes))
        self._sink: ChunkSink = replay
        source.compile()
        if record is not None:
            from stepstream.datasets.write.worker_side import recording_sink  # loads PyArrow

            self._sink = opened.enter_context(recording_sink(replay, record, source, device, clock))
        self._starts = self._sink.starts()
        self._loop = Loop(
            source, self._sink, producer.refresh, threading.Event(), clock, shard.settings.max_policy_lag
        )
        """Its rules are followed here one chunk at a time, so it is never run."""
        self._is_in_step = False
        """False once an interrupt has left the source anywhere but after the stored and pending chunks."""
        self._pending: PendingChunk | None = None

    def begin(self) -> bool:
        """Starts the next chunk if none is pending, and returns whether the policy lag allows one."""
        if self._pending is not None and self._is_in_step:
            return True
        self.producer.refresh()
        if not self._is_in_step:
            self._pending = None
            with Uninterrupted():
                start = next(self._starts)
            self._loop.go_to(start)
            self._is_in_step = True
        if not self._loop.may_start():
            return False
        self._is_in_step = False
        self._clock.enter("compute")
        self._pending = self.producer.source.dispatch()
        self._clock.enter("held")
        self._is_in_step = True
        return True

    def step(self) -> bool:
        """Makes and stores the next chunk, unless the policy lag forbids it. It may be interrupted."""
        if not self.begin():
            return False
        self._is_in_step = False
        self._clock.enter("compute")
        chunk = self.producer.source.fetch(self._pending)
        with Uninterrupted():
            self._clock.enter("send")
            self._sink.send(chunk)
            self._clock.enter("held")
            self._pending, self._is_in_step = None, True
        return True

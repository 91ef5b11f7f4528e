"""The kind of shard server for each `replay.mode`."""

from __future__ import annotations

from stepstream.control.shard.buffer_server import BufferServer
from stepstream.control.shard.shard_server import QueueServer

SERVERS: dict[str, type[BufferServer | QueueServer]] = {"buffer": BufferServer, "queue": QueueServer}

"""The kind of shard server for each `replay.mode`."""

from __future__ import annotations

from typing import Any

from stepstream.control.shard.buffer_server import BufferServer
from stepstream.control.shard.shard_server import QueueServer, ShardServer

SERVERS: dict[str, type[ShardServer[Any]]] = {"buffer": BufferServer, "queue": QueueServer}

"""Another name of BufferShard."""

from stepstream.replay.delivery.buffer import BufferShard as OpenBuffer

__all__ = ["OpenBuffer"]

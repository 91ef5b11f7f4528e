"""The delivery protocol: how chunks reach a shard, and a queue's learners, once and in order."""

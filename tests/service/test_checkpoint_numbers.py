"""The numbers that the supervisor gives its checkpoints."""

from unittest import mock

import numpy as np

from stepstream.config import load_config
from stepstream.control.coordinator.weights import Channels
from stepstream.control.messages import ENV, POLICY, Blob
from stepstream.control.plan import Plan
from stepstream.control.supervisor.checkpointer import Checkpointer


def test_waiting_for_a_silent_actor_skips_no_number(tmp_path):
    plan, coordinator = Plan.of(load_config({"checkpoint": str(tmp_path)})), mock.Mock()
    coordinator.until().download.return_value = dict.fromkeys((POLICY, ENV), Blob(0, np.zeros(1, np.uint8)))
    silent = iter(["shard 0", "shard 0"])
    checkpointer = Checkpointer(plan, 2, coordinator, [], Channels(), lambda: next(silent, None))
    checkpointer.save(10)
    assert checkpointer.newest == 1

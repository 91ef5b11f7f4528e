"""The supervisor's orders to the workers' sinks reach the coordinator."""

import contextlib
from types import SimpleNamespace

import numpy as np

from stepstream import load_config
from stepstream.control.plan import Plan
from stepstream.control.supervisor.supervisor import Supervisor


def test_an_order_that_is_added_to_the_last_dict_is_announced():
    announced = []
    peer = SimpleNamespace(send=lambda method, args, *_: lambda: announced.append(sorted(args[0].orders)))
    actors = SimpleNamespace(peer=lambda *_: peer, coordinator=None, shards=[], workers={})
    config = load_config()
    plan = Plan.of(config, has_replay=False)
    supervisor = Supervisor(config, plan, np.zeros(0, np.uint8), actors, contextlib.ExitStack())
    supervisor.order(orders := {"first": 1})
    orders["restarted"] = 2
    supervisor.order(orders)
    assert announced == [["first"], ["first", "restarted"]]

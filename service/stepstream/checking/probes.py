"""How `check` plays a job. The host's probe imports Gymnasium, so it is loaded only if needed."""

from __future__ import annotations

from stepstream.checking import probe
from stepstream.checking.resets import Leaves
from stepstream_workers.compiled.lane import LaneRules
from stepstream_workers.rules import Rules


def play(rules: Rules, steps: int | None) -> probe.Played:
    if isinstance(rules, LaneRules):
        return probe.play(rules, steps)
    from stepstream.checking import host_probe

    return host_probe.play(rules.job, rules.env, steps)


def first_step(rules: Rules) -> Leaves:
    """What `play` gives as its `first_step`."""
    if isinstance(rules, LaneRules):
        return probe.first_step(rules)
    from stepstream.checking import host_probe

    return host_probe.first_step(rules.job, rules.env)

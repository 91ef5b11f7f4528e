"""Steps/s that two workers store on two cores.

  cartpole  EnvPool's; so is lander-envpool, while lander is Gymnasium's LunarLander
  pong      ALE's; alone, it is the faster of ALE and EnvPool
  mlp       stepstream acts with a 2×64 network; on Pong it reads every fourth row and column of 4 frames
  random    stepstream acts at random
  of-alone  against the simulator alone at its best, with no policy and nothing stored
  of-peers  against the faster of RLlib and TorchRL, which act with that network and collect into replay

Sample Factory has no replay, so its steps count when they reach its main process. The sides take turns. A
ratio is the median over the turns, against the other side's best mode. Its note begins with the lowest and
the highest.

A peer that is not installed is not measured. To install them, which takes the network and a C++ compiler:

    python -m benchmarks.host --install
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import report
from benchmarks.bench import Bench
from benchmarks.host import ours
from benchmarks.host.alone import alone
from benchmarks.host.rivals import rival
from benchmarks.host.tasks import CORES
from benchmarks.host.turns import Match, Side, Turns, take_turns
from benchmarks.peers import install
from benchmarks.processes import suspended
from benchmarks.report import Figure, NotMeasured, Row, short


class Peer(NamedTuple):
    label: str
    venv: str
    module: str


PEERS = {
    "rllib": Peer("RLlib", "torch", "host_rllib"),
    "torchrl": Peer("TorchRL", "torch", "host_torchrl"),
    "sample-factory": Peer("Sample Factory", "sample-factory", "host_sample_factory"),
}
WITH_REPLAY = "rllib", "torchrl"
RIVALS = {"cartpole": WITH_REPLAY, "lander": tuple(PEERS), "pong": tuple(PEERS)}
OF_ALONE = {"cartpole": 0.8, "lander": 0.85, "lander-envpool": 0.85, "pong": 0.95}
"""For the random policy, since the simulator alone has none."""
OF_PEERS = {"cartpole": 2, "lander": 1.5, "pong": 1.5}
PACKAGES = {
    "cartpole": {"envpool": "envpool"},
    "lander": {"Box2D": "gymnasium"},
    "lander-envpool": {"envpool": "envpool"},
    "pong": {"ale_py": "ale", "envpool": "envpool"},
}
"""The modules that each task needs, and the extras that have them."""
POLICIES = {"mlp": "the 2×64 policy", "random": "the random policy"}


class Comparison:
    """Rows that follow one another share a service, and only one runs at a time."""

    def __init__(self, bench: Bench, venvs: Path) -> None:
        self._bench, self._venvs = bench, venvs
        self._alone, self._peers = [Turns(2, 0.1)] * 2 if bench.quick else (Turns(5, 1.0), Turns(3, 0.8))
        self._stack, self._running = contextlib.ExitStack(), dict[tuple[str, str], ours.Service]()
        self._simulators, self._simulating = contextlib.ExitStack(), dict[str, Side]()

    def rows(self) -> Iterator[Row]:
        for task, least in OF_ALONE.items():
            for policy in "random", "mlp":
                name = f"{task}.{policy}"
                yield Row(f"{name}.stored", "steps/s", functools.partial(self._stored, task, policy))
                target = ("≥", least) if policy == "random" else None
                yield Row(f"{name}.of-alone", "×", functools.partial(self._of_alone, task, policy), target)
            for peer in RIVALS.get(task, ()):
                yield Row(f"{task}.mlp.of-{peer}", "×", functools.partial(self._of_peers, task, [peer]))
            if task in RIVALS:
                of_peers = functools.partial(self._of_peers, task, WITH_REPLAY)
                yield Row(f"{task}.mlp.of-peers", "×", of_peers, ("≥", OF_PEERS[task]))

    def close(self) -> None:
        self._simulators.close()
        self._stop_service()

    def _stop_service(self) -> None:
        self._running.clear()
        self._stack.close()

    def _stored(self, task: str, policy: str) -> Figure:
        workers = ours.config(task, policy, self._bench.quick).workers
        note = f"{POLICIES[policy]}; {workers.count} workers of {workers.envs} lanes × {workers.unroll} steps"
        return Figure.of(self._beside_alone(task, policy).ours, note)

    def _of_alone(self, task: str, policy: str) -> Figure:
        return _figure([self._beside_alone(task, policy)], f"{POLICIES[policy]} against none")

    def _of_peers(self, task: str, names: list[str]) -> Figure:
        matches = {name: self._beside_peer(task, PEERS[name]) for name in names}
        best = min(names, key=lambda name: matches[name][0].ratio.median)
        return _figure(matches[best], f"{POLICIES['mlp']} on both sides; {PEERS[best].label}")

    def _beside_alone(self, task: str, policy: str) -> Match:
        def measure() -> Match:
            service = self._service(task, policy)
            if task not in self._simulating:
                self._simulators.close()
                with suspended(service.workers):
                    side = self._simulators.enter_context(alone(task, self._alone.seconds / 5))
                self._simulating = {task: side}
            return take_turns(service.side, self._simulating[task], self._alone)

        _require(task)
        return self._bench.on_ray([task, policy], measure)

    def _beside_peer(self, task: str, peer: Peer) -> list[Match]:
        def measure() -> list[Match]:
            service, matches = self._service(task, "mlp"), []
            arguments = ["-m", f"benchmarks.peers.{peer.module}", task, *["--quick"] * self._bench.quick]
            with rival(python, arguments) as program:
                while True:
                    with suspended(service.workers):
                        side = program.next_mode()
                    if side is None:
                        return _best_first(matches)
                    matches.append(take_turns(service.side, side, self._peers))

        _require(task)
        if (python := install.installed(self._venvs, peer.venv)) is None:
            raise NotMeasured(f"{peer.label} is not installed; run this command with --install")
        return self._bench.on_ray([task, peer], measure)

    def _service(self, task: str, policy: str) -> ours.Service:
        if (task, policy) not in self._running:
            self._stop_service()
            config = ours.config(task, policy, self._bench.quick)
            self._running[task, policy] = self._stack.enter_context(ours.serving(config))
        return self._running[task, policy]


def _require(task: str) -> None:
    for module, extra in PACKAGES[task].items():
        if not importlib.util.find_spec(module):
            raise NotMeasured(f'it needs pip install ".[{extra}]"')


def _best_first(matches: list[Match]) -> list[Match]:
    return sorted(matches, key=lambda match: match.ratio.median)


def _figure(matches: list[Match], sides: str) -> Figure:
    best, *others = matches
    note = f"{sides}: {short(best.theirs.median)} steps/s with {best.mode}, beside {short(best.ours.median)}"
    tried = "; ".join(f"{match.mode}: {short(match.theirs.median)}" for match in others)
    return Figure.of(best.ratio, note + (f" (also tried: {tried})" if others else ""))


def main() -> int:
    parser = report.parser("benchmarks.host", __doc__)
    install.add_options(parser)
    options = parser.parse_args()
    venvs = options.venvs.absolute()
    if options.install:
        return install.install_all(venvs, dict.fromkeys(peer.venv for peer in PEERS.values()))
    if hasattr(os, "sched_setaffinity"):  # or a side with more processes would get more cores
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    with Bench(options.quick) as bench, contextlib.closing(Comparison(bench, venvs)) as comparison:
        return report.exit_code(report.run(list(comparison.rows()), options))


if __name__ == "__main__":
    raise SystemExit(main())

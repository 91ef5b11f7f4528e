"""How each example is run for its score, and the curve that a run leaves."""

from __future__ import annotations

import contextlib
import csv
import secrets
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
TIMEOUT_S = 3_600
Prepare = Callable[[int, Path], contextlib.AbstractContextManager[list[str]]]


class Point(NamedTuple):
    updates: int
    steps: int
    score: float


@contextlib.contextmanager
def seeded(seed: int, scratch: Path) -> Iterator[list[str]]:
    yield ["--seed", str(seed)]


@contextlib.contextmanager
def recorded(seed: int, scratch: Path) -> Iterator[list[str]]:
    """Records a run of DQN. The offline learner has another seed, so that it starts from other weights."""
    _python(["examples/dqn.py", "--seed", str(seed), "--record", str(scratch / "recording")])
    yield [str(scratch / "recording"), "--seed", str(seed + 100)]


@contextlib.contextmanager
def served(seed: int, scratch: Path) -> Iterator[list[str]]:
    name = f"scores-{secrets.token_hex(4)}"
    command = [sys.executable, "-m", "stepstream", "serve", "examples/pytorch/service.yaml"]
    command += ["--set", f"name={name}", "--set", f"seed={seed}"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as service:
        try:
            yield ["--name", name]
        finally:
            service.terminate()


class Example(NamedTuple):
    command: str
    """What follows `python`; `{scratch}` is a folder of the run's own."""
    needs: str = "optax"
    """A module that it imports and that may be missing."""
    prepare: Prepare = seeded
    """Sets up what a run needs, and gives the arguments that select its seed."""


ACROBOT = "--config examples/acrobot.yaml --target -90 --updates 12000 --keep-going --score-every 1000"
EXAMPLES = {
    "breakout.example": Example("examples/breakout.py", "gymnax"),
    "breakout.plain": Example("-m benchmarks.scores.plain_breakout", "gymnax"),
    "dqn": Example("examples/dqn.py"),
    "ppo": Example("examples/ppo.py --logdir {scratch}"),
    "sac": Example("examples/sac.py"),
    "pure_sac": Example("examples/pure_sac.py"),
    "acrobot": Example(f"examples/dqn.py {ACROBOT}", "gymnasium"),
    "apex": Example("examples/apex.py"),
    "recurrent": Example("examples/recurrent.py"),
    "her": Example("examples/her.py"),
    "demonstrations": Example("examples/demonstrations.py"),
    "ippo": Example("examples/ippo.py", "jaxmarl"),
    "self_play": Example("examples/self_play.py", "pgx"),
    "alphazero": Example("examples/alphazero.py", "mctx"),
    "plr.prioritized": Example("examples/plr.py"),
    "plr.uniform": Example("examples/plr.py --uniform"),
    "data_parallel": Example("examples/data_parallel.py"),
    "offline": Example("examples/offline.py", prepare=recorded),
    "pytorch.learner": Example("examples/pytorch/learner.py", "torch", served),
    "pytorch.host_ppo": Example("examples/pytorch/host_ppo.py", "torch"),
}


def curve(name: str, seed: int, folder: Path) -> list[Point]:
    """The run's curve, from `folder` if an earlier call left it there. A score is its file's last column."""
    kept = folder / f"{name}.{seed}.csv"
    if not kept.exists():
        example, draft = EXAMPLES[name], kept.with_suffix(".draft")
        with tempfile.TemporaryDirectory() as scratch, example.prepare(seed, Path(scratch)) as seeding:
            words = [word.format(scratch=scratch) for word in shlex.split(example.command)]
            _python([*words, *seeding, "--csv", str(draft)])
        draft.replace(kept)
    _, *rows = csv.reader(kept.read_text().splitlines())
    return [Point(int(row[0]), int(row[1]), float(row[-1])) for row in rows]


def _python(arguments: list[str]) -> None:
    """An example that falls short of its target also exits with 1, and its score counts like any other."""
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=TIMEOUT_S, check=False
    )
    if done.returncode and "(short of " not in done.stdout:
        print(*done.stderr.splitlines()[-40:], sep="\n", file=sys.stderr)
        raise RuntimeError(f"python {shlex.join(arguments)} ended with {done.returncode}")

"""Faults that overlap, dealt by signal to processes that this one started, directly or through its Ray.

Each fault is a function of a `Victims`. It returns once the harm is done, and leaves recovery to the service.
"""

import contextlib
import signal
import time

import psutil

from stepstream.support.waiting import Deadline

RECOVERY_S = 180
"""Whatever takes longer is a hang."""
_TITLES = {"worker": "ray::WorkerActor", "shard": "ray::ShardActor", "coordinator": "ray::CoordinatorActor"}


def wait_for(condition, what, pause_s=0.05):
    deadline = Deadline(RECOVERY_S, what)
    while not (result := condition()):
        deadline.check()
        time.sleep(pause_s)
    return result


def actors(kind):
    """The processes of that kind of actor, on this process's embedded Ray. Also those still starting."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "".join(process.cmdline()).startswith(_TITLES[kind]):
                found.add(process)
    return found


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Victims:
    """The processes of a trial that is in good health, by (kind, index), and what was done to them."""

    def __init__(self, trial, rng):
        self.trial, self.rng, self.frozen, self.done = trial, rng, [], []
        self._processes = {name: psutil.Process(pid) for name, pid in trial.pids().items()}

    def pick(self, count, *, learners=True):
        """That many. Often a worker and its own shard are among them, which is the hardest case."""
        names = sorted(name for name in self._processes if learners or name[0] != "learner")
        self.rng.shuffle(names)
        shards = sum(kind == "shard" for kind, _ in names)
        if count > 1 and shards and self.rng.random() < 0.6:
            worker = next(name for name in names if name[0] == "worker")
            pair = self.rng.sample([worker, ("shard", worker[1] % shards)], 2)
            names = pair + [name for name in names if name not in pair]
        return names[:count]

    def send(self, sign, *names):
        for name in names:
            self.done.append(f"{sign.name} {name[0]} {name[1]}")
            self.frozen += [self._processes[name]] * (sign == signal.SIGSTOP)
            with contextlib.suppress(psutil.NoSuchProcess):
                self._processes[name].send_signal(sign)

    def kill_and_find_successor(self, name):
        """Returns at some point in the start of the process that takes its place."""
        before = actors(name[0])
        self.send(signal.SIGKILL, name)
        self._processes[name] = wait_for(lambda: actors(name[0]) - before, f"a new {name[0]}").pop()
        self.linger(3 if name[0] == "worker" else 0.5)

    def linger(self, most_s):
        time.sleep(most_s * self.rng.random() ** 2)


def two_kills(victims):
    victims.send(signal.SIGKILL, *victims.pick(2))


def three_kills(victims):
    victims.send(signal.SIGKILL, *victims.pick(3))


def kills_in_recovery(victims):
    first, second = victims.pick(2, learners=False)
    victims.kill_and_find_successor(first)
    victims.send(signal.SIGKILL, *victims.rng.choice([[first], [second], [first, second]]))


def kills_in_a_checkpoint(victims):
    with victims.trial.saving():
        victims.linger(0.02)
        victims.send(signal.SIGKILL, *victims.pick(victims.rng.choice((1, 2, 3))))


def freeze_and_kill(victims):
    first, second = victims.pick(2, learners=False)
    victims.send(signal.SIGSTOP, first)
    victims.linger(2)
    victims.send(victims.rng.choice((signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP)), second)


def freeze_in_recovery(victims):
    (name,) = victims.pick(1, learners=False)
    victims.kill_and_find_successor(name)
    victims.send(signal.SIGSTOP, name)


def kill_in_a_pause(victims):
    """The paused process wakes with calls and answers that are out of date."""
    first, second = victims.pick(2, learners=False)
    victims.send(signal.SIGSTOP, first)
    victims.kill_and_find_successor(second)
    victims.send(signal.SIGCONT, first)
    victims.frozen.clear()


def kills_while_scaling(victims):
    """A worker is retired and comes back. Others die as it goes, while it is away, and as it returns."""
    if not hasattr(victims.trial, "scaling"):
        return two_kills(victims)
    retired, its_shard = ("worker", 2), ("shard", 0)
    others = [name for name in victims.pick(6, learners=False) if name != retired]
    with victims.trial.scaling(2):
        victims.linger(0.5)
        victims.send(signal.SIGKILL, others[0])
    victims.send(signal.SIGKILL, its_shard)
    with victims.trial.scaling(3):
        victims.linger(1)
        victims.send(signal.SIGKILL, others[1])


OVERLAPPING = (
    two_kills,
    three_kills,
    kills_in_recovery,
    kills_in_a_checkpoint,
    freeze_and_kill,
    freeze_in_recovery,
    kill_in_a_pause,
    kills_while_scaling,
)

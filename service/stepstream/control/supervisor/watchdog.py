"""The watchdog, which notices that an actor has frozen. One that dies needs no watchdog: Ray restarts it."""

from __future__ import annotations

from typing import Protocol

from stepstream.support.logs import log

SILENT_S = 5.0
"""An actor that has not answered for this long is shown, and warned of, as silent."""
_PING_S = 1.5
_RESTART_S = 15.0
"""The least time that a new process gets to answer. It doubles with each one that does not."""
_LONGEST_S = 3600.0


class Actor(Protocol):
    """A process of the service, as the supervisor sees it."""

    def ping(self) -> bool:
        """Whether it has answered the last ping; if there is none under way, sends another. Never waits.

        Raises ServiceError if the actor can never start.
        """

    def restart(self) -> None:
        """Kills its process, so that another starts."""


class Watchdog:
    """Restarts an actor after `limit_s` of silence. An actor that is only busy still answers pings.

    It warns after SILENT_S. A replacement that freezes too gets the same limit or 15 s, whichever is more,
    and the 15 s double with each try.

    It counts only the time that it is told has passed, so that a supervisor which was itself stopped for a
    while kills nobody. Before the actor's first answer it leaves it to `cluster.start_timeout_s`.
    """

    def __init__(self, name: str, actor: Actor, limit_s: float) -> None:
        self.name, self._actor, self.limit_s = name, actor, limit_s
        self.silent_s = 0.0
        self.restarts = 0
        """How often it has restarted the actor since its last answer."""
        self.has_answered = False
        self._has_killed = False
        self._restarted_at_s = 0.0
        self._process_id: str | None = None

    @property
    def is_silent(self) -> bool:
        return self.silent_s > SILENT_S

    def on_answer(self) -> None:
        self.has_answered, self.silent_s, self.restarts, self._restarted_at_s = True, 0.0, 0, 0.0

    def on_report(self, process_id: str) -> bool:
        """Returns whether that process has replaced another, and then warns unless it caused that itself."""
        self.on_answer()
        last, self._process_id = self._process_id, process_id
        if last in (None, process_id):
            return False
        if not self._has_killed:
            causes = "was killed, ran out of memory, crashed in C, or lost its node"
            log.warning("%s has restarted: its process %s", self.name, causes)
        self._has_killed = False
        return True

    def tick(self, seconds: float) -> None:
        if (self.silent_s > _PING_S or not self.has_answered) and self._actor.ping():
            self.on_answer()
        if not self.has_answered:
            return
        was_silent, self.silent_s = self.is_silent, self.silent_s + seconds
        allowed_s = max(self.limit_s, min(_RESTART_S * 2 ** (self.restarts - 1), _LONGEST_S))
        if self.silent_s - self._restarted_at_s > (allowed_s if self.restarts else self.limit_s):
            self.restart(f"has not answered for {self.silent_s:.0f} s")
        elif self.is_silent and not was_silent and not self.restarts:
            log.warning(
                "%s has not answered for %g s: it is frozen, restarting or cut off", self.name, SILENT_S
            )

    def restart(self, why: str, details: str = "") -> None:
        log.warning("%s %s; restarting it%s", self.name, why, details and f"\n{details}")
        self.restarts, self._restarted_at_s = self.restarts + 1, self.silent_s
        self._has_killed = True
        self._actor.restart()

"""Which of a session's requests the service left without an answer. Pure."""

from __future__ import annotations

import itertools
import threading
from dataclasses import dataclass

_HUNG_UP = "the agent stopped waiting for a reply, and did not ask again"


@dataclass(eq=False)
class Attempt:
    """One HTTP request. Two that share a key ask for the same."""

    keys: set[bytes]
    """Hashes of its body and, once that is known, of its prompt."""
    began: int
    failed: int = 0
    cause: str = ""


class RequestLog:
    """A session's waiting and failed requests. An answered retry makes up for a failure. Safe from any thread."""

    def __init__(self) -> None:
        self._waiting: set[Attempt] = set()
        self._failed: list[Attempt] = []
        self._clock, self._answered_at = itertools.count(1), 0
        self._lock = threading.RLock()

    @property
    def error(self) -> str | None:
        """The cause of the first failure that no retry has made up for."""
        with self._lock:
            return self._failed[0].cause if self._failed else None

    def begin(self, *keys: bytes) -> Attempt:
        with self._lock:
            self._waiting.add(attempt := Attempt(set(keys), next(self._clock)))
            return attempt

    def answered(self, attempt: Attempt) -> None:
        """One that began before a failure is no retry of it, but its twin."""
        with self._lock:
            self._waiting.discard(attempt)
            self._answered_at = next(self._clock)
            self._failed = [
                each for each in self._failed if each.failed > attempt.began or not each.keys & attempt.keys
            ]

    def has_refused(self, attempt: Attempt) -> bool:
        """Whether an earlier one that asked for the same got an error of ours, and no answer since."""
        with self._lock:
            return any(each.keys & attempt.keys and each.cause != _HUNG_UP for each in self._failed)

    def forget(self, attempt: Attempt) -> None:
        """The request itself was bad, or its retry has taken its place."""
        with self._lock:
            self._waiting.discard(attempt)

    def fail(self, attempt: Attempt, cause: str) -> None:
        with self._lock:
            self._waiting.discard(attempt)
            attempt.failed, attempt.cause = next(self._clock), cause
            self._failed.append(attempt)

    def abandon(self, attempt: Attempt) -> None:
        """The agent has gone. That is its timeout, unless another request was answered meanwhile, as in a race."""
        with self._lock:
            if attempt in self._waiting and self._answered_at < attempt.began:
                self.fail(attempt, _HUNG_UP)
                attempt.failed = attempt.began  # its retry may arrive before its end is noticed
            self._waiting.discard(attempt)

    def excuse_waiting(self) -> None:
        """Their run is cut off, and the service has not failed them."""
        with self._lock:
            self._waiting.clear()

    def abandon_all(self) -> None:
        with self._lock:
            for attempt in list(self._waiting):
                self.abandon(attempt)

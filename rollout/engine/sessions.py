"""The engine's end of the data path: each client's requests, and the tokens waiting for its next poll.

A waiting request holds no Ray call. A client has one poll open, whatever its load, and a slow client gets
fewer and longer segments, so nothing here grows beyond the tokens that its requests may produce.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

from rollout.engine.stops import StopScanner
from rollout.protocol.outputs import Note, Segment

POLL_S = 1.0
"""An empty poll returns after this long, so that the next one can show that the client lives."""


class Session:
    def __init__(self, name: str) -> None:
        self.name = name
        self.requests: dict[int, Request] = {}
        self.seen = time.monotonic()
        self._outbox: list[Segment] = []
        self._open: dict[int, Segment] = {}
        self._ready, self._urgent = asyncio.Event(), asyncio.Event()
        self._polling = False
        self._last_tick = 0.0
        self._low = 1

    def append(
        self, sample: int, version: int, tokens: list[int], logprobs: list[float], note: Note | None
    ) -> None:
        segment = self._open.get(sample)
        if segment is not None and note is None and segment[1] == version:
            segment[2].extend(tokens)
            segment[3].extend(logprobs)
            return
        self._open[sample] = segment = sample, version, tokens, logprobs, note
        self._outbox.append(segment)
        self._ready.set()
        if note is not None and "finish" in note and len(self.requests) < self._low:
            self._urgent.set()

    def wake(self) -> None:
        self._ready.set()
        self._urgent.set()

    @property
    def settled(self) -> bool:
        """The client has taken in every token so far."""
        return not self._outbox and (self._polling or not self.requests)

    async def take(self, interval_s: float, low: int = 1) -> list[Segment]:
        """What has gathered, no sooner than `interval_s` after the last time.

        It comes at once when a request's end leaves fewer than `low`, so that the client can send more.
        """
        self._polling, self._low, self.seen = True, low, time.monotonic()
        try:
            await _wait(self._ready, POLL_S)
            await _wait(self._urgent, self._last_tick + interval_s - time.monotonic())
        finally:
            self._polling = False
        self._ready.clear()
        self._urgent.clear()
        self._last_tick = self.seen = time.monotonic()
        segments, self._outbox, self._open = self._outbox, [], {}
        return segments


async def _wait(event: asyncio.Event, seconds: float) -> None:
    if seconds > 0 and not event.is_set():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await event.wait()


@dataclass(slots=True, eq=False)
class Request:
    id: str
    session: Session
    sample: int
    scanner: StopScanner | None = None
    in_core: bool = False
    ending: Note | None = None
    """How it will be reported, once we have asked the core to end it and await its receipt."""


def cut_at_stop(request: Request, tokens: list[int], logprobs: list[float]) -> bool:
    """Drop whatever follows a stop string, in place, and say whether there was one."""
    assert request.scanner is not None
    if (keep := request.scanner.scan(tokens)) is None:
        return False
    del tokens[keep:], logprobs[keep:]
    request.ending = {"finish": "stop", "cut": True}
    return True


async def settle(sessions: Sequence[Session], seconds: float = 2.0) -> None:
    """Give live clients the time to take what is waiting for them."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not all(session.settled for session in sessions):  # noqa: ASYNC110
        await asyncio.sleep(0.005)

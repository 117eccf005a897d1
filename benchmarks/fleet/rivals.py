"""The policies that ours is measured against. Each stands in for `RunScheduler`, in a real or simulated client."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from rollout.client.kv_room import Claim
from rollout.client.load_balancing import RunScheduler


class ByRequests(RunScheduler):
    """The policy of `a7ff696`. It counts requests, starts every agent at once, and lets vLLM evict as it will.

    A turn goes to the engine of the last. Other requests go to the engine that has fewest, with their siblings.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.requests = Counter[str]()
        self._line: deque[list[Claim]] = deque()
        self._window = self.room("").window

    def ask_start(self, claims: Sequence[Claim], chunks: Any) -> None:
        self.waiting += len(claims)
        self._line.append(list(claims))

    def ask_turn(self, claims: Sequence[Claim], chunks: Any, *_: Any) -> None:
        for claim in claims:
            claim.has_turn = True
        self.ask_start(claims, chunks)

    def grew(self, claim: Claim, tokens: int) -> None:
        pass

    def end_turn(self, claim: Claim) -> None:
        if claim.has_turn and claim.home:
            self.requests[claim.home] -= 1
        claim.turns, claim.has_turn = claim.turns + 1, False

    def end(self, claim: Claim, *, is_whole: bool = True) -> None:
        self.end_turn(claim)

    def take(self, chosen: Callable[[Claim], bool]) -> list[Claim]:
        taken = [claim for claims in self._line for claim in claims if chosen(claim)]
        self._line = deque(claims for claims in self._line if not chosen(claims[0]))
        self.waiting -= len(taken)
        return taken

    def place(
        self, now: float, ready: Collection[str], eligible: Any = None
    ) -> Iterator[tuple[str, list[Claim]]]:
        while self._line and ready:
            claims = self._line[0]
            # A commit reaches the client's view of all engines at once.
            if (eligible and eligible(claims[0]) == []) or not (choice := self._route(claims, ready)):
                return
            engine, count = choice
            placed, claims[:] = claims[:count], claims[count:]
            if not claims:
                self._line.popleft()
            self.waiting -= len(placed)
            for claim in placed:
                self._place(claim, engine)
            yield engine, placed

    def _place(self, claim: Claim, engine: str) -> None:
        if claim.has_turn:
            claim.home = engine
            self.requests[engine] += 1

    def _route(self, claims: list[Claim], ready: Collection[str]) -> tuple[str, int] | None:
        size, home = len(claims), claims[0].home
        if not claims[0].has_turn:
            return next(iter(ready)), size
        if home and self.requests[home] < 2 * self._window:
            return home, size
        engine = min(ready, key=self.requests.__getitem__)
        if (load := self.requests[engine]) >= self._window:
            return None
        fair = (self.requests.total() + self.waiting) / len(ready)
        idle_others = sum(not self.requests[other] for other in ready) - (not load)
        if size <= min(self._window, self.waiting - idle_others) and load + size <= 1.25 * fair:
            return engine, size
        return engine, max(1, min(size, int(fair) - load, self._window - load))


class Recipe(ByRequests):
    """The usual recipe: at most `most` runs at once on each engine, sticky routing, and a drain before each sync."""

    def __init__(self, *args: Any, most: float = math.inf) -> None:
        super().__init__(*args)
        self.is_draining = False
        self.running: dict[Claim, str] = {}
        self._most, self._runs = most, Counter[str]()

    def ask_turn(self, claims: Sequence[Claim], chunks: Any, *_: Any) -> None:
        super().ask_turn(claims, chunks)
        if claims[0] in self.running:
            self._line.rotate()

    def end(self, claim: Claim, *, is_whole: bool = True) -> None:
        super().end(claim)
        if claim in self.running:
            self._runs[self.running.pop(claim)] -= 1

    def _place(self, claim: Claim, engine: str) -> None:
        super()._place(claim, engine)
        if claim not in self.running:
            self.running[claim] = engine
            self._runs[engine] += 1

    def _route(self, claims: list[Claim], ready: Collection[str]) -> tuple[str, int] | None:
        if claims[0] in self.running:
            return self.running[claims[0]], 1
        engine = min(ready, key=self._runs.__getitem__)
        return None if self.is_draining or self._runs[engine] >= self._most else (engine, 1)

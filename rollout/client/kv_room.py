"""What runs claim of one engine's KV cache, and whether it has room for another. Pure. Sizes are in its blocks."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollout.client.growth import EDGES, Growth, bin_of
from rollout.protocol.kv_room import Demand, EngineLoad, KvCache

_CHUNK = 128
_FILL = 0.95
"""The share of the cache that may be expected to fill when an agent starts. A sample may use the rest."""
_FAINT = 0.05
"""Once a run is expected to hold less than this share of its peak, it has no say in whether the others fit."""
_OVERFULL = 0.97
_UNHEARD = 1 / 8
"""The share that a client takes of an engine before it has heard what other clients claim."""
_YOUNG = 0.15
"""A run with no more than this share of its expected context costs little to start again."""
_MISJUDGED = 1.5
"""Young runs give up their room if an engine is now expected to need this many times its cache."""
_FADE_S = 40.0
"""About how long an engine takes to prefill its whole cache: 20 s for 8B on H100s, and 60 s for 32B."""
_LEAST_BUSY = 0.05

Chunks = Sequence[tuple[int, int]]
"""A prompt in pieces, from its end: the hash of all tokens up to each one's end, and its length."""


def chunks_of(prompt_ids: Sequence[int], salt: Hashable) -> Chunks:
    """Prompts share KV only if they have the same `salt`."""
    chunks, key = [], hash(salt)
    for start in range(0, len(prompt_ids), _CHUNK):
        ids = prompt_ids[start : start + _CHUNK]
        chunks.append((key := hash((key, *ids)), len(ids)))
    return chunks[::-1]


@dataclass(slots=True, eq=False)
class Share:
    """One kind of work: the runs of it that wait, and how many tokens the others are expected to have."""

    queue: list[tuple[int, int, int, deque[Claim]]] = field(default_factory=list)
    """A heap, by priority and then by rank. The runs of an entry have one prompt."""
    tokens: int = 0


@dataclass(slots=True, eq=False)
class Claim:
    """The KV that one run needs. A run is a sample, an episode or a session."""

    growth: Growth
    share: Share
    priority: int
    rank: int
    """Its group's place in the order in which groups began."""
    owner: Any = None
    """Whatever waits for it to get room."""
    key: str = ""
    """An agent's name on engines."""
    chunks: Chunks = ()
    prompt: int = 0
    """The tokens of its first prompt, which other runs may share."""
    tokens: int = 0
    bin: int = 0
    """Of its growth beyond the prompt."""
    bounded: float = 0.0
    expected: int = 0
    """Its part of its share's tokens."""
    turns: int = 0
    turn_start: int = 0
    home: str | None = None
    """The engine that it last had room on."""
    room: EngineRoom | None = None
    """Set while it counts there."""
    has_begun: bool = False
    is_waiting: bool = False
    has_turn: bool = False
    """It has a request, waiting or on its engine. An agent has none in a tool call, or before it begins."""

    def advance(self) -> int:
        """Moves it to the bin of its present size, and returns the one that it was in."""
        before, self.bin = self.bin, max(self.bin, min(bin_of(self.tokens - self.prompt), self.growth.last))
        if self.bin > before:
            self.growth.passed(before, self.bin)
        return before


class _Claims:
    """The claims of one priority on one engine. A prefix that several prompts have counts once."""

    def __init__(self, per_token: float) -> None:
        self.per_token = per_token
        self.members: dict[Claim, None] = {}
        self.requests = self.grown = 0
        self.fixed = 0.0
        """For prompts and bounded layers. They are taken to stay, so the peak errs on the high side."""
        self.unshared = 0.0
        """The same, if no prompt were shared."""
        self.bins: dict[Growth, np.ndarray] = {}
        self.holders: dict[int, int] = {}
        self._peak: float | None = None
        self._is_exact = False

    @property
    def held(self) -> float:
        return self.fixed + self.grown * self.per_token

    def peak(self, *, exact: bool = False) -> float:
        """Unless it is `exact`, the runs that were added last are taken to peak together with the rest."""
        if self._peak is None or (exact and not self._is_exact):
            self._peak, self._is_exact = float(self.curve().max()) * self.per_token, True
        return self.fixed + self._peak

    def curve(self) -> np.ndarray:
        return sum((counts @ growth.table for growth, counts in self.bins.items()), np.zeros(len(EDGES)))

    def own_prompt(self, claim: Claim, holders: int) -> int:
        """The tokens of its prompt that have only so many holders: 0 before it is added, and 1 after."""
        tokens = 0 if claim.chunks else claim.prompt
        for key, length in claim.chunks:
            if self.holders.get(key, 0) != holders:
                break
            tokens += length
        return tokens

    def count(self, claim: Claim, sign: int) -> None:
        """A `sign` of 1 adds it, and -1 removes it. A chunk's holders are the chunks and claims right after it."""
        self.fixed += sign * (claim.bounded + self.own_prompt(claim, int(sign < 0)) * self.per_token)
        self.unshared += sign * (claim.bounded + claim.prompt * self.per_token)
        self.grown += sign * (claim.tokens - claim.prompt)
        for key, _ in claim.chunks:
            before = self.holders.pop(key, 0)
            if before + sign:
                self.holders[key] = before + sign
            if before and before + sign:
                break
        if claim.growth not in self.bins:
            self.bins[claim.growth] = np.zeros(claim.growth.last + 1)
        self.bins[claim.growth][claim.bin] += sign
        if sign > 0 and self._peak is not None:
            self._peak, self._is_exact = self._peak + claim.growth.peaks[claim.bin] * self.per_token, False
        else:
            self._peak = None

    def set_bounded(self, claim: Claim, blocks: float) -> None:
        more, claim.bounded = blocks - claim.bounded, blocks
        self.fixed, self.unshared = self.fixed + more, self.unshared + more

    def grow(self, claim: Claim, tokens: int) -> None:
        self.grown += tokens
        if claim.tokens - claim.prompt > EDGES[claim.bin]:
            counts = self.bins[claim.growth]
            counts[claim.advance()] -= 1
            counts[claim.bin] += 1
            self._peak = None


class EngineRoom:
    """One client's account of one engine. Claims of a lower priority take no room from those of a higher one."""

    def __init__(self, name: str, cache: KvCache, max_num_seqs: int) -> None:
        self.name, self._cache, self._max_num_seqs = name, cache, max_num_seqs
        self.window = max_num_seqs + max(2, max_num_seqs // 4)
        """The requests to keep on it: all that it can run, and some ready to take a finished one's place."""
        self.load: EngineLoad | None = None
        """Its last report, if a connection is open."""
        self.other_requests = 0
        self._by_priority: dict[int, _Claims] = {}
        self._idle: dict[Claim, tuple[float, float]] = {}
        """Each claim between turns, with the `_clock` at which it began to idle, and its size."""
        self._idle_blocks = self._clock = self._taken = 0.0

    def __iter__(self) -> Iterator[Claim]:
        return (claim for claims in self._by_priority.values() for claim in claims.members)

    def hear(self, load: EngineLoad | None, other_requests: int) -> None:
        self.load, self.other_requests, self._taken = load, other_requests, 0.0

    # The claims.

    def add(self, claim: Claim) -> None:
        if claim.priority not in self._by_priority:
            self._by_priority[claim.priority] = _Claims(self._cache.per_token)
        claims, before = self._by_priority[claim.priority], self._by_priority[claim.priority].held
        claim.room, claim.home, claim.bounded = self, self.name, self._bounded(claim)
        claim.expected = claim.prompt + claim.growth.median
        claim.share.tokens += claim.expected
        claims.members[claim] = None
        claims.count(claim, 1)
        claims.requests += 1
        self._taken += claims.held - before + claim.growth.peaks[claim.bin] * claims.per_token

    def remove(self, claim: Claim) -> None:
        self.start_turn(claim)
        claims, claim.room = self._by_priority[claim.priority], None
        del claims.members[claim]
        claim.share.tokens -= claim.expected
        claims.count(claim, -1)
        claims.requests -= 1
        if not claims.members:
            del self._by_priority[claim.priority]

    def grow(self, claim: Claim, tokens: int) -> None:
        """`claim.tokens` has just risen by so many."""
        self._by_priority[claim.priority].grow(claim, tokens)

    def start_turn(self, claim: Claim) -> None:
        if (idle := self._idle.pop(claim, None)) is not None:
            self._idle_blocks -= idle[1]
            self._by_priority[claim.priority].requests += 1

    def end_turn(self, claim: Claim) -> None:
        claims = self._by_priority[claim.priority]
        claims.set_bounded(claim, self._bounded(claim))
        size = claim.bounded + claim.tokens * self._cache.per_token
        self._idle[claim], self._idle_blocks = (self._clock, size), self._idle_blocks + size
        claims.requests -= 1

    def fade(self, seconds: float) -> None:
        """Drop the claims that have idled for too long, so that runs which wait on each other cannot deadlock.

        Computing a context again costs a busy engine much, and an idle one nothing. So a claim lasts for 2 s on an
        engine with no request, for 44 s on one that is half busy, and for longer on a fuller one.
        """
        if not self._idle:
            return
        busy = (self._busy() + sum(other.busy for other in self._others)) / self._blocks
        busy = min(max(busy, (self.requests() + self.other_requests) / self._max_num_seqs), 0.9)
        self._clock += seconds * (1 - busy) / (busy + _LEAST_BUSY)
        while self._idle and self._clock - self._idle[claim := next(iter(self._idle))][0] > _FADE_S:
            self.remove(claim)

    # Room for more.

    def requests(self, priority: float = -math.inf) -> int:
        return sum(claims.requests for level, claims in self._by_priority.items() if level >= priority)

    def runs(self, priority: int) -> int:
        own = sum(len(claims.members) for level, claims in self._by_priority.items() if level >= priority)
        return own + self._other_places(priority)

    def has_place(self, priority: int, windows: int = 1) -> bool:
        return self.requests(priority) + self._other_places(priority) < windows * self.window

    def fullness(self, priority: int) -> float:
        """For choosing among engines: the share of its requests or of its cache, whichever is more."""
        if not self.has_place(priority):
            return math.inf
        return max(self.runs(priority) / self.window, self._peak(priority) / self._blocks)

    def fits(self, claim: Claim, since: float, *, grown: bool = True) -> bool:
        """Whether it has room once it has `grown` as expected, or else as it is. It has been first in line `since`.

        An engine that nobody claims takes any run. Clients that all wait for room get it in turn.
        """
        priority, rate = claim.priority, self._cache.per_token
        waiting = [other for other in self._others if other.wanted and other.priority >= priority]
        promised = sum(other.wanted for other in waiting if other.priority > priority or other.since < since)
        # Each of them may be taking as much at this moment.
        promised += self._taken * len(waiting)
        if not (peak := self._peak(priority)) and not promised:
            return True
        claims = self._by_priority.get(priority) or _Claims(rate)
        fill = _FILL if claim.growth.has_turns else 1
        room = (fill if self.load else _UNHEARD) * self._blocks - promised
        room -= self._bounded(claim) + claims.own_prompt(claim, 0) * rate
        # A few samples, such as a judge's for another client's agents, need not wait for what those will grow to.
        is_small = claims.peak() + claim.growth.peaks[claim.bin] * rate <= (1 - _FILL) * self._blocks
        if not grown or (is_small and not claim.growth.has_turns):
            return self._held(priority) + (claim.tokens - claim.prompt) * rate <= room
        if peak + claim.growth.peaks[claim.bin] * rate <= room:
            return True
        rest = peak - claims.peak() + claims.fixed
        claims.peak(exact=True)
        own = claim.growth.table[claim.bin]
        return rest + float((claims.curve() + own)[own >= _FAINT * own.max()].max()) * rate <= room

    def excess(self) -> list[Claim]:
        """The agents that should give up their room. Those in a turn are to do so at its end."""
        chosen: list[Claim] = []
        for priority, claims in sorted(self._by_priority.items()):
            peak, held = self._peak(priority), self._held(priority)
            if held > _OVERFULL * self._blocks:
                # Other clients shed their own shares.
                over = (held - _OVERFULL * self._blocks) * claims.held / held
                chosen += self._cheapest(claims, over, is_alone=held <= claims.held * (1 + 1e-9))
            elif peak > _MISJUDGED * self._blocks:
                chosen += self._youngest(claims, (peak - _FILL * self._blocks) * claims.peak() / peak)
        return chosen

    def demands(self, first: Claim | None, since: float) -> list[Demand]:
        """For the engine to tell other clients. `first` waits for room, and has been first in line `since`."""
        total, busy = sum(claims.held for claims in self._by_priority.values()), self._busy()
        demands = [
            Demand(priority, claims.peak(exact=True), claims.held, busy * claims.held / total)
            for priority, claims in self._by_priority.items()
            if total
        ]
        if first is not None:
            tokens = first.prompt + first.growth.peaks[first.bin]
            wanted = self._bounded(first) + tokens * self._cache.per_token
            demands.append(Demand(first.priority, wanted=wanted, since=since))
        return demands

    def _cheapest(self, claims: _Claims, over: float, is_alone: bool) -> list[Claim]:
        costs = {claim: self._cost(claims, claim) for claim in claims.members if claim.growth.has_turns}
        chosen: list[Claim] = []
        for claim in sorted(costs, key=lambda claim: (costs[claim], -claim.rank)):
            if over <= 0 or (is_alone and len(chosen) + 1 == len(claims.members)):
                break
            chosen.append(claim)
            over -= claim.bounded + costs[claim] * self._cache.per_token
        return chosen

    def _youngest(self, claims: _Claims, over: float) -> list[Claim]:
        """Runs have turned out to grow more than was thought. Those that have hardly begun can wait for little."""
        chosen: list[Claim] = []
        for claim in sorted(reversed(claims.members), key=lambda claim: -claim.rank)[:-1]:
            growth = claim.growth
            cheap = self._cost(claims, claim) <= _YOUNG * (claim.prompt + growth.median)
            if over > 0 and growth.has_turns and cheap:
                chosen.append(claim)
                over -= claim.bounded + growth.peaks[claim.bin] * self._cache.per_token
        return chosen

    @staticmethod
    def _cost(claims: _Claims, claim: Claim) -> int:
        """The tokens that it would have to prefill again."""
        return claims.own_prompt(claim, 1) + claim.tokens - claim.prompt if claim.turns else 0

    @property
    def _blocks(self) -> int:
        return self.load.blocks if self.load else self._cache.blocks

    @property
    def _others(self) -> Sequence[Demand]:
        return self.load.others if self.load else ()

    def _other_places(self, priority: int) -> int:
        """However busy others keep an engine, this client may hold a part of its window."""
        return 0 if priority > 0 else min(self.other_requests, self.window * 3 // 4)

    def _bounded(self, claim: Claim) -> float:
        growth = claim.growth
        return self._cache.bounded(
            max(claim.tokens, claim.prompt + growth.median), growth.turn_tokens * growth.has_turns
        )

    def _peak(self, priority: int) -> float:
        own = sum(claims.peak() for level, claims in self._by_priority.items() if level >= priority)
        return own + sum(other.peak for other in self._others if other.priority >= priority)

    def _held(self, priority: int) -> float:
        own = sum(claims.held for level, claims in self._by_priority.items() if level >= priority)
        return own + sum(other.held for other in self._others if other.priority >= priority)

    def _busy(self) -> float:
        whole = sum(
            claims.unshared + claims.grown * claims.per_token for claims in self._by_priority.values()
        )
        return max(whole - self._idle_blocks, 0)

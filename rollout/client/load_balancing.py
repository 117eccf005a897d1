"""Which run goes on next, and on which engine. Pure: the client and the fleet simulator both call it.

Runs wait in the client, until an engine has room for them in its KV cache. So agents do not evict each
other's contexts between turns, and a long-tailed batch is spread by what engines really have left to do.

    claim = scheduler.new_claim(priority, rank, limit, "agent")
    scheduler.ask_turn([claim], chunks, tokens, max_tokens, now)
    for engine, claims in scheduler.place(now, ready): ...  # send their requests
    scheduler.grew(claim, tokens)  # as tokens arrive
    scheduler.end_turn(claim)  # and ask for the next, until
    scheduler.end(claim)
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, get_args

from rollout.client.growth import Growth, bin_of
from rollout.client.kv_room import Chunks, Claim, EngineRoom, Share
from rollout.protocol.kv_room import Demand, EngineLoad, KvCache

_SLACK = 1.25
"""How far above its fair share an engine may go to keep a prompt's samples together."""
_OUTPUT_PER_PREFILL = 16
"""An engine takes enough of a prompt's samples that they add this many tokens for each one of the prompt."""
_FADE_EVERY_S = 0.2

Eligible = Callable[[Claim], Collection[str] | None]
"""The ready engines that may run a claim's request, or None if all may."""
Work = Literal["sample", "agent", "stream's agent"]


class RunScheduler:
    """One client's runs: those that wait, and the claims of the others on each engine.

    A higher priority goes first, and then the group that began first. In a stream that is the one nearest its staleness
    bound. No run overtakes the first in line, so none starves.

    An agent's tool may itself ask for a sample or an episode, which must not wait behind every agent that has yet to
    begin. So each kind of `Work` has its own line, and the one that has least of the fleet's KV goes first.
    """

    def __init__(self, cache: KvCache, max_num_seqs: int, max_model_len: int) -> None:
        self.waiting = 0
        self.released: list[tuple[str, Claim]] = []
        """Agents whose KV an engine should evict first. The caller takes them from here, and tells the engine."""
        self.blocked: Claim | None = None
        """The first in line, if no engine had room for it."""
        self.lacks_kv = False
        """What that one lacks is room in a KV cache, and not a place among an engine's requests."""
        self._cache, self._max_num_seqs, self._max_model_len = cache, max_num_seqs, max_model_len
        self._rooms: dict[str, EngineRoom] = {}
        self._growths: dict[tuple[int, bool], Growth] = {}
        self._shares = {work: Share() for work in get_args(Work)}
        self._returning: list[Claim] = []
        """Those that have room already, and ask for a turn."""
        self._deadlines: dict[Claim, float] = {}
        self._serials = itertools.count()
        self._blocked_since = self._faded_at = 0.0
        self._may_fit = True
        """Something has changed since the first in line last found no room. Looking costs a call for each engine."""
        self._last: tuple[Chunks, EngineRoom | None, int] = ((), None, 0)
        """The last prompt that was placed, its engine, and how many of its runs went there in a row."""

    def room(self, engine: str) -> EngineRoom:
        if engine not in self._rooms:
            self._rooms[engine] = EngineRoom(engine, self._cache, self._max_num_seqs)
        return self._rooms[engine]

    def keep_engines(self, engines: Collection[str]) -> None:
        """Forget every other engine, and the claims on it."""
        self._may_fit = True
        for name in self._rooms.keys() - engines:
            room = self._rooms.pop(name)
            for claim in list(room):
                room.remove(claim)

    def hear(self, engine: str, load: EngineLoad | None, other_requests: int = 0) -> None:
        """An engine's report, or None once the connection to it has closed."""
        room = self.room(engine)
        self._may_fit |= room.load is None or bool(room.load.others)
        room.hear(load, other_requests)

    def demands(self, engine: str) -> list[Demand]:
        return self.room(engine).demands(self.blocked if self.waiting else None, self._blocked_since)

    # A run's life.

    def new_claim(self, priority: int, rank: int, limit: int, work: Work) -> Claim:
        """For a run that adds at most `limit` tokens to its prompt."""
        kind = bin_of(min(limit, self._max_model_len)), work != "sample" and self._cache.caches_prefixes
        if kind not in self._growths:
            self._growths[kind] = Growth(*kind)
        return Claim(self._growths[kind], self._shares[work], priority, rank)

    def ask_start(self, claims: Sequence[Claim], chunks: Chunks) -> None:
        """Queue agents that are not to begin until there is room. With no `chunks`, their prompt is not known yet."""
        for claim in claims:
            self._set_prompt(claim, chunks, sum(length for _, length in chunks) or claim.growth.prompt)
        self._enqueue(claims)

    def ask_turn(
        self,
        claims: Sequence[Claim],
        chunks: Chunks,
        tokens: int,
        max_tokens: int,
        deadline: float = math.inf,
    ) -> None:
        """Queue runs whose context is now `tokens` long. Only a first turn needs `chunks`.

        At the `deadline` they go to the emptiest engine, whether it has room or not.
        """
        for claim in claims:
            if not claim.turns:
                claim.growth.began(tokens, max_tokens)
                self._set_prompt(claim, chunks, tokens)
                self._may_fit = True
            elif tokens > claim.turn_start:
                claim.growth.took_turn(tokens - claim.turn_start)
            self.grew(claim, max(tokens, claim.prompt) - claim.tokens)
            claim.turn_start, claim.has_turn = tokens, True
            if deadline < math.inf:
                self._deadlines[claim] = deadline
        self._enqueue(claims)

    def ask_again(self, claim: Claim) -> None:
        """Queue a run whose request has left its engine in mid-turn."""
        self.release(claim)
        self._enqueue([claim])

    def start(self, claim: Claim, engine: str) -> None:
        """Count a run on an engine, whether that has room or not."""
        room = self.room(engine)
        if claim.room is room:
            room.start_turn(claim)
        else:
            if claim.home != engine:
                self.release(claim)
            room.add(claim)
        self._stop_waiting(claim)
        claim.has_begun = True
        if not claim.has_turn:
            room.end_turn(claim)

    def grew(self, claim: Claim, tokens: int) -> None:
        claim.tokens += tokens
        if claim.room:
            claim.room.grow(claim, tokens)
        else:
            claim.advance()

    def end_turn(self, claim: Claim) -> None:
        """The run keeps its claim through a tool call."""
        self._stop_waiting(claim)
        claim.turns, claim.has_turn = claim.turns + 1, False
        if (room := claim.room) and claim.growth.has_turns:
            self._may_fit |= not room.has_place(claim.priority)
            room.start_turn(claim)
            room.end_turn(claim)
            self._shed(room)
        else:
            self.release(claim)

    def end(self, claim: Claim, *, is_whole: bool = True) -> None:
        """Only a run that `is_whole` tells how long runs get."""
        self._stop_waiting(claim)
        self.release(claim)
        if is_whole:
            claim.growth.ended(claim.bin)

    def release(self, claim: Claim) -> None:
        if claim.room:
            claim.room.remove(claim)
        if claim.growth.has_turns and claim.home is not None and claim.turns:
            self.released.append((claim.home, claim))
        claim.home, self._may_fit = None, True

    def take(self, chosen: Callable[[Claim], bool]) -> list[Claim]:
        """Give up the waiting runs that `chosen` picks."""
        taken = []
        queued = (entry[-1] for share in self._shares.values() for entry in share.queue)
        for claim in itertools.chain(self._returning, *queued):
            if claim.is_waiting and chosen(claim):
                self._stop_waiting(claim)
                taken.append(claim)
        self._returning = [claim for claim in self._returning if claim.is_waiting]
        for share in self._shares.values():
            share.queue = [entry for entry in share.queue if any(claim.is_waiting for claim in entry[-1])]
            heapq.heapify(share.queue)
        return taken

    # From the queue to engines.

    def place(
        self, now: float, ready: Collection[str], eligible: Eligible = lambda _: None
    ) -> Iterator[tuple[str, list[Claim]]]:
        """The runs that go on now, by prompt and engine. Call it at least a few times a second."""
        if not 0 <= (elapsed := now - self._faded_at) < _FADE_EVERY_S:
            self._faded_at, self._may_fit = now, True
            for room in self._rooms.values():
                room.fade(max(elapsed, 0))
        if not self.waiting:
            self._returning, self.blocked = [], None
            for share in self._shares.values():
                share.queue.clear()
        if self.waiting and ready:
            yield from self._place_returning(ready, eligible)
        if self.waiting and ready and (self._may_fit or self.blocked is None):
            yield from self._place_queue(now, ready, eligible)
            yield from self._place_late(now, ready, eligible)
            self._may_fit = False
        elif not ready:
            self.blocked = None

    def _place_returning(
        self, ready: Collection[str], eligible: Eligible
    ) -> Iterator[tuple[str, list[Claim]]]:
        returning, self._returning = self._returning, []
        for room in {claim.room for claim in returning if claim.room}:
            self._shed(room)
        for claim in returning:
            if not claim.is_waiting:
                continue
            engines = ready if (some := eligible(claim)) is None else some
            if not engines:
                self._returning.append(claim)
            elif claim.room and claim.room.name in engines and claim.room.has_place(claim.priority, 2):
                self.start(claim, claim.room.name)
                yield claim.room.name, [claim]
            else:
                if claim.room:
                    claim.room.remove(claim)
                self._push([claim])

    def _place_queue(
        self, now: float, ready: Collection[str], eligible: Eligible
    ) -> Iterator[tuple[str, list[Claim]]]:
        before, self.blocked, passed_over = self.blocked, None, []
        fleets: dict[tuple[int, frozenset[str] | None], _RoomHeap] = {}
        since = self._blocked_since if before else now
        while self.blocked is None and (shares := [share for share in self._shares.values() if share.queue]):
            queue = min(shares, key=lambda share: (share.queue[0][0], share.tokens)).queue
            claims, placed = queue[0][-1], dict[str, list[Claim]]()
            while claims:
                if not (claim := claims[0]).is_waiting or claim.room:
                    claims.popleft()
                    continue
                # It waits for a commit to reach an engine, or for a sibling's probation, and holds up nobody.
                if (some := eligible(claim)) is not None and not some:
                    passed_over.append((queue, queue[0]))
                    break
                if (key := (claim.priority, frozenset(some) if some else None)) not in fleets:
                    fleets[key] = _RoomHeap([self.room(engine) for engine in some or ready], claim.priority)
                if (room := self._choose(claim, len(claims), fleets[key], since)) is None:
                    self.blocked, self._blocked_since = claim, since
                    break
                fleets[key].count(room)
                self.start(claims.popleft(), room.name)
                placed.setdefault(room.name, []).append(claim)
                since = now
            if self.blocked is None:
                heapq.heappop(queue)
            yield from placed.items()
        for queue, entry in passed_over:
            heapq.heappush(queue, entry)

    def _choose(self, claim: Claim, left: int, fleet: _RoomHeap, since: float) -> EngineRoom | None:
        """It is the first of `left` waiting runs of its prompt."""
        priority = claim.priority
        # A claim that has faded may still have its KV there.
        home = fleet.rooms.get(claim.home) if claim.turns else None
        if home and home.has_place(priority, 2) and home.fits(claim, since, grown=False):
            return home
        _, room, count = self._last
        if room is None or not self._stays_with_siblings(claim, left, fleet) or not room.fits(claim, since):
            room, count = fleet.emptiest(), 0
            if not (has_place := room.has_place(priority)) or not room.fits(claim, since):
                self.lacks_kv = has_place
                return None
        self._last = claim.chunks, room, count + 1
        return room

    def _stays_with_siblings(self, claim: Claim, left: int, fleet: _RoomHeap) -> bool:
        """Long samples come in groups, so they are spread unless their prompt is long beside their output."""
        chunks, room, count = self._last
        if not chunks or not claim.chunks or chunks[0] != claim.chunks[0]:
            return False
        assert room is not None
        if fleet.rooms.get(room.name) is not room or not room.has_place(claim.priority):
            return False
        fair, runs = (fleet.runs + self.waiting) / len(fleet.rooms), room.runs(claim.priority)
        return (
            count * claim.growth.median < _OUTPUT_PER_PREFILL * claim.prompt
            and (runs + left <= fair * _SLACK or runs + 1 <= fair)
            and self.waiting > fleet.empty
        )

    def _place_late(
        self, now: float, ready: Collection[str], eligible: Eligible
    ) -> Iterator[tuple[str, list[Claim]]]:
        for claim in list(itertools.takewhile(lambda each: self._deadlines[each] <= now, self._deadlines)):
            if engines := (ready if (some := eligible(claim)) is None else some):
                room = _RoomHeap(list(map(self.room, engines)), claim.priority).emptiest()
                if room.has_place(claim.priority):
                    self.start(claim, room.name)
                    yield room.name, [claim]

    def _shed(self, room: EngineRoom) -> None:
        for claim in room.excess():
            if claim.is_waiting or not claim.has_turn:
                self.release(claim)

    def _set_prompt(self, claim: Claim, chunks: Chunks, tokens: int) -> None:
        if room := claim.room:
            room.remove(claim)
        claim.chunks = chunks if self._cache.caches_prefixes else ()
        claim.prompt = claim.tokens = tokens
        if room:
            room.add(claim)
            room.end_turn(claim)

    def _enqueue(self, claims: Sequence[Claim]) -> None:
        for claim in claims:
            self.waiting, claim.is_waiting = self.waiting + (not claim.is_waiting), True
        self._returning += [claim for claim in claims if claim.room]
        if fresh := [claim for claim in claims if not claim.room]:
            self._push(fresh)

    def _push(self, claims: Sequence[Claim]) -> None:
        first, self._may_fit = claims[0], True
        # Within a group, a run that has begun goes before those that have not.
        order = next(self._serials) * (-1 if first.has_begun else 1)
        heapq.heappush(first.share.queue, (-first.priority, first.rank, order, deque(claims)))

    def _stop_waiting(self, claim: Claim) -> None:
        if claim.is_waiting:
            self.waiting, claim.is_waiting = self.waiting - 1, False
            self._deadlines.pop(claim, None)


class _RoomHeap:
    """Engines by how full they are, kept so that placing a run costs the same in a fleet of any size."""

    def __init__(self, rooms: list[EngineRoom], priority: int) -> None:
        self.rooms: dict[str | None, EngineRoom] = {room.name: room for room in rooms}
        self._priority, runs = priority, [room.runs(priority) for room in rooms]
        self.runs, self.empty = sum(runs), runs.count(0)
        self._heap = [(room.fullness(priority), place, room) for place, room in enumerate(rooms)]
        heapq.heapify(self._heap)

    def count(self, room: EngineRoom) -> None:
        """It is about to get a run."""
        self.runs += 1
        self.empty -= bool(self.empty) and not room.runs(self._priority)

    def emptiest(self) -> EngineRoom:
        """Engines only fill, so an outdated entry is too low, and can wait until it comes to the top."""
        while True:
            fullness, place, room = self._heap[0]
            if (now := room.fullness(self._priority)) <= fullness:
                return room
            heapq.heapreplace(self._heap, (now, place, room))

"""A SIMULATED engine: vLLM's rules for admitting, preempting and evicting, and a cost for each step."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.fleet.workloads import Step
from rollout.client.kv_room import Claim

_REPORT_S = 1.0
"""How often the client hears of the tokens of requests that go on."""


@dataclass(frozen=True)
class Machine:
    """One engine. A step takes `step_s`, the longer of reading the weights and multiplying, and attention."""

    gpus: int
    cache: int
    """In tokens."""
    step_s: float
    weights_s: float
    token_s: float
    kv_s: float
    """For each token of context that a decoding request reads."""
    pair_s: float = 0.0
    """For each pair of tokens in a prefill."""
    max_num_seqs: int = 1024
    batch_tokens: int = 16384
    block: int = 16

    @classmethod
    def h100s(
        cls, gpus: int, cache: int, parameters: float, layers: int, width: int, step_s: float
    ) -> Machine:
        """In bfloat16, at 2.5 TB/s and 400 TFLOP/s a GPU, with 8 KV heads of 128."""
        bytes_s, flops = 2.5e12 * gpus, 400e12 * gpus
        weights = 2 * parameters
        return cls(
            gpus,
            cache,
            step_s,
            weights / bytes_s,
            weights / flops,
            layers * 4096 / bytes_s,
            4 * layers * width / flops,
        )

    def step(self, tokens: int, context: float, pairs: float = 0) -> float:
        return (
            self.step_s
            + max(self.weights_s, tokens * self.token_s)
            + context * self.kv_s
            + pairs * self.pair_s
        )

    def forward(self, tokens: int) -> float:
        return tokens * self.token_s + tokens**2 / 2 * self.pair_s


class Clock:
    """Virtual time, and the calls that are due."""

    def __init__(self) -> None:
        self.now, self._due, self._serials = 0.0, list[Any](), itertools.count()

    def later(self, delay_s: float, call: Callable[..., Any], *args: Any) -> None:
        heapq.heappush(self._due, (self.now + delay_s, next(self._serials), call, args))

    def run_until(self, done: Callable[[], Any]) -> None:
        while not done():
            self.now, _, call, args = heapq.heappop(self._due)
            call(*args)
            if self.now > 1e6:
                raise RuntimeError("the simulated run is stuck")


@dataclass(eq=False, slots=True)
class Run:
    """A sample or an agent, as the simulated client and engines share it."""

    group: int
    prompt: int
    steps: list[Step]
    claim: Claim
    on_end: Callable[[Run], None]
    tokens: int = 0
    left: int = 0
    """To sample in this turn."""
    told: int = 0
    """The length that the client knows of."""
    computed: int = 0
    first_version: int | None = None
    arrival: int = 0
    decoding_since: int | None = None


class Engine:
    """Freed KV is a prefix cache that evicts the oldest first, after any that was released."""

    def __init__(self, machine: Machine, clock: Clock, heard: Callable[[list[Run], list[Run]], None]) -> None:
        """`heard` gets the runs that have grown, and those whose turn has ended."""
        self.counts, self.version = Counter[str](), 0
        self._machine, self._clock, self._heard = machine, clock, heard
        self._serials = itertools.count()
        self._waiting: list[tuple[int, Run]] = []
        self._running: dict[Run, None] = {}
        self._prefilling: dict[Run, None] = {}
        self._ends: list[tuple[int, int, Run, int]] = []
        self._sharers = Counter[int]()
        self._used = self._context = self._cached = 0
        self._released: OrderedDict[Any, int] = OrderedDict()
        self._kept: OrderedDict[Any, int] = OrderedDict()
        """Each has a group's prompt under its number, and what follows it under a run."""
        self._burst: list[Any] | None = None
        """The steps in progress: when they began, the time of one, and how many."""
        self._sync: tuple[int, float] | None = None
        self._told_at = 0.0

    def add(self, run: Run) -> None:
        run.arrival = next(self._serials)
        heapq.heappush(self._waiting, (run.arrival, run))
        self._interrupt()

    def release(self, run: Run) -> None:
        if run in self._kept:
            self._released[run] = self._kept.pop(run)
        if run.group in self._kept and not any(
            getattr(key, "group", None) == run.group for key in self._kept
        ):
            self._released[run.group] = self._kept.pop(run.group)

    def sync(self, version: int, pause_s: float) -> None:
        self._sync = version, pause_s
        self._interrupt()

    def _interrupt(self) -> None:
        if self._burst is None:
            self._begin(0, 0)
        elif self._burst[2] > 1:
            began, each, count = self._burst
            if (sooner := int((self._clock.now - began) / each) + 1) < count:
                self._begin(each, sooner, began)

    def _begin(self, each_s: float, count: int, began: float | None = None) -> None:
        began = self._clock.now if began is None else began
        self._burst = burst = [began, each_s, count]
        self._clock.later(began + each_s * max(count, 1) - self._clock.now, self._end_burst, burst)

    def _end_burst(self, burst: list[Any]) -> None:
        if burst is not self._burst:
            return
        steps, decoding = burst[2], len(self._running) - len(self._prefilling)
        self.counts["steps"] += steps
        self._used, self._context = self._used + steps * decoding, self._context + steps * decoding
        ended = []
        while self._ends and self._ends[0][0] <= self.counts["steps"]:
            *_, run, since = heapq.heappop(self._ends)
            if run.decoding_since == since and run in self._running:
                self._stop(run)
                ended.append(run)
        grown = []
        if self._clock.now - self._told_at >= _REPORT_S:
            grown, self._told_at = [run for run in self._running if self._catch_up(run)], self._clock.now
        if grown or ended:
            self._heard(grown, ended)
        self._burst = None
        if self._sync:
            self._take_version(*self._sync)
        elif self._running or self._waiting:
            self._schedule()

    def _take_version(self, version: int, pause_s: float) -> None:
        for run in list(self._running):
            self._preempt(run)
        self._kept, self._released, self._cached = OrderedDict(), OrderedDict(), 0
        self.version, self._sync = version, None
        self._begin(pause_s, 0)

    def _schedule(self) -> None:
        machine, is_full = self._machine, False
        while self._room() < 0 and len(self._running) > 1:
            self._preempt(max(self._running, key=lambda run: run.arrival))
            self.counts["preemptions"], is_full = self.counts["preemptions"] + 1, True
        decoding, context = len(self._running) - len(self._prefilling), self._context
        budget, pairs, prefilling = machine.batch_tokens - decoding, 0.0, list(self._prefilling)
        while budget and (prefilling or (not is_full and self._admit())):
            run = prefilling.pop(0) if prefilling else next(reversed(self._prefilling))
            chunk = min(run.tokens - run.computed, budget)
            budget, pairs = budget - chunk, pairs + chunk * (run.computed + chunk / 2)
            run.computed += chunk
            self.counts["prefill_tokens"] += chunk
            if run.computed == run.tokens:
                self._decode(run)
        self._evict()
        if (tokens := machine.batch_tokens - budget) > decoding:
            return self._begin(machine.step(tokens, context, pairs), 1)
        most = min(self._ends[0][0] - self.counts["steps"], self._room() // decoding + 1)
        count = max(min(most, int(_REPORT_S / machine.step(decoding, context))), 1)
        self._begin(machine.step(decoding, context + decoding * count / 2), count)

    def _room(self) -> int:
        """Each request wastes half a block."""
        return self._machine.cache - self._used - len(self._running) * (self._machine.block // 2 + 1)

    def _admit(self) -> bool:
        if not self._waiting or len(self._running) >= self._machine.max_num_seqs:
            return False
        run = self._waiting[0][1]
        shared, is_shared = self._whole(run.prompt), self._sharers[run.group] > 0
        if self._running and run.tokens - shared * is_shared + self._machine.block > self._room():
            return False
        heapq.heappop(self._waiting)
        prefix, own = shared if is_shared else self._take(run.group), self._take(run)
        run.computed = self._whole(min(prefix + own * (prefix == shared), run.tokens - 1))
        self._used += run.tokens - shared * is_shared
        self._sharers[run.group] += 1
        self._running[run] = self._prefilling[run] = None
        return True

    def _decode(self, run: Run) -> None:
        """The step that ends its prefill samples its first token."""
        del self._prefilling[run]
        run.decoding_since, self._context = self.counts["steps"], self._context + run.tokens
        run.first_version = self.version if run.first_version is None else run.first_version
        self._push_end(run)

    def _push_end(self, run: Run) -> None:
        heapq.heappush(
            self._ends, (self.counts["steps"] + run.left, next(self._serials), run, run.decoding_since)
        )

    def _catch_up(self, run: Run) -> bool:
        if run.decoding_since is None:
            return False
        made = self.counts["steps"] - run.decoding_since - (run.tokens - run.computed)
        run.tokens, run.left = run.tokens + made, run.left - made
        return True

    def _stop(self, run: Run) -> None:
        if self._catch_up(run):
            self._context, run.computed, run.decoding_since = self._context - run.tokens, run.tokens - 1, None
        del self._running[run]
        self._prefilling.pop(run, None)
        shared, self._sharers[run.group] = self._whole(run.prompt), self._sharers[run.group] - 1
        self._used -= run.tokens - shared
        self._keep(run, self._whole(run.computed) - shared)
        if not self._sharers[run.group]:
            self._used -= shared
            self._keep(run.group, min(shared, self._whole(run.computed)))

    def _preempt(self, run: Run) -> None:
        self._stop(run)
        heapq.heappush(self._waiting, (run.arrival, run))

    def _whole(self, tokens: int) -> int:
        return tokens - tokens % self._machine.block

    def _keep(self, key: Any, tokens: int) -> None:
        if tokens > 0:
            self._kept[key], self._cached = tokens, self._cached + tokens

    def _take(self, key: Any) -> int:
        tokens = self._kept.pop(key, 0) + self._released.pop(key, 0)
        self._cached -= tokens
        return tokens

    def _evict(self) -> None:
        while self._cached and (over := self._cached - self._room()) > 0:
            oldest = self._released or self._kept
            key = next(iter(oldest))
            cut = min(oldest[key], math.ceil(over / self._machine.block) * self._machine.block)
            oldest[key], self._cached = oldest[key] - cut, self._cached - cut
            if not oldest[key]:
                del oldest[key]

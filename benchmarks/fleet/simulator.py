"""A SIMULATED fleet under one trainer. The stream, its pacing and the scheduling of runs are the product's own code."""

from __future__ import annotations

import itertools
import logging
import statistics
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

from benchmarks.common import Unwatched
from benchmarks.fleet.engine import Clock, Engine, Machine, Run
from benchmarks.fleet.rivals import Recipe
from benchmarks.fleet.workloads import Workload
from rollout import Sampling, Trajectory
from rollout.client import agents, stream
from rollout.client.kv_room import Claim
from rollout.client.load_balancing import RunScheduler
from rollout.client.pacing import Stragglers
from rollout.config import LimitsConfig
from rollout.controller.actor import Controller
from rollout.protocol.kv_room import EngineLoad, KvCache
from rollout.protocol.messages import Versions

Policy = Callable[[KvCache, int, int], RunScheduler]
_LATENCY_S = 0.03
"""From a turn's last token to the client, which polls every 40 ms."""
_DISPATCH_S = 1.0
_PAUSE_S, _SYNC_S = 0.1, 1.0


class Fleet:
    """Plays the dispatcher, the agents and the engines for a real `Stream`, on a virtual clock."""

    gateway = None

    def __init__(self, machine: Machine, engines: int, work: Workload, policy: Policy, seed: int) -> None:
        self.clock, self.version = Clock(), 0
        self._machine, self._work, self._seed = machine, work, seed
        cache = KvCache(machine.cache // machine.block, 1 / machine.block, 1)
        self.scheduler = policy(cache, machine.max_num_seqs, work.context)
        self._engines = {str(number): Engine(machine, self.clock, self._hear) for number in range(engines)}
        for name in self._engines:
            self.scheduler.hear(name, EngineLoad(0, cache.blocks))
        self._ranks, self._is_due, self._is_woken = itertools.count(), False, False
        self._tick()

    def counts(self) -> Counter[str]:
        return sum((engine.counts for engine in self._engines.values()), Counter())

    def stream(
        self, groups: int | None, staleness: int | None, stragglers: Stragglers = "wait"
    ) -> stream.Stream:
        def call(method: Any, *_: Any) -> Any:
            is_status = method is Controller.status
            return SimpleNamespace(target_engines=len(self._engines)) if is_status else Versions(self.version)

        launch = SimpleNamespace(config=SimpleNamespace(limits=LimitsConfig()))
        service = SimpleNamespace(controller=SimpleNamespace(call=call), model=self._machine, launch=launch)
        service.codec = None
        items, sampling = itertools.islice(itertools.count(), groups), Sampling(n=self._work.group_size)
        with mock.patch.object(stream, "StreamMonitor", Unwatched):  # it reads the real clock
            made = stream.Stream(
                SimpleNamespace(service=service),
                *(items, sampling, staleness, self._work.batch, None),
                agents=self,
                stragglers=stragglers,
            )
        made._wake = self
        return made

    # The event that the stream waits on.

    def set(self) -> None:
        self._is_woken = True

    def clear(self) -> None:
        self._is_woken = False

    def wait(self, _: float) -> bool:
        self.clock.run_until(lambda: self._is_woken)
        return True

    # The trainer's calls.

    def pass_time(self, seconds: float) -> None:
        self.clock.later(seconds, (passed := list[None]()).append, None)
        self.clock.run_until(lambda: passed)

    def sync(self) -> None:
        """The weights travel while the engines decode, except under the recipe, which drains them first."""
        if isinstance(recipe := self.scheduler, Recipe):
            recipe.is_draining = True
            self.clock.run_until(lambda: not recipe.running)
        self.pass_time(_SYNC_S)
        self.version += 1
        for engine in self._engines.values():
            engine.sync(self.version, _PAUSE_S)
        if isinstance(recipe, Recipe):
            recipe.is_draining = False

    # The runs.

    def close(self) -> None:
        """It has no gateway to let go of."""

    def start(self, index: int, *_: Any) -> agents.AgentJob:
        work, job, rank = self._work, agents.AgentJob(self._work.group_size), next(self._ranks)

        def finish(run: Run) -> None:
            sample = Trajectory([], [0], [0.0], [run.first_version], finish_reason="stop")
            sample.metadata["tokens"] = run.tokens
            job._put(runs.index(run), agents.Run([sample], None, {}))

        kind = (work.context, "stream's agent") if work.has_turns else (work.max_tokens, "sample")
        claims = [self.scheduler.new_claim(0, rank, *kind) for _ in job._runs]
        runs = [
            Run(rank, work.prompt, steps, claim, finish, work.prompt)
            for steps, claim in zip(work.runs(index, self._seed), claims, strict=True)
        ]
        for run in runs:
            run.claim.owner = run
        if work.has_turns:
            self.scheduler.ask_start(claims, [(rank, work.prompt)])
            self._dispatch_soon()
        else:
            self._ask_turn(*runs)
        return job

    def _ask_turn(self, *runs: Run) -> None:
        for run in runs:
            run.left, run.told = run.steps[0].sampled, run.tokens
        first, claims = runs[0], [run.claim for run in runs]
        self.scheduler.ask_turn(claims, [(first.group, first.prompt)], first.tokens, self._work.max_tokens)
        self._dispatch_soon()

    def _hear(self, grown: list[Run], ended: list[Run]) -> None:
        for run in (*grown, *ended):
            self.scheduler.grew(run.claim, run.tokens - run.told)
            run.told = run.tokens
        for run in ended:
            self.clock.later(_LATENCY_S, self._end_turn, run)

    def _end_turn(self, run: Run) -> None:
        step = run.steps.pop(0)
        if self._work.has_turns:
            self.scheduler.end_turn(run.claim)
        if run.steps:
            run.tokens += step.observed
            self.clock.later(step.wait_s, self._ask_turn, run)
        else:
            self.scheduler.end(run.claim)
            run.on_end(run)
        self._dispatch_soon()

    def _tick(self) -> None:
        self._dispatch_soon()
        self.clock.later(_DISPATCH_S, self._tick)

    def _dispatch_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self.clock.later(0, self._dispatch)

    def _dispatch(self) -> None:
        self._is_due = False
        placed: list[tuple[str, list[Claim]]] = list(self.scheduler.place(self.clock.now, self._engines))
        while self.scheduler.released:
            name, claim = self.scheduler.released.pop(0)
            self._engines[name].release(claim.owner)
        for name, claims in placed:
            for claim in claims:
                if claim.has_turn:
                    self._engines[name].add(claim.owner)
                else:
                    self.clock.later(0, self._ask_turn, claim.owner)


def train(
    machine: Machine, gpus: int, work: Workload, policy: Policy, seed: int, stragglers: Stragglers = "wait"
) -> dict[str, float]:
    """The manual's loop. The trainer has as many GPUs as the engines, and a step costs it three forward passes."""
    fleet, period = Fleet(machine, gpus // machine.gpus, work, policy, seed), work.staleness + 1
    warm_up, tokens, ages = period + 1, 0, list[int]()
    with (
        fleet.stream(None, work.staleness, stragglers) as groups,
        mock.patch.object(logging.getLogger(stream.__name__), "disabled", True),
    ):
        for step in range(warm_up + period * max(8 // period, 2) + 1):
            batch = list(itertools.islice(groups, work.batch))
            lengths = [sample.metadata["tokens"] for group in batch for sample in group]
            if step == warm_up:
                began, before = fleet.clock.now, fleet.counts()
            elif step > warm_up:
                tokens, ages = tokens + sum(lengths), ages + [group.staleness for group in batch]
                seconds, counts = fleet.clock.now - began, fleet.counts() - before
            fleet.pass_time(3 * sum(map(machine.forward, lengths)) * machine.gpus / gpus)
            fleet.sync()
    return {
        "tokens_per_gpu_s": tokens / seconds / (2 * gpus),
        "prefilled_share": counts["prefill_tokens"] / tokens,
        "mean_staleness": statistics.fmean(ages),
        "most_staleness": max(ages),
    }

"""The pure parts of `status` and the metrics."""

import asyncio
import random
import re
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest
from rich.console import Console

from rollout.cli.status_view import render
from rollout.client.reporter import Reporter
from rollout.controller.metrics import METRICS, VLLM_METRICS
from rollout.controller.monitor import EngineHistory, Monitor, fleet_idle_cause, idle_cause
from rollout.engine.step_stats import StepStats
from rollout.protocol.activity import Activity
from rollout.protocol.messages import Health, Pause
from rollout.protocol.metrics import Histogram
from rollout.types import ClientStatus, EngineStatus, IdleCause, ServiceStatus, SyncReport


def cause(state="serving", silent_s=0, pause=None, syncing=False, busy=False, runs=None, **health):
    clients = [ClientStatus("h", 1), ClientStatus("h", 2, **runs or {})]
    return idle_cause(state, Health(**health), silent_s, pause or Pause(), syncing, clients, busy)


@pytest.mark.parametrize(
    ("facts", "want"),
    [
        ({}, "no_work"),
        ({"active": 1, "syncing": True, "runs": {"kv_room": 9}}, None),
        ({"active": 1, "state": "draining"}, None),
        ({"state": "draining"}, "draining"),
        ({"state": "starting", "silent_s": 99}, "starting"),
        ({"active": 1, "version": None, "syncing": True, "pause": Pause(sleep=1)}, "syncing"),
        ({"active": 1, "version": None}, "restoring"),
        ({"syncing": True}, "syncing"),
        ({"active": 1, "pause": Pause(paused=True)}, "paused"),
        ({"pause": Pause(paused=True, sleep=1)}, "asleep"),
        ({"active": 1, "stalled_s": 11}, "stalled"),
        ({"active": 1, "silent_s": 11}, "stalled"),
        ({"runs": {"kv_room": 1, "waiting": 1, "tools": 9}}, "kv_room"),
        ({"runs": {"kv_room": 1, "queued": 1, "tools": 9}, "busy": True}, "tools"),  # on other engines
        ({"runs": {"queued": 1, "waiting": 1, "tools": 9}}, "queued"),
        ({"runs": {"tools": 9, "running": 1}, "busy": True, "syncing": True}, "tools"),
        ({"runs": {"tools": 1, "running": 2}, "busy": True}, "stragglers"),
        ({"runs": {"running": 2}}, "no_work"),  # they ended after the client's report
    ],
)
def test_the_cause_of_an_idle_engine(facts, want):
    assert cause(**facts) == want


def engine(idle, state="serving"):
    return EngineStatus("e", state, 0, None, 0, idle=idle, idle_s=42)


def test_a_fleet_is_idle_only_if_every_engine_is():
    starting = engine("starting", "starting")
    assert fleet_idle_cause([engine("tools"), engine(None)]) is None
    assert fleet_idle_cause([starting, starting, engine("tools")]) == "tools"
    assert fleet_idle_cause([engine("stragglers"), engine("stragglers"), engine("stalled")]) == "stalled"
    assert fleet_idle_cause([starting]) == "starting"


@pytest.mark.parametrize("idle", get_args(IdleCause))
def test_status_puts_each_cause_in_words(idle):
    clients = [ClientStatus("a", 1, kv_room=1000, tools=3), ClientStatus("b", 2, kv_room=200)]
    console = Console(width=200, color_system=None)
    with console.capture() as capture:
        console.print(render(ServiceStatus("s", "m", 0, [engine(idle)] * 2, clients=clients, sessions=7), []))
    assert "2 client(s), 7 session(s), 1,200 waiting for KV room, 3 in tools\n" in capture.get()
    (why,) = re.findall(r"2 engine\(s\) idle for 42 s: (.+)", capture.get())
    assert ("1,200" in why) == (idle == "kv_room")


def test_a_rate_is_of_the_last_seconds_by_the_engines_clock():
    history = EngineHistory(0, 0)
    for second in range(1, 31):
        health = Health(stats={"tokens": 100 * min(second, 20) + 10**6}, measured_at=500 + second)
        history.note(health, second)
        history.note(health, second + 0.5)  # the controller's rounds are not in step with its pings
        want = 0 if second == 1 else 100 * min(max(25 - second, 0), 5) / 5
        assert history.rate("tokens", second) == want
    assert len(history.healths) == 6 and history.worked_at == 20
    history.note(Health(stats={"tokens": 10**7}, measured_at=531), 31)
    assert history.rate("tokens", 31) > 0 and history.rate("tokens", 60) == 0  # it has frozen


def test_status_gets_a_new_report_from_each_client_and_forgets_a_dead_one():
    async def main():
        now = [0.0]
        monitor, live, dead = Monitor(lambda: now[0]), Reporter(), Reporter()

        async def watch(reporter, counts):
            for count in counts:
                monitor.note_report(report := reporter.report(Activity(tools=count), 0))
                await monitor.until_asked(report.id, asyncio.Event().wait())

        tasks = [asyncio.create_task(watch(live, range(1, 9))), asyncio.create_task(watch(dead, [50]))]
        await asyncio.sleep(0)
        now[0] = 6
        await monitor.ask_clients()
        assert [each.tools for each in monitor.clients()] == [2, 50]
        now[0] = 12
        await asyncio.gather(monitor.ask_clients(), monitor.ask_clients())
        assert [each.tools for each in monitor.clients()] == [3] and not monitor._asked
        tasks[0].cancel()

    asyncio.run(main())


def test_a_report_keeps_the_number_of_runs_and_the_last_one_says_there_are_none():
    reporter = Reporter()
    status = reporter.report(Activity(running=0.4, queued=0.3, kv_room=0.3, tools=2), 0).status
    assert (status.running + status.queued + status.kv_room, status.tools) == (1, 2)
    assert reporter.has_news(Activity())
    reporter.report(Activity(), 0)
    assert not reporter.has_news(Activity())


def test_a_value_on_a_bound_is_in_that_bucket():
    histogram = Histogram.named("x_tokens")
    for value in (0, 1, 2, 3, 1 << 20, 1 << 21):
        histogram.observe(value)
    assert histogram.counts == [2, 1, 1, *[0] * 17, 1, 1] and histogram.total == 6 + (3 << 20)


@pytest.mark.parametrize("seed", range(5))
def test_step_stats_equal_what_vllms_output_processor_would_gather(seed):
    from vllm.v1.engine import EngineCoreOutput, FinishReason
    from vllm.v1.metrics.stats import IterationStats, PrefillStats, RequestStateStats

    rng, ours, states, now = random.Random(seed), StepStats(), {}, 1.0
    gaps, sizes = Histogram.named("_seconds"), Histogram.named("_tokens")
    counts = dict.fromkeys(("prompt_tokens", "prompt_tokens_cached", "generation_tokens"), 0)
    for _ in range(200):
        now, step, outputs = now + rng.expovariate(30), IterationStats(), []
        for name in map(str, rng.sample(range(12), rng.randint(1, 12))):
            output = EngineCoreOutput(name, [7] * rng.randint(1, 3))
            if is_first := name not in states:
                states[name], output.prefill_stats = RequestStateStats(), PrefillStats()
                output.prefill_stats.set(100, rng.randrange(100), 0)
            step.update_from_output(output, now, is_first, states[name], SimpleNamespace(), None)
            if rng.random() < 0.1:
                output.finish_reason = FinishReason.STOP
                del states[name]
            outputs.append(output)
        for start in range(0, len(outputs), 5):
            ours.record(outputs[start : start + 5], now)
            ours.totals()
        for gap in step.inter_token_latencies_iter:
            gaps.observe(gap)
        sizes.observe(step.prompt_token_stats.computed + step.num_generation_tokens)
        counts["prompt_tokens"] += step.num_prompt_tokens
        counts["prompt_tokens_cached"] += step.prompt_token_stats.cached_tokens
        counts["generation_tokens"] += step.num_generation_tokens
    ours.record([EngineCoreOutput(name, [], finish_reason=FinishReason.ABORT) for name in states], now + 1)
    totals = ours.totals()
    assert {name: count for (name,), count in totals.counts.items()} == counts
    assert totals.histogram("iteration_tokens_total") == sizes
    found = totals.histogram("inter_token_latency_seconds")
    assert (found.counts, found.total) == (gaps.counts, pytest.approx(gaps.total))
    assert not ours._last_token_at


def test_a_sync_report_gives_flat_numbers():
    report = SyncReport(3, "staged", "shm", 0.1, 2.0, 10, "d", {"transfer": 1.5}, lost_engines=("e1",))
    want = {"version": 3, "total_s": 2, "paused_s": 0.1, "nbytes": 10, "sent_bytes": 0}
    want |= {"recomputed_tokens": 0, "lost_engines": 1, "phase/transfer_s": 1.5}
    assert report.metrics() == {f"sync/{name}": value for name, value in want.items()}
    assert {type(value) for value in report.metrics().values()} == {float}


def test_the_manual_names_every_metric_and_cause():
    page = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    assert [name for name in (*METRICS, *VLLM_METRICS, *get_args(IdleCause)) if f"`{name}`" not in page] == []

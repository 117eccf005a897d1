"""Scheduling by KV room, without an engine: what is learned, what is admitted, and that every run gets its turn."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.fleet import simulator
from benchmarks.fleet.engine import Machine
from benchmarks.fleet.rivals import ByRequests
from benchmarks.fleet.workloads import Workload
from rollout.client.growth import EDGES, Growth, bin_of
from rollout.client.kv_room import chunks_of
from rollout.client.load_balancing import RunScheduler
from rollout.client.run_claims import RunClaims
from rollout.protocol.kv_room import Demand, EngineLoad, KvCache
from scheduler_ext.prefills import Prefills

quick = settings(derandomize=True, max_examples=60, deadline=None)
ranks = itertools.count()


def fleet(engines=1, blocks=10_000, seqs=64, **shape):
    scheduler, names = RunScheduler(KvCache(blocks, **shape), seqs, 8192), [f"e{i}" for i in range(engines)]
    for name in names:
        scheduler.hear(name, EngineLoad(0, blocks))
    return scheduler, names


def ask(scheduler, count=1, prompt=100, limit=1000, work="sample", priority=0, deadline=float("inf")):
    rank = next(ranks)
    claims = [scheduler.new_claim(priority, rank, limit, work) for _ in range(count)]
    scheduler.ask_turn(claims, chunks_of([rank] * prompt, None), prompt, limit, deadline)
    return claims


def placed(scheduler, names, now=0.0):
    return {claim: engine for engine, claims in scheduler.place(now, names) for claim in claims}


def teach(scheduler, names, length, limit, work="sample"):
    for _ in range(64):
        (claim,) = ask(scheduler, limit=limit, work=work)
        placed(scheduler, names)
        scheduler.grew(claim, length)
        scheduler.end(claim)


def test_growth_is_not_misled_by_the_runs_that_end_first():
    growth = Growth(bin_of(8000), has_turns=False)
    for length in [100] * 20:
        growth.passed(0, bin_of(length))
        growth.ended(bin_of(length))
    assert growth.peaks[0] < 130
    for _ in range(180):  # these have not ended
        growth.passed(0, bin_of(4000))
    assert 3000 < growth.peaks[0] < 4400 and growth.median >= EDGES[bin_of(4000)]


@pytest.mark.parametrize(("length", "least", "most"), [(100, 40, 50), (900, 8, 10)])
def test_runs_start_while_there_is_room_for_the_growth_that_was_learned(length, least, most):
    scheduler, names = fleet()
    teach(scheduler, names, length, 1000)
    for _ in range(100):
        ask(scheduler)
    assert least <= len(placed(scheduler, names)) <= most


def test_a_shared_prefix_counts_once_and_a_recurrent_state_for_each_run():
    def admitted(ids, **shape):
        scheduler, names = fleet(**shape)
        for number in range(60):
            claim = scheduler.new_claim(0, number, 8, "sample")
            scheduler.ask_turn([claim], chunks_of(ids(number), None), 2048, 8)
        return len(placed(scheduler, names))

    assert admitted(lambda number: [number] * 2048) == 4
    assert admitted(lambda number: [0] * 1920 + [number] * 128) == 59
    assert admitted(lambda number: [0] * 2048, per_request=1000) == 7
    assert admitted(lambda number: [0] * 2048, windows=((500, 2.0),)) == 7
    assert admitted(lambda number: [0] * 2048, caches_prefixes=False) == 4


def test_an_agent_claims_its_sliding_window_and_one_turn_as_it_grows():
    scheduler, names = fleet(windows=((500, 2.0),))
    claim = scheduler.new_claim(0, 0, 4000, "agent")
    for tokens in range(10, 1000, 100):
        scheduler.ask_turn([claim], chunks_of([0] * 10, None), tokens, 8)
        assert len(placed(scheduler, names)) == 1
        scheduler.end_turn(claim)
    [demand] = scheduler.demands(claim.home)
    assert demand.held == 910 + 2 * (500 + 100)


@quick
@given(st.lists(st.integers(1, 16), min_size=1, max_size=30), st.integers(1, 6), st.sampled_from([4, 400]))
def test_every_sample_is_placed_and_no_engine_is_left_idle(groups, engines, prompt):
    scheduler, names = fleet(engines, 1 << 30, 1000)
    for size in groups:
        ask(scheduler, size, prompt, 64)
    loads = Counter(placed(scheduler, names).values())
    assert loads.total() == sum(groups) and max(loads.values()) <= 1.25 * -(-sum(groups) // engines)
    assert len(loads) == min(engines, sum(groups))


@pytest.mark.parametrize(("prompt", "limit", "engines_used"), [(2000, 200, 1), (100, 8000, 8)])
def test_a_group_stays_together_only_if_its_prompt_is_long_beside_its_output(prompt, limit, engines_used):
    scheduler, names = fleet(8, 1 << 30)
    groups = [ask(scheduler, 8, prompt, limit) for _ in range(16)]
    where = placed(scheduler, names)
    assert {len({where[claim] for claim in group}) for group in groups[:8]} == {engines_used}


def test_an_overfull_engine_sheds_its_cheapest_runs_which_return_first_and_to_any_engine():
    scheduler, _ = fleet(2)
    teach(scheduler, ["e0"], 50, 8192, "agent")
    runs = [ask(scheduler, limit=8192, work="agent")[0] for _ in range(4)]
    assert len(placed(scheduler, ["e0"])) == 4
    scheduler.released.clear()
    for claim, tokens in zip(runs, (3000, 500, 3500, 2600), strict=True):
        scheduler.grew(claim, tokens)
        scheduler.end_turn(claim)
    assert scheduler.released == [("e0", runs[1])]
    (newcomer,) = ask(scheduler, limit=8192, work="agent")
    for claim in runs[:2]:
        scheduler.ask_turn([claim], (), claim.tokens + 10, 100)
    assert placed(scheduler, ["e0"]) == {runs[0]: "e0"}
    scheduler.keep_engines(["e0", "e1"])
    assert list(placed(scheduler, ["e0", "e1"]).items()) == [(runs[1], "e1"), (newcomer, "e1")]


def test_a_claim_fades_soon_on_an_idle_engine_and_late_on_a_busy_one():
    def lasts(busy):
        scheduler, names = fleet()
        (claim,) = ask(scheduler, work="agent")
        placed(scheduler, names)
        scheduler.end_turn(claim)
        scheduler.hear("e0", EngineLoad(1, 10_000, [Demand(0, busy=busy)]))
        return next(second for second in range(1, 999) if placed(scheduler, names, second) or not claim.room)

    assert lasts(0) <= 3 and 40 <= lasts(5000) <= 50 and lasts(10_000) < 500


def test_priority_goes_first_and_a_gateway_request_does_not_wait_past_its_deadline():
    scheduler, names = fleet()
    ask(scheduler, prompt=8000, limit=8)
    placed(scheduler, names)
    patient, late = (ask(scheduler, prompt=4000, limit=8, deadline=at)[0] for at in (float("inf"), 240))
    (urgent,) = ask(scheduler, prompt=4000, limit=8, priority=1)
    assert list(placed(scheduler, names, 239)) == [urgent]
    assert list(placed(scheduler, names, 240)) == [late] and scheduler.blocked is patient


def test_a_new_client_gets_room_beside_one_with_an_endless_backlog():
    clients = [fleet()[0], fleet()[0]]
    running = [[], []]
    for _ in range(500):
        ask(clients[0], prompt=1000, limit=8)
    for now in range(60):
        if now == 5:
            ask(clients[1], prompt=4000, limit=8)
        for me, scheduler in enumerate(clients):
            scheduler.hear("e0", EngineLoad(0, 10_000, clients[1 - me].demands("e0")))
            running[me] += placed(scheduler, ["e0"], now)
        assert sum(claim.tokens for claim in running[0] + running[1]) <= 10_000
        clients[0].end(running[0].pop(0))
    assert len(running[1]) == 1 and clients[0].waiting < 450


def test_a_few_samples_do_not_wait_for_what_another_clients_agents_will_grow_to():
    scheduler, names = fleet()
    scheduler.hear("e0", EngineLoad(8, 10_000, [Demand(0, peak=11_000, held=6000)]))
    for _ in range(20):
        ask(scheduler, limit=8)
    assert 4 <= len(placed(scheduler, names)) <= 6


@pytest.mark.parametrize("seed", range(20))
def test_in_any_order_of_events_every_run_ends_and_nothing_stays_claimed(seed):
    rng = random.Random(seed)
    scheduler, names = fleet(rng.randint(1, 3), 3000, 4, per_request=2)
    turns, running, idle = {}, {}, []
    for now in range(20_000):
        if now < 300 and rng.random() < 0.2:
            work = rng.choice(["sample", "agent"])
            for claim in ask(
                scheduler, rng.randint(1, 4), rng.choice([5, 300, 4000]), 900, work, rng.randint(0, 1)
            ):
                turns[claim] = rng.randint(1, 6) if work == "agent" else 1
        if rng.random() < 0.01:
            lost, names = names[0], [*names[1:], f"new{now}"]
            for claim in [claim for claim in running if running[claim] == lost]:
                del running[claim]
                scheduler.ask_again(claim)
            scheduler.keep_engines(names)
        for claim in scheduler.take(lambda _: rng.random() < 0.001):
            scheduler.end(claim, is_whole=False)
            del turns[claim]
        for claim, engine in placed(scheduler, names, now / 4).items():
            assert claim not in running and claim.room.name == engine
            running[claim] = engine
        for claim in [claim for claim in running if rng.random() < 0.3]:
            del running[claim]
            scheduler.grew(claim, rng.randint(1, 200))
            scheduler.end_turn(claim)
            turns[claim] -= 1
            if turns[claim]:
                idle.append(claim)
            else:
                scheduler.end(claim)
                del turns[claim]
        # On odd seeds the agents wait for each other.
        if idle and (len(idle) == len(turns) or not seed % 2):
            for claim in idle:
                scheduler.ask_turn([claim], (), claim.tokens + rng.randint(0, 300), 900)
            idle.clear()
        assert scheduler.waiting == len(turns) - len(running) - len(idle)
        if now > 300 and not turns:
            break
    assert not turns and not any(scheduler.demands(name) for name in names)


def test_only_waiting_and_stalls_are_taken_off_a_runs_time():
    run = RunClaims(0, 100)
    for is_on_engine, now in [(False, 10), (True, 15), (True, 15.5), (True, 20.5), (None, 21)]:
        run.note("turn", is_on_engine, now)
    assert run.waited_s(100) == 10


@quick
@given(st.integers(1, 300), st.integers(0, 299), st.integers(0, 299), st.integers(1, 64))
def test_each_prefilled_token_is_new_or_is_counted_once_by_its_cause(tokens, cached, before, chunk):
    cached, before, prefills = min(cached, tokens - 1), min(before, tokens - 1), Prefills()
    prefills.lost("a", before, "eviction", 16)
    prefills.admitted("a", cached, tokens)
    while prefills.left:
        prefills.scheduled({"a": chunk})
    counts = prefills.counts
    assert counts["prefill_tokens"] == tokens - cached
    assert (
        counts["recomputed_tokens"] == counts["recomputed_by_eviction"] == max(before // 16 * 16 - cached, 0)
    )
    assert counts["recomputed_tokens"] + counts["partial_block_tokens"] == max(before - cached, 0)


def test_simulated_agents_that_overflow_prefill_little_more_than_with_no_limit():
    machine = Machine(1, 3584, 0.027, 0, 0.0007, 1.35e-5, max_num_seqs=256, batch_tokens=2048)
    work = Workload(32, group_size=4, batch=16, context=1024, reply=4, turns=12, observation=20, wait_s=0.05)

    def prefilled(machine, policy):
        run = simulator.Fleet(machine, 2, work, policy, seed=3)
        with run.stream(work.batch, 1) as stream:
            assert len(list(stream)) == work.batch
        return run.counts()["prefill_tokens"]

    least = prefilled(replace(machine, cache=1 << 20), ByRequests)
    assert prefilled(machine, RunScheduler) < 1.15 * least < prefilled(machine, ByRequests) / 3

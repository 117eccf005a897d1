"""How time is divided by cause: on an engine, for a turn, and for a stream."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.client.time_split import TimeSplit
from rollout.protocol.activity import Activity
from rollout.storage.record import CAUSES, RecordedSync
from scheduler_ext.protocol import RequestTimes
from scheduler_ext.timings import Prefilled, Timings


class Engine:
    def __init__(self):
        self.now, self.steps = 0.0, 0
        self.timings = Timings(lambda: self.now)

    def step(self, seconds, decodes=0, prefills=(), kv_full=False):
        self.timings.launch(
            self.steps, decodes + len(prefills), [Prefilled(*each) for each in prefills], kv_full
        )
        self.now, self.steps = self.now + seconds, self.steps + 1
        self.timings.land()


def test_a_request_waits_for_kv_is_paused_and_is_recomputed():
    timings = (engine := Engine()).timings
    timings.add("a")
    engine.step(1, decodes=4)
    engine.step(1, decodes=4, kv_full=True)
    timings.enter("a", "prefill")
    engine.step(3, 4, [("a", 100, 0, False)])
    engine.step(2, 4, [("a", 50, 0, True)])
    engine.step(1, decodes=5)
    timings.set_paused(True)
    timings.enter("a", "cleared")
    engine.now += 10
    timings.set_paused(False)
    engine.step(4, prefills=())
    timings.enter("a", "prefill")
    engine.step(2, 0, [("a", 152, 114, True)])
    engine.step(1, decodes=1)
    assert timings.take("a") == RequestTimes(5 + 4 + 2, 2, 1, 10, 4 + 1.5, 302)
    assert timings.totals == {"decode_s": 6, "prefill_s": 3.5, "recompute_s": 1.5}
    assert timings.take("a") == RequestTimes()


def test_a_prefill_that_is_preempted_in_flight_does_not_count_as_done():
    timings = (engine := Engine()).timings
    timings.add("a")
    timings.enter("a", "prefill")
    timings.launch(0, 1, [Prefilled("a", 8, 0, True)], False)
    timings.enter("a", "waiting")
    timings.land()
    engine.now += 5
    assert timings.take("a") == RequestTimes(prefill_tokens=8)


def split(*moments, runs=0, syncs=()):
    """Each moment is the trainer's state, its seconds, and the counts of runs. Returns the causes that have time."""
    times, now = TimeSplit(0.0), 0.0
    times.look(Activity(), now)
    times.expect(runs)
    for state, seconds, counts in moments:
        times.enter(state, now)
        times.look(Activity(**{"places": 64} | counts), now := now + seconds)
    return [{cause: round(s, 6) for cause, s in each.items() if s > 1e-9} for each in times.take(syncs, now)]


@pytest.mark.parametrize(
    "state, counts, trainer, engines",
    [
        ("waiting", {"running": 32}, {"decode": 8}, {"decode": 8}),
        ("waiting", {"running": 8, "tools": 24}, {"decode": 2, "tools": 6}, {"decode": 2, "tools": 6}),
        ("waiting", {"running": 4}, {"decode": 1, "stragglers": 7}, {"decode": 1, "stragglers": 7}),
        ("waiting", {"tools": 4}, {"tools": 1, "stragglers": 7}, {"tools": 1, "stragglers": 7}),
        ("waiting", {"running": 4, "kv_room": 12}, {"decode": 2, "kv_room": 6}, {"decode": 1, "kv_room": 7}),
        ("waiting", {"running": 64, "queued": 192}, {"decode": 2, "queue": 6}, {"decode": 8}),
        ("waiting", {"paused": 5}, {"sync": 8}, {"sync": 8}),
        ("waiting", {}, {"decode": 8}, {"decode": 8}),
        ("stragglers", {"running": 16}, {"stragglers": 8}, {"decode": 4, "stragglers": 4}),
        ("trainer", {"running": 8}, {"trainer": 8}, {"decode": 2, "trainer": 6}),
        ("trainer", {"paused": 32}, {"trainer": 8}, {"trainer": 8}),
        (
            "waiting",
            {"running": 32, "engines": 128, "places": 999},
            {"decode": 8},
            {"decode": 2, "trainer": 6},
        ),
        ("source", {}, {"source": 8}, {"source": 8}),
    ],
)
def test_a_moment_goes_to_what_holds_things_up(state, counts, trainer, engines):
    assert split((state, 8, counts), runs=32) == [trainer, engines]


def test_computing_is_divided_as_the_engines_steps_were():
    trainer, _ = split(("waiting", 8, {"running": 1, "step_s": (1, 2, 5)}))
    assert trainer == {"prefill": 1, "recompute": 2, "decode": 5}


def test_a_sync_costs_busy_engines_its_pause_and_idle_ones_its_whole_time():
    syncs = [RecordedSync(1, 0, total_s=3, paused_s=0.5)]
    trainer, busy = split(("trainer", 8, {"running": 32}), syncs=syncs)
    assert trainer == {"trainer": 5, "sync": 3} and busy == {"decode": 7.5, "sync": 0.5}
    assert split(("trainer", 8, {}), syncs=syncs) == [trainer, trainer]


def test_a_pause_that_the_client_hears_of_is_charged_once():
    moments = [
        ("trainer", 20, {"running": 32}),
        ("trainer", 9, {"paused": 32}),
        ("trainer", 2, {"running": 32}),
    ]
    assert split(*moments, syncs=[RecordedSync(1, 0, 11, 10)])[1] == {"decode": 21, "sync": 10}


_COUNTS = st.fixed_dictionaries({name: st.integers(0, 99) for name in Activity._fields[:6]})
_STATES = st.sampled_from(["trainer", "source", "waiting", "stragglers"])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(_STATES, st.floats(0, 9), _COUNTS)), st.integers(0, 99), st.floats(0, 30))
def test_each_second_has_one_cause(moments, runs, sync_s):
    for seconds in split(*moments, runs=runs, syncs=[RecordedSync(1, 0, sync_s, sync_s / 2)]):
        assert sum(seconds.values()) == pytest.approx(sum(each[1] for each in moments), abs=1e-4)
        assert seconds.keys() <= set(CAUSES)

"""Who goes first: priorities in the scheduler, pins against syncs, and a filtered stream's pace."""

from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.client.pacing import Pacer
from rollout.controller.pins import Pins
from scheduler_ext.preemption import Claim, victims

claims = st.lists(st.tuples(st.integers(-2, 2), st.integers(0, 9), st.integers(1, 5)), max_size=6)


@settings(derandomize=True, max_examples=300)
@given(claims, claims, st.integers(0, 3), st.integers(0, 8))
def test_only_lower_priorities_make_way_and_only_for_a_request_that_then_fits(
    waiting, running, places, blocks
):
    waiting = sorted(Claim(*each, f"waiting {i}") for i, each in enumerate(waiting))
    running = sorted(Claim(*each, f"running {i}") for i, each in enumerate(running))
    chosen = victims(waiting, running, places, blocks)
    gone = running[len(running) - len(chosen) :]
    assert chosen == [each.request_id for each in reversed(gone)]
    if chosen:
        assert gone[0].priority > waiting[0].priority
        assert blocks + sum(each.blocks for each in gone) >= waiting[0].blocks
    elif waiting and (places < 1 or blocks < waiting[0].blocks):
        lower = [each for each in running if each.priority > waiting[0].priority]
        assert not lower or blocks + sum(each.blocks for each in lower) < waiting[0].blocks


def test_a_waiting_sync_goes_before_new_pins_once_the_last_has_ended():
    pins = Pins(10, [], 0)
    assert not pins.take("a", 0, syncing=True) and pins.take("a", 0, syncing=False)
    assert not pins.admit_sync(1) and pins.take("b", 1, False)
    pins.release("a")
    pins.release("b")
    assert not pins.take("c", 2, False) and pins.admit_sync(2) and pins.take("c", 2, False)


def test_a_pin_lasts_while_it_is_renewed_and_a_dead_trainer_holds_none_back():
    pins = Pins(10, ["from before a restart"], 0)
    pins.renew("from before a restart", 8)
    assert not pins.admit_sync(17) and pins.held(19) == ()
    assert not pins.take("a", 19, False) and pins.take("a", 21, False)


def test_a_filtered_stream_runs_nearly_as_many_groups_as_will_fill_its_places():
    pacer = Pacer(1, 16)
    assert pacer.room(32, 4) == 28
    for number in range(64):
        pacer.judged(number % 4 == 0)
    assert 96 <= pacer.room(32, 4) < 4 * 28 and (pacer.room(32, 31), pacer.room(32, 32)) == (2, 0)

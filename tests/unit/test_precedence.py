"""Who goes first: priorities in the scheduler, pins against syncs, and a filtered stream's pace."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout import ServiceError
from rollout.client.pacing import Pacer
from rollout.controller.pins import Pins
from scheduler_ext.preemption import RequestBlocks, victims

claims = st.lists(st.tuples(st.integers(-2, 2), st.integers(0, 9), st.integers(1, 5)), max_size=6)


@settings(derandomize=True, max_examples=300)
@given(claims, claims, st.integers(0, 3), st.integers(0, 8))
def test_only_lower_priorities_make_way_and_only_for_a_request_that_then_fits(
    waiting, running, places, blocks
):
    waiting = sorted(RequestBlocks(*each, f"waiting {i}") for i, each in enumerate(waiting))
    running = sorted(RequestBlocks(*each, f"running {i}") for i, each in enumerate(running))
    chosen = victims(waiting, running, places, blocks)
    gone = running[len(running) - len(chosen) :]
    assert chosen == [each.request_id for each in reversed(gone)]
    if chosen:
        assert gone[0].priority > waiting[0].priority
        assert blocks + sum(each.blocks for each in gone) >= waiting[0].blocks
    elif waiting and (places < 1 or blocks < waiting[0].blocks):
        lower = [each for each in running if each.priority > waiting[0].priority]
        assert not lower or blocks + sum(each.blocks for each in lower) < waiting[0].blocks


def test_an_urgent_request_takes_the_slot_of_the_least_urgent_adapter_and_of_no_other():
    running = [
        RequestBlocks(0, 0, 1, "a1", "a"),
        RequestBlocks(-3, 1, 1, "b1", "b"),
        RequestBlocks(0, 2, 1, "b2", "b"),
        RequestBlocks(0, 3, 1, "a2", "a"),
    ]
    urgent = [
        RequestBlocks(-2, 4, 1, "c1", "c"),
        RequestBlocks(-2, 5, 1, "c2", "c"),
        RequestBlocks(-2, 6, 1, "d1", "d"),
    ]
    assert victims(urgent, running, 9, 9, slots=2) == ["a1", "a2"]
    assert (
        victims(urgent, running, 9, 9, slots=4)
        == victims([RequestBlocks(-2, 4, 1, "a3", "a")], running, 9, 9, 2)
        == []
    )


def test_a_waiting_sync_goes_before_new_pins_once_the_last_has_ended():
    pins = Pins(10, [], 0)
    assert not pins.take("a", 0, blocked=True) and pins.take("a", 0, blocked=False)
    assert not pins.admit_sync(1) and pins.take("b", 1, False)
    pins.release("a", 2)
    pins.release("b", 2)
    assert not pins.take("c", 2, False) and pins.admit_sync(2) and pins.take("c", 2, False)


def play_pins(starts, length, nested=0):
    """A sync asks from time 1 on. Each pin's holder first waits for `nested` more. Returns when the sync may start."""
    pins, stacks = Pins(1e9, [], 0), {start: [] for start in starts}
    for now in (tick / 4 for tick in range(4000)):
        if now >= 1 and pins.admit_sync(now):
            return now
        for start, stack in list(stacks.items()):
            if start > now:
                break
            if len(stack) <= nested:
                if (not stack or now > stack[-1] + 1) and pins.take(f"{start}/{len(stack)}", now, False):
                    stack.append(now)
            elif now >= stack[-1] + length:
                for depth in range(len(stacks.pop(start))):
                    pins.release(f"{start}/{depth}", now)
    raise AssertionError("the sync starved, or the pins waited for each other")


@pytest.mark.parametrize("seed", range(20))
def test_overlapping_pins_hold_a_sync_back_for_no_more_than_two_of_them(seed):
    chance = random.Random(seed)
    length = chance.choice([1, 4, 60])
    starts = [0, *sorted(chance.uniform(0, 20 * length) for _ in range(200))]
    assert length <= play_pins(starts, length) <= 2 * length + 1


@pytest.mark.parametrize("nested", [1, 2, 3])
def test_a_holder_that_waits_for_another_pin_gets_it_and_the_sync_still_has_its_turn(nested):
    assert play_pins([0], 3, nested) < 3 + 2 * nested
    assert play_pins([0, 2, 4, 6, 8, 10], 3, nested) < 100 * nested


def test_endless_holders_that_each_wait_for_another_pin_are_refused_with_the_cause():
    with pytest.raises(ServiceError, match="overlap and wait for further ones"):
        play_pins([0, 2, *range(4, 1000, 4)], 3, nested=1)


def test_a_pin_that_waited_for_one_sync_goes_before_the_next_unless_generation_is_stopped():
    pins = Pins(10, [], 0)
    assert pins.admit_sync(0) and not pins.take("a", 0, blocked=True)
    assert pins.admit_sync(1, stopped=True) and not pins.admit_sync(1)
    assert pins.take("a", 1, blocked=False)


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

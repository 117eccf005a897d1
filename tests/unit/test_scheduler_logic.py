"""The scheduler's decisions, without vLLM."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler_ext.caches import CacheSalt
from scheduler_ext.ledger.frames import Frames
from scheduler_ext.ledger.steps import Inputs, Ledger, hash_output
from scheduler_ext.notes import Notes
from scheduler_ext.preemption import Recomputation, cached_tokens
from scheduler_ext.protocol import pack_tokens, unpack_tokens

seeded = settings(derandomize=True, deadline=None, max_examples=150)
token_lists = st.lists(st.integers(0, 5), max_size=4)


def test_the_protocol_and_the_decisions_load_neither_vllm_nor_the_service():
    modules = ", ".join(
        f"scheduler_ext.{name}"
        for name in ("protocol", "ledger.steps", "ledger.frames", "notes", "grammar.guard")
    )
    code = f"import sys, {modules}; assert not {{'vllm', 'torch', 'rollout'}} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_receipts_hold_int32():
    assert len(pack_tokens([0, 2**31 - 1])) == 8
    assert unpack_tokens(pack_tokens([0, 2**31 - 1])) == [0, 2**31 - 1]


# The ledger


def one_step(history, sampled, added, discarded=(), stopped=()):
    ledger, committed, bystander = Ledger(), [1], [1]
    ledger.open("a", committed)
    ledger.open("b", bystander)
    earlier = ledger.begin(["a"], [history])
    committed += history
    assert not list(ledger.check_commits(earlier, set(), set()))
    row = list(sampled)
    step = ledger.begin(["b", "gone", "a"], [[7], [8], row])
    row[:] = added  # the scheduler may change the worker's list in place
    committed += added
    bystander.append(7)
    return dict(ledger.check_commits(step, set(discarded), set(stopped)))


@seeded
@given(token_lists, token_lists, token_lists)
def test_the_ledger_names_the_first_difference_and_nothing_else(history, sampled, added):
    findings = one_step(history, sampled, added)
    assert findings.keys() == (set() if added == sampled else {"a"})
    if findings:
        at = findings["a"].position
        expected, committed = history + sampled, history + added
        assert expected[:at] == committed[:at] and expected[at : at + 1] != committed[at : at + 1]


@pytest.mark.parametrize(
    ("added", "words"),
    [
        ([], "token 1 was lost"),
        ([3], "token 2 was lost"),
        ([3, 4, 4], "token 3 is extra"),
        ([4, 3], "1 differs"),
    ],
)
def test_a_finding_says_what_happened(added, words):
    assert words in one_step([9], [3, 4], added)["a"].error


@pytest.mark.parametrize(("added", "fine"), [([3], True), ([3, 4], True), ([], False), ([4], False)])
def test_a_stop_excuses_only_the_tail_of_a_frame(added, fine):
    assert (not one_step([9], [3, 4], added, stopped="a")) == fine


def test_a_discarded_frame_must_commit_nothing():
    assert not one_step([9], [3], [], discarded="a")
    assert one_step([9], [3], [3], discarded="a")["a"].position == 1


def test_a_step_that_samples_nothing_is_fine():
    ledger = Ledger()
    ledger.open("a", [1])
    assert not list(ledger.check_commits(ledger.begin(["a"], []), set(), set()))


def fed(ledger, frame, ids, first, version=0, discarded=()):
    """One step of request `a`, which was fed `ids` from position `first`. Returns its error and its seals."""
    positions = np.arange(first, first + len(ids)) if isinstance(first, int) else np.array(first)
    inputs = Inputs(version, np.array([0, *ids]), np.append(0, positions), np.array([0, 1, 1 + len(ids)]))
    findings, token_hashes = ledger.check_inputs(
        ledger.begin(["gone", "a"], [[8], frame]), inputs, set(discarded)
    )
    return "".join(finding.error for _, finding in findings), token_hashes[1:].tolist()


def opened(context, cached=None):
    ledger = Ledger()
    ledger.open("a", context)
    if cached is not None:
        ledger.admitted("a", cached)
    return ledger


@seeded
@given(st.lists(st.integers(0, 99), min_size=1, max_size=9), st.data())
def test_a_sound_request_passes_and_its_seals_and_versions_add_up(prompt, data):
    context, done = list(prompt), data.draw(st.integers(0, len(prompt) - 1))
    ledger, total, versions = opened(context, done), 0, []
    for _ in range(12):
        version = (versions or [0])[-1] + data.draw(st.booleans())
        if len(context) - done > 1 and data.draw(st.booleans()):
            frame, ids, step = [], context[done : done + 1], 1  # a chunk of the prompt
        else:
            frame = data.draw(st.lists(st.integers(0, 99), min_size=1, max_size=3))
            ids = context[done:] + frame[:-1]
            step, ids = len(ids), ids + data.draw(token_lists)  # rejected drafts
        error, token_hashes = fed(ledger, frame, ids, done, version)
        assert not error
        begun = ledger.begin(["a"], [frame])
        context += frame
        assert not list(ledger.check_commits(begun, set(), set()))
        done, total, versions = done + step, total + sum(token_hashes), versions + [version] * len(frame)
    assert total == hash_output(prompt, context[len(prompt) :], versions)
    runs = ledger.versions("a")
    assert [[v for start, v in runs if start <= at][-1] for at in range(len(versions))] == versions


@pytest.mark.parametrize(
    ("cached", "frame", "ids", "first", "words"),
    [
        (None, [9], [4], 2, "fed id 4 at position 2, in place of id 3"),
        (None, [9], [3], 3, "given position 3 in place of 2"),
        (None, [8, 9], [3, 7], 2, "fed id 7 at position 3, in place of id 8"),
        (None, [8, 9], [3], 2, "fed nothing at position 3"),
        (0, [9], [1, 5, 3], 0, "fed id 5 at position 1"),
        (0, [], [5], 0, "fed id 5 at position 0"),
        (0, [9], [1, 2, 3], [0, 2, 2], "given position 2 in place of 1"),
        (1, [9], [3], 2, "given position 2 in place of 1"),
    ],
)
def test_a_wrong_input_is_named_unless_its_frame_is_discarded(cached, frame, ids, first, words):
    assert words in fed(opened([1, 2, 3], cached), frame, ids, first)[0]
    assert not fed(opened([1, 2, 3], cached), frame, ids, first, discarded="a")[0]


# Frames


@seeded
@given(st.lists(st.sampled_from([1, 2, 3, "land", "land", "reset", "pressure"]), max_size=40))
def test_each_position_is_delivered_once_under_any_preemptions(events):
    """The worker samples on from where it is, and a resume starts it from the committed end."""
    frames, pipeline, committed, position = Frames(), [], [], 0
    running, in_flight_at_preemption = False, set()

    def land():
        flight, tokens = frames.land(), pipeline.pop(0)
        assert ("a" in flight.stale) == (flight.number in in_flight_at_preemption)
        assert flight.discarded <= flight.stale and "b" not in flight.stale
        if "a" not in flight.discarded:
            committed.extend(tokens)

    for event in events:
        if event == "land":
            if pipeline:
                land()
        elif isinstance(event, int):
            owed, discard = frames.owed("a")
            if running or not owed or discard:  # vLLM waits for stale frames that it will deliver
                position, running = position if running else len(committed), True
                frames.launch({"a": event, "b": 1})
                pipeline.append(range(position, position + event))
                position += event
        elif running:
            flying = set(range(frames.next_step - len(pipeline), frames.next_step))
            assert frames.preempt("a", event == "reset") == len(flying - in_flight_at_preemption)
            assert frames.owed("a")[0] == sum(map(len, pipeline))
            in_flight_at_preemption |= flying
            running = False
    while pipeline:
        land()
    assert committed == list(range(len(committed)))
    assert frames.owed("a") == (0, False) and not frames.in_flight


def test_kv_pressure_delivers_what_is_in_flight():
    frames = Frames()
    frames.launch({"a": 3})
    frames.preempt("a", discard=False)
    assert frames.owed("a") == (3, False) and not frames.land().discarded


# Notes


def test_a_note_passes_over_frames_that_were_already_in_flight():
    notes = Notes()
    notes.interrupted("a", 5, "preemption", recomputed=True)
    assert notes.take("a", 4) == {}
    assert notes.take("a", 7) == {"resume": ["preemption", True]}
    assert not notes.pending


def test_interruptions_with_no_token_between_make_one_note():
    notes = Notes()
    notes.interrupted("a", 5, "pause", recomputed=False)
    notes.interrupted("a", 6, "preemption", recomputed=True)
    assert notes.take("a", 6) == {"resume": ["pause", True]}


@pytest.mark.parametrize(("step", "stale"), [(5, True), (6, False)])
def test_older_kv_is_noted_only_on_tokens_computed_before_it_was_dropped(step, stale):
    notes = Notes()
    notes.kept_old_kv("a", 5)
    notes.interrupted("a", 6, "preemption", recomputed=True)
    assert ("stale_kv" in notes.take("a", step)) == stale


def test_older_kv_is_noted_once():
    notes = Notes()
    notes.kept_old_kv("a", 5)
    assert notes.take("a", 5) == {"stale_kv": True}
    notes.kept_old_kv("a", 9)
    assert not notes.pending


# The cache salt


def admitted(salt, own=None):
    request = SimpleNamespace(cache_salt=own, block_hashes=[own], _block_hasher=None)
    request.update_block_hashes = lambda: request.block_hashes.append(request.cache_salt)
    salt.admit(request)
    assert request.block_hashes == [request.cache_salt]
    return request.cache_salt


@seeded
@given(st.lists(st.sampled_from(["swap", "clear", None, "tenant"]), max_size=20))
def test_requests_share_a_salt_just_when_they_share_weights_and_their_own_salt(events):
    salt, version, cached = CacheSalt(), 0, []
    for event in events:
        if event == "swap":
            salt.retire()
            version += 1
        elif event == "clear":
            salt.cleared()
            cached.clear()
        else:
            cached.append((admitted(salt, event), (version, event)))
            assert all((key == cached[-1][0]) == (owner == (version, event)) for key, owner in cached)


def test_a_swap_with_a_cleared_cache_costs_no_rehashing():
    salt = CacheSalt()
    admitted(salt)
    salt.retire()
    older = admitted(salt)
    salt.cleared()
    salt.retire()
    assert older is not None and admitted(salt) is None and admitted(salt, older) is None


def test_kv_that_requests_share_is_counted_once():
    def request(hashes, prompt, computed):
        return SimpleNamespace(
            block_hashes=hashes, num_prompt_tokens=prompt, num_computed_tokens=computed, num_tokens=99
        )

    siblings = [request(["a", "ab", "abx"], 9, 13), request(["a", "ab", "aby"], 9, 12)]
    assert cached_tokens([*siblings, request(["a", "ac"], 9, 5)], 4) == 13 + (12 - 8) + (5 - 4)


def test_recomputation_ends_with_the_last_chunk_or_when_there_is_no_room():
    recomputation = Recomputation()
    recomputation.begin(["long", "short", "crowded out"])
    for _ in range(20):
        recomputation.scheduled(["long"], {"long"})
    recomputation.scheduled(["long", "short"], {"short"})
    assert recomputation.pending == {"short", "crowded out"}
    for _ in range(9):
        assert recomputation.pending
        recomputation.scheduled(["long", "short"], ())
    assert not recomputation.pending

"""From a step's logprobs, through an output batch, to a trajectory and its text."""

import copy
import dataclasses
import pickle
from array import array
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout import Sampling, Trajectory, load_trajectories, save_trajectories
from rollout.client.sample import Sample
from rollout.common.token_set import TokenSet
from rollout.prompts.codec import Codec
from rollout.protocol.columns import NAMES, TokenColumns
from rollout.protocol.outputs import OutputBatch, Segment
from scheduler_ext import notes
from scheduler_ext.ledger.steps import Ledger
from scheduler_ext.notes import attach, packed_logprobs
from tests import tiny

quick = settings(derandomize=True, max_examples=150, deadline=None)
rows = st.lists(
    st.tuples(st.integers(0, 2**31 - 1), st.floats(max_value=0, width=32), st.integers(0, 2**31 - 1)),
    max_size=5,
)


def as_lists(columns):
    return TokenColumns(**{name: list(values) for name, values in columns.to_fields().items()})


def columns(rows):
    return TokenColumns(*([row[column] for row in rows] for column in (0, 1, 2, 1)))


def output(request_id, tokens, note=None):
    return SimpleNamespace(request_id=request_id, new_token_ids=tokens, kv_transfer_params=note)


def scores(tokens, starts=None):
    ids = np.array(tokens)[:, None]
    return SimpleNamespace(logprob_token_ids=ids, logprobs=-ids / 4, cu_num_generated_tokens=starts)


def test_each_output_gets_the_logprobs_of_its_own_row():
    outputs = [output("c", [3]), output("a", [1], {"stale_kv": True}), output("gone", [])]
    attach(outputs, ["a", "b", "c"], scores([1, 2, 3]))
    notes = [each.kv_transfer_params for each in outputs]
    assert notes == [{"logprobs": [-0.75]}, {"logprobs": [-0.25], "stale_kv": True}, None]


def test_a_speculative_frame_that_stopped_early_keeps_its_first_logprobs():
    outputs = [output("a", [1, 2]), output("b", [4, 5])]
    attach(outputs, ["a", "b"], scores([1, 2, 3, 4, 5], [0, 3, 5]))
    assert [each.kv_transfer_params["logprobs"] for each in outputs] == [[-0.25, -0.5], [-1.0, -1.25]]


@pytest.mark.parametrize(
    ("frames", "scored", "starts", "expected"),
    [
        ([[1], [], [3]], [1, 2, 3], None, [-0.25, -0.75]),
        ([[1, 2], [], [5, 6]], [1, 2, 3, 4, 5, 6], [0, 3, 4, 6], [-0.25, -0.5, -1.25, -1.5]),
        ([[2], [2], []], [1, 2, 3], None, [np.nan, -0.5]),
        ([], [1, 2, 3], None, []),
    ],
)
def test_logprobs_beside_the_seals_are_those_of_the_sampled_tokens(frames, scored, starts, expected):
    table = packed_logprobs(Ledger().begin(["a", "b", "c"], frames), scores(scored, starts))
    np.testing.assert_array_equal(np.frombuffer(table, np.float32), expected)


def test_the_logprob_of_another_token_is_not_passed_on():
    outputs = [output("a", [2]), output("b", [2])]
    attach(outputs, ["a", "b"], scores([1, 2]))
    assert [each.kv_transfer_params for each in outputs] == [None, {"logprobs": [-0.5]}]


@quick
@given(st.lists(st.tuples(st.integers(0, 2**40), rows, st.booleans())))
def test_an_output_batch_gives_back_its_segments(runs):
    segments = [
        Segment(sample, columns(run), {"row": row} if noted else None)
        for row, (sample, run, noted) in enumerate(runs)
    ]
    batch = pickle.loads(pickle.dumps(OutputBatch.pack(segments, 0)))
    assert [Segment(s.sample_id, as_lists(s.columns), s.note) for s in batch.segments()] == segments


@pytest.mark.parametrize("name", NAMES[1:])
def test_an_output_batch_refuses_a_column_that_would_shift(name):
    short, long = columns([(1, -1.0, 0)]), columns([(2, -2.0, 0)])
    for each in (short, long):
        each.top_logprobs, each.kept_ids = [{1: -1.0}], [TokenSet()]
    getattr(long, name).append(getattr(short, name).pop())
    with pytest.raises(ValueError, match=f"{name} differ in number"):
        OutputBatch.pack([Segment(0, short), Segment(1, long)], 0)


@quick
@given(st.lists(st.tuples(rows, st.booleans())))
def test_an_optional_column_reaches_only_its_own_sample_and_is_padded_in_a_join(parts):
    def tops(some, asked):
        return [{token: logprob} for token, logprob, _ in some] if asked else []

    sent = [dataclasses.replace(columns(some), top_logprobs=tops(some, asked)) for some, asked in parts]
    batch = pickle.loads(pickle.dumps(OutputBatch.pack([Segment(0, each) for each in sent], 0)))
    joined = TokenColumns.observed(())
    for segment, each in zip(batch.segments(), sent, strict=True):
        assert as_lists(segment.columns) == as_lists(each)
        joined.extend(segment.columns)
    padded = [top for some, asked in parts for top in tops(some, asked) or [{}] * len(some)]
    assert (joined.top_logprobs, joined.kept_ids) == (padded if any(padded) else [], [])


@quick
@given(st.lists(rows), st.integers(0, 12))
def test_columns_stay_aligned_through_appending_and_cutting(runs, length):
    sample = Sample(None, SimpleNamespace(min_version=9), 0, 0, 0)
    for run in runs:
        sample.columns.extend(TokenColumns.concatenate([columns(run)]))
    sample.columns.truncate(length)
    expected = columns([row for run in runs for row in run][:length])
    assert as_lists(sample.columns) == expected
    assert sample.min_version == [9, *expected.versions][-1]


def test_every_column_is_a_field_of_a_trajectory_and_is_saved(tmp_path):
    values = columns([(5, -0.5, 300), (6, -1.5, 301)])
    values.extend(TokenColumns.observed([7]))
    save_trajectories(tmp_path / "run.parquet", [Trajectory([1], **values.to_fields())])
    (loaded,) = load_trajectories(tmp_path / "run.parquet")
    assert as_lists(TokenColumns.of(loaded)) == as_lists(values) and loaded.loss_mask == [1, 1, 0]


@pytest.fixture
def codec():
    return Codec(SimpleNamespace(tokenizer_json=tiny.make_tokenizer().backend_tokenizer.to_str()), 0)


def finished(codec, text):
    tokens = array("i", codec.backend.encode(text, add_special_tokens=False).ids)
    return Trajectory([1], tokens.tolist(), [], [], codec.text(tokens, Sampling(stop="!"), True))


def test_text_is_decoded_only_once_some_text_has_been_read(codec):
    first = finished(codec, "the end!")
    assert callable(vars(first)["text"])
    first.token_ids.clear()
    assert first.text == "the end"
    assert vars(finished(codec, "again"))["text"] == "again"
    assert callable(codec.text(first.token_ids, Sampling(), True, needed=False))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, dataclasses.replace])
def test_a_copy_of_a_trajectory_holds_plain_text(codec, duplicate):
    assert vars(duplicate(finished(codec, "hello")))["text"] == "hello"


def test_a_pickled_trajectory_carries_its_text_and_no_tokenizer(codec):
    sample = finished(codec, "hello")
    packed = pickle.dumps(sample)
    assert b"Codec" not in packed and pickle.loads(packed) == sample
    assert dataclasses.asdict(sample)["text"] == "hello" and Trajectory([], [], [], []).text == ""


def test_a_frame_is_cut_before_its_first_token_from_broken_logits():
    frames, step = [[1, 2, 3], [], [4, 5], [6]], scores([1, 2, 3, 4, 5, 6], [0, 3, 3, 5, 6])
    step.logprobs[[1, 5], 0] = np.nan, -np.inf
    assert notes.withhold(["a", "prefilling", "b", "c"], frames, step) == ["a", "c"]
    assert frames == [[1], [], [4, 5], []]

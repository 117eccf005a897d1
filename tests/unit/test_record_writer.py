"""A recorded folder: other programs read it, and it outlasts a kill and a full disk."""

import errno
import json
import multiprocessing
import os
import resource
import signal
import threading
from unittest import mock

import datasets
import duckdb
import pandas as pd
import pyarrow.parquet as pq
import pytest

from rollout import InputError, Trajectory, load_trajectories
from rollout.storage import parts
from rollout.storage.parts import RecordedGroup, RecordWriter
from rollout.storage.record import Entry, Interval, PartHeader, RecordedSync, schema_with
from tests.records import headers
from tests.stored import RECORD_V1
from tests.unit.test_storage import FULL
from tests.unit.test_stored_formats import plain
from tests.waiting import until


def group(index, size=2, tokens=3):
    ids = list(os.urandom(tokens))
    samples = [
        Trajectory([1], ids, [-0.5] * tokens, [0] * tokens, prompt_index=index, sample_index=i)
        for i in range(size)
    ]
    return RecordedGroup(Entry(f"group-{index}", "taken", 5.0, 0, None, 1), samples.copy, size * tokens)


def indices(folder):
    return [each.prompt_index for each in load_trajectories(folder) if not each.sample_index]


@pytest.fixture
def writer(tmp_path):
    yield (made := RecordWriter(tmp_path / "run", "a model", "{}"))
    made.close()


def test_flushes_grow_one_part_until_it_is_full_and_other_programs_read_the_folder(writer, tmp_path):
    writer.add(RecordedGroup(Entry("whole", "failed", 1.0, 7, 70, 0), [FULL].copy))
    for index in range(40):
        writer.add(group(index, size=16))
        writer.flush()
    folder = str(writer.folder)
    assert len(headers(writer.folder)) == 2 and load_trajectories(folder)[0] == FULL
    assert indices(folder) == list(range(40))
    counts = {
        len(pd.read_parquet(folder)),
        duckdb.sql(f"select count(*) from '{folder}/*.parquet'").fetchall()[0][0],
        len(datasets.load_dataset("parquet", data_dir=folder, split="train", cache_dir=tmp_path / "cache")),
        len(datasets.load_dataset(folder, split="train", cache_dir=tmp_path / "cache")),
    }
    assert counts == {641}


def _write_for_ever(folder, flushed):
    parts._PART_ROWS, writer = 20, RecordWriter(folder)
    for index in range(10**9):
        writer.add(group(index, tokens=500))
        writer.flush()
        flushed.value = index + 1


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("least", [1, 13, 27])
def test_a_kill_in_mid_write_leaves_each_flushed_row_once(tmp_path, least):
    context = multiprocessing.get_context("fork")
    child = context.Process(target=_write_for_ever, args=(tmp_path, flushed := context.RawValue("i")))
    child.start()
    try:
        until(lambda: flushed.value >= least)
    finally:
        os.kill(child.pid, signal.SIGKILL)
        child.join()
    found = indices(tmp_path)
    assert found == list(range(len(found))) and len(found) >= flushed.value
    assert len(pd.read_parquet(tmp_path)) == 2 * len(found)


def _write_past_a_limit(folder):
    writer, limits = RecordWriter(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    writer.add(group(0))
    writer.flush()
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    writer.add(group(1))
    with pytest.raises(InputError, match="File too large"):
        writer.flush()
    assert indices(folder) == [0] and len(os.listdir(folder)) == 1
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    writer.close()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_write_that_the_disk_cuts_short_harms_no_earlier_row_and_is_made_again(tmp_path):
    (
        child := multiprocessing.get_context("fork").Process(target=_write_past_a_limit, args=(tmp_path,))
    ).start()
    child.join()
    assert child.exitcode == 0 and indices(tmp_path) == [0, 1]


def test_a_disk_that_stays_full_takes_bounded_memory_and_the_loss_is_counted(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    writer = RecordWriter(tmp_path, most_bytes=200_000)
    with monkeypatch.context() as patch:
        patch.setattr(parts, "write_parquet", full)
        for index in range(10):
            writer.add(group(index, tokens=1000))
            writer.try_flush()
        kept = writer.unwritten
        assert 0 < kept < 10 and writer.lost == 10 - kept and "it lacks 1 groups" in caplog.text
    writer.add(group(10))
    writer.close()
    assert indices(tmp_path) == [*range(kept), 10] and writer.unwritten == 0


def test_a_disk_that_hangs_holds_up_no_caller_for_ever(writer, monkeypatch, caplog):
    write, answers = parts.write_parquet, threading.Event()
    monkeypatch.setattr(parts, "write_parquet", lambda *args: answers.wait() and write(*args))
    monkeypatch.setattr(parts, "_PATIENCE_S", 0.05)
    writer.add(group(0))
    writer.try_flush()
    writer._most_bytes = 1000
    for each in (group(1, tokens=100), lost := group(2), lost):
        writer.add(each)
    assert "has not answered" in caplog.text and (writer.unwritten, writer.lost) == (2, 1)
    answers.set()
    until(lambda: headers(writer.folder) and indices(writer.folder) == [0, 1])


def test_no_error_ends_the_writers_thread(writer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(parts, "write_parquet", mock.Mock(side_effect=MemoryError))
        writer.add(group(0))
        until(lambda: writer.unwritten)
    until(lambda: not writer.error)
    assert indices(writer.folder) == [0]


def test_new_rewards_for_a_part_that_was_moved_away_leave_no_error(writer, caplog):
    writer.add(first := group(0, size=512))
    writer.add(group(1))
    writer.flush()
    first.part.unlink()
    writer.add(first)
    writer.flush()
    assert indices(writer.folder) == [1] and "has gone" in caplog.text


def test_a_group_that_cannot_be_stored_holds_up_no_other(tmp_path):
    writer, bad = RecordWriter(tmp_path), [Trajectory([1], ["x"], [0.0], [0], prompt_index=1)]
    for each in (group(0), RecordedGroup(Entry("bad", "taken", 0.0, 0), bad.copy), group(2)):
        writer.add(each)
    with pytest.raises(InputError, match="cannot record some results"):
        writer.flush()
    assert indices(tmp_path) == [0, 2]
    bad[0].token_ids = [4]
    writer.close()
    assert indices(tmp_path) == [0, 2, 1]


def test_a_record_of_format_1_opens_whole():
    expected = json.loads(RECORD_V1.with_suffix(".json").read_text())
    assert list(map(plain, load_trajectories(RECORD_V1))) == expected["trajectories"]
    assert json.loads(pd.read_parquet(RECORD_V1)[list(expected["columns"])].to_json()) == expected["columns"]
    (header,) = headers(RECORD_V1)
    assert header.syncs == [RecordedSync(3, 1799060001.0, 0.5, 0.125, 103, "c0ffee")]
    assert header.intervals == [Interval(1799060000.0, 1799060009.0, 3, 103, {"tools": 9.0}, {"decode": 9.0})]
    assert (RECORD_V1 / header.tokenizer).is_file()


def test_a_record_of_a_later_format_is_refused(writer):
    writer.add(group(0))
    writer.close()
    (part,) = writer.folder.glob("*.parquet")
    later = schema_with(PartHeader(format=2)).metadata
    pq.write_table(pq.read_table(part).replace_schema_metadata(later), part)
    with pytest.raises(InputError, match=r"format 2.*upgrade"):
        load_trajectories(writer.folder)

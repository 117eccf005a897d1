"""What a writer took stays, however its run ends."""

import contextlib
import os
import random
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rollout import (
    InputError,
    Trajectory,
    TrajectoryWriter,
    iter_trajectories,
    load_trajectories,
    save_trajectories,
)
from tests.waiting import until

PROGRAM = """
import os, signal, sys
from rollout import Trajectory, TrajectoryWriter

signal.signal(signal.SIGINT, signal.default_int_handler)
writer = TrajectoryWriter(sys.argv[1])

def write(count):
    for _ in range(count):
        writer.write(Trajectory([1], [2], [-1.0], [0], prompt_index=writer.count))
"""


def sample(index):
    rng = random.Random(index)
    return Trajectory([1], [2] * 50, [-rng.random() for _ in range(50)], [0] * 50, prompt_index=index)


def indices(path, partial=False):
    return [each.prompt_index for each in load_trajectories(path, partial=partial)]


def start(path, code):
    command = [sys.executable, "-c", PROGRAM + code, path]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=subprocess.PIPE, text=True)


def crash(path, numbers):
    with pytest.raises(RuntimeError) as raised, TrajectoryWriter(path) as writer:
        for number in numbers:
            writer.write(sample(number))
        raise RuntimeError
    return raised.value


def age(folder):
    """Two files that are written within a tick of the clock have one time."""
    for file in folder.iterdir():
        os.utime(file, (file.stat().st_mtime - 10,) * 2)


@contextlib.contextmanager
def room(size):
    """The kernel refuses to let any file grow beyond `size`."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run[1].parquet"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_rows_reach_the_disk_with_no_further_call_and_outlive_a_kill(path, number):
    with start(path, "with writer:\n write(300)\n signal.pause()") as process:
        try:
            until(lambda: any(path.parent.iterdir()) and len(indices(path, partial=True)) == 300)
        finally:
            process.send_signal(number)
    assert process.returncode == -number
    assert indices(path, partial=True) == list(range(300))
    for read in (load_trajectories, iter_trajectories):
        with pytest.raises(InputError, match=r"has not closed.*partial=True"):
            read(path)


@pytest.mark.parametrize(
    "code",
    [
        "with writer:\n write(300)\n signal.raise_signal(signal.SIGINT)",
        "write(300)\nraise RuntimeError",
        "write(300)\nwriter.flush()\nos.kill(os.getpid(), signal.SIGKILL)",
        "with writer:\n write(5)\n r, w = os.pipe()\n if not os.fork():\n  os.read(r, 1)\n  sys.exit()\n"
        " write(295)\n os.write(w, b'1')\n os.wait()",
    ],
    ids=["ctrl-c", "never-closed", "flush-and-kill", "a-fork-exits"],
)
def test_a_process_that_ends_at_once_keeps_every_row(path, code):
    _, errors = start(path, code).communicate(timeout=60)
    assert indices(path, partial=True) == list(range(300)), errors


def test_an_exception_keeps_the_rows_and_the_earlier_file_and_says_where_they_are(path, caplog):
    save_trajectories(path, [sample(9)])
    assert "partial=True" in crash(path, range(3)).__notes__[0]
    assert indices(path, partial=True) == [0, 1, 2]
    assert not caplog.text
    assert indices(path) == [9]
    assert "older than a writer that has not closed" in caplog.text


def test_a_new_writer_leaves_an_earlier_runs_rows_alone(path, caplog):
    crash(path, [1])
    crash(path, [2])
    crash(path, [])
    idle = TrajectoryWriter(path)
    assert indices(path, partial=True) == [2]
    assert f"{path}.1.partial" in caplog.text
    idle.discard()
    age(path.parent)
    with TrajectoryWriter(path) as writer:
        writer.write(sample(3))
    assert indices(path) == indices(path, partial=True) == [3]
    assert [indices(file) for file in sorted(path.parent.iterdir())] == [[3], [1], [2]]


def test_saving_an_iterator_that_raises_keeps_its_rows(path):
    with pytest.raises(ZeroDivisionError):
        save_trajectories(path, (sample(6 // number) for number in (3, 2, 0)))
    assert indices(path, partial=True) == [2, 3]


def test_a_file_that_is_cut_or_damaged_gives_its_whole_blocks(path, caplog):
    writer, ends = TrajectoryWriter(path), []
    (file,) = path.parent.iterdir()
    for index in range(3):
        writer.write(sample(index))
        writer.flush()
        ends.append(file.stat().st_size)
    data = file.read_bytes()
    cuts = [
        0,
        3,
        *(end + step for end in ends for step in (-1, 0, 1, 20)),
        *random.Random(0).sample(range(ends[2]), 20),
    ]
    for cut in cuts:
        file.write_bytes(data[:cut])
        assert load_trajectories(path, partial=True) == [
            sample(i) for i, end in enumerate(ends) if end <= cut
        ]
    file.write_bytes(data + bytes(100))
    assert indices(path, partial=True) == [0, 1, 2]
    caplog.clear()
    file.write_bytes(data[: ends[1] - 9] + bytes([data[ends[1] - 9] ^ 1]) + data[ends[1] - 8 :])
    assert indices(path, partial=True) == [0, 2]
    assert "damaged" in caplog.text
    with pytest.raises(InputError, match="only 2 of its 3 rows"):
        writer.close()
    assert not path.exists()


def test_a_full_disk_keeps_what_fitted_and_the_writer_goes_on_once_there_is_room(path):
    save_trajectories(path, [sample(-1)])
    writer = TrajectoryWriter(path)
    with room(300_000):
        with pytest.raises(InputError, match=r"File too large.*partial=True"):
            for index in range(5000):
                writer.write(sample(index))
        for call in (writer.flush, writer.close, writer.close, lambda: writer.write(sample(0))):
            with pytest.raises(InputError, match="File too large"):
                call()
    kept = indices(path, partial=True)
    assert kept == list(range(len(kept))) and len(kept) >= max(index - 256, 256)
    assert indices(path) == [-1]
    writer.write(sample(index))
    writer.close()
    writer.close()
    assert load_trajectories(path) == list(map(sample, range(index + 1)))
    assert list(path.parent.iterdir()) == [path]


def test_a_close_that_has_no_room_fails_each_time_until_it_has(path):
    writer = TrajectoryWriter(path)
    writer.write(sample(0))
    writer.flush()
    with room(1000), pytest.raises(InputError, match="partial=True"), writer:
        pass
    with room(1000), pytest.raises(InputError, match="File too large"):
        writer.close()
    assert [indices(file) for file in path.parent.iterdir()] == [[0]] and not path.exists()
    writer.close()
    assert indices(path) == [0]


def test_the_timer_tries_again_after_a_full_disk(path, monkeypatch):
    monkeypatch.setattr("rollout.storage.writer._FLUSH_S", 0.01)
    warnings = []
    monkeypatch.setattr("rollout.storage.writer.log.warning", lambda _, error: warnings.append(str(error)))
    writer = TrajectoryWriter(path)
    with room(1000):
        writer.write(sample(0))
        until(lambda: warnings)
    until(lambda: indices(path, partial=True) == [0])
    assert len(warnings) == 1 and "File too large" in warnings[0]


def test_threads_the_timer_and_a_change_of_folder_lose_and_repeat_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("rollout.storage.writer._FLUSH_S", 0.001)
    monkeypatch.chdir(tmp_path)
    with TrajectoryWriter(name := "é" * 125) as writer, ThreadPoolExecutor(4) as pool:
        monkeypatch.chdir(tmp_path.parent)
        list(pool.map(writer.write, map(sample, range(600))))
    assert sorted(indices(tmp_path / name)) == list(range(600))

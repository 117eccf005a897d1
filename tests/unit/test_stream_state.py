"""What a resumed stream checks: every row that was read, whole, by a hash that any process can repeat."""

import dataclasses
import datetime
import json
import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout import InputError, Sampling
from rollout.client.stream_state import RowReader, SavedState
from rollout.prompts.row_hash import hash_row
from rollout.prompts.rows import items_of
from tests.stored import V1


@dataclasses.dataclass
class Task:
    name: str
    tags: frozenset


class Sandbox:
    def __init__(self, image):
        self.image, self.lock, self._pid, self.itself = image, threading.Lock(), os.getpid(), self


def rows():
    """The stored states were saved after reading these, so they must stay as they are."""
    chat = [{"role": "user", "content": "What is this?"}]
    return [
        "text",
        {
            "prompt": [5, 6],
            "answer": 1.5,
            "sampling": Sampling(n=2),
            "tools": [rows],
            "tags": {"a", "b", "c"},
        },
        Task("fix", frozenset("abcdef")),
        {"task": Sandbox("debian"), "path": Path("a/b"), "day": datetime.date(2020, 1, 2), "none": None},
        {"prompt": chat, "image": PIL.Image.new("RGB", (4, 4), "red"), "id": 4},
    ]


def saved_after(source, count):
    reader = RowReader(iter(source))
    while reader.count < count:
        try:
            reader.has_more()
        except OSError:
            continue
        reader.take()
    return SavedState.parse(reader.save({count - 1: None}, seed=0, dropped=0))


@pytest.mark.parametrize(
    "file", [V1 / "stream_images.json", V1.parent / "v2" / "stream.json"], ids=["1", "2"]
)
def test_a_stored_state_loads_and_still_refuses_other_rows(file):
    """The one of format 1 has the hash that a7ff696 gave."""
    saved = SavedState.parse(json.loads(file.read_text()))
    assert RowReader(iter(rows())).restore(saved) == {2: rows()[2], 4: rows()[4]}
    other = rows()
    other[4]["image"] = PIL.Image.new("RGB", (4, 4), "blue")
    with pytest.raises(InputError, match="same prompts in the same order"):
        RowReader(iter(other)).restore(saved)


def test_another_process_has_the_same_hash():
    code = "from tests.unit.test_stream_state import *; print(hash_row(rows()).hex())"
    env = os.environ | {"PYTHONHASHSEED": "7"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip()
        == hash_row(rows()).hex()
    )


def test_rows_that_share_a_prompt_are_refused_in_any_other_order():
    source = [{"prompt": "Guess.", "extra": {"answer": i}} for i in range(8)]
    saved = saved_after(source, 8)
    assert RowReader(iter(source)).restore(saved) == {7: source[7]}
    for seed in range(10):
        reader = RowReader(iter([*random.Random(seed).sample(source[:7], 7), source[7], "more"]))
        with pytest.raises(InputError, match="first 8 rows differ"):
            reader.restore(saved)
        with pytest.raises(InputError, match="make a new stream"):
            reader.has_more()


def test_objects_differ_by_their_content():
    kinds = [
        Sandbox,
        Path,
        lambda text: Task(text, frozenset()),
        lambda text: Sampling(stop=[text]),
        str.encode,
    ]
    hashes = [hash_row({"task": kind(text)}) for kind in kinds for text in "ab"]
    assert len(set(hashes)) == len(hashes)
    long = np.zeros(5000, int)
    assert hash_row(long) != hash_row(np.where(np.arange(5000) == 2500, 1, long))


def test_a_rows_container_and_the_order_of_its_keys_do_not_count():
    row = {"prompt": [1, 2], "answer": "x"}
    (from_pandas,) = items_of(pd.DataFrame([{"answer": "x", "prompt": np.array([1, 2])}]))
    assert hash_row(row) == hash_row(from_pandas) == hash_row(row | {"prompt": (np.int32(1), 2)})


values = st.recursive(
    st.none() | st.integers() | st.text("ab,:", max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=1), inner, max_size=2),
    max_leaves=5,
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(values, values)
def test_plain_data_has_one_hash_only_if_it_is_equal(first, second):
    assert (hash_row(first) == hash_row(second)) == (first == second)


def test_an_exception_of_the_source_that_the_caller_got_past_does_not_stop_a_resume():
    def load(number):
        if number == 2:
            raise OSError("unreadable")
        return str(number)

    saved = saved_after(map(load, range(9)), 4)
    assert RowReader(map(load, range(9))).restore(saved) == {3: "4"}
    with pytest.raises(OSError, match="unreadable"):
        RowReader(map(load, range(1, 9))).restore(saved)


def test_an_interrupted_hash_loses_no_row():
    class Slow:
        calls = 0

        def tolist(self):
            Slow.calls += 1
            if Slow.calls == 1:
                raise KeyboardInterrupt
            return [1]

    reader = RowReader(iter(source := [Slow(), "next"]))
    with pytest.raises(KeyboardInterrupt):
        reader.has_more() and reader.take()
    assert reader.has_more() and reader.take() == (0, source[0])

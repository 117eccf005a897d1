"""Values come back equal from JSON data, or are refused with their cause."""

import collections
import dataclasses
import datetime
import decimal
import enum
import io
import json
import random
import re
import threading
import typing
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pydantic
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout import InputError, Sampling
from rollout.client.json_values import decode, encode
from rollout.common import image_files


class Level(enum.IntEnum):
    HARD = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Task:
    name: str
    level: Level
    files: tuple


@dataclasses.dataclass
class Job:
    task: typing.Any


class Pair(typing.NamedTuple):
    left: int
    right: str


class Model(pydantic.BaseModel):
    tests: list[str]


def checkpointed(data):
    """After both ways in which a checkpoint may hold it."""
    torch.save(json.loads(json.dumps(data, allow_nan=False)), file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    assert loaded == data
    return loaded


def copy_of(value):
    return decode(checkpointed(encode(value, "it")), "it")


def image_file(kind):
    PIL.Image.effect_noise((32, 32), 50).convert("RGB").save(file := io.BytesIO(), kind)
    return file.getvalue()


VALUES = [
    [{"role": "user", "content": "é\ud800"}],
    {1: (2, [3]), (4, 5): {6}, "$tuple": frozenset("a"), None: b"\xff"},
    {"$bytes": "the user's own key"},
    [2**200, -(2**63), float("inf"), 1j, range(3), bytearray(b"a")],
    random.Random(0).getstate(),
    collections.OrderedDict(b=1, a=2),
    collections.defaultdict(list, a=[1]),
    collections.Counter("aab"),
    collections.deque([1, 2], maxlen=2),
    [Path("a/b.png"), uuid.UUID(int=5), decimal.Decimal("1.10"), re.compile("a+")],
    datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
    [pd.Timestamp("2020-01-02"), pd.Timedelta(1), pd.NaT, pd.NA],
    Job(Task("fix", Level.HARD, (Path("x"),))),
    Pair(1, "a"),
    Model(tests=["t"]),
    {"sampling": Sampling(n=2, stop=["x"]), "tools": [image_file, len]},
    [np.int32(3), np.float64(0.5), np.bool_(True), np.str_("a")],
    PIL.Image.new("P", (3, 2), 7),
    *(PIL.Image.open(io.BytesIO(image_file(kind))) for kind in ("PNG", "JPEG", "WEBP", "GIF")),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_equal_and_of_its_type(value):
    copy = copy_of(value)
    assert copy == value and type(copy) is type(value)
    if isinstance(value, list):
        assert list(map(type, copy)) == list(map(type, value))
    if isinstance(value, PIL.Image.Image):
        image_files.load(copy)
        assert copy.convert("RGB").tobytes() == value.convert("RGB").tobytes()


def test_arrays_and_tensors_keep_their_dtype_and_shape():
    for array in (
        np.arange(6, dtype=np.int16).reshape(2, 3).T,
        np.array([{"a": 1}, None]),
        np.array([np.nan]),
    ):
        np.testing.assert_array_equal(copy_of(array), array, strict=True)
    grid = torch.arange(6).reshape(2, 3)
    for tensor in (grid.T, grid[:1, 1], grid > 2, grid.bfloat16(), torch.tensor(1.5), torch.empty(0, 2)):
        torch.testing.assert_close(copy_of(tensor), tensor, rtol=0, atol=0)


def test_random_generators_go_on_alike():
    for generator in (random.Random(1), np.random.default_rng(1), np.random.RandomState(1)):
        assert copy_of(generator).random() == generator.random()
    generator = torch.Generator().manual_seed(1)
    assert torch.rand(1, generator=copy_of(generator)) == torch.rand(1, generator=generator)


keys = st.none() | st.integers() | st.text("$tuple", max_size=6) | st.binary(max_size=2)
values = st.recursive(
    keys | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(values)
def test_nested_containers_come_back_the_same(value):
    assert repr(copy_of(value)) == repr(value)


def test_what_cannot_be_stored_is_named():
    class Local:
        pass

    (circle := []).append(circle)
    for value, cause in [
        ({"task": Job(threading.Lock())}, r"it\['task'\]\['task'\] cannot be stored.*lock"),
        ({"check": lambda: 0}, r"it\['check'\].*<lambda>.*top level"),
        (Local(), "Local cannot be imported"),
        (circle, "contains itself"),
        (iter([1]), "list_iterator is not plain data"),
    ]:
        with pytest.raises(InputError, match=cause):
            encode(value, "it")


def test_a_damaged_image_is_stored_as_one():
    assert copy_of({"image": PIL.Image.open(io.BytesIO(image_file("PNG")[:200]))}) == {"image": b""}


def test_decoding_calls_no_function_but_a_data_types_constructor(tmp_path):
    with pytest.raises(InputError, match="mkdir is not the constructor"):
        decode({"$object": [{"$name": "os:mkdir"}, [str(tmp_path / "made")], None, [], []]}, "it")
    assert not (tmp_path / "made").exists()
    with pytest.raises(InputError, match=r"it cannot be restored.*Renamed"):
        decode({"$name": f"{__name__}:Renamed"}, "it")

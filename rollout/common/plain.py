"""Turns the containers of numpy, pandas, pyarrow, torch and `datasets` into plain Python. It imports none of them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

KEYS = ("prompt", "text", "messages", "prompt_ids", "conversations", "input_ids")
"""A row's prompt is under the first of these that it has."""
_SCALARS = (str, int, float, bool, bytes, type(None))


def unwrap(value: Any) -> Any:
    """One level: a table becomes a list of rows, an array a list, and a scalar Python's own."""
    if type(value) in _SCALARS or isinstance(value, list | Mapping):
        return value
    kind = type(value).__name__
    if kind in ("NAType", "NaTType"):
        return None
    if kind in ("Dataset", "IterableDataset") and hasattr(value, "with_format"):
        rows = value.with_format(None)  # under some formats a row is a table
        if hasattr(value, "set_epoch"):  # which `with_format` forgets, so every epoch would have one order
            rows.set_epoch(value.epoch)
        return rows
    if kind == "DataFrame":
        return value.to_dict("records") if hasattr(value, "iloc") else value.to_dicts()
    if kind == "Series" and {*KEYS, "role"} & set(getattr(value, "index", ())):
        return value.to_dict()  # one row of a DataFrame
    for method in ("to_pylist", "as_py", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    return value


def plain(value: Any) -> Any:
    """Every level. What is no container, or only an iterator, is left as it is."""
    if type(value := unwrap(value)) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, Iterable) and hasattr(value, "__len__") and not isinstance(value, str | bytes):
        with contextlib.suppress(TypeError):  # a class, such as an enum, has these methods too
            return [item if type(item) is int else plain(item) for item in value]
    return value


def is_missing(value: Any) -> bool:
    """Whether it is an empty cell, which pandas makes NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_ndarray(value: Any) -> bool:
    """pandas hands over each list of a Parquet column as one."""
    return type(value).__name__ == "ndarray"

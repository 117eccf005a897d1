"""A source of prompts that has its own `state_dict` and `load_state_dict`."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, cast

import msgspec
import xxhash

from rollout.client.json_values import decode, encode
from rollout.common.plain import unwrap
from rollout.prompts.row_hash import hash_row
from rollout.prompts.rows import items_of

_WATCHED_ROWS = 4
"""A state can be large, so it is compared before and after only this many rows."""
FIRST_ROWS = 32
"""How many of a source's first rows are remembered, to see whether it starts again after a load."""
_SEARCH_DEPTH, _SEARCH_WIDTH = 6, 1000
"""How far to look for datasets in a source, which may also hold millions of prompts."""
_NAME = "the source's state_dict()"


class SourceState(msgspec.Struct, kw_only=True):
    """What a stream's state holds of such a source."""

    state: Any
    """Its `state_dict()`, as JSON data."""
    has_position: bool
    """Whether that changed with each row that was watched. If not, it cannot say where the source was."""
    has_ended: bool
    last_row: str
    """The hash of the last row that it gave."""
    first_state: str
    """The hash of its state after its very first row."""
    first_rows: list[str] = []
    """The hashes of its first rows."""
    initial_state: Any = None
    """Its `state_dict()` before those."""


class StatefulSource(Iterator[Any]):
    """Iterates a source, and finds out whether its state says where it is.

    `iter` is called only for the first row, since a `StatefulDataLoader` applies a loaded state then.
    """

    def __init__(self, source: Any) -> None:
        self.has_restarted = False
        """Whether a restored source went back to its first row."""
        self._source, self._rows = source, cast(Any, None)
        self._changes: list[bool] = []
        """For each watched row, whether the state changed with it."""
        self._initial: str | None = None
        self._first_state, self._last_row = "", ""
        self._first_rows: list[str] = []
        self._initial_state: Any = None
        self._was_loaded, self._has_position = False, False
        self._deferred: dict[str, Any] = {}
        """A loaded state may show only at the next row. This has it by the hash of what the source shows until then."""
        self._must_check, self._has_ended, self._has_raised = False, False, False

    def __next__(self) -> Any:
        if self._has_ended and self._rows is None:
            raise StopIteration  # to iterate it again would start another epoch
        try:
            row = self._next_row()
        except StopIteration:
            # A generator that has raised stops early, and an iterator can be asked again.
            is_cut_short = self._has_raised and inspect.isgenerator(self._rows)
            self._has_ended = not is_cut_short and self._rows is not self._source
            raise
        except BaseException:
            self._has_raised = True
            raise
        return row

    def _next_row(self) -> Any:
        if self._rows is None:
            self._rows = self._iterate()
        if not self._must_check and (self._has_position or len(self._changes) == _WATCHED_ROWS):
            return next(self._rows)
        before = self._state_hash()
        if before and not self._was_loaded and not self._changes:
            self._initial_state = self._state()
        row = next(self._rows)
        after, self._deferred = self._state_hash(), {}
        has_changed = before != after or not after
        if self._must_check:
            self._must_check = False
            if self._has_position and not has_changed and hash_row(row).hex() == self._last_row:
                return next(self._rows)  # a generator that counts a row after its `yield` gives it again
            self.has_restarted = bool(after) and after == self._first_state
            return row
        if not self._changes:
            self._initial, self._first_state = before, self._first_state or after
        self._changes.append(has_changed)
        return row

    def _iterate(self) -> Any:
        if not (self._was_loaded and isinstance(self._source, Iterator)):
            return iter(self._source)
        state = self._state()
        rows = iter(self._source)
        self._set_state(state)  # an iterator's `__iter__` may rewind it
        return rows

    def _state(self) -> Any:
        state = encode(self._source.state_dict(), _NAME)
        return self._deferred.get(_hash(state), state) if self._deferred else state

    def _state_hash(self) -> str:
        """Empty if it has no state to give. `save` then raises the cause, and a stream that is never saved works."""
        try:
            return _hash(self._state())
        except Exception:  # noqa: BLE001
            return ""

    def _set_state(self, state: Any) -> None:
        """Not if it has that state already: its user may have restored it, and a second load may skip rows."""
        if self._state_hash() != _hash(state):
            self._source.load_state_dict(decode(state, _NAME))
            self._deferred = {self._state_hash(): copy.deepcopy(state)}

    def note_row(self, position: int, row_hash: bytes) -> None:
        self._last_row = row_hash.hex()
        if position == len(self._first_rows) < FIRST_ROWS:
            self._first_rows.append(self._last_row)

    def rows_of_a_restart(self) -> list[str]:
        """The hashes of the rows that it would give if it started again. Empty if they could not show that."""
        # An iterator may have no way back, so equal rows are too little reason to try.
        is_telling = len(set(self._first_rows)) > 1 or not isinstance(self._source, Iterator)
        return self._first_rows if is_telling and self._initial_state is not None else []

    def rewind(self) -> None:
        """Give it the state that it had before its first row, and iterate it anew."""
        self._set_state(self._initial_state)
        self._rows, self._has_ended, self._must_check = None, False, False

    def save(self) -> SourceState | None:
        """None if reading has not changed its state, which then says nothing."""
        state = self._state()
        if not self._was_loaded and not any(self._changes) and _hash(state) == self._initial:
            return None
        # The first row does not count, since a generator may count each row after its `yield`.
        has_position = len(self._changes) != 1 and all(self._changes[1:])
        if has_position and self._last_row:
            has_position = not self._holds_shuffle_buffer
        return SourceState(
            state=state,
            has_position=has_position,
            has_ended=self._has_ended,
            last_row=self._last_row,
            first_state=self._first_state,
            first_rows=self._first_rows,
            initial_state=self._initial_state,
        )

    @functools.cached_property
    def _holds_shuffle_buffer(self) -> bool:
        """Asked only after a row, since its `__iter__` may make the dataset."""
        return "datasets" in sys.modules and _holds_shuffle_buffer(self._source, _SEARCH_DEPTH, set())

    def load(self, saved: SourceState, *, was_replayed: bool = False) -> None:
        """Give the source its state. Unless it `was_replayed` up to that place, it is iterated anew."""
        self._set_state(saved.state)
        if saved.last_row:  # or else it had given no row, and has yet to be watched
            self._was_loaded, self._has_position = True, saved.has_position
            self._first_state, self._last_row = saved.first_state, saved.last_row
            self._first_rows, self._initial_state = list(saved.first_rows), copy.deepcopy(saved.initial_state)
        if not was_replayed:
            self._rows, self._has_ended, self._must_check = None, saved.has_ended, bool(saved.last_row)


def iterate(prompts: Any) -> Iterator[Any]:
    """A `StatefulSource` if it or its iterator has both methods, unless its state is known to be of no use."""
    if not _has_methods(prompts):
        rows = items_of(prompts)
        return StatefulSource(rows) if _has_methods(rows) else rows
    source, torch = unwrap(prompts), sys.modules.get("torch")
    is_model = torch and isinstance(source, torch.nn.Module) and any(True for _ in source.parameters())
    if is_model or _has_shuffle_buffer(getattr(source, "dataset", source)):
        return items_of(source)
    return StatefulSource(source)


def _has_methods(source: Any) -> bool:
    methods = (getattr(source, name, None) for name in ("state_dict", "load_state_dict"))
    return isinstance(source, Iterable) and all(map(callable, methods))


def _hash(state: Any) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(state).encode())


def _holds_shuffle_buffer(value: Any, depth: int, seen: set[int]) -> bool:
    """Whether such a dataset is among its attributes, in their lists and dicts, or in the sources that it wraps."""
    if _is_of_datasets(value):
        return _has_shuffle_buffer(value)
    if not depth or id(value) in seen:
        return False
    inside: Iterable[Any]
    if isinstance(value, dict | list | tuple):
        inside = value.values() if isinstance(value, dict) else value
    elif isinstance(value, Iterable) or callable(getattr(type(value), "state_dict", None)):
        inside = getattr(value, "__dict__", {}).values()
    else:
        return False
    seen.add(id(value))
    return any(_holds_shuffle_buffer(each, depth - 1, seen) for each in list(islice(inside, _SEARCH_WIDTH)))


def _has_shuffle_buffer(value: Any) -> bool:
    """Whether it is a `datasets.IterableDataset` with a `shuffle`, whose state leaves out the rows in the buffer."""
    if isinstance(value, list | tuple):
        return bool(value) and _is_of_datasets(value[0]) and any(map(_has_shuffle_buffer, value))
    if not _is_of_datasets(value):
        return False
    return "Shuffle" in type(value).__name__ or any(map(_has_shuffle_buffer, vars(value).values()))


def _is_of_datasets(value: Any) -> bool:
    return any(kind.__module__ == "datasets.iterable_dataset" for kind in type(value).__mro__)

"""A sample's per-token values. Engines, clients and episodes move them together, whatever columns there are."""

from __future__ import annotations

from array import array
from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass, field, fields
from itertools import chain
from operator import attrgetter
from typing import Any

from rollout.common.token_set import TokenSet
from rollout.types import ENVIRONMENT_VERSION, Trajectory


@dataclass(slots=True)
class TokenColumns:
    """Parallel sequences with one entry for each token.

    To add a column, add a field here and one of the same name to `Trajectory`, fill it in `VllmCore.connect`, and
    list it in `rollout.storage`, and in `NUMBER_FIELDS` if it has numbers.
    Give it to `TokenChunk` too, if it is to be streamed. There are two kinds:

    - One of numbers, which every token has. It is a list, or an array of its `typecode` where size matters.
      `observed` is its value for a token that an environment wrote.
    - An optional one, which is empty unless a sample asked for it. `blank` makes the entry of a token that has none.

    Routed experts are no column: they have a row for each position, prompt included, and a position can be routed
    again. `RoutingLog` keeps them.
    """

    token_ids: MutableSequence[int] = field(metadata={"typecode": "i"})
    logprobs: MutableSequence[float] = field(metadata={"typecode": "f", "observed": 0.0})
    """vLLM computes them in float32, so the array loses nothing."""
    versions: MutableSequence[int] = field(metadata={"typecode": "i", "observed": ENVIRONMENT_VERSION})
    untruncated_logprobs: MutableSequence[float] = field(metadata={"typecode": "f", "observed": 0.0})
    top_logprobs: list[dict[int, float]] = field(default_factory=list, metadata={"blank": dict})
    kept_ids: list[TokenSet] = field(default_factory=list, metadata={"blank": TokenSet})

    @classmethod
    def empty(cls) -> TokenColumns:
        return cls(*map(_array, _TYPECODES))

    @classmethod
    def of(cls, trajectory: Trajectory) -> TokenColumns:
        """The trajectory's own lists or arrays, only to be read."""
        return cls(*map(trajectory._stored, NAMES))

    @classmethod
    def observed(cls, token_ids: Sequence[int]) -> TokenColumns:
        """The columns of tokens that an environment wrote."""
        others = (
            _array(code, [value]) * len(token_ids)
            for code, value in zip(_TYPECODES[1:], _OBSERVED, strict=True)
        )
        return cls(_array(_TYPECODES[0], token_ids), *others)

    @classmethod
    def concatenate(cls, parts: Sequence[TokenColumns]) -> TokenColumns:
        """The numbers of all the parts, end to end, as arrays. The optional columns are left out."""
        by_column = list(zip(*map(_numbers, parts), strict=True)) or [()] * len(_NUMBERS)
        sizes = list(map(len, by_column[0]))
        for name, pieces in zip(_NUMBERS[1:], by_column[1:], strict=True):
            if list(map(len, pieces)) != sizes:  # joining them would give a sample its neighbour's values
                raise ValueError(f"token_ids and {name} differ in number")
        return cls(*map(_array, _TYPECODES, (list(chain.from_iterable(pieces)) for pieces in by_column)))

    def __len__(self) -> int:
        return len(self.token_ids)

    def __getitem__(self, part: slice) -> TokenColumns:
        return TokenColumns(*[column[part] for column in _columns(self)])

    def optional(self) -> dict[str, list[Any]]:
        """The optional columns that it has."""
        found = {name: values for name in _BLANKS if (values := getattr(self, name))}
        for name, values in found.items():
            if len(values) != len(self):
                raise ValueError(f"token_ids and {name} differ in number")
        return found

    def extend(self, more: TokenColumns) -> None:
        """An optional column that only one of the two has gets blanks for the other's tokens."""
        if any(_optional(self)) or any(_optional(more)):
            for name, blank in _BLANKS.items():
                ours, theirs = getattr(self, name), getattr(more, name)
                if ours or theirs:
                    ours += [blank() for _ in range(len(self) - len(ours))]
                    ours += theirs or [blank() for _ in range(len(more))]
        for column, values in zip(_numbers(self), _numbers(more)):  # noqa: B905 - `strict` is slow
            column.extend(values)

    def truncate(self, length: int) -> None:
        for column in _columns(self):
            del column[length:]

    def to_fields(self) -> dict[str, Any]:
        """Copies, as keywords of `Trajectory`."""
        return {name: column[:] for name, column in zip(NAMES, _columns(self), strict=True)}


_METADATA = {column.name: column.metadata for column in fields(TokenColumns)}
NAMES = tuple(_METADATA)
_NUMBERS = tuple(name for name in NAMES if "typecode" in _METADATA[name])
_BLANKS = {name: _METADATA[name]["blank"] for name in NAMES if name not in _NUMBERS}
_TYPECODES = tuple(_METADATA[name]["typecode"] for name in _NUMBERS)
_OBSERVED = tuple(_METADATA[name]["observed"] for name in _NUMBERS[1:])
_Getter = Callable[[Any], tuple[Any, ...]]
_columns: _Getter = attrgetter(*NAMES)
_numbers: _Getter = attrgetter(*_NUMBERS)
_optional: _Getter = attrgetter(*_BLANKS)
_array: Callable[..., Any] = array

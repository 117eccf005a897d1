"""A sample's per-token values. Engines, clients and episodes move them together, whatever columns there are."""

from __future__ import annotations

from array import array
from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass, field, fields
from itertools import chain
from operator import attrgetter
from typing import Any

from rollout.types import ENVIRONMENT_VERSION, Trajectory


@dataclass(slots=True)
class TokenColumns:
    """Parallel sequences with one entry for each token. They are lists, or arrays where size matters.

    To add a column, add a field here and one of the same name to `Trajectory`, fill it in `VllmCore`, and
    list it in `rollout.storage`. `typecode` is that of its array. `observed` is its value for a token that
    an environment wrote.
    """

    token_ids: MutableSequence[int] = field(metadata={"typecode": "i"})
    logprobs: MutableSequence[float] = field(metadata={"typecode": "f", "observed": 0.0})
    """vLLM computes them in float32, so the array loses nothing."""
    versions: MutableSequence[int] = field(metadata={"typecode": "i", "observed": ENVIRONMENT_VERSION})
    untruncated_logprobs: MutableSequence[float] = field(metadata={"typecode": "f", "observed": 0.0})

    @classmethod
    def empty(cls) -> TokenColumns:
        return cls(*map(_array, _TYPECODES))

    @classmethod
    def of(cls, trajectory: Trajectory) -> TokenColumns:
        """The trajectory's own lists, so that changing these columns changes the trajectory."""
        return cls(*_columns(trajectory))

    @classmethod
    def observed(cls, token_ids: Sequence[int]) -> TokenColumns:
        """The columns of tokens that an environment wrote."""
        return cls(list(token_ids), *([value] * len(token_ids) for value in _OBSERVED))

    @classmethod
    def concatenate(cls, parts: Sequence[TokenColumns]) -> TokenColumns:
        """All the parts, end to end, as arrays."""
        by_column = list(zip(*map(_columns, parts), strict=True)) or [()] * len(NAMES)
        sizes = list(map(len, by_column[0]))
        for name, pieces in zip(NAMES[1:], by_column[1:], strict=True):
            if list(map(len, pieces)) != sizes:  # joining them would give a sample its neighbour's values
                raise ValueError(f"token_ids and {name} differ in number")
        return cls(*map(_array, _TYPECODES, (list(chain.from_iterable(pieces)) for pieces in by_column)))

    def __len__(self) -> int:
        return len(self.token_ids)

    def __getitem__(self, part: slice) -> TokenColumns:
        return TokenColumns(*[column[part] for column in _columns(self)])

    def extend(self, more: TokenColumns) -> None:
        for column, values in zip(_columns(self), _columns(more)):  # noqa: B905 - `strict` is slow
            column.extend(values)

    def truncate(self, length: int) -> None:
        for column in _columns(self):
            del column[length:]

    def to_fields(self) -> dict[str, Any]:
        """New lists, as keywords of `Trajectory`."""
        lists = dict(zip(NAMES, map(list, _columns(self)), strict=True))
        shared = {version: version for version in set(self.versions)}  # not an int object for each token
        if self.untruncated_logprobs == self.logprobs:  # nor two floats
            lists["untruncated_logprobs"] = list(lists["logprobs"])
        return lists | {"versions": list(map(shared.get, self.versions))}


NAMES = tuple(column.name for column in fields(TokenColumns))
_TYPECODES: tuple[Any, ...] = tuple(column.metadata["typecode"] for column in fields(TokenColumns))
_OBSERVED = tuple(column.metadata["observed"] for column in fields(TokenColumns)[1:])
_array: Callable[..., MutableSequence[Any]] = array
_columns: Callable[[Any], tuple[MutableSequence[Any], ...]] = attrgetter(*NAMES)

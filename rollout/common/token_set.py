"""A set of token ids that stays small, whether it has three of them or nearly the whole vocabulary."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray


class TokenSet(Set[int]):
    """A read-only set. `data` has pairs of little-endian uint32: a word's place in a bit mask, and that word.

    Example:
        assert trajectory.token_ids[0] in trajectory.kept_ids[0]
    """

    __slots__ = ("data",)

    def __init__(self, data: bytes = b"") -> None:
        if len(data) % 8:
            raise ValueError("a set of tokens is cut short")
        self.data = data

    @classmethod
    def _from_iterable(cls, ids: Iterable[Any]) -> Any:
        return frozenset(ids)

    def words(self) -> NDArray[np.uint32]:
        return np.frombuffer(self.data, "<u4").reshape(-1, 2)

    def ids(self) -> NDArray[np.int64]:
        """In order."""
        places, words = self.words().T
        found = np.flatnonzero(np.unpackbits(words.copy().view(np.uint8), bitorder="little"))
        return places[found // 32].astype(np.int64) * 32 + found % 32

    def __contains__(self, token: object) -> bool:
        return bool((self.ids() == token).any())

    def __iter__(self) -> Iterator[int]:
        return iter(self.ids().tolist())

    def __len__(self) -> int:
        return len(self.ids())

    def __eq__(self, other: object) -> bool:
        return self.data == other.data if isinstance(other, TokenSet) else super().__eq__(other)

    def __repr__(self) -> str:
        return f"<TokenSet of {len(self)}>"

"""A stream's place in its source, and the state from which a new stream finds that place again."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

import msgspec
import xxhash

from rollout.common.plain import plain
from rollout.errors import InputError, one_line
from rollout.prompts.image_rows import fingerprint
from rollout.prompts.row_hash import hash_row
from rollout.prompts.rows import items_of, split

FORMAT = 2
_NOTHING = object()


class SavedState(msgspec.Struct, kw_only=True):
    """A stream's `state_dict`. A key that is added later needs a default, so that older states still load."""

    format: int
    seed: int
    read: int
    pending: list[int]
    dropped: int
    filtered: int = 0
    rows_hash: str = ""
    """Of every row that was read, in order. Format 1 has none."""
    source_errors: list[int] = msgspec.field(default_factory=list)
    """For each time that the source raised, how many rows it had given."""
    last_hash: str | msgspec.UnsetType = msgspec.UNSET
    """Format 1 has this instead, of the last row's prompt."""

    @classmethod
    def parse(cls, state: Any) -> Self:
        if isinstance(state, Mapping) and state.get("format", FORMAT) not in range(1, FORMAT + 1):
            raise InputError(
                f"the stream's state has format {state['format']}; this release reads up to {FORMAT}"
            )
        try:
            return msgspec.convert(state, cls, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"this is not the state_dict of a stream: {error}") from None


class RowReader:
    """Numbers and hashes a source's rows. No exception makes it lose a row that the source has given."""

    def __init__(self, source: Iterable[Any]) -> None:
        self.count = 0
        self.errors: list[int] = []
        """The `count` at each exception of the source."""
        self._source, self._ahead, self._hash = items_of(source), _NOTHING, xxhash.xxh3_128()
        self._refusal: str | None = None

    @property
    def rows_hash(self) -> str:
        return self._hash.hexdigest()

    def has_more(self) -> bool:
        if self._refusal:
            raise InputError(f"make a new stream, since this one's load_state_dict failed: {self._refusal}")
        if self._ahead is _NOTHING:
            try:
                self._ahead = next(self._source, _NOTHING)
            except Exception:
                self.errors.append(self.count)
                raise
        return self._ahead is not _NOTHING

    def take(self) -> tuple[int, Any]:
        """The next row and its position, after `has_more`."""
        self._hash.update(hash_row(self._ahead))
        row, self._ahead, self.count = self._ahead, _NOTHING, self.count + 1
        return self.count - 1, row

    def save(self, pending: Mapping[int, Any], **counts: Any) -> dict[str, Any]:
        """A stream's state, given its `pending` items by position."""
        state = SavedState(
            format=FORMAT,
            read=self.count,
            pending=sorted(pending),
            rows_hash=self.rows_hash,
            source_errors=self.errors,
            **counts,
        )
        return dict(msgspec.to_builtins(state))

    def replay(self, saved: SavedState) -> dict[int, Any]:
        """Read as far as the saved stream had, check that the rows are the same, and return those that are pending."""
        try:
            return self._replay(saved)
        except BaseException as error:
            self._refusal = one_line(error)  # going on would skip the rows that it has read
            raise

    def _replay(self, saved: SavedState) -> dict[int, Any]:
        wanted, pending, row = set(saved.pending), {}, None
        while self.count < saved.read:
            try:
                has_more = self.has_more()
            except Exception:
                if self.errors.count(self.count) > saved.source_errors.count(self.count):
                    raise
                continue  # the saved stream's caller caught this one, and went on
            if not has_more:
                raise InputError(
                    f"the saved stream had read {saved.read} prompts, and this one has {self.count}"
                )
            position, row = self.take()
            if position in wanted:
                pending[position] = row
        if saved.format == 1:
            is_same = not saved.read or saved.last_hash in _format_1_hashes(row)
        else:
            is_same = saved.rows_hash == self.rows_hash
        if not is_same:
            raise InputError(
                f"the first {saved.read} rows differ from the saved stream's: give the same prompts in the same order, "
                "from the beginning, with the same values under every other key"
            )
        return pending


def _format_1_hashes(row: Any) -> set[str]:
    """The first release hashed a prompt as it was given, with the containers inside it, and without images."""
    given, metadata = split(row)
    prompt, texts = plain(given), set[str]()
    for each in (prompt, given.tolist() if hasattr(given, "tolist") else given):
        if not isinstance(each, str | list):  # an agent's task may be any object
            texts.add(re.sub(" at 0x[0-9a-f]+", "", ascii(each)))
            continue
        texts.add(text := re.sub(r"<PIL\.[^<>]* at 0x\w+>", "", ascii(each)))
        with contextlib.suppress(OSError, ValueError):  # a damaged image
            texts.add(text + fingerprint(each, metadata))
    return {xxhash.xxh3_64_hexdigest(text.encode()) for text in texts}

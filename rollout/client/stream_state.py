"""A stream's place in its source, and the state from which a new stream finds that place again."""

from __future__ import annotations

import contextlib
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import msgspec
import xxhash

from rollout.client.json_values import decode, encode
from rollout.client.stateful_source import FIRST_ROWS, SourceState, StatefulSource, iterate
from rollout.common.plain import plain
from rollout.errors import InputError, one_line
from rollout.prompts.image_rows import fingerprint
from rollout.prompts.row_hash import hash_row
from rollout.prompts.rows import split

log = logging.getLogger(__name__)

FORMAT = 3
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
    """Of every row that was read, in order: a chain, which a resume can extend. Format 2 has one hash of them all."""
    source_errors: list[int] = msgspec.field(default_factory=list)
    """For each time that the source raised, how many rows it had given."""
    last_hash: str | msgspec.UnsetType = msgspec.UNSET
    """Format 1 has this instead, of the last row's prompt."""
    source: SourceState | None = None
    """Of a source that has its own `state_dict`."""
    items: list[Any] = msgspec.field(default_factory=list)
    """With `source`, the item at each position of `pending`, as JSON data."""

    @classmethod
    def parse(cls, state: Any) -> Self:
        if isinstance(state, Mapping) and state.get("format", FORMAT) not in range(1, FORMAT + 1):
            raise InputError(
                f"the stream's state has format {state['format']!r}; this release reads up to {FORMAT}"
            )
        try:
            saved = msgspec.convert(state, cls, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"this is not the state_dict of a stream: {error}") from None
        if saved.source and len(saved.items) != len(saved.pending):
            raise InputError(
                f"the stream's state has {len(saved.items)} items for {len(saved.pending)} pending prompts"
            )
        return saved


class _OtherRows(InputError):
    """A replay did not give the rows that the saved stream had read."""


class RowReader:
    """Numbers and hashes a source's rows. No exception makes it lose a row that the source has given."""

    def __init__(self, prompts: Iterable[Any]) -> None:
        self.count = 0
        self.errors: list[int] = []
        """The `count` at each exception of the source."""
        self._source = iterate(prompts)
        self._stateful = self._source if isinstance(self._source, StatefulSource) else None
        self._ahead = deque[Any]()
        """Rows that the source has given, and that are not taken yet."""
        self._chain = b""
        self._restored: SavedState | None = None
        """Until the first rows show that the source did go on from there."""
        self._refusal: str | None = None

    def has_more(self) -> bool:
        if self._refusal:
            raise InputError(f"make a new stream, since this one's load_state_dict failed: {self._refusal}")
        if self._restored:
            self._check_place(self._restored)
        return bool(self._ahead) or self._read()

    def _read(self) -> bool:
        try:
            row = next(self._source, _NOTHING)
        except Exception:
            self.errors.append(self.count + len(self._ahead))
            raise
        if row is not _NOTHING:
            self._ahead.append(row)
        return row is not _NOTHING

    def _check_place(self, saved: SavedState) -> None:
        """Replay a restored source that has started again, since its state is not its position after all."""
        assert self._stateful and saved.source
        if not self._ahead:
            self._read()
        has_same_state = saved.read and self._stateful.has_restarted
        has_same_rows = not has_same_state and self._comes_next(self._stateful.rows_of_a_restart())
        self._restored = None
        if not (has_same_state or has_same_rows):
            return
        # Its `__iter__` rewinds it, or it has just come full circle. A replay is right for both.
        self.count, self.errors, self._chain = 0, [], b""
        with self._refusing():
            if has_same_state:
                self._replay(saved)
                return
            self._ahead.clear()
            self._stateful.rewind()
            if len(set(saved.source.first_rows)) == FIRST_ROWS:
                self._replay(saved)
                self._load(saved, was_replayed=True)
            else:  # a curriculum of a few prompts can give its first rows again by chance
                self._load(saved, was_replayed=self._can_replay(saved, "it gave its first rows again"))

    def _comes_next(self, hashes: list[str]) -> bool:
        """It reads ahead as far as the first row that differs."""
        for at, wanted in enumerate(hashes):
            if (at == len(self._ahead) and not self._read()) or hash_row(self._ahead[at]).hex() != wanted:
                return False
        return bool(hashes)

    def take(self) -> tuple[int, Any]:
        """The next row and its position, after `has_more`."""
        chain = self._extended(self._chain, self.count, self._ahead[0])
        row, self.count, self._chain = self._ahead.popleft(), self.count + 1, chain
        return self.count - 1, row

    def _extended(self, chain: bytes, position: int, row: Any) -> bytes:
        row_hash = hash_row(row)
        if self._stateful:
            self._stateful.note_row(position, row_hash)
        return xxhash.xxh3_128_digest(chain + row_hash)

    def save(self, pending: Mapping[int, Any], **counts: Any) -> dict[str, Any]:
        """A stream's state, given its `pending` items by position."""
        if self._refusal:
            raise InputError(f"this stream has no state, since its load_state_dict failed: {self._refusal}")
        read, chain = self.count, self._chain
        for row in self._ahead:  # the source counts them as given
            pending, read, chain = {**pending, read: row}, read + 1, self._extended(chain, read, row)
        state = SavedState(
            format=FORMAT,
            read=read,
            pending=sorted(pending),
            rows_hash=chain.hex(),
            source_errors=self.errors,
            source=self._stateful.save() if self._stateful else None,
            **counts,
        )
        if state.source:
            state.items = [encode(pending[position], f"item {position}") for position in state.pending]
        return dict(msgspec.to_builtins(state))

    def restore(self, saved: SavedState) -> dict[int, Any]:
        """Go to the saved stream's place, and return its pending items."""
        with self._refusing():
            if not saved.source or not self._stateful:
                return self._replay(saved)
            stored = zip(saved.pending, saved.items, strict=True)
            pending = {position: decode(item, f"item {position}") for position, item in stored}
            doubt = "its state does not follow each row"
            self._load(saved, was_replayed=not saved.source.has_position and self._can_replay(saved, doubt))
            self._restored = saved if saved.source.has_position else None
            return pending

    def _load(self, saved: SavedState, *, was_replayed: bool) -> None:
        assert self._stateful and saved.source
        self._stateful.load(saved.source, was_replayed=was_replayed)
        self.count, self.errors = saved.read, list(saved.source_errors)
        self._chain = bytes.fromhex(saved.rows_hash)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._refusal = one_line(error)  # going on would skip the rows that it has read
            raise

    def _can_replay(self, saved: SavedState, cause: str) -> bool:
        try:
            self._replay(saved)
        except _OtherRows:
            log.warning(
                "the source was replayed since %s, and gave other rows: it goes on from its state alone, "
                "so rows that it had buffered are lost, and any position that it does not save is reset",
                cause,
            )
            return False
        return True

    def _replay(self, saved: SavedState) -> dict[int, Any]:
        """Read as far as the saved stream had, check that the rows are the same, and return those that are pending."""
        wanted, pending, row, format_2_hash = set(saved.pending), {}, None, xxhash.xxh3_128()
        while self.count < saved.read:
            try:
                has_more = self.has_more()
            except Exception:
                if self.errors.count(self.count) > saved.source_errors.count(self.count):
                    raise
                continue  # the saved stream's caller caught this one, and went on
            if not has_more:
                raise _OtherRows(
                    f"the saved stream had read {saved.read} prompts, and this one has {self.count}"
                )
            position, row = self.take()
            if saved.format == 2:
                format_2_hash.update(hash_row(row))
            if position in wanted:
                pending[position] = row
        if saved.format == 1:
            is_same = not saved.read or saved.last_hash in _format_1_hashes(row)
        else:
            is_same = saved.rows_hash == (
                format_2_hash.hexdigest() if saved.format == 2 else self._chain.hex()
            )
        if not is_same:
            raise _OtherRows(
                f"the first {saved.read} rows differ from the saved stream's: give the same prompts in the same order, "
                f"from the beginning, with the same values under every other key. {self._why_replayed(saved)}"
            )
        return pending

    def _why_replayed(self, saved: SavedState) -> str:
        if not saved.source:
            return "They were read again because the state has nothing from a `state_dict` of the source"
        if not self._stateful:
            return "The saved source had `state_dict` and `load_state_dict`, and this one does not"
        return (
            "They were read again because the source went back to its start after its `load_state_dict`: "
            "put its position into its `state_dict`, or pass `(row for row in source)`"
        )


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

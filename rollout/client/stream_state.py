"""A stream's place in its source, and the state from which a new stream finds that place again."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import msgspec
import xxhash

from rollout.client.json_values import decode, encode
from rollout.client.stateful_source import SourceState, StatefulSource, iterate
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
        self._ahead: Any = _NOTHING
        self._chain = b""
        self._restored: SavedState | None = None
        """Until the first row shows that the source did go on from there."""
        self._refusal: str | None = None

    def has_more(self) -> bool:
        if self._refusal:
            raise InputError(f"make a new stream, since this one's load_state_dict failed: {self._refusal}")
        if self._ahead is _NOTHING:
            try:
                self._ahead = next(self._source, _NOTHING)
            except Exception:
                self.errors.append(self.count)
                raise
            saved, self._restored = self._restored, None
            if saved and saved.read and self._stateful and self._stateful.has_restarted:
                # Its `__iter__` rewinds it, or it has just come full circle. A replay is right for both.
                self.count, self.errors, self._chain = 0, [], b""
                with self._refusing():
                    self._replay(saved)
                return self.has_more()
        return self._ahead is not _NOTHING

    def take(self) -> tuple[int, Any]:
        """The next row and its position, after `has_more`."""
        chain = self._chain_with_ahead()
        row, self._ahead, self.count, self._chain = self._ahead, _NOTHING, self.count + 1, chain
        return self.count - 1, row

    def _chain_with_ahead(self) -> bytes:
        row_hash = hash_row(self._ahead)
        if self._stateful:
            self._stateful.note_row(row_hash)
        return xxhash.xxh3_128_digest(self._chain + row_hash)

    def save(self, pending: Mapping[int, Any], **counts: Any) -> dict[str, Any]:
        """A stream's state, given its `pending` items by position."""
        if self._refusal:
            raise InputError(f"this stream has no state, since its load_state_dict failed: {self._refusal}")
        read, chain = self.count, self._chain
        if self._ahead is not _NOTHING:  # the source counts it as given
            pending, read, chain = {**pending, read: self._ahead}, read + 1, self._chain_with_ahead()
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
            was_replayed = not saved.source.has_position and self._can_replay(saved)
            self._stateful.load(saved.source, was_replayed=was_replayed)
            self.count, self.errors = saved.read, list(saved.source_errors)
            self._chain = bytes.fromhex(saved.rows_hash)
            self._restored = saved if saved.source.has_position else None
            return pending

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._refusal = one_line(error)  # going on would skip the rows that it has read
            raise

    def _can_replay(self, saved: SavedState) -> bool:
        try:
            self._replay(saved)
        except _OtherRows:
            log.warning(
                "the source's state does not change with each row, and a replay gave other rows: it goes on from its "
                "state alone, so rows that it had buffered are lost, and any position that it does not save is reset"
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
        return "They were read again because the source went back to its start after its `load_state_dict`"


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

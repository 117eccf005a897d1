"""The engine's end of the data path: each client's samples, and the tokens waiting for its next poll.

A waiting request holds no Ray call. A client has one poll open, whatever its load, and a slow client gets
fewer and longer segments, so nothing here grows beyond the tokens that its requests may produce.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from rollout.protocol.columns import TokenColumns
from rollout.protocol.kv_room import Demands
from rollout.protocol.outputs import Note, Segment

POLL_S = 1.0
"""An empty poll returns after this long, so that the next one can show that the client lives."""


@dataclass(slots=True, eq=False)
class EngineSample:
    """One sample on this engine. In vLLM it is the request named `request_id`."""

    request_id: str
    session: ClientSession
    sample_id: int
    """The client's number for it."""
    priority: int = 0
    has_images: bool = False
    adapter: str | None = None
    adapter_version: tuple[int, str] = (0, "")
    """The version and the digest that its adapter had at its last token."""
    scanner: StopScanner | None = None
    in_core: bool = False
    token_hash: int = 0
    """The sum of the hashes of the tokens that were passed on."""
    version: int | None = None
    """Of the last of them."""
    ending: Note | None = None
    """How its end will be reported, once we have asked the core to end it and await its receipt."""


class ClientSession:
    """The engine's side of one client's `EngineConnection`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.samples: dict[int, EngineSample] = {}
        self.seen = time.monotonic()
        self.demands = Demands()
        self._outbox: list[Segment] = []
        self._latest: dict[int, Segment] = {}
        self._ready, self._urgent = asyncio.Event(), asyncio.Event()
        self._polling = False
        self._last_batch_at = 0.0
        self._low = 1

    def append(self, sample: EngineSample, columns: TokenColumns, note: Note | None) -> None:
        """Queue tokens for the client. A note describes the first token of a segment, so it starts a new one."""
        segment = self._latest.get(sample.sample_id)
        if segment is not None and (note is None or _joins_routing(segment.note, note)):
            segment.columns.extend(columns)
            segment.token_hash = sample.token_hash
            return
        self._latest[sample.sample_id] = segment = Segment(sample.sample_id, columns, note, sample.token_hash)
        self._outbox.append(segment)
        self._ready.set()
        if note is not None and "finish" in note and len(self.samples) < self._low:
            self._urgent.set()

    def notify(self) -> None:
        """Have its poll return at the usual interval, with or without tokens."""
        self._ready.set()

    def wake(self) -> None:
        self._ready.set()
        self._urgent.set()

    @property
    def delivered(self) -> bool:
        """Whether the client has taken in every token so far."""
        return not self._outbox and (self._polling or not self.samples)

    async def take(self, interval_s: float, low: int = 1) -> list[Segment]:
        """Return the queued segments, no sooner than `interval_s` after the last call did.

        They come at once when a sample's end leaves fewer than `low`, so that the client can send more.
        """
        self._polling, self._low, self.seen = True, low, time.monotonic()
        try:
            await _wait(self._ready, POLL_S)
            await _wait(self._urgent, self._last_batch_at + interval_s - time.monotonic())
        finally:
            self._polling = False
        self._ready.clear()
        self._urgent.clear()
        self._last_batch_at = self.seen = time.monotonic()
        segments, self._outbox, self._latest = self._outbox, [], {}
        return segments


def _joins_routing(earlier: Note | None, note: Note) -> bool:
    """A note that has only routing, as each token of a mixture of experts does, is added to the segment's."""
    if len(note) > 1 or "routed" not in note or earlier is None or "routed" not in earlier:
        return False
    earlier["routed"].append(note["routed"][1])
    return True


async def _wait(event: asyncio.Event, seconds: float) -> None:
    if seconds > 0 and not event.is_set():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await event.wait()


async def await_delivery(sessions: Sequence[ClientSession], seconds: float = 2.0) -> None:
    """Give live clients the time to take what is waiting for them."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not all(session.delivered for session in sessions):  # noqa: ASYNC110
        await asyncio.sleep(0.005)


class StopScanner:
    """Watches one sample's tokens for any of its stop strings.

    vLLM's own search would keep the rest of a speculative frame after the match, and would miss a string that
    began before a failover. This one is fed the tokens from before the cut as well.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], min_tokens: int = 0) -> None:
        """A string that is complete within the first `min_tokens` does not count."""
        self.found: str | None = None
        self._tokenizer, self._stops, self._exempt = tokenizer, stops, min_tokens
        # Special tokens leave no text, so a stop string that names one is matched by id.
        self._stop_ids = {tokenizer.token_to_id(stop) for stop in stops}
        self._stop_ids &= {i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self._stream = DecodeStream(skip_special_tokens=True)
        self._overlap = max(map(len, stops)) - 1
        self._tail = ""
        self._undecoded: list[int] = []

    def scan(self, tokens: Sequence[int]) -> int | None:
        """How many of `tokens` to keep, if one of them completes a stop string."""
        for count, token in enumerate(tokens, 1):
            text, self._exempt = self._tail + self._decode(token), self._exempt - 1
            if self._exempt < 0 and (token in self._stop_ids or any(stop in text for stop in self._stops)):
                known = len(self._tail) + 1
                places = [(text.find(stop, max(known - len(stop), 0)), stop) for stop in self._stops]
                named = self._tokenizer.id_to_token(token) if token in self._stop_ids else None
                self.found = named or min((each for each in places if each[0] >= 0), default=(0, None))[1]
                if self.found is not None:
                    return count
            if not self._undecoded:
                self._tail = text[-self._overlap :] if self._overlap else ""
        return None

    def _decode(self, token: int) -> str:
        """The text after `_tail`. A token can end a stop string and also begin an unfinished character."""
        self._undecoded.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # noqa: BLE001 - a bare Exception, when invalid bytes rewrite earlier text
            self._stream = DecodeStream(skip_special_tokens=True)
            piece = self._tokenizer.decode(self._undecoded)
        if piece is None:
            return self._tokenizer.decode(self._undecoded[-8:]).rstrip("\ufffd")
        self._undecoded.clear()
        return piece

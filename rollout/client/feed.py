"""A job's tokens as they arrive."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Self

from rollout.common.token_set import TokenSet
from rollout.protocol.columns import NAMES, TokenColumns
from rollout.types import Trajectory


@dataclass(slots=True)
class TokenChunk:
    """The next tokens of one sample, from `start` on. The lists are slices of its `Trajectory`'s.

    Example:
        for chunk in client.submit(prompts).tokens():
            print(chunk.prompt_index, chunk.token_ids, chunk.trajectory is not None)
    """

    prompt_index: int
    sample_index: int
    position: int
    """The sample's place in the job's result."""
    start: int
    token_ids: list[int]
    logprobs: list[float]
    versions: list[int]
    untruncated_logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    kept_ids: list[TokenSet]
    trajectory: Trajectory | None = None
    """Only a sample's last chunk has it. The ledger is checked then, so earlier chunks may be of an `error`."""


_STREAMED = [each.name for each in fields(TokenChunk) if each.name in NAMES]


def waker(event: asyncio.Event) -> Callable[[], None]:
    """A call that sets an event of the running loop, from any thread."""
    loop = asyncio.get_running_loop()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(event.set)

    return wake


class TokenFeed:
    """An iterator of `TokenChunk`s, plain or async, for one consumer. Made by `Job.tokens`.

    A consumer that falls behind gets fewer and longer chunks.
    """

    def __init__(self, size: int) -> None:
        self._sent, self._unfinished = [0] * size, size
        self._chunks = OrderedDict[int, TokenChunk]()
        self._lock = threading.Lock()
        self._wake: Callable[[], None] | None = None
        self._arrived: tuple[object, asyncio.Event, Callable[[], None]] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TokenChunk:
        while self._unfinished:
            arrived = threading.Event()
            if chunk := self._take(arrived.set):
                return chunk
            arrived.wait()
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TokenChunk:
        if self._arrived is None or self._arrived[0] is not asyncio.get_running_loop():
            self._arrived = asyncio.get_running_loop(), (event := asyncio.Event()), waker(event)
        _, arrived, wake = self._arrived
        while self._unfinished:
            arrived.clear()
            if chunk := self._take(wake):
                return chunk
            await arrived.wait()
        raise StopAsyncIteration

    def _take(self, wake: Callable[[], None]) -> TokenChunk | None:
        with self._lock:
            if not self._chunks:
                self._wake = wake
                return None
            chunk = self._chunks.popitem(last=False)[1]
        self._unfinished -= chunk.trajectory is not None
        return chunk

    def _push(
        self,
        slot: int,
        indices: tuple[int, int],
        columns: TokenColumns,
        trajectory: Trajectory | None = None,
    ) -> None:
        """Queue whatever is new in all of a sample's `columns` so far."""
        start, self._sent[slot] = self._sent[slot], (end := len(columns.token_ids))
        if start == end and trajectory is None:
            return
        with self._lock:
            if (chunk := self._chunks.get(slot)) is None:
                lists: dict[str, Any] = {name: [] for name in _STREAMED}
                chunk = self._chunks[slot] = TokenChunk(*indices, slot, start, **lists)
            for name in _STREAMED:
                getattr(chunk, name).extend(getattr(columns, name)[start:])
            chunk.trajectory = trajectory
            wake, self._wake = self._wake, None
        if wake:
            wake()

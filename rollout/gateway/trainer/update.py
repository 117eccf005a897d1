"""One weight update: what a trainer broadcasts between `start` and `finish`, as the stream that one sync reads."""

from __future__ import annotations

import collections
import concurrent.futures
import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from rollout.common.threads import spawn
from rollout.errors import SENDER, SyncError
from rollout.sources.weight import Named
from rollout.types import SyncReport


class _Broadcast(NamedTuple):
    """The tensors of one `/update_weights`. `read` is set once the sync has had them all."""

    tensors: Named
    read: Future[None]


class WeightUpdate:
    """Runs `sync` on a thread. Its stream ends only with `finish`, so nothing commits before that.

    Example:
        update = WeightUpdate(sync, timeout_s=120)
        update.pass_on(receiver.expect(update_info))
        report = update.finish()
    """

    def __init__(self, sync: Callable[[Named], SyncReport], timeout_s: float) -> None:
        self.is_open = True
        """The trainer has not finished it, and has not been told that it failed."""
        self._timeout_s = timeout_s
        self._queue = queue.SimpleQueue[_Broadcast | SyncError | None]()
        self._outcome = spawn("relay", lambda: sync(self._tensors()))

    def pass_on(self, tensors: Named) -> None:
        """Return once the sync has read them, or raise its error."""
        self._queue.put(_Broadcast(tensors, read := Future[None]()))
        either: list[Future[Any]] = [read, self._outcome]
        concurrent.futures.wait(either, return_when=concurrent.futures.FIRST_COMPLETED)
        if not read.done():
            self.is_open = False
            collections.deque(tensors, maxlen=0)  # the trainer reads no reply until its broadcast has ended
            self._outcome.result()
            raise SyncError("the update had been finished before this broadcast", "transfer", SENDER)

    def finish(self) -> SyncReport:
        """Commit it, if it is whole. Another call gives the same outcome."""
        self.is_open = False
        self._queue.put(None)
        return self._outcome.result()

    def abandon(self, why: str) -> None:
        """It has no effect after `finish`."""
        self.is_open = False
        self._queue.put(SyncError(why, "transfer", SENDER))

    def _tensors(self) -> Named:
        while broadcast := self._next():
            for named in broadcast.tensors:  # noqa: UP028 - `yield from` would close them if the sync gave up
                yield named
            broadcast.read.set_result(None)

    def _next(self) -> _Broadcast | None:
        try:
            found = self._queue.get(timeout=self._timeout_s)
        except queue.Empty:
            cause = f"it neither sent more nor finished within sync.timeout_s ({self._timeout_s:g} s)"
            found = SyncError(cause, "transfer", SENDER)
        if isinstance(found, SyncError):
            raise found
        return found

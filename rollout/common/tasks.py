"""Asyncio tasks that run in the background, and whose errors are never lost."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger(__name__)


class BackgroundTasks:
    """Holds tasks until they end, since asyncio does not.

    A task's error goes to `on_error`, or to the log if there is none. `error` is the first of them.
    """

    def __init__(self, on_error: Callable[[BaseException], None] | None = None) -> None:
        self.error: BaseException | None = None
        self._on_error = on_error
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work, name=getattr(work, "__qualname__", None))
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if task.cancelled() or (error := task.exception()) is None:
            return
        self.error = self.error or error
        if self._on_error:
            self._on_error(error)
        else:
            log.error("background task %s failed", task.get_name(), exc_info=error)


def ignore_result(future: asyncio.Future[Any]) -> None:
    """For a call whose caller may stop waiting. Otherwise asyncio would log its error as never retrieved."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())


async def first_of(*futures: asyncio.Future[Any]) -> None:
    """Wait until one of the futures is done. None is cancelled."""
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


async def wait_awake(work: Awaitable[T], timeout_s: float) -> T:
    """Like `asyncio.wait_for`, but time for which this process stood still hardly counts.

    A process that was frozen would otherwise wake to find its deadline past, and blame a healthy peer.
    """
    task, waits = asyncio.ensure_future(work), max(math.ceil(timeout_s), 8)
    try:
        for _ in range(waits):
            await asyncio.wait([task], timeout=timeout_s / waits)
            if task.done():
                return task.result()
        raise TimeoutError
    finally:
        task.cancel()

"""The event loop that a process's async agents share, on a thread of its own.

It outlives each stream, since an HTTP client that agents share belongs to the loop that first used it.
"""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_BLOCKED_S = 5.0


class _DaemonThreads(ThreadPoolExecutor):
    """A thread for each call. Agents hand it their blocking tools, and one that hangs must not hold up the rest."""

    def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call(*args, **kwargs))
                except BaseException as error:  # noqa: BLE001 - the future carries it
                    future.set_exception(error)

        threading.Thread(target=run, name="rollout-agent", daemon=True).start()
        return future


class AgentLoop:
    """Runs coroutines for any thread."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_DaemonThreads())
        self._awake, self._asked_at = threading.Event(), 0.0
        self._awake.set()
        threading.Thread(target=self._loop.run_forever, name="rollout-agents", daemon=True).start()

    def run(self, work: Coroutine[Any, Any, None]) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def probe(self) -> None:
        """Ask it for a sign of life, which `is_blocked` then waits for."""
        if self._awake.is_set():
            self._asked_at = time.monotonic()
            self._awake.clear()
            self._loop.call_soon_threadsafe(self._awake.set)

    def is_blocked(self) -> bool:
        return not self._awake.wait(max(self._asked_at + _BLOCKED_S - time.monotonic(), 0))


_loops: dict[int, AgentLoop] = {}
_lock = threading.Lock()


def agent_loop() -> AgentLoop:
    """An agent that blocks the loop takes those beside it to their deadlines. Later ones get a new loop."""
    with _lock:
        if (loop := _loops.get(os.getpid())) is None or loop.is_blocked():
            loop = _loops[os.getpid()] = AgentLoop()
        return loop

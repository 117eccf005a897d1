"""Threads for calls that may never return, such as those into a frozen peer."""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_PREFIX = "rollout-weights-"
_EXIT_GRACE_S = 2.0


def spawn(name: str, call: Callable[[], T]) -> Future[T]:
    """Run `call` on a daemon thread. An executor's thread would keep the process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:  # noqa: BLE001 - the future carries it
            future.set_exception(error.with_traceback(None))

    threading.Thread(target=run, name=_PREFIX + name, daemon=True).start()
    return future


@atexit.register
def _let_threads_finish() -> None:
    # A thread that returns from torch's C++ while the interpreter shuts down aborts the process.
    deadline = time.monotonic() + _EXIT_GRACE_S
    for thread in threading.enumerate():
        if thread.name.startswith(_PREFIX):
            thread.join(max(0.0, deadline - time.monotonic()))

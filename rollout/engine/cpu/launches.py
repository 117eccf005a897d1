"""Lets a step's tokens out before the next step runs, as a GPU does.

Async scheduling launches the next step before it reads the last one's output. On a CPU a launch is the whole
computation, so every token would be a step late. Here a launch only queues the work, which runs once the engine
core has sent what it had, or as soon as anything depends on it. The scheduler sees the same calls in the same order.
"""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from . import patches

_call_worker, _post_step = patches.CALL_WORKER.stock(), patches.POST_STEP.stock()
_queued: deque[_QueuedCall] = deque()


class _QueuedCall(Future[Any]):
    """A call to the worker that has not run yet, or the reply to it."""

    def __init__(self, call: Callable[[], Future[Any]]) -> None:
        super().__init__()
        self._call = call

    def run(self) -> None:
        self._reply = self._call()

    def result(self, timeout: float | None = None) -> Any:
        while self in _queued:
            _queued.popleft().run()
        return self._reply.result()


def _run_queued() -> None:
    while _queued:
        _queued.popleft().run()


def collective_rpc(
    executor: Any,
    method: Any,
    timeout: float | None = None,
    args: Any = (),
    *rest: Any,
    **options: Any,
) -> Any:
    if method not in ("execute_model", "sample_tokens") or not options.get("non_block"):
        _run_queued()
        return _call_worker(executor, method, timeout, args, *rest, **options)
    # They refer to lists that the scheduler goes on to change. A worker in another process gets such a copy too.
    args = pickle.loads(pickle.dumps(args))
    _queued.append(
        launch := _QueuedCall(partial(_call_worker, executor, method, timeout, args, *rest, **options))
    )
    return launch


def post_step(core: Any, model_executed: bool) -> None:
    _run_queued()
    _post_step(core, model_executed)


def install() -> None:
    patches.CALL_WORKER.apply(collective_rpc)
    patches.POST_STEP.apply(post_step)

"""A virtual clock, on which the product's threads and event loops run unchanged, one at a time.

Each thread is a greenlet, and has a core of its own. Its Python takes no time, with two exceptions: what a stand-in
charges for a call, and any stretch between two such calls that really takes a millisecond or more.
"""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
import math
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import greenlet

T = TypeVar("T")

_LEAST_STRETCH_S = 0.001
_TIMER_SLACK_S = 60e-6
"""Linux wakes a sleeping thread about this late."""


@dataclass
class Process:
    """A frozen process never runs again."""

    gpu: Any = None
    frozen: bool = False


class Thread(greenlet.greenlet):
    """`ahead_s` is the time that it has spent since it last let the others run."""

    process: Process
    stream: Any = None
    ahead_s = 0.0
    stretch_began = 0.0


class Clock:
    """Without `metered`, no real time is charged, and a run is the same on every machine."""

    def __init__(self, metered: bool) -> None:
        self.now = 0.0
        self.cpu_time: Callable[[], float] = time.thread_time if metered else lambda: 0.0
        self._calls: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._main, self._loop = greenlet.getcurrent(), _Loop(self)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` to its end, and cancel the tasks that it leaves."""
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            return runner.run(work)

    def at(self, when: float, call: Callable[[], object]) -> None:
        heapq.heappush(self._calls, (when, next(self._order), call))

    def advance(self, until: float, interrupted: Callable[[], object]) -> None:
        while self._calls and self._calls[0][0] <= until:
            when, _, call = heapq.heappop(self._calls)
            self.now = max(self.now, when)
            call()
            if interrupted():
                return
        if until == math.inf:
            raise RuntimeError("every thread and task of the simulation is waiting")
        self.now = until

    # For threads.

    @property
    def thread(self) -> Any:
        return greenlet.getcurrent()

    def spawn(self, call: Callable[[], T], process: Process | None = None) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            try:
                result = call()
                self.settle()
                future.set_result(result)
            except Exception as error:  # noqa: BLE001 - the future carries it
                future.set_exception(error)

        thread = Thread(run, self._main)
        thread.process = process or self.thread.process
        self.at(self.monotonic(), lambda: self._resume(thread))
        return future

    def monotonic(self) -> float:
        return self.now if self.thread is self._main else self.spend(0)

    def spend(self, seconds: float) -> float:
        """Charge this thread, and return its own time. The others catch up when it next waits."""
        thread, cpu_time = greenlet.getcurrent(), self.cpu_time()
        stretch, thread.stretch_began = cpu_time - thread.stretch_began, cpu_time
        thread.ahead_s += seconds + (stretch if stretch >= _LEAST_STRETCH_S else 0)
        return self.now + thread.ahead_s

    @contextlib.contextmanager
    def unmetered(self) -> Iterator[None]:
        """For a stand-in's own bookkeeping."""
        self.spend(0)
        yield
        self.thread.stretch_began = self.cpu_time()

    def sleep(self, seconds: float) -> None:
        thread = greenlet.getcurrent()
        self.at(self.spend(seconds), lambda: self._resume(thread))
        self._main.switch()

    def settle(self) -> None:
        """Let the others catch up, before this thread looks at them."""
        if self.monotonic() > self.now:
            self.sleep(0)

    def wait(self, subscribe: Callable[[Callable[[], None]], object], timeout: float | None = None) -> None:
        """Block until the function that `subscribe` is given has been called, or until the timeout."""
        waiting = [self.thread]

        def wake() -> None:
            if waiting:
                self._resume(waiting.pop())

        subscribe(lambda: self.at(self.now, wake))
        if timeout is not None:
            self.at(self.now + timeout, wake)
        self._main.switch()

    def result(self, future: Future[T]) -> T:
        self.settle()
        if not future.done():
            self.wait(lambda wake: future.add_done_callback(lambda _: wake()))
        return future.result()

    def _resume(self, thread: Thread) -> None:
        if not thread.process.frozen:
            thread.ahead_s, thread.stretch_began = 0.0, self.cpu_time()
            thread.switch()

    def modules(self) -> dict[str, Any]:
        """What takes the place of these names in the product's modules."""
        clocks = dict.fromkeys(["monotonic", "perf_counter", "time"], self.monotonic)
        return {
            "time": SimpleNamespace(**clocks, sleep=lambda seconds: self.sleep(seconds + _TIMER_SLACK_S)),
            "threading": SimpleNamespace(
                Event=lambda: Event(self), Lock=lambda: Lock(self), RLock=lambda: Lock(self)
            ),
            "spawn": lambda _, call: self.spawn(call),
        }


class Event:
    """`threading.Event`. A stand-in can also ask to be called when it is set."""

    __slots__ = ("_calls", "_clock", "happened")

    def __init__(self, clock: Clock) -> None:
        self._clock, self.happened = clock, False
        self._calls: list[Callable[[], object]] = []

    def is_set(self) -> bool:
        self._clock.settle()
        return self.happened

    def set(self) -> None:
        self._clock.settle()
        self.happened, calls, self._calls = True, self._calls, []
        for call in calls:
            call()

    def clear(self) -> None:
        self.happened = False

    def then(self, call: Callable[[], object]) -> None:
        if self.happened:
            call()
        else:
            self._calls.append(call)

    def wait(self, timeout: float | None = None) -> bool:
        if not self.is_set():
            self._clock.wait(self.then, timeout)
        return self.happened


class Lock:
    """`threading.RLock`."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._free = clock, Event(clock)
        self._holders: list[Thread] = []

    def __enter__(self) -> None:
        while self._holders and self._holders[0] is not self._clock.thread:
            self._free.wait()
        self._holders.append(self._clock.thread)
        self._free.clear()

    def __exit__(self, *_: object) -> None:
        self._holders.pop()
        if not self._holders:
            self._free.set()


class _Loop(asyncio.BaseEventLoop):
    """One event loop for every actor. Where another would wait for input, it lets the threads run."""

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._virtual, self._selector = clock, self

    def time(self) -> float:
        return self._virtual.now

    def select(self, timeout: float | None) -> list[Any]:
        if timeout != 0:
            self._virtual.advance(self.time() + (timeout or math.inf), lambda: self._ready)
        return []

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._virtual.spawn(lambda: func(*args), Process()), loop=self)

    def _process_events(self, events: list[Any]) -> None:
        """There are no sockets."""

    def _write_to_self(self) -> None:
        """There is no other thread to wake it from."""

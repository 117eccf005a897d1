"""The thread behind a process's clients of one service. It moves tokens while the caller does other work."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import contextlib
import contextvars
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from rollout.client.dispatcher import Dispatcher
from rollout.client.job import Job
from rollout.client.reporter import GatewayReader
from rollout.client.run_claims import RunClaims
from rollout.client.sample import Sample
from rollout.cluster import refuse_if_forked
from rollout.common.tasks import BackgroundTasks
from rollout.controller.actor import Controller
from rollout.controller.handle import SILENCE_S, ControllerHandle
from rollout.errors import InputError, ServiceError, one_line
from rollout.prompts.codec import Codec, PromptRequest
from rollout.protocol.activity import Activity
from rollout.protocol.messages import FleetView, Launch, ModelInfo
from rollout.sampling import sample_seed

log = logging.getLogger(__name__)
_WAIT_S = 0.25
_LOOK_S = 0.05
_LINGER_S = 5.0
"""With nothing to do for this long, the loop stops talking to the engines."""
_LAST_REPORT_S = 1.0
_loops_lock = threading.Lock()


@dataclass(frozen=True)
class ServiceInfo:
    """The facts about a running service that never change. `rollout.client.client.service_info` returns it."""

    controller: ControllerHandle
    launch: Launch
    model: ModelInfo
    codec: Codec


_loops: dict[tuple[int, str], ClientLoop] = {}


class NoRoom(ServiceError):
    """The process has as many unfinished samples as it may."""


def get_loop(name: str, service_id: str | None) -> ClientLoop:
    """This process's loop for the service of that name, which must be the one with `service_id`, if given."""
    if service_id and (client_loop := _loops.get((os.getpid(), service_id))):
        return client_loop
    controller = ControllerHandle.find(name)
    while (description := controller.call(Controller.describe)) is None:
        pass
    launch, model = description
    if service_id not in (None, launch.service_id):
        raise ServiceError(f"the service {name!r} that this client belonged to has stopped")
    with _loops_lock:
        key = os.getpid(), launch.service_id
        if key not in _loops:
            _loops[key] = ClientLoop(controller, launch, model)
            atexit.register(close_loop, launch.service_id, "the client's process is exiting")
        return _loops[key]


def close_loop(service_id: str, why: str) -> None:
    with _loops_lock:
        client_loop = _loops.pop((os.getpid(), service_id), None)
    if client_loop:
        client_loop.close(why)


class ClientLoop:
    """An event loop on a thread of its own. `submit` and `close` are safe from other threads."""

    def __init__(self, controller: ControllerHandle, launch: Launch, model: ModelInfo) -> None:
        codec = Codec(model, launch.config.limits.max_constraint_bytes)
        self.service, self._controller = ServiceInfo(controller, launch, model, codec), controller
        self._limits = launch.config.limits
        self._dispatcher = Dispatcher(codec, launch.config.recovery.max_failovers, self._finished_one)
        self.pins: dict[str, int] = {}
        """The thread that holds each of this process's pins."""
        self.stops: dict[str, int] = {}
        """The thread that asked for this process's pause, and for its sleep."""
        self.min_version = 0
        self._adapters: Mapping[str, int] = {}
        self._room = threading.Condition()
        self._pending = 0
        self._arrived: list[list[Sample]] = []
        self._closed: str | None = None
        self._tasks = BackgroundTasks()
        self._cancelled: set[Job] = set()
        self._watching: asyncio.Task[None] | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rollout-client", daemon=True)
        self._thread.start()

    def check_size(self, size: int) -> None:
        if size > self._limits.max_pending:
            limit = f"limits.max_pending is {self._limits.max_pending}"
            raise InputError(f"the job is too large: it has {size} samples, and {limit}; submit it in parts")

    def adapters(self, wanted: Collection[str] | None = None) -> Mapping[str, int]:
        """A version of each adapter. It asks only if one of `wanted` is new, or was last seen to be lost or gone."""
        view = self._dispatcher.view

        def known(name: str) -> bool:
            gone = name not in view.versions.adapters and view.versions.latest >= self._adapters.get(name, 0)
            return name in self._adapters and not gone and name not in view.lost_adapters

        if self.service.launch.config.lora and (wanted is None or not all(map(known, wanted))):
            self._adapters = self._controller.call(Controller.versions).adapters
        return self._adapters

    def _refuse_unknown_adapters(self, requests: Sequence[PromptRequest]) -> None:
        wanted = {name for request in requests if (name := request.sampling.adapter) is not None}
        known = self.adapters(wanted)
        if self.service.launch.config.lora is None:
            cause = "the service takes none: set `lora` in its config"
        else:
            cause = (
                f"the service has {', '.join(map(repr, known)):.200}"
                if known
                else "the service has none; a bridge must push it first"
            )
        for request in requests:
            if (name := request.sampling.adapter) is not None and name in known:
                # So that a view from before its push is not taken for one from after its loss or removal.
                request.min_version = max(request.min_version, known[name])
            elif name is not None:
                request.error = request.error or f"there is no adapter {name!r}: {cause}"

    def submit(
        self,
        requests: Sequence[PromptRequest],
        *,
        wait: bool = True,
        run: RunClaims | None = None,
        parts: Iterable[Sequence[PromptRequest]] | None = None,
    ) -> Job:
        """Without `wait`, it raises `NoRoom` at once if too many samples are unfinished.

        The requests may be turns of a `run`, and then each is of one sample. With `parts` they need have only their
        sampling so far. That gives them again, in order, as they get their ids, and each part starts at once. If it
        raises, those that have started are cancelled.
        """
        refuse_if_forked()
        job = Job(sum(request.sampling.n for request in requests), self._cancel, self._soon)
        self.check_size(size := len(job))
        self._refuse_unknown_adapters(requests)
        slots, unsent = itertools.count(), 0
        try:
            with self._room:
                self._wait_for_room(size, wait)
                self._pending, unsent = self._pending + size, size
            for part in [requests] if parts is None else parts:
                groups = [self._samples_of(job, request, slots, run) for request in part]
                count = sum(map(len, groups))
                with self._room:
                    if self._closed:
                        raise ServiceError(self._closed)
                    if not self._arrived:
                        self._soon(self._add)
                    self._arrived += groups
                    unsent -= count  # with no call between these two, a Ctrl-C cannot part them
        except BaseException:
            with self._room:
                self._pending -= unsent
                self._room.notify_all()
            if job._growing:
                job.cancel()
            raise
        return job

    def _wait_for_room(self, size: int, wait: bool) -> None:
        while not self._closed and self._pending + size > self._limits.max_pending:
            if not wait:
                raise NoRoom(f"{self._pending} samples are unfinished, which is near limits.max_pending")
            if not self._room.wait(self._limits.submit_timeout_s):
                raise ServiceError(
                    f"no room for {size} more samples: {self._pending} are unfinished, and none has "
                    f"finished for {self._limits.submit_timeout_s:g} s; is the service paused?"
                )
        if self._closed:
            raise ServiceError(self._closed)

    def _samples_of(
        self, job: Job, request: PromptRequest, slots: Iterator[int], run: RunClaims | None
    ) -> list[Sample]:
        request.min_version = max(request.min_version, self.min_version)
        indices = range(request.first_sample, request.first_sample + request.sampling.n)
        samples = [
            Sample(job, request, i, next(slots), sample_seed(request.seed, request.index, i), run=run)
            for i in indices
        ]
        job._growing.update({sample.slot: sample for sample in samples})
        return samples

    def when_room(
        self, runs: Sequence[tuple[RunClaims, Callable[[], None]]], request: PromptRequest | None
    ) -> None:
        """Make each run's quick call on the loop's thread, once an engine has room for it or none ever will."""

        def add() -> None:
            self._start_watching()
            self._dispatcher.add_runs(runs, request)

        with self._room:
            if not self._closed:
                return self._soon(add)
        for _, begin in runs:
            begin()

    def end_run(self, run: RunClaims, *, is_sure: bool = True) -> None:
        """Free its room. It is safe from any thread, and from the garbage collector."""
        self._soon(self._dispatcher.end_run, run, is_sure)

    def later(self, delay_s: float, callback: Callable[[], None]) -> Callable[[], None]:
        """Run a quick call on the loop's thread after a while. Returns a call that cancels it."""
        timer: list[asyncio.TimerHandle] = []
        self._soon(lambda: timer.append(self._loop.call_later(delay_s, callback)))
        return lambda: self._soon(lambda: timer.pop().cancel())

    def watch_activity(self, look: Callable[[Activity], bool]) -> None:
        """Make a quick call on the loop's thread many times a second, until it returns False."""

        def tick() -> None:
            if look(self._dispatcher.activity()):
                self._loop.call_later(_LOOK_S, tick)

        self._soon(tick)

    @contextlib.contextmanager
    def reporting(self, read: GatewayReader) -> Iterator[None]:
        """Within the block, the controller is told of a gateway."""

        def add() -> None:
            self._dispatcher.reporter.gateways.append(read)
            self._start_watching()

        self._soon(add)
        try:
            yield
        finally:
            self._soon(self._dispatcher.reporter.remove_gateway, read)

    def close(self, why: str) -> None:
        with self._room:
            self._closed = why
            self._room.notify_all()
        self._soon(lambda: self._tasks.spawn(self._shut_down(why)))
        self._thread.join(timeout=10)

    def _cancel(self, job: Job) -> None:
        self._soon(self._cancel_soon, job)

    def _soon(self, callback: Callable[..., Any], *args: Any) -> None:
        # In the caller's context, a long-lived task that this starts would keep the caller's variables alive.
        self._loop.call_soon_threadsafe(callback, *args, context=contextvars.Context())

    def _finished_one(self) -> None:
        with self._room:
            self._pending -= 1
            self._room.notify_all()

    # The rest runs on the client loop's thread.

    def _cancel_soon(self, job: Job) -> None:
        """A sweep reads the whole queue, so jobs that are cancelled together share one."""

        def sweep() -> None:
            jobs, self._cancelled = self._cancelled, set()
            self._dispatcher.cancel(jobs)

        if not self._cancelled:
            self._loop.call_soon(sweep)
        self._cancelled.add(job)

    async def _shut_down(self, why: str) -> None:
        self._dispatcher.fail_all(why)
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        with contextlib.suppress(ServiceError):
            if self._has_news:  # or the metrics would lack a process's last samples
                concurrent.futures.wait([self._report(None)], _LAST_REPORT_S)
        self._loop.stop()

    def _add(self) -> None:
        with self._room:
            groups, self._arrived = self._arrived, []
        self._start_watching()
        self._dispatcher.add(groups)

    def _start_watching(self) -> None:
        if self._watching is None or self._watching.done():
            self._dispatcher.forget_fleet()
            self._watching = self._tasks.spawn(self._watch())

    @property
    def _has_work(self) -> bool:
        return bool(self._pending or self._dispatcher.scheduler.waiting)

    @property
    def _has_news(self) -> bool:
        return self._dispatcher.reporter.has_news(self._dispatcher.activity())

    def _report(self, seen: FleetView | None) -> concurrent.futures.Future[FleetView]:
        dispatcher = self._dispatcher
        report = dispatcher.reporter.report(dispatcher.activity(), dispatcher.backlog)
        return self._controller.start(Controller.watch, seen.revision if seen else None, report)

    async def _watch(self) -> None:
        """Follow the fleet while there is work or news. This is also the client's check that the service lives."""
        dispatcher, busy_at = self._dispatcher, time.monotonic()
        seen: FleetView | None = None
        try:
            while self._has_work or self._has_news or time.monotonic() - busy_at < _LINGER_S:
                view = await self._unless_silent(asyncio.wrap_future(self._report(seen)))
                if seen is not None and view.restarts > seen.restarts:
                    log.warning(
                        "restart %d: a new engine starts, after the loss of %s",
                        view.restarts,
                        view.last_failure,
                    )
                dispatcher.update(seen := view)
                if self._has_work:
                    busy_at = time.monotonic()
                elif time.monotonic() - busy_at >= _LINGER_S:
                    dispatcher.close_idle()
            dispatcher.close_idle()
        except ray.exceptions.RayError as error:
            dispatcher.fail_all(str(self._controller.translate(error)))
        except Exception as error:  # noqa: BLE001 - no sample may be left waiting on a dead loop
            dispatcher.fail_all(one_line(error))

    async def _unless_silent(self, reply: asyncio.Future[FleetView]) -> FleetView:
        """Wait for the controller, and go on dispatching. Samples that still get tokens do not need it."""
        dispatcher, silent_s, batches = self._dispatcher, 0.0, self._dispatcher.batches
        # Silence is counted in short waits, so that time for which this process was frozen does not count.
        while not (await asyncio.wait([reply], timeout=_WAIT_S))[0]:
            dispatcher.dispatch()
            silent_s = silent_s + _WAIT_S if batches == dispatcher.batches else 0.0
            batches = dispatcher.batches
            if silent_s > SILENCE_S:
                raise ServiceError(f"the controller did not answer for {SILENCE_S:g} s")
        return reply.result()

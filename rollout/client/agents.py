"""Runs a stream's agents: `n` for each item, each on an episode or a gateway session of its own."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import logging
import os
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, cast

from pydantic import PositiveFloat

from rollout.client.agent_run import AgentRun, Reward, Run, as_rewards, failed_run
from rollout.client.episode import Episode
from rollout.client.loop import ClientLoop
from rollout.client.remote_gateway import RemoteGateway, RemoteRun, RemoteSession
from rollout.common.plain import unwrap
from rollout.common.strict import check_arguments
from rollout.errors import InputError, RolloutError, one_line
from rollout.prompts.history import History, check_history
from rollout.prompts.rows import Options, sampling_of, split
from rollout.sampling import Sampling
from rollout.types import Trajectory

log = logging.getLogger(__name__)

_BLOCKED_S = 5.0
_NEGLIGIBLE_S = 0.25
_lock = threading.Lock()
Agent = Callable[[Any, Any], Any]
"""Takes an episode or a session, and the stream's item. It returns the reward, its named parts, or None."""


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
    """Runs coroutines for any thread.

    It outlives each stream, since an HTTP client that agents share belongs to the loop that first used it.
    """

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


def agent_loop() -> AgentLoop:
    """An agent that blocks the loop takes those beside it to their deadlines. Later ones get a new loop."""
    with _lock:
        if (loop := _loops.get(os.getpid())) is None or loop.is_blocked():
            loop = _loops[os.getpid()] = AgentLoop()
        return loop


class Sessions(Protocol):
    """What a stream needs of a `Gateway`."""

    max_sessions: int
    record: Path | None

    def session(self, **spec: Any) -> Any: ...


class AgentJob:
    """The runs of one item. A stream waits for it as it does for a `Job`."""

    def __init__(self, size: int) -> None:
        self.is_invalid = False
        """The item's prompt or its `sampling` was refused."""
        self.service_failed = False
        """A run failed through no fault of its agent."""
        self._runs: list[Run | None] = [None] * size
        self._stops: list[Callable[[str], None]] = []
        self._done: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._lock = threading.RLock()

    @property
    def runs(self) -> list[Run]:
        return [run for run in self._runs if run is not None]

    def done(self) -> bool:
        return self._done.done()

    def result(self) -> list[Trajectory]:
        return [trajectory for run in self.runs for trajectory in run.trajectories]

    def cancel(self) -> None:
        for stop in self._stops:
            stop("its group was cancelled")

    def _when_done(self, callback: Callable[[], None]) -> None:
        self._done.add_done_callback(lambda _: callback())

    def _put(self, index: int, run: Run) -> None:
        with self._lock:
            self._runs[index] = run
            if all(self._runs):
                self._stops = []
                self._done.set_result(None)


class Agents:
    """Async agents share an event loop on a thread of its own, so they go on while the trainer trains.

    A plain function gets a thread for each run. Deadlines are kept on the client's loop, which no agent can block.
    """

    def __init__(
        self,
        loop: ClientLoop,
        agent: Agent,
        gateway: Sessions | str | None,
        gateway_key: str | None,
        timeout_s: float,
        history: History | None,
        timeout_reward: Reward | None = None,
    ) -> None:
        check_history(history)
        try:
            inspect.signature(agent).bind(None, None)
        except TypeError:
            raise InputError("agent must be a function of an episode or session, and an item") from None
        check_arguments(PositiveFloat, agent_timeout_s=timeout_s)
        if not isinstance(gateway, str | None) and not hasattr(gateway, "session"):
            raise InputError(f"gateway must be a Gateway or a URL, not {type(gateway).__name__}")
        try:
            self._timeout_reward = as_rewards(timeout_reward) or None
        except InputError as error:
            raise InputError(f"timeout_reward: {error}") from None
        self.gateway: Sessions | RemoteGateway | None = (
            RemoteGateway(loop.service, gateway, gateway_key) if isinstance(gateway, str) else gateway
        )
        self._remote = self.gateway if isinstance(self.gateway, RemoteGateway) else None
        self._client, self._agent, self._timeout_s, self._history = loop, agent, timeout_s, history
        self._is_async = any(map(inspect.iscoroutinefunction, (agent, type(agent).__call__)))
        self._logged = False

    def start(
        self, index: int, item: Any, sampling: Sampling, seed: int, options: Options, version: int
    ) -> AgentJob:
        """No token of these runs is older than `version`. Each agent is called once an engine has room for it."""
        metadata, job, runs, request = task_labels(item), AgentJob(sampling.n), [], None
        for sample in range(sampling.n):
            record: AgentRun
            try:
                if self.gateway is None:
                    own = sampling.model_copy(update={"seed": None})
                    record = Episode(
                        self._client, item, None, index, sample, options, self._history, own, seed
                    )
                    request = record._request
                else:
                    own = sampling_of(metadata, sampling)
                    record = self.gateway.session(
                        prompt_index=index,
                        sample_index=sample,
                        metadata=metadata,
                        sampling=own.model_copy(update={"seed": seed if own.seed is None else own.seed}),
                        history=self._history,
                        priority=options.priority,
                    )
            except RolloutError as error:
                job.is_invalid |= isinstance(error, InputError)
                job.service_failed |= not isinstance(error, InputError)
                job._put(sample, failed_run([_blank(index, sample, metadata)], {}, one_line(error)))
            else:
                record._min_version = version
                runs.append((record, *self._prepare(job, sample, record, _copied(item))))
        if self._remote:
            self._remote.when_room(
                [RemoteRun(cast(RemoteSession, each), start, stop) for each, start, stop in runs], version
            )
        else:
            self._client.when_room([(record._claims, start) for record, start, _ in runs], request)
        return job

    def close(self) -> None:
        if self._remote:
            self._remote.close()

    def _prepare(
        self, job: AgentJob, sample: int, record: AgentRun, item: Any
    ) -> tuple[Callable[[], None], Callable[[str], None]]:
        """Returns the quick calls that start the run, and that end it with an error."""
        once, running = threading.Lock(), list[concurrent.futures.Future[None]]()
        timers, claims = list[Callable[[], None]](), record._claims

        def end(error: str | None, reward: Any = None, timed_out: bool = False, wait: bool = False) -> None:
            """The first of the agent, its deadline and the stream's end decides. A stuck agent is not waited for."""
            if not once.acquire(blocking=False):
                return
            while timers:
                timers.pop()()
            if not wait and self._remote and self._remote.holds(cast(RemoteSession, record)):
                with contextlib.suppress(RuntimeError):  # no thread can be started
                    # It asks over HTTP, which must hold up neither the other agents nor the client.
                    return threading.Thread(
                        target=conclude, args=(error, reward, timed_out), daemon=True
                    ).start()
            conclude(error, reward, timed_out)

        def conclude(error: str | None, reward: Any, timed_out: bool) -> None:
            try:
                run = record._conclude(error, reward, timed_out)
                service_failed = record.error is not None
            except Exception as failure:  # nothing else would ever end this run
                log.exception("a run's result could not be built")
                blank = _blank(*record._indices, {})
                run, service_failed = (
                    failed_run([blank], {}, f"its result is lost: {one_line(failure)}"),
                    True,
                )
            for future in running:  # only now, or it would count as the agent's giving up on a turn
                future.cancel()
            with job._lock:
                job.is_invalid |= record._has_bad_prompt
                job.service_failed |= service_failed
            job._put(sample, run)

        def raised(error: BaseException) -> None:
            if not once.locked() and not self._logged:
                self._logged = True
                log.warning("an agent raised; later errors are only in their runs", exc_info=error)
            end(f"the agent raised {one_line(error)}")

        async def play(result: Any = None) -> None:
            try:
                end(None, await (self._agent(record, item) if result is None else result))
            except BaseException as error:  # noqa: BLE001 - even `sys.exit` ends only this run
                raised(error)

        def begin() -> None:
            """On a thread of its own, since finding an event loop that is not blocked can take seconds."""
            loop = agent_loop()
            if once.locked():
                return
            claims.began_at = time.monotonic()
            timers.append(self._client.later(self._timeout_s, functools.partial(check_deadline, loop, 0.0)))
            try:
                result = None if self._is_async else self._agent(record, item)
                if self._is_async or inspect.isawaitable(result):  # such as a lambda's coroutine
                    running.append(loop.run(play(result)))
                    if once.locked():
                        running[0].cancel()
                else:
                    end(None, result)
            except BaseException as error:  # noqa: BLE001
                raised(error)

        def check_deadline(loop: AgentLoop, excused_s: float) -> None:
            """The deadline moves by the time for which the service kept the run waiting."""
            if once.locked():
                return
            waited_s = claims.waited_s(time.monotonic())
            if waited_s - excused_s > min(_NEGLIGIBLE_S, self._timeout_s / 10):
                again = functools.partial(check_deadline, loop, waited_s)
                timers[:] = [self._client.later(waited_s - excused_s, again)]
                return
            loop.probe()
            if self._timeout_reward is None:
                end(f"the agent did not end within agent_timeout_s, which is {self._timeout_s:g}")
            else:
                end(None, self._timeout_reward, timed_out=True)

        def start() -> None:
            try:
                threading.Thread(target=begin, name="rollout-agent", daemon=True).start()
            except RuntimeError as error:
                end(f"the agent could not be started: {error}")

        claims.began_at = None
        # The group that replaces a cancelled one needs its place among the gateway's `max_sessions`.
        job._stops.append(functools.partial(end, wait=True))
        return start, end


def _blank(index: int, sample: int, metadata: Mapping[str, Any]) -> Trajectory:
    return Trajectory([], [], [], [], prompt_index=index, sample_index=sample, metadata=dict(metadata))


def task_labels(item: Any) -> dict[str, Any]:
    """A row's metadata. An agent's task may be a mapping with no prompt, and is then all metadata."""
    prompt, metadata = split(item)
    return dict(row) if prompt is item and isinstance(row := unwrap(item), Mapping) else metadata


def _copied(item: Any) -> Any:
    """Agents append to the messages that they are given, and a group's runs have one item."""
    if type(item) is dict:
        return {key: _copied(value) for key, value in item.items()}
    return list(map(_copied, item)) if type(item) is list else item

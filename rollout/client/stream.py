"""Groups of samples from an endless source of prompts, generated while the trainer trains."""

from __future__ import annotations

import asyncio
import functools
import logging
import math
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic import NonNegativeInt, PositiveInt

from rollout.client.agent_run import AgentRun
from rollout.client.agents import AgentJob, Agents, task_labels
from rollout.client.failed_groups import FailedGroups, GroupFailure
from rollout.client.group import Group, split_failed
from rollout.client.group_index import GroupIndex
from rollout.client.job import Job
from rollout.client.loop import ClientLoop
from rollout.client.pacing import Ages, Pacer, Stragglers, WaitReports
from rollout.client.stream_monitor import StreamMonitor
from rollout.client.stream_state import RowReader, SavedState
from rollout.client.tree import failed
from rollout.common.strict import check_arguments
from rollout.controller.actor import Controller
from rollout.errors import InputError, ServiceError, one_line
from rollout.prompts.batch import prepare_in_parts
from rollout.prompts.codec import PromptRequest
from rollout.prompts.rows import Options, split
from rollout.sampling import Sampling
from rollout.types import ENVIRONMENT_VERSION, Trajectory

log = logging.getLogger(__name__)

_MOST_DROPS = 16
_LOOK_EVERY_S = 1.0
_WARN_FILTERED, _MOST_FILTERED = 128, 1024


@dataclass(frozen=True)
class _QueuedPrompt:
    """A prompt that has been read, and waits for a place."""

    item: Any
    drops: int = 0
    was_retried: bool = False
    error_group: Group | None = None
    """If it is set, this goes out in place of new samples."""


@dataclass
class _PendingGroup:
    """A group that was submitted at version `admitted`, and has not been handed out."""

    prompt: _QueuedPrompt
    job: Job | AgentJob
    admitted: int
    adapter: str | None
    number: int
    """How many groups the stream had started before it."""
    request: PromptRequest | None = None
    """Of a stream that has no agent."""
    is_bad_row: bool = False
    """The client refused it, and no engine saw it."""
    kept: Group | None = None
    """Set once it is finished, and is to be handed out."""
    began: float = field(default_factory=time.monotonic)

    @property
    def service_failed(self) -> bool:
        """Whether a sample failed for which neither the row nor an agent is known to be to blame."""
        if isinstance(self.job, AgentJob):
            return self.job.service_failed
        return any(map(failed, self.job.result())) and not (self.request and self.request.is_invalid)

    @functools.cached_property
    def oldest(self) -> set[tuple[str | None, int]]:
        """The adapter of each sample, with the version at which its first token's weights were still the latest."""
        firsts = (
            (t.adapter, next(filter(ENVIRONMENT_VERSION.__ne__, t._stored("versions")), None))
            for t in self.job.result()
        )
        return {(adapter, max(first, self.admitted)) for adapter, first in firsts if first is not None}

    def age(self, ages: Ages) -> int:
        """That of its oldest token or, while it runs, the most that this can be."""
        starts = self.oldest if self.job.done() else [(self.adapter, self.admitted)]
        return max((ages.age(*start) for start in starts), default=0)


class Stream:
    """An iterator of `Group`s, plain or async, for one consumer. Made by `RolloutClient.stream`."""

    def __init__(
        self,
        loop: ClientLoop,
        prompts: Iterable[Any],
        sampling: Sampling,
        max_staleness: int | None,
        batch_size: int | None,
        max_in_flight: int | None,
        *,
        keep: Callable[[Group], object] | None = None,
        options: Options | None = None,
        agents: Agents | None = None,
        stragglers: Stragglers = "wait",
        record: str | os.PathLike[str] | None = None,
    ) -> None:
        self._agents = agents
        self._pending: dict[int, _PendingGroup] = {}
        """In the order in which they began."""
        self._index, self._unaged = GroupIndex(), set[int]()
        """The groups whose entries in the index are out of date are `_unaged`."""
        self._ended = deque[tuple[int, int]]()
        """The number and position of each group whose job has ended since they were last judged."""
        self._probe: Job | None = None
        self._wake = threading.Event()
        check_arguments(NonNegativeInt | None, max_staleness=max_staleness)
        check_arguments(PositiveInt | None, batch_size=batch_size, max_in_flight=max_in_flight)
        check_arguments(Stragglers, stragglers=stragglers)
        try:
            reader = RowReader(prompts)
        except InputError as error:
            raise InputError(f"a stream needs an iterable of prompts: {error}") from None
        if keep is not None and (not callable(keep) or asyncio.iscoroutinefunction(keep)):
            raise InputError(f"keep must be a plain function of a group, not {keep!r:.80}")
        if not isinstance(sampling, Sampling):
            raise InputError(f"a stream takes one Sampling, not {type(sampling).__name__}")
        self.dropped = 0
        """Groups that got too old. Their prompts were sampled again."""
        self.filtered = 0
        """Groups that `keep` turned down."""
        self._loop, self._reader, self._sampling = loop, reader, sampling
        self._keep, self._options, self._filtered_in_a_row = keep, options or Options(), 0
        self._next: asyncio.Future[tuple[int, int] | None] | None = None
        self._lock = threading.RLock()
        self._service = service = loop.service
        self._pacer, self._ages = Pacer(max_staleness, batch_size, stragglers), Ages()
        self._wait_reports, self._late = WaitReports(), 0
        """How many running groups are too old already, and are to be kept."""
        fleet = (
            2
            * service.controller.call(Controller.status).target_engines
            * service.model.max_num_seqs
            // sampling.n
        )
        room = max(service.launch.config.limits.max_pending // sampling.n, 1)
        if agents and agents.gateway:
            room = min(room, max(agents.gateway.max_sessions // sampling.n, 1))
        self._most = min(max_in_flight or room, room)
        self._most_kept = math.inf if max_in_flight else max(fleet, batch_size or 1)
        self._seed = random.SystemRandom().getrandbits(63) if sampling.seed is None else sampling.seed
        self._again: dict[int, _QueuedPrompt] = {}
        """Prompts that have been read and must be admitted (again)."""
        self._failures, self._failed = FailedGroups(), dict[int, _QueuedPrompt]()
        self._left_pending: dict[int, _QueuedPrompt] = {}
        """Prompts that the service failed at the source's end. They go out as errors, and a resume samples them."""
        self._started, self._has_warned = 0, False
        self._closed = False
        self._monitor = StreamMonitor(loop, sampling.adapter, record, agents)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Group:
        if (found := self._find_next()) is None:
            raise StopIteration
        return self._hand_out(*found)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Group:
        """The source and `keep` run on a thread. A call that is cancelled leaves its group for the next."""
        waited = self._next is not None
        if self._next is None:
            self._next = asyncio.ensure_future(asyncio.to_thread(self._find_next))
        await asyncio.wait([search := self._next])
        self._next = None
        if (found := search.result()) is None or self._closed:
            raise StopAsyncIteration
        # One that was found for an earlier call may have aged since.
        return await self.__anext__() if waited else self._hand_out(*found)

    def _find_next(self) -> tuple[int, int] | None:
        """Wait for the group that goes out next. Returns its position and its staleness."""
        self._monitor.enter("source")
        try:
            found = self._wait_for_next()
        finally:
            self._monitor.enter("trainer")
        if found is None:
            self._monitor.flush()
        return found

    def _wait_for_next(self) -> tuple[int, int] | None:
        pacer, asked_at = self._pacer, time.monotonic()
        while not self._closed:
            self._wake.clear()
            with self._lock:
                self._judge_finished()
                # Groups are judged before the version is read, so that none looks younger than it is.
                pacer.observe(clock := self._read_clock())
                while self._unaged:
                    self._age(self._unaged.pop())
                self._late = len(self._index.running(pacer.too_old)) if pacer.stragglers == "keep" else 0
                self._admit(waiting=True)
                if not self._pending and not self._failed:
                    break
                if not self._pending and self._settle_failures():
                    continue
                if oldest := self._index.oldest_ready():
                    born, position = oldest
                    if pacer.may_take(born, self._index.running(born.__gt__)):
                        self._admit(
                            waiting=False, leaving=1
                        )  # now, so that a source that raises loses no group
                        return position, clock - born
            # Every job ends, if only in an error, so this has the client's liveness check.
            is_woken = False
            while not is_woken:
                self._monitor.enter("stragglers" if self._index.ready else "waiting")
                is_woken = self._wake.wait(_LOOK_EVERY_S)
                self._report_wait(clock, time.monotonic() - asked_at, self._index.ready)
            self._monitor.enter("source")
        return None

    def _age(self, position: int) -> None:
        """Bring a group's entry in the index up to date, or drop the group if it is too old."""
        pending, stragglers = self._pending[position], self._pacer.stragglers
        born, is_ready = self._ages.clock - pending.age(self._ages), pending.kept is not None
        if self._pacer.too_old(born) and (stragglers == "drop" or (stragglers == "wait" and is_ready)):
            self._drop(position)
        else:
            self._index.put(position, born, is_ready)

    def _remove(self, position: int) -> _PendingGroup:
        self._index.remove(position)
        self._unaged.discard(position)
        return self._pending.pop(position)

    def _report_wait(self, clock: int, waited_s: float, ready: int) -> None:
        if self._pacer.stragglers != "wait" or waited_s < _LOOK_EVERY_S:
            return
        running = ((position, each) for position, each in self._pending.items() if not each.job.done())
        position, slow = next(running, (0, None))  # they are in the order in which they began
        if slow and self._wait_reports.is_due(clock, waited_s, time.monotonic() - slow.began, ready > 0):
            log.warning(
                "the trainer has waited %.0f s for the group of prompt %d, which began at version %d, while %d "
                'others are ready; stragglers="keep" or "drop" would go on without it',
                *(waited_s, position, slow.admitted, ready),
            )

    def _read_clock(self) -> int:
        since = self._ages.now.latest if self._ages.now else None
        now = self._service.controller.call(Controller.versions, since)
        first = next(iter(self._pending.values()), None)
        self._ages.observe(now, first.admitted if first else since or 0)
        self._monitor.observe(now)
        if now.latest != since:
            self._unaged.update(self._pending)
        return self._ages.clock

    def _judge_finished(self) -> None:
        """If `keep` raises, the group stays, and is judged again at the next call."""
        ended = sorted((self._ended.popleft() for _ in range(len(self._ended))), reverse=True)
        try:
            while ended and not self._closed:
                number, position = ended[-1]
                pending = self._pending.get(position)
                if pending and pending.number == number and pending.kept is None:
                    self._unaged.add(position)
                    self._judge(position, pending)
                ended.pop()
        finally:
            self._ended.extend(ended)

    def _judge(self, position: int, pending: _PendingGroup) -> None:
        whole = Group(pending.job.result())
        whole.prompt_index, whole.metadata = position, split(pending.prompt.item)[1]
        whole.staleness, is_bad_row = pending.age(self._ages), pending.is_bad_row
        if isinstance(job := pending.job, AgentJob):
            whole.runs, whole.metadata = job.runs, task_labels(pending.prompt.item)
            is_bad_row = job.is_invalid and not job.service_failed
        results, errors = split_failed(whole)
        if not results and is_bad_row:
            pending.kept = errors
            return
        if not results:
            # An agent's run is not repeated unasked, and nor is a request that was refused or blamed for a crash.
            self._hold(position, errors, retry=pending.request is not None and pending.request.error is None)
            return
        self._pacer.judged(kept := self._keep is None or bool(self._keep(results)))
        if not kept and pending.service_failed:  # the missing samples might have changed the verdict
            self._hold(position, errors, retry=True)
            return
        self._release(self._failures.succeeded(pending.number))
        if kept:
            pending.kept, self._filtered_in_a_row = whole if self._keep is None else results, 0
        else:
            self._remove(position)
            self._monitor.ended("filtered", whole, whole.staleness)
            self._count_filtered()

    def _count_filtered(self) -> None:
        self.filtered, self._filtered_in_a_row = self.filtered + 1, self._filtered_in_a_row + 1
        message = (
            f"keep has turned down {self._filtered_in_a_row:,} groups in a row: "
            "the policy may have collapsed, or its rewards may be all alike"
        )
        if not self._filtered_in_a_row % _MOST_FILTERED:
            raise InputError(message)
        if not self._filtered_in_a_row % _WARN_FILTERED:
            log.warning(message)

    def _hold(self, position: int, errors: Group, *, retry: bool) -> None:
        pending = self._remove(position)
        self._monitor.ended("failed", pending.job.result(), errors.staleness)
        again = pending.prompt.was_retried
        self._failed[position] = replace(pending.prompt, error_group=errors)
        failure = GroupFailure(
            str(errors.error), pending.service_failed, again, retry and not again, self._started
        )
        self._failures.add(position, failure)

    def _release(self, failures: Mapping[int, GroupFailure]) -> None:
        for position, failure in failures.items():
            prompt = self._failed.pop(position)
            self._again[position] = (
                replace(prompt, was_retried=True, error_group=None) if failure.retry else prompt
            )

    def _settle_failures(self) -> bool:
        """Only failed groups are left: queue them, or raise their cause. False means to wait for the probe."""
        failures = self._failures
        if failures.is_outage(source_ended=not self._again and not self._reader.has_more()):
            raise ServiceError(failures.report_outage())
        if retries := failures.take_retries():
            self._release(retries)
            return True
        if (works := self._service_works()) is None:
            return False
        if not (last := failures.take_last(works, self._reader.count)):
            raise ServiceError(failures.report_outage())
        self._left_pending |= {
            position: self._failed[position]
            for position, each in last.items()
            if each.by_service or not works
        }
        self._release(last)
        return True

    def _service_works(self) -> bool | None:
        """Whether it can sample a few tokens of a trivial prompt. None until that is known."""
        if self._probe is None:
            sampling = self._sampling.model_copy(update={"n": 1, "max_tokens": 4, "min_tokens": 0})
            request = self._service.codec.prepare(
                0, "Hello", sampling, 0, Options(priority=self._options.priority)
            )
            self._probe = self._loop.submit([request])
            self._probe._when_done(self._wake.set)
        if not self._probe.done():
            return None
        probe, self._probe = self._probe, None
        return not failed(probe.result()[0])

    def _hand_out(self, position: int, staleness: int) -> Group:
        group = (pending := self._pending[position]).kept
        assert group is not None
        group.staleness = staleness
        if whole := pending.job.result():  # or else it stands for a group whose fate has been told
            group._on_rewards = self._monitor.ended(
                "taken" if group.error is None else "failed", whole, staleness
            )
        self._pacer.took()
        self._remove(position)
        if group.error is not None and not self._has_warned:
            self._has_warned = True
            log.warning(
                "prompt %d failed, and later ones say so only in `group.error`: %s", position, group.error
            )
        return group

    def _drop(self, position: int) -> None:
        pending = self._remove(position)
        self._monitor.dropped(pending.job, pending.age(self._ages))
        pending.job.cancel()
        self._again[position] = prompt = replace(
            pending.prompt, drops=(pending.prompt.drops + 1) % _MOST_DROPS
        )
        self.dropped += 1
        if prompt.drops:
            return
        cause = (
            f"prompt {position} was too old {_MOST_DROPS} times running: syncs come faster than its group "
            "can finish; raise max_staleness or sync less often"
        )
        if self._pacer.stragglers == "wait":
            raise ServiceError(cause)
        # Other groups do finish, and one slow prompt should not end the training.
        metadata = task_labels(prompt.item) if self._agents else split(prompt.item)[1]
        blank = Trajectory([], [], [], [], finish_reason="error", error=cause, prompt_index=position)
        errors = Group(
            replace(blank, sample_index=i, metadata=dict(metadata)) for i in range(self._sampling.n)
        )
        errors.prompt_index, errors.metadata, errors.error = position, metadata, cause
        self._again[position] = replace(prompt, error_group=errors)

    def _admit(self, *, waiting: bool, leaving: int = 0) -> None:
        if self._failures.too_many:
            return
        assert self._ages.now is not None
        version = self._ages.now.latest
        ready = self._index.ready - leaving
        places = self._pacer.places(self._ages.clock, waiting=waiting, taking=leaving)
        paced = ready + self._late + self._pacer.room(places, ready)
        allowed = min(paced, self._most, self._late + self._most_kept / self._pacer.share)
        raised = list[Exception]()

        def rows() -> Iterator[tuple[PromptRequest, Any]]:
            try:
                for position in self._next_positions(len(self._pending) - leaving, paced, allowed):
                    if self._agents or (prompt := self._again[position]).error_group is not None:
                        self._start(position, None, version)
                    else:
                        yield self._begin(position, prompt.item)
            except Exception as error:  # noqa: BLE001 - the rows that the source has given start first
                raised.append(error)

        for part in prepare_in_parts(self._service.codec, rows(), self._options):
            for request in part:
                self._start(request.index, request, version)
        self._monitor.expect((len(self._pending) - self._index.ready) * self._sampling.n)
        if raised:
            raise raised.pop()

    def _next_positions(self, count: int, paced: float, allowed: float) -> Iterator[int]:
        """Of the prompts to start beside `count` pending groups. Each is in `_again`."""
        queued = sorted(self._again, reverse=True)
        while count < paced and not self._closed:
            if not queued and not (count < allowed and self._read_one()):
                return
            position = queued.pop() if queued else self._reader.count - 1
            if (
                count >= allowed and self._again[position].error_group is None
            ):  # an error group needs no engine
                return
            yield position
            count += 1

    def _start(self, position: int, request: PromptRequest | None, version: int) -> None:
        prompt, number = self._again[position], self._started
        if request:
            request.min_version, is_bad_row = version, request.is_invalid
            job, adapter = self._loop.submit([request]), request.sampling.adapter
            pending = _PendingGroup(prompt, job, version, adapter, number, request, is_bad_row)
        elif self._agents and prompt.error_group is None:
            runs = self._agents.start(
                position, prompt.item, self._sampling, self._seed, self._options, version
            )
            pending = _PendingGroup(prompt, runs, version, self._sampling.adapter, number)
        else:
            pending = _PendingGroup(
                prompt, Job(0, lambda _: None), version, None, number, kept=prompt.error_group
            )
        self._pending[position], self._started = pending, number + 1
        del self._again[position]
        note = functools.partial(self._ended.append, (number, position))
        pending.job._when_done(
            functools.partial(_finished, self._wait_reports, pending.began, note, self._wake)
        )
        self._age(position)
        if self._closed:  # by another thread, which may not have seen this one
            pending.job.cancel()

    def _begin(self, position: int, item: Any) -> tuple[PromptRequest, Any]:
        """Whatever is wrong with a row goes in its request. An exception would come again at each call."""
        try:
            if isinstance(item, AgentRun) or callable(item):
                raise InputError(
                    "a stream's items are prompts: give the function that runs an episode as `agent=`"
                )
            request, prompt = self._service.codec.begin(
                position, item, self._sampling, self._seed, self._options
            )
            if request.sampling.n > self._sampling.n:
                self._loop.check_size(request.sampling.n)
        except InputError as error:
            return PromptRequest(position, [], self._sampling, 0, 0, one_line(error), is_invalid=True), None
        return request, prompt

    def _read_one(self) -> bool:
        if has_more := self._reader.has_more():
            position, item = self._reader.take()
            self._again[position] = _QueuedPrompt(item)
        return has_more

    def metrics(self) -> dict[str, float]:
        """Flat numbers for any logger, since the last call: where the time went, and what the groups were like."""
        return self._monitor.metrics()

    def state_dict(self) -> dict[str, Any]:
        """Plain data that says which prompts have been handed out. Unfinished groups are sampled again."""
        with self._lock:
            started = {position: each.prompt for position, each in self._pending.items()}
            prompts = self._left_pending | self._failed | self._again | started
            items = {position: prompt.item for position, prompt in prompts.items()}
            return self._reader.save(items, seed=self._seed, dropped=self.dropped, filtered=self.filtered)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`. The stream must be new. A source with no `state_dict` must start from its beginning."""
        if self._reader.count:
            raise InputError("load_state_dict needs a new stream, and this one has already read prompts")
        saved = SavedState.parse(state)
        self._again = {
            position: _QueuedPrompt(item) for position, item in self._reader.restore(saved).items()
        }
        self._seed, self.dropped, self.filtered = saved.seed, saved.dropped, saved.filtered

    def close(self) -> None:
        """Cancel what is still generating. `state_dict` goes on counting it as not handed out."""
        self._cancel_all()
        self._monitor.flush()
        self._monitor.close()

    def _cancel_all(self) -> None:
        self._closed = True
        self._wake.set()
        if self._agents:
            self._agents.close()
        for pending in list(self._pending.values()):
            pending.job.cancel()
        if probe := self._probe:
            probe.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._cancel_all()
        await asyncio.to_thread(self.close)

    def __del__(self) -> None:
        self._cancel_all()
        if hasattr(self, "_monitor"):  # its arguments may have been refused
            self._monitor.close()


def _finished(reports: WaitReports, began: float, note: Callable[[], None], wake: threading.Event) -> None:
    """It holds no reference to the stream, which closes when it is collected."""
    reports.finished(time.monotonic() - began)
    note()
    wake.set()

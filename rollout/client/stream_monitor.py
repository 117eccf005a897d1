"""A stream's metrics and its record. It holds no reference to the stream, which closes when it is collected."""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence

from rollout.client.agents import AgentJob, Agents
from rollout.client.group_totals import GroupTotals
from rollout.client.job import Job
from rollout.client.loop import ClientLoop
from rollout.client.recording import MOST_UNWRITTEN_BYTES, SyncFeed, open_record
from rollout.client.remote_gateway import RemoteGateway
from rollout.client.run_claims import new_run_id
from rollout.client.time_split import TimeSplit, TrainerState
from rollout.errors import InputError
from rollout.protocol.activity import Activity
from rollout.protocol.messages import Versions
from rollout.storage.parts import RecordedGroup
from rollout.storage.record import CAUSES, Entry, Fate, Interval, length_of
from rollout.types import NUMBER_FIELDS, Trajectory

_LONGEST_INTERVAL_S = 60.0
_CANCEL_S = 5.0


class StreamMonitor:
    """The stream tells it what becomes of each group, and what the trainer is doing."""

    def __init__(
        self,
        loop: ClientLoop,
        adapter: str | None,
        record: str | os.PathLike[str] | None,
        agents: Agents | None,
    ) -> None:
        self._record = None
        if record is not None:
            self._record = open_record(loop.service, record, MOST_UNWRITTEN_BYTES)
            if agents and agents.gateway and agents.gateway.record == self._record.folder:
                self._record.finish()
                raise InputError(f"the gateway records in {record} too, so each run would be there twice")
        # Not the agents, which may lead back to the stream.
        self._remote = agents.gateway if agents and isinstance(agents.gateway, RemoteGateway) else None
        self._adapter, self._syncs = adapter, SyncFeed(loop.service)
        self._lock, self._settling = threading.RLock(), threading.RLock()  # a signal's handler may close
        self._split, self._totals = TimeSplit(time.monotonic()), GroupTotals()
        self._for_metrics, self._for_record = _Times(), _Times()
        self._version: int | None = None
        self._step: int | None = None
        self._cancelling: set[threading.Event] = set()
        self._closed = False
        loop.watch_activity(self._look)

    def enter(self, state: TrainerState) -> None:
        with self._lock:
            self._split.enter(state, time.monotonic())
        if (
            state != "trainer"
            and self._record
            and time.time() - self._for_record.began_at > _LONGEST_INTERVAL_S
        ):
            self._end_interval()

    def observe(self, versions: Versions) -> None:
        if (version := versions.stamp(self._adapter)) != self._version:
            if self._version is not None:
                self._end_interval()
            with self._lock:
                self._split.expect(0, is_new_step=True)
            self._version, self._step = version, versions.steps.get(version)

    def expect(self, runs: int) -> None:
        with self._lock:
            self._split.expect(runs)

    def ended(self, fate: Fate, trajectories: Sequence[Trajectory], staleness: int) -> Callable[[], None]:
        """Returns the call to make when the trajectories have got new rewards."""
        return self._add(self._entry(fate, staleness), trajectories)

    def dropped(self, job: Job | AgentJob, staleness: int) -> None:
        """Its tokens are known once it has been cancelled."""
        entry, done = self._entry("dropped", staleness), threading.Event()
        self._cancelling.add(done)

        def add() -> None:
            self._add(entry, job.result())
            self._cancelling.discard(done)
            done.set()

        job._when_done(add)

    def metrics(self) -> dict[str, float]:
        self._settle()
        with self._lock:
            totals, self._totals = self._totals, GroupTotals()
            times, self._for_metrics = self._for_metrics, _Times()
        seconds, work_s = times.trainer.total(), times.trainer["trainer"]
        metrics: dict[str, float] = {"time/total_s": seconds, "trainer/work_s": work_s}
        metrics["trainer/wait_s"] = seconds - work_s
        metrics |= {f"wait/{cause}_s": times.trainer[cause] for cause in CAUSES if cause != "trainer"}
        metrics |= {f"engines/{cause}_s": times.engines[cause] for cause in CAUSES}
        if seconds:
            metrics["engines/batch_size"] = times.request_s / seconds
        if self._record:
            metrics |= {
                "record/unwritten_groups": self._record.unwritten,
                "record/lost_groups": self._record.lost,
            }
        return {name: float(value) for name, value in (metrics | totals.metrics(seconds)).items()}

    def flush(self) -> None:
        """Wait for the record to have everything so far, unless the disk is full or does not answer."""
        if self._record and not self._closed:
            self._end_interval()
            deadline = time.monotonic() + _CANCEL_S
            for done in list(self._cancelling):
                done.wait(max(deadline - time.monotonic(), 0))
            self._record.try_flush()

    def close(self) -> None:
        """It waits for nothing, so the garbage collector may call it."""
        self._closed = True
        if self._record:
            self._record.finish()

    def _entry(self, fate: Fate, staleness: int) -> Entry:
        return Entry(new_run_id(), fate, time.time(), self._version, self._step, staleness)

    def _add(self, entry: Entry, trajectories: Sequence[Trajectory]) -> Callable[[], None]:
        """The trainer may change what it is given, so the record and the totals have copies."""
        copies = list(map(_copy, trajectories))
        recorded = RecordedGroup(entry, copies.copy, sum(map(length_of, copies)))
        with self._lock:
            (counted_in := self._totals).add(entry.fate, copies, entry.staleness or 0)
        if self._record:
            self._record.add(recorded)

        def on_rewards() -> None:
            nonlocal counted_in
            with self._lock:
                counted_in.add_rewards(entry.fate, copies, -1)
                copies[:] = [_with_rewards(*pair) for pair in zip(copies, trajectories, strict=True)]
                (counted_in := self._totals).add_rewards(entry.fate, copies)
            if self._record:
                self._record.add(recorded)

        return on_rewards

    def _look(self, activity: Activity) -> bool:
        """On the client loop's thread. Returns whether to go on."""
        with self._lock:
            self._split.look(self._remote.activity if self._remote else activity, time.monotonic())
        return not self._closed

    def _settle(self) -> None:
        with self._settling:
            own = [sync for sync in self._syncs.take() if sync.adapter in (None, self._adapter)]
            with self._lock:
                trainer, engines = self._split.take(own, time.monotonic())
                self._for_metrics.request_s += self._split.take_request_s()
                for times in (self._for_metrics, self._for_record):
                    times.trainer.update(trainer)
                    times.engines.update(engines)

    def _end_interval(self) -> None:
        self._settle()
        with self._lock:
            times, self._for_record = self._for_record, (later := _Times())
        if self._record and self._version is not None:
            trainer, engines = dict[str, float](times.trainer), dict[str, float](times.engines)
            self._record.note(
                Interval(times.began_at, later.began_at, self._version, self._step, trainer, engines)
            )


class _Times:
    """The trainer's seconds and the engines', by cause, since it was made."""

    def __init__(self) -> None:
        self.began_at, self.trainer, self.engines = time.time(), Counter[str](), Counter[str]()
        self.request_s = 0.0


def _copy(trajectory: Trajectory) -> Trajectory:
    """Arrays are never changed, so they are shared."""
    lists = {name: value[:] for name in NUMBER_FIELDS if type(value := trajectory._stored(name)) is list}
    return trajectory._replace(**lists, metadata=dict(trajectory.metadata), rewards=dict(trajectory.rewards))


def _with_rewards(copy: Trajectory, original: Trajectory) -> Trajectory:
    return copy._replace(metadata=dict(original.metadata), rewards=dict(original.rewards))

"""Takes samples from waiting, through engines, to done. It runs on the client loop's thread alone.

The invariant: an unfinished sample is in exactly one place, a queue or a connection, and `_finish` is called on it
exactly once. Whenever a connection ends, for whatever reason, its samples go back to a queue with their tokens.
"""

from __future__ import annotations

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Set

import ray

from rollout.client import routing
from rollout.client.connection import EngineConnection, Pace
from rollout.client.job import Job
from rollout.client.sample import Sample
from rollout.errors import ServiceError, one_line
from rollout.prompts.codec import Codec
from rollout.protocol.messages import FleetView, SessionLost
from rollout.protocol.outputs import Note, OutputBatch
from rollout.types import FinishReason

_POLL_S = 0.04
_POLLS_A_SECOND = 250
"""Over all engines. A poll costs a Ray call whatever its size, so a large fleet sends fewer and fuller ones."""
_PROBATION_TOKENS = 4
_RECONNECT_S = 5.0
_REST_S = 0.25
"""How long an engine that handed work back is left alone."""


class Dispatcher:
    """Routes waiting samples to engines, collects their tokens, and moves them when an engine fails."""

    def __init__(self, codec: Codec, max_failovers: int, on_finish: Callable[[], None]) -> None:
        self.view = FleetView((0, 0), 0, {})
        self.connections: dict[str, EngineConnection] = {}
        self.backlog = 0
        self.counts = Counter[str]()
        self._codec, self._max_failovers, self._on_finish = codec, max_failovers, on_finish
        self._limit = routing.window(codec.model.max_num_seqs)
        self._waiting: deque[list[Sample]] = deque()
        self._suspects: deque[Sample] = deque()
        """Samples with no failovers left. Each goes to an engine alone, so that a crash is blamed on the right one."""
        self._probation: dict[str, Sample] = {}
        self._resting: dict[str, float] = {}

    def add(self, groups: Iterable[list[Sample]]) -> None:
        for group in groups:
            if (error := group[0].request.error) is None:
                self._waiting.append(group)
                self.backlog += len(group)
            else:
                for sample in group:
                    self._finish(sample, "error", error)
        self.dispatch()

    def update(self, view: FleetView) -> None:
        self.view = view
        for engine in self.connections.keys() - view.engines.keys():
            self._fail_over(self.connections[engine], "it left the fleet")
        self._resting = {engine: until for engine, until in self._resting.items() if engine in view.engines}
        self.dispatch()

    def forget_fleet(self) -> None:
        """The view is too old to route by."""
        self.view = FleetView((0, 0), 0, {})

    def cancel(self, jobs: Set[Job]) -> None:
        for job in jobs:
            job._cancelled = True
        self.finish_waiting(lambda sample: sample.job in jobs, "aborted")
        for connection in self.connections.values():
            connection.cancel(lambda sample: sample.job in jobs)

    def fail_all(self, error: str) -> None:
        for connection in list(self.connections.values()):
            for sample in self._disconnect(connection):
                self._finish(sample, "error", error)
        self.finish_waiting(lambda _: True, "error", error)

    def finish_waiting(
        self, chosen: Callable[[Sample], bool], reason: FinishReason, error: str | None = None
    ) -> None:
        """End the waiting samples that `chosen` picks. It must treat all samples of a prompt alike."""
        waiting, suspects, self._waiting, self._suspects = self._waiting, self._suspects, deque(), deque()
        ended: list[list[Sample]] = []
        for group in waiting:
            (ended if chosen(group[0]) else self._waiting).append(group)
        for sample in suspects:
            if chosen(sample):
                ended.append([sample])
            else:
                self._suspects.append(sample)
        for group in ended:
            self.backlog -= len(group)
            for sample in group:
                self._finish(sample, reason, error or sample.request.error)

    def close_idle(self) -> None:
        for connection in [connection for connection in self.connections.values() if not connection.samples]:
            self._disconnect(connection)

    def dispatch(self) -> None:
        if not self.backlog:
            return
        if self.view.fatal:
            return self.finish_waiting(lambda _: True, "error", self.view.fatal)
        now, engines = time.monotonic(), self.view.engines
        ready = [e for e, route in engines.items() if route.open and self._resting.get(e, 0) <= now]
        for engine in set(ready) - self._probation.keys() if self._suspects else ():
            if self._suspects and engines[engine].version >= self._suspects[0].min_version:
                self._probation[engine] = self._suspects.popleft()
                self._send(engine, [self._probation[engine]])
        loads = routing.Loads({engine: self._load(engine) for engine in ready})
        oldest = min((engines[engine].version for engine in ready), default=0)
        held = []
        while self._waiting:
            group = self._waiting[0]
            request, floor = group[0].request, group[0].min_version
            fit = loads if floor <= oldest else loads.among(e for e in ready if engines[e].version >= floor)
            if ready and not fit.of:  # it waits for a commit to reach an engine, and holds up nobody
                held.append(self._waiting.popleft())
                continue
            shares_prefix = len(request.prompt_ids) > self._codec.model.block_size
            prefer = request.engine if request.sampling.n == 1 else None
            if not (
                choice := routing.route(len(group), fit, self._limit, self.backlog, shares_prefix, prefer)
            ):
                break
            engine, count = choice
            self._send(engine, group[:count])
            loads.add(engine, count)
            del group[:count]
            if not group:
                self._waiting.popleft()
        self._waiting.extendleft(reversed(held))

    def _load(self, engine: str) -> int:
        """However busy others keep an engine, this client may hold a part of its window."""
        if (connection := self.connections.get(engine)) is None:
            return 0
        return len(connection.samples) + min(connection.others, self._limit * 3 // 4)

    def _send(self, engine: str, samples: list[Sample]) -> None:
        if engine not in self.connections:
            self.connections[engine] = EngineConnection(
                engine, self.view.engines[engine].handle, self._on_outputs, self._on_failure
            )
        self.connections[engine].add(samples)
        samples[0].request.engine = engine
        self.backlog -= len(samples)

    def _on_outputs(self, connection: EngineConnection, batch: OutputBatch) -> Pace:
        samples, freed = connection.samples, False
        for segment in batch.segments():
            sample, note = samples[segment.sample_id], segment.note
            if note is not None:
                sample.take_note(note)
            sample.columns.extend(segment.columns)
            sample.job.num_tokens += len(segment.columns.token_ids)
            if note is not None and "finish" in note:
                del samples[segment.sample_id]
                self._conclude(connection, sample, note)
                freed = True
        suspect = self._probation.get(connection.engine)
        if suspect and (len(suspect.columns) - suspect.base >= _PROBATION_TOKENS):
            del self._probation[connection.engine]
            freed = True
        if freed or not batch.sample_ids:
            self.dispatch()
        # While samples wait here, an engine with an empty place should not wait for its turn to say so.
        low = self._codec.model.max_num_seqs - connection.others if self.backlog else 1
        return Pace(max(_POLL_S, len(self.connections) / _POLLS_A_SECOND), max(low, 1))

    def _conclude(self, connection: EngineConnection, sample: Sample, note: Note) -> None:
        if self._probation.get(connection.engine) is sample:
            del self._probation[connection.engine]
        if error := sample.check_receipt(note):
            self.counts["ledger_findings"] += sample.ledger_index is not None
            self._finish(sample, "error", error)
        elif note["finish"] in ("moved", "aborted"):  # only its own job's cancellation aborts a sample
            if not sample.job._cancelled:
                self._resting[connection.engine] = time.monotonic() + _REST_S
            self._requeue([sample])
        elif note["finish"] == "error":
            self._finish(
                sample, "error", note.get("error") or f"{connection.engine} ended the request with an error"
            )
        else:
            self._finish(sample, note["finish"])

    def _on_failure(self, connection: EngineConnection, error: BaseException) -> None:
        if self.connections.get(connection.engine) is not connection:
            return
        cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else None
        if isinstance(cause, SessionLost):
            self._requeue(self._disconnect(connection))
        elif not isinstance(error, ray.exceptions.RayError) or (
            cause and not isinstance(cause, ServiceError)
        ):
            for sample in self._disconnect(connection):  # the engine lives, so nothing would ever replace it
                self._finish(sample, "error", f"the call to {connection.engine} failed: {one_line(error)}")
        else:
            # Only a broken connection can mend. Sending a dead engine more would use up other samples' failovers.
            dead = cause or isinstance(error, ray.exceptions.ActorDiedError)
            self._resting[connection.engine] = time.monotonic() + (math.inf if dead else _RECONNECT_S)
            self._fail_over(connection, str(cause) if isinstance(cause, ServiceError) else "its actor died")
        self.dispatch()

    def _fail_over(self, connection: EngineConnection, cause: str) -> None:
        suspect, survivors = self._probation.get(connection.engine), []
        for sample in self._disconnect(connection):
            if suspect in (None, sample) and sample.lost_on != connection.engine:
                sample.failovers, sample.lost_on = sample.failovers + 1, connection.engine
            if sample.failovers > self._max_failovers and not sample.job._cancelled:
                lost = f"{sample.failovers} engines failed while running this request"
                self._finish(
                    sample,
                    "error",
                    f"{lost}, so it gets no more failovers; last {connection.engine}: {cause}",
                )
            else:
                survivors.append(sample)
        self.counts["failovers"] += len(survivors)
        self._requeue(survivors)

    def _disconnect(self, connection: EngineConnection) -> list[Sample]:
        del self.connections[connection.engine]
        self._probation.pop(connection.engine, None)
        return connection.close()

    def _requeue(self, samples: list[Sample]) -> None:
        for sample in reversed(samples):
            if sample.job._cancelled:
                self._finish(sample, "aborted")
                continue
            if len(sample.columns) >= sample.request.max_tokens:
                self._finish(sample, "length")
                continue
            if sample.columns:
                sample.resume("failover", True)
            self.backlog += 1
            if sample.failovers and sample.failovers >= self._max_failovers:
                self._suspects.appendleft(sample)
            else:
                self._waiting.appendleft([sample])

    def _finish(self, sample: Sample, reason: FinishReason, error: str | None = None) -> None:
        trajectory = sample.trajectory(self._codec, reason, error)
        self._on_finish()
        sample.job._put(sample.slot, trajectory)

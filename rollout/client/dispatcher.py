"""Takes samples from waiting, through engines, to done. It runs on the client loop's thread alone.

The invariant: an unfinished sample is in exactly one place, a queue or a connection, and `_finish` is called on
it exactly once. Whenever a connection ends, for whatever reason, its samples go back to a queue with their tokens.
"""

from __future__ import annotations

import logging
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Set

import ray

from rollout.client import load_balancing
from rollout.client.connection import EngineConnection, Pace
from rollout.client.constraints import ConstraintGate, Group
from rollout.client.job import Job
from rollout.client.sample import Sample
from rollout.client.suspects import Suspects, is_proven
from rollout.errors import ServiceError, one_line
from rollout.prompts.codec import Codec
from rollout.protocol.calls import cause_of
from rollout.protocol.messages import FleetView, SessionLost, Versions, why_removed
from rollout.protocol.outputs import Note, OutputBatch
from rollout.types import FinishReason

log = logging.getLogger(__name__)

_POLL_S = 0.04
_POLLS_A_SECOND = 250
"""Over all engines. A poll costs a Ray call whatever its size, so a large fleet sends fewer and fuller ones."""
_RECONNECT_S = 5.0
_REST_S = 0.25
"""How long an engine that handed work back is left alone."""


class Dispatcher:
    """Routes waiting samples to engines, collects their tokens, and moves them when an engine fails."""

    def __init__(self, codec: Codec, max_failovers: int, on_finish: Callable[[], None]) -> None:
        self.view = FleetView((0, 0), Versions(), {})
        self.connections: dict[str, EngineConnection] = {}
        self.backlog = 0
        """How many samples are on no engine."""
        self.counts = Counter[str]()
        """Events that the controller's metrics have not been told of yet."""
        self.batches = 0
        """How many batches with output have arrived."""
        self._codec, self._max_failovers, self._on_finish = codec, max_failovers, on_finish
        self._limit = load_balancing.window(codec.model.max_num_seqs)
        self._waiting: defaultdict[int, deque[Group]] = defaultdict(deque)
        """A queue for each priority."""
        self._lowest = 0
        """The lowest priority since it last had no connection."""
        self._gate, self._suspects = ConstraintGate(self._enqueue), Suspects()
        self._resting: dict[str, float] = {}

    def add(self, groups: list[Group]) -> None:
        self.backlog += sum(map(len, groups))
        self._enqueue([group for group in groups if not self._gate.hold(group)])

    def update(self, view: FleetView) -> None:
        before, self.view = self.view, view
        for adapter in before.versions.adapters.keys() - view.versions.adapters.keys():
            self._fail_adapter(adapter, why_removed(adapter))
        for engine in self.connections.keys() - view.engines.keys():
            self._fail_over(self.connections[engine], "it left the fleet")
        self._resting = {engine: until for engine, until in self._resting.items() if engine in view.engines}
        self.dispatch()

    def forget_fleet(self) -> None:
        """Drop a view that is too old to route by."""
        self.view = FleetView((0, 0), Versions(), {})

    def cancel(self, jobs: Set[Job]) -> None:
        for job in jobs:
            job._cancelled = True
        self._stop(lambda sample: sample.job in jobs, "aborted")

    def fail_all(self, error: str) -> None:
        for connection in list(self.connections.values()):
            for sample in self._disconnect(connection):
                self._finish(sample, "error", error)
        self._finish_waiting(lambda _: True, "error", error)

    def close_idle(self) -> None:
        for connection in [each for each in self.connections.values() if not each.samples]:
            self._disconnect(connection)

    # From the queues to engines.

    def _enqueue(self, groups: Iterable[Group]) -> None:
        for group in groups:
            if (error := group[0].request.error) is None:
                self._waiting[group[0].request.priority].append(group)
            else:
                self.backlog -= len(group)
                for sample in group:
                    self._finish(sample, "error", error)
        self.dispatch()

    def dispatch(self) -> None:
        if not self.backlog:
            return
        if self.view.fatal:
            return self._finish_waiting(lambda _: True, "error", self.view.fatal)
        for adapter, why in self.view.lost_adapters.items():
            self._fail_adapter(adapter, why)
        now, engines = time.monotonic(), self.view.engines
        ready = [e for e, route in engines.items() if route.open and self._resting.get(e, 0) <= now]
        self._gate.start_trials([engines[engine].handle for engine in ready])
        if self._suspects:
            ready = [engine for engine in ready if not self._reserve_for_suspect(engine)]
        if ready:
            unserved = set[str]()
            for priority in sorted(self._waiting, reverse=True):
                unserved |= self._route(ready, priority)
                if not self._waiting[priority]:
                    del self._waiting[priority]
            for adapter in unserved - self.view.versions.adapters.keys():
                self._fail_adapter(adapter, why_removed(adapter))

    def _fail_adapter(self, adapter: str, why: str) -> None:
        """End its waiting samples, except those of a later push than the view knows of."""
        latest = self.view.versions.latest
        self._finish_waiting(
            lambda sample: (
                sample.request.sampling.adapter == adapter and sample.request.min_version <= latest
            ),
            "error",
            why,
        )

    def _reserve_for_suspect(self, engine: str) -> bool:
        """Whether the engine must get no other sample, since a suspect is on probation there or is about to be."""
        if engine in self._suspects.on_probation:
            return True
        if (suspect := self._suspects.next_for(self.view.engines[engine])) is None:
            return False
        connection = self.connections.get(engine)
        if connection is None or all(map(is_proven, connection.samples.values())):
            self._suspects.begin_probation(engine, suspect)
            self._send(engine, [suspect])
        return True

    def _route(self, ready: list[str], priority: int) -> set[str]:
        """Returns the adapters of the samples that it passed over."""
        engines, waiting = self.view.engines, self._waiting[priority]
        loads = load_balancing.Loads({engine: self._load(engine, priority) for engine in ready})
        oldest = min(engines[engine].version for engine in ready)
        everywhere = frozenset.intersection(*(engines[engine].adapters for engine in ready))
        held = []
        while waiting:
            group = waiting[0]
            request, floor = group[0].request, group[0].min_version
            adapter = request.sampling.adapter
            anywhere = floor <= oldest and (adapter is None or adapter in everywhere)
            fit = loads if anywhere else loads.among(e for e in ready if engines[e].serves(adapter, floor))
            # It waits for a commit to reach an engine, or for a sibling's probation, and holds up nobody.
            if not fit.of or self._suspects.include(request):
                held.append(waiting.popleft())
                continue
            shares_prefix = len(request.prompt_ids) > self._codec.model.block_size
            prefer = request.engine if request.sampling.n == 1 else None
            choice = load_balancing.route(len(group), fit, self._limit, self.backlog, shares_prefix, prefer)
            if choice is None:
                break
            engine, count = choice
            self._send(engine, group[:count])
            loads.add(engine, count)
            del group[:count]
            if not group:
                waiting.popleft()
        waiting.extendleft(reversed(held))
        return {name for group in held if (name := group[0].request.sampling.adapter) is not None}

    def _load(self, engine: str, priority: int) -> int:
        """However busy others keep an engine, this client may hold a part of its window. Lower priorities yield."""
        if (connection := self.connections.get(engine)) is None:
            return 0
        own = len(connection.samples)
        if priority > self._lowest:
            own = sum(sample.request.priority >= priority for sample in connection.samples.values())
        return own + (0 if priority > 0 else min(connection.others, self._limit * 3 // 4))

    def _send(self, engine: str, samples: Group) -> None:
        priority = samples[0].request.priority
        self._lowest = min(self._lowest, priority) if self.connections else priority
        if engine not in self.connections:
            handle = self.view.engines[engine].handle
            self.connections[engine] = EngineConnection(engine, handle, self._on_outputs, self._on_failure)
        self.connections[engine].add(samples, self.view.versions.stamp(samples[0].request.sampling.adapter))
        samples[0].request.engine = engine
        self.backlog -= len(samples)

    # From engines to done, or back to the queues.

    def _on_outputs(self, connection: EngineConnection, batch: OutputBatch) -> Pace:
        samples, freed = connection.samples, False
        self.batches += bool(batch.sample_ids)
        for segment in batch.segments():
            sample, note = samples[segment.sample_id], segment.note
            if note is not None:
                sample.take_note(note, len(segment.columns))
            sample.columns.extend(segment.columns)
            sample.token_hash = segment.token_hash
            sample.job.num_tokens += len(segment.columns.token_ids)
            if note is not None and "finish" in note:
                del samples[segment.sample_id]
                self._conclude(connection.engine, sample, note)
                freed = True
            elif sample.job._feeds:
                sample.job._grew(sample)
        if (suspect := self._suspects.on_probation.get(connection.engine)) and is_proven(suspect):
            self._suspects.end_probation(connection.engine)
            freed = True
        if freed or self._suspects or not batch.sample_ids:
            self.dispatch()
        # While samples wait here, an engine with an empty place should not wait for its turn to say so.
        low = self._codec.model.max_num_seqs - connection.others if self.backlog else 1
        return Pace(max(_POLL_S, len(self.connections) / _POLLS_A_SECOND), max(low, 1))

    def _conclude(self, engine: str, sample: Sample, note: Note) -> None:
        if self._suspects.on_probation.get(engine) is sample:
            self._suspects.end_probation(engine)
        finish = note["finish"]
        if not self._passes_ledger(sample, note):
            return
        if finish == "moved" or finish == "aborted":  # only its own job's cancellation aborts a sample
            if not sample.job._cancelled:
                self._resting[engine] = time.monotonic() + _REST_S
            self._requeue([sample])
        elif finish == "error":
            self._finish(sample, "error", note.get("error") or f"{engine} ended the request with an error")
        else:
            self._finish(sample, finish)

    def _passes_ledger(self, sample: Sample, note: Note) -> bool:
        """A sample that does not pass ends here, as an error."""
        if error := sample.check_tokens(note):
            self.counts["ledger_findings"] += sample.ledger_index is not None
            self._finish(sample, "error", error)
        return not error

    def _on_failure(self, connection: EngineConnection, error: BaseException) -> None:
        if self.connections.get(connection.engine) is not connection:
            return
        cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
        if isinstance(cause, SessionLost):
            self._requeue(self._disconnect(connection))
        elif isinstance(cause, ServiceError | ray.exceptions.RayError):
            # Only a broken connection can mend. Sending a dead engine more would use up other samples' failovers.
            dead = isinstance(
                cause, ServiceError | ray.exceptions.ActorDiedError | ray.exceptions.OutOfMemoryError
            )
            self._resting[connection.engine] = time.monotonic() + (math.inf if dead else _RECONNECT_S)
            self._fail_over(connection, cause_of(cause))
        else:
            for sample in self._disconnect(connection):  # the engine lives, so nothing would ever replace it
                self._finish(sample, "error", f"the call to {connection.engine} failed: {one_line(error)}")
        self.dispatch()

    def _fail_over(self, connection: EngineConnection, cause: str) -> None:
        engine, survivors, failed = connection.engine, [], 0
        suspect = self._suspects.on_probation.get(engine)
        for sample in self._disconnect(connection):
            if suspect in (None, sample) and sample.lost_on != engine:
                sample.failovers, sample.lost_on = sample.failovers + 1, engine
            if sample.failovers > self._max_failovers and not sample.job._cancelled:
                lost = f"{sample.failovers} engines failed while running this request"
                self._finish(sample, "error", f"{lost}, so it gets no more failovers; last {engine}: {cause}")
                failed += 1
            else:
                survivors.append(sample)
        if survivors or failed:
            log.warning(
                "failover from %s (%s): %d samples carry on, %d failed", engine, cause, len(survivors), failed
            )
        self.counts["failovers"] += len(survivors)
        self._requeue(survivors)
        if suspect is not None and suspect.failovers > self._max_failovers:
            lost = f"{suspect.failovers} engines failed while running sample {suspect.index} of this prompt"
            suspect.request.error = f"{lost}, so the others were stopped too; last {engine}: {cause}"
            self._stop(lambda sample: sample.request is suspect.request, "error", suspect.request.error)

    def _disconnect(self, connection: EngineConnection) -> list[Sample]:
        """Returns the connection's samples whose tokens match their hashes."""
        del self.connections[connection.engine]
        self._suspects.end_probation(connection.engine)
        return [sample for sample in connection.close() if self._passes_ledger(sample, {})]

    def _requeue(self, samples: list[Sample]) -> None:
        for sample in reversed(samples):
            if sample.job._cancelled:
                self._finish(sample, "aborted")
            elif len(sample.columns) >= sample.request.max_tokens:
                self._finish(sample, "length")
            elif sample.request.error is not None:
                self._finish(sample, "error", sample.request.error)
            else:
                if sample.columns:
                    sample.resume("failover", True)
                self.backlog += 1
                # Probation would tell nothing of a sample that had run well on the engine it has just left.
                if sample.failovers >= max(self._max_failovers, 1) and not is_proven(sample):
                    self._suspects.add(sample)
                else:
                    self._waiting[sample.request.priority].appendleft([sample])

    def _stop(self, chosen: Callable[[Sample], bool], reason: FinishReason, error: str | None = None) -> None:
        """End the chosen samples. Those on engines come back through `_requeue`, which must know why."""
        self._finish_waiting(chosen, reason, error)
        for connection in self.connections.values():
            connection.cancel(chosen)

    def _finish_waiting(
        self, chosen: Callable[[Sample], bool], reason: FinishReason, error: str | None
    ) -> None:
        """End the waiting samples that `chosen` picks. It must treat all samples of a prompt alike."""
        ended = [self._suspects.take(chosen), *self._gate.take(chosen)]
        waiting, self._waiting = self._waiting, defaultdict(deque)
        for priority, queue in waiting.items():
            for group in queue:
                (ended if chosen(group[0]) else self._waiting[priority]).append(group)
        for group in ended:
            self.backlog -= len(group)
            for sample in group:
                self._finish(sample, reason, error)

    def _finish(self, sample: Sample, reason: FinishReason, error: str | None = None) -> None:
        trajectory = sample.trajectory(self._codec, reason, error)
        self._on_finish()
        sample.job._put(sample.slot, trajectory)

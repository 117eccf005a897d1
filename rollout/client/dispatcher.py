"""Takes samples from waiting, through engines, to done. It runs on the client loop's thread alone.

The invariant: an unfinished sample is in exactly one place, the queue or a connection, and `_finish` is called on
it exactly once. Whenever a connection ends, for whatever reason, its samples go back to the queue with their tokens.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Sequence, Set

import ray

from rollout.client.activity import ActivityMeter
from rollout.client.connection import EngineConnection, Pace
from rollout.client.constraints import ConstraintGate, Group
from rollout.client.job import Job
from rollout.client.kv_room import Chunks, Claim, chunks_of
from rollout.client.load_balancing import Eligible, RunScheduler
from rollout.client.reporter import Reporter
from rollout.client.run_claims import RunClaims, ranks
from rollout.client.sample import Sample
from rollout.client.suspects import Suspects, is_proven
from rollout.errors import ServiceError, one_line
from rollout.prompts.codec import Codec, PromptRequest
from rollout.protocol.activity import Activity
from rollout.protocol.calls import cause_of
from rollout.protocol.kv_room import Demand, EngineLoad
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
        self.reporter = Reporter()
        self.batches = 0
        """How many batches with output have arrived."""
        self._codec, self._max_failovers, self._on_finish = codec, max_failovers, on_finish
        model = codec.model
        self.scheduler = RunScheduler(model.kv_cache, model.max_num_seqs, model.max_model_len)
        self._meter = ActivityMeter(self.scheduler, model.max_num_seqs)
        self._ready: dict[str, None] = {}
        """The engines that take samples, as of the last dispatch."""
        self._gate, self._suspects = ConstraintGate(self._enqueue), Suspects()
        self._resting: dict[str, float] = {}
        self._shared: set[str] = set()
        """The engines that other clients have claims on."""

    def add(self, groups: list[Group]) -> None:
        self.backlog += sum(map(len, groups))
        for sample in (group[0] for group in groups):
            if sample.run:
                self._meter.begin_turn(sample.run, sample.clock)
                sample.run.note(sample, False, time.monotonic())
        self._enqueue([group for group in groups if not self._gate.hold(group)])

    def add_runs(
        self, runs: Sequence[tuple[RunClaims, Callable[[], None]]], request: PromptRequest | None
    ) -> None:
        """Make each run's call once an engine has room for it. They are one group, whose prompt may be known."""
        claims = []
        for run, begin in runs:
            if not run.is_closed:
                run.rank, run.work = runs[0][0].rank, "stream's agent"
                claims.append(run.open(self.scheduler).claim)
                claims[-1].owner = self._meter.starter(run, begin)
        self.scheduler.ask_start(claims, _chunks(request) if request else ())
        self.dispatch()

    def end_run(self, run: RunClaims, is_sure: bool) -> None:
        run.end(self.scheduler, is_sure=is_sure)
        self._meter.in_tools.discard(run)
        self.dispatch()

    def activity(self) -> Activity:
        return self._meter.activity(self.connections, len(self.view.engines))

    def update(self, view: FleetView) -> None:
        before, self.view = self.view, view
        for adapter in before.versions.adapters.keys() - view.versions.adapters.keys():
            self._fail_adapter(adapter, why_removed(adapter))
        for engine in self.connections.keys() - view.engines.keys():
            self._fail_over(self.connections[engine], "it left the fleet")
        self.scheduler.keep_engines(view.engines)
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
        self._fail_waiting(error)

    def close_idle(self) -> None:
        for connection in [each for each in self.connections.values() if not each.samples]:
            self._disconnect(connection)

    # From the queue to engines.

    def _enqueue(self, groups: Iterable[Group]) -> None:
        for group in groups:
            if (error := group[0].request.error) is None:
                self._ask_turn(group)
            else:
                self.backlog -= len(group)
                for sample in group:
                    self._finish(sample, "error", error)
        self.dispatch()

    def _ask_turn(self, group: Group) -> None:
        request, run, scheduler = group[0].request, group[0].run, self.scheduler
        if run:
            (sample,) = group
            sample.context = run.context_for(request, scheduler)
            claims, deadline = [sample.context.claim], time.time() + run.patience_s
        else:
            kind = request.priority, next(ranks), request.sampling.max_tokens
            claims, deadline = [scheduler.new_claim(*kind, "sample") for _ in group], math.inf
        for sample, claim in zip(group, claims, strict=True):
            sample.claim, claim.owner = claim, sample
            self._meter.begin_wait(sample.clock)
        chunks = () if claims[0].turns else _chunks(request)
        scheduler.ask_turn(claims, chunks, len(request.prompt_ids), request.max_tokens, deadline)

    def dispatch(self) -> None:
        unserved = set[str]()
        if self.backlog or self.scheduler.waiting:
            self._prepare_to_place()
        for engine, claims in self.scheduler.place(time.time(), self._ready, self._eligible(unserved)):
            if claims[0].has_turn:
                self._send(engine, [claim.owner for claim in claims])
            else:
                self._connect(engine)
                _begin(claims)
        for adapter in unserved - self.view.versions.adapters.keys():
            self._fail_adapter(adapter, why_removed(adapter))
        self._tell_engines()
        self._meter.look()

    def _prepare_to_place(self) -> None:
        if self.view.fatal:
            self._fail_waiting(self.view.fatal)
        for adapter, why in self.view.lost_adapters.items():
            self._fail_adapter(adapter, why)
        now, engines = time.monotonic(), self.view.engines
        ready = [e for e, route in engines.items() if route.open and self._resting.get(e, 0) <= now]
        self._gate.start_trials([engines[engine].handle for engine in ready])
        self._ready = dict.fromkeys(ready)
        if self._suspects:
            self._ready = {engine: None for engine in ready if not self._reserve_for_suspect(engine)}

    def _eligible(self, unserved: set[str]) -> Eligible:
        """`unserved` gets the adapters of the samples that no engine may take."""
        known: dict[tuple[str | None, int], Collection[str] | None] = {}

        def engines_for(claim: Claim) -> Collection[str] | None:
            if not isinstance(sample := claim.owner, Sample):
                return None
            if self._suspects and self._suspects.include(sample.request):
                return ()
            if (need := (sample.request.sampling.adapter, sample.min_version)) not in known:
                engines = [engine for engine in self._ready if self.view.engines[engine].serves(*need)]
                known[need] = None if len(engines) == len(self._ready) else engines
                if not engines and need[0] is not None:
                    unserved.add(need[0])
            return known[need]

        return engines_for

    def _tell_engines(self) -> None:
        """Of the KV that runs have given up, and of claims that other clients should know."""
        released, self.scheduler.released = self.scheduler.released, []
        for engine, claim in released:
            if engine in self.connections:
                self.connections[engine].release(claim.key)
        if self.scheduler.blocked:  # only an open connection hears when other clients make room
            for engine in self._ready:
                self._connect(engine)
        for engine in self._shared & self.connections.keys():
            self.connections[engine].report()

    def demands(self, engine: str) -> list[Demand]:
        return self.scheduler.demands(engine)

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
            assert suspect.claim is not None
            self.scheduler.start(suspect.claim, engine)
            self._send(engine, [suspect])
        return True

    def _connect(self, engine: str) -> EngineConnection:
        if engine not in self.connections:
            self.connections[engine] = EngineConnection(engine, self.view.engines[engine].handle, self)
        return self.connections[engine]

    def _send(self, engine: str, samples: Group) -> None:
        first, failed_over = samples[0], False
        if first.run and first.context:
            first.run.note(first, True, time.monotonic())
            failed_over = first.context.engine is not None and first.context.engine not in self._ready
            first.context.engine = engine
        for sample in samples:
            self._meter.end_wait(sample.clock, engine)
        self._connect(engine).add(
            samples, self.view.versions.stamp(first.request.sampling.adapter), failed_over
        )
        self.backlog -= len(samples)

    # From engines to done, or back to the queue.

    def on_load(self, connection: EngineConnection, load: EngineLoad) -> None:
        self._hear(connection, load)
        self.dispatch()

    def _hear(self, connection: EngineConnection, load: EngineLoad) -> None:
        self.scheduler.hear(connection.engine, load, connection.count_others(load))
        self._meter.hear(connection.engine, load)
        (self._shared.add if load.others else self._shared.discard)(connection.engine)

    def on_outputs(self, connection: EngineConnection, batch: OutputBatch) -> Pace:
        samples, freed, now, grew = connection.samples, False, time.monotonic(), self.scheduler.grew
        self.batches += bool(batch.sample_ids)
        for segment in batch.segments():
            sample, note = samples[segment.sample_id], segment.note
            if note is not None:
                sample.take_note(note, len(segment.columns))
            sample.columns.extend(segment.columns)
            sample.token_hash = segment.token_hash
            sample.job.num_tokens += (count := len(segment.columns.token_ids))
            assert sample.claim is not None
            grew(sample.claim, count)
            if count:
                clock = sample.clock
                if count == len(sample.columns.token_ids):
                    self.reporter.first_token(now - clock.began)
                clock.first_token_at, clock.last_token_at = clock.first_token_at or now, now
            if sample.run:
                sample.run.note(sample, True, now)
            if note is not None and "finish" in note:
                del samples[segment.sample_id]
                self._conclude(connection.engine, sample, note)
                freed = True
            elif sample.job._feeds:
                sample.job._grew(sample)
        if (suspect := self._suspects.on_probation.get(connection.engine)) and is_proven(suspect):
            self._suspects.end_probation(connection.engine)
            freed = True
        self._hear(connection, batch.load)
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
        sample.leave_engine(note)
        if error := sample.check_tokens(note):
            self.reporter.count("ledger_findings", int(sample.ledger_index is not None))
            self._finish(sample, "error", error)
        return not error

    def on_failure(self, connection: EngineConnection, error: BaseException) -> None:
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
        self.reporter.count("failovers", len(survivors))
        self._requeue(survivors)
        if suspect is not None and suspect.failovers > self._max_failovers:
            lost = f"{suspect.failovers} engines failed while running sample {suspect.index} of this prompt"
            suspect.request.error = f"{lost}, so the others were stopped too; last {engine}: {cause}"
            self._stop(lambda sample: sample.request is suspect.request, "error", suspect.request.error)

    def _disconnect(self, connection: EngineConnection) -> list[Sample]:
        """Returns the connection's samples whose tokens match their hashes."""
        del self.connections[connection.engine]
        self.scheduler.hear(connection.engine, None)
        self._meter.hear(connection.engine, None)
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
                self._meter.begin_wait(sample.clock)
                assert sample.claim is not None
                if sample.run:
                    sample.run.note(sample, False, time.monotonic())
                # Probation would tell nothing of a sample that had run well on the engine it has just left.
                if sample.failovers >= max(self._max_failovers, 1) and not is_proven(sample):
                    self.scheduler.release(sample.claim)
                    self._suspects.add(sample)
                else:
                    self.scheduler.ask_again(sample.claim)

    def _stop(self, chosen: Callable[[Sample], bool], reason: FinishReason, error: str | None = None) -> None:
        """End the chosen samples. Those on engines come back through `_requeue`, which must know why."""
        self._finish_waiting(chosen, reason, error)
        for connection in self.connections.values():
            connection.cancel(chosen)

    def _fail_waiting(self, error: str) -> None:
        """Runs that have not begun do so now, and learn the cause from their first turn."""
        self._finish_waiting(lambda _: True, "error", error)
        _begin(self.scheduler.take(lambda _: True))

    def _finish_waiting(
        self, chosen: Callable[[Sample], bool], reason: FinishReason, error: str | None
    ) -> None:
        """End the waiting samples that `chosen` picks. It must treat all samples of a prompt alike."""
        queued = self.scheduler.take(lambda claim: claim.has_turn and chosen(claim.owner))
        for claim in queued:
            self._meter.end_wait(claim.owner.clock, claim.owner.clock.engine)
        ended = [self._suspects.take(chosen), *self._gate.take(chosen), [claim.owner for claim in queued]]
        for group in ended:
            self.backlog -= len(group)
            for sample in group:
                self._finish(sample, reason, error)

    def _finish(self, sample: Sample, reason: FinishReason, error: str | None = None) -> None:
        trajectory = sample.trajectory(self._codec, reason, error)
        if sample.claim:
            sample.claim.owner = None
        if sample.run:
            sample.run.note(sample, None, time.monotonic())
            self._meter.end_turn(sample.run)
        if sample.run and sample.context:
            sample.run.end_turn(sample.context, sample.request, len(sample.columns), self.scheduler)
        elif sample.claim:
            self.scheduler.end(sample.claim, is_whole=reason in ("stop", "length"))
        self.reporter.turn_ended(trajectory)
        self._on_finish()
        sample.job._put(sample.slot, trajectory)


def _begin(claims: Iterable[Claim]) -> None:
    for claim in claims:
        begin, claim.owner = claim.owner, None
        begin()


def _chunks(request: PromptRequest) -> Chunks:
    return chunks_of(
        request.prompt_ids, (request.sampling.adapter, *(image.data for image in request.images))
    )

"""vLLM's schedulers, with the ledger, the guards and the notes.

The decisions live in the modules beside this one. This file only ties them to vLLM's hooks, and
overrides nothing that vLLM calls for every token of an ordinary request.
"""

from __future__ import annotations

import copy
import time
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import Request, RequestStatus

from scheduler_ext import core_calls, notes, preemption
from scheduler_ext.caches import CacheSalt, SharedPixels, has_stale_kv
from scheduler_ext.expert_table import RoutingTable
from scheduler_ext.grammar import schemas
from scheduler_ext.grammar.guards import GrammarGuards
from scheduler_ext.ledger.accepted_counts import AcceptedCounts
from scheduler_ext.ledger.adapter_versions import AdapterVersions, Versions
from scheduler_ext.ledger.frames import Frames
from scheduler_ext.ledger.steps import Inputs, Ledger, LedgerFinding, LedgerStep
from scheduler_ext.notes import Notes
from scheduler_ext.preemption import Recomputation, cached_tokens
from scheduler_ext.prefills import Loss, Prefills
from scheduler_ext.protocol import (
    COMPUTED,
    CONSTRAINT_BUDGET,
    DRILLS,
    FLAT_LOGPROBS,
    KV_REQUESTS,
    RECEIPT,
    RESUMED_TOKENS,
    ROUTED_BY,
    TIMES,
    TOKEN_HASHES,
    Cause,
    Receipt,
    make_receipt,
)
from scheduler_ext.runs import RunCache, describe_cache
from scheduler_ext.timings import Timings
from scheduler_ext.worker.experts import whole_context_group
from scheduler_ext.worker.inputs import RecordedOutput

logger = init_logger("vllm.rollout")  # vLLM prints only what is logged under its own name


@dataclass
class Totals:
    """The counters that `rollout_stats` reports, beside those of `Prefills`."""

    steps: int = 0
    preemptions: int = 0
    frames_in_flight_at_preemption: int = 0
    frames_discarded: int = 0
    drafts_proposed: int = 0
    drafts_accepted: int = 0
    repairs: int = 0
    ledger_findings: int = 0
    cleared_tokens: int = 0
    nonfinite_logits: int = 0
    faults_fired: int = 0


def _setting(vllm_config: Any, key: str) -> Any:
    extra = vllm_config.additional_config
    return extra.get(key) if isinstance(extra, dict) else None


def _limited(vllm_config: Any, kv_cache_config: Any) -> Any:
    if (requests := _setting(vllm_config, KV_REQUESTS)) is None:
        return kv_cache_config
    each = sum(
        group.max_allocated_blocks_per_request(vllm_config) for group in kv_cache_config.kv_cache_groups
    )
    limited = copy.copy(kv_cache_config)
    limited.num_blocks = min(limited.num_blocks, requests * each + 1)  # one is vLLM's null block
    return limited


def _could_start(request: Request) -> bool:
    if request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
        return request.structured_output_request.grammar is not None
    return request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)


def _count_resumed_tokens(new: Any) -> None:
    """Tell the workers that the end of the prompt is output, as after a preemption, so that penalties count it."""
    params = new.sampling_params
    if params is None or not (params.presence_penalty or params.frequency_penalty):
        return
    resumed = (params.extra_args or {}).get(RESUMED_TOKENS)
    if isinstance(resumed, int) and 0 < resumed < len(new.prompt_token_ids):
        new.prompt_token_ids, new.sampling_params = new.prompt_token_ids[:-resumed], copy.copy(params)
        new.sampling_params.max_tokens += resumed
        new.sampling_params.min_tokens += resumed if params.min_tokens else 0


class RolloutScheduler(Scheduler):
    """vLLM's `Scheduler`, under the ledger and the guards.

    For engines with async scheduling off. `RolloutAsyncScheduler` is the one that the service runs.
    """

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> RolloutScheduler:
        if _setting(vllm_config, DRILLS) is True:
            from scheduler_ext.drills.scheduler import with_faults

            return object.__new__(with_faults(cls))
        return object.__new__(cls)

    def __init__(self, vllm_config: Any, kv_cache_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, _limited(vllm_config, kv_cache_config), *args, **kwargs)
        self.totals = Totals()
        self._flat_logprobs = _setting(self.vllm_config, FLAT_LOGPROBS) is True
        self._ledger = Ledger()
        cache = self.vllm_config.cache_config
        self._counts = AcceptedCounts(cache.mamba_block_size if cache.enable_prefix_caching else None)
        self._frames, self._adapters = Frames(), AdapterVersions()
        self._notes, self._timings = Notes(), Timings()
        self._salt, self._pixels = CacheSalt(), SharedPixels()
        self._grammars = GrammarGuards(
            self._count_repair,
            _setting(self.vllm_config, CONSTRAINT_BUDGET) or 0.1,
            self.vllm_config.model_config.get_vocab_size(),
            self.num_spec_tokens,
        )
        self._recomputation = Recomputation()
        self._routing: RoutingTable | None = None
        self._routed_group = whole_context_group(self.kv_cache_config)
        self._findings: dict[str, LedgerFinding] = {}
        self._prefills, groups = Prefills(), self.kv_cache_config.kv_cache_groups
        self.runs = RunCache(self.kv_cache_manager.block_pool, groups)
        # The whole cache, even under `KV_REQUESTS`, whose purpose is that clients overfill it.
        blocks, shape = kv_cache_config.num_blocks - 1, describe_cache(groups, self.vllm_config)
        self.kv_cache_shape = blocks, *shape, bool(cache.enable_prefix_caching)
        self._clearing = False
        self._ended: dict[str, Request] = {}  # since the last step, and still owed a receipt
        self._priorities = Counter[int]()
        core_calls.install()
        schemas.install()

    # What the engine core asks.

    def rollout_stats(self) -> dict[str, float]:
        running, waiting = self.get_request_counts()
        gauges = {"running": running, "waiting": waiting, "kv_usage": float(self.get_kv_cache_usage())}
        gauges["recomputing"] = len(self._recomputation.pending)
        gauges["kv_full"] = int(self.prefill_kv_stopped and waiting > 0)
        return gauges | asdict(self.totals) | self._prefills.counts | self._timings.totals

    def weights_changed(self) -> None:
        if self._frames.in_flight:
            raise RuntimeError("the weight version cannot change while tokens are in flight: pause first")
        self._salt.retire()
        self.runs.weights_changed()
        for request in self.running:
            self._keep_old_kv(request)

    def _keep_old_kv(self, request: Request) -> None:
        self._notes.kept_old_kv(request.request_id, self._frames.next_step)
        computed = min(request.num_computed_tokens, request.num_tokens)
        self._salt.keep(request, request.block_hashes[: computed // self.hash_block_size])

    def adapter_changed(self, name: str, version: int, digest: str, clear_cache: bool) -> int:
        """The workers have a new version for every later step. Returns the tokens that will be computed again."""
        adapters, step = self._adapters, self._frames.next_step
        adapters.switch(name, version, digest)
        self.runs.weights_changed(name, cleared=clear_cache)
        ours = [each for each in self.requests.values() if adapters.names.get(each.request_id) == name]
        for request in ours:
            if request.status in (RequestStatus.RUNNING, RequestStatus.PREEMPTED):
                self._notes.interrupted(request.request_id, step, "pause", recomputed=False)
        running = [
            r for r in ours if r.status == RequestStatus.RUNNING and r.request_id not in adapters.outdated
        ]
        if not clear_cache:
            for request in running:
                self._keep_old_kv(request)
            return 0
        adapters.outdated.update(request.request_id for request in running)
        self._recomputation.begin([request.request_id for request in running])
        self.totals.cleared_tokens += (tokens := cached_tokens(running, self.hash_block_size))
        return tokens

    def adapter_requests(self, name: str) -> list[str]:
        return [request_id for request_id in self.requests if self._adapters.names.get(request_id) == name]

    def adapter_recomputing(self, name: str) -> bool:
        return name in map(self._adapters.names.get, self._recomputation.pending)

    def attach_receipt(self, output: EngineCoreOutput) -> None:
        """Puts the receipt on a final output. One that reports an error ends as an error."""
        receipt = self._receipt(output)
        if receipt["error"] is not None:
            output.finish_reason, output.stop_reason = FinishReason.ERROR, None
        ending = {RECEIPT: receipt, TIMES: list(self._timings.take(output.request_id))}
        output.kv_transfer_params = (output.kv_transfer_params or {}) | ending

    # A request's way in and out.

    def add_request(self, request: Request) -> None:
        self._pixels.share(request)
        if request.lora_request is not None:
            self._adapters.names[request.request_id] = request.lora_request.lora_name
        super().add_request(request)
        self._ledger.open(request.request_id, request._all_token_ids)
        self._timings.add(request.request_id)
        self._priorities[request.priority] += 1

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        compiling = request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        if compiling and not self._grammars.adopt(request):
            return False  # asking vLLM too could start it unguarded, if it has just finished compiling
        return super()._handle_blocked_waiting_request(request)

    def _get_local_prefix_cache_hit(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        if self._follows_old_kv(request):
            found = super()._get_local_prefix_cache_hit(request, *args, **kwargs)
            # One image is never half of one version and half of another.
            places = [feature.mm_position for feature in request.mm_features or ()]
            if found[1] and not any(0 < found[1] - place.offset < place.length for place in places):
                return found
            self.runs.forget(request)
        self._salt.admit(request, self._adapters.version_for(request.request_id))
        return super()._get_local_prefix_cache_hit(request, *args, **kwargs)

    def _follows_old_kv(self, request: Request) -> bool:
        """Whether its run's last turn has left KV from before a sync that kept it. It then gets that turn's hashes."""
        if (last := self.runs.last_turn(request)) is None or not last.lends_old_kv(request):
            return False
        if not has_stale_kv(request):  # or else it has been here before, and found no room
            # A turn that a stop string has cut ran on for a few tokens, which its client never saw.
            known, _ = request.sampling_params.extra_args.get(COMPUTED, (request.num_tokens, False))
            shared = min(last.shared_with(request), known) - self.num_hash_lookahead_tokens
            self._salt.keep(request, last.hashes[: max(shared, 0) // self.hash_block_size])
        return True

    def _note_admission(self, request: Request, cached: int) -> None:
        if has_stale_kv(request):
            self._notes.kept_old_kv(request.request_id, self._frames.next_step, cached)
        extra = request.sampling_params and request.sampling_params.extra_args
        if extra and not request.num_preemptions:
            tokens, failed_over = extra.get(COMPUTED, (0, False))
            cause: Loss = "failover" if failed_over else "eviction"
            if last := self.runs.last_turn(request):
                tokens = max(tokens, last.shared_with(request))
                cause = "sync" if last.is_stale and not has_stale_kv(request) and not failed_over else cause
            self._prefills.lost(request.request_id, tokens, cause, 1 if failed_over else self.block_size)
        self._prefills.admitted(request.request_id, cached, request.num_tokens)
        self._timings.enter(request.request_id, "prefill")

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._ledger.close(request.request_id)
        self._counts.forget(request.request_id)
        self._priorities[request.priority] -= 1
        if not self._priorities[request.priority]:
            del self._priorities[request.priority]
        self._recomputation.pending.discard(request.request_id)
        self._ended[request.request_id] = request
        self._prefills.forget(request.request_id)
        freed = super()._free_request(request, *args, **kwargs)
        if request.status != RequestStatus.FINISHED_ERROR:
            is_cleared = request.request_id in self._adapters.outdated
            self.runs.finished(request, is_stale=is_cleared or has_stale_kv(request), is_cleared=is_cleared)
        return freed

    # Interruptions.

    def set_pause_state(self, pause_state: PauseState) -> None:
        if pause_state == PauseState.PAUSED_ALL and self.pause_state != pause_state:
            for request_id, request in self.requests.items():
                if request.status in (RequestStatus.RUNNING, RequestStatus.PREEMPTED):
                    self._notes.interrupted(request_id, self._frames.next_step, "pause", recomputed=False)
        self._timings.set_paused(pause_state == PauseState.PAUSED_ALL)
        super().set_pause_state(pause_state)

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        if reset_running_requests:
            self.totals.cleared_tokens += cached_tokens(self.running, self.hash_block_size)
            self._recomputation.begin([request.request_id for request in self.running])
        self._clearing = True
        done = super().reset_prefix_cache(reset_running_requests, reset_connector)
        self._clearing = False
        if done:
            self.runs.weights_changed(cleared=True)
        if done and not self.running and (reset_connector or self.connector is None):
            self._salt.cleared()
        return done

    def _preempt_request(self, request: Request, timestamp: float, drop_stale_output: bool = False) -> None:
        request_id, computed = request.request_id, min(request.num_computed_tokens, request.num_tokens)
        is_sync = self._clearing or request_id in self._adapters.outdated
        self._prefills.lost(request_id, computed, "sync" if is_sync else "preemption")
        self._timings.enter(request_id, "cleared" if is_sync else "waiting")
        super()._preempt_request(request, timestamp, drop_stale_output)
        cause: Cause = "pause" if self.pause_state == PauseState.PAUSED_ALL else "preemption"
        self._notes.interrupted(request_id, self._frames.next_step, cause, recomputed=True)
        self.totals.preemptions += 1
        self.totals.frames_in_flight_at_preemption += self._frames.preempt(request_id, drop_stale_output)
        self._guard_stale_count(request)
        if request.spec_token_ids:
            request.spec_token_ids = []
            self._count_repair(request_id, "it kept draft tokens through a preemption")

    def _guard_stale_count(self, request: Request) -> None:
        tokens, discard = self._frames.owed(request.request_id)
        if request.num_stale_output_tokens != tokens or (tokens and request.drop_stale_output != discard):
            request.num_stale_output_tokens, request.drop_stale_output = tokens, discard
            self._count_repair(request.request_id, "its count of stale frames was wrong")

    def _count_repair(self, request_id: str, what: str) -> None:
        self.totals.repairs += 1
        logger.warning("Repaired request %s: %s.", request_id, what)

    def _make_way(self) -> None:
        """Preempt running requests for waiting ones of a higher priority."""
        lowest, cache = max(request.priority for request in self.running), self.kv_cache_manager
        groups = len(self.kv_cache_config.kv_cache_groups)

        def claim(request: Request) -> preemption.RequestBlocks:
            blocks = groups * (request.num_tokens // self.block_size + 1)
            adapter = self._adapters.names.get(request.request_id)
            return preemption.RequestBlocks(
                request.priority, request.arrival_time, blocks, request.request_id, adapter
            )

        waiting = [
            claim(each) for each in self.requests.values() if each.priority < lowest and _could_start(each)
        ]
        if not waiting:
            return
        free = self.max_num_active_reqs - len(self.running), cache.block_pool.get_num_free_blocks()
        slots = self.lora_config.max_loras if self.lora_config else 0
        for request_id in preemption.victims(waiting, list(map(claim, self.running)), *free, slots):
            self._preempt_now(self.requests[request_id])

    def _preempt_now(self, request: Request) -> None:
        self.running.remove(request)
        self._preempt_request(request, time.monotonic(), drop_stale_output=True)

    # A step.

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        # Not at the push itself, when a step may be scheduled and not yet sampled.
        for request_id in [each for each in self._adapters.outdated if each in self.requests]:
            if self.requests[request_id].status == RequestStatus.RUNNING:
                self._preempt_now(self.requests[request_id])
        self._adapters.outdated.clear()
        if len(self._priorities) > 1 and self.running and self.pause_state == PauseState.UNPAUSED:
            self._make_way()
        return super().schedule(*args, **kwargs)

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        super()._update_after_schedule(scheduler_output)
        scheduled = scheduler_output.num_scheduled_tokens
        for new in scheduler_output.scheduled_new_reqs:
            _count_resumed_tokens(new)
            self._note_admission(self.requests[new.req_id], new.num_computed_tokens)
        prefills = self._prefills.scheduled(scheduled)
        self._timings.launch(self._frames.next_step, len(scheduled), prefills, self.prefill_kv_stopped)
        self._frames.launch(scheduled)
        self._adapters.launch()
        self.totals.steps += bool(scheduled)
        self._recomputation.scheduled(scheduled, self._prefills.left)

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> Any:
        if not scheduler_output.has_structured_output_requests:
            return super().get_grammar_bitmask(scheduler_output)
        drafts = scheduler_output.scheduled_spec_decode_tokens
        guarded = (
            self._grammars.by_request.keys()
            & scheduler_output.num_scheduled_tokens.keys()
            & self.requests.keys()
        )
        self._grammars.compute_masks(
            [name for name in guarded if not self.requests[name].is_prefill_chunk], drafts
        )
        with self._grammars.trying(drafts):
            return super().get_grammar_bitmask(scheduler_output)

    def make_spec_decoding_stats(
        self, spec_decoding_stats: Any, num_draft_tokens: int, num_accepted_tokens: int, **kwargs: Any
    ) -> Any:
        self.totals.drafts_proposed += num_draft_tokens
        self.totals.drafts_accepted += num_accepted_tokens
        return super().make_spec_decoding_stats(
            spec_decoding_stats, num_draft_tokens, num_accepted_tokens, **kwargs
        )

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: Any
    ) -> dict[int, EngineCoreOutputs]:
        self._forget_ended()
        for request_id in self._frames.oldest.stale & self.requests.keys():
            self._guard_stale_count(self.requests[request_id])
        flight, adapters = self._frames.land(), self._adapters.land()
        self._timings.land()
        self.totals.frames_discarded += len(flight.discarded)

        scores, overflowed = model_runner_output.logprobs, []
        if scores is not None:
            overflowed = notes.withhold(
                model_runner_output.req_ids, model_runner_output.sampled_token_ids, scores
            )
        for request_id in overflowed:  # vLLM asserts that these come with a token
            model_runner_output.prompt_logprobs_dict.pop(request_id, None)
        scores = scores if self._flat_logprobs else None
        if scores is not None:
            model_runner_output.logprobs = None
        step = self._ledger.begin(model_runner_output.req_ids, model_runner_output.sampled_token_ids)
        token_hashes = details = inputs = None
        if self._routing and scheduler_output.kv_cache_block_copies:
            self._routing.copy_blocks(scheduler_output.kv_cache_block_copies)
        if isinstance(model_runner_output, RecordedOutput) and (inputs := model_runner_output.inputs):
            token_hashes = self._check_inputs(scheduler_output, step, inputs, flight.discarded, adapters)
            details = model_runner_output.details
            if model_runner_output.routing is not None:
                self._note_routing(scheduler_output, step, inputs, *model_runner_output.routing)
        batches = super().update_from_output(scheduler_output, model_runner_output)
        for request_id, finding in self._ledger.check_commits(step, flight.discarded, self._ended):
            self._record(request_id, finding)
        for request_id in overflowed:
            if request_id in self.requests and request_id not in flight.discarded:
                self._record_overflow(self.requests[request_id])
        if self._routing and inputs:
            self._routing.attach((out for batch in batches.values() for out in batch.outputs), step, inputs)
        if self._adapters.names:
            for batch in batches.values():
                self._adapters.annotate(batch.outputs, adapters)
        if self._findings:
            self._end_failed(batches)
        if self._ended or self._notes.pending:
            self._annotate(batches, flight.number)
            self._forget_ended()
        if scores is not None and token_hashes is not None:
            token_hashes.append(notes.packed_logprobs(step, scores))
        for batch in batches.values():
            if scores is not None and token_hashes is None:
                notes.attach(batch.outputs, model_runner_output.req_ids, scores)
            if details is not None:
                notes.attach_details(batch.outputs, details)
            if token_hashes is not None and batch.outputs:
                first = batch.outputs[0]
                first.kv_transfer_params = (first.kv_transfer_params or {}) | {TOKEN_HASHES: token_hashes}
        return batches

    def _check_inputs(
        self,
        scheduler_output: SchedulerOutput,
        step: LedgerStep,
        inputs: Inputs,
        discarded: set[str],
        adapters: Versions,
    ) -> list[Any]:
        """Returns the step's `TOKEN_HASHES` note."""
        for new in scheduler_output.scheduled_new_reqs:
            self._ledger.admitted(new.req_id, new.num_computed_tokens)
            self._counts.forget(new.req_id)
        findings, token_hashes = self._ledger.check_inputs(step, inputs, discarded)
        causes: list[tuple[str, str]] = []
        if inputs.counts is not None:
            causes += self._counts.check(
                step, inputs, discarded | (set(step.request_ids) - self.requests.keys())
            )
        if inputs.adapters is not None:
            causes += self._adapters.mismatches(
                adapters, step.request_ids, inputs.adapters.tolist(), self.requests
            )
        for request_id, cause in causes:
            done = self.requests[request_id].num_output_tokens
            findings.append((request_id, LedgerFinding(f"ledger: before token {done}, {cause}", done)))
        for request_id, finding in findings:
            self._record(request_id, finding)
        return [step.request_ids, (step.ends - step.sizes).tobytes(), token_hashes.tobytes()]

    def _note_routing(
        self, scheduler_output: SchedulerOutput, step: LedgerStep, inputs: Inputs, experts: Any, slots: Any
    ) -> None:
        cache, group = self.kv_cache_config, self._routed_group
        if self._routing is None:
            count = self.vllm_config.model_config.get_num_experts()
            self._routing = RoutingTable(cache.num_blocks, cache.kv_cache_groups[group].block_size, count)
        admitted = {
            new.req_id: new for new in scheduler_output.scheduled_new_reqs if new.req_id in self.requests
        }
        self._routing.write(experts, slots, step, inputs, admitted)
        for request_id, new in admitted.items():
            # After a preemption, its client may have later rows than those that it named.
            extra = None if self.requests[request_id].num_preemptions else new.sampling_params.extra_args
            known = extra and extra.get(ROUTED_BY)
            self._routing.admitted(request_id, new.block_ids[group], new.num_computed_tokens, known)

    def _record(self, request_id: str, finding: LedgerFinding) -> None:
        if request_id not in self._findings:
            self._findings[request_id] = finding
            self.totals.ledger_findings += 1
            logger.error("Request %s failed: %s.", request_id, finding.error)

    def _record_overflow(self, request: Request) -> None:
        position, guard = request.num_output_tokens, self._grammars.by_request.get(request.request_id)
        if guard is not None and guard.allows_nothing():
            # The mask made the logits so, and not the model.
            cause = (
                "the constraint allows no next token; a token in stop_token_ids is allowed only at its end"
            )
        else:
            cause = notes.NONFINITE_LOGITS
            self.totals.nonfinite_logits += 1
        finding = LedgerFinding(f"at token {position}, {cause}", position, doubts_tokens=False)
        self._findings.setdefault(request.request_id, finding)

    def _runs_on(self, request: Request, finding: LedgerFinding) -> bool:
        """Whether a request that has failed may go on for now. Only a drill says yes."""
        return False

    def _end_failed(self, batches: dict[int, EngineCoreOutputs]) -> None:
        self._salt.retire()  # a failed request's cached blocks may not hold the tokens that name them
        self.runs.weights_changed(cleared=True)
        failed = [
            request_id
            for request_id, finding in self._findings.items()
            if request_id in self.requests and not self._runs_on(self.requests[request_id], finding)
        ]
        for request in self.finish_requests(failed, RequestStatus.FINISHED_ERROR):
            batch = batches.setdefault(request.client_index, EngineCoreOutputs())
            last = next((output for output in batch.outputs if output.request_id == request.request_id), None)
            if last is None:
                last = EngineCoreOutput(request.request_id, [])
                notes.append_output(batch, last)
            last.finish_reason = FinishReason.ERROR

    def _annotate(self, batches: dict[int, EngineCoreOutputs], step: int) -> None:
        pending = self._notes.pending
        for batch in batches.values():
            for output in batch.outputs:
                if output.finish_reason is not None:
                    emitted = len(output.new_token_ids)
                    self.attach_receipt(output)
                    if len(output.new_token_ids) < emitted:
                        notes.repack_logprobs(batch)
                if pending and output.request_id in pending and output.new_token_ids:
                    due = self._notes.take(output.request_id, step) | (output.kv_transfer_params or {})
                    output.kv_transfer_params = due or None

    def _receipt(self, output: EngineCoreOutput) -> Receipt:
        request = self._ended.get(output.request_id)
        tokens = [] if request is None else request._output_token_ids
        finding = self._findings.get(output.request_id)
        if refusal := self._grammars.withhold_refused(output, len(tokens)):
            tokens, finding = tokens[: refusal.position], finding or refusal
        error, index = None, None
        if finding is not None:
            error, index = finding.error, finding.position if finding.doubts_tokens else None
        elif output.finish_reason == FinishReason.ERROR:
            cause = output.error.message if output.error else "vLLM failed the request; see the engine's log"
            error = " ".join(cause.split())
        return make_receipt(tokens, error, index, self._ledger.versions(output.request_id))

    def _forget_ended(self) -> None:
        while self._ended:
            request_id, _ = self._ended.popitem()
            self._ledger.forget(request_id)
            self._notes.forget(request_id)
            self._timings.forget(request_id)
            self._adapters.forget(request_id)
            if self._routing:
                self._routing.forget(request_id)
            self._findings.pop(request_id, None)
            self._grammars.by_request.pop(request_id, None)


class RolloutAsyncScheduler(RolloutScheduler, AsyncScheduler):
    """vLLM's `AsyncScheduler`, under the ledger and the guards."""

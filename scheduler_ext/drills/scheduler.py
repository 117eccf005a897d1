"""Re-creates known faults in the real scheduler, so that the guards can be seen to fire.

Only an engine started for drills loads this module. `_Faults` goes below the guards and directly on
vLLM's scheduler, so the guards meet each fault as they would meet it in vLLM itself.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.request import Request, RequestStatus

from scheduler_ext import patches
from scheduler_ext.drills import worker
from scheduler_ext.ledger.steps import LedgerFinding
from scheduler_ext.protocol import ALL, FAULTS
from scheduler_ext.worker.inputs import counts_drafts

RUN_ON = 8
"""How many tokens a request generates after its injected fault, so that rescoring has something to find."""


def with_faults(guarded: type) -> type:
    return type(f"Drilled{guarded.__name__}", (guarded, _Faults), {"_runs_on": _Faults._runs_on})


class _Faults(Scheduler):
    """vLLM's scheduler, with faults that `arm` turns on. A request that a fault hits is a victim."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.victims: dict[str, int] = {}
        self.resets_left = 0
        self._armed: str | None = None
        self._max_victims = 0
        self._to_drop: set[str] = set()
        self._running_on: set[str] = set()
        self._races = counts_drafts(self.vllm_config)

    def arm(self, name: str | None, victims: int, core: Any) -> None:
        if name is not None:
            if name not in FAULTS:
                raise ValueError(f"unknown fault {name!r}: choose from {', '.join(FAULTS)}")
            if FAULTS[name].needs_speculation and not self.num_spec_tokens:
                raise ValueError(f"{name} needs an engine with speculation")
            if FAULTS[name].needs_async and not self.scheduler_config.async_scheduling:
                raise ValueError(f"{name} needs an engine with async scheduling")
            self.victims = {}
        if self._armed == "accepted-count-race" and self._races:
            core.collective_rpc(worker.race, args=([], 0))
        self._armed, self._max_victims, self._core = name, victims, core
        self._to_drop.clear()
        if name == "early-stamp":
            patches.ATTACH_VERSION.apply(partial(self._stamp_early, core.get_weight_version()), core)

    def _fires(self, name: str, request: Request) -> bool:
        """Return whether fault `name` hits this request, and record it. It must be armed and under its limit."""
        if (
            self._armed != name
            or request.request_id in self.victims
            or len(self.victims) >= self._max_victims != ALL
        ):
            return False
        self.victims[request.request_id] = request.num_output_tokens
        self.totals.faults_fired += 1
        return True

    def _has_room(self, request: Request) -> bool:
        """Whether the request is decoding, and far enough from its length limit to show a fault."""
        room = min(request.max_tokens - request.num_output_tokens, self.max_model_len - request.num_tokens)
        return request.num_output_tokens > 0 and room > RUN_ON + 4 * (1 + self.num_spec_tokens)

    # first-token-drop

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        if reset_running_requests and self._armed == "first-token-drop":
            self._to_drop = {request.request_id for request in self.running if self._has_room(request)}
        return super().reset_prefix_cache(reset_running_requests, reset_connector)

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        if request.request_id in self._to_drop:
            self._to_drop.remove(request.request_id)
            if self._fires("first-token-drop", request):
                self._running_on.add(request.request_id)
                return [], False
        return super()._update_request_with_output(request, new_token_ids, is_stale)

    def _runs_on(self, request: Request, finding: LedgerFinding) -> bool:
        if self._armed == "accepted-count-race" and self._races:
            self._aim_race()  # to hear of this step's victims
            if self._max_victims == ALL:
                return True
        if request.request_id in self._running_on and request.num_output_tokens < finding.position + RUN_ON:
            return True
        self._running_on.discard(request.request_id)
        return False

    # stale-count-overwrite and stale-drafts

    def _preempt_request(self, request: Request, timestamp: float, drop_stale_output: bool = False) -> None:
        earlier_count, drafts = request.num_stale_output_tokens, request.spec_token_ids
        super()._preempt_request(request, timestamp, drop_stale_output)
        if earlier_count and self._fires("stale-count-overwrite", request):
            request.num_stale_output_tokens -= earlier_count
        if drafts and self._fires("stale-drafts", request):
            request.spec_token_ids = drafts

    # grammar-rollback

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        compiling = request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        ready = super()._handle_blocked_waiting_request(request)
        if compiling and ready:
            grammar = request.structured_output_request.grammar.inner
            patches.ROLL_BACK_GRAMMAR.apply(
                partial(self._rollback, request, grammar, grammar.rollback), grammar
            )
        return ready

    def _rollback(self, request: Request, grammar: Any, rollback: Callable[[int], None], count: int) -> None:
        ended = grammar._is_terminated
        rollback(count)
        if ended and self._fires("grammar-rollback", request):  # a draft had ended it
            grammar._is_terminated = True

    # early-stamp

    def _stamp_early(self, version: str, batches: dict[int, EngineCoreOutputs]) -> None:
        """Stands in for the core's stamping until the version really changes. Every request is a victim."""
        type(self._core)._attach_weight_version(self._core, batches)
        if self._armed == "early-stamp" and self._core.get_weight_version() == version:
            for batch in batches.values():
                batch.weight_version = str(int(version) + 1 if version.isdecimal() else 1)
                self.totals.faults_fired += bool(batch.outputs)

    # accepted-count-race, and the resets that `rollout_preempt` asks for

    def _aim_race(self) -> None:
        spared = [
            each for each in self.running if each.request_id not in self.victims and self._has_room(each)
        ]
        targets = None if self._max_victims == ALL else [each.request_id for each in spared]
        hit, *_ = self._core.collective_rpc(
            worker.race, args=(targets, self._max_victims - len(self.victims))
        )
        for request_id in hit:
            if request_id in self.requests and self._fires("accepted-count-race", self.requests[request_id]):
                self._running_on.add(request_id)
                self._salt.retire()

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        if self._armed == "accepted-count-race" and self._races:
            self._aim_race()
        elif self._armed == "accepted-count-race":
            for request_id in output.scheduled_cached_reqs.req_ids:
                request = self.requests[request_id]
                decoding = request.num_computed_tokens - output.num_scheduled_tokens[request_id]
                if (
                    decoding >= request.num_tokens - 1
                    and self._has_room(request)
                    and self._fires("accepted-count-race", request)
                ):
                    self._core.collective_rpc(worker.corrupt_last_token, args=(request_id,))
                    self._running_on.add(request_id)
                    self._salt.retire()  # keeps the victim's blocks from other requests
        if self.resets_left > 0 and output.num_scheduled_tokens:
            self.resets_left -= 1
            self.reset_prefix_cache(reset_running_requests=True)
        return output

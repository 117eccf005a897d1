"""Puts a `GrammarGuard` on each request's grammar, and acts on its verdicts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.request import Request
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from scheduler_ext.grammar.budget import Budgets, longest_call_s
from scheduler_ext.grammar.guard import GrammarGuard
from scheduler_ext.grammar.masks import MaskComputer, threads_for
from scheduler_ext.ledger.steps import LedgerFinding
from scheduler_ext.protocol import RESUMED_TOKENS

StructuredOutputGrammar.register(GrammarGuard)


class GrammarGuards:
    """The guards of one scheduler's constrained requests."""

    def __init__(
        self,
        on_repair: Callable[[str, str], None],
        seconds_per_token: float,
        vocab_size: int,
        most_drafts: int,
    ) -> None:
        self.by_request: dict[str, GrammarGuard] = {}
        self._on_repair, self._mask_shape = on_repair, (1 + most_drafts, (vocab_size + 31) // 32)
        self._budgets = Budgets(seconds_per_token)
        self._computer = MaskComputer(longest_call_s(seconds_per_token, most_drafts))

    def adopt(self, request: Request) -> bool:
        """Guards a compiled grammar and moves it past any resumed tokens. False while it is compiling."""
        holder = request.structured_output_request
        grammar = holder.grammar
        if grammar is None or isinstance(grammar, Exception):
            return grammar is not None
        budget, masks = (
            self._budgets.of(holder.structured_output_key),
            torch.empty(self._mask_shape, dtype=torch.int32, device="cpu"),
        )
        guard = GrammarGuard(grammar, request.request_id, self._on_repair, budget, masks)
        count = (request.sampling_params.extra_args or {}).get(RESUMED_TOKENS, 0)
        length = request.num_prompt_tokens
        # An exception in the grammar's place is how vLLM fails one request.
        if not isinstance(count, int) or not 0 <= count <= length:
            holder.grammar = ValueError(f"{RESUMED_TOKENS} is {count!r}, and the prompt has {length} tokens")
        elif count and not guard.accept_tokens(request.request_id, list(request.all_token_ids[-count:])):
            holder.grammar = ValueError(f"at resumed token {count - guard.refused}, {guard.error}")
        else:
            holder.grammar = self.by_request[request.request_id] = guard
        return True

    def compute_masks(self, request_ids: Iterable[str], drafts: Mapping[str, Sequence[int]]) -> None:
        """Compute the masks of the requests that sample in this step, each within its constraint's budget."""
        jobs = [(self.by_request[name], drafts.get(name, ())) for name in request_ids]
        self._budgets.step.begin(sum(1 + len(tokens) for _, tokens in jobs), threads_for(len(jobs)))
        with self.trying(drafts):
            self._computer.compute(jobs)

    @contextmanager
    def trying(self, drafts: Mapping[str, object]) -> Iterator[None]:
        """Whatever happens inside leaves the grammars of the requests with `drafts` as they were."""
        guards = [self.by_request[request_id] for request_id in self.by_request.keys() & drafts.keys()]
        for guard in guards:
            guard.begin_trial()
        yield
        for guard in guards:
            guard.end_trial()

    def withhold_refused(self, output: EngineCoreOutput, committed: int) -> LedgerFinding | None:
        """vLLM ends a request whose grammar refuses a token, yet emits the token. This takes it out."""
        guard = self.by_request.get(output.request_id)
        if guard is None or guard.error is None:
            return None
        keep = max(len(output.new_token_ids) - guard.refused, 0)
        output.new_token_ids = output.new_token_ids[:keep]
        if guard.out_of_time:
            self._budgets.ban(guard.budget)
        position = committed - guard.refused
        return LedgerFinding(
            f"at token {position}, {guard.error}", position, doubts_tokens=not guard.out_of_time
        )

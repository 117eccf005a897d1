"""Stands between vLLM and each request's grammar.

Nothing that the grammar raises reaches the engine. Once the guard has an `error` it refuses the next
commit, which is how vLLM learns to end that request alone.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.request import Request
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from scheduler_ext.grammar.budget import Budget, Budgets, longest_call_s, too_slow
from scheduler_ext.grammar.masks import MaskComputer, threads_for
from scheduler_ext.ledger.steps import LedgerFinding
from scheduler_ext.protocol import RESUMED_TOKENS

T = TypeVar("T")


class GrammarGuard:
    """Has the methods of vLLM's `StructuredOutputGrammar`.

    `masks` is a bitmask of the request's own, with a row for its next token and one after each draft token.
    """

    def __init__(
        self, inner: Any, request_id: str, on_repair: Callable[[str, str], None], budget: Budget, masks: Any
    ) -> None:
        self.inner, self.budget = inner, budget
        self.out_of_time = False
        self.error: str | None = None
        self.refused = 0
        """How many tokens at the end of the last commit must not be delivered."""
        self._request_id = request_id
        self._on_repair = on_repair
        self._history: list[int] = []
        self._trying = False
        self._before_trial: object = None
        self._masks, self._rows = masks, np.asarray(masks)
        self._masks_ready = self._drafts_accepted = 0

    def compute_masks(self, drafts: Sequence[int]) -> None:
        """Compute this step's masks, for `fill_bitmask` to copy. Call it during a trial, from any thread."""
        ready = accepted = 0
        while self.error is None and not self.is_terminated():
            self._timed(self.inner.fill_bitmask, None, self._masks, ready, tokens=1)
            ready += 1
            draft = drafts[accepted] if accepted < len(drafts) else -1  # vLLM pads drafts with -1
            if draft < 0 or not self._timed(self.inner.accept_tokens, False, self._request_id, [draft]):
                break
            accepted += 1
        if accepted:
            self._safely(self.inner.rollback, None, accepted)
        self._masks_ready = ready

    def allows_nothing(self) -> bool:
        """Whether the grammar is at a dead end, where every token is masked."""
        self._masks_ready = 0
        self._safely(self.inner.fill_bitmask, None, self._masks, 0)
        return self.error is None and not self._rows[0].any()

    def run_out_of_time(self) -> None:
        """Fail this request, and each other one with its constraint at that one's next token."""
        self.budget.spent = True
        if self.error is None:
            self.error, self.out_of_time = too_slow(self.budget.seconds_per_token), True

    def begin_trial(self) -> None:
        """Until `end_trial`, accepted tokens are drafts."""
        self._trying, self._drafts_accepted = True, 0
        self._before_trial = self._safely(self._state, None)

    def end_trial(self) -> None:
        """If the drafts left a trace, rebuilds the grammar from the committed tokens."""
        self._trying = False
        if self._safely(self._state, None) == self._before_trial or self.error:
            return
        if self._safely(self._replay, False) and self._safely(self._state, None) == self._before_trial:
            self._on_repair(self._request_id, "trying drafts changed its grammar's state")
        elif self.error is None:
            self.error = "trying drafts changed the grammar's state, and it could not be restored"

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        # A token's allowance comes with its mask. Only the tokens from before a failover come without one.
        accepted = self._timed(self.inner.accept_tokens, False, request_id, tokens, tokens=len(tokens) - 1)
        if self._trying:
            self._drafts_accepted += len(tokens) if accepted else 0
            return accepted
        self._masks_ready = self._drafts_accepted = 0
        if accepted:
            self._history += tokens
            return True
        good = min(len(self._safely(self.inner.validate_tokens, [], tokens)), len(tokens) - 1)
        self.refused = len(tokens) - good
        self.error = self.error or f"the grammar refused token id {tokens[good]}"
        return False

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        self.begin_trial()
        valid: list[int] = self._timed(self.inner.validate_tokens, [], tokens)
        self.end_trial()
        return valid

    def rollback(self, num_tokens: int) -> None:
        self._drafts_accepted -= num_tokens
        self._safely(self.inner.rollback, None, num_tokens)

    def fill_bitmask(self, bitmask: Any, index: int) -> None:
        if 0 <= self._drafts_accepted < self._masks_ready:
            np.asarray(bitmask)[index] = self._rows[self._drafts_accepted]
        else:
            self._safely(self.inner.fill_bitmask, None, bitmask, index)
        if self.error:
            bitmask[index] = -1  # any token will do, as it will be refused; an empty row would give NaN

    def is_terminated(self) -> bool:
        return self._safely(self.inner.is_terminated, False)

    def reset(self) -> None:
        self._history.clear()
        self._masks_ready = 0
        self._safely(self.inner.reset, None)

    def _state(self) -> object:
        """What can be read in constant time. Backends other than xgrammar show only the first part."""
        matcher = getattr(self.inner, "matcher", None)
        return (
            self.inner.is_terminated(),
            getattr(self.inner, "num_processed_tokens", None),
            matcher is not None and matcher.is_terminated(),
        )

    def _replay(self) -> bool:
        self.inner.reset()
        return self.inner.accept_tokens(self._request_id, self._history)

    def _timed(self, call: Callable[..., T], fallback: T, *args: Any, tokens: int = 0) -> T:
        """Charge the call's CPU time to the budget, which grows by the allowance of `tokens`."""
        if self.budget.spent:
            self.run_out_of_time()
        began = time.thread_time()
        result = self._safely(call, fallback, *args)
        self.budget.charge(time.thread_time() - began, tokens)
        return result

    def _safely(self, call: Callable[..., T], fallback: T, *args: Any) -> T:
        if self.error is None:
            try:
                return call(*args)
            except Exception as error:  # noqa: BLE001 - whatever it is, it belongs to this request
                self.error = (
                    self.error
                    or f"the grammar failed: {type(error).__name__}: {' '.join(str(error).split())}"
                )
        return fallback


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

"""Stands between vLLM and one request's grammar.

Nothing that the grammar raises reaches the engine. Once the guard has an `error` it refuses the next
commit, which is how vLLM learns to end that request alone.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from scheduler_ext.grammar.budget import Budget, too_slow

T = TypeVar("T")


class GrammarGuard:
    """A wrapper around one request's grammar.

    Has the methods of vLLM's `StructuredOutputGrammar`.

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

"""Stands between vLLM and one request's grammar.

Nothing that the grammar raises reaches the engine. Once the guard has an `error` it refuses the next
commit, which is how vLLM learns to end that request alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class GrammarGuard:
    """Has the methods of vLLM's `StructuredOutputGrammar`."""

    def __init__(self, inner: Any, request_id: str, on_repair: Callable[[str, str], None]) -> None:
        self.inner = inner
        self.error: str | None = None
        self.refused = 0
        """How many tokens at the end of the last commit must not be delivered."""
        self._request_id = request_id
        self._on_repair = on_repair
        self._history: list[int] = []
        self._trying = False
        self._before_trial: object = None

    def begin_trial(self) -> None:
        """Until `end_trial`, accepted tokens are drafts."""
        self._trying = True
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
        accepted = self._safely(self.inner.accept_tokens, False, request_id, tokens)
        if self._trying:
            return accepted
        if accepted:
            self._history += tokens
            return True
        good = min(len(self._safely(self.inner.validate_tokens, [], tokens)), len(tokens) - 1)
        self.refused = len(tokens) - good
        self.error = self.error or f"the grammar refused token id {tokens[good]}"
        return False

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        self.begin_trial()
        valid: list[int] = self._safely(self.inner.validate_tokens, [], tokens)
        self.end_trial()
        return valid

    def rollback(self, num_tokens: int) -> None:
        self._safely(self.inner.rollback, None, num_tokens)

    def fill_bitmask(self, bitmask: Any, index: int) -> None:
        self._safely(self.inner.fill_bitmask, None, bitmask, index)
        if self.error:
            bitmask[index] = -1  # any token will do, as it will be refused; an empty row would give NaN

    def is_terminated(self) -> bool:
        return self._safely(self.inner.is_terminated, False)

    def reset(self) -> None:
        self._history.clear()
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

    def _safely(self, call: Callable[..., T], fallback: T, *args: Any) -> T:
        if self.error is None:
            try:
                return call(*args)
            except Exception as error:  # noqa: BLE001 - whatever it is, it belongs to this request
                self.error = f"the grammar failed: {type(error).__name__}: {' '.join(str(error).split())}"
        return fallback

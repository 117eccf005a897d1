"""Finds the samples of the request that a client repeats. Pure."""

from __future__ import annotations

from typing import Any, Generic, Protocol, TypeVar

from rollout.gateway.prompts import PlacedPrompt
from rollout.prompts.codec import PromptRequest
from rollout.sampling import Sampling

_MOST_SENT = 16


class Samples(Protocol):
    """What this needs of `Choices`."""

    placement: PlacedPrompt
    sampling: Sampling
    attempts: list[Any]
    began_at: float
    sent_at: float | None

    @property
    def is_sound(self) -> bool: ...

    def give_up(self) -> None: ...


S = TypeVar("S", bound=Samples)


class Retries(Generic[S]):
    """The samples that a retry in one session may get. Only the server's thread uses it."""

    def __init__(self) -> None:
        self._kept: list[S] = []

    def add(self, choices: S) -> None:
        sent = [each for each in self._kept if each.sent_at is not None]
        self._kept = [each for each in (*self._kept, choices) if each not in sent[:-_MOST_SENT]]

    def find(self, placement: PlacedPrompt, request: PromptRequest, is_retry: bool) -> S | None:
        """The samples of the request that this one repeats. `is_retry` says that its client got no answer to that.

        Without it only samples that nobody got will do, since an agent may want a second reply to the same prompt.
        """
        self._forget_passed(placement)
        same = [
            each
            for each in self._kept
            if each.placement.place == placement.place
            and each.sampling == request.sampling
            and each.placement.ids == placement.ids
        ]
        unsent = [each for each in same if each.sent_at is None]
        if abandoned := [each for each in unsent if not each.attempts]:
            return abandoned[0]
        if not is_retry or not same:
            return None
        # A proxy may hold on to a request, or lose its reply. Of several at once, it is not known which.
        *earlier, last = same
        return None if any((each.sent_at or last.began_at) >= last.began_at for each in earlier) else last

    def _forget_passed(self, placement: PlacedPrompt) -> None:
        """The conversation has gone on from those places, so no retry will come."""
        passed, kept = set(placement.passed) - {placement.place}, []
        for each in self._kept:
            if each.is_sound and (each.attempts or each.placement.place not in passed):
                kept.append(each)
            elif not each.attempts:
                each.give_up()
        self._kept = kept

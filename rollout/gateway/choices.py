"""The samples of one prompt, which outlive their HTTP request so that a retry can have them."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from dataclasses import replace

from rollout.client.job import Job
from rollout.client.loop import ClientLoop
from rollout.client.tree import Node, failed
from rollout.gateway.errors import HttpError
from rollout.gateway.prompts import PlacedPrompt
from rollout.gateway.request_log import Attempt
from rollout.gateway.session import Session
from rollout.prompts.chat import Message
from rollout.prompts.codec import PromptRequest
from rollout.types import FinishReason, Trajectory

_RETRY_WAIT_S = 90.0
"""How long samples go on after their client has gone. OpenHands waits up to 64 s before it asks again."""


class Choices:
    """The samples of one prompt. In a session each is recorded once, even if nobody waits for it any more."""

    def __init__(
        self, loop: ClientLoop, session: Session | None, placement: PlacedPrompt, request: PromptRequest
    ) -> None:
        self.requests = session._requests_for(placement, request) if session else [request]
        for each in self.requests:
            each.needs_text = False
        self.job: Job = loop.submit(self.requests, wait=False, run=session._claims if session else None)
        self.placement, self.sampling = placement, request.sampling
        self.attempts: list[Attempt | None] = []
        """The requests that wait for it."""
        self.began_at = time.monotonic()
        self.sent_at: float | None = None
        """When a request that had some of its tokens ended."""
        self._session = session
        self._nodes: dict[int, Node | None] = {}
        self._discarded: tuple[FinishReason, str | None] | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._lock = threading.Lock()
        if session:
            session._began(self.job)

    @property
    def is_sound(self) -> bool:
        return self._discarded is None and not any(map(failed, self.job.result() if self.job.done() else ()))

    def record(self, choice: int, turn: Trajectory) -> None:
        """Raises `HttpError` if its session has no room for it."""
        with self._lock:
            if self._session and choice not in self._nodes:
                if self._discarded and not failed(turn):
                    turn = replace(turn, finish_reason=self._discarded[0], error=self._discarded[1])
                is_first = not any(self._nodes.values())
                number = self.requests[choice].turn
                self._nodes[choice] = self._session._add(self.placement, turn, number, is_first)

    def discard(self, reason: FinishReason, error: str | None = None) -> None:
        """The agent gets no whole reply, so even the samples that ended well are recorded as failed."""
        with self._lock:
            self._discarded = self._discarded or (reason, error)
            if self._session:
                for node in filter(None, self._nodes.values()):
                    self._session._discard(node, *self._discarded)

    def said(self, choice: int, messages: list[Message]) -> None:
        if self._session and (node := self._nodes.get(choice)):
            self._session._said(self.placement, node, messages)

    def join(self, attempt: Attempt | None) -> None:
        self.attempts.append(attempt)
        if self._expiry:
            self._expiry.cancel()

    def leave(self, attempt: Attempt | None, was_answered: bool) -> None:
        """A client that hangs up on tokens has had enough of them. One that got none may ask again."""
        self.attempts.remove(attempt)
        if was_answered:
            self.sent_at = time.monotonic()
        if self.attempts:
            return
        if self._session and not self._session._closed and self.sent_at is None and not self._discarded:
            self._expiry = asyncio.get_running_loop().call_later(_RETRY_WAIT_S, self.give_up)
        else:
            self.give_up()

    def give_up(self) -> None:
        """Cancel what is still being sampled, and record what the agent never got as aborted."""
        if self._expiry:
            self._expiry.cancel()
        if self.sent_at is None:
            self.discard("aborted")
        if self._session is None:
            self.job.cancel()
        elif len(self._nodes) < len(self.job):
            self._discarded = self._discarded or ("aborted", None)
            self.job._when_done(self._record_the_rest)
            self.job.cancel()

    def _record_the_rest(self) -> None:
        with contextlib.suppress(HttpError):
            for choice, turn in enumerate(self.job.result()):
                self.record(choice, turn)

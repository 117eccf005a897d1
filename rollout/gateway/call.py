"""One HTTP request, as the parts below vLLM's handlers see it."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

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


class Choices:
    """The samples of one prompt. In a session each is recorded once, even if nobody waits for it any more."""

    def __init__(
        self, loop: ClientLoop, session: Session | None, placement: PlacedPrompt, request: PromptRequest
    ) -> None:
        self.requests = session._requests_for(placement, request) if session else [request]
        for each in self.requests:
            each.needs_text = False
        self.job: Job = loop.submit(self.requests, wait=False, run=session._claims if session else None)
        self._session, self._placement = session, placement
        self._nodes: dict[int, Node | None] = {}
        self._discarded: tuple[FinishReason, str | None] | None = None
        self._lock = threading.Lock()
        if session:
            session._began(self.job)

    def record(self, choice: int, turn: Trajectory) -> None:
        with self._lock:
            if self._session and choice not in self._nodes:
                if self._discarded and not failed(turn):
                    turn = replace(turn, finish_reason=self._discarded[0], error=self._discarded[1])
                is_first = not any(self._nodes.values())
                number = self.requests[choice].turn
                self._nodes[choice] = self._session._add(self._placement, turn, number, is_first)

    def discard(self, reason: FinishReason, error: str | None = None) -> None:
        """The agent gets no whole reply, so even the samples that ended well are recorded as failed."""
        with self._lock:
            self._discarded = self._discarded or (reason, error)
            if self._session:
                for node in filter(None, self._nodes.values()):
                    self._session._discard(node, *self._discarded)

    def said(self, choice: int, messages: list[Message]) -> None:
        if self._session and (node := self._nodes.get(choice)):
            self._session._said(self._placement, node, messages)

    def close(self) -> None:
        self.job.cancel()
        self.job._when_done(self._settle)

    def _settle(self) -> None:
        if self._session:
            for choice, turn in enumerate(self.job.result()):
                self.record(choice, turn)
            self._session._finished(self.job)


@dataclass(eq=False)
class Call:
    """vLLM's handlers pass nothing of a request on to an engine, so this travels in `current`."""

    session: Session | None
    body: dict[str, Any]
    is_large: bool = False
    only_counts: bool = False
    """It asks for the length of its prompt, and samples nothing."""
    choices: list[Choices] = field(default_factory=list)
    has_output: bool = False
    """An engine has answered, so the request itself is good."""
    refusal: HttpError | None = None
    """Why it failed. vLLM's streams would keep only that it did."""
    on_response: Callable[[Any], None] | None = None
    on_sample: Callable[[Trajectory], None] | None = None
    """For each sample that ends well, before it is in a reply."""
    on_close: Callable[[], None] | None = None
    _attempt: Attempt | None = None
    """Its entry in its session's log."""
    _is_answered: bool = False

    def begin(self, route: str, data: bytes | bytearray) -> None:
        if self.session:
            self._attempt = self.session._log.begin(route.encode() + xxhash.xxh3_128_digest(data))

    def samples(self, placement: PlacedPrompt, adapter: str | None) -> None:
        """A retry has this prompt and model too, although its body may differ, as when it is not streamed."""
        if self._attempt:
            self._attempt.keys.add(placement.place + placement.setting + (adapter or "").encode())

    def answered(self) -> None:
        """The reply, or its first event, is about to go out."""
        self._is_answered = True
        if self.session and self._attempt:
            self.session._log.answered(self._attempt)

    def fail(self, refusal: HttpError) -> None:
        """Call it before the agent is told, since the agent may then end its run at once."""
        for choices in self.choices:
            choices.discard("error", refusal.message)
        if self.session and self._attempt:
            if refusal.is_fault:
                self.session._log.fail(self._attempt, refusal.message)
            else:
                self.session._log.refused(self._attempt)
            if refusal.code == "context_length_exceeded" and not self.session._tree.turns:
                self.session._has_bad_prompt = True

    def close(self) -> None:
        if self.session and self._attempt:
            self.session._log.abandon(self._attempt)
        for choices in self.choices:
            if not self._is_answered:
                choices.discard("aborted")
            choices.close()
        if self.on_close:
            self.on_close()


current: contextvars.ContextVar[Call] = contextvars.ContextVar("call")

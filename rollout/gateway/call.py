"""One HTTP request, as the parts below vLLM's handlers see it."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rollout.client.job import Job
from rollout.client.loop import ClientLoop
from rollout.client.tree import Node
from rollout.gateway.errors import HttpError
from rollout.gateway.prompts import PlacedPrompt
from rollout.gateway.session import Session
from rollout.prompts.chat import Message
from rollout.prompts.codec import PromptRequest
from rollout.types import Trajectory


class Choices:
    """The samples of one prompt. In a session each is recorded once, even if nobody waits for it any more."""

    def __init__(
        self, loop: ClientLoop, session: Session | None, placement: PlacedPrompt, request: PromptRequest
    ) -> None:
        self.requests = session._requests_for(placement, request) if session else [request]
        for each in self.requests:
            each.needs_text = False
        self.job: Job = loop.submit(self.requests, wait=False)
        self._session, self._placement = session, placement
        self._nodes: dict[int, Node | None] = {}
        self._lock = threading.Lock()
        if session:
            session._began(self.job)

    def record(self, choice: int, turn: Trajectory) -> None:
        with self._lock:
            if self._session and choice not in self._nodes:
                is_first = not any(self._nodes.values())
                engine = self.requests[choice].engine
                self._nodes[choice] = self._session._add(self._placement, turn, engine, is_first)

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

    def close(self) -> None:
        for choices in self.choices:
            choices.close()


current: contextvars.ContextVar[Call] = contextvars.ContextVar("call")

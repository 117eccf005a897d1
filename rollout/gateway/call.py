"""One HTTP request, as the parts below vLLM's handlers see it."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import xxhash

from rollout.client.loop import ClientLoop
from rollout.gateway.choices import Choices
from rollout.gateway.errors import HttpError
from rollout.gateway.prompts import PlacedPrompt
from rollout.gateway.request_log import Attempt
from rollout.gateway.rounds import Abridged
from rollout.gateway.session import Session
from rollout.prompts.codec import PromptRequest
from rollout.types import Trajectory


@dataclass(eq=False)
class Call:
    """vLLM's handlers pass nothing of a request on to an engine, so this travels in `current`."""

    session: Session | None
    body: dict[str, Any]
    is_large: bool = False
    is_retry: bool = False
    """Its client says that it has sent it before, and got no answer."""
    only_counts: bool = False
    """It asks for the length of its prompt, and samples nothing."""
    abridged: Abridged | None = None
    """The items that vLLM got in place of the body's."""
    choices: list[Choices] = field(default_factory=list)
    is_sampling: bool = False
    """Its prompt has been accepted, and it waits for the engines."""
    events: list[str] = field(default_factory=list)
    """Those of its stream that wait for an engine's first answer."""
    keep_alive: str = ""
    """What its stream sends when it has nothing else."""
    has_output: bool = False
    """An engine has answered, so the request itself is good."""
    refusal: HttpError | None = None
    """Why it failed. vLLM's streams would keep only that it did."""
    failure: HttpError | None = None
    """What its client is told, once it has failed."""
    on_response: Callable[[Any], None] | None = None
    on_sample: Callable[[Trajectory], None] | None = None
    """For each sample that ends well, before it is in a reply."""
    on_close: Callable[[], None] | None = None
    _attempt: Attempt | None = None
    """Its entry in its session's log."""
    _is_answered: bool = False
    _is_closed: bool = False

    def begin(self, route: str, data: bytes | bytearray) -> None:
        if self.session:
            self._attempt = self.session._log.begin(route.encode() + xxhash.xxh3_128_digest(data))

    def samples(self, placement: PlacedPrompt, adapter: str | None) -> None:
        """A retry has this prompt and model too, although its body may differ, as when it is not streamed."""
        self.is_sampling = True
        if self._attempt:
            self._attempt.keys.add(placement.place + placement.setting + (adapter or "").encode())

    def choose(self, loop: ClientLoop, placement: PlacedPrompt, request: PromptRequest) -> Choices:
        """Begin to sample, or take over the samples of the request that this one repeats."""
        session, choices = self.session, None
        if session and self._attempt:
            # A retry after an error of ours says nothing of the replies that were sent before.
            lost_reply = self.is_retry and not session._log.has_refused(self._attempt)
            choices = session._retries.find(placement, request, lost_reply)
            if choices in self.choices:  # it has this prompt twice
                choices = None
            elif choices:
                for earlier in filter(None, choices.attempts):
                    session._log.forget(earlier)
            elif lost_reply:
                session._lost_reply(placement)
        if choices is None:
            choices = Choices(loop, session, placement, request)
            if session:
                session._retries.add(choices)
        choices.join(self._attempt)
        self.choices.append(choices)
        return choices

    def take_events(self) -> str:
        events, self.events = self.events, []
        return "".join(events)

    def answered(self) -> None:
        """The reply, or its first event, is about to go out."""
        self._is_answered = True
        if self.session and self._attempt:
            self.session._log.answered(self._attempt)

    def fail(self, refusal: HttpError) -> None:
        """Call it before the agent is told, since the agent may then end its run at once."""
        if self._is_closed:  # vLLM's handlers turn their cancellation into an error
            return
        self.failure = refusal
        for choices in self.choices:
            choices.discard("error", refusal.message)
        if self.session and self._attempt:
            if refusal.is_fault:
                self.session._log.fail(self._attempt, refusal.message)
            else:
                self.session._log.forget(self._attempt)
            if refusal.code == "context_length_exceeded" and not self.session._tree.turns:
                self.session._has_bad_prompt = True

    def close(self) -> None:
        self._is_closed = True
        if self.session and self._attempt:
            self.session._log.abandon(self._attempt)
        for choices in self.choices:
            choices.leave(self._attempt, self._is_answered)
        if self.on_close:
            self.on_close()


current: contextvars.ContextVar[Call] = contextvars.ContextVar("call")

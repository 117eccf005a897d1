"""An agent's contexts, each with its claim on KV, and the time that the service has kept it waiting. Pure."""

from __future__ import annotations

import itertools
import math
import secrets
import uuid
from dataclasses import dataclass

from rollout.client.kv_room import Claim
from rollout.client.load_balancing import RunScheduler, Work
from rollout.prompts.codec import PromptRequest

_STALL_S = 1.0
_MOST_CONTEXTS = 16
ranks = itertools.count()
"""Numbers groups in the order in which they begin."""


def new_run_id() -> str:
    return secrets.token_hex(12)


@dataclass(slots=True, eq=False)
class Context:
    """A line of turns, each of which extends the last. An episode has one. A session has one for each subagent."""

    claim: Claim
    turn: int = -1
    """The number of its last turn that has tokens."""
    length: int = 0
    """Up to the end of that turn."""
    engine: str | None = None
    """The one that ran its last turn."""
    computed: int = 0
    """How many tokens of its present turn's prompt have had their KV computed before."""
    has_ended: bool = False


class RunClaims:
    """What the dispatcher keeps of an episode or a session. Once that has asked for room, only its thread uses this."""

    def __init__(self, priority: int, limit: int, patience_s: float = math.inf) -> None:
        """It adds at most `limit` tokens to a prompt. After `patience_s`, a turn goes to an engine with no room."""
        self.priority, self.limit, self.patience_s = priority, limit, patience_s
        self.rank, self.run_id = next(ranks), new_run_id()
        self.work: Work = "agent"
        self.began_at: float | None = -math.inf
        """When a stream started its agent, or None while that waits for room."""
        self.is_closed = False
        self.start_wait = (0.0, 0.0, 0.0)
        """How long it waited before its agent was started, and of that for KV room and in a pause."""
        self.idle_since: float | None = None
        """When its last turn ended, if it has none now."""
        self._contexts: list[Context] = []
        self._turns = itertools.count(1)
        self._went_on = False
        self._turns_out: dict[object, bool] = {}
        """For each turn that it waits for, whether that is on an engine."""
        self._noted_at = self._waited_s = 0.0

    def open(self, scheduler: RunScheduler) -> Context:
        claim = scheduler.new_claim(self.priority, self.rank, self.limit, self.work)
        claim.key = uuid.uuid4().hex
        self._contexts.append(context := Context(claim))
        return context

    def context_for(self, request: PromptRequest, scheduler: RunScheduler) -> Context:
        """Numbers the turn. One that extends no context replaces the latest whose prompt was no longer.

        That is a retry, or a history that the template or the agent has rewritten. A shorter one is a side call.
        """
        request.turn, length = next(self._turns), len(request.prompt_ids)
        free = [each for each in reversed(self._contexts) if not each.claim.has_turn]
        if context := next((each for each in free if each.turn == request.follows), None):
            context.computed = context.length - 1
        elif context := next((each for each in free if each.claim.turn_start <= length), None):
            context.computed = 0
        else:
            if len(self._contexts) >= _MOST_CONTEXTS and free:
                self._end(free[-1], scheduler)
                self._contexts.remove(free[-1])
            context = self.open(scheduler)
        if context.has_ended:
            context.claim.growth.ended(context.claim.bin, -1)
            context.has_ended, self._went_on = False, True
        if context.claim.priority != request.priority:  # a session's request may have its own
            scheduler.release(context.claim)
            context.claim.priority = request.priority
        self._contexts.remove(context)
        self._contexts.append(context)
        return context

    def end_turn(
        self, context: Context, request: PromptRequest, tokens: int, scheduler: RunScheduler
    ) -> None:
        if tokens:
            context.turn, context.length = request.turn, len(request.prompt_ids) + tokens
        scheduler.end_turn(context.claim)
        if self.is_closed:
            scheduler.end(context.claim, is_whole=False)

    def end(self, scheduler: RunScheduler, *, is_sure: bool = True) -> None:
        """Give up its room. If it has once gone on after an end that was not sure, only a sure one counts."""
        self.is_closed |= is_sure
        if is_sure or not self._went_on:
            for context in self._contexts:
                if not context.claim.has_turn:
                    self._end(context, scheduler)

    @staticmethod
    def _end(context: Context, scheduler: RunScheduler) -> None:
        if not context.has_ended:
            context.has_ended, context.claim.owner = context.claim.turns > 0, None
            scheduler.end(context.claim, is_whole=context.has_ended)

    def note(self, turn: object, is_on_engine: bool | None, now: float) -> None:
        """A turn has been queued, sent or given tokens. With None it has ended."""
        self._waited_s, self._noted_at = self.waited_s(now), now
        if is_on_engine is None:
            self._turns_out.pop(turn, None)
        else:
            self._turns_out[turn] = is_on_engine
        self.idle_since = None if self._turns_out else now

    def waited_s(self, now: float) -> float:
        """The time for which a turn waited for room, or got no token for over a second, as in a pause or a failover."""
        return self._waited_s + (now - self._noted_at if self.is_waiting(now) else 0)

    def is_waiting(self, now: float) -> bool:
        return bool(self._turns_out) and (
            now - self._noted_at > _STALL_S or not all(self._turns_out.values())
        )

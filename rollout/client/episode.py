"""A multi-turn sample. It grows in token ids, so nothing that was sampled is ever tokenised again."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Callable, Mapping
from typing import Any

from rollout.client.job import Job
from rollout.client.loop import ClientLoop
from rollout.client.waiting import await_job, wait
from rollout.common.plain import unwrap
from rollout.common.token_set import TokenSet
from rollout.errors import InputError
from rollout.prompts.chat import as_messages, is_chat, is_message
from rollout.prompts.rows import Options, split
from rollout.prompts.turns import continuation
from rollout.protocol.columns import TokenColumns
from rollout.sampling import Sampling
from rollout.types import Prompt, Trajectory, Turn


class Episode:
    """Made by `RolloutClient.episode`. Use one episode from one thread or task at a time."""

    def __init__(
        self,
        loop: ClientLoop,
        prompt: Prompt,
        max_tokens: int | None,
        prompt_index: int,
        sample_index: int,
        options: Options,
    ) -> None:
        if max_tokens is not None and max_tokens < 1:
            raise InputError(f"max_tokens must be at least 1, not {max_tokens}")
        self._loop, self._codec, self._options = loop, loop.service.codec, options
        model, (chat, metadata) = loop.service.codec.model, split(prompt)
        self._sampling = Sampling()
        """For a turn that is given none. A row may have its own."""
        self._template: Mapping[str, Any] = {}
        self._history: list[Any] = [{"role": "user", "content": ""}]
        request = self._codec.prepare(prompt_index, prompt, self._sampling, 0, options)
        if request.error is None:
            request.max_tokens = min(
                max_tokens or model.max_model_len, model.max_model_len - len(request.prompt_ids)
            )
            self._sampling, self._template = (
                request.sampling.model_copy(update={"n": 1}),
                options.for_row(metadata),
            )
            if is_chat(unwrap(chat)):
                # A message that is continued is part of the first reply.
                self._history = as_messages(chat)[
                    : -1 if self._template.get("continue_final_message") else None
                ]
        self._request, self._budget, self._running = request, request.max_tokens, False
        self._engine: str | None = None
        self._seed = random.SystemRandom().getrandbits(63)
        self._unanswered: list[Any] = []
        """The messages observed since the last turn."""
        self._next_history: list[Any] = []
        self._ended = request.error is not None
        self._so_far = Trajectory(
            request.prompt_ids,
            **TokenColumns.empty().to_fields(),
            finish_reason="error" if request.error else "stop",
            error=request.error,
            prompt_index=prompt_index,
            sample_index=sample_index,
            dtype=model.dtype,
            eos_token_ids=model.eos_token_ids,
            sampler=model.sampler,
            metadata=metadata,
            strict_json=True,
        )
        self._columns = TokenColumns.of(self._so_far)

    @property
    def remaining(self) -> int:
        """What is left of the budget, which counts sampled and observed tokens alike."""
        return 0 if self._ended else self._budget - len(self._so_far.token_ids)

    def generate(self, sampling: Sampling | None = None) -> Trajectory:
        """Sample the next turn, and return that turn alone. With no budget left it is empty."""
        sampling = self._begin(sampling)
        try:
            return (
                self._append(wait(self._submit(sampling))[0]) if self.remaining else self._nothing(sampling)
            )
        finally:
            self._running = False

    async def agenerate(self, sampling: Sampling | None = None) -> Trajectory:
        sampling = self._begin(sampling)
        try:
            if not self.remaining:
                return self._nothing(sampling)
            return self._append((await await_job(self._submit, sampling))[0])
        finally:
            self._running = False

    def observe(self, observation: Prompt | Mapping[str, Any]) -> None:
        """Append what the environment says: chat messages, token ids, or bare text.

        Messages come with the template's end of the last turn and its opening of the next. An observation
        that would leave no room for a reply is left out, and ends the episode as `length`.
        """
        if self._running:
            raise InputError("a turn is still generating")
        if self._ended:
            return
        so_far, messages, added = self._so_far, [], list[Any]()
        given, observation = observation, unwrap(observation)
        if isinstance(observation, Mapping) or is_message(observation):
            given = observation = [observation]
        start = len(so_far.token_ids)
        if is_chat(observation):
            if not so_far.turns or (start != so_far.turns[-1].end and not self._unanswered):
                raise InputError("messages must follow a generated turn, or other messages")
            # Messages observed in a row are one reply, with one opening of the next turn.
            start, messages = so_far.turns[-1].end, [*self._unanswered, *as_messages(given)]
            reply = so_far.token_ids[so_far.turns[-1].start : start]
            ids, added = continuation(self._codec, self._history, reply, messages, self._template)
        elif isinstance(observation, str):
            ids = self._codec.encode_text(observation, special_tokens=False)
        else:
            ids = self._codec.encode(observation)
            self._codec.check_ids(ids, "the observation")
        if start + len(ids) >= self._budget:
            self._ended, so_far.finish_reason = True, "length"
            return
        self._unanswered, self._next_history = messages, [*self._history, *added]
        self._columns.truncate(start)
        self._columns.extend(TokenColumns.observed(ids))

    def trajectory(self) -> Trajectory:
        """Everything so far, as one sample. Its finish reason is that of the last turn."""
        so_far = self._so_far
        return dataclasses.replace(
            so_far,
            **self._columns.to_fields(),
            prompt_ids=list(so_far.prompt_ids),
            loss_mask=[],  # derived from the versions
            resumes=list(so_far.resumes),
            turns=list(so_far.turns),
            digests=dict(so_far.digests),
            metadata=dict(so_far.metadata),
            top_logprobs=_padded(so_far.top_logprobs, len(self._columns), dict)
            if so_far.top_logprobs
            else [],
            kept_ids=_padded(so_far.kept_ids, len(self._columns), TokenSet) if so_far.kept_ids else [],
            text=self._codec.backend.decode(so_far.token_ids),
        )

    def _begin(self, sampling: Sampling | None) -> Sampling:
        if self._running:
            raise InputError("a turn is still generating")
        if sampling is not None and sampling.n != 1:
            raise InputError(f"an episode is one sample, so n must be 1, not {sampling.n}")
        self._running = True
        return sampling or self._sampling

    def _submit(self, sampling: Sampling) -> Job:
        so_far = self._so_far
        self._request = request = self._codec.prepare(
            so_far.prompt_index,
            so_far.prompt_ids + so_far.token_ids,
            sampling,
            self._seed,
            Options(priority=self._options.priority),
        )
        request.max_tokens, request.first_sample = (
            min(request.max_tokens, self.remaining),
            so_far.sample_index,
        )
        request.engine, request.min_version = self._engine, max([0, *so_far.versions])
        return self._loop.submit([request])

    def _append(self, turn: Trajectory) -> Trajectory:
        so_far, start = self._so_far, len(self._so_far.token_ids)
        so_far.finish_reason, so_far.error = turn.finish_reason, turn.error
        if not turn.token_ids:  # such as a bad grammar: nothing happened, and the caller may try again
            return turn
        self._engine, self._ended = self._request.engine, turn.finish_reason == "error"
        if not so_far.turns:
            so_far.sampling, so_far.seed = turn.sampling, turn.seed
        if self._unanswered:
            self._history, self._unanswered = self._next_history, []
        self._columns.extend(TokenColumns.of(turn))
        so_far.resumes += [resume._replace(index=start + resume.index) for resume in turn.resumes]
        so_far.turns.append(Turn(start, len(so_far.token_ids), turn.sampling))
        so_far.stale_kv |= turn.stale_kv
        so_far.digests |= turn.digests
        so_far.stop_string, so_far.thinking_ids = turn.stop_string, so_far.thinking_ids or turn.thinking_ids
        if turn.top_logprobs:
            so_far.top_logprobs = _padded(so_far.top_logprobs, start, dict) + turn.top_logprobs
        if turn.kept_ids:
            so_far.kept_ids = _padded(so_far.kept_ids, start, TokenSet) + turn.kept_ids
        if turn.ledger_index is not None:
            so_far.ledger_index = start + turn.ledger_index
        return turn

    def _nothing(self, sampling: Sampling) -> Trajectory:
        so_far = self._so_far
        if so_far.finish_reason != "error" or not self._ended:
            so_far.finish_reason, so_far.error = "length", None
        context = so_far.prompt_ids + so_far.token_ids
        return Trajectory(
            context,
            **TokenColumns.empty().to_fields(),
            finish_reason=so_far.finish_reason,
            error=so_far.error,
            sampling=sampling,
        )


def _padded(column: list[Any], length: int, empty: Callable[[], Any]) -> list[Any]:
    """A token that was observed, or whose turn did not ask, gets an empty entry."""
    return column + [empty() for _ in range(length - len(column))]

"""A multi-turn sample. It grows in token ids, so nothing that was sampled is ever tokenised again."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Mapping
from typing import Any

from rollout.client.job import Job
from rollout.client.loop import ClientLoop
from rollout.client.waiting import await_job, wait
from rollout.errors import InputError
from rollout.prompts.chat import is_chat
from rollout.prompts.codec import Codec
from rollout.protocol.columns import TokenColumns
from rollout.sampling import Sampling
from rollout.types import Prompt, Trajectory, Turn

_PLACEHOLDER = "\ue000reply\ue001"


class Episode:
    """Made by `RolloutClient.episode`. Use one episode from one thread or task at a time."""

    def __init__(
        self,
        loop: ClientLoop,
        prompt: Prompt,
        max_tokens: int | None,
        prompt_index: int,
        sample_index: int,
        template: Mapping[str, Any],
    ) -> None:
        if max_tokens is not None and max_tokens < 1:
            raise InputError(f"max_tokens must be at least 1, not {max_tokens}")
        self._loop, self._codec, self._template = loop, loop.service.codec, template
        model = loop.service.codec.model
        request = loop.service.codec.prepare(
            prompt_index, prompt, Sampling(max_tokens=max_tokens or model.max_model_len), 0, template
        )
        self._request, self._budget, self._running = request, request.max_tokens, False
        self._engine: str | None = None
        self._seed = random.SystemRandom().getrandbits(63)
        self._history: list[Any] = list(prompt) if is_chat(prompt) else [{"role": "user", "content": ""}]
        self._unanswered: list[Any] = []
        """The messages observed since the last turn."""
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
        so_far, messages = self._so_far, []
        observation = [observation] if isinstance(observation, Mapping) else observation
        start = len(so_far.token_ids)
        if is_chat(observation):
            if not so_far.turns or (start != so_far.turns[-1].end and not self._unanswered):
                raise InputError("messages must follow a generated turn, or other messages")
            # Messages observed in a row are one reply, with one opening of the next turn.
            start, messages = so_far.turns[-1].end, [*self._unanswered, *observation]
            ids = _separated(
                self._codec, self._history, messages, so_far.token_ids[start - 1], self._template
            )
        elif isinstance(observation, str):
            ids = self._codec.encode_text(observation, special_tokens=False)
        else:
            ids = self._codec.encode(observation)
            self._codec.check_ids(ids, "the observation")
        if start + len(ids) >= self._budget:
            self._ended, so_far.finish_reason = True, "length"
            return
        self._unanswered = messages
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
            text=self._codec.backend.decode(so_far.token_ids),
        )

    def _begin(self, sampling: Sampling | None) -> Sampling:
        if self._running:
            raise InputError("a turn is still generating")
        if sampling is not None and sampling.n != 1:
            raise InputError(f"an episode is one sample, so n must be 1, not {sampling.n}")
        self._running = True
        return sampling or Sampling()

    def _submit(self, sampling: Sampling) -> Job:
        so_far, seed = self._so_far, self._seed if sampling.seed is None else sampling.seed
        self._request = request = self._codec.prepare(
            so_far.prompt_index, so_far.prompt_ids + so_far.token_ids, sampling, seed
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
        if self._unanswered:  # the template needs the roles so far, and what a reply said is never used
            self._history += [{"role": "assistant", "content": "."}, *self._unanswered]
            self._unanswered = []
        self._columns.extend(TokenColumns.of(turn))
        so_far.resumes += [resume._replace(index=start + resume.index) for resume in turn.resumes]
        so_far.turns.append(Turn(start, len(so_far.token_ids), turn.sampling))
        so_far.stale_kv |= turn.stale_kv
        so_far.digests |= turn.digests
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


def _separated(
    codec: Codec, history: list[Any], messages: list[Any], last_sampled: int, template: Mapping[str, Any]
) -> list[int]:
    """The ids that the chat template puts after an assistant's reply, to give `messages` and ask for another.

    The reply is rendered as a placeholder and cut away, so it does not matter how the template would rewrite
    it or earlier turns, and the BOS and any default system prompt are not repeated.
    """
    text = codec.render([*history, {"role": "assistant", "content": _PLACEHOLDER}, *messages], **template)
    if _PLACEHOLDER not in text:
        raise InputError("this chat template leaves out earlier replies; give the observation as token ids")
    ids = codec.encode_text(text.partition(_PLACEHOLDER)[2], special_tokens=False)
    special = codec.backend.get_added_tokens_decoder()
    closing = next((position for position, token in enumerate(ids[:3]) if token in special), None)
    return ids[closing + 1 :] if closing is not None and ids[closing] == last_sampled else ids

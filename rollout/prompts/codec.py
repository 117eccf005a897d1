"""From the caller's prompts to token ids, and from token ids back to text."""

from __future__ import annotations

import functools
import operator
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from rollout.errors import InputError, one_line
from rollout.prompts.chat import check_messages, is_chat, is_message
from rollout.prompts.request import PromptRequest
from rollout.protocol.messages import ModelInfo
from rollout.sampling import Sampling

_MOST_CHARS_A_TOKEN = 256
"""Text longer than this many characters for each token of context is refused without being tokenised."""


def as_batch(prompts: Any) -> list[Any]:
    """A list of prompts. One bare prompt (text, a chat or ids) is a batch of one, never many tiny ones."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, bytes | Mapping) or not isinstance(prompts, Iterable):
        raise InputError(f"prompts must be a list of text, chats or token ids, not {type(prompts).__name__}")
    batch = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    ids = all(isinstance(item, int) for item in batch)
    chat = all(map(is_message, batch))
    return [batch] if batch and (ids or chat) else batch


class Codec:
    """The service's tokenizer and chat template, with its limits on a prompt."""

    def __init__(self, model: ModelInfo, max_constraint_bytes: int) -> None:
        self.model, self._max_constraint_bytes = model, max_constraint_bytes
        self.backend = Tokenizer.from_str(model.tokenizer_json)
        self.backend.no_truncation()
        self.backend.no_padding()
        self._text_wanted = False

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer. Importing it takes seconds, so only chats pay for it."""
        return pickle.loads(self.model.tokenizer_pickle)

    def prepare(
        self,
        index: int,
        prompt: Any,
        sampling: Sampling,
        seed: int,
        template: Mapping[str, Any] | None = None,
    ) -> PromptRequest:
        """Tokenise and check a prompt. What is wrong with it goes in `error`, so that it fails alone."""
        request = PromptRequest(index, [], sampling, 0, seed)
        try:
            request.prompt_ids = self.encode(prompt, **(template or {}))
            request.max_tokens = min(sampling.max_tokens, self.model.max_model_len - len(request.prompt_ids))
            self._check(request)
        except InputError as error:
            request.error = str(error)
        return request

    def encode(self, prompt: Any, **template: Any) -> list[int]:
        if isinstance(prompt, str):
            return self.encode_text(prompt, special_tokens=True) if prompt else []
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
            raise InputError(f"a prompt is text, chat messages or token ids, not {type(prompt).__name__}")
        if is_chat(prompt):
            text = self.render(prompt, **template)
            return self.encode_text(text, special_tokens=False)  # the template writes any BOS
        try:
            return list(map(operator.index, prompt))
        except TypeError as error:
            raise InputError(f"token ids must be integers: {error}") from None

    def encode_text(self, text: str, *, special_tokens: bool) -> list[int]:
        if len(text) > _MOST_CHARS_A_TOKEN * self.model.max_model_len:
            raise InputError(self._too_long(f"{len(text)} characters"))
        try:
            return self.backend.encode(text, add_special_tokens=special_tokens).ids
        except (TypeError, UnicodeError):
            raise InputError("the prompt is not valid Unicode: it has a lone surrogate") from None

    def render(self, messages: Sequence[Any], **template: Any) -> str:
        check_messages(messages)
        if not self.tokenizer.chat_template:
            raise InputError("this model has no chat template; give text or token ids")
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=True, **template
            )
        except Exception as error:  # noqa: BLE001 - a template can raise anything
            raise InputError(f"the chat template refused the messages: {one_line(error)}") from None

    def check_ids(self, ids: Sequence[int], what: str) -> None:
        size = self.model.vocab_size
        if ids and not (min(ids) >= 0 and max(ids) < size):
            position = next(i for i, token in enumerate(ids) if not 0 <= token < size)
            raise InputError(
                f"token id {ids[position]} at position {position} of {what} "
                f"is outside the vocabulary (0 to {size - 1})"
            )

    def _check(self, request: PromptRequest) -> None:
        if not request.prompt_ids:
            raise InputError("the prompt is empty")
        if request.max_tokens < 1:
            raise InputError(self._too_long(f"{len(request.prompt_ids)} tokens"))
        self.check_ids(request.prompt_ids, "the prompt")
        self.check_ids(request.sampling.stop_token_ids, "stop_token_ids")
        if (constraint := request.sampling.constraint) and len(constraint[1]) > self._max_constraint_bytes:
            limit = f"limits.max_constraint_bytes is {self._max_constraint_bytes}"
            raise InputError(
                f"the {constraint[0]} is too large: it has {len(constraint[1])} bytes, and {limit}"
            )

    def _too_long(self, size: str) -> str:
        return f"the prompt is too long: {size} leave no room in max_model_len {self.model.max_model_len}"

    def text(self, tokens: Sequence[int], sampling: Sampling, stopped: bool) -> str | Callable[[], str]:
        """A sample's text, or a call that makes it.

        Decoding costs more than all else that the client does for a token, so it waits until a text is read.
        From then on each is made as its sample ends, while the engines are still at work on the others.
        """
        if self._text_wanted:
            return self._decode(tokens, sampling, stopped)
        return functools.partial(self._decode, tokens, sampling, stopped)

    def _decode(self, tokens: Sequence[int], sampling: Sampling, stopped: bool) -> str:
        """Without special tokens, and without the stop token or stop string that ended it."""
        self._text_wanted = True
        if stopped and tokens and tokens[-1] in sampling.stop_token_ids:
            tokens = tokens[:-1]
        text = self.backend.decode(list(tokens)) if tokens else ""
        if stopped and (found := [at for stop in sampling.stop if (at := text.find(stop)) >= 0]):
            return text[: min(found)]
        return text

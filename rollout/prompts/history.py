"""The choice between a chat's sampled tokens and its template's rendering, where the two differ.

Many templates rewrite the past. Qwen3's drops a reply's thinking once the user speaks again.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

from rollout.errors import InputError
from rollout.prompts.chat import Message
from rollout.prompts.codec import Codec
from rollout.prompts.excerpt import Excerpt
from rollout.prompts.images import Encoded
from rollout.prompts.turns import opening

History = Literal["sampled", "template"]


def check_history(history: object) -> None:
    if history not in (None, *get_args(History)):
        raise InputError(f"history must be 'sampled' or 'template', not {history!r:.80}")


class HistoryRule:
    """Applies a user's choice to one conversation. With no choice it keeps what was sampled, and warns once."""

    def __init__(self, codec: Codec, history: History | None) -> None:
        check_history(history)
        self.watches = history != "sampled"
        """Whether `rewritten` has to be asked."""
        self._codec, self._follows = codec, history == "template"

    def decode(self, reply: Sequence[int]) -> str:
        """A reply's tokens as a message's content."""
        ends = bool(reply) and reply[-1] in self._codec.model.eos_token_ids
        return self._codec.backend.decode(list(reply[: len(reply) - ends]), skip_special_tokens=False)

    def only_appends(
        self, past: Excerpt, more: list[Message], ids: list[int], continues: bool = False
    ) -> bool:
        """Whether the template adds just these ids for `more`, a reply and what follows. That spares `rewritten`.

        An excerpt shows that well enough for a warning. With "template" the tokens depend on it, so this is False.
        """
        if self._follows or not past.rounds:
            return False
        render, messages = self._codec.template.render, past.messages
        try:
            before = render(messages, opening(past.options))
            after = render([*messages, *more], opening(past.options, continues))
        except InputError:
            return True  # nor could the whole chat be compared
        return "".join(after.split()) == "".join(before.split()) + self._letters(ids)

    def rewritten(
        self, kept: list[int], chat: list[Message], options: Mapping[str, Any], continues: bool = False
    ) -> Encoded | None:
        """The prompt of a new segment, or None to go on with the `kept` ids. White space is no difference."""
        try:
            text = self._codec.template.render(chat, opening(options, continues))
            if (ours := self._letters(kept)) == "".join(text.split()):
                return None
            prompt = self._codec.images.place_chat(self._codec.encode_text(text, special_tokens=False), chat)
        except InputError as error:
            # Such as a template that wants an episode's calls parsed.
            if self._follows and chat[-1]["role"] != "tool":
                raise InputError(f"history='template' cannot be followed: {error}") from None
            return None
        if ours == self._letters(prompt.ids):  # the tokenizer normalises text, and an image has many tokens
            return None
        if self._follows:
            return prompt
        self.watches = False
        warnings.warn(
            "the chat template would rewrite this chat's earlier replies, and their sampled tokens are kept: "
            "give history='sampled' to accept that, or history='template' to follow it in a new segment",
            stacklevel=4,
        )
        return None

    def _letters(self, ids: list[int]) -> str:
        return "".join(self._codec.backend.decode(ids, skip_special_tokens=False).split())

"""Spares vLLM the old messages of a session's request, which it would validate and convert again at every turn. Pure.

A round is a reply and what was said to it. In the body that vLLM gets, a mark stands for the rounds that were read
before, and marks enclose each new one. A mark is a user's message, which every API passes on as it is. So the renderer
finds the marks, puts the old messages back, and keeps the new ones.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import msgspec
import xxhash

from rollout.prompts.chat import Message, images_of

ITEMS = {"chat": "messages", "messages": "messages", "responses": "input"}
"""Each API's field for the conversation."""
_MOST_BYTES = 1 << 25
_OBSERVERS = ("user", "tool", "system", "developer")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_SELF_CONTAINED = (None, "message", "reasoning", "function_call", "custom_tool_call", *_RESULTS)
"""Other items of the Responses API bear on the whole request, such as those that add tools."""
_SECRET = secrets.token_hex(16)


@dataclass(slots=True)
class _Mark:
    """What a mark means."""

    messages: list[Message] = field(default_factory=list)
    """Those that it stands for."""
    key: bytes | None = None
    """Of the round that follows it, if that is to be kept. The next two are that round's too."""
    size: int = 0
    system_items: int = 0


class ReadRounds:
    """The messages that were read from each round of a session's requests, by a hash of its JSON."""

    def __init__(self) -> None:
        self._messages: dict[bytes, list[Message]] = {}
        self._size = 0

    def abridge(self, api: str, items: list[Any]) -> Abridged:
        """The first round and the last stay as they are, since handlers look at them."""
        observed = list(map(_is_observation, items))
        starts = [at for at in range(1, len(items)) if observed[at - 1] and not observed[at]]
        if len(starts) < 2:
            return Abridged(self, items)
        short, mark, seed = Abridged(self, items[: starts[0]]), None, list(ITEMS).index(api)
        for start, end in pairwise(starts):
            data = msgspec.json.encode(own := items[start:end])
            mark = mark or short.mark()
            if (messages := self._messages.get(key := xxhash.xxh3_128_digest(data, seed))) is not None:
                mark.messages += messages
                continue
            if all(type(each) is dict and each.get("type") in _SELF_CONTAINED for each in own):
                mark.key, mark.size, mark.system_items = key, len(data), _count_system(own)
            short.items += own
            mark = None
        if mark is None:
            short.mark()
        short.items += items[starts[-1] :]
        return short

    def keep(self, mark: _Mark, messages: list[Message]) -> None:
        """Not if vLLM has moved a system message of the round to the top, nor with images, whose URLs may change."""
        if mark.key and _count_system(messages) == mark.system_items and not any(map(images_of, messages)):
            if self._size + mark.size > _MOST_BYTES:
                self._messages, self._size = {}, 0
            self._messages[mark.key] = messages
            self._size += mark.size


class Abridged:
    """A request's `items` for vLLM, with marks among them."""

    def __init__(self, rounds: ReadRounds, items: list[Any]) -> None:
        self.items, self._rounds, self._marks = items, rounds, dict[str, _Mark]()

    def mark(self) -> _Mark:
        self._marks[text := f"{_SECRET} {len(self._marks)}"] = mark = _Mark()
        self.items.append({"role": "user", "content": text})
        return mark

    def read(
        self, messages: Sequence[Any], read: Callable[[Sequence[Any], int], list[Message]]
    ) -> list[Message]:
        """The whole chat, from what vLLM made of the items. `read` takes some of those and the number of the first."""
        texts = [each.get("content") for each in messages]
        marks = {
            at: self._marks[text]
            for at, text in enumerate(texts)
            if type(text) is str and text in self._marks
        }
        chat = list[Message]()
        for at, end in pairwise([-1, *marks, len(messages)]):
            mark = marks.get(at, _Mark())
            chat += mark.messages
            chat += (own := read(messages[at + 1 : end], len(chat)))
            self._rounds.keep(mark, own)
        return chat


def _is_observation(item: Any) -> bool:
    """Whether it becomes a message that is not the assistant's, so that no items are merged across it."""
    if type(item) is not dict:
        return False
    return (
        item.get("role") in _OBSERVERS
        if (kind := item.get("type")) in (None, "message")
        else kind in _RESULTS
    )


def _count_system(items: Sequence[Any]) -> int:
    return sum(each.get("role") == "system" for each in items)

"""The few messages of a long chat that decide how its template renders the next ones. Pure.

A template may look back: for the last message of the user, for whether a tool has answered yet, or for a word such as
`/no_think`. An excerpt keeps the first and the last round that has each such trait. So a turn costs the same however
long the chat is. A template that needs more, such as one that numbers its calls, is given the whole chat.
"""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

import jinja2
from cachetools import LRUCache, cached
from jinja2 import nodes

from rollout.errors import InputError
from rollout.prompts.chat import Message, images_of, text_of
from rollout.prompts.codec import Codec
from rollout.prompts.images import Encoded
from rollout.prompts.turns import continuation

_ENDS = 2
"""This many rounds are kept at each end."""
_MANY = 3
"""Counts from here on are alike to a template that compares with no larger number."""
_NO_TEXT = frozenset(("role", "id", "tool_call_id"))
"""What a template compares these with is no word in a message, and no count of messages."""
_TRIALS = ("u", "t", "uttpuspu", "ttu")
"""Chats to try a template on. Each letter is a round, as in `_trial_round`."""
_TRIAL_LENGTHS = (17, 24)


class _ChatRound:
    """A reply and what was said to it, or the messages before the first reply."""

    def __init__(self, messages: Sequence[Message], source: str) -> None:
        self.messages, self._source = messages, source

    @functools.cached_property
    def traits(self) -> frozenset[Hashable]:
        words = _words(self._source) or ()
        traits: set[Hashable] = {tuple(role for role, _ in groupby(each["role"] for each in self.messages))}
        for message in self.messages:
            role, text, calls = message["role"], text_of(message), len(message.get("tool_calls", ()))
            filled = (
                key for key, value in message.items() if (value.strip() if isinstance(value, str) else value)
            )
            traits.add((role, frozenset(message), frozenset(filled), min(calls, _MANY)))
            traits.update(
                (role, word, text.startswith(word), text.endswith(word)) for word in words if word in text
            )
            if images_of(message):  # some templates number them
                traits.add(object())
        return frozenset(traits)


@dataclass(frozen=True, slots=True)
class Excerpt:
    """Of a chat that is rendered with `options`. It begins empty, and grows by `then`."""

    codec: Codec
    options: Mapping[str, Any]
    rounds: Sequence[_ChatRound] = ()

    @property
    def messages(self) -> list[Message]:
        return [message for each in self.rounds for message in each.messages]

    def then(self, messages: Sequence[Message]) -> Excerpt:
        source = self.codec.template.sources(self.options)
        rounds = [*self.rounds, *_rounds(messages, source)]
        is_long = len(rounds) > 2 * _ENDS
        return replace(self, rounds=_telling(rounds) if is_long and _suffices(self, source) else rounds)


def _rounds(messages: Sequence[Message], source: str) -> list[_ChatRound]:
    replies = [each["role"] == "assistant" for each in messages]
    starts = [at for at, is_reply in enumerate(replies) if not at or (is_reply and not replies[at - 1])]
    return [_ChatRound(messages[start:end], source) for start, end in pairwise([*starts, len(messages)])]


def _telling(rounds: list[_ChatRound]) -> list[_ChatRound]:
    kept = {*rounds[:_ENDS], *rounds[-_ENDS:]}
    for ordered in (rounds, rounds[::-1]):
        seen = set[Hashable]()
        for each in ordered:
            if not each.traits <= seen:
                seen |= each.traits
                kept.add(each)
    return [each for each in rounds if each in kept]


@functools.lru_cache(16)
def _words(source: str) -> tuple[str, ...] | None:
    """The texts that a template may look for in a message. None if it measures or counts, or cannot be read."""
    try:
        plain = re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", source)  # a tag of transformers'
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except jinja2.TemplateSyntaxError:
        return None
    sought = [each.node for each in tree.find_all(nodes.Assign)]
    for test in tree.find_all(nodes.Compare):
        sides = [test.expr, *(each.expr for each in test.ops)]
        if _NO_TEXT.isdisjoint(map(_field, sides)):
            if any(isinstance(each, int) and each > _MANY for each in _constants(sides)):
                return None
            sought += sides
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr):  # such as `startswith` and `split`
            sought += call.args
    return tuple({each for each in _constants(sought) if isinstance(each, str) and each.strip()})


def _constants(expressions: Sequence[nodes.Node]) -> Iterator[Any]:
    for each in expressions:
        if isinstance(each, nodes.Const):
            yield each.value
        elif isinstance(each, nodes.List | nodes.Tuple):
            yield from _constants(each.items)


def _field(expression: nodes.Node | None) -> Any:
    """The name that it reads, as in `message.role`, `message["role"]` or `call.id | length`."""
    if isinstance(expression, nodes.Filter):
        return _field(expression.node)
    if isinstance(expression, nodes.Getitem):
        return next(_constants([expression.arg]), None)
    return expression.attr if isinstance(expression, nodes.Getattr) else None


def _trial_key(excerpt: Excerpt, source: str) -> Hashable:
    options = excerpt.options
    return excerpt.codec, source, ascii({**options, "tools": bool(options.get("tools"))})


@cached(LRUCache(256), _trial_key, threading.Lock())
def _suffices(excerpt: Excerpt, source: str) -> bool:
    """Whether the template goes on from the excerpts of made-up chats as it does from all their messages."""

    def outcome(history: list[Message], messages: list[Message]) -> Encoded | None:
        try:
            return continuation(excerpt.codec, history, [0], messages, excerpt.options)[0]
        except InputError:
            return None

    if _words(source) is None:
        return False
    has_rendered = False
    for kinds in _TRIALS:
        for length in _TRIAL_LENGTHS:
            chat: list[Message] = [{"role": "user", "content": "Question"}]
            chat += [each for at in range(length) for each in _trial_round(kinds[at % len(kinds)], at)]
            short = [message for each in _telling(_rounds(chat, source)) for message in each.messages]
            for kind in "ut":
                messages = _trial_round(kind, length)[1:]
                if outcome(short, messages) != (whole := outcome(chat, messages)):
                    return False
                has_rendered |= whole is not None
    return has_rendered


def _trial_round(kind: str, number: int) -> list[Message]:
    """A reply that is answered by the user (u), a tool (t), parallel tools (p), or the system and the user (s)."""
    ids = [f"call{number:04}{each}" for each in range({"t": 1, "p": 2}.get(kind, 0))]
    if not ids:
        roles = ("assistant", "system", "user") if kind == "s" else ("assistant", "user")
        return [{"role": role, "content": f"Text {number}"} for role in roles]
    function = {"name": "tool", "arguments": {"a": "."}}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    results = [{"role": "tool", "name": "tool", "tool_call_id": each, "content": each} for each in ids]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]

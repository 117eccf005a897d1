"""Finds, in the messages that an agent sends, the replies that were sampled for it. Pure.

A place in a conversation is a hash of the messages before it. A reply counts as sent back if it has the same content
and calls, however their JSON is spaced, and with or without its reasoning. Agents also tidy a call's arguments, so
calls count as the same if they have the ids and names that were issued.
"""

from __future__ import annotations

import bisect
import json
import operator
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import xxhash

from rollout.client.tree import Node
from rollout.prompts.chat import Message, text_of
from rollout.prompts.excerpt import Excerpt

_MOST_PARTS = 8
"""One reply may come back as several messages in a row."""
_MOST_CHATS = 16
"""A session's latest requests are remembered, so that each of its agents can go on where it was."""


class Past(NamedTuple):
    """Excerpts of the messages before a reply."""

    roles: Excerpt
    """With placeholders for the replies."""
    chat: Excerpt
    """With the replies as they were sampled. It grows only while it is compared with the template."""


@dataclass(slots=True, eq=False)
class SampledReply:
    """A sampled turn, with the message that the agent was given for it."""

    node: Node
    message: Message
    raw_text: str
    setting: bytes
    """A hash of what the template puts before any message, such as the tools."""
    place: bytes
    after: bytes
    past: Past


class Known(NamedTuple):
    """A sampled reply that was found among an agent's messages.

    `messages[start:end]` are this reply.
    """

    start: int
    end: int
    reply: SampledReply


class Trail(NamedTuple):
    """What a session knows of a request's messages."""

    known: list[Known]
    base: Known | None
    """The last of them whose tokens the request can go on from."""
    place: bytes
    why: str
    """Names the fork, if the request makes one."""
    passed: list[bytes]
    """The places from that of the last known reply to the end. It has no other reply that was sampled at them."""


class ChatIndex:
    """A session's replies, by their places."""

    def __init__(self) -> None:
        self._by_key: defaultdict[bytes, list[SampledReply]] = defaultdict(list)
        self._texts: defaultdict[bytes, list[str]] = defaultdict(list)
        """What was sampled at each place, also in turns that were not finished."""
        self._keys: set[bytes] = set()
        self._followed = deque[tuple[Sequence[Message], bytes, list[Known]]](maxlen=_MOST_CHATS)

    def sampled(self, place: bytes, text: str) -> None:
        self._texts[place].append(text)

    def add(
        self, node: Node, place: bytes, setting: bytes, message: Message, raw_text: str, past: Past
    ) -> None:
        """An agent may also send back the `raw_text`, the content with its stop string, or the calls alone."""
        content, calls, stop = (
            text_of(message),
            message.get("tool_calls"),
            node.turn and node.turn.stop_string,
        )
        reply = SampledReply(
            node, message, raw_text, setting, place, _hash(place, key := _key(content, calls)), past
        )
        texts = {content, content + (stop or ""), "" if calls else content}
        by_ids = {_id_key(text, calls) for text in texts} if calls and all(_call_ids(message)) else set()
        self._keys |= {key, *by_ids}
        for each in {_key(raw_text, None), *(_key(text, calls) for text in texts), *by_ids}:
            self._by_key[_hash(place, each)].append(reply)

    def follow(self, messages: Sequence[Message], setting: bytes) -> Trail:
        known, why, passed = self._known_before(messages, setting), None, list[bytes]()
        base = known[-1] if known else None
        place, at = (base.reply.after, base.end) if base else (b"", 0)
        while at < len(messages):
            passed.append(place)
            if messages[at]["role"] == "assistant":
                if found := self._find(messages, at, place, setting):
                    known.append(found)
                    usable = found.reply.setting == setting
                    base, why = (found, None) if usable else (base, "tools")
                    passed, place, at = [place], found.reply.after, found.end
                    continue
                why = why or self._why_unknown(messages[at], place)
            place, at = _hash(place, _canonical(messages[at])), at + 1
        self._followed.append((messages, setting, known))
        return Trail(known, base, place, why or ("branch" if base else "new_chat"), [*passed, place])

    def _known_before(self, messages: Sequence[Message], setting: bytes) -> list[Known]:
        """The replies that were found in a request which began in the same way. The last has this setting."""
        best, its_shared = list[Known](), 0
        for earlier, its_setting, known in reversed(self._followed):
            if its_setting == setting and len(earlier) > its_shared:
                shared = len(list(takewhile(bool, map(operator.eq, messages, earlier))))
                # The last is looked for again, since it may have been sampled once more.
                count = bisect.bisect_left(known, shared, key=operator.attrgetter("end")) - 1
                if count > len(best) and known[count - 1].reply.setting == setting:
                    best, its_shared = known[:count], shared
        return best

    def _find(self, messages: Sequence[Message], start: int, place: bytes, setting: bytes) -> Known | None:
        run = messages[start : start + _MOST_PARTS]
        count = next((i for i, message in enumerate(run) if message["role"] != "assistant"), len(run))
        for size in range(count, 0, -1):
            if replies := self._matches(merged(run[:size]), place):
                best = max(reversed(replies), key=lambda each: (each.setting == setting, each.node.is_leaf))
                return Known(start, start + size, best)
        return None

    def _matches(self, message: Message, place: bytes) -> list[SampledReply]:
        """The replies at this place that it may be. Those with its call ids go before those with its arguments."""
        content, calls, reasoning = text_of(message), message.get("tool_calls"), _reasoning(message)

        def under(key: bytes) -> list[SampledReply]:
            replies = self._by_key.get(_hash(place, key), [])
            return [each for each in replies if not reasoning or _reasoning(each.message) == reasoning]

        equal, same_ids = under(_key(content, calls)), under(_id_key(content, calls)) if calls else []
        if both := [reply for reply in equal if reply in same_ids]:
            return both
        # Some parsers number their calls. Then ids cannot tell which of several replies was tidied.
        return same_ids if len({reply.after for reply in same_ids}) == 1 else equal

    def _why_unknown(self, message: Message, place: bytes) -> str | None:
        """None for a message that has nothing to do with what was sampled, such as an example in a prompt."""
        content, calls = text_of(message).strip(), message.get("tool_calls")
        if texts := self._texts.get(place):
            return "cut_off" if not calls and any(content in text for text in texts) else "edited"
        return "rewritten" if self._keys & {_key(content, calls), _id_key(content, calls)} else None


def merged(parts: Sequence[Message]) -> Message:
    """An assistant's messages in a row, as one."""
    if len(parts) == 1:
        return parts[0]
    message: Message = {"role": "assistant", "content": "".join(map(text_of, parts))}
    if calls := [call for part in parts for call in part.get("tool_calls", ())]:
        message["tool_calls"] = calls
    if reasoning := "".join(part.get("reasoning") or "" for part in parts):
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    return message


def _reasoning(message: Message) -> str:
    return (message.get("reasoning") or "").strip()


def _call_ids(message: Message) -> list[str | None]:
    return [call.get("id") for call in message.get("tool_calls", ())]


def _key(content: str, calls: Any) -> bytes:
    """JavaScript sends 1.0 back as 1."""
    made = [call["function"] for call in calls or ()]
    if made:
        made = json.loads(json.dumps(made), parse_float=lambda text: _number(float(text)))
    return _hash(b"", _canonical([content.strip(), made]))


def _id_key(content: str, calls: Any) -> bytes:
    issued = [(call.get("id"), call["function"]["name"]) for call in calls or ()]
    return _hash(b"ids", _canonical([content.split(), issued]))


def _number(value: float) -> float:
    return int(value) if value.is_integer() else value


def _canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, default=lambda picture: picture.digest).encode()


def _hash(place: bytes, data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(place + data)

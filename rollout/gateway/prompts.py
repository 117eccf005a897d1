"""A request's prompt as token ids, which go on from its session's tokens wherever they can. Pure."""

from __future__ import annotations

import bisect
import contextlib
import functools
import threading
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import xxhash
from cachetools import LRUCache, cached

from rollout.client.tree import Node, failed
from rollout.errors import InputError
from rollout.gateway.chats import ChatIndex, Known, Past, SampledReply, Trail, merged
from rollout.prompts.chat import Message, text_of
from rollout.prompts.codec import Codec
from rollout.prompts.excerpt import Excerpt
from rollout.prompts.history import History, HistoryRule
from rollout.prompts.images import Encoded
from rollout.prompts.markers import MarkerPairs, markers_of
from rollout.prompts.turns import blanked, continuation, opening

_CONTEXT_TOKENS = 4
"""A token's text can depend on those before it."""


@dataclass(slots=True)
class PlacedPrompt:
    """A prompt, and where its replies go in a session's tree: below `parent`, after `observed`."""

    prompt: Encoded
    parent: Node
    observed: list[int]
    why: str
    """Names the fork, if it makes one."""
    place: bytes = b""
    setting: bytes = b""
    """These two are equal for equal requests."""
    begun: list[Message] = field(default_factory=list)
    """The message that the reply goes on with, if any."""
    given: str | list[int] | None = None
    """A completion's prompt."""
    passed: list[bytes] = field(default_factory=list)
    known: Node | None = None
    """Of the replies that were sampled at the `passed` places, the request goes on from this one alone."""
    past: Past | None = None
    """Of a chat's messages, without those that are `begun`."""

    @classmethod
    def fresh(cls, prompt: Encoded, why: str = "new_chat") -> PlacedPrompt:
        return cls(prompt, Node.root(*prompt), [], why)

    @property
    def ids(self) -> list[int]:
        return self.prompt.ids

    @property
    def checked(self) -> int:
        """How many of its ids are those of earlier turns."""
        return len(self.ids) - len(self.observed) if self.parent.turn else 0


def encode_prompt(codec: Codec, prompt: str | list[int], special_tokens: bool) -> Encoded:
    if isinstance(prompt, str):
        return Encoded(
            codec.encode(prompt) if special_tokens else codec.encode_text(prompt, special_tokens=False)
        )
    codec.check_ids(prompt, "the prompt")
    return Encoded(prompt)


class Prompts:
    """Places one session's requests, and remembers their replies."""

    def __init__(self, codec: Codec, history: History | None) -> None:
        self._codec, self._rule = codec, HistoryRule(codec, history)
        self._chats, self._texts, self._ids = ChatIndex(), PrefixIndex(), PrefixIndex()
        self._unindexed: list[Callable[[], None]] = []
        """Chat turns wait here for the next chat, so no reply is held up, and a session's last is never indexed."""
        self._latest: tuple[Node | None, list[int]] = None, []
        """The turn that ended last, and its prompt."""

    def place_chat(self, messages: list[Message], options: Mapping[str, Any]) -> PlacedPrompt:
        while self._unindexed:
            self._unindexed.pop(0)()
        continues, setting = bool(options.get("continue_final_message")), _setting(self._codec, options)
        trail, begun = self._chats.follow(messages, setting), list[Message]()
        base = trail.base
        if continues and base and base.end == len(messages) and _ran_out(base.reply.node):
            reply = base.reply
            placement = self._below(reply.node, Encoded([]), "branch")
            placement.place, placement.setting = reply.place, setting
            placement.begun, placement.past = [reply.message], reply.past
            return placement
        if continues:
            trail, begun = self._chats.follow(messages[:-1], setting), messages[-1:]
        placement = self._go_on(messages, options, trail, begun)
        placement.place, placement.setting, placement.begun = trail.place, setting, begun
        placement.passed, placement.known = trail.passed, trail.known[-1].reply.node if trail.known else None
        return placement

    def place_completion(self, prompt: str | list[int], special_tokens: bool) -> PlacedPrompt:
        if isinstance(prompt, list):
            self._codec.check_ids(prompt, "the prompt")
        data = _bytes(prompt)
        found = (self._texts if isinstance(prompt, str) else self._ids).longest(data)
        if found and (observed := self._rest(prompt, data, *found)) is not None:
            placement = self._below(found[0], Encoded(observed), "branch")
        else:
            placement = PlacedPrompt.fresh(encode_prompt(self._codec, prompt, special_tokens), "new_prompt")
        placement.place, placement.given = xxhash.xxh3_128_digest(data), prompt
        placement.passed = [placement.place]
        return placement

    def sampled(self, placement: PlacedPrompt, node: Node) -> None:
        """Remember a turn, however it ended."""
        given, reply, self._latest = placement.given, node.reply, (node, placement.ids)
        if given is None:
            place, begun = placement.place, placement.begun
            self._unindexed.append(lambda: self._chats.sampled(place, self._raw_text(begun, node)))
        elif node.turn and not failed(node.turn):
            self._ids.add(_bytes(placement.ids + reply), node)
            if isinstance(given, str):
                self._texts.add(_bytes(given + self._text_after(placement.ids, reply)), node)

    def said(self, placement: PlacedPrompt, node: Node, messages: list[Message]) -> None:
        """Remember what the agent was given for a turn of a chat."""
        place, setting, begun = placement.place, placement.setting, placement.begun  # and not its many ids
        message, past = merged([*begun, *messages]), placement.past
        assert past is not None
        self._unindexed.append(
            lambda: self._chats.add(node, place, setting, message, self._raw_text(begun, node), past)
        )

    def _go_on(
        self, messages: list[Message], options: Mapping[str, Any], trail: Trail, begun: list[Message]
    ) -> PlacedPrompt:
        """It reads only the messages from the last known reply on, unless it forks or its options are new."""
        base, end, rule = trail.base, len(messages) - len(begun), self._rule
        as_sampled = functools.partial(self._as_sampled, messages, trail.known, options)
        start, past = base.start if base else 0, base.reply.past if base else None
        if past is None or past.roles.options != options:
            empty = Excerpt(self._codec, options)
            past = _then(Past(empty, empty), messages[:start], as_sampled(0, start))
        more = as_sampled(start, end)
        placement = self._extend(past.roles.messages, messages, options, base, trail.why) if base else None
        if placement is None:
            why = "template" if base else trail.why
            placement = PlacedPrompt.fresh(self._codec.encode_chat(messages, options), why)
        elif rule.watches:
            added, continues = placement.parent.reply + placement.observed, bool(begun)
            if not rule.only_appends(past.chat, more + begun, added, continues) and (
                prompt := rule.rewritten(placement.ids, as_sampled(0, end) + begun, options, continues)
            ):
                placement = PlacedPrompt.fresh(prompt, "template")
        placement.past = _then(past, messages[start:end], more)
        return placement

    def _as_sampled(
        self, messages: list[Message], known: list[Known], options: Mapping[str, Any], start: int, end: int
    ) -> list[Message]:
        """`messages[start:end]` with what the agent left out of its replies or tidied, so the template decides."""
        if not self._rule.watches:
            return []
        chat = list[Message]()
        first, last = (bisect.bisect_left(known, at, key=lambda each: each.start) for at in (start, end))
        for each in known[first:last]:
            sent, markers = merged(messages[each.start : each.end]), markers_of(self._codec, options)
            chat += [*messages[start : each.start], _restored(sent, each.reply, markers)]
            start = each.end
        return chat + messages[start:end]

    def _below(self, node: Node, observed: Encoded, why: str) -> PlacedPrompt:
        """Copying the prompt of the latest turn is many times faster than joining its path again."""
        latest, prompt = self._latest
        ids = prompt + (node.reply + observed.ids) if node is latest else node.ids() + observed.ids
        images = [*node.images, *observed.images_at(len(ids) - len(observed.ids))]
        return PlacedPrompt(Encoded(ids, images), node, observed.ids, why)

    def _extend(
        self,
        history: list[Message],
        messages: list[Message],
        options: Mapping[str, Any],
        base: Known,
        why: str,
    ) -> PlacedPrompt | None:
        """None if the template cannot put the new messages after the sampled tokens."""
        node, continues = base.reply.node, bool(options.get("continue_final_message"))
        rest = _named(messages[base.end :], base.reply.message, merged(messages[base.start : base.end]))
        # Some templates take only one call in a reply, whatever their model has written.
        single = [
            each | {"tool_calls": each["tool_calls"][:1]} if "tool_calls" in each else each
            for each in history
        ]
        for past in (history, single):
            with contextlib.suppress(InputError):
                observed, _ = continuation(
                    self._codec, past, node.reply, rest, options, continues, node.before()
                )
                return self._below(node, observed, why)
        return None

    def _rest(self, prompt: str | list[int], data: bytes, node: Node, length: int) -> list[int] | None:
        """The ids after a known turn. None if the tokenizer cannot spell that text there, as when it adds a space."""
        if isinstance(prompt, list):
            return prompt[length // array("i").itemsize :]
        ids = self._codec.encode_text(text := data[length:].decode(), special_tokens=False)
        return ids if self._text_after(node.reply, ids) == text else None

    def _text_after(self, context: list[int], ids: list[int]) -> str:
        decode, before = self._codec.backend.decode, context[-_CONTEXT_TOKENS:]
        return decode(before + ids, skip_special_tokens=False)[
            len(decode(before, skip_special_tokens=False)) :
        ]

    def _raw_text(self, begun: list[Message], node: Node) -> str:
        return "".join(map(text_of, begun)) + self._rule.decode(node.reply)


@cached(LRUCache(1024), lambda codec, options: (codec, _digest(opening(options))), threading.Lock())
def _setting(codec: Codec, options: Mapping[str, Any]) -> bytes:
    """Options that change only the opening of the next reply, as `enable_thinking` does, leave it as it is."""
    closed = opening(options) | {"add_generation_prompt": False}
    return _digest(codec.template.render([{"role": "user", "content": "."}], closed))


def _digest(value: Any) -> bytes:
    return xxhash.xxh3_128_digest(ascii(value).encode())


def _ran_out(node: Node) -> bool:
    return node.turn is not None and node.turn.finish_reason == "length"


def _bytes(prompt: str | list[int]) -> bytes:
    return prompt.encode() if isinstance(prompt, str) else array("i", prompt).tobytes()


def _then(past: Past, sent: list[Message], as_sampled: list[Message]) -> Past:
    roles = [blanked(each) if each["role"] == "assistant" else each for each in sent]
    return Past(past.roles.then(roles), past.chat.then(as_sampled))


def _restored(sent: Message, reply: SampledReply, markers: MarkerPairs) -> Message:
    """The reply as it was sampled, and with what closed it."""
    own, node = dict(reply.message), reply.node
    if sent.get("tool_calls") and own.get("tool_calls"):  # the agent's ids are those of its results
        pairs = zip(sent["tool_calls"], own["tool_calls"], strict=True)
        own["tool_calls"] = [theirs | {"function": ours["function"]} for theirs, ours in pairs]
    stop = node.turn and node.turn.stop_string
    if stop and text_of(sent).rstrip().endswith(stop.strip() or stop):
        own["content"] = text_of(own) + stop
    if closing := markers.closing(node.reply, node.before()):
        # A template closes the reasoning and the calls that a parser took out of the content.
        is_raw = text_of(own).strip() == reply.raw_text.strip()
        own["content"] = text_of(own) + (closing if is_raw else markers.closing_of(text_of(own)))
    return own


def _named(messages: list[Message], *replies: Message) -> list[Message]:
    """Some templates show which tool a result is from, and OpenAI's messages have only the call's id."""
    names = {
        call.get("id"): call["function"]["name"] for reply in replies for call in reply.get("tool_calls", ())
    }
    return [
        {"name": names[each["tool_call_id"]]} | each if each.get("tool_call_id", "") in names else each
        for each in messages
    ]


class PrefixIndex:
    """Turns, by the bytes of their prompt and reply. It keeps only hashes, and reads a prompt once."""

    def __init__(self) -> None:
        self._nodes: dict[bytes, Node] = {}
        self._lengths: list[int] = []

    def add(self, data: bytes, node: Node) -> None:
        self._nodes[xxhash.xxh3_128_digest(data)] = node
        bisect.insort(self._lengths, len(data))

    def longest(self, data: bytes) -> tuple[Node, int] | None:
        """The turn with the most bytes that `data` begins with, and their number."""
        digest, read, found = xxhash.xxh3_128(), 0, None
        for length in self._lengths[: bisect.bisect(self._lengths, len(data))]:
            digest.update(data[read:length])
            read = length
            if node := self._nodes.get(digest.digest()):
                found = node, length
        return found

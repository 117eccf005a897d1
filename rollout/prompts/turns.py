"""Finds the ids that a chat template puts between a sampled reply and the next one.

The reply is rendered as a placeholder and cut away. So it does not matter how the template would rewrite it or earlier
turns, and neither the BOS nor a default system prompt is repeated.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import dropwhile, takewhile
from typing import Any

from rollout.errors import InputError
from rollout.prompts.chat import Message, images_of, name_of, text_of
from rollout.prompts.codec import Codec
from rollout.prompts.images import Encoded
from rollout.prompts.markers import markers_of

_END = "zqreplyqz"
_NAME = "zqnameqz"
_ID = "zqid"
SYSTEM_ROLES = ("system", "developer")


def continuation(
    codec: Codec,
    history: list[Message],
    reply: Sequence[int],
    messages: list[Message],
    options: Mapping[str, Any],
    continues: bool = False,
    before: Iterable[int] = (),
) -> tuple[Encoded, list[Message]]:
    """The ids that follow `reply`, to give `messages` and ask for another. Also what to add to the history.

    With `continues`, the last of the messages is the beginning of that next reply. The ids first close any thinking or
    call that `reply` was cut off in. `before` are the ids before it, backwards.
    """
    options, errors = opening(options, continues), []
    said = codec.backend.decode(list(reply), skip_special_tokens=False)
    closing = codec.encode_text(markers_of(codec, options).closing(reply, before), special_tokens=False)
    for added in _stand_ins(messages, _called(said, options.get("tools") or ())):
        try:
            after = _after_reply(codec, [*history, *added], options)
            ids = codec.encode_text(after, special_tokens=False)
            ids = ids[_already_sampled(codec, history, added, ids, [*reply, *closing], options) :]
        except InputError as error:
            errors.append(error)
            continue
        if any(each["role"] in SYSTEM_ROLES and text_of(each).strip() not in after for each in messages):
            raise InputError(
                "this chat template moves a system message to the top, so none can follow a reply"
            )
        rest = codec.backend.decode(ids, skip_special_tokens=False)
        for stand_in, field in ((_NAME, "name"), (_ID, "tool_call_id")):
            if stand_in in rest:
                raise InputError(
                    f"this chat template shows which call a result answers: give the message its {field!r}"
                )
        if closing:  # some templates end a call with fewer markers than they open it with
            ids = closing + list(dropwhile((codec.added_tokens.keys() & closing).__contains__, ids))
        return codec.images.place_chat(ids, messages), [blanked(added[0]), *added[1:]]
    raise errors[0]


def opening(options: Mapping[str, Any], continues: bool = False) -> dict[str, Any]:
    """The template's keywords for a chat that gets a new reply, or whose last message goes on."""
    return {**options, "add_generation_prompt": not continues, "continue_final_message": continues}


def _called(said: str, tools: Sequence[Any]) -> list[str]:
    """The tools that a reply calls, in order. A name in prose does not count."""
    if addressed := re.findall(r"(?:to=functions\.|<\|tool_call>call:)([\w.-]+)", said):
        return addressed
    names = "|".join(map(re.escape, filter(None, map(name_of, tools))))
    return re.findall(rf"""["'=>\]\[]({names})(?=["'<>({{\[\n])""", said) if names else []


def _stand_ins(messages: list[Message], called: list[str]) -> Iterator[list[Message]]:
    """A placeholder reply and the messages. Before tool results it makes a call for each, or one call, or none."""
    answers = takewhile(lambda message: message["role"] != "assistant", messages)
    if results := [message for message in answers if message["role"] in ("tool", "ipython")]:
        called = (
            called
            if len(called) == len(results)
            else called[:1] * len(results)
            if len({*called}) == 1
            else []
        )
        calls, answered = list[dict[str, Any]](), {}
        for number, result in enumerate(results):
            name = result.get("name") or (called[number] if called else _NAME)
            call_id = result.get("tool_call_id") or f"{_ID}{number:05}"  # some templates want nine characters
            calls.append(
                {"id": call_id, "type": "function", "function": {"name": name, "arguments": {"a": _END}}}
            )
            answered[id(result)] = result | {"name": name, "tool_call_id": call_id}
        named = [answered.get(id(message), message) for message in messages]
        yield [{"role": "assistant", "content": "", "tool_calls": calls}, *named]
        if len({call["function"]["name"] for call in calls}) == 1 < len(calls):
            yield [{"role": "assistant", "content": "", "tool_calls": calls[:1]}, *named]
    yield [{"role": "assistant", "content": _END}, *messages]


def blanked(reply: Message) -> Message:
    """A reply as an earlier turn. A template needs the roles so far, and what a reply said is never used."""
    calls = [
        call | {"function": call["function"] | {"arguments": {"a": "."}}}
        for call in reply.get("tool_calls", ())
    ]
    return reply | ({"content": "", "tool_calls": calls} if calls else {"content": "."})


def _after_reply(codec: Codec, messages: list[Message], options: Mapping[str, Any]) -> str:
    _, found, after = codec.template.render(messages, options).rpartition(_END)
    if not found:
        raise InputError("this chat template leaves out earlier replies; give the observation as token ids")
    return after


def _already_sampled(
    codec: Codec,
    history: list[Message],
    added: list[Message],
    ids: list[int],
    reply: list[int],
    options: Mapping[str, Any],
) -> int:
    """How many of `ids` the real reply stands in for: the rest of a placeholder's call, and the end of its turn."""
    tokens, eos, last = codec.added_tokens, codec.model.eos_token_ids, reply[-1]
    alone = _after_reply(codec, [*history, added[0]], opening(options) | {"add_generation_prompt": False})
    own = codec.encode_text(alone, special_tokens=False)
    shared = len(list(takewhile(bool, map(operator.eq, own, ids))))
    # The turn ends in what a last reply has too, or with the next token, where the next speaker's tag is the stop.
    marks = [at for at, token in enumerate(ids[: max(shared + 1, 3)]) if token in tokens]
    if calls := "tool_calls" in added[0]:
        ends = [at for at in marks if ids[at] in eos] or [
            at for at in marks if at < shared + (len(own) > shared)
        ][-1:]
        if not ends and not shared:
            raise InputError(
                "cannot tell where this chat template ends a tool call; give the result as token ids"
            )
    else:
        ends = [at for at in marks if at < 3]
    if not ends:
        return shared if calls else 0
    closing = ends[0]
    found = [at for at in marks if ids[at] == last and at < max(shared, closing + 1)]
    if found:
        return next((at for at in found if at >= closing), found[-1]) + 1
    # Some templates have several ends, such as one for the last reply and one for earlier ones.
    ending = own[closing : own.index(last, closing) + 1] if last in own[closing:] and last in tokens else []
    if ending and reply[-len(ending) :] == ending:
        return max(shared, closing + 1)
    is_end = any(token in tokens for token in own[closing:])
    source = codec.template.source(options, any(map(images_of, [*history, *added])))
    if is_end and last in eos and last in tokens and tokens[last].content in source:
        return closing + 1
    return closing if calls else 0

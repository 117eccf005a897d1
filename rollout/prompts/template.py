"""Renders a chat with the model's template, and proves that the template took in every part of it.

Templates disagree on the form of content and of a tool call's arguments. Given the wrong one, many render an empty
turn or a Python repr, and raise nothing. So each shape of chat is first rendered with markers in place of its text, in
one form after another, until every marker comes out once. If none does, the chat is refused.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import logging
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash
from cachetools import LRUCache

from rollout.errors import InputError, one_line
from rollout.prompts.chat import Message, images_of, map_calls, name_of, text_of

log = logging.getLogger(__name__)

_OURS = ("tokenize", "return_tensors", "return_dict", "padding", "truncation", "max_length", "messages")
_TRANSFORMERS = ("tools", "documents", "chat_template", "add_generation_prompt", "continue_final_message")
_KEY = "zq_key"
_MARKER = re.compile(r"zq\d+qz")


class _Form(NamedTuple):
    """One way to give a template the same messages."""

    parts: bool
    """Content is a list of parts, and not one text."""
    arguments_as_text: bool
    null_content: bool
    """A message that only calls tools has None for content, and not an empty text."""

    def apply(self, messages: Sequence[Message]) -> list[Message]:
        return [map_calls(message | {"content": self._content(message)}, self._call) for message in messages]

    def _content(self, message: Message) -> Any:
        if images_of(message):
            return [{"type": "image"} if part["type"] == "image" else part for part in message["content"]]
        text = text_of(message)
        if self.null_content and not text and message.get("tool_calls"):
            return None
        return [{"type": "text", "text": text}] if self.parts else text

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call.get("arguments") or {}
        if self.arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif isinstance(arguments, str) and not self.arguments_as_text:
            with contextlib.suppress(ValueError):  # a model may have written anything
                arguments = json.loads(arguments)
        return call | {"arguments": arguments}


_FORMS = [_Form(*flags) for flags in itertools.product((False, True), repeat=3)]


class ChatTemplate:
    """The template of a transformers tokenizer. `options` are `apply_chat_template`'s keywords, with `tools`.

    The template of a vision model's processor renders chats that have images, and all if the tokenizer has none.
    """

    def __init__(self, tokenizer: Any, for_images: str | None = None) -> None:
        self._tokenizer, self._for_images = tokenizer, for_images
        self._forms, self._lock = LRUCache[bytes, _Form | str](4096), threading.Lock()
        self._warn = functools.cache(log.warning)

    def source(self, options: Mapping[str, Any], has_images: bool = False) -> str:
        """The Jinja text that renders a chat with these keywords. It is empty if there is none."""
        given, own = options.get("chat_template"), self._tokenizer.chat_template
        if not given and self._for_images and (has_images or not own):
            return self._for_images
        if not given and not own:
            return ""
        try:  # a tokenizer may have several, which are picked by name or by `tools`
            return str(self._tokenizer.get_chat_template(given or None, options.get("tools")))
        except (ValueError, TypeError) as error:
            raise InputError(f"no chat template can be picked: {one_line(error)}") from None

    def sources(self, options: Mapping[str, Any]) -> str:
        """Every text that may render a chat with these keywords, with or without tools and images."""
        plain, with_tools = self.source(options), self.source({**options, "tools": []})
        return "\n".join(dict.fromkeys([plain, with_tools, self.source(options, has_images=True)]))

    def render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        """`messages` come from `as_messages`."""
        if not (source := self.source(options, any(map(images_of, messages)))):
            raise InputError("this model has no chat template; give text or token ids")
        if source is self._for_images:
            options = {**options, "chat_template": source}
        for key in options:
            if key in _OURS:
                raise InputError(f"chat_template_kwargs cannot set {key!r}")
            if key not in _TRANSFORMERS and key not in source:
                self._warn(f"the chat template never reads {key!r}, so it has no effect")
        if messages[-1]["role"] == "assistant" and not {*options} & {*_TRANSFORMERS[-2:]}:
            self._warn(
                "a chat ends with an assistant's message, and gets another reply after it: to go on with that "
                "message, give chat_template_kwargs={'continue_final_message': True}"
            )
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        return self._apply(self._form_for(messages, options).apply(messages), options)

    def _apply(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # noqa: BLE001 - a template can raise anything
            raise InputError(f"the chat template refused the messages: {one_line(error)}") from None

    def _form_for(self, messages: Sequence[Message], options: Mapping[str, Any]) -> _Form:
        marked, markers = _marked(messages)
        shape = [(m["role"], m["content"], len(m.get("tool_calls", ())), *m) for m in marked]
        settings = {k: [*map(name_of, v)] if k == "tools" and v else v for k, v in options.items()}
        key = xxhash.xxh3_128_digest(ascii((shape, settings)).encode())
        with self._lock:
            found = self._forms.get(key)
        if found is None:
            found = self._search(marked, markers, options)
            with self._lock:
                self._forms[key] = found
        if isinstance(found, str):
            raise InputError(found)
        return found

    def _search(
        self, marked: list[Message], markers: dict[str, str], options: Mapping[str, Any]
    ) -> _Form | str:
        """The first form that the template renders whole, or else why the nearest one is not."""
        nearest: list[tuple[float, str]] = []
        for form in _FORMS:
            try:
                text = self._apply(form.apply(marked), options)
            except InputError as error:
                nearest.append((1.5, str(error)))  # it says more than a form that loses several parts
                continue
            if not (faults := list(_faults(text, markers, options.get("tools") or ()))):
                return form
            nearest.append((len(faults), f"this model's chat template {faults[0]}"))
        return min(nearest, key=lambda each: each[0])[1]


def _marked(messages: Sequence[Message]) -> tuple[list[Message], dict[str, str]]:
    """The chat with markers for its text and arguments, and what each marker that must come out stands for."""
    marked, markers = [], dict[str, str]()

    def mark(what: str) -> str:
        markers[marker := f"zq{len(markers)}qz"] = what
        return marker

    for number, message in enumerate(messages):
        where = f"message {number} ({message['role']})"
        if images_of(message):
            content: Any = [
                {"type": "image", "image": None}
                if part["type"] == "image"
                else part | {"text": mark(f"a text of {where}")}
                for part in message["content"]
            ]
        else:
            content = mark(f"the content of {where}") if text_of(message) else ""
        message = message | {"content": content}
        what = f"a tool call of {where}"
        marked.append(map_calls(message, lambda call, what=what: call | {"arguments": {_KEY: mark(what)}}))  # type: ignore[misc]
    return marked, markers


def _faults(text: str, markers: Mapping[str, str], tools: Sequence[Any]) -> Iterator[str]:
    """It reads the text once, since an agent's chat may have thousands of markers."""
    places = defaultdict[str, list[int]](list)
    for match in _MARKER.finditer(text):
        places[match[0]].append(match.start())
    for marker, what in markers.items():
        if len(found := places[marker]) != 1:
            yield f"{'repeats' if found else 'leaves out'} {what}"
        elif text.endswith((": '", "['"), 0, found[0]) and text.startswith(f"{marker}'", found[0]):
            yield f"renders {what} as a Python repr"
        elif text.endswith('\\"', 0, found[0]) and text.startswith(f'{marker}\\"', found[0]):
            yield f"encodes {what} twice"
    if "{'type': 'text'" in text or "{'type': 'image'" in text:
        yield "renders content as a Python repr"
    if missing := [name for name in map(name_of, tools) if name and name not in text]:
        yield f"leaves out the tool {missing[0]!r}: describe it in a message instead"

"""How a model writes its calls, and whether a parser has read some just as they were sampled.

vLLM's parsers make the best of a bad call: they drop an argument that is not closed, or a call with no name. An agent
would then run something that the model never wrote.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pydantic_core
from vllm.parser.engine.parser_engine_config import ParserState

from rollout.gateway.parsers import EXAMPLE_ARGUMENTS
from rollout.prompts.markers import GEMMA_QUOTE

_MARKER = r"<[^<>\s]+>|\[[A-Z_]+\]"
_START_NAMES = ("tool_calls_start_token", "tool_call_start_token", "bot_token")
_END_NAMES = ("tool_calls_end_token", "tool_call_end_token")
_CALL_STATES = (ParserState.TOOL_PREAMBLE, ParserState.TOOL_NAME, ParserState.TOOL_ARGS)
_ENVELOPE = {"name", "arguments", "parameters", "type", "function", "json"}
_LITERALS = {"true", "false", "null", "none", "r"}
"""A parser may spell these in another way. The last is the prefix of Python's raw strings."""
_CALL_ID = re.compile(r'"id":\s*"[\w-]*"|\[CALL_ID\]\w*')
_INNER_ENDS = ("}", "</function>")
"""A call that ends so is whole, although the model has left out its last marker."""


class CallFormat:
    """Learned from a tool `parser`, and from an `example` of a call as the model's template writes it."""

    def __init__(self, parser: Any, example: str) -> None:
        config = getattr(getattr(parser, "_parser_engine", None), "parser_engine_config", None)
        self.starts = _starts(parser, config, example)
        """A call may begin at any of these."""
        self.bare_starts: tuple[str, ...] = () if self.starts else ("",)
        """Or with one of these, at the beginning of the text."""
        if example.startswith(("{", "[")) and not example.startswith(self.starts):
            self.bare_starts = (example[0],)
        elif config and config.complete_tool_call_validator:
            self.bare_starts = ("{",)
        self.end = _end(parser, config, example)
        """Empty if no marker ends a call."""
        self._next_start = re.compile("|".join([*map(re.escape, self.starts), r"\Z"]))
        markup = " ".join([example, *self.starts, self.end, *(config.terminal_literals if config else ())])
        own_words = _words(json.dumps(["weather", EXAMPLE_ARGUMENTS]))
        self._markup = (set(_words(markup)) - set(own_words)) | _ENVELOPE | _LITERALS
        self._knows_markup = bool(example or config)
        tags = {(each[0], f"</{each[1]}>") for each in re.finditer(r"<(\w+)[=>]", markup)}
        self._tags = [(start, end) for start, end in tags if end in markup and end != self.end]
        self._quote = GEMMA_QUOTE if GEMMA_QUOTE in markup else None

    def is_closed(self, text: str) -> bool:
        """Whether the last call has its end."""
        last = text[max([0, *map(text.rfind, self.starts)]) :]
        ends = [self.end] if self.end and text.startswith(self.starts) else ["}", ")]", self.end or "}"]
        return any(end in last for end in ends)

    def text_beside(self, text: str, parsed: str | None) -> str:
        """What stands between and after the calls. Most parsers leave that out of the text that they have `parsed`."""
        if not (self.end and text.startswith(self.starts)):
            return parsed or ""
        *between, last = text.split(self.end)[1:] or [""]
        gaps = [self._next_start.split(each, 1) for each in between]
        # An end that no start follows was inside an argument.
        return "".join(gap for gap, call in gaps if call) + self._next_start.split(last, 1)[0]

    def is_faithful(self, text: str, calls: Sequence[Any], beside: str) -> bool:
        """Whether the calls are whole, and each word of the text is markup, or is in the `calls` or `beside` them."""
        if not (self.is_closed(text) or text.rstrip().endswith(_INNER_ENDS)):
            return False
        if any(text.count(start) != text.count(end) for start, end in self._tags):
            return False
        if self._quote and text.count(self._quote) % 2:
            return False
        if not self._knows_markup:
            return True
        kept = [beside, *(each for call in calls for each in (call.name, *_texts(arguments_of(call))))]
        lost = Counter(_words(_CALL_ID.sub(" ", text))) - Counter(
            re.findall(r"\w+", " ".join(kept).casefold())
        )
        return lost.keys() <= self._markup


def arguments_of(call: Any) -> dict[str, Any] | None:
    """None unless they are an object that every client can read: no NaN, half a surrogate pair or endless nesting."""
    try:
        arguments = pydantic_core.from_json(call.arguments.encode())
        json.dumps(arguments, allow_nan=False)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def _starts(parser: Any, config: Any, example: str) -> tuple[str, ...]:
    found = [*re.findall(f"^(?:{_MARKER})", example), *(getattr(parser, name, None) for name in _START_NAMES)]
    if config:
        for (state, name), transition in config.transitions.items():
            if state is ParserState.CONTENT and transition.next_state in _CALL_STATES:
                spellings = config.terminals.get(name, ())
                found += [spellings] if isinstance(spellings, str) else spellings
    return tuple(dict.fromkeys(each for each in found if isinstance(each, str) and len(each) > 1))


def _end(parser: Any, config: Any, example: str) -> str:
    """The outermost, where one marker ends each call and another all of them."""
    last = re.findall(f"(?:{_MARKER})$", example)
    found = [getattr(parser, name, None) for name in _END_NAMES]
    if config:
        found += [*config.terminal_literals.intersection(last), config.terminal_literal("TOOL_END")]
    found = [each for each in found if isinstance(each, str) and (each in example or not example)]
    return next(filter(None, [*found, *last]), "")


def _words(text: str) -> list[str]:
    """Without numbers and words that touch an escape, which a parser may spell in another way."""
    words = re.findall(r"[\w\\]+", text.casefold())
    return [word for word in words if "\\" not in word and not word[0].isdigit()]


def _texts(value: Any) -> Iterator[str]:
    """Every key and string in a JSON value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(each)

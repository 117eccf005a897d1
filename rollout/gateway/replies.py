"""Reads a reply in the same way, whether it is streamed or not.

vLLM has two parsers for each model, one for streams and one for whole replies, and they disagree on bad calls. Here a
`Splitter` gives out the reasoning and text in both cases, and the parser for whole replies reads the calls at the end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from vllm.entrypoints.generate.base.protocol import DeltaFunctionCall, DeltaMessage, DeltaToolCall
from vllm.parser.abstract_parser import DelegatingParser
from vllm.renderers.chat_utils import make_tool_call_id
from vllm.tool_parsers.utils import find_tool_name

from rollout.gateway.call_format import CallFormat, arguments_of
from rollout.gateway.parsers import quiet
from rollout.gateway.splitter import ReplyMarkers, Splitter

OnBadCall = Callable[[str, list[int]], None]
"""Takes the cause, and the reply's tokens."""
_LABEL = "thought\n"
"""Gemma writes it after the start of its thinking."""
_TAIL_TOKENS = 64
_HOLDS_ALL = ReplyMarkers(bare_call_starts=("",))


class Parts(NamedTuple):
    """Of a reply, or of a piece of one."""

    reasoning: str
    text: str
    calls: Sequence[Any] = ()


@dataclass(frozen=True)
class ReplyFormat:
    """What the parsers of one model's replies share."""

    parser: Any
    """vLLM's class."""
    calls_parser: Any
    """The same, for a text that has no thinking."""
    calls: CallFormat | None
    dropped: frozenset[str]
    eos_token_ids: Collection[int]
    on_bad_call: OnBadCall


def reply_parser(
    parser: Any, tokenizer: Any, example: str, eos_token_ids: Collection[int], on_bad_call: OnBadCall
) -> Any:
    """The class to use in place of vLLM's `parser`. `example` is a call as the model's template writes it."""
    one = parser(tokenizer)
    calls = CallFormat(one.tool_parser, example) if one.tool_parser else None
    drops = any(each and each.engine_based_streaming for each in (one.tool_parser, one.reasoning_parser))
    dropped = frozenset(each for each in tokenizer.all_special_tokens if drops and each not in example)
    calls_parser = type(parser.__name__, (parser,), {"reasoning_parser_cls": None})
    shared = ReplyFormat(parser, calls_parser, calls, dropped, eos_token_ids, on_bad_call)
    return type(parser.__name__, (ReplyParser, parser), {"_format": shared})


class ReplyParser(DelegatingParser):
    """Parses one reply. If any of its calls is bad, it has no calls, and they are text as they were sampled."""

    _format: ReplyFormat

    def __init__(self, tokenizer: Any, tools: Any = None, **settings: Any) -> None:
        super().__init__(tokenizer, tools, **settings)
        self._arguments = {"tokenizer": tokenizer, "tools": tools, **settings}
        self._prompt_ids: Sequence[int] = ()
        self._splitter: Splitter | None = None
        self._sampled_ids: list[int] = []
        self._is_split, self._is_finished, self._thinking_tokens = True, False, 0

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        self._prompt_ids = prompt_token_ids
        super().set_prompt_token_ids(prompt_token_ids)

    def parse(
        self,
        model_output: str,
        request: Any,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> tuple[str | None, str | None, list[Any]]:
        reasoning, text, calls = self._read(model_output, model_output_token_ids, request, True)
        return reasoning or None, text or None, list(calls)

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> DeltaMessage | None:
        if self._splitter is None and prompt_token_ids is not None:
            self.set_prompt_token_ids(prompt_token_ids)
        reasoning, text, calls = self._read(delta_text, delta_token_ids, request, finished)
        fields = {
            "reasoning": request.include_reasoning and reasoning,
            "content": text,
            "tool_calls": [_as_delta(index, call) for index, call in enumerate(calls)],
        }
        fields = {name: value for name, value in fields.items() if value}
        return DeltaMessage(**fields) if fields else None

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        """vLLM's count reads the whole reply, so a stream has an estimate until its end."""
        return super().count_reasoning_tokens(token_ids) if self._is_finished else self._thinking_tokens

    def _read(self, new: str, ids: Sequence[int], request: Any, finished: bool) -> Parts:
        if self._splitter is None:
            markers = self._markers(request)
            self._is_split, self._splitter = markers is not None, Splitter(markers or _HOLDS_ALL)
        self._sampled_ids += ids
        reasoning, text = self._splitter.feed(new, finished)
        if reasoning:
            self._thinking_tokens = len(self._sampled_ids)
        if not finished:
            return Parts(reasoning, text)
        self._is_finished, (blank, held) = True, self._splitter.calls()
        if not held:
            return Parts(reasoning, text)
        rest = (
            self._read_calls(blank, held, request)
            if self._is_split
            else self._read_whole(blank + held, request)
        )
        return Parts(reasoning + rest.reasoning, text + rest.text, rest.calls)

    # Where the parts begin.

    def _markers(self, request: Any) -> ReplyMarkers | None:
        """None for a format that only vLLM's parser can split."""
        if self._format.parser.parse is not DelegatingParser.parse:
            return None
        markers, calls = self._thinking_markers(request), self._format.calls
        if markers is None or calls is None or not _may_call(request):
            return markers
        is_json = request.tool_choice != "auto" and self.tool_parser.supports_required_and_named
        return replace(
            markers, call_starts=calls.starts, bare_call_starts=("",) if is_json else calls.bare_starts
        )

    def _thinking_markers(self, request: Any) -> ReplyMarkers | None:
        """They depend on the prompt and the template's switches, so vLLM's parser is asked about short replies."""
        plain = ReplyMarkers(dropped=self._format.dropped)
        if (parser := self.reasoning_parser) is None:
            return plain
        split = functools.partial(self._split_thinking, request)
        start, end = parser.reasoning_start_str or "", parser.reasoning_end_str
        has_ended = self.is_reasoning_end(self._prompt_ids)
        thought, answer = split(f"{start}{_LABEL}A{end}B") if end else ("", "")
        if answer != "B" or thought not in ("A", f"{_LABEL}A"):
            return plain if has_ended else None
        starts = tuple(filter(None, (start, start + _LABEL if thought == "A" else "")))
        is_thinking = not has_ended and bool(split("A")[0])
        if not is_thinking:
            tail = self.model_tokenizer.decode(self._prompt_ids[-_TAIL_TOKENS:])
            is_thinking = tail.rstrip().endswith(tuple(each.rstrip() for each in starts))
        call_starts = self._format.calls.starts if self._format.calls else ()
        implicit_ends = tuple(each for each in call_starts if split(f"{start}A{each}")[1] == each)
        return ReplyMarkers(is_thinking, starts, end, implicit_ends, dropped=plain.dropped)

    def _split_thinking(self, request: Any, reply: str) -> tuple[str, str]:
        reasoning, text = self.extract_reasoning(reply, request)
        return (reasoning or "").strip(), (text or "").strip()

    # What was held back.

    def _read_calls(self, blank: str, held: str, request: Any) -> Parts:
        form = self._format.calls
        assert form is not None
        whole = self._with_end(form, held)
        _, parsed, calls = self._parse_with(self._format.calls_parser, whole, request)
        is_forced = request.tool_choice != "auto"
        if not (calls or is_forced or held.startswith(form.starts) or '"name"' in held):
            return Parts("", blank + held)  # such as an answer in JSON
        beside = form.text_beside(whole, parsed)
        if self._is_cut() and not (form.is_closed(whole) and calls and not _fault(calls)):
            fault: str | None = "cut_off"
        elif not (fault := _fault(calls)) and not (calls and form.is_faithful(whole, calls, beside)):
            fault = "malformed"
        self._count(fault, calls, request)
        if fault:
            return Parts("", blank + held)
        return Parts("", blank + beside if beside.strip() else "", calls)

    def _read_whole(self, reply: str, request: Any) -> Parts:
        """Nothing tells where the last call ends, so a reply that is cut off has none."""
        parts = self._parse_with(self._format.parser, reply, request)
        if not parts.calls:
            return parts
        if not _may_call(request):
            return Parts("", reply)
        self._count(fault := "cut_off" if self._is_cut() else _fault(parts.calls), parts.calls, request)
        return Parts("", reply) if fault else parts

    def _parse_with(self, kind: Any, text: str, request: Any) -> Parts:
        parser = kind(**self._arguments)
        parser.set_prompt_token_ids(self._prompt_ids)
        ids = () if self._is_split else self._sampled_ids
        try:
            with quiet(parser):
                reasoning, content, calls = parser.parse(text, request, True, ids)
        except Exception:  # noqa: BLE001 - a model can write anything, and that is no fault of the service
            return Parts("", text)
        return Parts(reasoning or "", content or "", calls or ())

    def _with_end(self, form: CallFormat, held: str) -> str:
        """A stop string or token is left out of the text, although it may be the end of a call."""
        if not form.end or form.is_closed(held):
            return held
        sampled = self.model_tokenizer.decode(self._sampled_ids)
        _, found, after = sampled.rpartition(held)
        before, end, _ = after.partition(form.end)
        return held + before + end if found and end else held

    def _is_cut(self) -> bool:
        """Whether a token limit or a stop string ended it, and not the model."""
        return self._sampled_ids[-1] not in self._format.eos_token_ids

    def _count(self, fault: str | None, calls: Sequence[Any], request: Any) -> None:
        if not fault and not all(find_tool_name(request.tools, call.name) for call in calls):
            fault = "unknown_tool"
        if fault:
            self._format.on_bad_call(fault, self._sampled_ids)


def _may_call(request: Any) -> bool:
    return bool(request.tools) and request.tool_choice not in ("none", None)


def _fault(calls: Sequence[Any]) -> str | None:
    if not all(call.name.strip() and call.name.isprintable() for call in calls):
        return "malformed"
    return "bad_arguments" if any(arguments_of(call) is None for call in calls) else None


def _as_delta(index: int, call: Any) -> DeltaToolCall:
    function = DeltaFunctionCall(name=call.name, arguments=call.arguments)
    return DeltaToolCall(index=index, id=call.id or make_tool_call_id(), type="function", function=function)

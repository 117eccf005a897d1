"""Picks vLLM's tool and reasoning parsers for a model. One is picked only if it reads back what the template writes."""

from __future__ import annotations

import json
import logging
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager

from rollout.errors import InputError
from rollout.prompts.chat import Message
from rollout.prompts.codec import Codec
from rollout.prompts.turns import opening

_TOOL_PARSERS = {
    "<seed:tool_call>": ["seed_oss"],
    "<minimax:tool_call>": ["minimax_m2"],
    "<function=": ["qwen3_coder"],
    "<arg_key>": ["glm47", "poolside_v1"],
    "<tool_call>": ["hermes"],
    "<|tool_call>": ["gemma4"],
    "<|tool_calls_section_begin|>": ["kimi_k2"],
    "<|tool_call_start|>": ["lfm2"],
    "[TOOL_CALLS]": ["mistral"],
    "<function_calls>": ["olmo3"],
    "tool\u2581call\u2581begin": ["deepseek_v3", "deepseek_v31"],
    "DSML": ["deepseek_v41", "deepseek_v4", "deepseek_v32"],
    "<|start_header_id|>": ["llama3_json"],
}
_REASONING_PARSERS = {
    "<seed:think>": ["seed_oss"],
    "<|channel>": ["gemma4"],
    "[THINK]": ["mistral"],
    "</think>": ["qwen3", "deepseek_v3", "deepseek_r1", "olmo3"],
    "<think>": ["deepseek_r1", "olmo3"],
}
"""The parsers to try, by a text in the template."""

_QUESTION: Message = {"role": "user", "content": "Question"}
EXAMPLE_ARGUMENTS = {"city": "Oslo", "days": 2}
_FIELDS = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "Many."},
}
_TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Looks.",
        "parameters": {"type": "object", "properties": _FIELDS},
    },
}
_CALL = {
    "id": "call00000",
    "type": "function",
    "function": {"name": "weather", "arguments": EXAMPLE_ARGUMENTS},
}
_THINKS = {"enable_thinking": True, "thinking": True}
_is_quiet = ContextVar("is_quiet", default=False)


class ParserChoice:
    """Tries parsers on a model's own template. `options` are the template's keywords."""

    def __init__(self, codec: Codec, tokenizer: Any, template: str, options: Mapping[str, Any]) -> None:
        self._codec, self._tokenizer, self._template, self._options = codec, tokenizer, template, options

    def tool_parser(self) -> str | None:
        return next(filter(self.example_call, self._candidates(_TOOL_PARSERS)), None)

    def example_call(self, parser: str) -> str:
        """A call as the template writes it, or nothing if this tool parser cannot read that."""
        options = {**self._options, "tools": [_TOOL]}
        if (texts := self._exchange({"content": "", "tool_calls": [_CALL]}, options)) is None:
            return ""
        _, text, calls = self._parse(*texts, options, tool_parser_name=parser, enable_auto_tools=True)
        if [(call.name, json.loads(call.arguments)) for call in calls or ()] != [
            ("weather", EXAMPLE_ARGUMENTS)
        ]:
            return ""
        thinking, end, call = texts[1].rpartition("</think>")
        beside = (text or "").replace(thinking + end, "").strip()
        return call.strip().removeprefix(beside).removesuffix(beside).strip()

    def reasoning_parser(self) -> str | None:
        """A template may know of thinking although its model never thinks. So it must have a switch, or open it."""
        switch = {key: value for key, value in _THINKS.items() if f"{key} " in self._template}
        options = {**self._options, **switch}
        thought = dict.fromkeys(["reasoning", "reasoning_content"], "Hmm.") | {"content": "Answer"}
        if (texts := self._exchange(thought, options)) is None:
            return None
        prompt, reply = texts
        if is_open := prompt.rstrip().endswith("<think>"):
            reply = "Hmm.</think>Answer"  # some templates drop even the last reply's thinking
        elif "enable_thinking" not in switch:
            return None
        elif "<|channel>" in self._template:  # Gemma's may render thinking only before a call
            reply = "<|channel>thought\nHmm.<channel|>Answer"
        for name in self._candidates(_REASONING_PARSERS):
            parts = self._parse(prompt, reply, options, reasoning_parser_name=name)[:2]
            if [(part or "").strip() for part in parts] == ["Hmm.", "Answer"] and self._reads_plain(
                name, is_open
            ):
                return name
        return None

    def _reads_plain(self, name: str, was_open: bool) -> bool:
        """Where the template by default asks for no thinking, a bare answer must not be taken for thinking."""
        prompt, _ = self._exchange({"content": "Answer"}, self._options) or ("", "")
        ends = prompt.rstrip().endswith("<think>"), prompt.rstrip().endswith("</think>")
        if ends[0] or not (was_open or ends[1]):
            return True
        return (self._parse(prompt, "Answer", self._options, reasoning_parser_name=name)[1] or "") == "Answer"

    def _candidates(self, table: Mapping[str, list[str]]) -> list[str]:
        return list(
            dict.fromkeys(name for text, names in table.items() if text in self._template for name in names)
        )

    def _exchange(self, reply: Message, options: Mapping[str, Any]) -> tuple[str, str] | None:
        """A prompt, and the text that the template has after it for this reply, up to its end of turn."""
        try:
            prompt = self._codec.template.render([_QUESTION], opening(options))
            chat = [_QUESTION, {"role": "assistant", **reply}]
            whole = self._codec.template.render(chat, opening(options) | {"add_generation_prompt": False})
        except InputError:
            return None
        shared = len(list(takewhile(bool, map(operator.eq, prompt, whole))))
        if shared < len(prompt) and (tag := whole.rfind("<", 0, shared)) > whole.rfind(">", 0, shared):
            shared = tag
        ids = self._codec.encode_text(whole[shared:], special_tokens=False)
        end = next((at for at, token in enumerate(ids) if token in self._codec.model.eos_token_ids), len(ids))
        return prompt, self._codec.backend.decode(ids[:end], skip_special_tokens=False)

    def _parse(
        self, prompt: str, reply: str, options: Mapping[str, Any], **names: Any
    ) -> tuple[Any, Any, Any]:
        prompt_ids, ids = (self._codec.encode_text(text, special_tokens=False) for text in (prompt, reply))
        request = ChatCompletionRequest(messages=[dict(_QUESTION)], tools=options.get("tools"))
        try:
            kind = ParserManager.get_parser(**names, tokenizer=self._tokenizer)
            parser = kind(self._tokenizer, request.tools, chat_template_kwargs=dict(options))
            parser.set_prompt_token_ids(prompt_ids)
            with quiet(parser):
                return parser.parse(reply, request, enable_auto_tools=True, model_output_token_ids=ids)
        except Exception:  # noqa: BLE001 - a parser for another model can raise anything
            return None, None, None


@contextmanager
def quiet(parser: Any) -> Iterator[None]:
    """Drop what this parser logs meanwhile, such as a traceback for a text that it cannot read."""
    parts = parser, parser.tool_parser, getattr(parser.tool_parser, "_parser_engine", None)
    for module in {kind.__module__ for part in parts if part for kind in type(part).__mro__}:
        logging.getLogger(module).addFilter(_is_heard)
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def _is_heard(_: logging.LogRecord) -> bool:
    return not _is_quiet.get()

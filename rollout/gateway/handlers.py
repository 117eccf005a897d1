"""vLLM's handlers for the four APIs, on top of the service. Each tells the session what its agent was given."""

from __future__ import annotations

import asyncio
import json
import logging
import tempfile
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from vllm.config import ModelConfig
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages, wrap_data_with_event
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.openai.responses.protocol import ResponseCompletedEvent
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.openai.responses.streaming_events import (
    SimpleStreamingState,
    emit_simple_content_done,
    emit_simple_content_open,
)
from vllm.entrypoints.openai.responses.utils import (
    construct_chat_messages_with_tool_call,
    response_item_status,
)
from vllm.lora.request import LoRARequest
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.renderers.types import ChatTemplateConfig
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

from rollout.client.job import Job
from rollout.client.loop import ClientLoop
from rollout.errors import ConfigError, one_line
from rollout.gateway.call import current
from rollout.gateway.engine import FleetEngine
from rollout.gateway.fields import Abilities, unknown_efforts
from rollout.gateway.images import ImageAccess
from rollout.gateway.parsers import ParserChoice
from rollout.gateway.renderer import Renderer
from rollout.gateway.replies import reply_parser

log = logging.getLogger(__name__)
_EMPTY_TEXT = [
    wrap_data_with_event(json.dumps({"type": kind, "index": 0, **fields}), kind)
    for kind, fields in (
        ("content_block_start", {"content_block": {"type": "text", "text": ""}}),
        ("content_block_stop", {}),
    )
]


def _said(renderer: Renderer, choice: int, messages: Sequence[Any]) -> None:
    if (call := current.get()).session and call.choices:
        call.choices[0].said(choice, renderer.read(messages or [{"role": "assistant", "content": ""}]))


class Chat(OpenAIServingChat):
    """Chat completions."""

    def _finalize_response_message(self, message: Any, *, parser: Any) -> Any:
        """With a parser, a message that has no text has a `content` of None, here as in a stream."""
        if parser is not None:
            message.content = message.content or None
        return message

    async def chat_completion_full_generator(self, *args: Any, **kwargs: Any) -> Any:
        response = await super().chat_completion_full_generator(*args, **kwargs)
        if current.get().session:
            for choice in getattr(response, "choices", ()):
                _said(self.renderer, choice.index, [choice.message.model_dump(exclude_none=True)])
        return response

    async def chat_completion_stream_generator_raw(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        heard, records = defaultdict[int, _Heard](_Heard), current.get().session is not None
        async for chunk in super().chat_completion_stream_generator_raw(*args, **kwargs):
            for choice in getattr(chunk, "choices", ()):
                if choice.delta.role and self.parser_cls is not None:
                    choice.delta.content = None
                if records:
                    heard[choice.index].add(choice.delta)
                    if choice.finish_reason:
                        _said(self.renderer, choice.index, [heard.pop(choice.index).message()])
            yield chunk


class _Heard:
    """The message that a client puts together from a stream."""

    def __init__(self) -> None:
        self._content, self._reasoning = list[str](), list[str]()
        self._calls: dict[int, dict[str, Any]] = {}

    def add(self, delta: Any) -> None:
        self._content.append(delta.content or "")
        self._reasoning.append(delta.reasoning or "")
        for part in delta.tool_calls:
            call = self._calls.setdefault(
                part.index, {"id": part.id, "function": {"name": "", "arguments": ""}}
            )
            for name in call["function"]:
                call["function"][name] += getattr(part.function, name, None) or ""

    def message(self) -> dict[str, Any]:
        texts = {"content": "".join(self._content), "reasoning": "".join(self._reasoning) or None}
        return {"role": "assistant", "tool_calls": list(self._calls.values()), **texts}


class Messages(AnthropicServingMessages, Chat):
    """Anthropic's Messages. There a last message of the assistant is the beginning of the reply."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # This API has no count of reasoning tokens, for which vLLM would copy the whole reply at each event.
        self._include_reasoning_tokens_details = False

    @classmethod
    def to_chat_completion_request(cls, given: Any, **kwargs: Any) -> Any:
        request = super().to_chat_completion_request(given, **kwargs)
        if request.messages and request.messages[-1]["role"] == "assistant":
            request.add_generation_prompt, request.continue_final_message = False, True
        if given.thinking and given.thinking.type in ("enabled", "adaptive"):
            request.chat_template_kwargs = {"enable_thinking": True} | (request.chat_template_kwargs or {})
        return request

    async def message_stream_converter(self, generator: Any) -> AsyncIterator[str]:
        """An empty reply has one empty block, as it has without a stream."""
        is_empty = True
        async for event in super().message_stream_converter(generator):
            if is_empty and event.startswith("event: content_block_start"):
                is_empty = False
            elif is_empty and event.startswith("event: message_delta"):
                for each in _EMPTY_TEXT:
                    yield each
            yield event


class Responses(OpenAIServingResponses):
    """OpenAI's Responses. An empty reply has an empty message, so that the agent has something to send back."""

    def _make_response_output_items(self, request: Any, final_output: Any, *args: Any, **kwargs: Any) -> Any:
        items = super()._make_response_output_items(request, final_output, *args, **kwargs)
        status = response_item_status(final_output.finish_reason)
        if items and items[0].type == "reasoning":
            items[0].status = "completed" if items[1:] else status
        return items or [_empty_message(status)[-1].item]

    async def _process_simple_streaming_events(self, *args: Any) -> AsyncIterator[Any]:
        async for event in super()._process_simple_streaming_events(*args):
            yield event
        context, numbered = args[3], args[-1]
        if not context.streamed_output_items:
            events = _empty_message(response_item_status(context.last_output.outputs[0].finish_reason))
            context.streamed_output_items = [events[-1].item]
            for event in events:
                yield numbered(event)

    async def responses_stream_generator(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        """Clients raise or sample again after `response.incomplete`, so only the status tells of a token limit."""
        async for event in super().responses_stream_generator(*args, **kwargs):
            if event.type == "response.incomplete":
                yield ResponseCompletedEvent(
                    type="response.completed", sequence_number=event.sequence_number, response=event.response
                )
            else:
                yield event

    async def responses_full_generator(self, *args: Any, **kwargs: Any) -> Any:
        """A stream ends with this call too."""
        response = await super().responses_full_generator(*args, **kwargs)
        if hasattr(response, "output") and (call := current.get()).session:
            _said(self.renderer, 0, construct_chat_messages_with_tool_call(response.output))
            if call.on_response:
                call.on_response(response)
        return response


def _empty_message(status: Any) -> list[Any]:
    """Its events. The last has the item."""
    state = SimpleStreamingState()
    return [*emit_simple_content_open(state), *emit_simple_content_done(state, status)]


class Handlers:
    """Builds them for a service's model. A parser is named, `auto` to pick it, or None."""

    def __init__(
        self,
        loop: ClientLoop,
        names: Sequence[str],
        options: Mapping[str, Any],
        tool_parser: str | None,
        reasoning_parser: str | None,
        access: ImageAccess,
        engine_class: type[FleetEngine] = FleetEngine,
    ) -> None:
        codec, self._folder = loop.service.codec, tempfile.TemporaryDirectory(prefix="rollout-gateway-")
        config = _model_config(loop, Path(self._folder.name), names[0])
        if options.get("chat_template"):  # some of vLLM's parsers read their tokenizer's template
            Path(self._folder.name, "chat_template.jinja").write_text(codec.template.source(options), "utf-8")
        tokenizer, template = cached_tokenizer_from_config(config), codec.template.sources(options)
        choice = ParserChoice(codec, tokenizer, template, options)
        self.tool_parser = choice.tool_parser() if tool_parser == "auto" else tool_parser
        self.reasoning_parser = choice.reasoning_parser() if reasoning_parser == "auto" else reasoning_parser
        self._renderer = Renderer(config, tokenizer, codec, template, options, access)
        self._loop = loop
        self.ignored, self.bad_calls = Counter[str](), Counter[str]()
        """The hints that requests had, by name, and the replies with a tool call that cannot be read, by cause."""
        self._counted = WeakKeyDictionary[Job, set[int]]()
        """The places in each job of the samples that are in `bad_calls`."""
        self.engine = engine = engine_class(loop, self._renderer)
        self.models = OpenAIServingModels(engine, [BaseModelPath(name, names[0]) for name in names])
        defaults = {name: value for name, value in options.items() if name != "chat_template"}
        self._renderer.set_chat_template_config(
            ChatTemplateConfig(options.get("chat_template"), "string", default_chat_template_kwargs=defaults)
        )
        shared = {
            "request_logger": None,
            "enable_auto_tools": bool(self.tool_parser),
            "tool_parser": self.tool_parser,
            "reasoning_parser": self.reasoning_parser or "",
        }
        try:
            online = OnlineRenderer(config, self._renderer, **shared)
        except TypeError as error:
            self.close()
            raise ConfigError(f"the gateway's parsers: {one_line(error.__cause__ or error)}") from None
        engine.parser = online.parser
        markers = loop.service.launch.config.thinking_markers
        self.abilities = _abilities(template, online.parser and online.parser(tokenizer), markers[1])
        if "reasoning_effort" in template:
            chat = [{"role": "user", "content": "Hi"}]
            unknown = unknown_efforts(
                lambda given: codec.template.render(
                    chat, {**options, **{k: v for k, v in given.items() if k in template}}
                )
            )
            self.abilities = replace(self.abilities, unknown_efforts=unknown)
        if self.tool_parser:
            online.parser = _leaves_tools_open(online.parser)
        usage = {"enable_prompt_tokens_details": True}
        shared |= usage
        self.chat = Chat(engine, self.models, "assistant", online_renderer=online, **shared)
        self.messages = Messages(engine, self.models, "assistant", online_renderer=online, **shared)
        self.responses = Responses(engine, self.models, online, **shared)
        if engine.parser:
            example = choice.example_call(self.tool_parser) if self.tool_parser else ""
            parser = reply_parser(
                engine.parser, tokenizer, example, codec.model.eos_token_ids, self._count_bad_call
            )
            self.chat.parser_cls = self.messages.parser_cls = self.responses.parser = parser
        self.completions = OpenAIServingCompletion(
            engine, self.models, online_renderer=online, request_logger=None, **usage
        )

    async def find_adapters(self) -> Collection[str]:
        """Make each of the service's adapters a model that can be asked for, and return their names.

        One that was removed stays known, so that asking for it is a fault of the service and not a bad request.
        """
        known, names = self.models.lora_requests, await asyncio.to_thread(self._loop.adapters)
        for name in names:
            if name not in known and not self.models.is_base_model(name):
                known[name] = LoRARequest(name, len(known) + 1, name)
        return names

    def _count_bad_call(self, cause: str, ids: list[int]) -> None:
        """Once for a sample, although a retry has it parsed again."""
        job = current.get().choices[0].job
        counted = self._counted.setdefault(job, set())
        for slot, sample in enumerate(job._results):
            if sample is not None and slot not in counted and sample.token_ids == ids:
                counted.add(slot)
                self.bad_calls[cause] += 1
                return

    def close(self) -> None:
        self._renderer.shutdown()
        self._folder.cleanup()


def model_names(loop: ClientLoop, aliases: Sequence[str]) -> list[str]:
    """The base model's own, and then the others."""
    return [loop.service.launch.config.model, *([aliases] if isinstance(aliases, str) else aliases)]


def _abilities(template: str, parser: Any, thinking_end: str) -> Abilities:
    tools, reasoning = (parser.tool_parser, parser.reasoning_parser) if parser else (None, None)
    tags = tools is not None and tools.structural_tag_model is not None
    forces = tags or (tools is not None and tools.supports_required_and_named)
    if tools is not None and not tags:
        log.warning("this model's tool parser has no grammar for calls, so strict tools are not enforced")
    limits = reasoning is None or reasoning.reasoning_end_str in (None, thinking_end)
    return Abilities(template, tools is not None, reasoning is not None, forces, tags, limits)


def _leaves_tools_open(parser: Any) -> Any:
    """With a schema for the answer and no strict tool, vLLM's grammar would allow no call at all."""

    def adjust_request(self: Any, request: Any) -> Any:
        if request.extract_structured_outputs() is not None:
            self.tool_strict_level = ToolStrictLevel.FUNCTION
        return parser.adjust_request(self, request)

    return type(parser.__name__, (parser,), {"adjust_request": adjust_request})


def _model_config(loop: ClientLoop, folder: Path, name: str) -> Any:
    """From the files that the service sent, since this process may have no copy of the checkpoint."""
    model, args = loop.service.model, loop.service.launch.config.engine_args
    for file, data in model.files.items():
        (folder / file).write_bytes(data)
    config = ModelConfig(
        str(folder),
        served_model_name=name,
        tokenizer_mode="hf",
        generation_config="vllm",
        language_model_only=True,
        trust_remote_code=args.get("trust_remote_code", False),
    )
    if config.hf_config.model_type == "gpt_oss":
        raise ConfigError("the gateway does not serve gpt-oss, whose prompts vLLM makes without its template")
    config.max_model_len = model.max_model_len
    return config

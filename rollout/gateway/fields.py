"""Which fields of each API the gateway honours, and which are hints for a provider's own models and are left out.

Any other is refused by name, since vLLM would ignore it. Pure.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rollout.errors import InputError
from rollout.gateway.errors import HttpError

_MOST_CHOICES = 128

_SAMPLING = """model stream temperature top_p top_k min_p seed stop stop_token_ids ignore_eos logit_bias priority
    frequency_penalty presence_penalty repetition_penalty thinking_token_budget structured_outputs request_id
    skip_special_tokens spaces_between_special_tokens include_stop_str_in_output"""
_COMPLETING = """n logprobs max_tokens min_tokens allowed_token_ids response_format stream_options
    return_token_ids return_tokens_as_token_ids return_weight_versions"""
_CHATTING = "tools tool_choice parallel_tool_calls top_logprobs include_reasoning chat_template_kwargs"
_LABELS = """user metadata client_metadata store safety_identifier prompt_cache_key prompt_cache_retention
    prompt_cache_options"""
"""These do not bear on what is sampled."""
_SAMPLING_PARAMS = frozenset(
    f"""{_SAMPLING} n logprobs prompt_logprobs max_tokens min_tokens allowed_token_ids detokenize output_kind
    flat_logprobs routed_experts_prompt_start""".split()
) - {"model", "stream", "priority", "request_id"}
"""Those of `/inference/v1/generate`. The last four do not change its reply, which has no text and no experts."""
STOPS = ("stop", "stop_sequences")
LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "context_management": ({"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}, {"edits": []}),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "output_mode": ("tokens",),
    "service_tier": ("auto", "default", "standard_only"),
    "truncation": ("disabled",),
}
"""Values that ask for nothing, beside null, false and an empty one."""
_CONSTRAINTS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_INCLUDES = ("message.output_text.logprobs", "reasoning.encrypted_content")
"""Reasoning comes back as plain text, which can be passed on just as well."""

_HINTS = {
    "chat": ("verbosity", "service_tier", "prediction"),
    "responses": (
        *("text.verbosity", "service_tier", "max_tool_calls", "stream_options"),
        *("reasoning.context", "reasoning.mode", "reasoning.summary", "reasoning.generate_summary"),
    ),
    "messages": ("service_tier", "speed", "inference_geo", "output_config.task_budget"),
}
"""`max_tool_calls` counts only calls of hosted tools."""
_EFFORTS = {"chat": "reasoning_effort", "responses": "reasoning.effort", "messages": "output_config.effort"}
_THINKING_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_HOSTED = ("web_search", "web_fetch", "file_search", "code_interpreter", "code_execution", "image_generation")
"""How the types of the tools that a provider runs begin. An agent's own tools are not among them, even if a provider
defines them (a shell) or calls them (an MCP server)."""

HONOURED = {
    api: frozenset(names.split())
    for api, names in {
        "chat": f"""{_SAMPLING} {_COMPLETING} {_CHATTING} {_LABELS} messages max_completion_tokens reasoning_effort
            add_generation_prompt continue_final_message documents""",
        "completions": f"{_SAMPLING} {_COMPLETING} user prompt echo prompt_logprobs add_special_tokens",
        "responses": f"""{_SAMPLING} {_CHATTING} {_LABELS} input instructions max_output_tokens previous_response_id
            reasoning text include""",
        "messages": """model messages system max_tokens min_tokens metadata output_config thinking stop_sequences
            stream temperature top_k top_p tools tool_choice chat_template_kwargs cache_control""",
        "generate": "model token_ids sampling_params priority request_id return_token_ids",
    }.items()
}


@dataclass(frozen=True)
class Abilities:
    """What the served model can be asked for."""

    template: str
    parses_tools: bool
    parses_reasoning: bool
    forces_tools: bool
    """Its tool parser can make the model call a tool."""
    tags_tools: bool
    """It has a grammar for calls, which strict tools need, and tools beside a schema for the answer."""
    limits_thinking: bool
    """The service's `thinking_markers` are the model's."""
    unknown_efforts: frozenset[str] = frozenset()
    """Those that its template has no meaning for, although it may read others."""

    def reads_effort(self, effort: str) -> bool:
        """vLLM gives a template the effort, and `enable_thinking` unless that is "none"."""
        reads = "reasoning_effort" in self.template or "enable_thinking" in self.template
        return reads and effort not in self.unknown_efforts


def unknown_efforts(render: Callable[[dict[str, Any]], str]) -> frozenset[str]:
    """The efforts that a template refuses, and "none" if it takes that for some effort of thinking.

    `render` gives a prompt for the template's keywords.
    """
    prompts = {}
    for effort in ("none", *_THINKING_EFFORTS):
        with contextlib.suppress(InputError):
            prompts[effort] = render({"reasoning_effort": effort, "enable_thinking": effort != "none"})
    if prompts.get("none") in map(prompts.get, _THINKING_EFFORTS):
        prompts.pop("none", None)
    return frozenset({"none", *_THINKING_EFFORTS} - prompts.keys())


def drop_hints(api: str, body: dict[str, Any], model: Abilities) -> list[str]:
    """Remove what only a provider's own models know, and return its names. `body` has not been validated.

    It changes no value in place, so a shallow copy keeps the original. It refuses a forced call of a hosted tool.
    """
    if api not in _HINTS:
        return []
    paths = list(_HINTS[api])
    effort = _get(body, _EFFORTS[api])
    is_unread = isinstance(effort, str) and not model.reads_effort(effort)
    if is_unread and not (effort == "none" and model.parses_reasoning):
        paths.append(_EFFORTS[api])
    never_thinks = not model.parses_reasoning and "think" not in model.template.lower()
    if api == "messages" and never_thinks and _get(body, "thinking.type") in ("enabled", "adaptive"):
        paths.append("thinking")
    hints = [path for path in paths if _asks(path, _get(body, path))]
    for path in hints:
        section, _, name = path.rpartition(".")
        if section:
            body[section] = {key: value for key, value in body[section].items() if key != name}
        else:
            del body[name]
    return hints + _drop_hosted_tools(body)


def check(api: str, body: Mapping[str, Any], model: Abilities) -> None:
    """`body` has passed vLLM's validation, so its values have their types. It may still have hints."""
    drop_hints(api, body := dict(body), model)
    for name, cause in _unhonoured(api, body, model):
        raise _refusal(name, cause)


def _refusal(name: str, cause: str) -> HttpError:
    message = f"`{name}` is not supported" + (f": {cause}" if cause else "")
    return HttpError(400, message, name, "unsupported_parameter")


def _get(value: Any, path: str) -> Any:
    for name in path.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


def _hosted_kind(name: Any) -> str | None:
    """For a tool's type, which may end in a date, or for an entry of `include`."""
    return next((kind for kind in _HOSTED if isinstance(name, str) and name.startswith(kind)), None)


def _drop_hosted_tools(body: dict[str, Any]) -> list[str]:
    hosted, kept = list[Any](), list[Any]()

    def without_hosted(holder: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(tools := holder.get("tools"), list):
            return holder
        own = list[Any]()
        for tool in tools:
            (hosted if _hosted_kind(_get(tool, "type")) else own).append(tool)
        kept.extend(own)
        return holder | {"tools": own}

    lean = without_hosted(dict(body))
    if isinstance(items := body.get("input"), list):
        lean["input"] = [
            without_hosted(item)
            if isinstance(item, dict) and item.get("type") == "additional_tools"
            else item
            for item in items
        ]
    hints = [f"tools.{_hosted_kind(tool['type'])}" for tool in hosted]
    if hosted:
        choice = body.get("tool_choice")
        kind, name = _get(choice, "type") or choice, _get(choice, "name")
        names_one = _hosted_kind(kind) or (name and any(tool.get("name") == name for tool in hosted))
        if names_one or (not kept and kind not in (None, "none", "auto")):
            raise _refusal("tool_choice", "it forces a call of a hosted tool, and the gateway runs none")
        body.update(lean)
        if not kept:
            body.pop("tools", None)
            body.pop("tool_choice", None)
    if isinstance(entries := body.get("include"), list):
        hints += [f"include.{kind}" for kind in map(_hosted_kind, entries) if kind]
        body["include"] = [entry for entry in entries if not _hosted_kind(entry)]
    return list(dict.fromkeys(hints))


def _asks(name: str, value: Any) -> bool:
    return not (value is None or value is False or value in ("", [], {}, *_NEUTRAL.get(name, ())))


def _others(section: Any, known: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(section, Mapping):
        for name, value in section.items():
            if name not in known and _asks(name, value):
                yield f"{path}{name:.80}", ""


def _unhonoured(api: str, body: Mapping[str, Any], model: Abilities) -> Iterator[tuple[str, str]]:
    yield from _others(body, HONOURED[api])
    if api == "generate":
        body = body["sampling_params"]
        yield from _others(body, _SAMPLING_PARAMS, "sampling_params.")
    yield from _others(body.get("structured_outputs"), _CONSTRAINTS, "structured_outputs.")
    yield from _others(body.get("text"), ("format",), "text.")
    yield from _others(body.get("output_config"), ("format", "effort"), "output_config.")
    yield from _others(body.get("reasoning"), ("effort",), "reasoning.")
    if any(each not in _INCLUDES for each in body.get("include") or ()):
        yield "include", f"it can have only {' and '.join(_INCLUDES)}"
    if body.get("add_generation_prompt") is False and not body.get("continue_final_message"):
        yield "add_generation_prompt", "it can be false only with continue_final_message"
    if isinstance(count := body.get("n"), int | float) and count > _MOST_CHOICES:
        yield "n", f"it can be at most {_MOST_CHOICES}"
    yield from _tools(body, model)
    yield from _template(body, model)
    if api == "messages":
        yield from _blocks(body)


def _tools(body: Mapping[str, Any], model: Abilities) -> Iterator[tuple[str, str]]:
    tools, choice = body.get("tools") or (), body.get("tool_choice")
    items = body["input"] if isinstance(body.get("input"), list) else ()
    added = [
        tool for item in items if item.get("type") == "additional_tools" for tool in item.get("tools") or ()
    ]
    for tool in (*tools, *added):
        if (
            tool.get("type") not in (None, "function", "custom", "namespace")
            and tool.get("execution") != "client"
        ):
            yield "tools", f"the gateway runs no tool itself, and one has the type {tool['type']!r:.80}"
    kind = choice.get("type", "function") if isinstance(choice, Mapping) else choice
    if kind not in (None, "none", "auto", "required", "any", "function", "custom", "tool"):
        yield "tool_choice", f"it has the type {kind!r:.80}"
    if tools and kind != "none" and not model.parses_tools:
        yield "tools", "no parser is known to fit this model; give the gateway a tool_parser"
    if tools and kind not in (None, "none", "auto") and not model.forces_tools:
        yield "tool_choice", "this model's tool parser cannot force a call"
    formats = (
        body.get("response_format"),
        *((body.get(key) or {}).get("format") for key in ("text", "output_config")),
    )
    shaped = body.get("structured_outputs") or any(each and each.get("type") != "text" for each in formats)
    if tools and kind in (None, "auto") and shaped and not model.tags_tools:
        yield "tools", "with this model's tool parser, a schema for the answer would allow no call"


def _template(body: Mapping[str, Any], model: Abilities) -> Iterator[tuple[str, str]]:
    unread = "this model's chat template never reads it"
    for name in body.get("chat_template_kwargs") or ():
        if name == "tools":
            yield "chat_template_kwargs.tools", "give them as `tools`"
        if name not in model.template:
            yield f"chat_template_kwargs.{name:.80}", unread
    if body.get("documents") and "documents" not in model.template:
        yield "documents", unread
    for name in _EFFORTS.values():
        if _get(body, name) == "none" and not model.reads_effort("none"):
            yield name, "this model's chat template cannot turn its thinking off"
    thinking = body.get("thinking") or {}
    if thinking.get("type") == "enabled" and not model.parses_reasoning:
        yield "thinking", "no parser is known to fit this model; give the gateway a reasoning_parser"
    if (
        not model.limits_thinking
        and thinking.get("budget_tokens", body.get("thinking_token_budget")) is not None
    ):
        name = "thinking.budget_tokens" if thinking else "thinking_token_budget"
        yield name, "the service's thinking_markers are not this model's"


def _blocks(body: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """vLLM drops these blocks of Anthropic's without a word."""
    if isinstance(system := body.get("system"), list) and any(block["type"] != "text" for block in system):
        yield "system", "it has a block that is no text"
    for number, message in enumerate(body["messages"]):
        if isinstance(message["content"], list):
            for block in message["content"]:
                if block["type"] == "image" and not block.get("source"):
                    yield f"messages.{number}.content", "an image has no source"
                inner = block.get("content") if block["type"] == "tool_result" else None
                if isinstance(inner, list):
                    for each in inner:
                        kind, source = each.get("type"), each.get("source")
                        is_image = (
                            kind == "image"
                            and isinstance(source, Mapping)
                            and (source.get("data") or source.get("url"))
                        )
                        if kind not in ("text", "tool_reference") and not is_image:
                            yield (
                                f"messages.{number}.content",
                                f"a tool's result has a block of type {kind!r:.80} that cannot be read",
                            )

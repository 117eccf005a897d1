"""Which fields are left out as hints, which reach the template, and which are refused."""

import contextlib
import copy
from dataclasses import replace
from importlib import resources

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.gateway import fields
from rollout.gateway.errors import HttpError
from rollout.prompts.template import ChatTemplate
from tests.tiny import make_tokenizer

ADD = {"type": "function", "name": "add", "parameters": {}}
SEARCH = {"type": "web_search"}
DATED_SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}


def model_of(name, thinks=False):
    source = (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    model = fields.Abilities(source, True, thinks, True, True, True)
    if "reasoning_effort" not in source:
        return model
    template, chat = ChatTemplate(make_tokenizer()), [{"role": "user", "content": "Hi"}]
    unknown = fields.unknown_efforts(lambda given: template.render(chat, {"chat_template": source} | given))
    return replace(model, unknown_efforts=unknown)


PLAIN = model_of("qwen2_5")


def with_effort(api, effort):
    return {
        "chat": {"reasoning_effort": effort},
        "responses": {"reasoning": {"effort": effort}},
        "messages": {"messages": [], "output_config": {"effort": effort}},
    }[api]


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize(
    ("template", "thinks", "effort", "fate"),
    [
        ("qwen2_5", False, "high", "left out"),
        ("qwen2_5", False, "none", "left out"),
        ("deepseek_r1_distill", True, "low", "left out"),
        ("deepseek_r1_distill", True, "none", "refused"),
        ("qwen3", True, "high", "kept"),
        ("qwen3", True, "none", "kept"),
        ("qwen3_8", True, "low", "kept"),
        ("qwen3_8", True, "none", "kept"),
        ("qwen3_8", True, "high", "left out"),  # its template raises
        ("glm5_3", True, "low", "kept"),
        ("glm5_3", True, "none", "refused"),  # its template takes that for "max"
    ],
)
def test_an_effort_reaches_a_template_that_knows_it(api, template, thinks, effort, fate):
    model, body = model_of(template, thinks), with_effort(api, effort)
    with pytest.raises(HttpError, match="effort") if fate == "refused" else contextlib.nullcontext():
        fields.check(api, body, model)
    assert body == with_effort(api, effort)
    assert len(fields.drop_hints(api, body, model)) == (fate == "left out")
    assert (effort in str(body)) == (fate != "left out")


@pytest.mark.parametrize(
    ("api", "body", "rest", "hints"),
    [
        ("chat", {"verbosity": "low", "service_tier": "flex", "n": 2}, {"n": 2}, "verbosity service_tier"),
        (
            "responses",
            {"text": {"verbosity": "low", "format": {"type": "text"}}, "reasoning": {"summary": "detailed"}},
            {"text": {"format": {"type": "text"}}, "reasoning": {}},
            "text.verbosity reasoning.summary",
        ),
        (
            "responses",
            {"tools": [SEARCH, ADD], "tool_choice": "required", "include": ["web_search_call.results"]},
            {"tools": [ADD], "tool_choice": "required", "include": []},
            "tools.web_search include.web_search",
        ),
        (
            "responses",
            {"input": [{"type": "additional_tools", "tools": [{"type": "image_generation"}, ADD]}]},
            {"input": [{"type": "additional_tools", "tools": [ADD]}]},
            "tools.image_generation",
        ),
        (
            "messages",
            {"messages": [], "tools": [DATED_SEARCH], "tool_choice": {"type": "auto"}},
            {"messages": []},
            "tools.web_search",
        ),
        (
            "messages",
            {"messages": [], "thinking": {"type": "enabled", "budget_tokens": 2000}},
            {"messages": []},
            "thinking",
        ),
    ],
)
def test_hints_are_left_out_by_name(api, body, rest, hints):
    before = copy.deepcopy(body)
    fields.check(api, body, PLAIN)
    assert body == before
    assert (fields.drop_hints(api, body, PLAIN), body) == (hints.split(), rest)


@pytest.mark.parametrize(
    ("api", "body", "name"),
    [
        ("responses", {"tools": [SEARCH, ADD], "tool_choice": {"type": "web_search_preview"}}, "tool_choice"),
        ("responses", {"tools": [SEARCH], "tool_choice": "required"}, "tool_choice"),
        ("messages", {"tools": [DATED_SEARCH], "tool_choice": {"type": "any"}}, "tool_choice"),
        (
            "messages",
            {"tools": [DATED_SEARCH, {"name": "add"}], "tool_choice": {"type": "tool", "name": "web_search"}},
            "tool_choice",
        ),
        ("responses", {"tools": [{"type": "mcp", "server_label": "mine"}]}, "tools"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools"),
        ("responses", {"include": ["message.input_image.image_url"]}, "include"),
        ("chat", {"web_search_options": {"search_context_size": "low"}}, "web_search_options"),
        ("completions", {"verbosity": "low"}, "verbosity"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(api, body, name):
    with pytest.raises(HttpError, match=f"`{name}` is not supported"):
        fields.check(api, body, PLAIN)


NAMES = st.sampled_from("tools tool_choice input include reasoning effort text thinking type name".split())  # noqa: SIM905
WORDS = st.sampled_from([None, 1, "none", "required", "enabled", "web_search", "additional_tools"])
VALUES = st.recursive(
    WORDS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner), max_leaves=6
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(["chat", "responses", "messages"]), st.dictionaries(NAMES, VALUES))
def test_a_malformed_body_is_left_for_validation_and_never_changed_in_place(api, body):
    before, lean = copy.deepcopy(body), dict(body)
    with contextlib.suppress(HttpError):
        fields.drop_hints(api, lean, PLAIN)
        assert fields.drop_hints(api, lean, PLAIN) == []
    assert body == before

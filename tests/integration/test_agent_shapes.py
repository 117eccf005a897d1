"""Requests in the shapes that the agents of `test_real_agents.py` send, and the Agents SDK on its default model."""

import asyncio
import functools
import logging
from importlib import resources

import agents
import anthropic
import openai
import pytest
from agents.models import get_default_model

from rollout.gateway import Gateway, engine
from tests.agents import scripted
from tests.foreign.programs import MODELS, call

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
COMMAND = {"type": "object", "properties": {"command": {"type": "string"}}}
SHELL = {"name": "shell", "description": "Runs it.", "parameters": COMMAND}
CACHED = {"cache_control": {"type": "ephemeral"}}
RESULT = "a.txt"


@pytest.fixture
def rig(agent_rig):
    yield from agent_rig.for_one_test()


@pytest.fixture(scope="module", params=["qwen3", "qwen2_5"])
def gateway(agent_rig, request):
    """Qwen3's template reads an effort. Qwen2.5's does not, and has no thinking."""
    template = (resources.files("trl") / "chat_templates" / f"{request.param}.jinja").read_text()
    names = [*MODELS, get_default_model()]
    with Gateway(
        agent_rig.client, aliases=names, history="sampled", chat_template_kwargs={"chat_template": template}
    ) as gateway:
        yield gateway


def message(role, *texts, kind="input_text"):
    return {"role": role, "content": [{"type": kind, "text": text} for text in texts]}


def claude_code(session):
    client = anthropic.Anthropic(base_url=session.base_url, auth_token=session.api_key, max_retries=0)
    effort = {"output_config": {"effort": "medium"}}
    messages = [
        message("user", "A reminder.", "List.", kind="text"),
        {"role": "system", "content": "Linux."} | effort,
    ]
    for turn in range(2):
        with client.beta.messages.stream(
            model="claude-opus-5-6",
            max_tokens=128000,
            messages=messages,
            system=[
                {"type": "text", "text": f"x-anthropic-billing-header: turn={turn}"},
                {"type": "text", "text": "Rules."} | CACHED,
            ],
            tools=[
                {"name": "shell", "description": "Runs it.", "input_schema": COMMAND},
                {"name": "later", "description": "Unused.", "input_schema": COMMAND, "defer_loading": True},
            ],
            metadata={"user_id": "someone"},
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            **effort,
        ) as events:
            *thoughts, use = (
                each.model_dump(exclude_none=True) for each in events.get_final_message().content
            )
        tidied = use | {"input": {"quiet": False, "command": "ls"}}
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": RESULT, "is_error": False}
        messages += [
            {"role": "assistant", "content": [*thoughts, tidied]},
            {"role": "user", "content": [result | CACHED]},
        ]


def respond_twice(session, items, stream=True, **request):
    client = openai.OpenAI(base_url=session.base_url, api_key=session.api_key, max_retries=0)
    request |= {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "run"}
    for _ in range(2):
        reply = client.responses.create(input=items, stream=stream, **request)
        output = (list(reply)[-1].response if stream else reply).output
        result = {"type": f"{output[-1].type}_output", "call_id": output[-1].call_id, "output": RESULT}
        items = [*items, *(each.model_dump(exclude_none=True) for each in output), result]


def codex(session):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    script = {"type": "custom", "name": "exec", "description": "Runs a script.", "format": grammar}
    tools = [{"type": "namespace", "name": "functions", "description": "", "tools": [script]}]
    respond_twice(
        session,
        [
            {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": tools},
            message("developer", "Rules.", "More rules."),
            message("user", "List."),
        ],
        model="gpt-6.3-astra",
        tool_choice="auto",
        parallel_tool_calls=False,
        reasoning={"effort": "low", "context": "all_turns"},
        text={"verbosity": "low"},
        extra_body={"client_metadata": {"turn_id": "1"}},
    )


def codex_on_our_model(session):
    respond_twice(
        session,
        [message("developer", "Rules."), message("user", "Linux."), message("user", "List.")],
        model="policy",
        tools=[
            {"type": "function", "strict": False} | SHELL,
            {"type": "web_search", "external_web_access": False},
        ],
        tool_choice="auto",
        parallel_tool_calls=True,
        reasoning={"summary": "auto"},
    )


def openhands(session):
    respond_twice(
        session,
        [message("user", "List.")],
        stream=False,
        model="gpt-5.6",
        instructions="Rules.",
        tools=[{"type": "function", "strict": False} | SHELL],
        tool_choice="auto",
        max_output_tokens=16384,
        prompt_cache_retention="24h",
        reasoning={"effort": "high"},
    )


def chat_twice(session, stream=False, **request):
    client = openai.OpenAI(base_url=session.base_url, api_key=session.api_key, max_retries=0)
    messages = [message("system", "Rules.", kind="text"), message("user", "List.", kind="text")]
    request |= {"model": "policy", "messages": messages, "tools": [{"type": "function", "function": SHELL}]}
    for _ in range(2):
        if stream:
            with client.chat.completions.stream(**request) as events:
                reply = events.get_final_completion().choices[0].message
        else:
            reply = client.chat.completions.create(**request).choices[0].message
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": RESULT}
        messages += [reply.model_dump(exclude_none=True), result]


def openhands_on_chat(session):
    chat_twice(session, reasoning_effort="high", max_completion_tokens=16384, prompt_cache_key="run")


def mini_swe_agent(session):
    chat_twice(session)


def verifiers(session):
    chat_twice(session, stream=True, stream_options={"include_usage": True})


def agents_sdk(session):
    async def shell(_, arguments):
        return RESULT

    async def run():
        client = openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key, max_retries=0)
        config = agents.RunConfig(
            model_provider=agents.OpenAIProvider(openai_client=client), tracing_disabled=True
        )
        tool = agents.FunctionTool("shell", "Runs it.", COMMAND, shell, strict_json_schema=False)
        with pytest.raises(agents.MaxTurnsExceeded):
            await agents.Runner.run(
                agents.Agent("lister", tools=[tool]), "List.", max_turns=2, run_config=config
            )

    asyncio.run(run())


SHAPES = {  # the hints that are left out for any model, and also for one that does not think
    claude_code: ("", "output_config.effort thinking"),
    codex: ("text.verbosity reasoning.context", "reasoning.effort"),
    codex_on_our_model: ("tools.web_search reasoning.summary", ""),
    openhands: ("", "reasoning.effort"),
    openhands_on_chat: ("", "reasoning_effort"),
    mini_swe_agent: ("", ""),
    verifiers: ("", ""),
    agents_sdk: ("text.verbosity", "reasoning.effort"),
}


@pytest.mark.parametrize("agent", SHAPES, ids=lambda agent: agent.__name__)
def test_two_turns_are_one_trajectory_and_each_hint_is_counted_and_logged_once(
    rig, gateway, agent, caplog, monkeypatch
):
    thinks, before = gateway.reasoning_parser is not None, gateway.stats()["ignored"]
    reply = call("functions__exec", input="ls") if agent is codex else call("shell", command="cd . && ls")
    if not thinks or agent is agents_sdk:  # its default effort is "none"
        reply = reply.partition("</think>\n\n")[2]
    monkeypatch.setattr(engine, "to_sampling", functools.partial(scripted, rig.tokenizer, reply))
    with caplog.at_level(logging.WARNING), gateway.session() as session:
        agent(session)
    (whole,) = session.trajectories()
    turns = [rig.tokenizer.decode(whole.token_ids[start:end]) for start, end, _ in whole.turns]
    assert turns == [f"{reply}<|im_end|>"] * 2 and RESULT in rig.tokenizer.decode(whole.token_ids)
    prompt = rig.tokenizer.decode(whole.prompt_ids)
    assert "web_search" not in prompt and prompt.endswith("</think>\n\n") == (thinks and agent is agents_sdk)
    hints = " ".join(SHAPES[agent][: 1 if thinks else 2]).split()
    assert gateway.stats()["ignored"] == before | {hint: before.get(hint, 0) + 2 for hint in hints}
    assert [caplog.text.count(f"`{hint}`") for hint in hints] == [hint not in before for hint in hints]
    rig.assert_sound([whole])

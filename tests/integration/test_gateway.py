"""The gateway on two real engines, driven by the `openai` and `anthropic` clients and the OpenAI Agents SDK."""

import asyncio
import concurrent.futures
import contextlib
import json
import os
import signal
import socket
import time
from itertools import pairwise, product

import agents
import anthropic
import httpx
import openai
import pydantic
import pytest

from rollout import ConfigError, Sampling, load_trajectories
from rollout.gateway import Gateway
from tests import api_clients
from tests.agents import ADD, ADDED, ARGUMENTS, brisk
from tests.rig import fresh_model
from tests.waiting import until
from trainer_bridge import padded_batch

ASK = [{"role": "user", "content": "Add."}]
TOOLS = [{"type": "function", "function": ADD}]
BRISK = Sampling(logit_bias=brisk(), max_tokens=300)
ANSWER = "<think>[a-z ]{9}</think>[a-z]{9}"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
LONG = Sampling(max_tokens=1500, ignore_eos=True)
agents.set_tracing_disabled(True)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def gateway(agent_rig):
    with Gateway(agent_rig.client, history="sampled", aliases=["policy"], max_body_bytes=1 << 20) as gateway:
        yield gateway


@pytest.fixture
def rig(agent_rig):
    yield from agent_rig.for_one_test()


def client_of(session, kind=openai.OpenAI):
    return kind(base_url=session.base_url, api_key=session.api_key, max_retries=0)


def outside(gateway):
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=gateway.api_key, max_retries=0)


def http(gateway, method, path, key=None, **options):
    headers = {"Authorization": f"Bearer {key or gateway.api_key}"} | options.pop("headers", {})
    return httpx.request(method, gateway.url + path, headers=headers, timeout=60, trust_env=False, **options)


def text_of(rig, ids):
    return rig.tokenizer.decode(ids)


def running(rig):
    connections = list(rig.client._loop._dispatcher.connections.values())
    return [(each, sample) for each in connections for sample in list(each.samples.values())]


# Each agent calls `add`, gives the result, gets an answer, and asks once more. It returns the tokens it was billed for.


def chat_agent(session, stream=False):
    client, messages, tokens = client_of(session), list(ASK), 0
    for choice in ("required", "none", "none"):
        request = {"model": session.model, "messages": messages, "tools": TOOLS, "tool_choice": choice}
        request |= {"parallel_tool_calls": False}
        if stream:
            with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                reply = events.until_done().current_completion_snapshot
        else:
            reply = client.chat.completions.create(**request)
        messages += respond(reply.choices[0].message)
        tokens += reply.usage.completion_tokens
    return tokens


def async_chat_agent(session, stream=False):
    async def run():
        client, messages, tokens = client_of(session, openai.AsyncOpenAI), list(ASK), 0
        for choice in ("required", "none", "none"):
            request = {"model": "policy", "messages": messages, "tools": TOOLS, "tool_choice": choice}
            request |= {"parallel_tool_calls": False}
            if stream:
                async with client.chat.completions.stream(
                    **request, stream_options={"include_usage": True}
                ) as events:
                    reply = (await events.until_done()).current_completion_snapshot
            else:
                reply = await client.chat.completions.create(**request)
            messages += respond(reply.choices[0].message)
            tokens += reply.usage.completion_tokens
        return tokens

    return asyncio.run(run())


def respond(message):
    """The reply without its reasoning and with its JSON spaced anew, and what the environment says to it."""
    if not message.tool_calls:
        return [
            {"role": "assistant", "content": message.content or ""},
            {"role": "user", "content": "Again."},
        ]
    (call,) = message.tool_calls
    arguments = json.loads(call.function.arguments)
    function = {
        "name": call.function.name,
        "arguments": json.dumps(dict(reversed(arguments.items())), indent=3),
    }
    return [
        {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": call.id, "content": f"Sum {sum(arguments.values())}"},
    ]


def anthropic_agent(session, stream=False):
    client, messages, tokens = client_of(session, anthropic.Anthropic), list(ASK), 0
    tools = [{"name": "add", "description": "Adds.", "input_schema": ARGUMENTS, "strict": True}]
    for choice in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "none"}, {"type": "none"}):
        request = {"model": session.model, "max_tokens": 300, "messages": messages, "tools": tools}
        if stream:
            with client.messages.stream(**request, tool_choice=choice) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**request, tool_choice=choice)
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": f"Sum {sum(block.input.values())}"}
            for block in reply.content
            if block.type == "tool_use"
        ]
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results or "Again."},
        ]
        tokens += reply.usage.output_tokens
    return tokens


def sdk_agent(session, responses, stream=False):
    async def run():
        async def add(_, arguments):
            agent.model_settings = agents.ModelSettings(tool_choice="none", include_usage=True)
            return f"Sum {sum(json.loads(arguments).values())}"

        kind = agents.OpenAIResponsesModel if responses else agents.OpenAIChatCompletionsModel
        agent = agents.Agent(
            name="adder",
            instructions="Be brief.",
            model=kind(session.model, client_of(session, openai.AsyncOpenAI)),
            model_settings=agents.ModelSettings(
                tool_choice="required", parallel_tool_calls=False, include_usage=True
            ),
            tools=[agents.FunctionTool("add", "Adds.", ARGUMENTS, add)],
            reset_tool_choice=False,
        )
        items, tokens = "Add.", 0
        for _ in range(2):
            if stream:
                result = agents.Runner.run_streamed(agent, items)
                async for _ in result.stream_events():
                    pass
            else:
                result = await agents.Runner.run(agent, items)
            items = [*result.to_input_list(), {"role": "user", "content": "Again."}]
            tokens += result.context_wrapper.usage.output_tokens
        return tokens

    return asyncio.run(run())


AGENTS = {
    f"{name}{', streamed' * stream}": lambda session, run=run, args=args, stream=stream: run(
        session, *args, stream
    )
    for name, run, args in [
        ("openai", chat_agent, ()),
        ("async openai", async_chat_agent, ()),
        ("anthropic", anthropic_agent, ()),
        ("agents on chat", sdk_agent, (False,)),
        ("agents on responses", sdk_agent, (True,)),
    ]
    for stream in (False, True)
}


@contextlib.contextmanager
def all_agents(rig, gateway, seed):
    """Every agent at once, held inside its first turn. After the block they run to their ends, and are checked."""
    sessions = {
        name: gateway.session(
            sample_index=i, sampling=BRISK.model_copy(update={"seed": seed, "regex": ANSWER})
        )
        for i, name in enumerate(AGENTS)
    }
    wholes = []
    rig.client.pause()
    with concurrent.futures.ThreadPoolExecutor(len(AGENTS)) as pool:
        try:
            futures = {name: pool.submit(AGENTS[name], session) for name, session in sessions.items()}
            until(
                lambda: (
                    rig.active() == len(AGENTS) or [each.result() for each in futures.values() if each.done()]
                )
            )
            while min(len(sample.columns) for _, sample in running(rig)) < 2:
                rig.step()
            yield wholes
        finally:
            rig.client.resume()
    for name, session in sessions.items():
        tokens = futures[name].result()
        assert session.forks == {}, name
        (whole,) = session.trajectories()
        assert (len(whole.turns), sum(whole.loss_mask)) == (3, tokens), name
        between = [text_of(rig, whole.token_ids[a.end : b.start]) for a, b in pairwise(whole.turns)]
        call = json.loads(
            text_of(rig, whole.token_ids[: whole.turns[0].end]).split("<tool_call>")[-1].split("</tool")[0]
        )
        result = f"<tool_response>\nSum {sum(call['arguments'].values())}\n</tool_response>"
        assert [text.removeprefix("<|im_end|>") for text in between] == [
            f"\n<|im_start|>user\n{said}<|im_end|>\n<|im_start|>assistant\n" for said in (result, "Again.")
        ], name
        wholes.append(whole)
        session.close()
    rig.assert_sound(wholes)


def test_every_client_carries_on_across_a_sync(rig, gateway):
    assert (gateway.tool_parser, gateway.reasoning_parser) == ("hermes", "qwen3")
    before = rig.client.version
    with all_agents(rig, gateway, seed=1) as wholes:
        rig.sync(fresh_model())
    for whole in wholes:
        assert set(whole.versions[: whole.turns[0].end]) == {before, before + 1}


def test_a_request_is_rendered_as_vllm_and_the_client_render_it(rig, gateway):
    from vllm.config import ModelConfig
    from vllm.renderers.chat_utils import parse_chat_messages
    from vllm.renderers.hf import safe_apply_chat_template

    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a":1,"b":4}'}}
    chat = [
        {"role": "developer", "content": "Rules."},
        {"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]},
        {"role": "assistant", "content": None, "reasoning": "Hmm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "5"},
    ]
    ask = {"model": gateway.model, "max_tokens": 1, "extra_body": {"return_token_ids": True}}
    ours = outside(gateway).chat.completions.create(messages=chat, tools=TOOLS, **ask).prompt_token_ids
    config = ModelConfig(rig.config.model)
    theirs = parse_chat_messages(chat, config, "string")[0]
    assert text_of(rig, ours) == safe_apply_chat_template(
        config, rig.tokenizer, theirs, tools=TOOLS, tokenize=False, add_generation_prompt=True
    )
    (sample,) = rig.client.generate([ASK], Sampling(max_tokens=1))
    assert outside(gateway).chat.completions.create(messages=ASK, **ask).prompt_token_ids == sample.prompt_ids


def test_ids_versions_logprobs_and_choices_are_those_of_the_trajectories(rig, gateway):
    with gateway.session(
        prompt_index=3, metadata={"task": "x"}, sampling=Sampling(return_kept_ids=True)
    ) as session:
        reply = client_of(session).chat.completions.create(
            model=gateway.model,
            messages=ASK,
            n=3,
            max_completion_tokens=12,
            temperature=0.7,
            top_p=0.9,
            logprobs=True,
            top_logprobs=2,
            extra_body={"return_token_ids": True, "return_weight_versions": True, "ignore_eos": True},
        )
        session.reward = 0.5
    wholes, version = session.trajectories(), rig.client.version
    assert session.forks == {"choices": 2} and len({tuple(whole.token_ids) for whole in wholes}) == 3
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(wholes[0].prompt_ids), 36)
    for choice, whole in zip(reply.choices, wholes, strict=True):
        assert (reply.prompt_token_ids, choice.token_ids) == (whole.prompt_ids, whole.token_ids)
        assert choice.weight_versions == [{"version": str(version), "start": 0, "end": 12}]
        assert [each.logprob for each in choice.logprobs.content] == whole.untruncated_logprobs
        tops = [[top.logprob for top in each.top_logprobs] for each in choice.logprobs.content]
        assert tops == [list(top.values()) for top in whole.top_logprobs]
        assert (whole.prompt_index, whole.metadata) == (3, {"task": "x", "reward": 0.5})
        assert len(whole.kept_ids) == 12
    rig.assert_sound(wholes)


class Verdict(pydantic.BaseModel):
    fine: bool


def test_a_schema_holds_after_the_thinking_in_every_turn_and_leaves_tools_open(rig, gateway):
    with gateway.session(sampling=BRISK.model_copy(update={"seed": 2})) as session:
        client, messages = client_of(session), list(ASK)
        for extra in ({}, {}, NO_THINKING):
            reply = client.chat.completions.parse(
                model=gateway.model, messages=messages, response_format=Verdict, extra_body=extra
            )
            message = reply.choices[0].message
            assert isinstance(message.parsed, Verdict)
            messages += [{"role": "assistant", "content": message.content}, *ASK]
        loose = [{"type": "function", "function": {"name": "add", "parameters": ARGUMENTS}}]
        with gateway.session(sampling=BRISK) as other:
            client_of(other).chat.completions.create(
                model=gateway.model,
                messages=ASK,
                tools=loose,
                response_format={"type": "json_object"},
                max_tokens=4,
            )
    (whole,) = session.trajectories()
    thought = ["</think>" in text_of(rig, whole.token_ids[start:end]) for start, end, _ in whole.turns]
    assert thought == [True, True, False]
    assert "<tool_call>" in other.trajectories()[0].sampling.constraint[1]
    rig.assert_sound([whole, *other.trajectories()])


def test_retries_branches_sub_agents_and_edits_fork_and_each_token_is_trained_on_once(rig, gateway):
    billed = []
    with gateway.session(sampling=Sampling(regex="[a-z]{12}")) as session:

        def ask(*messages):
            create = client_of(session).chat.completions.create
            reply = create(model=gateway.model, messages=messages, extra_body=NO_THINKING)
            billed.append(reply.usage.completion_tokens)
            return reply.choices[0].message

        more, other = {"role": "user", "content": "More."}, {"role": "user", "content": "Other."}
        first = ask(*ASK)
        second = ask(*ASK, first, more)
        assert ask(*ASK, first, more).content != second.content
        ask(*ASK, first, other)
        ask(other)
        ask(*ASK, first, more, {"role": "assistant", "content": second.content[:5]}, more)
        ask(*ASK, first, more, {"role": "assistant", "content": "1"}, more)
        ask({"role": "user", "content": "Summary."}, second, more)
        ask(*ASK, first, more, second, more)
    assert session.forks == dict.fromkeys(
        ["retry", "branch", "new_chat", "cut_off", "edited", "rewritten"], 1
    )
    wholes = session.trajectories()
    assert [len(whole.turns) for whole in wholes] == [1] * 6 + [3]
    assert [whole.fork for whole in wholes] == [*session.forks, None]
    assert [whole.discarded for whole in wholes] == [True] + [False] * 6
    assert {whole.run_id for whole in wholes} == {session.run_id}
    assert int(padded_batch(wholes).loss_mask.sum()) == sum(billed)
    report = rig.assert_sound(wholes)
    assert [test.tokens for test in report.tests if test.name == "replayed draws"] == [sum(billed)]


@pytest.mark.parametrize("history", ["sampled", "template"])
def test_the_user_chooses_between_the_sampled_thinking_and_the_template(rig, gateway, history):
    end = Sampling(regex="<think>\n[a-z]{9}\n</think>\n\n[a-z]{5}")
    with gateway.session(history=history, sampling=end) as session:
        create, ids = client_of(session).chat.completions.create, {"return_token_ids": True}
        first = create(model=gateway.model, messages=ASK, extra_body=ids).choices[0].message
        chat = [*ASK, {"role": "assistant", "content": first.content}, *ASK]
        prompt = text_of(rig, create(model=gateway.model, messages=chat, extra_body=ids).prompt_token_ids)
    episode = rig.client.episode(ASK, history=history)
    said = episode.generate(end).text
    episode.observe(ASK)
    context = text_of(rig, episode.generate(end).prompt_ids)
    forks = {"template": 1} if history == "template" else {}
    assert (session.forks, episode.forks) == (forks, forks)
    assert (first.reasoning.strip() in prompt, said[8:17] in context) == (not forks, not forks)
    if forks:
        assert prompt == rig.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    rig.assert_sound(session.trajectories() + episode.trajectories())


def test_responses_go_on_from_a_previous_id_of_their_own_session(rig, gateway):
    tools = [{"type": "function", **ADD}]
    with (
        gateway.session(sampling=BRISK.model_copy(update={"seed": 3})) as session,
        gateway.session() as other,
    ):
        create = client_of(session).responses.create
        first = create(
            model=gateway.model, input="Add.", tools=tools, tool_choice="required", parallel_tool_calls=False
        )
        result = [{"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "7"}]
        second = create(model=gateway.model, input=result, tools=tools, previous_response_id=first.id)
        assert second.previous_response_id == first.id
        with pytest.raises(openai.NotFoundError, match="previous_response_id"):
            client_of(other).responses.create(model=gateway.model, input="Hi", previous_response_id=first.id)
    (whole,) = session.trajectories()
    assert sum(whole.loss_mask) == first.usage.output_tokens + second.usage.output_tokens
    rig.assert_sound([whole])


def test_anthropics_prefill_goes_on_with_the_reply_and_tokens_can_be_counted(rig, gateway):
    with gateway.session(sampling=Sampling(regex="[a-z]{40}")) as session:
        client = client_of(session, anthropic.Anthropic)
        ask = {"model": gateway.model, "extra_body": NO_THINKING}
        first = client.messages.create(messages=ASK, max_tokens=4, **ask)
        assert client.messages.count_tokens(messages=ASK, **ask).input_tokens == first.usage.input_tokens
        begun = {"role": "assistant", "content": first.content[0].text}
        second = client.messages.create(messages=[*ASK, begun], max_tokens=4, **ask)
        whole_reply = {"role": "assistant", "content": begun["content"] + second.content[0].text}
        client.messages.create(
            messages=[*ASK, whole_reply, *ASK, {"role": "assistant", "content": "So"}], max_tokens=4, **ask
        )
    (whole,) = session.trajectories()
    assert (first.stop_reason, whole.turns[1].start) == ("max_tokens", 4)
    assert text_of(rig, whole.token_ids[: whole.turns[2].start]).endswith("</think>\n\nSo")
    rig.assert_sound([whole])


def test_completions_go_on_from_text_or_ids_and_score_their_prompt(rig, gateway):
    with gateway.session() as session:
        create, ask = client_of(session).completions.create, {"model": gateway.model, "max_tokens": 30}
        rule = {"structured_outputs": {"regex": "(t|h|e){20} Seen:[a-z]+"}, "return_token_ids": True}
        first = create(prompt="Go", stop=["Seen:"], extra_body=rule, **ask).choices[0]
        assert first.text.endswith(" ") and first.stop_reason == "Seen:"
        chunks = list(
            create(prompt=f"Go{first.text}Seen: 3", stream=True, stop="Seen:", extra_body=rule, **ask)
        )
        assert len("".join(chunk.choices[0].text for chunk in chunks)) == 21
        ids = chunks[0].choices[0].prompt_token_ids + [
            i for chunk in chunks for i in chunk.choices[0].token_ids
        ]
        create(prompt=[*ids, 9, 9], **ask)
        scored = create(
            model=gateway.model, prompt=[ids, ids[:1]], echo=True, logprobs=1, max_tokens=0
        ).choices
    (whole,) = session.trajectories()
    assert len(whole.turns) == 3 and whole.token_ids[: whole.turns[0].end] == first.token_ids
    assert scored[0].logprobs.token_logprobs == pytest.approx(
        [None, *rig.client.score([ids])[0].logprobs], abs=1e-4
    )
    assert (scored[0].text, scored[1].logprobs.token_logprobs) == (text_of(rig, ids), [None])
    rig.assert_sound([whole])


@pytest.mark.parametrize("stream", [True, False])
def test_tokens_go_out_as_they_arrive_and_a_client_that_hangs_up_cancels_them(
    rig, gateway, stream, monkeypatch
):
    if not stream:  # it has had no token, so its retry is waited for
        monkeypatch.setattr("rollout.gateway.choices._RETRY_WAIT_S", 0.01)
    with gateway.session(sampling=LONG) as session:
        rig.client.pause()
        body = json.dumps({"messages": ASK, "stream": stream, "return_token_ids": True})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {session.api_key}\r\n"
        with socket.create_connection(("127.0.0.1", httpx.URL(gateway.url).port), timeout=60) as connection:
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            until(lambda: rig.active() == 1)
            while len(running(rig)[0][1].columns) < 2:
                rig.step()
            received = b""
            while stream and b'"token_ids":[' not in received:
                received += connection.recv(1 << 16)
        rig.client.resume()
        (whole,) = until(session.trajectories)
        assert whole.finish_reason == "aborted" and len(whole.token_ids) < LONG.max_tokens
        until(lambda: rig.active() == 0)


def test_closing_a_session_ends_its_stream_with_an_error(rig, gateway):
    for start in (
        lambda session: client_of(session).chat.completions.create(model="policy", messages=ASK, stream=True),
        lambda session: client_of(session).responses.create(model="policy", input="Hi", stream=True),
        lambda session: client_of(session, anthropic.Anthropic).messages.create(
            model="policy", messages=ASK, max_tokens=1500, stream=True
        ),
    ):
        events = start(session := gateway.session(sampling=LONG))
        session.close()
        with pytest.raises((openai.APIError, anthropic.APIError), match="session is closed"):
            list(events)


def test_a_sessions_turns_go_to_the_engine_that_has_its_prefix(rig, gateway):
    homes, sessions = set(), [gateway.session(sampling=Sampling(regex="[a-z]{3}")) for _ in range(6)]

    def play(session):
        client, messages, engines = client_of(session), list(ASK), set()
        for _ in range(4):
            reply = client.chat.completions.create(model="policy", messages=messages, extra_body=NO_THINKING)
            messages += [reply.choices[0].message, *ASK]
            engines |= {context.engine for context in session._claims._contexts}
        homes.add(tuple(engines))

    rig.client.pause()
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        played = pool.map(play, sessions)
        until(lambda: rig.active() == 6)
        rig.client.resume()
        list(played)
    assert homes == {(engine.id,) for engine in rig.client.status().engines}


IMAGE = [
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]}
]
DOCUMENT = [
    {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "document"}]}],
    }
]
BASES = {
    "chat/completions": {"messages": ASK},
    "completions": {"prompt": "Hi"},
    "responses": {"input": "Hi"},
    "messages": {"messages": ASK, "max_tokens": 4, "model": "policy"},
}


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        ("chat/completions", {"bad_words": ["a"]}, "bad_words"),
        ("chat/completions", {"temprature": 0}, "temprature"),
        ("chat/completions", {"functions": [ADD]}, "functions"),
        ("chat/completions", {"chat_template": "{{ 1 }}"}, "chat_template"),
        ("chat/completions", {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        ("chat/completions", {"chat_template_kwargs": {"colour": 1}}, "chat_template_kwargs.colour"),
        ("chat/completions", {"kv_transfer_params": {"prompt_token_ids": [5]}}, "kv_transfer_params"),
        ("chat/completions", {"temperature": "hot"}, "temperature"),
        ("chat/completions", {"temperature": 9}, "temperature"),
        ("chat/completions", {"n": 129}, "`n`"),
        ("chat/completions", {"logit_bias": {"999": 1}}, "logit_bias"),
        ("chat/completions", {"messages": IMAGE}, "takes no images"),
        ("chat/completions", {"messages": []}, "messages"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": "a " * 3000}]},
            "maximum context length",
        ),
        ("chat/completions", {"structured_outputs": {"regex": "(("}, "stream": True, **NO_THINKING}, "regex"),
        (
            "chat/completions",
            {"tools": [{"name": "f"}], "tool_choice": {"function": {"name": "f"}}},
            "function",
        ),
        ("chat/completions", {"stop": [3]}, "stop"),
        (
            "responses",
            {"input": [{"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}]},
            "input",
        ),
        ("messages", {"system": [{"type": "image", "source": {}}]}, "system"),
        ("completions", {"suffix": "end"}, "suffix"),
        ("completions", {"best_of": 2}, "best_of"),
        ("completions", {"prompt": [5, 999]}, "outside the vocabulary"),
        ("responses", {"tools": [{"type": "local_shell"}]}, "tools"),
        ("responses", {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ("responses", {"truncation": "auto"}, "truncation"),
        ("responses", {"background": True}, "background"),
        ("responses", {"text": {"colour": "red"}}, "text.colour"),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"logit_bias": {"999": 1}, "stream": True}, "logit_bias"),
        ("messages", {"context_management": {"edits": [1]}}, "context_management"),
        ("messages", {"messages": DOCUMENT}, "document"),
        ("messages", {"max_tokens": None}, "max_tokens"),
    ],
)
def test_a_field_that_is_not_honoured_is_named_in_the_apis_own_form(gateway, route, fields, named):
    response = http(gateway, "POST", f"/v1/{route}", json=BASES[route] | fields)
    body = response.json()
    assert (response.status_code, body["error"]["type"]) == (400, "invalid_request_error"), body
    assert named in body["error"]["message"]
    assert body.keys() == ({"type", "error"} if route == "messages" else {"error"})


def test_the_defaults_of_coding_agents_and_of_lm_eval_are_taken(gateway):
    unedited = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    rules = [{"role": "developer", "content": "Two"}, *ASK]
    with gateway.session(sampling=Sampling(regex="abcdef")) as session:
        for route, fields in {
            "messages": {
                "max_tokens": 32000,
                "context_management": unedited,
                "output_config": {"effort": "high"},
            },
            "responses": {
                "instructions": "One",
                "input": rules,
                "client_metadata": {"a": "b"},
                "store": False,
            },
            "completions": {"stop": list("wxyze")},
        }.items():
            response = http(gateway, "POST", f"/v1/{route}", session.api_key, json=BASES[route] | fields)
            assert response.status_code == 200, response.text
    assert response.json()["choices"][0]["text"] == "abcd"
    assert "system\nOne\n\nTwo<|im_end|>" in session._codec.backend.decode(
        session.trajectories()[1].prompt_ids, False
    )


@pytest.mark.parametrize(
    ("arguments", "limit", "cause"),
    [("[1]", 99, "bad_arguments"), ("oops", 99, "malformed"), ('{"path": "a long one"}', 45, "cut_off")],
)
def test_a_bad_call_is_the_same_text_to_every_client_and_forks_nothing(rig, gateway, arguments, limit, cause):
    call = f'<tool_call>{{"name": "write", "arguments": {arguments}}}</tool_call>'
    markers = dict.fromkeys(rig.tokenizer.convert_tokens_to_ids(ADDED), 40)
    sampling = Sampling(choice=[f"</think>{call}"], logit_bias=markers)
    before = gateway.stats()["bad_calls"].get(cause, 0)
    for agent, mode in product([kind("policy") for kind in api_clients.AGENTS], api_clients.MODES):
        with gateway.session(sampling=sampling) as session:
            agent.join(session)
            turn = agent.turn(mode, limit)
            agent.turn(mode, 1)
        assert (session.forks, session.error, len(session.trajectories()[0].turns)) == ({}, None, 2)
        sampled = text_of(rig, session.trajectories()[0].token_ids[:limit]).partition("<|im_end|>")[0]
        assert turn[:3] == ("", sampled.removeprefix("</think>"), [])
        assert (turn.text == call) == (cause != "cut_off")
    assert gateway.stats()["bad_calls"][cause] - before == 9


def test_only_listed_routes_exist_and_a_key_opens_only_its_own_session(gateway):
    with gateway.session() as mine, gateway.session() as theirs:

        def status(method, path, key=None, **options):
            return http(gateway, method, path, key, **options).status_code

        assert gateway.url.startswith("http://127.0.0.1:")
        assert httpx.get(f"{gateway.url}/health", trust_env=False).json() == {"status": "ok"}
        assert httpx.get(f"{gateway.url}/v1/models", trust_env=False).status_code == 401
        assert [model.id for model in client_of(mine).models.list()] == [gateway.model, "policy"]
        for path in (
            "/scale_elastic_ep",
            "/docs",
            "/openapi.json",
            "/metrics",
            "/v1/load_lora_adapter",
            "/pause",
        ):
            assert {status("GET", path), status("POST", path)} == {404}
        there, forged = f"/sessions/{theirs.id}", mine.api_key.replace(mine.id, theirs.id)
        for method, path in [
            ("POST", "/v1/completions"),
            ("GET", "/trajectories"),
            ("PATCH", ""),
            ("DELETE", ""),
        ]:
            assert (status(method, there + path, mine.api_key), status(method, there + path, forged)) == (
                403,
                401,
            )
        for method, path in [("GET", ""), ("GET", "/trajectories"), ("PATCH", ""), ("DELETE", "")]:
            assert status(method, f"/sessions/{mine.id}{path}", mine.api_key) == 403
        assert {status(method, "/sessions", mine.api_key) for method in ("GET", "POST")} == {403}
        ask, header = {"prompt": "Hi", "max_tokens": 2}, {"X-Session-ID": theirs.id}
        for key, counts in ((mine.api_key, (1, 0)), (gateway.api_key, (1, 1))):
            assert status("POST", "/v1/completions", key, json=ask, headers=header) == 200
            assert (len(mine.trajectories()), len(theirs.trajectories())) == counts
        assert status("POST", "/v1/completions", json=ask | {"model": "other"}) == 404
    assert "it was closed" in http(gateway, "GET", "/v1/models", mine.api_key).text


def test_a_session_is_opened_rewarded_exported_and_closed_over_http(rig, gateway, tmp_path):
    opening = {"prompt_index": 4, "metadata": {"task": "é"}, "sampling": {"max_tokens": 5, "top_logprobs": 1}}
    opened = http(gateway, "POST", "/sessions", json=opening).json()
    path, key = f"/sessions/{opened['id']}", gateway.api_key
    client = openai.OpenAI(base_url=opened["base_url"], api_key=opened["api_key"])
    client.chat.completions.create(model=opened["model"], messages=ASK)
    for wrong in ({"reward": "high"}, {"rewards": 1}, {"metadata": [1]}):
        assert http(gateway, "PATCH", path, key, json=wrong).status_code == 400
    assert (
        http(gateway, "PATCH", path, key, json={"reward": 1, "metadata": {"passed": True}}).json()["turns"]
        == 1
    )
    (row,) = http(gateway, "GET", f"{path}/trajectories", key).json()["trajectories"]
    (file := tmp_path / "s.parquet").write_bytes(
        http(gateway, "GET", f"{path}/trajectories.parquet", key).content
    )
    (whole,) = load_trajectories(file)
    assert (whole.prompt_index, whole.metadata) == (4, {"task": "é", "passed": True, "reward": 1.0})
    assert all(
        row[name] == getattr(whole, name) for name in ("token_ids", "logprobs", "loss_mask", "metadata")
    )
    rig.assert_sound([whole])
    assert opened["id"] in http(gateway, "GET", "/sessions").json()["ids"]
    assert [http(gateway, "DELETE", path, key).status_code for _ in range(2)] == [200, 404]


def test_bodies_sessions_and_idle_time_have_limits(rig, gateway):
    big = b'{"prompt": "' + b"a" * (1 << 20) + b'"}'
    for content in (big, iter([big])):
        assert (
            "max_body_bytes"
            in http(gateway, "POST", "/v1/completions", content=content).json()["error"]["message"]
        )
    for content in (b"[1]", b"{", b'{"prompt": "\xff"}', b'{"a":' * 100_000):
        assert http(gateway, "POST", "/v1/completions", content=content).status_code == 400
    with pytest.raises(ConfigError, match="cannot listen"):
        Gateway(rig.client, port=httpx.URL(gateway.url).port)
    with pytest.raises(ConfigError, match="hermez"):
        Gateway(rig.client, tool_parser="hermez")
    with Gateway(rig.client, max_sessions=1, max_session_tokens=60, tool_parser=None) as small:
        create = client_of(session := small.session()).chat.completions.create
        full = http(small, "POST", "/sessions")
        assert (full.status_code, full.headers["retry-after"]) == (429, "2")
        with pytest.raises(openai.BadRequestError, match="tool_parser"):
            create(model=small.model, messages=ASK, tools=TOOLS)
        reply = create(model=small.model, messages=ASK, max_tokens=900, extra_body={"ignore_eos": True})
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (60, "length")
        with pytest.raises(openai.BadRequestError, match="max_session_tokens"):
            create(model=small.model, messages=ASK, max_tokens=2)
        session._used_at = time.monotonic() - 3601
        counts = {"open": 0, "closed": 1, "expired": 1, "turns": 1, "forks": {}}
        until(lambda: counts.items() <= small.stats().items())
        assert len(session.trajectories()) == 1
    with pytest.raises(httpx.ConnectError):
        http(small, "GET", "/health")


def test_every_client_carries_on_when_an_engine_dies(rig, gateway):
    with all_agents(rig, gateway, seed=4) as wholes:
        victim = rig.client.status().engines[0]
        moved = sum(connection.engine == victim.id for connection, _ in running(rig))
        os.kill(victim.pid, signal.SIGKILL)
        until(lambda: victim.id not in rig.client._loop._dispatcher.connections)
    assert sum("failover" in [resume.cause for resume in whole.resumes] for whole in wholes) == moved > 0

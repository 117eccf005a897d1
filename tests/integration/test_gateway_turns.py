"""A run's later turns, on real engines: replies that come back changed or were cut off, and long histories."""

import json
import random

import anthropic
import httpx
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from rollout import InputError, Sampling
from rollout.gateway import Gateway, Session
from rollout.gateway.apis import Apis
from rollout.gateway.renderer import Renderer
from rollout.prompts.turns import SYSTEM_ROLES
from tests.agents import ADDED, ARGUMENTS, make_agent_tokenizer

ASK = [{"role": "user", "content": "Add."}]
ADD = {"name": "add", "description": "Adds.", "parameters": ARGUMENTS}
CALL = '<think>\nSo.\n</think>\n\n<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 4}}\n</tool_call>'
TAGS = dict.fromkeys(make_agent_tokenizer().convert_tokens_to_ids(ADDED), 40.0)
CALLS = Sampling(choice=[CALL], logit_bias=TAGS, max_tokens=300)
TEXT = {"chat/completions": "text", "messages": "text", "responses": "input_text"}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def gateway(agent_rig):
    with Gateway(agent_rig.client) as gateway:
        yield gateway


@pytest.fixture
def rig(agent_rig):
    yield from agent_rig.for_one_test()


def client_of(session, kind=openai.OpenAI):
    return kind(base_url=session.base_url, api_key=session.api_key, max_retries=0)


def tidied(arguments):
    return json.dumps(json.loads(arguments) | {"carry": False})


# Each makes one request, and returns the reply with a default added to its call, and the call's result.


def on_chat(session, chat, stream):
    request = {"model": session.model, "messages": chat, "tools": [{"type": "function", "function": ADD}]}
    if stream:
        state = ChatCompletionStreamState()
        for chunk in client_of(session).chat.completions.create(**request, stream=True):
            state.handle_chunk(chunk)
        message = state.current_completion_snapshot.choices[0].message
    else:
        message = client_of(session).chat.completions.create(**request).choices[0].message
    (call,) = message.tool_calls
    function = {"name": "add", "arguments": tidied(call.function.arguments)}
    calls = [{"id": call.id, "type": "function", "function": function}]
    return [
        {"role": "assistant", "reasoning": message.reasoning, "tool_calls": calls},
        {"role": "tool", "tool_call_id": call.id, "content": "Done"},
    ]


def on_messages(session, chat, stream):
    client = client_of(session, anthropic.Anthropic)
    request = {"model": session.model, "max_tokens": 300, "messages": chat}
    request["tools"] = [{"name": "add", "description": "Adds.", "input_schema": ARGUMENTS}]
    if stream:
        with client.messages.stream(**request) as events:
            blocks = events.get_final_message().content
    else:
        blocks = client.messages.create(**request).content
    blocks[-1].input["carry"] = False
    return [
        {"role": "assistant", "content": blocks},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": blocks[-1].id, "content": "Done"}],
        },
    ]


def on_responses(session, chat, stream):
    request = {"model": session.model, "input": chat, "tools": [{"type": "function", **ADD}]}
    reply = client_of(session).responses.create(**request, stream=stream)
    items = (
        [each.item for each in reply if each.type == "response.output_item.done"] if stream else reply.output
    )
    items[-1].arguments = tidied(items[-1].arguments)
    return [*items, {"type": "function_call_output", "call_id": items[-1].call_id, "output": "Done"}]


@pytest.mark.filterwarnings("error::UserWarning:rollout")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("turn", [on_chat, on_messages, on_responses])
def test_an_agent_that_tidies_its_calls_makes_one_trajectory(rig, gateway, turn, stream):
    with gateway.session(sampling=CALLS, history="template" if stream else None) as session:
        chat = list(ASK)
        for _ in range(3):
            chat += turn(session, chat, stream)
    (whole,) = session.trajectories()
    assert (len(whole.turns), session.forks) == (3, {})
    assert "carry" not in rig.tokenizer.decode(whole.token_ids)


@pytest.mark.parametrize(
    ("cut", "closing"),
    [({"max_tokens": 4}, "</think>"), ({"stop": ["add"]}, "</tool_call>"), ({"stop": ["</tool_call>"]}, "")],
)
def test_a_turn_that_is_cut_off_is_closed_by_observed_tokens(rig, gateway, cut, closing):
    episode = rig.client.episode(ASK, history="sampled")
    with gateway.session(sampling=CALLS, history="sampled") as session:
        chat = list(ASK)
        for _ in range(2):
            reply = client_of(session).chat.completions.create(model=session.model, messages=chat, **cut)
            chat += [reply.choices[0].message, *ASK]
            episode.generate(Sampling(choice=[CALL], logit_bias=TAGS, **{"max_tokens": 300} | cut))
            episode.observe(ASK)
    wholes = [*session.trajectories(), episode.trajectory()]
    for whole in wholes:
        first, second = whole.turns
        assert not any(whole.loss_mask[first.end : second.start])
        between = rig.tokenizer.decode(whole.token_ids[first.end : second.start])
        assert between == f"{closing}<|im_end|>\n<|im_start|>user\nAdd.<|im_end|>\n<|im_start|>assistant\n"
    rig.assert_sound(wholes)


def random_items(rng, route, number):
    """A reply and what is said to it, in one of the forms that an API has for them."""
    name, text, arguments = f"call_{number}", f"Text {number}", {"a": number}
    said = [{"role": "user", "content": rng.choice([text, [{"type": TEXT[route], "text": text}]])}]
    if rng.random() < 0.2:
        said.insert(
            0, {"role": "system" if route == "messages" else rng.choice(SYSTEM_ROLES), "content": text}
        )
    if rng.random() < 0.3:
        return [{"role": "assistant", "content": text}] * rng.randint(1, 2) + said
    said *= rng.random() < 0.3
    if route == "messages":
        blocks = [{"type": "thinking", "thinking": text, "signature": ""}] * rng.randint(0, 1)
        blocks.append({"type": "tool_use", "id": name, "name": "add", "input": arguments})
        result = {"type": "tool_result", "tool_use_id": name, "content": [{"type": "text", "text": text}]}
        return [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}, *said]
    function = {"name": "add", "arguments": json.dumps(arguments)}
    if route == "responses":
        thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}
        tools = {
            "type": "additional_tools",
            "role": "developer",
            "tools": [{"type": "function", **ADD, "name": name}],
        }
        call = {"type": "function_call", "call_id": name, **function}
        result = {"type": "function_call_output", "call_id": name, "output": text}
        return [*rng.choice([[], [thought], [thought], [thought, tools]]), call, result, *said]
    calls = [{"id": name, "type": "function", "function": function}]
    reply = {"role": "assistant", "tool_calls": calls, "reasoning": rng.choice([None, text])}
    return [reply, {"role": "tool", "tool_call_id": name, "content": text}, *said]


@pytest.mark.parametrize("merges", [False, True])
@pytest.mark.parametrize("route", TEXT)
def test_a_session_reads_old_rounds_once_and_gets_what_a_whole_reading_does(
    gateway, route, merges, monkeypatch
):
    def refuse(_, messages, options):
        raise InputError(json.dumps([messages, options]))

    def post(session, items):
        body = {"model": session.model, "input" if route == "responses" else "messages": items}
        body |= {"max_tokens": 1} if route == "messages" else {}
        return http.post(f"{session.base_url}/{route}", json=body).json()["error"]["message"]

    rng, items, sizes, read = random.Random(route), list(ASK), [], Renderer.read
    monkeypatch.setattr(Session, "_place_chat", refuse)
    monkeypatch.setattr(Renderer, "read", lambda *args: sizes.append(len(args[1])) or read(*args))
    monkeypatch.setattr(gateway._handlers.messages, "_merge_inline_system", merges)
    bad = [{"role": "user", "content": each} for each in (7, [{"type": "input_audio", "input_audio": {}}])]
    with (
        gateway.session() as session,
        httpx.Client(headers={"x-api-key": session.api_key}, trust_env=False) as http,
    ):
        for number in range(30):
            items += random_items(rng, route, number)
            if number % 7 == 3:
                items = json.loads(json.dumps(items).replace(f"Text {number - 3}", "Changed"))
            for sent in (items + bad[number % 2 :][:1], items):
                with monkeypatch.context() as patch:
                    patch.setattr(Apis, "_validated_in_part", lambda *_: None)
                    whole, count = post(session, sent), sum(sizes)
                sizes.clear()
                assert post(session, sent) == whole
                part, sizes[:] = sum(sizes), []
            assert f"Text {number}" in whole
    assert part < count / 2

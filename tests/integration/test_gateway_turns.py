"""A run's later turns, on real engines: replies that come back changed or were cut off."""

import json

import anthropic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from rollout import Sampling
from rollout.gateway import Gateway
from tests.agents import ADDED, ARGUMENTS, make_agent_tokenizer
from tests.integration.test_gateway import client_of

ASK = [{"role": "user", "content": "Add."}]
ADD = {"name": "add", "description": "Adds.", "parameters": ARGUMENTS}
CALL = '<think>\nSo.\n</think>\n\n<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 4}}\n</tool_call>'
TAGS = dict.fromkeys(make_agent_tokenizer().convert_tokens_to_ids(ADDED), 40.0)
CALLS = Sampling(choice=[CALL], logit_bias=TAGS, max_tokens=300)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def gateway(agent_rig):
    with Gateway(agent_rig.client) as gateway:
        yield gateway


@pytest.fixture
def rig(agent_rig):
    yield from agent_rig.for_one_test()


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

"""A session's request is read in part, and gives the messages and errors that reading all of it does."""

import json
import random

import httpx
import pytest

from rollout import InputError
from rollout.gateway import Gateway, Session
from rollout.gateway.apis import Apis
from rollout.gateway.renderer import Renderer
from rollout.prompts.turns import SYSTEM_ROLES
from tests.agents import ADD
from tests.scripted_client import ScriptedClient

ASK = [{"role": "user", "content": "Add."}]
TEXT = {"chat/completions": "text", "messages": "text", "responses": "input_text"}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def gateway():
    with Gateway(ScriptedClient("qwen3")) as gateway:
        yield gateway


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

"""One turn of an agent on each API, by the real clients: unstreamed, by a `.stream()` helper, or from raw events."""

import json
from typing import Any, NamedTuple

import anthropic
import openai

MODES = ("whole", "helper", "events")
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}}}
TOOLS = [{"name": name, "description": "Does it.", "parameters": SCHEMA} for name in ("write", "read")]


class Turn(NamedTuple):
    """What the agent was given."""

    reasoning: str
    text: str
    calls: list[tuple[str, Any]]
    shape: Any
    """The API's own message without its ids, and why it ended."""


class ChatAgent:
    def __init__(self, model):
        self.model, self.client = model, openai.OpenAI(api_key="none", max_retries=0)

    def join(self, session):
        self.client.base_url, self.client.api_key = session.base_url, session.api_key
        self.history = [{"role": "user", "content": "Go."}]

    def turn(self, mode, limit, stop=None, **more):
        tools = [{"type": "function", "function": each} for each in TOOLS]
        request = {"model": self.model, "messages": self.history, "tools": tools, "max_tokens": limit}
        message, reason = getattr(self, f"_{mode}")(request | {"stop": stop} | more)
        calls = message.get("tool_calls") or []
        results = [{"role": "tool", "tool_call_id": each["id"], "content": "Done."} for each in calls]
        self.history += [message, *(results or [{"role": "user", "content": "Again."}])]
        made = [(each["function"]["name"], json.loads(each["function"]["arguments"])) for each in calls]
        reasoning, text = message.get("reasoning"), message.get("content")
        return Turn(reasoning or "", text or "", made, (reasoning, text, reason))

    def _whole(self, request):
        (choice,) = self.client.chat.completions.create(**request).choices
        return choice.message.model_dump(exclude_none=True), choice.finish_reason

    def _helper(self, request):
        with self.client.chat.completions.stream(**request) as stream:
            # At a token limit `get_final_completion` raises by design, as the unstreamed `parse` does.
            (choice,) = stream.until_done().current_completion_snapshot.choices
            if choice.finish_reason != "length":
                (choice,) = stream.get_final_completion().choices
        return choice.message.model_dump(exclude_none=True), choice.finish_reason

    def _events(self, request):
        message, calls = {"role": "assistant"}, {}
        for chunk in self.client.chat.completions.create(**request, stream=True):
            (choice,) = chunk.choices
            for name in ("reasoning", "content"):
                if (piece := getattr(choice.delta, name, None)) is not None:
                    message[name] = message.get(name, "") + piece
            for part in choice.delta.tool_calls or ():
                function = {"name": part.function.name, "arguments": ""}
                call = calls.setdefault(part.index, {"id": part.id, "type": "function", "function": function})
                call["function"]["arguments"] += part.function.arguments or ""
        return message | ({"tool_calls": list(calls.values())} if calls else {}), choice.finish_reason


class ResponsesAgent(ChatAgent):
    def turn(self, mode, limit, stop=None, **more):
        tools = [{"type": "function", "strict": False, **each} for each in TOOLS]
        request = {"model": self.model, "input": self.history, "tools": tools, "max_output_tokens": limit}
        response = getattr(self, f"_{mode}")(request | {"extra_body": {"stop": stop} if stop else {}} | more)
        calls = [each for each in response.output if each.type == "function_call"]
        results = [
            {"type": "function_call_output", "call_id": each.call_id, "output": "Done."} for each in calls
        ]
        self.history += [each.model_dump(exclude_none=True, warnings=False) for each in response.output]
        self.history += results or [{"role": "user", "content": "Again."}]
        reasoning, text = (
            "".join(part.text for each in response.output if each.type == kind for part in each.content)
            for kind in ("reasoning", "message")
        )
        items = [(each.type, each.status) for each in response.output]
        made = [(each.name, json.loads(each.arguments)) for each in calls]
        return Turn(reasoning, text, made, (items, response.status, response.incomplete_details))

    def _whole(self, request):
        return self.client.responses.create(**request)

    def _helper(self, request):
        with self.client.responses.stream(**request) as stream:
            return stream.get_final_response()

    def _events(self, request):
        pieces, items = {}, []
        for number, event in enumerate(self.client.responses.create(**request, stream=True)):
            assert event.sequence_number == number
            if event.type.endswith(".delta"):
                pieces[event.output_index] = pieces.get(event.output_index, "") + event.delta
            elif event.type == "response.output_item.done":
                items.append(item := event.item)
                whole = getattr(item, "arguments", None) or "".join(part.text for part in item.content)
                assert pieces.get(event.output_index, "") == whole
        assert items == event.response.output
        return event.response


class MessagesAgent(ChatAgent):
    def __init__(self, model):
        self.model, self.client = model, anthropic.Anthropic(api_key="none", max_retries=0, timeout=60)

    def turn(self, mode, limit, stop=None, **more):
        tools = [{"name": each["name"], "description": "Does it.", "input_schema": SCHEMA} for each in TOOLS]
        request = {"model": self.model, "messages": self.history, "tools": tools, "max_tokens": limit}
        blocks, end = getattr(self, f"_{mode}")(request | ({"stop_sequences": stop} if stop else {}) | more)
        calls = [each for each in blocks if each["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": each["id"], "content": "Done."} for each in calls]
        self.history += [
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": results or "Again."},
        ]
        reasoning, text = ("".join(each.get(kind, "") for each in blocks) for kind in ("thinking", "text"))
        shape = [each["type"] for each in blocks], end.stop_reason, end.stop_sequence
        return Turn(reasoning, text, [(each["name"], each["input"]) for each in calls], shape)

    def _whole(self, request):
        message = self.client.messages.create(**request)
        return [each.to_dict() for each in message.content], message

    def _helper(self, request):
        with self.client.messages.stream(**request) as stream:
            message = stream.get_final_message()
        return [each.to_dict(exclude_none=True) for each in message.content], message

    def _events(self, request):
        blocks = []
        for event in self.client.messages.create(**request, stream=True):
            if event.type == "content_block_start":
                blocks.append(event.content_block.to_dict())
            elif event.type == "content_block_delta":
                for name, piece in event.delta.to_dict().items():
                    if name != "type":
                        blocks[event.index][name] = blocks[event.index].get(name, "") + piece
            elif event.type == "content_block_stop" and "partial_json" in blocks[event.index]:
                blocks[event.index]["input"] = json.loads(blocks[event.index].pop("partial_json"))
            elif event.type == "message_delta":
                end = event.delta
        return blocks, end


AGENTS = (ChatAgent, ResponsesAgent, MessagesAgent)

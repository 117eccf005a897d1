"""The routes that sample: each reads a body in its API's protocol, and gives a reply or a stream of events."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any

import msgspec
import pydantic
from vllm.entrypoints.anthropic.protocol import AnthropicCountTokensRequest, AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.entrypoints.serve.exception_handling.handlers.validation import clean_loc_for_param
from vllm.renderers.chat_utils import get_tool_call_id_type

from rollout.errors import RolloutError, one_line
from rollout.gateway import fields
from rollout.gateway.call import Call
from rollout.gateway.errors import HttpError, http_error_of
from rollout.gateway.handlers import Handlers
from rollout.gateway.rounds import ITEMS

log = logging.getLogger(__name__)
_COMMENT, _PING = ": keep-alive\n\n", 'event: ping\ndata: {"type": "ping"}\n\n'
_BLOCK_EDGE = re.compile(r"^event: content_block_(?:start|stop)\ndata: (.*)", re.MULTILINE)
_EMPTY_DELTAS = {
    "text": {"type": "text_delta", "text": ""},
    "thinking": {"type": "thinking_delta", "thinking": ""},
    "tool_use": {"type": "input_json_delta", "partial_json": ""},
}


@dataclass(frozen=True)
class Api:
    """One route. `dump` has the keywords that turn its reply into JSON."""

    name: str
    request: Any
    handle: Callable[[Any], Awaitable[Any]]
    dump: dict[str, Any]


class Apis:
    """Answers the sampling routes, which are the keys of `routes`."""

    def __init__(self, handlers: Handlers) -> None:
        self.handlers, lean = handlers, {"exclude_none": True}
        self.routes = {
            "chat/completions": Api("chat", ChatCompletionRequest, handlers.chat.create_chat_completion, {}),
            "completions": Api("completions", CompletionRequest, handlers.completions.create_completion, {}),
            "responses": Api(
                "responses", ResponsesRequest, handlers.responses.create_responses, {"by_alias": True}
            ),
            "messages": Api("messages", AnthropicMessagesRequest, handlers.messages.create_messages, lean),
            "messages/count_tokens": Api(
                "messages", AnthropicCountTokensRequest, handlers.messages.count_tokens, lean
            ),
        }

    async def models(self) -> str:
        adapters, models = await self._listed_adapters(), self.handlers.models
        listed = await models.show_available_models()
        listed.data = [each for each in listed.data if each.id in adapters or models.is_base_model(each.id)]
        return listed.model_dump_json()

    async def answer(self, route: str, call: Call) -> str | AsyncIterator[str]:
        """Raises only `HttpError`.

        A stream is returned once an engine has answered, so a bad request has its status.
        """
        api = self.routes[route]
        call.only_counts = api.request is AnthropicCountTokensRequest
        try:
            await self._check_model(call, (request := self._read(api, call)).model)
            reply = await api.handle(request)
            if isinstance(reply, ErrorResponse):
                raise _from_vllm(reply)
            if isinstance(reply, pydantic.BaseModel):
                reply = reply.model_dump_json(**api.dump, warnings=False)
            if isinstance(reply, str):
                call.answered()
                return reply
            call.keep_alive = _PING if api.name == "messages" else _COMMENT
            async for event in reply:
                _check_event(call, event)
                call.events.append(_frame(event))
                _choose_keep_alive(call, call.events[-1])
                if call.has_output:
                    break
            call.answered()
            return self._events(route, call, reply)
        except Exception as error:  # noqa: BLE001 - vLLM tells a bad request from a fault by the error's type
            call.fail(refusal := _explain(call, error))
            raise refusal from None

    def error_event(self, route: str, refusal: HttpError) -> str:
        """The end of a stream that has failed, which the API's client raises."""
        name = self.routes[route].name
        data = refusal.as_anthropic() if name == "messages" else refusal.as_openai()
        if name == "responses":
            data |= data["error"] | {"type": "error"}
        return ("event: error\n" if "type" in data else "") + f"data: {json.dumps(data)}\n\n"

    async def _events(self, route: str, call: Call, rest: AsyncIterator[Any]) -> AsyncIterator[str]:
        try:
            yield call.take_events()
            async for event in rest:
                _check_event(call, event)
                _choose_keep_alive(call, text := _frame(event))
                yield text
        except Exception as error:  # noqa: BLE001 - the status has been sent
            call.fail(refusal := _explain(call, error))
            yield self.error_event(route, refusal)

    async def _listed_adapters(self) -> Collection[str]:
        return await self.handlers.find_adapters()

    def _read(self, api: Api, call: Call) -> Any:
        body = call.body
        for hint in fields.drop_hints(api.name, body, self.handlers.abilities):
            self.handlers.ignored[hint] += 1
            if self.handlers.ignored[hint] == 1:
                log.warning("requests have `%s`, which this model has no use for, so it is left out", hint)
        if api.name == "responses":
            _prepare_responses(call)
        elif api.name == "chat" and body.get("continue_final_message"):
            body.setdefault("add_generation_prompt", False)
        request = self._validated_in_part(api, call) or self._validated(api, body)
        most = self.handlers.models.model_config.max_model_len
        for name in fields.LENGTHS:  # a reply is cut to the room that is left
            if (vars(request).get(name) or 0) > most:
                setattr(request, name, most)
        return request

    def _validated(self, api: Api, body: dict[str, Any]) -> Any:
        try:  # vLLM would take only four stop strings, so `to_sampling` reads those from the body
            request = api.request.model_validate({k: v for k, v in body.items() if k not in fields.STOPS})
        except pydantic.ValidationError as error:
            raise invalid_field(error) from None
        except (KeyError, AttributeError) as error:  # some of vLLM's checks run before the types are known
            raise HttpError(400, f"the request is malformed: {one_line(error)}") from None
        fields.check(api.name, body, self.handlers.abilities)
        return request

    def _validated_in_part(self, api: Api, call: Call) -> Any:
        """The request without the rounds that its session has read before, or None if it has to be read whole."""
        name = ITEMS.get(api.name, "")
        if not call.session or not isinstance(items := call.body.get(name), list):
            return None
        if get_tool_call_id_type(self.handlers.models.model_config) != "random":
            return None  # vLLM numbers the next call by those in the request
        abridged = call.session._rounds.abridge(api.name, items)
        try:
            request = self._validated(api, call.body | {name: abridged.items})
        except (HttpError, ValueError):
            return None  # so that the error has the item's true number
        call.abridged = abridged
        return request

    async def _check_model(self, call: Call, name: str | None) -> None:
        models = self.handlers.models
        if name and not models.is_base_model(name) and name not in models.lora_requests:
            adapters = await self.handlers.find_adapters()
            if name not in adapters and call.session and name == call.session._spec.sampling.adapter:
                raise HttpError(503, f"the service has no adapter {name!r}, which is this session's model")
            if name not in adapters:
                served = ", ".join([*(each.name for each in models.base_model_paths), *adapters])
                cause = (
                    f"the model {name!r:.80} is not served: ask for {served}, or give the gateway `aliases`"
                )
                raise HttpError(404, cause, "model", "model_not_found")


def invalid_field(error: pydantic.ValidationError) -> HttpError:
    """Of the members of a union, the one that got furthest is the one that was meant."""
    worst = max(error.errors(include_url=False), key=lambda each: len(each["loc"]))
    return HttpError(400, worst["msg"], clean_loc_for_param(worst["loc"]) or None)


def _prepare_responses(call: Call) -> None:
    """Put the earlier response's items before the input, and have this one stored."""
    body, session = call.body, call.session
    previous, items = body.pop("previous_response_id", None), body.get("input")
    if previous is not None and session is None:
        raise HttpError(
            400, "`previous_response_id` needs a session, which stores the responses", "previous_response_id"
        )
    if not isinstance(
        items := [{"role": "user", "content": items}] if isinstance(items, str) else items, list
    ):
        return
    body["input"] = items = [*(session._responses.items(previous) if session and previous else ()), *items]
    for item in items:
        parts = item.get("content") if isinstance(item, dict) else None
        if isinstance(parts, list) and parts and (item.get("role") == "assistant" or "summary" in item):
            for part in parts:
                if not isinstance(part, dict) or not isinstance(part.get("text"), str):
                    raise HttpError(400, "an assistant's message has a part that is no text", "input")
            if len(parts) > 1:  # vLLM reads only one
                item["content"] = [parts[0] | {"text": "".join(part["text"] for part in parts)}]
    texts = list(map(msgspec.json.encode, items)) if session and body.get("store") is not False else None

    def on_response(response: Any) -> None:
        response.previous_response_id = previous
        if session and texts is not None:
            output = [
                item.model_dump_json(exclude_none=True, warnings=False).encode() for item in response.output
            ]
            session._responses.add(response.id, texts + output)

    call.on_response = on_response


def _check_event(call: Call, event: Any) -> None:
    """vLLM's handlers raise nothing in a stream: they turn their own errors into events."""
    if call.refusal:
        raise call.refusal
    if isinstance(event, str) and event.startswith(('data: {"error"', "event: error")):
        raise HttpError(500, json.loads(event.partition("data: ")[2])["error"]["message"])


def _choose_keep_alive(call: Call, events: str) -> None:
    """Codex takes no comment for a sign of life, and Claude Code gives up after 10 minutes of pings."""
    if events.startswith("event: response.in_progress"):
        call.keep_alive = events
    elif call.keep_alive.startswith(_PING) and (edges := _BLOCK_EDGE.findall(events)):
        edge, call.keep_alive = json.loads(edges[-1]), _PING
        if delta := _EMPTY_DELTAS.get(edge.get("content_block", {}).get("type")):
            data = {"type": "content_block_delta", "index": edge["index"], "delta": delta}
            call.keep_alive += f"event: content_block_delta\ndata: {json.dumps(data)}\n\n"


def _frame(event: Any) -> str:
    if isinstance(event, str):
        return event
    return f"event: {event.type}\ndata: {event.model_dump_json(by_alias=True, warnings=False)}\n\n"


def _explain(call: Call, error: Exception) -> HttpError:
    if call.refusal or isinstance(error, RolloutError):
        return call.refusal or http_error_of(error)
    if isinstance(error, RecursionError):
        return HttpError(400, "the request is nested too deeply")
    refusal = HttpError(500, one_line(error)) if call.has_output else _from_vllm(create_error_response(error))
    if refusal.status >= 500:
        log.error("a request failed", exc_info=error)
    return refusal


def _from_vllm(response: Any) -> HttpError:
    return HttpError(response.error.code, response.error.message, response.error.param)

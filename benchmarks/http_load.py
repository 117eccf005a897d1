"""Agents that speak HTTP from a process of their own, as lightly as they can.

They share a small machine's cores with the server that is measured, and aiohttp would cost half of what that does.
"""

from __future__ import annotations

import asyncio
import json
import os
import re
import resource
import time
from collections import defaultdict
from typing import Any
from urllib.parse import urlsplit

import httptools

COMMAND = {"command": "cat src/main.py"}
THOUGHT = "The next file may have the cause."
_CALL_ID = re.compile(r'"((?:chatcmpl-tool-|call_)[0-9a-f]{8,})"')
_SCHEMA = {"type": "object", "properties": {"command": {"type": "string", "description": "What to run."}}}
_TOOLS = [{"name": name, "description": f"The {name} tool."} for name in ("bash", "read", "edit", "search")]
_TASK = {"role": "user", "content": "Mend the failing test."}


def _on_chat(rounds: list[dict[str, str]]) -> dict[str, Any]:
    """Each of these makes an API's body from the results so far, by the ids of each reply's calls."""
    messages: list[Any] = [_TASK]
    for results in rounds:
        function = {"name": "bash", "arguments": json.dumps(COMMAND)}
        calls = [{"id": each, "type": "function", "function": function} for each in results]
        messages.append({"role": "assistant", "reasoning": THOUGHT, "tool_calls": calls})
        messages += [
            {"role": "tool", "tool_call_id": each, "content": text} for each, text in results.items()
        ]
    tools = [{"type": "function", "function": each | {"parameters": _SCHEMA}} for each in _TOOLS]
    return {"messages": messages, "tools": tools}


def _on_messages(rounds: list[dict[str, str]]) -> dict[str, Any]:
    """Like Claude Code, it moves a `cache_control` to the last message."""
    messages: list[Any] = [_TASK]
    for results in rounds:
        blocks: list[Any] = [{"type": "thinking", "thinking": THOUGHT, "signature": ""}]
        blocks += [{"type": "tool_use", "id": each, "name": "bash", "input": COMMAND} for each in results]
        answers: list[Any] = [
            {"type": "tool_result", "tool_use_id": each, "content": text} for each, text in results.items()
        ]
        if results is rounds[-1]:
            answers[-1]["cache_control"] = {"type": "ephemeral"}
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": answers}]
    tools = [each | {"input_schema": _SCHEMA} for each in _TOOLS]
    return {"messages": messages, "tools": tools, "max_tokens": 4096}


def _on_responses(rounds: list[dict[str, str]]) -> dict[str, Any]:
    items: list[Any] = [{"role": "developer", "content": "Be careful."}, _TASK]
    for results in rounds:
        items.append(
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": THOUGHT}]}
        )
        call = {"type": "function_call", "name": "bash", "arguments": json.dumps(COMMAND)}
        items += [call | {"call_id": each} for each in results]
        items += [
            {"type": "function_call_output", "call_id": each, "output": text}
            for each, text in results.items()
        ]
    return {"input": items, "tools": [each | {"type": "function", "parameters": _SCHEMA} for each in _TOOLS]}


BODIES = {"chat/completions": _on_chat, "messages": _on_messages, "responses": _on_responses}


class _Connection(asyncio.Protocol):
    """One request at a time. httptools calls the `on_` methods."""

    def connection_made(self, transport: Any) -> None:
        self.transport, self._parser = transport, httptools.HttpResponseParser(self)

    async def post(self, host: str, path: str, key: str, body: bytes) -> str:
        self._parts, self._ended = list[bytes](), asyncio.get_running_loop().create_future()
        head = f"POST {path} HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {key}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        self.transport.write(head.encode() + body)
        status, text = await self._ended, b"".join(self._parts).decode()
        if status != 200:
            raise RuntimeError(text or "the server closed the connection")
        return text

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)

    def on_message_complete(self) -> None:
        self._ended.set_result(self._parser.get_status_code())

    def connection_lost(self, error: Exception | None) -> None:
        if not self._ended.done():
            self._ended.set_result(None)


class Load:
    """A Ray actor. An agent is its base URL, its key and its first messages."""

    def __init__(self) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._idle: defaultdict[str, list[_Connection]] = defaultdict(list)
        self._rounds: defaultdict[str, list[dict[str, str]]] = defaultdict(list)

    async def pid(self) -> int:
        return os.getpid()

    async def play(
        self,
        agents: list[tuple[str, str, list[Any]]],
        request: dict[str, Any],
        turns: int = 1,
        says: str = "",
    ) -> tuple[int, float]:
        """Run all at once, each for `turns`. Returns the tokens that they were billed for, and the seconds."""

        async def one(url: str, key: str, messages: list[Any]) -> int:
            tokens = 0
            for _ in range(turns):
                text = await self._post(f"{url}/chat/completions", key, request | {"messages": messages})
                reply = json.loads(text.rsplit("data: ", 2)[1] if request.get("stream") else text)
                tokens += reply["usage"]["completion_tokens"]
                if turns > 1:
                    messages = [*messages, reply["choices"][0]["message"], {"role": "user", "content": says}]
            return tokens

        began = time.perf_counter()
        return sum(await asyncio.gather(*(one(*agent) for agent in agents))), time.perf_counter() - began

    async def code(
        self, url: str, key: str, route: str, request: dict[str, Any], turns: int, says: str
    ) -> None:
        """More turns of the coding agent that has this key. The results of a reply's calls together are `says`."""
        rounds = self._rounds[key]
        for _ in range(turns):
            text = await self._post(f"{url}/{route}", key, request | BODIES[route](rounds))
            ids = list(dict.fromkeys(_CALL_ID.findall(text)))
            rounds.append(dict.fromkeys(ids, f"{len(rounds)}{says[: len(says) // len(ids)]}"))

    async def sample(self, url: str, key: str, bodies: list[dict[str, Any]]) -> int:
        """Send all at once, as a trainer does. Returns how many token ids came back."""
        replies = await asyncio.gather(*(self._post(url, key, body) for body in bodies))
        return sum(len(each["token_ids"]) for text in replies for each in json.loads(text)["choices"])

    async def _post(self, url: str, key: str, body: dict[str, Any]) -> str:
        idle = self._idle[(parts := urlsplit(url)).netloc]
        while idle and idle[-1].transport.is_closing():
            idle.pop()
        connect = asyncio.get_running_loop().create_connection
        connection = (
            idle.pop() if idle else (await connect(_Connection, parts.hostname or "", parts.port or 80))[1]
        )
        text = await connection.post(parts.netloc, parts.path, key, json.dumps(body).encode())
        idle.append(connection)
        return text

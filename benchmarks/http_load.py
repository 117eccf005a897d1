"""Agents that speak HTTP from a process of their own, as lightly as they can.

They share a small machine's cores with the server that is measured, and aiohttp would cost half of what that does.
"""

from __future__ import annotations

import asyncio
import json
import os
import resource
import time
from collections import defaultdict
from typing import Any
from urllib.parse import urlsplit

import httptools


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

"""Agents that speak HTTP from a process of their own, as lightly as they can."""

from __future__ import annotations

import asyncio
import json
import os
import resource
import time
from typing import Any

import aiohttp


class Load:
    """A Ray actor. An agent is its base URL, its key and its first messages."""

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
        if not hasattr(self, "_http"):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
            self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=600))

        async def one(url: str, key: str, messages: list[Any]) -> int:
            tokens, headers = 0, {"Authorization": f"Bearer {key}"}
            for _ in range(turns):
                body = request | {"messages": messages}
                async with self._http.post(f"{url}/chat/completions", json=body, headers=headers) as response:
                    text = await response.text()
                if response.status != 200:
                    raise RuntimeError(text)
                reply = json.loads(text.rsplit("data: ", 2)[1] if request.get("stream") else text)
                tokens += reply["usage"]["completion_tokens"]
                if turns > 1:
                    messages = [*messages, reply["choices"][0]["message"], {"role": "user", "content": says}]
            return tokens

        began = time.perf_counter()
        return sum(await asyncio.gather(*(one(*agent) for agent in agents))), time.perf_counter() - began

"""SYNTHETIC engines for benchmarks alone: the real actor, around a core that makes up tokens by the clock."""

from __future__ import annotations

import asyncio
import time
from array import array
from typing import Any

from rollout.engine.actor import EngineActor
from rollout.models import checkpoint
from rollout.models.layout import Layout
from rollout.protocol.columns import TokenColumns
from rollout.protocol.kv_room import Demands, KvCache
from rollout.protocol.messages import Digests, EngineRequest, ModelInfo
from rollout.protocol.outputs import OutputBatch
from scheduler_ext.ledger.steps import hash_output
from scheduler_ext.protocol import make_receipt

BATCH = 256
PUBLISHED_RATE = 7_400
OFFERED_RATE = 1.25 * PUBLISHED_RATE
"""Above the target, so that meeting it is not capped by what is on offer."""
_TOKEN = 270
"""Python shares the integers up to 256, which would flatter the client."""


class _Core:
    """Stands in for both `VllmCore` and `WeightLoader`."""

    dead, pid = False, None

    def __init__(self, model: str) -> None:
        tokenizer = (checkpoint.locate(model) / "tokenizer.json").read_text()
        self.model = ModelInfo(
            320, 1 << 20, "float32", (), BATCH, 16, tokenizer, {}, {}, Layout(()), None, ""
        )
        self._left: dict[str, tuple[EngineRequest, array[int]]] = {}
        """Each request, and the versions of its tokens so far."""
        self._version = self._steps = 0
        self._stepped_at = time.monotonic()

    def connect(self, deliver: Any) -> None:
        self._deliver = deliver

    def catch_up(self) -> None:
        """Deliver the steps that an engine at the offered rate would have run since the last call."""
        steps = int((time.monotonic() - self._stepped_at) * OFFERED_RATE / BATCH)
        self._stepped_at += steps * BATCH / OFFERED_RATE
        self._steps += steps
        for name, (request, versions) in list(self._left.items())[: BATCH if steps else 0]:
            count = min(steps, request.max_tokens - len(versions))
            versions.extend([self._version] * count)
            if len(versions) == request.max_tokens:
                self._end(name, count, "length")
            else:
                self._deliver(name, self._columns(count), None, ())

    def _columns(self, count: int) -> TokenColumns:
        return TokenColumns([_TOKEN] * count, [-1.0] * count, [self._version] * count, [-1.0] * count)

    def _end(self, name: str, count: int, finish: str) -> None:
        """Only the sum of the hashes is ever checked, so the last token brings all of it."""
        request, versions = self._left.pop(name)
        tokens = array("i", [_TOKEN]) * len(versions)
        note = {"finish": finish, "receipt": make_receipt(tokens)}
        self._deliver(name, self._columns(count), note, [hash_output(request.prompt_ids, tokens, versions)])

    async def prepare(self, request: EngineRequest) -> EngineRequest:
        return request

    async def add(self, request: EngineRequest, name: str, seed: int) -> None:
        if not self._left:
            self._stepped_at = time.monotonic()
        self._left[name] = request, array("i")

    async def finish(self, names: list[str]) -> None:
        for name in self._left.keys() & set(names):
            self._left[name][1].append(self._version)
            self._end(name, 1, "aborted")

    async def kv_cache(self) -> KvCache:
        """That of an 8B model on two H100s."""
        return KvCache(750_000 // 16, 1 / 16, 1)

    async def stats(self) -> dict[str, int]:
        return {"steps": self._steps, "cleared_tokens": 0, "recomputing": 0}

    async def set_version(self, version: int) -> None:
        self._version = version

    async def start(self) -> dict[str, Any]:
        return {"staging": "host", "uuids": [None], "sharding": b"none"}

    async def read_back(self, _: Any) -> Digests:
        return Digests("0" * 32, "0" * 32)

    async def _nothing(self, *_: Any) -> None:
        """There is no model to pause and there are no weights to load."""

    pause = resume = join = stage = load = leave = release = begin_read_back = _nothing


class SyntheticEngine(EngineActor):
    def build(self) -> tuple[Any, Any]:
        core = _Core(self.launch.config.model)
        return core, core

    async def poll(self, name: str, interval_s: float, low: int, demands: Demands) -> OutputBatch:
        session = self.manager.session(name)
        await asyncio.sleep(max(session._last_batch_at + interval_s - time.monotonic(), BATCH / OFFERED_RATE))
        self.core.catch_up()
        return await super().poll(name, 0, low, demands)

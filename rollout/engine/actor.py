"""The Ray actor around one vLLM engine: a thin shell over `RequestManager` and `EngineUpdater`."""

from __future__ import annotations

import asyncio
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import ray
from tokenizers import Tokenizer

from rollout.common.reaper import reap_on_exit
from rollout.common.tasks import BackgroundTasks
from rollout.engine import support
from rollout.engine.args import engine_env
from rollout.engine.crashes import logged_cause
from rollout.engine.requests import RequestManager
from rollout.engine.sessions import Session, await_delivery
from rollout.errors import RolloutError, ServiceError, one_line
from rollout.models import checkpoint
from rollout.protocol.calls import R
from rollout.protocol.messages import (
    NAMESPACE,
    Committed,
    EngineInfo,
    EngineRequest,
    Health,
    Launch,
    ModelInfo,
)
from rollout.protocol.outputs import OutputBatch
from rollout.sync.engine import EngineUpdater
from rollout.sync.store import local_copy

_WATCH_S = 0.5
_QUEUE_FACTOR = 4
"""An engine holds at most this many times the requests that it can run, over all its clients."""


class EngineActor:
    """Clients call `send` and `poll`. The controller calls the rest."""

    def __init__(self, launch: Launch, engine_id: str) -> None:
        self.launch, self.id = launch, engine_id
        self._starting: asyncio.Future[tuple[EngineInfo, ModelInfo]] | None = None
        self._stats: dict[str, Any] = {}
        self._tasks = BackgroundTasks()
        self._answered_at = self._progressed_at = time.monotonic()

    async def start(self) -> tuple[EngineInfo, ModelInfo]:
        """Safe to call again, as a restarted controller does."""
        self._starting = self._starting or asyncio.ensure_future(self._start())
        return await self._starting

    async def _start(self) -> tuple[EngineInfo, ModelInfo]:
        self._scratch = tempfile.mkdtemp(prefix="rollout-engine-")
        reap_on_exit(self._scratch, descendants=True)
        try:
            self.core, loader = self.build()
            found = await loader.start()
        except RolloutError:
            raise
        except Exception as error:  # noqa: BLE001 - vLLM raises many kinds, and the user needs one line
            cause = logged_cause() if "root cause" in str(error) else None
            raise ServiceError(cause or one_line(error)) from None
        model = self.core.model
        self.manager = RequestManager(
            self.core, Tokenizer.from_str(model.tokenizer_json), _QUEUE_FACTOR * model.max_num_seqs
        )
        config = self.launch.config
        # A pause waits for the step in progress, and a long prefill is not a dead core.
        patience = max(config.sync.timeout_s, config.recovery.stall_timeout_s)
        self.updater = EngineUpdater(self.core, loader, self._kept_copy, self.id, patience)
        await self.core.set_version(0)
        self.core.connect(self.manager.deliver)
        self._answered_at = self._progressed_at = time.monotonic()
        for job in (self.manager.run(), self._watch(), self._expire()):
            self._tasks.spawn(job)
        node = ray.util.get_node_ip_address()
        return EngineInfo(os.getpid(), self.core.pid, node, **found), model

    def build(self) -> tuple[Any, Any]:
        """The engine core and its weight loader. A missing or quantised model is found before any slow step."""
        booked = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
        if os.environ.get("OMP_NUM_THREADS") == f"{booked:g}":
            # Ray set this. vLLM would take it for the user's choice, and leave that many threads spinning.
            del os.environ["OMP_NUM_THREADS"]
        os.environ.update(engine_env(self.launch), VLLM_RPC_BASE_PATH=self._scratch)
        config, args = self.launch.config, self.launch.config.engine_args
        support.check_config_file(checkpoint.read_config(config))
        folder = checkpoint.locate_policy(config)
        draft = None
        if (spec := config.speculative) and spec.method != "ngram":
            draft = (
                checkpoint.locate(spec.model, cache_dir=args.get("download_dir")) if spec.model else folder
            )

        from rollout.engine.core import VllmCore
        from rollout.sync.loader import WeightLoader

        core = VllmCore(self.launch, folder, draft)
        return core, WeightLoader(core.llm, self.id)

    # The data path.

    async def send(self, name: str, fresh: bool, requests: list[EngineRequest], cancels: list[int]) -> int:
        """Take a client's new requests and cancellations, and return the engine's load."""
        self._raise_if_failed()
        if fresh:
            self.manager.sessions.setdefault(name, Session(name))
        session = self.manager.session(name)
        for request in requests:
            self.manager.accept(session, request, self.updater.version)
        self.manager.end((session.samples[i] for i in cancels if i in session.samples), "aborted")
        return len(self.manager.samples)

    async def poll(self, name: str, interval_s: float, low: int) -> OutputBatch:
        segments = await self.manager.session(name).take(interval_s, low)
        if not segments:
            self._raise_if_failed()
        return OutputBatch.pack(segments, len(self.manager.samples))

    async def drop(self, name: str) -> None:
        self.manager.drop(name)

    async def refusals(self, requests: list[EngineRequest]) -> list[str | None]:
        """Why each request would fail, so that a bad grammar need not wait for its turn to be told."""
        results = await asyncio.gather(*map(self.core.prepare, requests), return_exceptions=True)
        self._raise_if_failed()
        return [one_line(result) if isinstance(result, RolloutError) else None for result in results]

    # Control.

    async def health(self) -> Health:
        now = time.monotonic()
        if self.updater.busy:
            self._answered_at = now
        if self.updater.busy or not (self.updater.running and self.manager.samples):
            self._progressed_at = now
        stalled_s = now - min(self._answered_at, self._progressed_at)
        stats = self._stats | {"tokens": self.manager.tokens}
        return Health(len(self.manager.samples), stalled_s, self._failure(), stats)

    async def set_paused(self, paused: bool) -> None:
        await self.updater.set_paused(paused)
        if paused:
            await self.refresh()
            await await_delivery(list(self.manager.sessions.values()))

    async def refresh(self) -> dict[str, Any]:
        """Ask the scheduler for its totals. The answer follows every output that came before it."""
        stats = await self.core.stats()
        self._answered_at = time.monotonic()
        if any(stats.get(key) != self._stats.get(key) for key in ("prefill_tokens", "steps")):
            self._progressed_at = self._answered_at
        self._stats = stats
        return stats

    async def evict(self, leaving: bool) -> None:
        """Hand every request back to its client, with its receipt, to be carried on elsewhere."""
        self.manager.closed = leaving
        self.manager.end(self.manager.samples.values(), "moved")
        while self.manager.samples and not self._failure():  # noqa: ASYNC110 - the caller has the deadline
            await asyncio.sleep(0.01)
        await await_delivery(list(self.manager.sessions.values()))

    async def drill(self, command: Callable[..., Any], *args: Any) -> Any:
        """Run one of the drills' commands from `scheduler_ext.core_calls` in the engine core."""
        if not self.launch.drills:
            raise ServiceError("this service was not started for drills")
        return await self.core.call(command, *args)

    async def update(
        self, step: Callable[..., Awaitable[R]], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> R:
        """Run a step of a sync, which is one of `EngineUpdater`'s methods."""
        return await step(self.updater, *args, **kwargs)

    def _kept_copy(self, committed: Committed) -> AbstractAsyncContextManager[str]:
        config = self.launch.config
        controller = ray.get_actor(config.name, NAMESPACE)
        return local_copy(committed, controller, Path(self._scratch, "weights"), config.sync.timeout_s)

    async def _watch(self) -> None:
        try:
            while True:
                await self.refresh()
                await asyncio.sleep(_WATCH_S)
        finally:
            for session in self.manager.sessions.values():
                session.wake()

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_S)
            self.manager.expire(self.launch.config.recovery.client_timeout_s)

    def _failure(self) -> str | None:
        if self.core.dead:
            return self.core.death()
        return one_line(self._tasks.error) if self._tasks.error else None

    def _raise_if_failed(self) -> None:
        if failure := self._failure():
            raise ServiceError(failure)

"""The Ray actor around one vLLM engine: a thin shell over `RequestManager` and `EngineUpdater`."""

from __future__ import annotations

import asyncio
import os
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from tokenizers import Tokenizer

from rollout.common.reaper import reap_on_exit
from rollout.engine import support
from rollout.engine.args import engine_env
from rollout.engine.crashes import logged_cause
from rollout.engine.requests import RequestManager
from rollout.engine.sessions import Session, await_delivery
from rollout.errors import RolloutError, ServiceError, one_line
from rollout.models import checkpoint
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
from rollout.sync import store as keep
from rollout.sync.engine import EngineUpdater

if TYPE_CHECKING:
    from rollout.sync.manifest import WeightManifest

_WATCH_S = 0.5
_QUEUE_FACTOR = 4
"""An engine holds at most this many times the requests that it can run, over all its clients."""


class EngineActor:
    def __init__(self, launch: Launch, engine_id: str) -> None:
        self.launch, self.id = launch, engine_id
        self._starting: asyncio.Future[tuple[EngineInfo, ModelInfo]] | None = None
        self._stats: dict[str, Any] = {}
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
        self.updater = EngineUpdater(self.core, loader, self.id, patience)
        await self.core.set_version(0)
        self.core.connect(self.manager.deliver)
        self._answered_at = self._progressed_at = time.monotonic()
        self._tasks = [
            asyncio.create_task(job) for job in (self.manager.run(), self._watch(), self._expire())
        ]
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
        stats = await self.core.call("rollout_stats")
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

    async def drill(self, method: str, *args: Any) -> Any:
        if not self.launch.drills:
            raise ServiceError("this service was not started for drills")
        return await self.core.call(method, *args)

    # The steps of a sync.

    async def join(self, invitation: dict[str, Any], first_rank: int) -> None:
        await self.updater.join(invitation, first_rank)

    async def stage(self, manifest: WeightManifest) -> None:
        await self.updater.stage(manifest)

    async def receive(self, manifest: WeightManifest, clear_cache: bool) -> None:
        await self.updater.receive(manifest, clear_cache)

    async def commit(self, target: Committed, clear_cache: bool) -> float:
        return await self.updater.commit(target, clear_cache)

    async def restore(self, target: Committed, paused: bool) -> bool:
        copy = Path(self._scratch, "weights")

        async def fetch() -> str:
            controller = ray.get_actor(self.launch.config.name, NAMESPACE)
            return await keep.fetch(target, controller, copy, self.launch.config.sync.timeout_s)

        try:
            self.updater.user_paused = paused
            weights_valid = await self.updater.restore(target, fetch)
            await self.updater.set_paused(self.updater.user_paused)
        finally:
            copy.unlink(missing_ok=True)  # noqa: ASYNC240
        return weights_valid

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
        broken = next((task for task in self._tasks if task.done()), None)
        return one_line(broken.exception() or RolloutError("it stopped")) if broken else None

    def _raise_if_failed(self) -> None:
        if failure := self._failure():
            raise ServiceError(failure)

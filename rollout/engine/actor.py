"""The Ray actor around one vLLM engine: a thin shell over `RequestManager` and `EngineUpdater`."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import gc
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import ray
from tokenizers import Tokenizer

from rollout import cluster
from rollout.common.tasks import BackgroundTasks
from rollout.engine import process, stand_in
from rollout.engine.adapters import EngineAdapters
from rollout.engine.constraints import ConstraintChecker
from rollout.engine.follower import Followers
from rollout.engine.gate import OutputGate
from rollout.engine.health import StallTimer, logged_cause
from rollout.engine.requests import RequestManager
from rollout.engine.sessions import ClientSession, EngineSample, await_delivery
from rollout.engine.updater import EngineUpdater
from rollout.errors import RolloutError, ServiceError, one_line
from rollout.protocol.calls import R
from rollout.protocol.kv_room import Demands, EngineLoad, KvCache
from rollout.protocol.messages import (
    AdapterVersion,
    CommitResult,
    Constraint,
    EngineInfo,
    EngineRequest,
    Health,
    HeldWeights,
    Launch,
    ModelInfo,
    Pause,
    why_removed,
)
from rollout.protocol.metrics import Measurements
from rollout.protocol.outputs import OutputBatch
from scheduler_ext.protocol import STEP_TIMES

_WATCH_S = 0.5
_QUEUE_FACTOR = 4
"""An engine holds at most this many times the requests that it can run, over all its clients."""


class EngineActor:
    """Clients call `send` and `poll`. The controller calls the rest."""

    def __init__(self, launch: Launch, engine_id: str) -> None:
        self.launch, self.id = launch, engine_id
        self._starting: asyncio.Future[tuple[EngineInfo, ModelInfo]] | None = None
        self._timer, self._kv_cache = StallTimer(), KvCache()
        self._vllm_totals = Measurements()
        self._tasks = BackgroundTasks()

    async def start(self) -> tuple[EngineInfo, ModelInfo]:
        """Safe to call again, as a restarted controller does."""
        self._starting = self._starting or asyncio.ensure_future(self._start())
        return await self._starting

    async def _start(self) -> tuple[EngineInfo, ModelInfo]:
        self._scratch, self._followers = process.make_scratch(), Followers(self.launch, self.id)
        try:
            self.core, self._loader = self.build()
            found = await self._loader.start()
        except RolloutError:
            raise
        except Exception as error:  # noqa: BLE001 - vLLM raises many kinds, and the user needs one line
            cause = logged_cause() if "root cause" in str(error) else None
            raise ServiceError(self._followers.failure or cause or one_line(error)) from None
        self._kv_cache = await self.core.kv_cache()
        model = dataclasses.replace(
            self.core.model,
            sharding=found.pop("sharding"),
            adaptable=found.pop("adaptable", ()),
            kv_cache=self._kv_cache,
        )
        config, tokenizer = self.launch.config, Tokenizer.from_str(model.tokenizer_json)
        slots = config.lora.max_adapters if config.lora else 0
        self.manager = RequestManager(self.core, tokenizer, _QUEUE_FACTOR * model.max_num_seqs, slots)
        files = functools.partial(self._followers.files, scratch=self._scratch)
        self.adapters = EngineAdapters(self.core, files, self.manager.withdraw, self.id)
        # A pause waits for the step in progress, and a long prefill is not a dead core.
        patience = max(config.sync.timeout_s, config.recovery.stall_timeout_s)
        gate = OutputGate(self.manager)
        kept_copy = functools.partial(self._followers.kept_copies, scratch=self._scratch)
        self.updater = EngineUpdater(
            self.core, self._loader, gate, self.adapters, kept_copy, self.id, patience
        )
        if self._followers.stand_in:
            self.updater.weights.key, self.updater.weights.has_checkpoint = None, False
        await self.core.set_version(0)
        self.core.connect(gate.deliver)
        for job in (self.manager.run(), self._watch(), self._keep_time()):
            self._tasks.spawn(job)
        gc.freeze()  # or each full collection would walk vLLM's modules, and hold up every token meanwhile
        node = ray.util.get_node_ip_address()
        machine = cluster.memory_domain() if config.nodes_per_engine == 1 else ""
        from_folder = os.path.isdir(config.model) and not self._followers.stand_in  # noqa: ASYNC240
        return EngineInfo(
            os.getpid(), self.core.pid, node, **found, machine=machine, from_folder=from_folder
        ), model

    def build(self) -> tuple[Any, Any]:
        """The engine core and its weight loader. A missing or refused model is found before any slow step."""
        process.set_environment(self.launch, self._scratch)
        folders = process.locate_models(self.launch, self._scratch)
        launch = self._followers.start(folders)
        from rollout.engine.core import VllmCore
        from rollout.engine.loader import WeightLoader

        core = VllmCore(launch, folders)
        return core, WeightLoader(core.llm, self.id, self.launch.config.recovery.stall_timeout_s)

    # The data path.

    async def send(
        self,
        name: str,
        fresh: bool,
        requests: list[EngineRequest],
        cancels: list[int],
        releases: list[str],
        demands: Demands,
    ) -> EngineLoad:
        """Take a client's new requests and cancellations, and the keys of runs whose KV may go first."""
        self._raise_if_failed()
        if fresh:
            self.manager.sessions.setdefault(name, ClientSession(name))
        session = self.manager.session(name)
        self.manager.note_demands(session, demands)
        if releases:  # the answer waits for a step, and the requests should not
            self._tasks.spawn(self.core.release(releases))
        for request in requests:
            self.manager.accept(session, request, self._stamp(request.sampling.adapter))
        self.manager.end((session.samples[i] for i in cancels if i in session.samples), "aborted")
        return self._load(session)

    def _load(self, session: ClientSession) -> EngineLoad:
        active, stats = len(self.manager.samples), self._timer.stats
        return EngineLoad(
            active,
            self._kv_cache.blocks,
            self.manager.demands(session),
            min(stats.get("waiting", 0), active),
            bool(stats.get("kv_full")),
            not self.updater.pause.running,
            tuple(stats.get(name, 0.0) for name in STEP_TIMES),
        )

    def _stamp(self, adapter: str | None) -> int:
        if adapter is None:
            return self.updater.version
        return (
            max(self.updater.version, self.adapters.held[adapter].version)
            if adapter in self.adapters.held
            else -1
        )

    async def poll(self, name: str, interval_s: float, low: int, demands: Demands) -> OutputBatch:
        self.manager.note_demands(session := self.manager.session(name), demands)
        segments = await session.take(interval_s, low)
        if not segments:
            self._raise_if_failed()
        return OutputBatch.pack(segments, self._load(session))

    async def drop(self, name: str) -> None:
        self.manager.drop(name)

    async def check_constraint(self, constraint: Constraint) -> str | None:
        """Return why a constraint cannot be used, or None. A client asks before it sends a sample with a new one."""
        return await self._constraints.check(constraint)

    @functools.cached_property
    def _constraints(self) -> ConstraintChecker:
        config = self.launch.config
        compile_s = 0.75 * config.recovery.stall_timeout_s  # any longer, and an engine would look stalled
        per_token_s = config.limits.constraint_ms_per_token / 1e3
        return ConstraintChecker(self.core.llm.vllm_config, Path(self._scratch), compile_s, per_token_s)

    # Control.

    async def health(self) -> Health:
        updater, timer = self.updater, self._timer
        stats = timer.stats | {
            "tokens": self.manager.tokens,
            "read_back_failures": updater.read_back.failures,
        }
        version, active = updater.version if updater.weights.valid else None, len(self.manager.samples)
        adapters = {name: push.version for name, push in self.adapters.held.items()}
        return Health(
            active,
            timer.stalled_s,
            self._failure(),
            stats,
            version,
            updater.pause.wanted,
            updater.read_back.error,
            adapters,
            sum(demand.peak for demand in self.manager.demands()) / self._kv_cache.blocks,
            self._vllm_totals,
            time.monotonic(),
        )

    async def held_weights(self) -> HeldWeights | None:
        """None if it has not started."""
        if not hasattr(self, "updater"):
            return None
        updater = self.updater
        return HeldWeights(
            updater.weights.committed,
            updater.pause.wanted,
            updater.order.latest,
            list(self.adapters.held.values()),
            self.adapters.removed,
        )

    async def set_pause(self, pause: Pause) -> None:
        """After a pause, this returns once clients have the tokens that came before it."""
        try:
            await self.updater.set_pause(pause)
            if pause.paused or pause.sleep:
                await self.updater.read_back.wait()
                await self.refresh()
                await await_delivery(list(self.manager.sessions.values()))
        except Exception:
            self._raise_if_failed()  # vLLM says only that its core is dead
            raise

    async def refresh(self) -> dict[str, Any]:
        """Ask the scheduler for its totals. The answer follows every output that came before it."""
        stats = await self.core.stats()
        self._vllm_totals = stats.pop("vllm", self._vllm_totals)
        self._timer.answered(stats)
        return self._timer.stats | {"read_back_failures": self.updater.read_back.failures}

    async def evict(self, leaving: bool) -> None:
        """Hand every request back to its client, with its receipt, to be carried on elsewhere."""
        self.manager.closed = leaving
        self.manager.end(self.manager.samples.values(), "moved")
        while self.manager.samples and not self._failure():  # noqa: ASYNC110 - the caller has the deadline
            await asyncio.sleep(0.01)
        await await_delivery(list(self.manager.sessions.values()))

    async def drill(self, command: Callable[..., Any], *args: Any) -> Any:
        """Run one of the drills' commands from `scheduler_ext.core_calls` in the engine core."""
        self._require_drills()
        return await self.core.call(command, *args)

    async def drill_load(self, fault: str | None) -> bool:
        """Arm one of `rollout.engine.worker.drills.LOAD_FAULTS`, or disarm. Returns whether the last one had fired."""
        self._require_drills()
        return await self._loader.arm(fault)

    def _require_drills(self) -> None:
        if not self.launch.drills:
            raise ServiceError("this service was not started for drills")

    async def update(
        self, step: Callable[..., Awaitable[R]], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> R:
        """Run a step of a sync, which is one of `EngineUpdater`'s methods."""
        return await step(self.updater, *args, **kwargs)

    async def stage_adapter(self, name: str, key: str, digest: str, data: Any) -> None:
        await self.adapters.stage(name, key, digest, data)

    async def commit_adapter(
        self, push: AdapterVersion, clear_cache: bool
    ) -> tuple[CommitResult, tuple[int, str]]:
        """Also returns the base's version and digest."""
        self.manager.set_step(push.version, push.step, push.name)
        result = await self.adapters.commit(push, clear_cache)
        await self.updater.read_back.wait()
        return result, (self.updater.version, self.manager.text_digest(self.updater.version))

    async def remove_adapter(self, name: str, version: int) -> None:
        """`version` is the service's at the removal."""

        def its_samples() -> list[EngineSample]:
            return [sample for sample in self.manager.samples.values() if sample.adapter == name]

        async def end_samples() -> None:
            self.manager.end(its_samples(), "error", why_removed(name))
            while its_samples() and not self._failure():  # noqa: ASYNC110 - a stalled engine is replaced
                await asyncio.sleep(0.01)

        await self.adapters.remove(name, version, end_samples)
        if name not in self.adapters.held:
            self.manager.steps.pop(name, None)

    async def export_unsynced(self) -> bytes:
        return await asyncio.to_thread(stand_in.export_unsynced, self.core.folder, self.core.model)

    async def export_adapter(self, name: str) -> bytes:
        return await self.adapters.export(name)

    async def _watch(self) -> None:
        try:
            while True:
                await self.refresh()
                await asyncio.sleep(_WATCH_S)
        finally:
            for session in self.manager.sessions.values():
                session.wake()

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_S)
            has_work = self.updater.pause.running and bool(self.manager.samples)
            update = self.updater.order.latest if self.updater.order.busy else None
            self._timer.advance(_WATCH_S, update=update, has_work=has_work)
            self.manager.expire(self.launch.config.recovery.client_timeout_s)
            with contextlib.suppress(OSError):  # a cleaner of the temporary folder may have removed it
                os.makedirs(self._scratch, mode=0o700, exist_ok=True)

    def _failure(self) -> str | None:
        if self._followers.failure:
            return self._followers.failure
        if self.core.dead:
            return self.core.death()
        return one_line(self._tasks.error) if self._tasks.error else None

    def _raise_if_failed(self) -> None:
        if failure := self._failure():
            raise ServiceError(failure)

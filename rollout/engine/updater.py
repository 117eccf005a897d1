"""An engine's side of a sync or a restore, step by step.

Ray does not keep the order of calls, so each step carries the id of its update. A step of a later update ends those
of earlier ones, and a step of an earlier update is refused.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from rollout.engine.gate import OutputGate, ReadBackGuard
from rollout.engine.pause import EngineWeights, PauseControl
from rollout.errors import SyncError, one_line
from rollout.protocol.messages import CommitResult, Committed, Pause, UpdateId

if TYPE_CHECKING:
    from rollout.engine.adapters import EngineAdapters
    from rollout.engine.core import VllmCore
    from rollout.engine.loader import WeightLoader

KeptCopy = Callable[[Committed], contextlib.AbstractAsyncContextManager[list[list[str]]]]
"""Gives paths to a version's kept copy, on each of the engine's nodes."""

_CATCH_UP_POLL_S = 0.002


class _Hold(NamedTuple):
    """When an update first paused the engine."""

    update_id: UpdateId
    since: float


class StepOrder:
    """Lets the steps of syncs and restores run one at a time, and only those of the latest update."""

    def __init__(self, engine_id: str) -> None:
        self.latest = UpdateId()
        self.busy = False
        """A step is running, under its own deadline."""
        self.lock = asyncio.Lock()
        self.staging: asyncio.Task[Any] | None = None
        """A staged transfer. It holds no lock, and any later step ends it."""
        self._id = engine_id
        self._running: asyncio.Task[Any] | None = None

    def supersede(self, update_id: UpdateId, phase: str) -> None:
        """End what earlier updates are doing, or raise if this one is itself outdated."""
        if update_id < self.latest:
            raise SyncError("the sync was given up", phase, self._id)
        if update_id > self.latest and self._running is not None:
            self._running.cancel()
        if self.staging is not None:
            self.staging.cancel()
        self.latest, self.staging = update_id, None

    @contextlib.asynccontextmanager
    async def step(self, update_id: UpdateId, phase: str) -> AsyncIterator[None]:
        self.supersede(update_id, phase)
        async with self.lock:
            self.supersede(update_id, phase)
            self._running, self.busy = asyncio.current_task(), True
            try:
                yield
            except asyncio.CancelledError:
                raise SyncError("the sync was given up", phase, self._id) from None
            finally:
                self._running, self.busy = None, False


class EngineUpdater:
    """Runs the controller's steps on one engine: those of a sync, those of a restore, and users' pauses."""

    def __init__(
        self,
        core: VllmCore,
        loader: WeightLoader,
        gate: OutputGate,
        adapters: EngineAdapters,
        kept_copy: KeptCopy,
        engine_id: str,
        timeout_s: float,
    ) -> None:
        self.weights, self.order = EngineWeights(), StepOrder(engine_id)
        self.pause = PauseControl(core, loader, self.weights, timeout_s)
        self.read_back = ReadBackGuard(core, loader, gate, self.weights, self.pause, engine_id)
        self._core, self._loader, self._adapters = core, loader, adapters
        self._kept_copy, self._id = kept_copy, engine_id
        self._held: _Hold | None = None
        self._recomputed_total = 0
        self._recomputing = False
        """The last update cleared running requests' KV, and they may not have it back yet."""

    @property
    def version(self) -> int:
        return self.weights.committed.version

    async def set_pause(self, pause: Pause) -> None:
        """Pause, resume, sleep or wake for a user, unless a later request has already arrived."""
        self.pause.wanted = max(self.pause.wanted, pause)
        if self.pause.must_sleep_or_wake:
            async with self.order.lock:
                self.order.busy = True
                try:
                    await self._sleep_or_wake()
                finally:
                    self.order.busy = False
        await self.pause.apply()

    # The steps of a sync, in order.

    async def catch_up(self, adapter: str | None) -> bool:
        """Wait until each request that the target's last sync interrupted gets a token. Says whether any lacked one.

        It has no deadline of its own: an engine that stops making progress is replaced.
        """
        waited = False
        while self.pause.running and await self._is_recomputing(adapter):
            waited = True
            await asyncio.sleep(_CATCH_UP_POLL_S)
        return waited

    async def take_weights(self, update_id: UpdateId) -> None:
        """While asleep: get the memory for a direct push."""
        async with self._step(update_id, "check"):
            await self.pause.take_weights()

    async def join(self, update_id: UpdateId, invitation: dict[str, Any]) -> None:
        async with self._step(update_id, "join"):
            await self._loader.join(invitation)

    async def stage(self, update_id: UpdateId, key: str) -> None:
        """Staged mode: see the weights arrive in spare memory, while the engine decodes. Any later step ends it."""
        self.order.supersede(update_id, "transfer")
        if self._held is not None and self._held.update_id == update_id:
            return  # its commit has overtaken it
        self.order.staging = asyncio.ensure_future(self._loader.stage(key))
        with contextlib.suppress(asyncio.CancelledError):
            await self.order.staging

    async def receive(self, update_id: UpdateId, key: str, clear_cache: bool) -> None:
        """Direct mode: pause and load from the wire. The engine stays paused until `commit` or `restore`."""
        async with self._step(update_id, "transfer"):
            await self._load(None, clear_cache, lambda: self._loader.receive(key))

    async def commit(self, update_id: UpdateId, target: Committed, clear_cache: bool) -> CommitResult:
        """Make what was staged or received the new version, and resume. The senders have verified it.

        It does not wait for the read-back. The controller's next ping finds an engine that failed it.
        """
        async with self._step(update_id, "commit"):
            self._refuse_older(target, "commit")
            await self._load(target.key, clear_cache, lambda: self._loader.load(target.key, target.version))
            return await self._release(target)

    # The steps of a restore, in order.

    async def restore(self, update_id: UpdateId, target: Committed) -> bool:
        """Give up any sync in progress, and serve `target` if that needs no help. Says whether it does."""
        self._refuse_older(target, "restore")
        async with self._step(update_id, "restore"):
            self._refuse_older(target, "restore")
            await self.read_back.wait()
            key, manifest = target.key, target.manifest
            # A direct push or a delta that failed read-back has left nothing valid to load a second time.
            done = self.weights.key == key or (
                self.read_back.error is not None and self.weights.committed.key == key
            )
            if manifest is not None and not done and await self._loader.holds(key, manifest):
                await self._load(key, True, lambda: self._loader.load(key, target.version))
            await self._loader.leave()
            if self.weights.valid and self.version == target.version:
                return True
            await self._hold(clear_cache=self.version != target.version)
            if self.weights.key == key:
                await self._release(target)
                await self.read_back.wait()
            if not self.weights.valid and manifest is None and self.weights.has_checkpoint:
                self._core.check_checkpoint()
                await self._refill(target, self._loader.load_checkpoint)
            return self.weights.valid

    async def send_to_peer(
        self, version: int, key: str, host: str, bucket_bytes: int, timeout_s: float
    ) -> Any:
        """Offer the weights to another engine, and go on serving. Returns what `load_from_peer` needs."""
        if not self.weights.valid or self.version != version:
            raise SyncError(f"it does not hold version {version}", "restore", self._id)
        if not self.pause.awake:
            async with self.order.lock:
                await self.pause.take_weights()
                return await self._loader.send_to_peer(key, host, bucket_bytes, timeout_s)
        return await self._loader.send_to_peer(key, host, bucket_bytes, timeout_s)

    async def load_from_peer(self, update_id: UpdateId, target: Committed, key: str, offer: Any) -> None:
        manifest = target.manifest
        assert manifest is not None
        async with self._step(update_id, "restore"):
            await self._refill(
                target, lambda: self._loader.load_from_peer(key, offer, manifest, target.version)
            )

    async def load_kept(self, update_id: UpdateId, target: Committed) -> None:
        manifest = target.manifest
        assert manifest is not None
        async with self._step(update_id, "restore"), self._kept_copy(target) as paths:
            await self._refill(target, lambda: self._loader.load_kept(paths, manifest, target.version))

    # The steps of writing the kept copy, in order.

    async def begin_keeping(self, version: int, paths: list[str]) -> bool:
        """Have each rank write its share, and go on serving. Says no if the weights are not at hand."""
        if able := self.weights.valid and self.version == version and self.pause.has_weights:
            await self._loader.begin_keeping(paths)
        return able

    async def kept_writes(self) -> list[tuple[int, int, bytes]] | None:
        return await self._loader.kept_writes()

    async def stop_keeping(self) -> None:
        await self._loader.stop_keeping()

    # Their parts.

    def _refuse_older(self, target: Committed, phase: str) -> None:
        if target.version < self.version:
            raise SyncError(
                f"it holds version {self.version}, which is past {target.version}", phase, self._id
            )

    async def _refill(self, target: Committed, load: Callable[[], Awaitable[None]]) -> None:
        self._refuse_older(target, "restore")
        await self._loader.leave()
        await self._load(target.key, True, load)
        await self._loader.leave()
        await self._release(target)
        await self.read_back.wait()
        if not self.weights.valid:  # the source was right, so the fault is in this engine
            raise SyncError(self.read_back.error or self._core.death(), "load", self._id)

    async def _is_recomputing(self, adapter: str | None) -> bool:
        if adapter is not None:
            return await self._adapters.is_recomputing(adapter)
        if self._recomputing:
            self._recomputing = bool((await self._core.stats())["recomputing"])
        return self._recomputing

    async def _sleep_or_wake(self) -> None:
        await self.read_back.wait()
        if not self.pause.must_sleep_or_wake:
            return
        if self.pause.wanted.sleep:
            await self.pause.sleep()
        else:
            await self.pause.wake(lambda: self._release(self.weights.committed))

    async def _load(self, key: str | None, clear_cache: bool, load: Callable[[], Awaitable[None]]) -> None:
        await self.pause.take_weights()
        await self._hold(clear_cache)
        self.weights.key = None
        await load()
        self.weights.key = key

    async def _hold(self, clear_cache: bool) -> None:
        await self.read_back.wait()
        self.weights.valid = False
        await self.pause.pause(clear_cache)
        if self._held is None or self._held.update_id != self.order.latest:  # a direct push holds it twice
            self._held = _Hold(self.order.latest, time.perf_counter())

    async def _release(self, target: Committed) -> CommitResult:
        """Serve what is loaded as `target`. Its tokens are delivered once it has been read back."""
        core, version, weights = self._core, target.version, self.weights
        await self.pause.take_weights()
        await self._adapters.rebase(target)
        calls = asyncio.gather(core.set_version(version), core.stats(), self._loader.begin_read_back(version))
        _, stats, _ = await self.pause.within_deadline(calls)
        total = stats["cleared_tokens"] - self._adapters.recomputed_tokens
        recomputed, self._recomputed_total = total - self._recomputed_total, total
        self._recomputing = bool(stats["recomputing"])
        weights.committed, weights.valid, weights.offloaded = target, True, False
        self.read_back.start(target)
        await self.pause.apply()
        paused_s = 0.0 if self._held is None else time.perf_counter() - self._held.since
        return CommitResult(paused_s, recomputed)

    @contextlib.asynccontextmanager
    async def _step(self, update_id: UpdateId, phase: str) -> AsyncIterator[None]:
        async with self.order.step(update_id, phase):
            try:
                yield
                if phase == "restore":
                    await self.read_back.wait()
                    if self.pause.wanted.sleep:
                        await self.pause.sleep()
            except SyncError:
                raise
            except Exception as error:  # noqa: BLE001 - the controller needs phase and peer, whatever broke
                cause = self._core.death() if self._core.dead else one_line(error)
                raise SyncError(cause, phase, self._id) from None

"""An engine's side of a sync: its weights, its version and its pauses.

The invariant: the engine runs only when no user's pause holds it, and its weights are complete and carry their
version. `weights_valid` is cleared before the first byte of a load and set after the version is, so no failure,
cancellation or stray resume in between can let a token out. It then resumes behind a closed gate, and its tokens
are delivered once the weights have been read back. So that costs the pause nothing.

A sleeping engine is paused, and has given its memory up. It takes the weights' part back for a load, and keeps that
after a sync, since a wake is likely to follow.

Ray does not keep the order of calls, so each step says whose turn it belongs to. A step of a later turn ends
those of earlier ones, and a step of an earlier turn is refused.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from rollout.common.tasks import wait_awake
from rollout.errors import RolloutError, SyncError, one_line
from rollout.protocol.messages import CommitResult, Committed, NoMemory, Pause, UpdateId

if TYPE_CHECKING:
    from rollout.engine.adapters import EngineAdapters
    from rollout.engine.core import VllmCore
    from rollout.engine.gate import OutputGate
    from rollout.engine.loader import WeightLoader

log = logging.getLogger(__name__)

T = TypeVar("T")
KeptCopy = Callable[[Committed], contextlib.AbstractAsyncContextManager[list[list[str]]]]
"""Gives paths to a version's kept copy, on each of the engine's nodes."""

_CATCH_UP_POLL_S = 0.002


class EngineUpdater:
    """Runs the coordinator's steps on one engine, one at a time, and pauses and resumes its core."""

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
        self.committed = Committed()
        """The last version that it served. A controller that has lost its state learns it again from this."""
        self.weights_valid = False
        """False at first too, until the controller has confirmed that the checkpoint is what to serve."""
        self.pause, self.update_id = Pause(), UpdateId()
        self.busy = False
        """A step of a sync is running, under its own deadline."""
        self.read_back_failures = 0
        self.read_back_error: str | None = None
        """Why the weights that it last loaded failed read-back, if they did."""
        self._core, self._loader, self._gate, self._kept_copy = core, loader, gate, kept_copy
        self._reading_back: asyncio.Task[None] | None = None
        self._adapters, self._id, self._timeout_s = adapters, engine_id, timeout_s
        self._memory: Literal["none", "weights", "all"] = "all"
        self._slept = 0
        """The `sleep` of the last pause that it freed its memory for."""
        self._away = False
        """The weights have been off the device since their last read-back."""
        self._loaded: str | None = ""
        """The key of the push that the model holds: empty for the checkpoint, None for a mixture."""
        self._staging: asyncio.Task[Any] | None = None
        self._paused_at: float | None = None
        self._held_in: UpdateId | None = None
        self._recomputed_total = 0
        self._recomputing = False
        """The last update cleared running requests' KV, and they may not have it back yet."""
        self._step_task: asyncio.Task[Any] | None = None
        self._step_lock, self._pause_lock = asyncio.Lock(), asyncio.Lock()

    @property
    def version(self) -> int:
        return self.committed.version

    @property
    def running(self) -> bool:
        return self.weights_valid and not (self.pause.paused or self.pause.sleep) and self._memory == "all"

    async def set_pause(self, pause: Pause) -> None:
        """Pause, resume, sleep or wake for a user, unless a later request has already arrived."""
        self.pause = max(self.pause, pause)
        if self.pause.sleep != self._slept:
            async with self._step_lock:
                self.busy = True
                try:
                    if self.pause.sleep != self._slept:
                        await (self._sleep() if self.pause.sleep else self._wake())
                finally:
                    self.busy = False
        await self._apply_pause()

    async def await_read_back(self) -> None:
        """Afterwards the gate is open, and `weights_valid` is false if the weights failed."""
        if self._reading_back is not None:
            await asyncio.shield(self._reading_back)

    # The steps of a sync, in order.

    async def catch_up(self) -> bool:
        """Wait until each request that the last sync interrupted gets a token. Says whether any lacked one.

        It has no deadline of its own: an engine that stops making progress is replaced.
        """
        waited = False
        while self._recomputing and self.running:
            self._recomputing = bool((await self._core.stats())["recomputing"])
            if self._recomputing:
                waited = True
                await asyncio.sleep(_CATCH_UP_POLL_S)
        return waited

    async def take_weights(self, update_id: UpdateId) -> None:
        """While asleep: get the memory for a direct push."""
        async with self._step(update_id, "check"):
            await self._take_weights()

    async def join(self, update_id: UpdateId, invitation: dict[str, Any]) -> None:
        async with self._step(update_id, "join"):
            await self._loader.join(invitation)

    async def stage(self, update_id: UpdateId, key: str) -> None:
        """Staged mode: see the weights arrive in spare memory, while the engine decodes. Any later step ends it."""
        self._supersede_earlier(update_id, "transfer")
        if self._held_in != update_id:  # or else its commit has overtaken it
            self._staging = asyncio.ensure_future(self._loader.stage(key))
            with contextlib.suppress(asyncio.CancelledError):
                await self._staging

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
        """Give up any sync in progress, and serve `target` if that needs no help. Returns `weights_valid`."""
        self._refuse_older(target, "restore")
        async with self._step(update_id, "restore"):
            self._refuse_older(target, "restore")
            await self.await_read_back()
            key, manifest = target.key, target.manifest
            # A direct push or a delta that failed read-back has left nothing sound to load a second time.
            done = self._loaded == key or (self.read_back_error is not None and self.committed.key == key)
            if manifest is not None and not done and await self._loader.holds(key, manifest):
                await self._load(key, True, lambda: self._loader.load(key, target.version))
            await self._loader.leave()
            if self.weights_valid and self.version == target.version:
                return True
            await self._hold(clear_cache=self.version != target.version)
            if self._loaded == key:
                await self._release(target)
                await self.await_read_back()
            if not self.weights_valid and manifest is None:
                self._core.check_checkpoint()
                await self._refill(target, self._loader.load_checkpoint)
            return self.weights_valid

    async def send_to_peer(
        self, version: int, key: str, host: str, bucket_bytes: int, timeout_s: float
    ) -> Any:
        """Offer the weights to another engine, and go on serving. Returns what `load_from_peer` needs."""
        if not self.weights_valid or self.version != version:
            raise SyncError(f"it does not hold version {version}", "restore", self._id)
        if self.pause.sleep or self._memory != "all":
            async with self._step_lock:
                await self._take_weights()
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
        await self.await_read_back()
        if not self.weights_valid:  # the source was sound, so the fault is in this engine
            raise SyncError(self.read_back_error or self._core.death(), "load", self._id)

    async def _sleep(self) -> None:
        self._slept = self.pause.sleep
        await self.await_read_back()
        async with (
            self._pause_lock
        ):  # also if it seems to hold nothing, since a cancelled step may have taken some
            self._memory, self._away = "none", True
            await self._within_deadline(self._core.pause(True))
        await self._loader.free_memory()

    async def _take_weights(self) -> None:
        if self._memory == "none":
            await self._loader.take_memory(False)
            self._memory = "weights"

    async def _wake(self) -> None:
        await self.await_read_back()
        try:
            await self._loader.take_memory(True)
        except NoMemory:
            self._memory, self._away = "none", True
            raise
        self._memory = "weights"
        if self._away and self.weights_valid:
            await self._release(self.committed)  # which reads the weights back
        self._memory, self._slept = "all", 0

    async def _load(self, key: str | None, clear_cache: bool, load: Callable[[], Awaitable[None]]) -> None:
        await self._take_weights()
        await self._hold(clear_cache)
        self._loaded = None
        await load()
        self._loaded = key

    async def _hold(self, clear_cache: bool) -> None:
        await self.await_read_back()
        self.weights_valid = False
        async with self._pause_lock:
            # This is needed under a user's pause too, since that pause cleared nothing.
            await self._within_deadline(self._core.pause(clear_cache))
        if self._held_in != self.update_id:  # a direct push holds it twice
            self._held_in, self._paused_at = self.update_id, time.perf_counter()

    async def _release(self, target: Committed) -> CommitResult:
        core, version = self._core, target.version
        await self._take_weights()
        await self._adapters.rebase(target)
        calls = asyncio.gather(core.set_version(version), core.stats(), self._loader.begin_read_back(version))
        _, stats, _ = await self._within_deadline(calls)
        total = stats["recomputed_tokens"] - self._adapters.recomputed_tokens
        recomputed, self._recomputed_total = total - self._recomputed_total, total
        self._recomputing, self._away = bool(stats["recomputing"]), False
        self._gate.close()
        self.committed, self.weights_valid, self.read_back_error = target, True, None
        self._reading_back = asyncio.create_task(self._read_back(target))
        await self._apply_pause()
        return CommitResult(time.perf_counter() - (self._paused_at or time.perf_counter()), recomputed)

    async def _read_back(self, target: Committed) -> None:
        try:
            digest = await self._within_deadline(self._loader.read_back(target.manifest))
        except Exception as error:  # noqa: BLE001 - weights that were not seen to be right are not served
            self.weights_valid, self._loaded = False, None
            if not self._core.dead:  # or else its samples fail over, and the gate never opens
                await self._withdraw(target.version, error)
        else:
            self._gate.open(target.version, digest)

    async def _withdraw(self, version: int, error: Exception) -> None:
        cause = f"{error.peer}: {error.cause}" if isinstance(error, SyncError) else one_line(error)
        self.read_back_error = f"version {version} failed read-back: {cause}"
        self.read_back_failures += 1
        log.error("%s: %s", self._id, self.read_back_error)
        with contextlib.suppress(Exception):  # if the core cannot be paused, the gate stays closed
            async with self._pause_lock:
                await self._within_deadline(self._core.pause(True))
            self._gate.discard()

    async def _apply_pause(self) -> None:
        async with self._pause_lock:
            if self.weights_valid:
                await self._within_deadline(self._core.resume() if self.running else self._core.pause(False))

    async def _within_deadline(self, call: Awaitable[T]) -> T:
        # vLLM's client fails on the reply to a cancelled call, so the call itself is left to finish.
        try:
            return await wait_awake(asyncio.shield(call), self._timeout_s)
        except TimeoutError:
            raise RolloutError(f"its engine core did not answer within {self._timeout_s:g} s") from None

    def _supersede_earlier(self, update_id: UpdateId, phase: str) -> None:
        if update_id < self.update_id:
            raise SyncError("the sync was given up", phase, self._id)
        if update_id > self.update_id and self._step_task is not None:
            self._step_task.cancel()
        if self._staging is not None:
            self._staging.cancel()
        self.update_id, self._staging = update_id, None

    @contextlib.asynccontextmanager
    async def _step(self, update_id: UpdateId, phase: str) -> AsyncIterator[None]:
        self._supersede_earlier(update_id, phase)
        async with self._step_lock:
            self._supersede_earlier(update_id, phase)
            self._step_task, self.busy = asyncio.current_task(), True
            try:
                yield
                if phase == "restore" and self.pause.sleep:
                    await self._sleep()
            except SyncError:
                raise
            except asyncio.CancelledError:
                raise SyncError("the sync was given up", phase, self._id) from None
            except Exception as error:  # noqa: BLE001 - the controller needs phase and peer, whatever broke
                cause = self._core.death() if self._core.dead else one_line(error)
                raise SyncError(cause, phase, self._id) from None
            finally:
                self._step_task, self.busy = None, False

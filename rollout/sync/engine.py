"""An engine's side of a sync: its weights, its version and its pauses.

The invariant: the engine runs only when no user's pause holds it, and its weights are complete and carry their
version. `weights_valid` is cleared before the first byte of a load and set after the version is, so no failure,
cancellation or stray resume in between can let a token out.

Ray does not keep the order of calls, so any of these methods may run later than a call that was sent after it.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from rollout.common.tasks import wait_awake
from rollout.errors import RolloutError, SyncError, one_line
from rollout.protocol.messages import CommitResult, Committed, Pause
from rollout.sync.manifest import WeightManifest

if TYPE_CHECKING:
    from rollout.engine.core import VllmCore
    from rollout.sync.loader import WeightLoader

T = TypeVar("T")
KeptCopy = Callable[[Committed], contextlib.AbstractAsyncContextManager[str]]
"""Gives a path on this node to a version's kept copy."""

_CATCH_UP_POLL_S = 0.002


class EngineUpdater:
    """Runs the coordinator's steps on one engine, one at a time, and pauses and resumes its core."""

    def __init__(
        self, core: VllmCore, loader: WeightLoader, kept_copy: KeptCopy, engine_id: str, timeout_s: float
    ) -> None:
        self.committed = Committed()
        """The last version that it served. A controller that has lost its state learns it again from this."""
        self.weights_valid = False
        """False at first too, until the controller has confirmed that the checkpoint is what to serve."""
        self.pause = Pause()
        self.busy = False
        """A step of a sync is running, under its own deadline."""
        self._core, self._loader, self._kept_copy = core, loader, kept_copy
        self._id, self._timeout_s = engine_id, timeout_s
        self._loaded: str | None = ""
        """The digest of what the model holds: empty for the checkpoint, None for a mixture."""
        self._staged: str | None = None
        self._joined = False
        self._paused_at: float | None = None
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
        return self.weights_valid and not self.pause.paused

    async def set_pause(self, pause: Pause) -> None:
        """Pause or resume for a user, unless a later request has already arrived."""
        self.pause = max(self.pause, pause)
        await self._apply_pause()

    # The steps of a sync, in order.

    async def catch_up(self) -> float:
        """Wait until each request that the last sync interrupted gets a token. Returns the seconds waited.

        It has no deadline of its own: an engine that stops making progress is replaced.
        """
        began, waited = time.perf_counter(), 0.0
        while self._recomputing and self.running:
            self._recomputing = bool((await self._core.stats())["recomputing"])
            if self._recomputing:
                await asyncio.sleep(_CATCH_UP_POLL_S)
            if self._recomputing or waited:
                waited = time.perf_counter() - began
        return waited

    async def join(self, invitation: dict[str, Any], first_rank: int) -> None:
        async with self._step("join"):
            await self._loader.join(invitation, first_rank)
            self._joined = True

    async def stage(self, manifest: WeightManifest) -> None:
        """Staged mode: receive the weights into spare memory, while the engine decodes."""
        async with self._step("transfer"):
            self._staged = None
            await self._loader.stage(manifest)
            self._staged = manifest.digest

    async def receive(self, manifest: WeightManifest, clear_cache: bool) -> None:
        """Direct mode: pause and load from the wire. The engine stays paused until `commit` or `restore`."""
        async with self._step("transfer"):
            if not self._joined:  # the `restore` that ended its sync has overtaken it
                raise SyncError("the sync was given up", "transfer", self._id)
            await self._load(manifest.digest, clear_cache, lambda: self._loader.receive_direct(manifest))

    async def commit(self, target: Committed, clear_cache: bool) -> CommitResult:
        """Make what was staged or received the new version, and resume."""
        assert target.manifest is not None
        manifest = target.manifest
        async with self._step("commit"):
            self._refuse_older(target, "commit")
            if self._staged == manifest.digest:
                self._staged = None
                await self._load(manifest.digest, clear_cache, lambda: self._loader.load_staged(manifest))
            elif self.weights_valid or self._loaded != manifest.digest:
                raise SyncError("it no longer holds the pushed weights", "commit", self._id)
            return await self._release(target)

    async def restore(self, target: Committed) -> bool:
        """Give up any sync in progress, and load `target` if it can be had. Returns `weights_valid`."""
        self._refuse_older(target, "restore")
        if self._step_task is not None:
            self._step_task.cancel()
        async with self._step("restore"):
            self._refuse_older(target, "restore")
            manifest = target.manifest
            digest = manifest.digest if manifest else ""
            if manifest is not None and self._staged == digest and self.version != target.version:
                await self._load(digest, True, lambda: self._loader.load_staged(manifest))
            self._staged, self._joined = None, False
            await self._within_deadline(self._loader.leave())
            if self.weights_valid and self.version == target.version:
                return True
            await self._hold(clear_cache=self.version != target.version)
            if self._loaded != digest and manifest is None:
                self._core.check_checkpoint()
                await self._load(digest, True, self._loader.load_checkpoint)
            elif self._loaded != digest and manifest is not None and target.path is not None:
                async with self._kept_copy(target) as path:
                    await self._load(digest, True, lambda: self._loader.load_file(path, manifest))
            if self._loaded == digest:
                await self._release(target)
            return self.weights_valid

    # Their parts.

    def _refuse_older(self, target: Committed, phase: str) -> None:
        if target.version < self.version:
            raise SyncError(
                f"it holds version {self.version}, which is past {target.version}", phase, self._id
            )

    async def _load(self, digest: str, clear_cache: bool, load: Callable[[], Awaitable[None]]) -> None:
        await self._hold(clear_cache)
        self._loaded = None
        await load()
        self._loaded = digest

    async def _hold(self, clear_cache: bool) -> None:
        self.weights_valid = False
        async with self._pause_lock:
            # This is needed under a user's pause too, since that pause cleared nothing.
            await self._within_deadline(self._core.pause(clear_cache))
        self._paused_at = time.perf_counter()

    async def _release(self, target: Committed) -> CommitResult:
        calls = asyncio.gather(self._core.set_version(target.version), self._core.stats())
        _, stats = await self._within_deadline(calls)
        recomputed = stats["recomputed_tokens"] - self._recomputed_total
        self._recomputed_total, self._recomputing = stats["recomputed_tokens"], bool(stats["recomputing"])
        self.committed, self.weights_valid = target, True
        await self._apply_pause()
        return CommitResult(time.perf_counter() - (self._paused_at or time.perf_counter()), recomputed)

    async def _apply_pause(self) -> None:
        async with self._pause_lock:
            if self.weights_valid:
                await self._within_deadline(
                    self._core.pause(False) if self.pause.paused else self._core.resume()
                )

    async def _within_deadline(self, call: Awaitable[T]) -> T:
        # vLLM's client fails on the reply to a cancelled call, so the call itself is left to finish.
        try:
            return await wait_awake(asyncio.shield(call), self._timeout_s)
        except TimeoutError:
            raise RolloutError(f"its engine core did not answer within {self._timeout_s:g} s") from None

    @contextlib.asynccontextmanager
    async def _step(self, phase: str) -> AsyncIterator[None]:
        async with self._step_lock:
            self._step_task, self.busy = asyncio.current_task(), True
            try:
                yield
            except SyncError:
                raise
            except asyncio.CancelledError:
                raise SyncError("the sync was given up", phase, self._id) from None
            except Exception as error:  # noqa: BLE001 - the controller needs phase and peer, whatever broke
                cause = self._core.death() if self._core.dead else one_line(error)
                raise SyncError(cause, phase, self._id) from None
            finally:
                self._step_task, self.busy = None, False

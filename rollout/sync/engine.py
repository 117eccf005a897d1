"""An engine's side of a sync: its weights, its version and its pauses.

The invariant: the engine runs only when nothing holds it and its weights are complete and carry their version.
`weights_valid` is cleared before the first byte of a load and set after the version is, so no failure, cancellation
or stray `resume` in between can let a token out.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from rollout.errors import RolloutError, SyncError, one_line
from rollout.protocol.messages import Committed

if TYPE_CHECKING:
    from rollout.engine.core import VllmCore
    from rollout.sync.loader import WeightLoader
    from rollout.sync.manifest import WeightManifest

T = TypeVar("T")


class EngineUpdater:
    """Runs the coordinator's steps on one engine, one at a time, and pauses and resumes its core."""

    def __init__(
        self,
        core: VllmCore,
        loader: WeightLoader,
        kept_copy: Callable[[Committed], contextlib.AbstractAsyncContextManager[str]],
        engine_id: str,
        timeout_s: float,
    ) -> None:
        self.version = 0
        self.weights_valid = False
        """False at first too, until the controller has confirmed that the checkpoint is what to serve."""
        self.user_paused = False
        self.busy = False
        """A step of a sync is running, under its own deadline."""
        self._core, self._loader, self._id, self._timeout_s = core, loader, engine_id, timeout_s
        self._kept_copy = kept_copy
        self._loaded: str | None = ""
        """The digest of what the model holds: empty for the checkpoint, None for a mixture."""
        self._staged: str | None = None
        self._joined = False
        self._paused_at: float | None = None
        self._step_task: asyncio.Task[Any] | None = None
        self._step_lock, self._pause_lock = asyncio.Lock(), asyncio.Lock()

    @property
    def running(self) -> bool:
        return self.weights_valid and not self.user_paused

    async def set_paused(self, paused: bool) -> None:
        self.user_paused = paused
        await self._apply()

    async def join(self, invitation: dict[str, Any], first_rank: int) -> None:
        async with self._step("join"):
            await self._loader.join(invitation, first_rank)
            self._joined = True

    async def stage(self, manifest: WeightManifest) -> None:
        async with self._step("transfer"):
            self._staged = None
            await self._loader.stage(manifest)
            self._staged = manifest.digest

    async def receive(self, manifest: WeightManifest, clear_cache: bool) -> None:
        """Direct mode: pause and load from the wire. The engine stays paused until `commit` or `restore`."""
        async with self._step("transfer"):
            if not self._joined:  # Ray may run this after the `restore` that ended its push
                raise SyncError("the sync was given up", "transfer", self._id)
            await self._load(manifest.digest, clear_cache, lambda: self._loader.receive_direct(manifest))

    async def commit(self, target: Committed, clear_cache: bool) -> float:
        """Make what was staged or received the new version, and return how long the engine stood still."""
        assert target.manifest is not None
        manifest = target.manifest
        async with self._step("commit"):
            if self._staged == manifest.digest:
                self._staged = None
                await self._load(manifest.digest, clear_cache, lambda: self._loader.load_staged(manifest))
            elif self.weights_valid or self._loaded != manifest.digest:
                raise SyncError("it no longer holds the pushed weights", "commit", self._id)
            return await self._release(target.version)

    async def restore(self, target: Committed, paused: bool) -> bool:
        """Give up any sync in progress, and load `target` if it can be had. Returns `weights_valid`."""
        self.user_paused = paused
        if self._step_task is not None:
            self._step_task.cancel()
        async with self._step("restore"):
            manifest = target.manifest
            digest = manifest.digest if manifest else ""
            if manifest is not None and self._staged == digest and self.version != target.version:
                await self._load(digest, True, lambda: self._loader.load_staged(manifest))
            self._staged, self._joined = None, False
            await self._within_deadline(self._loader.leave())
            if self.weights_valid and self.version == target.version:
                return True
            if self._loaded != digest and manifest is None:
                self._core.check_checkpoint()
                await self._load(digest, True, self._loader.load_checkpoint)
            elif self._loaded != digest and manifest is not None and target.path is not None:
                async with self._kept_copy(target) as path:
                    await self._load(digest, True, lambda: self._loader.load_file(path, manifest))
            else:
                await self._hold(clear_cache=self.version != target.version)
            if self._loaded == digest:
                await self._release(target.version)
            return self.weights_valid

    async def _load(self, digest: str, clear_cache: bool, load: Callable[[], Awaitable[None]]) -> None:
        await self._hold(clear_cache)
        self._loaded = None
        await load()
        self._loaded = digest

    async def _hold(self, clear_cache: bool) -> None:
        self.weights_valid = False
        async with self._pause_lock:
            # Also when a user has paused it already, since that pause cleared nothing.
            await self._within_deadline(self._core.pause(clear_cache))
        self._paused_at = time.perf_counter()

    async def _release(self, version: int) -> float:
        await self._within_deadline(self._core.set_version(version))
        self.version, self.weights_valid = version, True
        await self._apply()
        return time.perf_counter() - (self._paused_at or time.perf_counter())

    async def _apply(self) -> None:
        async with self._pause_lock:
            if self.weights_valid:
                await self._within_deadline(
                    self._core.pause(False) if self.user_paused else self._core.resume()
                )

    async def _within_deadline(self, call: Awaitable[T]) -> T:
        # vLLM's client fails on the reply to a cancelled call, so the call itself is left to finish.
        try:
            return await asyncio.wait_for(asyncio.shield(call), self._timeout_s)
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

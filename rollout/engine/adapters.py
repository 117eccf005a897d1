"""An engine's adapters: switching to a pushed one, with no pause, and sharing the slots among them.

A token's stamp is the later of its base's version and its adapter's. That names one set of weights only if every
engine has the same pairs. So an engine serves an adapter only on a base that it was ever committed beside.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from rollout.errors import SyncError
from rollout.protocol.messages import AdapterVersion, CommitResult, Committed
from scheduler_ext import core_calls
from scheduler_ext.protocol import ADAPTER_STEPS

if TYPE_CHECKING:
    from rollout.engine.core import VllmCore


OnEachNode = Callable[[Any], contextlib.AbstractAsyncContextManager[list[str]]]
"""Gives a file with some bytes on each of the engine's nodes."""
T = TypeVar("T")


class EngineAdapters:
    """The adapters that one engine holds.

    `withdraw` hands an adapter's requests back to their clients.
    """

    def __init__(
        self, core: VllmCore, files: OnEachNode, withdraw: Callable[[str], None], engine_id: str
    ) -> None:
        self.held: dict[str, AdapterVersion] = {}
        self.removed = 0
        """As in `Versions`."""
        self.recomputed_tokens = 0
        self._core, self._files, self._withdraw, self._id = core, files, withdraw, engine_id
        self._base, self._lock = Committed(), asyncio.Lock()
        self._recomputing: set[str] = set()
        """Those whose last push cleared running requests' KV, which they may not have back yet."""

    async def stage(self, name: str, key: str, digest: str, data: Any) -> None:
        """Have every rank verify an adapter and find its place in the model. Nothing that runs is changed."""
        async with self._files(data) as paths:
            await self._on_ranks("verify", "stage", name, key, digest, paths)

    async def is_recomputing(self, name: str) -> bool:
        """Whether a request that the adapter's last push interrupted has had no token since."""
        if name in self._recomputing and not await self._core.call(
            core_calls.rollout_adapter_recomputing, name
        ):
            self._recomputing.discard(name)
        return name in self._recomputing

    async def commit(self, push: AdapterVersion, clear_cache: bool) -> CommitResult:
        """Switch between two steps to what was staged."""
        async with self._lock:
            if push.name in self.held and self.held[push.name].version >= push.version:
                return CommitResult(0.0, 0)
            if not push.fits(self._base):
                raise SyncError(f"it serves version {self._base.version} of the base", "commit", self._id)
            result = await self._core.call(
                core_calls.rollout_switch_adapter, push.name, push.key, push.version, push.digest, clear_cache
            )
            if isinstance(result, str):
                raise SyncError(result, "commit", self._id)
            self.held[push.name], (paused_s, recomputed) = push, result
            self.recomputed_tokens += recomputed
            if recomputed:
                self._recomputing.add(push.name)
            return CommitResult(paused_s, recomputed)

    async def rebase(self, base: Committed) -> None:
        """Call it before the engine resumes on `base`. An adapter that missed an earlier push is given up."""
        async with self._lock:
            self._base = base
            for name in [name for name, push in self.held.items() if not push.fits(base)]:
                del self.held[name]
                self._withdraw(name)

    async def remove(self, name: str, version: int, end_samples: Callable[[], Awaitable[None]]) -> None:
        """Free an adapter, unless it has been pushed again since `version`."""
        async with self._lock:
            if name in self.held and self.held[name].version > version:
                return
            self.held.pop(name, None)
            self.removed = max(self.removed, version)
            self._recomputing.discard(name)
            await end_samples()
            await self._core.call(core_calls.rollout_remove_adapter, name)

    async def export(self, name: str) -> bytes:
        return b"".join(await self._on_ranks("restore", "export", name))

    async def _on_ranks(self, phase: str, step: str, *args: Any) -> list[Any]:
        """Run one of `AdapterSlots`' methods. vLLM expects to deliver every reply, so the call is never cancelled."""
        replies = await asyncio.shield(self._core.llm.collective_rpc(ADAPTER_STEPS, args=(step, args)))
        for rank, reply in enumerate(replies):
            if "error" in reply:
                raise SyncError(reply["error"], phase, f"{self._id} rank {rank}")
        return [reply["value"] for reply in replies]


@dataclass
class _Waiting(Generic[T]):
    """An item of the `AdapterQueue`, with those of its requests that have not been cancelled."""

    item: T
    priority: int
    request_ids: set[str]


class AdapterQueue(Generic[T]):
    """The requests that wait for their adapter to get a slot.

    An item is some requests of one adapter and one priority, which go to the engine core together.

    vLLM passes over a request whose adapter has no slot, and goes on admitting those of the others, perhaps for ever.
    So requests wait here. For each adapter that waits, the one that has run longest gets no new requests until it is
    done. An item that has fewer adapters ahead of it in priority than there are slots does not wait: the scheduler
    takes a slot from lower priorities for it.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._running: dict[str, dict[str, int]] = {}
        """The priority of each request in the core."""
        self._waiting: dict[str, list[_Waiting[T]]] = {}
        """Both have the adapter that came first at their start."""

    def add(self, adapter: str, item: T, request_ids: Collection[str], priority: int = 0) -> list[T]:
        """Returns the items that may now go to the core."""
        self._waiting.setdefault(adapter, []).append(_Waiting(item, priority, set(request_ids)))
        return self._release()

    def remove(self, adapter: str, request_id: str) -> list[T]:
        """A request has ended, or was cancelled while it waited. Returns the items that may now go to the core."""
        if request_id in (running := self._running.get(adapter, {})):
            priority = running.pop(request_id)
            if running and priority <= next(iter(running.values())):
                return []  # nothing has changed for the others
            if not running:
                del self._running[adapter]
        elif adapter in self._waiting:
            for each in self._waiting[adapter]:
                each.request_ids.discard(request_id)
            self._waiting[adapter] = [each for each in self._waiting[adapter] if each.request_ids]
            if not self._waiting[adapter]:
                del self._waiting[adapter]
        return self._release() if self._waiting else []

    def _release(self) -> list[T]:
        adapters = self._running.keys() | self._waiting.keys()
        if len(adapters) <= self._slots:
            return self._admit(list(self._waiting))
        tops = {adapter: self._top_priority(adapter) for adapter in adapters}
        released = []
        for adapter in list(self._waiting):
            ahead = sorted((top for other, top in tops.items() if other != adapter), reverse=True)
            released += self._admit([adapter], above=ahead[self._slots - 1])
        if len(self._running) > self._slots:  # those that lost their slot come first
            return released
        outside = sorted(
            (each for each in self._waiting if each not in self._running), key=lambda a: -tops[a]
        )
        entering = outside[: self._slots - len(self._running)]
        staying = sorted(self._running, key=tops.__getitem__)[len(outside) - len(entering) :]
        return released + self._admit([*staying, *entering])

    def _top_priority(self, adapter: str) -> int:
        waiting = (each.priority for each in self._waiting.get(adapter, ()))
        return max([*self._running.get(adapter, {}).values(), *waiting])

    def _admit(self, adapters: Iterable[str], above: float = -math.inf) -> list[T]:
        """Release these adapters' items of a priority `above` that."""
        released = []
        for adapter in adapters:
            waiting = self._waiting.get(adapter, [])
            for each in waiting:
                if each.priority > above:
                    self._running.setdefault(adapter, {}).update(
                        dict.fromkeys(each.request_ids, each.priority)
                    )
                    released.append(each.item)
            waiting[:] = [each for each in waiting if each.priority <= above]
            if not waiting:
                self._waiting.pop(adapter, None)
        return released

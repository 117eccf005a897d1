"""vLLM's loading and unloading of LoRA adapters by name."""

from __future__ import annotations

import asyncio
from collections.abc import Collection

from rollout.client.client import RolloutClient
from rollout.common.tasks import BackgroundTasks
from rollout.errors import InputError
from rollout.gateway.errors import HttpError
from rollout.gateway.handlers import Handlers
from rollout.gateway.trainer.admission import Admission
from rollout.gateway.trainer.blocking import on_thread
from rollout.gateway.trainer.bridges import RelayBridges
from rollout.types import SyncReport


class AdapterLoader:
    """As in vLLM, the requests that an adapter has when it is unloaded run to their end. It is removed after them."""

    def __init__(
        self, client: RolloutClient, handlers: Handlers, bridges: RelayBridges, admission: Admission
    ) -> None:
        self._client, self._handlers, self._bridges, self._admission = client, handlers, bridges, admission
        self._removals: dict[str, asyncio.Task[None]] = {}
        self._lock, self._tasks = asyncio.Lock(), BackgroundTasks()

    @property
    def unloaded(self) -> Collection[str]:
        """The service still has these, and no new request may name one."""
        return self._removals.keys()

    async def load(self, name: str, path: str) -> SyncReport:
        if self._handlers.models.is_base_model(name):
            raise InputError(f"{name!r:.80} is the base model's name, so an adapter needs another")
        async with self._lock:
            report = await on_thread(self._bridges.sync_folder, path, name, self._admission.clear_cache)
            if removal := self._removals.pop(name, None):
                removal.cancel()
        return report

    async def unload(self, name: str) -> None:
        if name not in await self._handlers.find_adapters() or name in self._removals:
            raise HttpError(404, f"there is no adapter {name!r:.80}", "lora_name")
        self._removals[name] = removal = self._tasks.spawn(self._remove(name))
        if not self._admission.is_in_use(name):
            await asyncio.wait([removal])

    async def _remove(self, name: str) -> None:
        await self._admission.until_unused(name)
        async with self._lock:
            try:
                await on_thread(self._client.remove_adapter, name)
                self._handlers.models.lora_requests.pop(name, None)
            finally:
                del self._removals[name]

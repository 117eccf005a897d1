"""Drives the weight receivers in one engine's workers, in calls so short that it can always be cancelled."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, Literal

from rollout.errors import SyncError, one_line
from rollout.models.layout import Layout
from rollout.sync.manifest import ALIGN, BACKEND, SETTINGS, WeightManifest, place, span

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

_POLL_S = 0.005
_REPLY_S = 120.0
"""The least that a worker gets to answer one call, which may queue behind a long prefill."""


def engine_args(
    staging: Literal["auto", "device", "host", "none"], bucket_bytes: int, layout: Layout
) -> dict[str, Any]:
    """The `AsyncEngineArgs` keywords that install the receiver and size its memory."""
    slots = place(layout.tensors)
    image_bytes = span(slots) + ALIGN  # in another order, the last tensor is padded too
    largest = max(slot.nbytes for slot in slots)
    settings = {
        "mode": staging,
        "image_bytes": image_bytes,
        "buffer_bytes": min(max(bucket_bytes, largest), image_bytes),
        "optional": [list(spec) for spec in layout.lacking(())],
    }
    return {
        "worker_extension_cls": "rollout.sync.worker.WorkerExtension",
        "weight_transfer_config": {"backend": BACKEND},
        "additional_config": {SETTINGS: settings},
    }


class WeightLoader:
    """Every method raises `SyncError` on failure, and leaves the engine alive and the loader usable.

    Call the four that load only while the engine is paused. None of them sets the version. After a failed
    transfer, `join` again. After cancelling a call, call `leave`.
    """

    def __init__(self, llm: AsyncLLM, engine_id: str) -> None:
        self._llm, self._id = llm, engine_id
        self._reply_s = _REPLY_S

    async def start(self) -> dict[str, Any]:
        """Where the engine stages, the GPU of each rank, and the size of a rank's KV cache."""
        ranks = await self._all("describe", "start", engine_id=self._id)
        return {
            "staging": ranks[0]["staging"],
            "uuids": [rank["uuid"] for rank in ranks],
            "kv_cache_bytes": min(rank["kv_cache_bytes"] for rank in ranks),
        }

    async def join(self, invitation: dict[str, Any], first_rank: int) -> None:
        """Replace the group with the sender's new one, while the engine decodes."""
        self._reply_s = max(_REPLY_S, 2 * invitation["timeout_s"])
        async with self._or_else("leave"):
            await self._all("call", "join", invitation=invitation, first_rank=first_rank)
            await self._until("gathered", "join")
            await self._all("open", "join")
            await self._until("joined", "join")

    async def stage(self, manifest: WeightManifest) -> None:
        """Receive and verify a whole copy, while the engine decodes."""
        async with self._or_else("leave"):
            rooms = await self._all("begin_stage", "transfer", manifest=manifest.to_plain())
            while True:
                replies = await self._all("stage", "transfer", post=min(rooms))
                if all(finished for finished, _ in replies):
                    return
                rooms = [room for _, room in replies]
                await asyncio.sleep(_POLL_S)

    async def load_staged(self, manifest: WeightManifest) -> None:
        await self._load("begin_staged", digest=manifest.digest)

    async def receive_direct(self, manifest: WeightManifest) -> None:
        await self._load("begin_direct", "leave", manifest=manifest.to_plain())

    async def load_file(self, path: str, manifest: WeightManifest) -> None:
        """Load the kept copy, verifying each bucket before it is used."""
        await self._load("begin_file", path=str(path), manifest=manifest.to_plain())

    async def load_checkpoint(self) -> None:
        """Go back to the weights that the engine started with."""
        await self._load("begin_checkpoint")

    async def leave(self) -> None:
        """Drop the group and whatever is staged, and close an update that a cancelled call left open."""
        await self._all("leave", "leave")

    async def _load(self, begin: str, on_failure: str = "give_up", **arguments: Any) -> None:
        async with self._or_else(on_failure):
            # The ranks open and close each update together, since vLLM may run collectives there.
            for draft in (await self._all(begin, "load", **arguments))[0]:
                await self._all("open_update", "load", draft=draft)
                while not all(await self._all("load", "load", draft=draft)):
                    pass
                await self._all("close_update", "load", draft=draft)

    @contextlib.asynccontextmanager
    async def _or_else(self, step: str) -> AsyncIterator[None]:
        try:
            yield
        except SyncError as error:
            if error.__cause__ is None:  # the workers still answer
                with contextlib.suppress(SyncError):
                    await self._all(step, error.phase)
            raise

    async def _until(self, step: str, phase: str) -> None:
        while not all(await self._all(step, phase)):  # noqa: ASYNC110 - the state is in other processes
            await asyncio.sleep(_POLL_S)

    async def _all(self, step: str, phase: str, **arguments: Any) -> list[Any]:
        """Run a step of `rollout.sync.worker.Steps` on every rank."""
        call = asyncio.ensure_future(
            self._llm.collective_rpc("rollout_weights", args=(step, phase, arguments))
        )
        call.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            async with asyncio.timeout(self._reply_s):
                replies = await asyncio.shield(call)  # vLLM expects to deliver every reply
        except TimeoutError as error:
            raise SyncError(f"its workers did not answer in {self._reply_s:g} s", phase, self._id) from error
        except Exception as error:
            raise SyncError(one_line(error), phase, self._id) from error
        if failures := [SyncError(*reply["error"]) for reply in replies if "error" in reply]:
            # A rank's own fault explains those that the other ranks then saw.
            raise min(failures, key=lambda failure: not failure.peer.startswith(f"{self._id} "))
        return [reply["value"] for reply in replies]

"""Drives the weight receivers in one engine's workers, in calls so short that it can always be cancelled."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any, Concatenate, Literal

from rollout.common.tasks import ignore_result
from rollout.errors import SyncError, one_line
from rollout.models.layout import Layout
from rollout.protocol.calls import P, R
from rollout.sync.manifest import ALIGN, BACKEND, SETTINGS, WeightManifest, place, span
from rollout.sync.worker import WorkerSteps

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
        "worker_extension_cls": "rollout.sync.extension.WorkerExtension",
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
        ranks = await self._all("start", WorkerSteps.describe, engine_id=self._id)
        return {
            "staging": ranks[0]["staging"],
            "uuids": [rank["uuid"] for rank in ranks],
            "kv_cache_bytes": min(rank["kv_cache_bytes"] for rank in ranks),
        }

    async def join(self, invitation: dict[str, Any], first_rank: int) -> None:
        """Replace the group with the sender's new one, while the engine decodes."""
        self._reply_s = max(_REPLY_S, 2 * invitation["timeout_s"])
        async with self._or_else(WorkerSteps.leave):
            await self._all("join", WorkerSteps.call_sender, invitation=invitation, first_rank=first_rank)
            await self._until("join", WorkerSteps.gathered)
            await self._all("join", WorkerSteps.open)
            await self._until("join", WorkerSteps.joined)

    async def stage(self, manifest: WeightManifest) -> None:
        """Receive and verify a whole copy, while the engine decodes."""
        async with self._or_else(WorkerSteps.leave):
            rooms = await self._all("transfer", WorkerSteps.begin_stage, manifest=manifest.to_plain())
            while True:
                replies = await self._all("transfer", WorkerSteps.stage, post=min(rooms))
                if all(finished for finished, _ in replies):
                    return
                rooms = [room for _, room in replies]
                await asyncio.sleep(_POLL_S)

    async def load_staged(self, manifest: WeightManifest) -> None:
        async with self._or_else(WorkerSteps.give_up):
            await self._load(await self._all("load", WorkerSteps.begin_staged, manifest.digest))

    async def receive_direct(self, manifest: WeightManifest) -> None:
        async with self._or_else(WorkerSteps.leave):
            await self._load(await self._all("load", WorkerSteps.begin_direct, manifest.to_plain()))

    async def load_file(self, path: str, manifest: WeightManifest) -> None:
        """Load the kept copy, verifying each bucket before it is used."""
        async with self._or_else(WorkerSteps.give_up):
            await self._load(await self._all("load", WorkerSteps.begin_file, path, manifest.to_plain()))

    async def load_checkpoint(self) -> None:
        """Go back to the weights that the engine started with."""
        async with self._or_else(WorkerSteps.give_up):
            await self._load(await self._all("load", WorkerSteps.begin_checkpoint))

    async def leave(self) -> None:
        """Drop the group and whatever is staged, and close an update that a cancelled call left open."""
        await self._all("leave", WorkerSteps.leave)

    async def _load(self, updates_by_rank: list[list[bool]]) -> None:
        # The ranks open and close each update together, since vLLM may run collectives there.
        for draft in updates_by_rank[0]:
            await self._all("load", WorkerSteps.open_update, draft)
            while not all(await self._all("load", WorkerSteps.load, draft)):
                pass
            await self._all("load", WorkerSteps.close_update, draft)

    @contextlib.asynccontextmanager
    async def _or_else(self, clean_up: Callable[[WorkerSteps], None]) -> AsyncIterator[None]:
        try:
            yield
        except SyncError as error:
            if error.__cause__ is None:  # the workers still answer
                with contextlib.suppress(SyncError):
                    await self._all(error.phase, clean_up)
            raise

    async def _until(self, phase: str, step: Callable[[WorkerSteps], bool]) -> None:
        while not all(await self._all(phase, step)):  # noqa: ASYNC110 - the state is in other processes
            await asyncio.sleep(_POLL_S)

    async def _all(
        self, phase: str, step: Callable[Concatenate[WorkerSteps, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """Run a step on every rank, and return their results. vLLM sends only plain data, so it goes by name."""
        call = asyncio.ensure_future(
            self._llm.collective_rpc("rollout_weights", args=(step.__name__, phase, args, kwargs))
        )
        ignore_result(call)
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

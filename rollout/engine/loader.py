"""Drives the weight receivers in one engine's workers, in calls so short that it can always be cancelled."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, Literal

import numpy as np

from rollout.common.tasks import ignore_result
from rollout.engine.worker.steps import WorkerSteps
from rollout.errors import SyncError, one_line
from rollout.models.layout import Layout
from rollout.protocol.calls import P, R
from rollout.protocol.manifest import BACKEND, SETTINGS, WeightManifest
from rollout.protocol.messages import Digests, NoMemory
from rollout.weights.receive_loop import WINDOW
from rollout.weights.sharding import Corrupt, EngineSharding, require_checksums

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

_POLL_S = 0.005
_PACE_S, _WATCH_S = 0.05, 1.0
"""Between two calls during a transfer that has rounds left to post, and one that has not. Each call leaves the GPU idle
while the next step is prepared."""
_REPLY_S = 120.0
"""The least that a worker gets to answer one call, which may queue behind a long prefill."""
_ABORT_S = 60.0


def engine_args(
    staging: Literal["auto", "device", "host", "none"],
    bucket_bytes: int,
    layout: Layout,
    images: bool = False,
) -> dict[str, Any]:
    """The `AsyncEngineArgs` keywords that install the receiver, and tell it what it will be sent."""
    settings = {
        "mode": staging,
        "bucket_bytes": bucket_bytes,
        "specs": [list(spec) for spec in layout.tensors],
        "optional": sorted(layout.optional),
        "images": images,
    }
    return {
        "worker_extension_cls": "rollout.engine.worker.extension.WorkerExtension",
        "weight_transfer_config": {"backend": BACKEND},
        "additional_config": {SETTINGS: settings},
    }


class WeightLoader:
    """Drives the weight receivers in one engine's workers.

    Every method raises `SyncError` on failure, and leaves the engine alive. Then, or after a cancel, `leave`.

    Call `receive`, `load_from_peer` and those that load only while the engine is paused. They tell the workers which
    version they load, and none of them sets the version that the engine core stamps.
    """

    def __init__(self, llm: AsyncLLM, engine_id: str, stall_timeout_s: float) -> None:
        self._llm, self._id = llm, engine_id
        self._blocked_s = stall_timeout_s / 2
        """How long a transfer may keep the engine from decoding, which must not get the engine replaced."""
        self._reply_s, self._paced = _REPLY_S, False
        self._read_sums: list[bytes | None] = [None]
        self.checkpoint_manifest: WeightManifest | None = None
        """That of version 0, once it has been read back."""

    async def start(self) -> dict[str, Any]:
        """Where the engine stages, the GPU of each rank, the size of a rank's KV cache, and the ranks' shares."""
        ranks = await self._all("start", WorkerSteps.describe, engine_id=self._id)
        self._sharding = EngineSharding.decode(ranks[0]["sharding"])
        self._covered = [self._sharding.specs[index] for index in ranks[0]["covered"]]
        self._towers = [self._sharding.specs[index] for index in ranks[0]["towers"]]
        return {
            "staging": ranks[0]["staging"],
            "uuids": [rank["uuid"] for rank in ranks],
            "kv_cache_bytes": min(rank["kv_cache_bytes"] for rank in ranks),
            "sharding": ranks[0]["sharding"],
            "adaptable": tuple(dict.fromkeys(name for rank in ranks for name in rank["adaptable"])),
        }

    # A push.

    async def join(self, invitation: dict[str, Any]) -> None:
        """Replace the group with the senders' new one, while the engine decodes."""
        await self.leave()
        self._reply_s = max(_REPLY_S, 2 * invitation["timeout_s"])
        nccl = invitation["transport"] == "nccl"
        self._paced = nccl and self._sharding.ranks > 1
        await self._all("join", WorkerSteps.call_senders, [invitation], self._paced, self._blocked_s)
        if nccl:
            await self._until("join", WorkerSteps.gathered)
            await self._all("join", WorkerSteps.open)
        await self._until("join", WorkerSteps.joined)

    async def stage(self, key: str) -> None:
        """See a push arrive while the engine decodes. Unless it is paced, it arrives without this too."""
        post, moved_at = 0, time.monotonic()
        await asyncio.sleep(0 if self._paced else min(_WATCH_S, self._blocked_s / 4))
        while True:
            replies = await self._all("transfer", WorkerSteps.stage, key, post)
            if all(finished for finished, _ in replies):
                return
            rooms, wait_s = [room for _, room in replies if room is not None], _WATCH_S
            if rooms:
                if gained := max(min(rooms) - post, 0):
                    post, moved_at = post + gained, time.monotonic()
                soon = not post or gained >= WINDOW // 2  # it has yet to begin, or the wire may run dry
                wait_s = max(0 if soon else _PACE_S, (time.monotonic() - moved_at) / 8)
            await asyncio.sleep(min(wait_s, _WATCH_S, self._blocked_s / 4))

    async def receive(self, key: str) -> None:
        """Let a direct push write the model. `load` completes it."""
        await self._all("load", WorkerSteps.admit, key)
        while not all(await self._all("transfer", WorkerSteps.received, key)):
            pass

    async def holds(self, key: str, manifest: WeightManifest) -> bool:
        """Whether a push has arrived whole on every rank, and matches the manifest."""
        try:
            await self._verify(key, manifest)
        except Corrupt:
            return False
        return True

    async def load(self, key: str, version: int) -> None:
        await self._all("load", WorkerSteps.load, key, version)

    async def leave(self) -> None:
        """Drop the group and whatever it brought, and close an update that a cancelled call left open."""
        deadline = time.monotonic() + _ABORT_S
        while not all(await self._all("abort", WorkerSteps.leave)):
            if time.monotonic() > deadline:
                raise SyncError(f"its last group was not aborted within {_ABORT_S:g} s", "abort", self._id)

    async def traffic(self) -> list[dict[str, int]]:
        """For each rank, the bytes of its last push and of its staging copy."""
        return await self._all("check", WorkerSteps.traffic)

    async def arm(self, fault: str | None) -> bool:
        return any(await self._all("check", WorkerSteps.arm, fault))

    # After any load.

    async def begin_read_back(self, version: int) -> None:
        self._read_sums = await self._all("verify", WorkerSteps.begin_read_back, version)

    async def read_back(self, manifest: WeightManifest | None) -> Digests:
        """Wait for every rank's read-back, hold their checksums against `manifest`, and return their digest."""
        began, sums = time.monotonic(), self._read_sums
        while None in sums:
            await asyncio.sleep(min(_POLL_S + (time.monotonic() - began) / 8, _WATCH_S))
            sums = await self._all("verify", WorkerSteps.read_back)

        def digest() -> Digests:
            joined, towers = np.frombuffer(b"".join(filter(None, sums)), np.int64), self._towers
            text = self._sharding.manifest(joined, self._covered)
            whole = self._sharding.manifest(joined, self._covered + towers) if towers else text
            if manifest is None:
                self.checkpoint_manifest = whole
            else:
                require_checksums(text, manifest)
                if pushed := towers and list({*towers} & {*manifest.specs}):
                    require_checksums(self._sharding.manifest(joined, pushed), manifest)
            return Digests(text.digest, whole.digest)

        return await asyncio.to_thread(digest)

    # Sleep.

    async def free_memory(self) -> None:
        """Give up the group, the KV cache, the weights' place on the device, and the space for syncs."""
        await self.leave()
        await self._until("sleep", WorkerSteps.unread)
        await self._all("sleep", WorkerSteps.free_memory)

    async def take_memory(self, everything: bool) -> None:
        """Take back the weights and the buffers, or everything. After `NoMemory` all is free again."""
        try:
            await self._all("load", WorkerSteps.take_memory, everything)
        except SyncError as error:
            if error.phase != "wake":
                raise
            await self.free_memory()
            raise NoMemory(f"{error.peer} {error.cause}") from None

    # Writing the kept copy.

    async def begin_keeping(self, paths: list[str]) -> None:
        await self._all("seal", WorkerSteps.begin_keeping, paths, self._reply_s)

    async def kept_writes(self) -> list[tuple[int, int, bytes]] | None:
        """Each file's number, an offset and bytes, from ranks that cannot see their file. None once all have ended."""
        ranks = await self._all("seal", WorkerSteps.kept_writes)
        if all(writes is None for writes in ranks):
            return None
        return [(rank, offset, data) for rank, writes in enumerate(ranks) for offset, data in writes or ()]

    async def stop_keeping(self) -> None:
        await self._all("seal", WorkerSteps.stop_keeping)

    # A restore.

    async def send_to_peer(
        self, key: str, host: str, bucket_bytes: int, timeout_s: float
    ) -> list[dict[str, Any]]:
        """Have each rank offer its share, while the engine decodes. Returns their invitations."""
        return await self._all("restore", WorkerSteps.send_to_peer, key, host, bucket_bytes, timeout_s)

    async def load_from_peer(
        self, key: str, invitations: list[dict[str, Any]], manifest: WeightManifest, version: int
    ) -> None:
        await self._all("restore", WorkerSteps.call_senders, invitations, False, self._blocked_s)
        await self.receive(key)
        await self._refuse_damaged(key, manifest)
        await self.load(key, version)

    async def load_kept(self, paths: list[list[str]], manifest: WeightManifest, version: int) -> None:
        await self._all("load", WorkerSteps.begin_kept, paths, manifest.encode())
        await self._read()
        await self._refuse_damaged(None, manifest)
        await self._all("load", WorkerSteps.complete, version)

    async def load_checkpoint(self) -> None:
        """Go back to the weights that the engine started with."""
        await self._all("load", WorkerSteps.begin_checkpoint)
        await self._read()
        await self._all("load", WorkerSteps.complete_checkpoint)

    async def _read(self) -> None:
        while not all(await self._all("load", WorkerSteps.read)):
            pass

    async def _refuse_damaged(self, key: str | None, manifest: WeightManifest) -> None:
        try:
            await self._verify(key, manifest)
        except Corrupt as error:
            raise SyncError(str(error), "verify", self._id) from None

    async def _verify(self, key: str | None, manifest: WeightManifest) -> None:
        sums = await self._all("verify", WorkerSteps.sums, key)
        if None in sums:
            raise Corrupt("a rank lacks its share")
        joined = np.frombuffer(b"".join(filter(None, sums)), np.int64)
        await asyncio.to_thread(self._sharding.verify, joined, manifest)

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

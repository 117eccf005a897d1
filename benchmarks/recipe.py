"""The usual recipe, as a baseline on the service's own engines: pause, broadcast tensor by tensor, resume."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import Any

from rollout.engine.actor import EngineActor
from rollout.protocol.messages import Digests

_TIMEOUT_S = 600
_SCRATCH_BYTES = 1 << 30
"""Far more than any cache, and little enough to fit beside a model on its GPU."""


def scratch(sizes: list[int], device: Any) -> list[Any]:
    """Byte tensors of these sizes. Once they add up to more than the limit, they overlap."""
    import torch

    room = torch.ones(max(*sizes, min(sum(sizes), _SCRATCH_BYTES)), dtype=torch.uint8, device=device)
    pieces, start = [], 0
    for size in sizes:
        start = start if start + size <= len(room) else 0
        pieces.append(room[start : start + size])
        start += size
    return pieces


class Broadcaster:
    """One rank of a group of the baseline's own, in which the trainer broadcasts to every rank of every engine."""

    def __init__(self, server: Any, transport: Any, rank: int, size: int, device: Any) -> None:
        import torch.distributed as dist

        from rollout.weights.transports.group import TransferGroup
        from rollout.weights.transports.rendezvous import Address, RendezvousStore

        self._store = store = RendezvousStore.connect(Address(*server), _TIMEOUT_S).within("baseline")
        if transport == "nccl":
            self._group = dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options())
            self._group.eager_connect_single_device(device)
        else:
            group = TransferGroup(transport, rank, 1, size, device, _TIMEOUT_S)
            group.open(store, store.connection.local_host)
            self._group = group._group

    def broadcast(self, tensor: Any) -> Any:
        return self._group.broadcast(tensor, 0)


def _join(worker: Any, server: Any, transport: str, first_rank: int, size: int) -> None:
    worker.baseline = Broadcaster(server, transport, first_rank + worker.rank, size, worker.device)


def _receive_and_load(worker: Any, specs: list[Any]) -> None:
    import torch

    def arrivals() -> Iterator[tuple[str, torch.Tensor]]:
        for name, shape, dtype in specs:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=worker.device)
            worker.baseline.broadcast(tensor).wait()
            yield name, tensor

    worker.start_weight_update()
    # One `load_weights` call for all of them, which is the recipe at its quickest.
    worker.update_weights({"tensors": arrivals()})
    worker.finish_weight_update()


def _post_raw(worker: Any, sizes: list[int]) -> None:
    buffer = worker.weight_transfer_engine.receiver.space.buffers[0]
    worker.raw_broadcasts = [worker.baseline.broadcast(buffer[:size]) for size in sizes]


def _copy_once(worker: Any) -> float:
    import torch

    weights = [weight.detach().flatten().view(torch.uint8) for weight in worker.get_model().parameters()]
    settle = torch.cuda.synchronize if weights[0].is_cuda else lambda: None
    copies = scratch([len(weight) for weight in weights], weights[0].device)
    settle()
    began = time.perf_counter()
    for weight, copy in zip(weights, copies, strict=True):
        copy.copy_(weight)
    settle()
    return time.perf_counter() - began


class RecipeEngine(EngineActor):
    def build(self) -> tuple[Any, Any]:
        os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = (
            "1"  # lets us send the functions above to the workers
        )
        return super().build()

    async def join_baseline(self, server: Any, transport: str, first_rank: int, size: int) -> None:
        await self.core.llm.collective_rpc(_join, args=(server, transport, first_rank, size))

    async def recipe(self, specs: list[Any], clear_cache: bool) -> float:
        """Timed as the product is, from the end of the pause call to the end of the resume call."""
        await self.core.pause(clear_cache)
        began = time.perf_counter()
        await self.core.llm.collective_rpc(_receive_and_load, args=(specs,))
        await self.core.resume()
        return time.perf_counter() - began

    async def post_raw(self, sizes: list[int]) -> None:
        await self.core.llm.collective_rpc(_post_raw, args=(sizes,))

    async def copy_once(self) -> float:
        return max(await self.core.llm.collective_rpc(_copy_once))

    async def skip_read_back(self, skip: bool) -> None:
        """To measure what it costs. The product has no such switch."""

        async def nothing(_: Any) -> Digests:
            return Digests("", "")

        await self.updater.read_back.wait()
        for name in ("begin_read_back", "read_back"):
            vars(self._loader).pop(name, None)
            if skip:
                setattr(self._loader, name, nothing)

"""From FSDP2 on two ranks to tensor parallel 2: what is gathered, and what each engine rank receives and stages."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import ray
import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.common import judged, spread
from rollout import RolloutClient, RolloutService, ServiceConfig
from rollout.client.client import service_info
from rollout.engine.actor import EngineActor
from tests import tiny, trainer_process, trainers
from trainer_bridge import TrainerBridge

_SHAPE = {"vocab_size": 8192, "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8}
_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}


def _push(client: RolloutClient | None, group: Any) -> dict[str, Any]:
    model = trainers.fsdp2(tiny.make_model(1, **_SHAPE, **_HEADS))
    with TrainerBridge(client, model, group=group) as bridge, _Gathers() as gathers:
        report = bridge.sync()
    with _Gathers() as control:
        next(model.parameters()).full_tensor()
    if not control.nbytes:
        raise RuntimeError("the count of gathered bytes misses a gather")
    return {"gathered": gathers.nbytes, "nbytes": report.nbytes, "mode": report.mode}


class _Gathers(TorchDispatchMode):
    """Counts the floating-point bytes that enter a collective. The sync's own exchanges carry plain bytes."""

    nbytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes again, as ops on the local tensors
        if "c10d" in op.namespace:
            tensors = [leaf for leaf in tree_leaves(args) if torch.is_tensor(leaf)]
            self.nbytes += sum(tensor.nbytes for tensor in tensors if tensor.is_floating_point())
        return op(*args, **(kwargs or {}))


async def _traffic(updater: Any) -> list[dict[str, int]]:
    return await updater._loader.traffic()


def run() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.save_model(Path(folder, "model"), **_SHAPE, **_HEADS)
        config = ServiceConfig(
            model=model, device="cpu", dtype="bfloat16", tensor_parallel=2, max_model_len=128
        )
        with RolloutService.start(config) as service:
            arguments = Path(folder, "rendezvous"), _push
            ranks = [
                trainer_process.start(trainer_process.as_rank, config.name, r, *arguments) for r in (0, 1)
            ]
            pushes = [pipe.recv() for _, pipe in ranks]
            for process, _ in ranks:
                process.join()
            controller = service_info(service.client()).controller
            (traffic,) = ray.get(controller.on_engines(EngineActor.update, _traffic, (), {}))
    nbytes = pushes[0]["nbytes"]
    return {
        "bytes": nbytes,
        "mode": pushes[0]["mode"],
        "gathered_bytes": judged(spread([sum(push["gathered"] for push in pushes)]), at_most=0),
        **{
            f"{figure}_by_a_rank": judged(
                spread([max(rank[figure] for rank in traffic) / nbytes]), at_most=0.55
            )
            for figure in ("received", "staged")
        },
    }

"""What the second hop costs: a simulated sync in which the trainer's endpoint passes a broadcast on from its one GPU.

The second hop is the real sender. The first is a wait for each chunk at the network's rate, on the relay's stream.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import large_models
from benchmarks.wire import syncs
from benchmarks.wire.cluster import Cluster, simulate
from benchmarks.wire.layouts import Layouts
from rollout.weights.sender import whole_slices

_CHUNK_BYTES = 1 << 30
_FLEETS = (1, 4)


def from_one_gpu(layouts: Layouts) -> Layouts:
    return dataclasses.replace(
        layouts, source_slices=[whole_slices(layouts.sharding, layouts.sharding.specs)], read_s=0.0
    )


async def relayed(cluster: Cluster) -> dict[str, Any]:
    """A full sync and a delta, after the bridge's first."""
    cuda, (source_slices,) = cluster.cuda, cluster.layouts.source_slices
    blocks = [cuda.empty((rect.rows, rect.cols), torch.bfloat16) for _, rect in source_slices]
    total = sum(math.prod(spec.shape) for spec in cluster.layouts.sharding.specs) * torch.bfloat16.itemsize

    def as_they_arrive() -> Iterator[Tensor]:
        needed = received = 0
        for block in blocks:
            needed += block.nbytes
            while received < needed:
                received += (chunk := min(_CHUNK_BYTES, total - received))
                cuda.launch(chunk / cuda.rates.network, cuda.rates.nccl_launch_s, computes=False)
                cuda.stream.synchronize()
            yield block

    cluster._weights[0] = dataclasses.replace(
        cluster._weights[0],
        open_pass=lambda: contextlib.nullcontext(as_they_arrive()),
        views=False,
        once=True,
    )
    runs = {"full": await syncs.later_sync(cluster), "delta": await syncs.timed_sync(cluster, 0.01)}
    shown = ("wait_s", "silence_s", "steps_kept", "sent_share")
    return {"first_hop_s": total / cuda.rates.network} | {
        kind: {key: figures[key] for key in shown} for kind, figures in runs.items()
    }


def run(measured: Path | None = None) -> dict[str, Any]:
    rates, results, spawn = syncs.read_rates(measured), {}, multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, torch.set_num_threads, (1,), max_tasks_per_child=1) as pool:
        for name, settings in large_models.MODELS.items():
            layouts = from_one_gpu(syncs.find_layouts(settings, 2, syncs.fleet(1)))
            results[name] = {
                f"{engines} engines": pool.submit(
                    simulate, relayed, syncs.fleet(engines), layouts, rates
                ).result()
                for engines in _FLEETS
            }
    return {"simulation": True} | syncs.rounded(results)

"""Measures on one GPU those of `Rates` that need no second, by running a sync's own code on a layer of experts.

It needs only torch. Run: python -m benchmarks.wire.measure > rates.json
"""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from rollout.models.layout import TensorSpec
from rollout.weights import buffers, delta
from rollout.weights.packer import BucketPacker
from rollout.weights.placement import Placement, Unpacker
from rollout.weights.plan import plan_transfer
from rollout.weights.sender import whole_slices
from rollout.weights.sharding import EngineSharding, whole

_RUNS, _SHAPE, _CHANGED = 5, (192, 4096), 0.01


class Cost(NamedTuple):
    """The median of one piece of work. The peak is of the device memory that torch allocated for it."""

    seconds: float
    host_seconds: float
    peak_bytes: int


def _cost(work: Callable[[], object], device: torch.device) -> Cost:
    on_gpu, runs = device.type == "cuda", []
    for _ in range(1 + _RUNS):
        buffers.drain(device)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        before, began = torch.cuda.memory_allocated(device) if on_gpu else 0, time.perf_counter()
        work()
        launched = time.perf_counter()
        buffers.drain(device)
        peak = torch.cuda.max_memory_allocated(device) - before if on_gpu else 0
        runs.append((time.perf_counter() - began, launched - began, peak))
    return Cost(*map(statistics.median, zip(*runs[1:], strict=True)))


def costs(device: torch.device, experts: int = 2560) -> tuple[dict[str, Cost], dict[str, int]]:
    """Of the first round of a sync of interleaved experts, and that round's bytes, pieces and changed words."""
    specs = [TensorSpec(str(number), _SHAPE, "bfloat16") for number in range(experts)]
    sharding = EngineSharding.divide(specs, [{spec.name: [whole(_SHAPE)] for spec in specs}])
    source_slices = whole_slices(sharding, specs)
    route = plan_transfer(sharding, [source_slices], 256 << 20)
    weight = torch.zeros(experts // 2, 2 * _SHAPE[0], _SHAPE[1], dtype=torch.bfloat16, device=device)
    live = {spec.name: [view] for spec, view in zip(specs, weight.view(-1, *_SHAPE), strict=True)}
    unpacker = Unpacker(
        route.receivers[0], Placement(sharding, 0, device, live, 1, dict.fromkeys(live, weight))
    )
    packer, master = (
        BucketPacker(sharding, route, 0, source_slices, device, False),
        torch.randn(_SHAPE, device=device),
    )

    def pack() -> torch.Tensor:
        packer.begin(master for _ in specs)
        return packer.round(0)

    data, sums = pack(), torch.zeros(experts, dtype=torch.int64, device=device)
    old = data.clone()
    old.view(torch.int16)[torch.rand(len(data) // 2, device=device) < _CHANGED] ^= 1

    def find() -> delta.Changes | None:
        return delta.find_changes(data, old, len(data), route, 0, 0)

    changes, pageable = find().data.to(device), buffers.allocate(len(data), buffers.HOST).zero_()
    pinned = buffers.allocate_pinned(len(data)) if device.type == "cuda" else pageable
    work = {
        "pack": pack,
        "checksum": lambda: unpacker.add_checksums(0, data, sums),
        "unpack": lambda: unpacker.write(0, data),
        "find_changes": find,
        "check_delta": lambda: unpacker.patch(0, changes, sums),
        "apply_delta": lambda: unpacker.patch(0, changes),
        "upload": lambda: old.copy_(pinned, non_blocking=True),
        "download": lambda: pinned.copy_(data, non_blocking=True),
        "upload_pageable": lambda: old.copy_(pageable, non_blocking=True),
    }
    sizes = {"bytes": len(data), "changes": len(changes) // delta.CHANGE_BYTES}
    sizes["pieces"] = len(route.senders[0].rounds[0].pieces)
    return {name: _cost(each, device) for name, each in work.items()}, sizes


def rates(found: dict[str, Cost], sizes: dict[str, int]) -> dict[str, float]:
    """By their names in `Rates`."""
    nbytes = sizes["bytes"]
    return {
        "pinned": nbytes / max(found["upload"].seconds, found["download"].seconds),
        "pageable": nbytes / found["upload_pageable"].seconds,
        "memory": 2 * nbytes / found["unpack"].seconds,
        "checksum": nbytes / found["checksum"].seconds,
        "scattered_words": sizes["changes"] / max(found["check_delta"].seconds, found["apply_delta"].seconds),
        "launch_s": found["pack"].seconds / sizes["pieces"],
        "triton_launch_s": found["checksum"].host_seconds,
    }


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("it needs a GPU")
    print(json.dumps(rates(*costs(torch.device("cuda", 0))), indent=2))

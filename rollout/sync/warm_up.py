"""Runs every kernel of a sync once, when an engine starts.

CUDA loads a kernel at its first use, which waits for any exchange that is in flight. Numba compiles one then.
"""

from __future__ import annotations

import torch

from rollout.models.layout import TensorSpec
from rollout.sync import checksum, staging
from rollout.sync.cargo import Direct
from rollout.sync.delta import Patcher
from rollout.sync.geometry import Rect, whole
from rollout.sync.placement import Placement, Unpacker
from rollout.sync.route import Holding, plan_route
from rollout.sync.shares import Shares

_ROWS, _COLS = 4, 64


def warm_up(placement: Placement) -> None:
    """Passes a few small tensors through the code that runs between two exchanges. The model is not touched."""
    device, shares = placement.device, placement.shares
    rects = [shares.needs[index].rect for index in shares.spans[placement.rank]]
    dtypes = sorted({spec.dtype for spec in shares.specs})
    specs = [TensorSpec(f"{dtype}.{i}", (_ROWS, _COLS), dtype) for dtype in dtypes for i in range(2)]
    small = Shares.divide(specs, [{spec.name: [whole(spec.shape)] for spec in specs}])
    halves = [
        [Holding(i, Rect(0, _ROWS, col, _COLS // 2)) for i in range(len(specs))] for col in (0, _COLS // 2)
    ]
    (schedule,) = plan_route(small, halves, 1 << 20).receivers
    with staging.beside_decoding(device):
        checksum.keys(max((max(r.row + r.rows, 4 * (r.col + r.cols)) for r in rects), default=0), device)
        live = {
            name: [torch.zeros(shape, dtype=getattr(torch, dtype), device=device)]
            for name, shape, dtype in specs
        }
        space = staging.Space.reserve("none", schedule.nbytes, schedule.nbytes, device)
        cargo = Direct(schedule, Unpacker(schedule, Placement(small, 0, device, live)), space)
        cargo.accept(0, cargo.memory(0))
        cargo.finish()
    if device.type == "cpu" and shares.nbytes(placement.rank) >= checksum.HOST_KERNEL_BYTES:
        from rollout.sync import host_kernels

        checksum.checksums([checksum.Part(torch.zeros(1024, checksum.HOST_KERNEL_BYTES // 4096), 0, 0)])
        Patcher.compile()
        host_kernels.copy([], [])

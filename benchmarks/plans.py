"""Plans syncs of large models from 32 trainer ranks to 4 engines of 8, and estimates their time from the bytes."""

from __future__ import annotations

import multiprocessing
import re
import tempfile
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import large_models
from benchmarks.common import judged, spread
from rollout.config import SyncConfig
from rollout.models.headers import read_layout
from rollout.sync.manifest import nbytes_of
from rollout.sync.route import Route, plan_route
from rollout.sync.shares import Shares
from rollout.sync.staging import choose_staging, image_bytes
from tests.rehearsal import pretend

SENDERS, ENGINES, RANKS = 32, 4, 8

# What the estimate assumes, for each GPU. None of it was measured.
NETWORK, HOST_LINK, DEVICE_COPY, CHECKSUM = 45e9, 50e9, 1000e9, 200e9
"""Bytes a second."""
PIECE_S, ROUND_S, CONTROL_S = 15e-6, 200e-6, 0.05
"""A rank's Python for each piece and for each exchange, and the controller's steps."""
GPU_BYTES, HOST_BYTES = 0.9 * pretend.MEMORY, 2000e9 / RANKS


def estimate(route: Route, staging: str, mirrored_bytes: int) -> dict[str, float]:
    """Each round takes as long as its busiest rank, on whichever is slowest of the resources that overlap."""
    transfer = 0.0
    for number in range(len(route.senders[0].rounds)):
        ends = [(each.rounds[number], ENGINES) for each in route.senders]
        ends += [(each.rounds[number], 1) for each in route.receivers]
        transfer += max(
            max(
                sum(sizes) * max(copies / NETWORK, 1 / HOST_LINK, 1 / CHECKSUM + 1 / DEVICE_COPY),
                len(pieces) * PIECE_S + copies * ROUND_S,
            )
            for (pieces, sizes), copies in ends
        )
    mirror = mirrored_bytes / HOST_LINK
    load = max(each.nbytes for each in route.receivers) / (DEVICE_COPY if staging == "device" else HOST_LINK)
    load += 2 * mirror  # a direct push fills the mirror while the rounds arrive, and a staged one does not
    seconds = {
        "direct_s": transfer + mirror + CONTROL_S,
        "staged_s": transfer + load + CONTROL_S,
        "staged_pause_s": load,
    }
    return {name: round(value, 2) for name, value in seconds.items()}


def _mirrored_bytes(folder: Path, settings: dict[str, Any], cuda: Executor, shares: Shares) -> int:
    large_models.write_hollow_checkpoint(folder, settings | {"num_hidden_layers": 1})
    names = set(cuda.submit(pretend.call, large_models.laid_out_anew, str(folder), RANKS).result())
    alike = [re.sub(r"layers\.\d+", "layers.0", spec.name) in names for spec in shares.specs]
    return sum(2 * need.rect.size for need in shares.needs if need.rank == 0 and alike[need.tensor])


def plan(root: Path, settings: dict[str, Any], cuda: Executor) -> dict[str, Any]:
    folder, senders, ranks = str(root / "whole"), SENDERS, RANKS
    large_models.write_hollow_checkpoint(Path(folder), settings)
    asked = [cuda.submit(pretend.call, large_models.engine_rank, folder, r, ranks) for r in range(ranks)]
    wanted, unplanned, engine_s = zip(*(each.result() for each in asked), strict=True)
    shares = Shares.divide(read_layout(folder, "bfloat16").tensors, wanted)
    holdings, survey_s, _ = zip(
        *(large_models.trainer_rank(folder, shares, rank, senders) for rank in range(senders)), strict=True
    )
    began = time.perf_counter()
    route = plan_route(shares, holdings, SyncConfig().bucket_bytes)
    seconds = {
        "engine_rank": max(engine_s),
        "trainer_survey": max(survey_s),
        "route": time.perf_counter() - began,
    }
    total, image = sum(map(nbytes_of, shares.specs)), max(image_bytes(shares, r) for r in range(ranks))
    if any(each.nbytes < shares.nbytes(rank) for rank, each in enumerate(route.receivers)):
        raise RuntimeError("the route does not bring each rank its whole share")
    sent, received = (max(each.nbytes for each in side) for side in route)
    staging = choose_staging("auto", image, int(GPU_BYTES) - received, int(HOST_BYTES))
    mirrored = _mirrored_bytes(root / "one layer", settings, cuda, shares)
    return {
        "bytes": total,
        "tensors": len(shares.specs),
        "tensors_without_a_planned_load": max(unplanned),
        "rounds": len(route.senders[0].rounds),
        "most_sent_bytes": ENGINES * sent,
        "most_received_bytes": received,
        "sent_over_even_share": judged(spread([sent * senders / total]), at_most=1.1),
        "received_over_even_share": judged(spread([received * ranks / total]), at_most=1.1),
        "planning_s": {name: round(value, 2) for name, value in seconds.items()},
        "staging": staging,
        "mirrored_bytes": mirrored,
        "estimate": estimate(route, staging, mirrored),
    }


def run() -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as root,
        ProcessPoolExecutor(1, context, pretend.install, (root,)) as cuda,
    ):
        return {name: plan(Path(root, name), each, cuda) for name, each in large_models.MODELS.items()}

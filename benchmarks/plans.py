"""Plans syncs of large models from 32 trainer ranks to 4 engines of 8. `benchmarks.wire` times them."""

from __future__ import annotations

import multiprocessing
import tempfile
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import large_models
from benchmarks.common import judged, spread
from rollout.config import SyncConfig
from rollout.models.headers import read_layout
from rollout.protocol.manifest import nbytes_of
from rollout.weights.plan import plan_transfer
from rollout.weights.sharding import EngineSharding
from tests.rehearsal import pretend

SENDERS, ENGINES, RANKS = 32, 4, 8


def plan(root: Path, settings: dict[str, Any], cuda: Executor) -> dict[str, Any]:
    folder, senders, ranks = str(root / "whole"), SENDERS, RANKS
    large_models.write_hollow_checkpoint(Path(folder), settings)
    asked = [cuda.submit(pretend.call, large_models.engine_rank, folder, r, ranks) for r in range(ranks)]
    wanted, unplanned, engine_s = zip(*(each.result() for each in asked), strict=True)
    sharding = EngineSharding.divide(read_layout(folder, "bfloat16").tensors, wanted)
    source_slices, survey_s, _ = zip(
        *(large_models.trainer_rank(folder, sharding, rank, senders) for rank in range(senders)), strict=True
    )
    began = time.perf_counter()
    route = plan_transfer(sharding, source_slices, SyncConfig().bucket_bytes)
    seconds = {
        "engine_rank": max(engine_s),
        "trainer_survey": max(survey_s),
        "route": time.perf_counter() - began,
    }
    total = sum(map(nbytes_of, sharding.specs))
    if any(each.nbytes < sharding.nbytes(rank) for rank, each in enumerate(route.receivers)):
        raise RuntimeError("the route does not bring each rank its whole share")
    sent, received = (max(each.nbytes for each in side) for side in route)
    return {
        "bytes": total,
        "tensors": len(sharding.specs),
        "tensors_without_a_planned_load": max(unplanned),
        "rounds": len(route.senders[0].rounds),
        "most_sent_bytes": ENGINES * sent,
        "most_received_bytes": received,
        "sent_over_even_share": judged(spread([sent * senders / total]), at_most=1.1),
        "received_over_even_share": judged(spread([received * ranks / total]), at_most=1.1),
        "planning_s": {name: round(value, 2) for name, value in seconds.items()},
    }


def run() -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as root,
        ProcessPoolExecutor(1, context, pretend.install, (root,)) as cuda,
    ):
        return {name: plan(Path(root, name), each, cuda) for name, each in large_models.MODELS.items()}

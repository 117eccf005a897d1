"""Whether Ray's GCS, which lives as long as the cluster, grows with the number of syncs and calls."""

from __future__ import annotations

from typing import Any

import psutil

from benchmarks.common import judged, random_prompts, spread, trainer_model
from rollout import RolloutService, Sampling, ServiceConfig
from trainer_bridge import TrainerBridge

_SYNCS, _CALLS_A_SYNC = 800, 17
"""Of each round. A sample is generated after each sync too."""


def run(config: ServiceConfig, rounds: int = 3) -> dict[str, Any]:
    with (
        RolloutService.start(config) as service,
        TrainerBridge(client := service.client(), trainer_model(client)) as bridge,
    ):
        servers = [child for child in psutil.Process().children() if child.name() == "gcs_server"]
        if not servers:
            return {"skipped": "the GCS is not this process's: run it without a cluster to join"}
        sizes = [servers[0].memory_info().rss]
        for _ in range(rounds):
            for _ in range(_SYNCS):
                version = bridge.sync().version
                assert all(client.version == version for _ in range(_CALLS_A_SYNC))
                client.generate(random_prompts(1, 8), Sampling(max_tokens=2))
            sizes.append(servers[0].memory_info().rss)
    return {
        "syncs_a_round": _SYNCS,
        "version_calls_a_round": _SYNCS * _CALLS_A_SYNC,
        "megabytes_after_each_round": [round(size / 1e6, 1) for size in sizes],
        "last_round_to_first": judged(spread([sizes[-1] / sizes[1]]), at_most=1.05),
    }

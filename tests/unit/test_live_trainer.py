"""When the controller takes a bridge's process for alive."""

import pytest

from rollout import SyncError, cluster
from rollout.cluster import ray_internals
from rollout.controller.bridges import refuse_if_alive
from rollout.controller.state import TrainerProcess


@pytest.mark.parametrize(("node", "alive"), [("up", True), ("dead", False)])
def test_a_trainer_dies_with_its_node_though_ray_never_hears_of_its_exit(monkeypatch, node, alive):
    monkeypatch.setattr(ray_internals, "worker_is_alive", lambda _: True)
    monkeypatch.setattr(cluster, "live_nodes", lambda: [{"NodeID": "up"}])
    try:
        refused = refuse_if_alive(TrainerProcess("worker", node, "host", 7))
    except SyncError as error:
        refused = error.peer
    assert refused == ("pid 7 on host" if alive else None)

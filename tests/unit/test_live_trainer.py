"""When the controller takes a bridge's process for alive."""

import pytest

from rollout import SyncError, cluster
from rollout.cluster import ray_internals
from rollout.controller.liveness import has_died, refuse_if_alive
from rollout.protocol.messages import ClientProcess


@pytest.mark.parametrize(("node", "alive"), [("up", True), ("dead", False)])
def test_a_trainer_dies_with_its_node_though_ray_never_hears_of_its_exit(monkeypatch, node, alive):
    monkeypatch.setattr(ray_internals, "worker_is_alive", lambda _: True)
    monkeypatch.setattr(cluster, "live_nodes", lambda: [{"NodeID": "up"}])
    try:
        refused = refuse_if_alive(ClientProcess("worker", node, "host", 7))
    except SyncError as error:
        refused = error.peer
    assert refused == ("pid 7 on host" if alive else None)


@pytest.mark.parametrize(
    ("job", "dismissed", "job_alive", "died"),
    [("", True, True, True), ("j", True, True, False), ("j", False, True, True), ("j", True, False, True)],
)
def test_a_tasks_worker_that_ray_dismissed_counts_as_its_job(monkeypatch, job, dismissed, job_alive, died):
    monkeypatch.setattr(cluster, "live_nodes", lambda: [{"NodeID": "up"}])
    monkeypatch.setattr(ray_internals, "worker_is_alive", lambda _: False)
    monkeypatch.setattr(ray_internals, "worker_was_dismissed", lambda _: dismissed)
    monkeypatch.setattr(ray_internals, "job_is_alive", lambda _: job_alive)
    assert has_died(ClientProcess("worker", "up", "host", 7, job)) == died

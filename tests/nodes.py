"""More Ray nodes on this machine, for a cluster that `cluster.start_private` began."""

import contextlib
import os
import sys
from pathlib import Path

import psutil
import ray

from rollout import cluster
from tests.waiting import until


def add_node(folder=".", **resources):
    """Start a raylet that works in `folder`, and return its node id and its processes."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    settings = RayParams(
        gcs_address=cluster.address(),
        object_store_memory=100 << 20,
        dashboard_agent_listen_port=0,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        include_log_monitor=False,
        **resources,
    )
    with contextlib.chdir(folder):
        node = Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)
    until(lambda: any(each["NodeID"] == node.node_id and each["Alive"] for each in ray.nodes()))
    processes = [psutil.Process(info.process.pid) for infos in node.all_processes.values() for info in infos]
    return node.node_id, processes


def members(node):
    return [process for root in node for process in cluster.family(root)]


def run_under_a_head(scenario):
    """The main function of a test's own process. `scenario` gets its argument and its folder."""
    os.mkdir("head")
    with contextlib.chdir("head"):
        cluster.start_private(num_cpus=0, _system_config={"health_check_period_ms": 500})
    try:
        scenario(sys.argv[1], Path.cwd())
    finally:
        cluster.stop_private()
    print("every check passed")

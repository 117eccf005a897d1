"""Chooses the Python environment of the service's Ray workers, on a cluster that may have been started from another."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Mapping
from importlib import util
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollout.cluster.nodes import HEAD, live_nodes, node_name
from rollout.cluster.private import private_folder
from rollout.errors import ServiceError

_ANSWER_S = 60.0


class NodePython(NamedTuple):
    """The environment that Ray gives a worker on one node."""

    prefix: str
    has_vllm: bool
    sees_ours: bool
    """The asking process's environment is on that node too, at the same path."""


def service_runtime_env(device: str) -> dict[str, Any]:
    """Return Ray's `runtime_env` for the controller, from which the engines inherit it."""
    return {} if private_folder() else choose_runtime_env(_ask_nodes(device))


def choose_runtime_env(nodes: Mapping[str, NodePython]) -> dict[str, Any]:
    """This process's environment if every node has it, and otherwise each node's own. `nodes` are by name."""
    if all(node.prefix == sys.prefix and node.has_vllm for node in nodes.values()):
        return {}
    if all(node.sees_ours for node in nodes.values()):
        # Kernels are built with our `ninja`. The cluster's PYTHONPATH may lead to the trainer's packages.
        variables = {
            "PATH": f"{os.path.dirname(sys.executable)}:${{PATH}}",
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        }
        return {"py_executable": shlex.quote(sys.executable), "env_vars": variables}
    for name, node in nodes.items():
        if not node.has_vllm:
            lacking = next(place for place, each in nodes.items() if not each.sees_ours)
            raise ServiceError(
                f"Ray's workers on {name} run in {node.prefix}, which has no vLLM, and {lacking} lacks this "
                f"process's environment: install the service at {sys.prefix} there too"
            )
    return {}


def _ask_nodes(device: str) -> dict[str, NodePython]:
    """Ask each node that could get the controller or an engine. One that fails is left to the controller."""

    def look(paths: list[str]) -> tuple[str, bool, bool]:
        """Ray sends a nested function by value, so it runs where this package is missing too."""
        return sys.prefix, util.find_spec("vllm") is not None, all(map(os.path.exists, paths))

    vllm = util.find_spec("vllm")
    ours = [sys.executable, *([vllm.origin] if vllm and vllm.origin else [])]
    task, names = ray.remote(num_cpus=0, max_retries=0)(look), {}
    for node in live_nodes():
        if device == "cpu" or HEAD in node["Resources"] or node["Resources"].get("GPU"):
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            names[task.options(scheduling_strategy=there).remote(ours)] = node_name(node)
    answered, silent = ray.wait(list(names), num_returns=len(names), timeout=_ANSWER_S)
    for reply in silent:
        ray.cancel(reply)
    found = {}
    for reply in answered:
        with contextlib.suppress(ray.exceptions.RayError):
            found[names[reply]] = NodePython(*ray.get(reply))
    return found

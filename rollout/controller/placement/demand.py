"""What a layout asks of a cluster, whether the cluster has it, and which nodes to use. Pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from rollout.config import ServiceConfig

Resources = Mapping[str, float]

_CPU_PER_RANK = 0.25
"""CPU engines share cores, so that two TP=2 engines and a user's Ray task fit on a small machine."""


class NodeResources(NamedTuple):
    """A node with GPUs."""

    id: str
    total: Resources
    free: int
    """GPUs that are neither in use nor the trainer's."""
    engines: int = 0
    """Of this service."""


def resolve_device(config: ServiceConfig, nodes: Sequence[Resources]) -> Literal["cuda", "cpu"]:
    """By the whole cluster, since the head node may have no GPU. A trainer on GPUs never gets CPU engines."""
    if config.device != "auto":
        return config.device
    return "cuda" if config.trainer_gpus or any(node.get("GPU") for node in nodes) else "cpu"


def ranks_on_a_node(config: ServiceConfig) -> int:
    return config.ranks // config.nodes_per_engine


def engine_cpus(config: ServiceConfig) -> int:
    """The processes of a GPU engine on a node, which each keep a core busy: the actor, the core, and any workers."""
    return 2 + (ranks_on_a_node(config) if config.ranks > 1 else 0)


def bundle(config: ServiceConfig, device: str, nodes: Sequence[Resources] = ()) -> dict[str, float]:
    """An engine's placement group on each of its nodes.

    On `nodes` that are short of CPUs, an engine books only its GPUs' share of all but one. So no GPU is stranded,
    and a user's task can still run.
    """
    size = ranks_on_a_node(config)
    if device != "cuda":
        return {"CPU": _CPU_PER_RANK * size}
    shares = [int((node.get("CPU", 0) - 1) * size / node["GPU"]) for node in nodes if node.get("GPU")]
    return {"GPU": size, "CPU": max(min([engine_cpus(config), *shares]), 1)}


def packing_order(nodes: Sequence[NodeResources], size: int, unplaced: int) -> list[NodeResources]:
    """The nodes with room for an engine of `size` GPUs, best first, given that `unplaced` engines are to come.

    Nodes that have engines are filled first. Next comes the fullest that takes all the rest, or else the emptiest.
    """

    def rank(node: NodeResources) -> tuple[bool, int, int, str]:
        return not node.engines, 0 if node.engines else -min(node.free // size, unplaced), node.free, node.id

    return sorted((node for node in nodes if node.free >= size and node.total.get("CPU", 0) >= 1), key=rank)


def trainer_shares(
    nodes: Sequence[NodeResources],
    wanted: int,
    size: int,
    unplaced: int,
    first: str | None,
) -> dict[str, int]:
    """How many free GPUs of each node to give the trainer, on few nodes, leaving room for `unplaced` engines.

    `first` is the node of the process that started the service. It is the trainer's even if the engines must then
    wait for more nodes, provided that they would have to anyway.
    """
    spare = sum(node.free // size for node in nodes) - unplaced
    waiting, shares = spare < 0, {}
    for node in sorted(nodes, key=lambda node: (node.id != first, node.engines, -node.free, node.id)):
        most = node.free if waiting and node.id == first else node.free % size + size * max(spare, 0)
        if (count := min(wanted, node.free, most)) > 0:
            shares[node.id], wanted = count, wanted - count
            spare -= node.free // size - (node.free - count) // size
    return shares


def cpu_threads(config: ServiceConfig, nodes: Sequence[Resources]) -> int:
    cores = [node.get("CPU", 0) for node in nodes]
    share = min(sum(cores) / (config.engines * config.ranks), max(cores) / ranks_on_a_node(config))
    return config.cpu_threads or max(1, int(share))


def shortfall(config: ServiceConfig, device: str, nodes: Sequence[Resources], spare_gpus: int) -> str | None:
    """One line on why the engines, and `spare_gpus` for the trainer, cannot fit on `nodes`."""
    need = bundle(config, device, nodes)
    layout = f"{config.engines} engine(s) with tensor_parallel={config.tensor_parallel}"
    layout += f" and pipeline_parallel={config.pipeline_parallel}" if config.pipeline_parallel > 1 else ""
    parts = config.engines * config.nodes_per_engine
    for resource, each in need.items():
        spare = spare_gpus if resource == "GPU" else 0
        total = sum(node.get(resource, 0) for node in nodes)
        if parts * each + spare > total:
            trainer = f" and {spare} trainer GPU(s)" if spare else ""
            needed = f"{parts * each + spare:g} {resource}s needed for {layout}{trainer}"
            return f"the cluster is too small: {needed}, {total:g} available"
    room = (min(int(node.get(resource, 0) / each) for resource, each in need.items()) for node in nodes)
    if (fit := sum(min(places, config.engines) for places in room)) < parts:
        where = "one node" if parts == config.engines else f"each of {config.nodes_per_engine} nodes"
        return (
            f"the cluster is too small: each engine needs {describe(need)} on {where}; "
            f"{parts} such places needed, {fit} available"
        )
    return None


def describe(resources: Resources) -> str:
    return " and ".join(f"{amount:g} {name}s" for name, amount in resources.items())

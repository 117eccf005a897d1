"""What a layout asks of a cluster, and whether the cluster has it. Pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from rollout.config import ServiceConfig

Resources = Mapping[str, float]

_CPU_PER_RANK = 0.25
"""CPU engines share cores, so that two TP=2 engines and a user's Ray task fit on a small machine."""


def resolve_device(config: ServiceConfig, nodes: Sequence[Resources]) -> Literal["cuda", "cpu"]:
    """By the whole cluster, since the head node may have no GPU. A trainer on GPUs never gets CPU engines."""
    if config.device != "auto":
        return config.device
    return "cuda" if config.trainer_gpus or any(node.get("GPU") for node in nodes) else "cpu"


def bundle(config: ServiceConfig, device: str) -> dict[str, float]:
    """One engine's placement group. It is a single bundle, so all its ranks share a node."""
    if device == "cuda":
        return {"GPU": config.tensor_parallel, "CPU": 1}
    return {"CPU": _CPU_PER_RANK * config.tensor_parallel}


def cpu_threads(config: ServiceConfig, nodes: Sequence[Resources]) -> int:
    cores = [node.get("CPU", 0) for node in nodes]
    share = min(sum(cores) / (config.engines * config.tensor_parallel), max(cores) / config.tensor_parallel)
    return config.cpu_threads or max(1, int(share))


def shortfall(config: ServiceConfig, device: str, nodes: Sequence[Resources], spare_gpus: int) -> str | None:
    """One line on why the engines, and `spare_gpus` for the trainer, cannot fit on `nodes`."""
    need = bundle(config, device)
    layout = f"{config.engines} engine(s) with tensor_parallel={config.tensor_parallel}"
    for resource, each in need.items():
        spare = spare_gpus if resource == "GPU" else 0
        total = sum(node.get(resource, 0) for node in nodes)
        if config.engines * each + spare > total:
            trainer = f" and {spare} trainer GPU(s)" if spare else ""
            needed = f"{config.engines * each + spare:g} {resource}s needed for {layout}{trainer}"
            return f"the cluster is too small: {needed}, {total:g} available"
    fit = sum(min(int(node.get(resource, 0) / each) for resource, each in need.items()) for node in nodes)
    if fit < config.engines:
        return (
            f"the cluster is too small: each engine needs {describe(need)} on one node; "
            f"{config.engines} such places needed, {fit} available"
        )
    return None


def describe(resources: Resources) -> str:
    return " and ".join(f"{amount:g} {name}s" for name, amount in resources.items())

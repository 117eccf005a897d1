"""This machine's GPU ids, and the GPUs that a private cluster hides from Ray for the trainer."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable

from rollout.cluster.nodes import live_nodes
from rollout.compat import ray as ray_compat

HIDDEN_VARIABLE = "ROLLOUT_HIDDEN_GPUS"
"""The environment variable in which a private cluster's workers find the ids of the hidden GPUs."""
HIDDEN_LABEL = "rollout-hidden-gpus"
"""The node label that says how many GPUs are hidden."""


def visible_gpus() -> list[str] | None:
    """Return the ids in `CUDA_VISIBLE_DEVICES`, or None if it is not set."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return list(itertools.takewhile(lambda gpu: gpu not in ("", "-1"), map(str.strip, visible.split(","))))


def machine_gpus() -> list[str]:
    """Return the ids of the GPUs that this process can use."""
    if (visible := visible_gpus()) is not None:
        return visible
    return [str(gpu) for gpu in range(ray_compat.machine_gpu_count())]


def gpu_numbers(ids: Iterable[str]) -> tuple[str, ...]:
    """Replace each UUID among this machine's GPU ids by its number, so that ids can be compared."""
    import pynvml

    def number(gpu: str) -> str:
        if gpu.startswith("GPU-"):
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                for index in range(pynvml.nvmlDeviceGetCount()):
                    if pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)).startswith(gpu):
                        return str(index)
        return gpu

    return tuple(map(number, ids))


def hidden_gpus() -> tuple[str, ...]:
    """Return the ids of the hidden GPUs. Only a worker of a private cluster knows them."""
    return tuple(filter(None, os.environ.get(HIDDEN_VARIABLE, "").split(",")))


def hidden_count() -> int:
    """Return how many GPUs are hidden. Any connected process can ask."""
    return sum(int(node["Labels"].get(HIDDEN_LABEL, 0)) for node in live_nodes())

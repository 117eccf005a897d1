"""Interleaving, summaries and set-up that the benchmarks share."""

from __future__ import annotations

import functools
import random
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from rollout import RolloutClient, ServiceError
from rollout.client.client import service_info
from rollout.models import checkpoint
from rollout.models.float32 import restore_float32
from rollout.models.pretrained import load_language_model
from tests import waiting

T = TypeVar("T")
until = functools.partial(waiting.until, timeout=600)


class Unwatched:
    """In place of a stream's monitor: no metrics, and no record."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    enter = observe = expect = ended = dropped = metrics = flush = close = __init__


def interleave(rivals: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Run each rival once a round, in an order that turns, after one round that is thrown away."""
    names = list(rivals)
    results: dict[str, list[T]] = {name: [] for name in names}
    for number in range(-1, rounds):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            value = rivals[name]()
            if number >= 0:
                results[name].append(value)
    return results


def spread(values: Sequence[float]) -> dict[str, float]:
    figures = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    return {name: float(f"{value:.4g}") for name, value in figures.items()}


def ratio(ours: Sequence[float], theirs: Sequence[float], **target: float) -> dict[str, Any]:
    """Round by round. `target` is `at_least=` or `at_most=`, and is judged on the median."""
    return judged(spread([a / b for a, b in zip(ours, theirs, strict=True)]), **target)


def judged(figures: dict[str, Any], **target: float) -> dict[str, Any]:
    if not target:
        return figures
    met = target.get("at_least", -float("inf")) <= figures["median"] <= target.get("at_most", float("inf"))
    return figures | target | {"met": met}


def targets(result: Any, path: str) -> Iterator[str]:
    """A line for each figure that has a target."""
    if isinstance(result, dict) and "met" in result:
        goal = ", ".join(
            f"{key.replace('_', ' ')} {result[key]:g}" for key in ("at_least", "at_most") if key in result
        )
        yield f"{'met   ' if result['met'] else 'MISSED'} {path}: {result['median']:g} ({goal})"
    elif isinstance(result, dict):
        for key, value in result.items():
            yield from targets(value, f"{path}.{key}")


def random_prompts(count: int, length: int, seed: int | None = None) -> list[list[int]]:
    """Unseeded by default, so that no round finds an earlier one's prompts in the prefix cache."""
    rng = random.Random(seed)
    return [[rng.randrange(10, 250) for _ in range(length)] for _ in range(count)]


def change(weights: Iterable[torch.Tensor], share: float = 1) -> None:
    """Move that share of the elements, chosen at random, to a neighbouring value."""
    for weight in weights:
        bits = weight.data.view({2: torch.int16, 4: torch.int32}[weight.element_size()])
        bits ^= 1 if share == 1 else torch.rand(bits.shape, device=bits.device) < share


def trainer_model(client: RolloutClient) -> torch.nn.Module:
    """The service's checkpoint as a trainer holds it: on a GPU beside GPU engines, and not a mapped file."""
    launch = service_info(client).launch
    model = load_language_model(
        checkpoint.locate_policy(launch.config),
        dtype=getattr(torch, service_info(client).model.dtype),
        trust_remote_code=launch.config.engine_args.get("trust_remote_code", False),
    )
    restore_float32(model)
    device = "cpu"
    if launch.device == "cuda" and torch.cuda.is_available():
        if not (gpus := client.trainer_gpus()) and client.status().trainer_gpus:
            raise ServiceError("none of trainer_gpus is on this node: run the benchmark on the trainer's")
        device = f"cuda:{gpus[0] if gpus else 0}"
    for weight in model.parameters():
        weight.data = weight.data.to(device, copy=True)
    return model

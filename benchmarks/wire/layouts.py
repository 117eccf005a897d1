"""What each rank of the trainer and of an engine holds of a large model, by FSDP2's and vLLM's own code.

That code runs on one layer, whose weights fit in memory, and the result is repeated for the others.
"""

from __future__ import annotations

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from benchmarks import large_models
from rollout import ServiceConfig
from rollout.models.headers import read_layout
from rollout.models.layout import TensorSpec
from rollout.weights.plan import SourceSlice
from rollout.weights.sharding import Box, EngineSharding
from tests.rehearsal import on_cuda, pretend

T = TypeVar("T")

_LAYER = re.compile(r"(?<=layers\.)0(?=\.)")


class Write(NamedTuple):
    """Where a box of a tensor lands: a parameter, and the shape, strides and offset of a view of it."""

    src: Box
    module: str
    tensor: str
    view: tuple[tuple[int, ...], tuple[int, ...], int]
    dtype: None = None


@dataclass
class EngineRank:
    """What `LoadPlan` found on one rank."""

    parameters: dict[str, tuple[int, ...]]
    writes: dict[str, list[Write]]
    live: set[str]
    interleaved: set[str]
    runs_as_loaded: bool


@dataclass
class Layouts:
    """Both sides of a sync."""

    sharding: EngineSharding
    engine: list[EngineRank]
    source_slices: list[list[SourceSlice]]
    read_s: float
    """The real time that a trainer rank takes to check its model and list its shards, in each sync."""


def _engine_rank(config: ServiceConfig, rank: int) -> EngineRank:
    from rollout.engine.worker.load_plan import LoadPlan

    with pretend.as_rank(rank, config.tensor_parallel), on_cuda.loaded(config) as (vllm_config, model):
        plan = LoadPlan(model, read_layout(config.model, "bfloat16").tensors)
        plan.rehearse(vllm_config.model_config, torch.device("cpu"))
    if unplanned := plan.unplanned():
        raise RuntimeError(f"{unplanned[0]} has no planned load")
    writes = {
        name: [
            Write(box, write.module, write.tensor, (tuple(view.shape), view.stride(), view.storage_offset()))
            for write, (box, view) in zip(plan.writes[name], dests, strict=True)
        ]
        for name, dests in plan._dests.items()
    }
    parameters = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    return EngineRank(parameters, writes, set(plan.live), set(plan.interleaved), plan.runs_as_loaded)


def _repeated(named: Sequence[tuple[str, T]], layers: range) -> Iterator[tuple[str, T, str]]:
    """The entries of layer 0 once for each layer, in their place among the others. The third item is the layer."""
    inside = [entry for entry in named if _LAYER.search(entry[0])]
    for entry in named:
        if not _LAYER.search(entry[0]):
            yield *entry, ""
        elif entry is inside[0]:
            for layer in map(str, layers):
                yield from ((_LAYER.sub(layer, name), value, layer) for name, value in inside)


def _stage(rank: EngineRank, stage: int, stages: int, layers: int) -> EngineRank:
    """The first stage of a pipeline has the embedding, and the last has the rest of what is in no layer."""
    own = range(layers * stage // stages, layers * (stage + 1) // stages)
    writes, live, interleaved = {}, set(), set()
    for name, (original, each), layer in _repeated([(n, (n, w)) for n, w in rank.writes.items()], own):
        if layer or stage == (0 if "embed" in name else stages - 1):
            writes[name] = [write._replace(module=_LAYER.sub(layer, write.module)) for write in each]
            live |= {name} if original in rank.live else set()
            interleaved |= {name} if original in rank.interleaved else set()
    parameters = {name: shape for name, shape, _ in _repeated(list(rank.parameters.items()), own)}
    return EngineRank(parameters, writes, live, interleaved, rank.runs_as_loaded)


def find(folder: Path, settings: dict[str, Any], senders: int, **layout: Any) -> Layouts:
    """`layout` has keys of the service's config. It needs a process in which `pretend` is installed."""
    layers, stages = settings["num_hidden_layers"], layout.pop("pipeline_parallel", 1)
    large_models.write_hollow_checkpoint(folder, settings | {"num_hidden_layers": 1})
    config = ServiceConfig(model=str(folder), max_model_len=512, **layout)
    first = read_layout(config.model, "bfloat16").tensors
    ranks = [_engine_rank(config, rank) for rank in range(config.tensor_parallel)]
    engine = [_stage(rank, stage, stages, layers) for stage in range(stages) for rank in ranks]
    specs = [
        TensorSpec(name, *spec[1:])
        for name, spec, _ in _repeated([(s.name, s) for s in first], range(layers))
    ]
    wanted = [{name: [write.src for write in each] for name, each in rank.writes.items()} for rank in engine]
    sharding, one_layer = EngineSharding.divide(specs, wanted), EngineSharding.divide(first, [{}])
    source_slices, reads_s = [], []
    for rank in range(senders):
        held, _, read_s = large_models.trainer_rank(config.model, one_layer, rank, senders)
        named = [(first[tensor].name, rect) for tensor, rect in held]
        own = (SourceSlice(sharding.index[name], rect) for name, rect, _ in _repeated(named, range(layers)))
        source_slices.append(
            sorted(own, key=lambda source_slice: sharding.progress[source_slice.tensor])
        )  # as `held_boxes` does
        reads_s.append(read_s * len(source_slices[-1]) / len(held))
    # One layer's time is scaled to the whole model, and so would be any stall in a single reading.
    return Layouts(sharding, engine, source_slices, statistics.median(reads_s))

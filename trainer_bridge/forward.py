"""Runs a trainer's model on a batch, with its images, and with packed samples kept apart."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from rollout.errors import InputError
from rollout.models.image_inputs import (
    rotary_owner,
    rotary_positions,
    sparing_text,
    tower_owner,
)
from rollout.sources.unwrap import is_fsdp2
from trainer_bridge.batch import Batch
from trainer_bridge.lockstep_images import with_shared_image

_ATTENTION_LAYERS = frozenset({"full_attention", "sliding_attention", "chunked_attention"})
# How far the logits of two packed copies of one sequence may differ, as a share of their spread.
_MOST_ROUNDING = 0.02
_KNOWN_TO_PACK: WeakSet[nn.Module] = WeakSet()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn off dropout and gradients, and restore each submodule's mode afterwards."""
    modes: list[tuple[Any, bool]] = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
            if is_fsdp2(module):
                # With no backward pass to free them, gathered weights would outlive the optimizer's step.
                module.reshard()


def logits_of(model: nn.Module, batch: Batch, at: Tensor) -> Tensor:
    """The logits at the true positions of `at`, one row each."""
    batch, at = with_shared_image(model, batch, at)
    inputs: dict[str, Any] = {"input_ids": batch.input_ids, "position_ids": batch.position_ids}
    # transformers keeps packed sequences apart only when it has neither a cache nor a mask.
    inputs |= {"attention_mask": batch.attention_mask, "use_cache": False}
    core = _core(model)
    if batch.cu_seqlens is not None:
        check_packs(model, batch)
    if batch.image_inputs is None or batch.image_mask is None:
        return _logits_at(model, core, inputs, batch, at)
    if (owner := tower_owner(model)) is None:
        raise InputError(
            "the batch has images, and the model no vision tower: use AutoModelForImageTextToText"
        )
    if rotary := rotary_owner(model):
        positions = rotary_positions(rotary, batch.input_ids, batch.image_mask, batch.image_inputs)
        if batch.cu_seqlens is not None:
            # Each sample starts at 0, and a first row of plain positions marks where.
            firsts = torch.arange(positions.shape[-1], device=positions.device) - batch.position_ids[0]
            positions = torch.cat([batch.position_ids[None], positions - positions[:1, :, firsts]])
        inputs["position_ids"] = positions
    with sparing_text(owner, batch.input_ids, batch.image_mask) as ids:
        return _logits_at(model, core, inputs | batch.image_inputs | {"input_ids": ids}, batch, at)


def _logits_at(
    model: nn.Module, core: nn.Module | None, inputs: dict[str, Any], batch: Batch, at: Tensor
) -> Tensor:
    if core is None:
        return _run(model, inputs, batch)[at]
    if hasattr(inspect.getmodule(inspect.unwrap(core.forward)), "slice_logits_to_keep"):
        return _run(model, inputs | {"logits_to_keep": at}, batch)
    # Other models take only a list of positions, the same for every row.
    columns = at.any(0).nonzero()[:, 0]
    return _run(model, inputs | {"logits_to_keep": columns}, batch)[at[:, columns]]


def _core(model: nn.Module) -> nn.Module | None:
    return next((module for module in model.modules() if "logits_to_keep" in _arguments(module)), None)


def _run(model: nn.Module, inputs: dict[str, Any], batch: Batch) -> Tensor:
    output = model(**inputs)
    return getattr(output, "logits", output).to(batch.input_ids.device)


def _arguments(module: nn.Module) -> Iterable[str]:
    return inspect.signature(type(module).forward).parameters


def check_packs(model: nn.Module, batch: Batch) -> None:
    """Test once that the model keeps packed samples apart. Some silently ignore a restart of `position_ids`."""
    if model in _KNOWN_TO_PACK:
        return
    core = _core(model) or model
    config = getattr(core, "config", None)
    text = config.get_text_config() if config is not None and hasattr(config, "get_text_config") else None
    leaks = bool(set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS)
    leaks |= (
        text is not None and "logits_to_keep" in _arguments(core) and "position_ids" not in _arguments(core)
    )
    if not leaks:
        positions = torch.arange(4, device=batch.input_ids.device).repeat(2)[None]
        inputs = {"input_ids": positions + 4, "position_ids": positions, "attention_mask": None}
        with evaluating(model):
            first, second = _run(model, inputs | {"use_cache": False}, batch)[0].float().chunk(2)
        leaks = bool((first - second).abs().mean() > _MOST_ROUNDING * first.std(dim=-1).mean())
    if leaks:
        raise InputError(f"{type(core).__name__} would let packed samples see each other: use padded_batch")
    _KNOWN_TO_PACK.add(model)

"""Runs a trainer's model on a batch, with its images, and with the samples of a packed or a tree batch kept apart."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from rollout.errors import InputError, one_line
from rollout.models import tree_attention
from rollout.models.image_inputs import (
    rotary_owner,
    rotary_positions,
    sparing_text,
    tower_owner,
)
from rollout.models.logprobs import Targets
from rollout.models.prefixes import PrefixTree
from rollout.sources.flat import reshard_fsdp1
from rollout.sources.unwrap import is_fsdp2
from trainer_bridge.batch import Batch
from trainer_bridge.head import chunked_logprobs, logprobs_in_head
from trainer_bridge.lockstep_images import with_shared_image

_ATTENTION_LAYERS = frozenset({"full_attention", "sliding_attention", "chunked_attention"})
# How far the logits of two packed copies of one sequence may differ, as a share of their spread.
_MOST_ROUNDING = 0.02
_KNOWN_TO_PACK: WeakSet[nn.Module] = WeakSet()
_KNOWN_TO_BRANCH: WeakSet[nn.Module] = WeakSet()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn off dropout and gradients, and restore each submodule's mode afterwards."""
    modes: list[tuple[Any, bool]] = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        # With no backward pass to free them, gathered weights would outlive the optimizer's step.
        for module, _ in modes:
            reshard_fsdp1(module)  # while in eval mode, for which it may have gathered another copy
            if is_fsdp2(module):
                module.reshard()
        for module, training in modes:
            module.training = training


def logprobs_of(model: nn.Module, batch: Batch, wanted: Tensor, targets: Targets) -> Tensor:
    """Of the tokens at the true positions of `wanted`, in order."""
    batch, at = with_shared_image(model, batch, wanted.roll(-1, dims=1))
    check_layout(model, batch)
    rows = at.flatten().nonzero()[:, 0]
    if batch.tree:
        rows = torch.from_numpy(batch.tree.places).to(rows.device)[rows]
    with _inputs(model, batch) as inputs:
        logprobs = logprobs_in_head(model, functools.partial(_run, model, inputs), rows, targets)
        if logprobs is None:
            logits = _logits_at(model, inputs, rows)
            logprobs = chunked_logprobs(logits, lambda some: some, targets, logits.shape[-1])
    return logprobs.to(batch.input_ids.device)


def computed(batch: Batch, column: Tensor, dim: int = 1) -> Tensor:
    """Those entries of a column that the model is given."""
    if batch.tree is None:
        return column
    return column.index_select(dim, torch.from_numpy(batch.tree.computed).to(column.device))


@contextmanager
def _inputs(model: nn.Module, batch: Batch) -> Iterator[dict[str, Any]]:
    """The model's keywords, for use within the block."""
    ids, positions, pixels = computed(batch, batch.input_ids), batch.position_ids, batch.image_inputs
    with ExitStack() as stack:
        if batch.tree:
            stack.enter_context(tree_attention.attending(_text_config(model), batch.tree))
        if pixels is not None and batch.image_mask is not None:
            if (owner := tower_owner(model)) is None:
                raise InputError(
                    "the batch has images, and the model no vision tower: use AutoModelForImageTextToText"
                )
            if rotary := rotary_owner(model):
                positions = _rotary_positions(rotary, batch, batch.image_mask, pixels)
            ids = stack.enter_context(sparing_text(owner, ids, computed(batch, batch.image_mask)))
        # transformers keeps packed sequences apart only when it has neither a cache nor a mask.
        layout = {"position_ids": computed(batch, positions, -1), "attention_mask": batch.attention_mask}
        yield {"input_ids": ids, **layout, "use_cache": False, **(pixels or {})}


def _rotary_positions(rotary: Any, batch: Batch, mask: Tensor, pixels: dict[str, Tensor]) -> Tensor:
    if batch.image_order is not None:
        pixels = {"image_grid_thw": pixels["image_grid_thw"][batch.image_order]}
    positions = rotary_positions(rotary, batch.input_ids, mask, pixels)
    if batch.cu_seqlens is None:
        return positions
    # Each sample starts at 0, and a first row of plain positions marks where.
    firsts = torch.arange(positions.shape[-1], device=positions.device) - batch.position_ids[0]
    return torch.cat([batch.position_ids[None], positions - positions[:1, :, firsts]])


def _logits_at(model: nn.Module, inputs: dict[str, Any], rows: Tensor) -> Tensor:
    """For a model whose head cannot be replaced."""
    if _core(model) is None:
        return (logits := _run(model, inputs)).flatten(0, 1)[rows.to(logits.device)]
    # It takes a list of positions, the same for every row.
    width = inputs["input_ids"].shape[1]
    columns, places = (rows % width).unique(return_inverse=True)
    logits = _run(model, inputs | {"logits_to_keep": columns})
    return logits[(rows // width).to(logits.device), places.to(logits.device)]


def _core(model: nn.Module) -> nn.Module | None:
    return next((module for module in model.modules() if "logits_to_keep" in _arguments(module)), None)


def _text_config(model: nn.Module) -> Any:
    configs = (vars(module).get("config") for module in model.modules())
    return next((each.get_text_config() for each in configs if hasattr(each, "get_text_config")), None)  # type: ignore[union-attr]


def _run(model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    output = model(**inputs)
    return getattr(output, "logits", output)


def _arguments(module: nn.Module) -> Iterable[str]:
    return inspect.signature(type(module).forward).parameters


def check_layout(model: nn.Module, batch: Batch) -> None:
    """Test once that the model keeps such a batch's samples apart. Some silently ignore a restart of `position_ids`."""
    if batch.tree and model not in _KNOWN_TO_BRANCH:
        if cause := _why_no_tree(model, batch.input_ids.device):
            raise InputError(f"{_name(model)} cannot take a tree_batch, since {cause}: use padded_batch")
        _KNOWN_TO_BRANCH.add(model)
    elif not batch.tree and batch.cu_seqlens is not None and model not in _KNOWN_TO_PACK:
        if _why_mixed(model) or _copies_differ(
            model, [4, 5, 6, 7] * 2, [0, 1, 2, 3] * 2, batch.input_ids.device
        ):
            raise InputError(f"{_name(model)} would let packed samples see each other: use padded_batch")
        _KNOWN_TO_PACK.add(model)


def _name(model: nn.Module) -> str:
    return type(_core(model) or model).__name__


def _why_mixed(model: nn.Module) -> str | None:
    if (config := _text_config(model)) is None:
        return None
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        return f"it has {', '.join(sorted(others))} layers, and only attention can branch"
    core = _core(model)
    has_no_positions = core is not None and "config" in vars(core) and "position_ids" not in _arguments(core)
    return "it takes no position_ids" if has_no_positions else None


def _why_no_tree(model: nn.Module, device: torch.device) -> str | None:
    config = _text_config(model)
    layers = [each for each in tree_attention.prepare(model) if vars(each).get("config") is config]
    if cause := _why_mixed(model):
        return cause
    if config is None or not layers:
        return "it has no layer that uses transformers' attention interface"
    if getattr(config, "attention_chunk_size", None) or not getattr(config, "is_causal", True):
        return "its attention is chunked, or not causal"
    # The same four tokens branch twice from one prefix. They differ only in where they lie, and what lies before them.
    tree, masks = PrefixTree([4, 6, 6], [0, 2, 2], [0, 0, 0]), []
    ids, positions = [8, 9, 10, 11, *[4, 5, 6, 7] * 2], [0, 1, 2, 3, *[2, 3, 4, 5] * 2]
    try:
        with ExitStack() as stack:
            for layer in layers:
                note = layer.register_forward_pre_hook(
                    lambda _, *given: masks.append(tree_attention.mask_among(*given)), with_kwargs=True
                )
                stack.enter_context(note)
            stack.enter_context(tree_attention.attending(config, tree))
            differ = _copies_differ(model, ids, positions, device)
    except (TypeError, AttributeError, KeyError) as error:
        return f"it needs a mask of its own ({one_line(error):.200})"
    if not masks or None in masks:
        return "it does not give its layers the mask that transformers makes"
    return "its tokens see each other outside attention, or it ignores position_ids" if differ else None


def _copies_differ(model: nn.Module, ids: list[int], positions: list[int], device: torch.device) -> bool:
    """Whether the last four tokens have other logits than the four before them."""
    given = {"input_ids": ids, "position_ids": positions}
    inputs: dict[str, Any] = {name: torch.tensor([values], device=device) for name, values in given.items()}
    with evaluating(model):
        logits = _run(model, inputs | {"attention_mask": None, "use_cache": False})
    first, second = logits[0, -8:].float().chunk(2)
    return bool((first - second).abs().mean() > _MOST_ROUNDING * first.std(dim=-1).mean())

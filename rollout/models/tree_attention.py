"""Attention over a prefix tree, for transformers' attention interface, on torch's own kernels.

Each sample's own tokens attend to the keys of its whole path. That is causal attention whose queries are the last of
its keys, which FlashAttention computes with no mask. Where a kernel needs one, it has only a block of the queries.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from rollout.models.prefixes import PrefixTree

NAME = "rollout_tree"
_BLOCK_QUERIES = 512
_MOST_KEPT_MASK = 1 << 20
_MOST_KEPT_COPIES = 16
"""Past so many copies of the keys, they would take more memory than the rest of a layer's activations."""
_tree: contextvars.ContextVar[PrefixTree] = contextvars.ContextVar("tree")


class TreeMask:
    """What a model passes to its layers in place of a mask. Gradient checkpointing keeps it for the second pass."""

    def __init__(self, tree: PrefixTree, window: int | None) -> None:
        self.tree, self.window = tree, window
        self.replaced: str | None = None


@contextlib.contextmanager
def attending(config: Any, tree: PrefixTree) -> Iterator[None]:
    """Within the block, the language model of this config is given a tree's computed tokens."""
    own, token = config._attn_implementation_internal, _tree.set(tree)
    config._attn_implementation_internal = NAME
    try:
        yield
    finally:
        config._attn_implementation_internal = own
        _tree.reset(token)


def prepare(model: nn.Module) -> list[nn.Module]:
    """Returns the modules that use the interface, which it readies for a tree.

    Gradient checkpointing runs them again after `attending` has ended. So each gets two hooks, which do nothing unless
    it is given a `TreeMask`.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, lambda local_size=None, **_: TreeMask(_tree.get(), local_size))
    modules = [
        each for each in model.modules() if "ALL_ATTENTION_FUNCTIONS" in _forward_of(each).__code__.co_names
    ]
    for module in modules:
        if _switch not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_switch, with_kwargs=True)
            module.register_forward_hook(_switch_back, with_kwargs=True, always_call=True)
    return modules


def mask_among(args: Sequence[Any], kwargs: dict[str, Any]) -> TreeMask | None:
    return next((each for each in (*args, *kwargs.values()) if isinstance(each, TreeMask)), None)


def _forward_of(module: nn.Module) -> Any:
    forward = inspect.unwrap(getattr(type(module), "forward", nn.Module.forward))
    return forward if inspect.isfunction(forward) else nn.Module.forward


def _switch(module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if mask := mask_among(args, kwargs):
        mask.replaced = module.config._attn_implementation_internal
        module.config._attn_implementation_internal = NAME


def _switch_back(module: Any, args: Sequence[Any], kwargs: dict[str, Any], _: Any) -> None:
    if mask := mask_among(args, kwargs):
        module.config._attn_implementation_internal = mask.replaced


@torch.compiler.disable
def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, size], and returns [1, tokens, heads, size]."""
    is_causal = getattr(module, "is_causal", True) and options.get("is_causal") is not False
    if not isinstance(attention_mask, TreeMask) or not is_causal or options.get("position_bias") is not None:
        raise TypeError(f"{type(module).__name__} has a mask or a bias of its own")
    tree, window, device = attention_mask.tree, attention_mask.window, query.device.type
    if torch.is_autocast_enabled(device):  # the kernel behind `causal_lower_right` is not cast for us
        query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in (query, key, value))
    # No fused kernel of torch's has softcaps or sinks.
    is_eager = any(options.get(name) is not None for name in ("softcap", "s_aux"))
    kernel = functools.partial(_eager if is_eager else _fused, module, options)
    copies_much = len(tree.places) > _MOST_KEPT_COPIES * tree.tokens
    own = [length - shared for length, shared in zip(tree.lengths, tree.shared, strict=True)]
    keys, values, outputs = key.split(tree.pieces, 2), value.split(tree.pieces, 2), []
    for queries, path, length in zip(query.split(own, 2), tree.paths, tree.lengths, strict=True):
        if not (count := queries.shape[2]):
            continue
        reach = window if window and window < length else None
        is_masked = is_eager or reach is not None or (count < length and not _has_lower_right(query))
        end = length - count
        for block in queries.split(_BLOCK_QUERIES, 2) if is_masked else [queries]:
            start = 0 if reach is None else max(end + 1 - reach, 0)
            end += block.shape[2]
            attend = functools.partial(_attend, kernel, is_masked, reach)
            tensors = block, *_within(keys, path, start, end), *_within(values, path, start, end)
            is_large = is_masked and block.shape[2] * (end - start) > _MOST_KEPT_MASK
            if torch.is_grad_enabled() and (is_eager or is_large or copies_much):
                is_random = bool(options.get("dropout"))
                outputs.append(
                    checkpoint(attend, *tensors, use_reentrant=False, preserve_rng_state=is_random)
                )
            else:
                outputs.append(attend(*tensors))
    return torch.cat(outputs, 1), None


def _has_lower_right(query: Tensor) -> bool:
    """Elsewhere torch would make the whole mask."""
    return query.is_cuda


def _within(pieces: Sequence[Tensor], path: Sequence[int], start: int, end: int) -> list[Tensor]:
    """Views of a path's positions from `start` to `end`."""
    views, at = [], 0
    for piece in map(pieces.__getitem__, path):
        first, last, size = max(start - at, 0), end - at, piece.shape[2]
        if first < min(last, size):
            views.append(piece if first == 0 and last >= size else piece[:, :, first:last])
        at += size
    return views


def _attend(
    kernel: Callable[..., Tensor], is_masked: bool, reach: int | None, queries: Tensor, *parts: Tensor
) -> Tensor:
    """`parts` are those of the keys, and then of the values. A checkpoint would keep a list of them alive."""
    half = len(parts) // 2
    key, value = parts if half == 1 else (torch.cat(parts[:half], 2), torch.cat(parts[half:], 2))
    count, before, mask = queries.shape[2], key.shape[2] - queries.shape[2], None
    if is_masked:
        hidden = queries.new_full((1, 1, count, before + count), torch.finfo(queries.dtype).min)
        mask = (
            hidden.triu(before + 1)
            if reach is None
            else hidden.triu(before + 1) + hidden.tril(before - reach)
        )
    return kernel(queries, key, value, mask)


def _fused(
    _: nn.Module, options: dict[str, Any], queries: Tensor, key: Tensor, value: Tensor, mask: Any
) -> Tensor:
    is_flash = mask is None and queries.element_size() == 2 and key.shape[3] == value.shape[3] <= 256
    if queries.is_cuda and not is_flash:  # the other CUDA kernels need a head of keys for each of queries
        key, value = (each.repeat_interleave(queries.shape[1] // key.shape[1], 1) for each in (key, value))
    if mask is None and queries.shape[2] < key.shape[2]:
        mask = causal_lower_right(0, 0)  # given its sizes, it would allocate two floats for each pair
        mask.seq_len_q, mask.seq_len_kv = queries.shape[2], key.shape[2]
    settings: Any = {"scale": options.get("scaling"), "enable_gqa": queries.shape[1] != key.shape[1]}
    dropout, is_square = options.get("dropout", 0.0), mask is None
    return scaled_dot_product_attention(queries, key, value, mask, dropout, is_square, **settings).transpose(
        1, 2
    )


def _eager(module: nn.Module, options: dict[str, Any], *tensors: Tensor) -> Tensor:
    """The model's own."""
    return _forward_of(module).__globals__["eager_attention_forward"](module, *tensors, **options)[0]

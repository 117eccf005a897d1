"""The Gated DeltaNet layers of Qwen3.5 and Qwen3-Next, on the state layout of vLLM's GPU kernels.

A request's state is in slots of two caches: the last inputs of a short convolution, and a matrix for each head.
Under speculation it has a slot for each position of a step, and the accepted count picks the next step's.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name
from vllm.v1.worker.mamba_utils import MambaSpecDecodeGPUContext

from . import patches


def attend(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType) -> None:
    """Stands in for vLLM's compiled op, so its signature is fixed."""
    context = get_forward_context()
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    if not context.attn_metadata or not (step := context.attn_metadata[layer.prefix]).num_actual_tokens:
        return
    rule = _Rule(layer, mixed_qkv, b, a, core_attn_out)
    plain, everything = step.num_prefills + step.num_decodes, torch.arange(step.num_actual_tokens)
    speculates = step.spec_sequence_masks is not None
    if speculates:
        order = step.spec_token_indx if plain else everything
        for rows, tokens in _by_length(step.spec_query_start_loc[: step.num_spec_decodes + 1], order):
            rule.verify(
                tokens, step.spec_state_indices_tensor[rows].long(), step.num_accepted_tokens[rows].long()
            )
    if plain:
        order = step.non_spec_token_indx if speculates else everything
        for rows, tokens in _by_length(step.non_spec_query_start_loc[: plain + 1], order):
            begun = None if step.has_initial_state is None else step.has_initial_state[rows]
            rule.advance(tokens, step.non_spec_state_indices_tensor[rows].long(), begun)


def _by_length(starts: Tensor, order: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The rows of each length, which run together, and the places of their tokens in the batch."""
    lengths = starts.diff()
    for length in lengths[lengths > 0].unique().tolist():
        rows = torch.nonzero(lengths == length)[:, 0]
        yield rows, order[starts[rows, None] + torch.arange(length)].long()


class _Rule:
    """One layer in one step. `tokens` has a row of places in the batch for each request."""

    def __init__(self, layer: Any, inputs: Tensor, write: Tensor, forget: Tensor, out: Tensor) -> None:
        self._layer, self._inputs, self._out = layer, inputs, out
        windows, self._matrices = layer.kv_cache[:2]
        self._windows = windows.mT if is_conv_state_dim_first() else windows
        """By slot, position and channel."""
        self._past = layer.conv_kernel_size - 1
        self._write = write.float().sigmoid()
        self._keep = torch.exp(
            -layer.A_log.float().exp() * functional.softplus(forget.float() + layer.dt_bias)
        )

    def advance(self, tokens: Tensor, slots: Tensor, begun: Tensor | None) -> None:
        """Prefill or plain decoding. A request that has not `begun` starts from zeros."""
        before, matrices = self._windows[slots, : self._past], self._matrices[slots].float()
        if begun is not None:
            before[~begun], matrices[~begun] = 0, 0
        window = self._window(before, tokens)
        for matrices in self._scan(tokens, window, matrices):  # noqa: B007, B020 - the last one is kept
            pass
        self._windows[slots, : self._past] = window[:, -self._past :].to(self._windows.dtype)
        self._matrices[slots] = matrices.to(self._matrices.dtype)

    def verify(self, tokens: Tensor, slots: Tensor, accepted: Tensor) -> None:
        """A token and its drafts. The state after each is kept, since any may be the last that is accepted."""
        first, last = slots[:, 0], accepted[:, None] - 1
        window = self._window(self._windows[first[:, None], last + torch.arange(self._past)], tokens)
        start = self._matrices[slots.gather(1, last)[:, 0]].float()
        for position, matrices in enumerate(self._scan(tokens, window, start)):
            self._matrices[slots[:, position]] = matrices.to(self._matrices.dtype)
        self._windows[first, : window.shape[1] - 1] = window[:, 1:].to(self._windows.dtype)

    def _window(self, before: Tensor, tokens: Tensor) -> Tensor:
        return torch.cat([before.to(self._inputs.dtype), self._inputs[tokens]], 1)

    def _scan(self, tokens: Tensor, window: Tensor, matrices: Tensor) -> Iterator[Tensor]:
        """Write each token's output, and yield the matrices after it, by request, head, value and key."""
        layer, taps = self._layer, window.float().unfold(1, self._past + 1, 1)
        mixed = functional.silu((taps * layer.conv1d.weight[:, 0].float()).sum(-1)).to(window.dtype).float()
        heads, width = matrices.shape[1], layer.key_dim // layer.tp_size
        values = mixed[..., 2 * width :].unflatten(-1, (heads, -1))
        pairs = mixed[..., : 2 * width].unflatten(-1, (2, -1, layer.head_k_dim))
        pairs = pairs * torch.rsqrt(pairs.square().sum(-1, keepdim=True) + 1e-6)
        queries, keys = pairs.repeat_interleave(heads // pairs.shape[3], 3).unbind(2)
        keep, write = self._keep[tokens][..., None, None], self._write[tokens][..., None]
        outputs = torch.empty_like(values)
        for at in range(tokens.shape[1]):
            key, matrices = keys[:, at, :, None], matrices * keep[:, at]
            surprise = (values[:, at] - (matrices * key).sum(-1)) * write[:, at]
            matrices = matrices + surprise[..., None] * key
            outputs[:, at] = (matrices * queries[:, at, :, None]).sum(-1)
            yield matrices
        self._out[tokens] = (outputs * layer.head_k_dim**-0.5).to(self._out.dtype)


class _OnDevice(Tensor):
    """Passes vLLM's assertion that a kernel's argument is on a GPU. The interpreter then runs the kernel itself."""

    is_cuda = True


_aligned_indices = MambaSpecDecodeGPUContext.compute_aligned_state_indices


def _aligned_indices_here(context: Any, seq_lens: Tensor, num_reqs: int) -> Tensor:
    return _aligned_indices(context, seq_lens.as_subclass(_OnDevice), num_reqs)


def install() -> None:
    patches.GATED_DELTA.apply(attend)
    patches.STATE_INDICES.apply(_aligned_indices_here)
    patches.HAS_BFLOAT16.apply(lambda: False)

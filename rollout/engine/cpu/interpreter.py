"""Patches Triton's interpreter so that it can run vLLM's GPU model runner."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor
from triton.runtime import interpreter
from vllm.model_executor.models.qwen3_vl import pos_embed_interpolate_native
from vllm.triton_utils.dispatcher import KernelOverride
from vllm.v1.worker.gpu.sample import logprob

from . import sampling

_patch_language = interpreter._patch_lang
_patched_for: set[str] = set()


def _patch_language_once(kernel: Any) -> Any:
    """Patch Triton's builtins once for each module.

    Triton patches and restores them at every call, for the sake of a compiler that never runs here.
    """
    if kernel.__module__ not in _patched_for:
        _patched_for.add(kernel.__module__)
        _patch_language(kernel)
    return interpreter._LangPatchScope()  # with nothing to undo


def _ranks(out: Tensor, logits: Tensor, _stride: int, tokens: Tensor, _vocab: int, **_: int) -> None:
    out.copy_(sampling.token_ranks(logits, tokens))


_builder = interpreter.interpreter_builder
REPLACEMENTS = {
    "triton.runtime.interpreter._patch_lang": _patch_language_once,
    # Overflow checks cost several operations for each one, and are reported only in debug mode.
    "triton.runtime.interpreter:interpreter_builder.options": replace(
        _builder.options, sanitize_overflow=False
    ),
    # The interpreter has no arithmetic in bfloat16.
    "vllm.model_executor.models.qwen3_vl.triton_pos_embed_interpolate": pos_embed_interpolate_native,
    # The interpreter cannot run this kernel.
    "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p_triton": sampling.top_k_top_p,
    "vllm.v1.worker.gpu.sample.logprob.compute_token_logprobs": sampling.token_logprobs,
    "vllm.v1.worker.gpu.sample.logprob._ranks_kernel": KernelOverride(logprob._ranks_kernel, _ranks),
}

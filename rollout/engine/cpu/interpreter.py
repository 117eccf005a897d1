"""Patches Triton's interpreter so that it can run vLLM's GPU model runner."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor
from triton.runtime import interpreter
from vllm.model_executor.models.qwen3_vl import pos_embed_interpolate_native
from vllm.triton_utils.dispatcher import KernelOverride
from vllm.v1.worker.gpu.sample import logprob

from . import patches, sampling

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


def install() -> None:
    patches.PATCH_LANGUAGE.apply(_patch_language_once)
    patches.INTERPRETER_OPTIONS.apply(replace(patches.INTERPRETER_OPTIONS.stock(), sanitize_overflow=False))
    patches.POSITION_EMBEDDING.apply(pos_embed_interpolate_native)
    patches.TRITON_TOP_K_TOP_P.apply(sampling.top_k_top_p)
    patches.TRITON_LOGPROBS.apply(sampling.token_logprobs)
    patches.TRITON_RANKS.apply(KernelOverride(logprob._ranks_kernel, _ranks))

"""Refuses the models and settings that the plugin would otherwise compute wrongly with no error."""

from __future__ import annotations

from typing import Any

from rollout.engine.support import ignores_windows
from rollout.errors import ServiceError
from rollout.models import vision

_GATED_DELTA = ("qwen3_next", "qwen3_next_mtp", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_5_mtp")


def refuse(features: dict[str, Any]) -> None:
    """Raise if any of the named features is in use."""
    # Not a ConfigError: pydantic would wrap that ValueError in many lines while vLLM builds its config.
    if used := [name for name, in_use in features.items() if in_use]:
        raise ServiceError(f"the CPU engine does not support {', '.join(used)}: run this on a GPU")


def check_config(config: Any) -> None:
    """Refuse what a `VllmConfig` already shows, before any worker starts."""
    parallel = config.parallel_config
    refuse(
        {
            "a quantised KV cache": config.cache_config.cache_dtype != "auto",
            "KV transfer": config.kv_transfer_config,
            "data parallelism": parallel.data_parallel_size > 1,
            "context parallelism": parallel.decode_context_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1,
        }
    )
    for model in (config.model_config, getattr(config.speculative_config, "draft_model_config", None)):
        if model is not None:
            refuse(_model_features(model))


def _model_features(model: Any) -> dict[str, Any]:
    text = model.hf_text_config
    gated_delta = text.model_type in _GATED_DELTA
    tested = gated_delta or model.hf_config.model_type in vision.FAMILIES
    return {
        "hybrid or Mamba layers, other than Qwen's": not gated_delta
        and (model.is_hybrid or model.is_attention_free or model.has_inner_state),
        "multi-head latent attention (MLA)": model.is_deepseek_mla,
        "ALiBi": model.uses_alibi,
        "attention soft capping": getattr(text, "attn_logit_softcapping", None),
        "attention sinks": text.model_type == "gpt_oss",
        "a sliding window on only some of Qwen3's layers": ignores_windows(text),
        "chunked attention": getattr(text, "attention_chunk_size", None),
        "dual chunk attention": getattr(text, "dual_chunk_attention_config", None),
        "this family of multimodal models": not tested and (model.is_multimodal_model or model.uses_mrope),
        "encoder-decoder models": model.is_encoder_decoder,
        "diffusion models": model.is_diffusion,
        "pooling models": model.runner_type == "pooling",
    }

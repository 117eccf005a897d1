"""Models that no engine takes, on any device, because they cannot be synced or vLLM would compute them wrongly."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rollout.engine import config_rules
from rollout.errors import ConfigError
from rollout.models.fp8 import SCALE, Fp8
from rollout.models.layout import FLOATS, Layout


def check_config_file(config: Mapping[str, Any]) -> None:
    """Refuse what a checkpoint's `config.json` shows, before its weights are downloaded."""
    for section in (config, config.get("text_config") or {}):
        if scheme := section.get("quantization_config") or section.get("compression_config"):
            if Fp8.of_config(config):
                continue
            raise _quantised(scheme.get("quant_method") or scheme.get("quant_algo") or "quantization_config")


def check_model(model: Any) -> None:
    """Refuse what vLLM's `ModelConfig` shows, which includes `hf_overrides` and files beside the config."""
    if model.quantization and not Fp8.of_config(model.hf_config.to_dict()):
        raise _quantised(model.quantization)
    if ignores_windows(model.hf_text_config):
        raise ConfigError(
            "this model has a sliding window on only some of Qwen3's layers, which vLLM ignores: "
            "its logprobs would be wrong"
        )
    kinds = {
        "an encoder-decoder": model.is_encoder_decoder,
        "a diffusion": model.is_diffusion,
        "a pooling": model.runner_type == "pooling",
    }
    for kind in filter(kinds.get, kinds):
        raise ConfigError(f"this is {kind} model, and the service samples only from decoders, token by token")


def agreed_context(model: Any, chosen: bool) -> int | None:
    """Refuse a `ModelConfig` that transformers would compute differently.

    Where only the context is at fault and the user has not `chosen` it, returns the longest in which they agree.
    """
    text, native = model.hf_text_config, not model.using_transformers_backend()
    for difference in config_rules.differences(text, native):
        raise ConfigError(f"vLLM and transformers would compute this model differently: {difference}")
    limit = config_rules.context_limit(text, native)
    if limit is None or model.max_model_len <= limit.tokens:
        return None
    if chosen:
        raise ConfigError(
            f"max_model_len is {model.max_model_len}, and the engines would match a trainer only up to {limit.tokens}: "
            f"{limit.cause}. Set max_model_len to at most {limit.tokens}"
        )
    return limit.tokens


def check_layout(layout: Layout) -> None:
    """Refuse quantised tensors that are not as the config declares."""
    names, shapes = layout.quantised_names, {spec.name: spec.shape for spec in layout.tensors}
    for spec in layout.tensors:
        if spec.dtype.startswith("float") and spec.dtype not in FLOATS and spec.name not in names:
            raise _quantised(f"{spec.name} is {spec.dtype}")
    for name in sorted(names):
        if layout.fp8 and shapes[name + SCALE] != layout.fp8.grid(shapes[name]):
            raise _quantised(f"{name} does not have one scale for each block")


def ignores_windows(text_config: Any) -> bool:
    """vLLM's Qwen3 gives every layer the same window, and none if the layers differ."""
    kinds = set(getattr(text_config, "layer_types", None) or ())
    return text_config.model_type.startswith("qwen3") and {"sliding_attention", "full_attention"} <= kinds


def _quantised(scheme: str) -> ConfigError:
    return ConfigError(
        f"this checkpoint is quantised ({scheme}), and a trainer's weights can be synced only into FP8 in blocks: "
        "serve a bfloat16 copy of the model, with `quantization: fp8` if you like"
    )

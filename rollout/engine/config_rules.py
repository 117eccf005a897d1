"""Configs that vLLM and transformers read differently, so that an engine's logprobs would not be its trainer's.

The rules use no tensors, since an engine forks after them. Tests hold those for rope against both libraries' numbers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rollout.models.configs import declared_keys, rope_sections

_DEEPSEEK = ("deepseek_v2", "deepseek_v3", "deepseek_v32")
_ROTATES_WHOLE_HEADS = (
    *("mistral", "mixtral", "granite", "gemma2", "gemma3_text", "qwen3", "qwen3_moe"),
    *("qwen3_vl_text", "qwen3_vl_moe_text"),
)
"""For these transformers ignores `partial_rotary_factor` in plain rope."""
_EXACT_MROPE = ("qwen3_vl", "qwen3_5", "qwen4")
"""For other families vLLM stretches M-RoPE's original context fourfold, which moves YaRN's ramp."""
_SILU = {"hidden_act": "silu"}
_ASSUMED: dict[str, dict[str, Any]] = {
    "deepseek_v3": {"rope_interleave": True},
    "gpt2": {"scale_attn_weights": True},
    "gpt_oss": {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "rms_norm_eps": 1e-5},
    "mixtral": _SILU,
    "nemotron_h": {"time_step_limit": [0.0, math.inf]},
    **dict.fromkeys(("qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "qwen3_vl_moe_text"), _SILU),
}
"""transformers reads these keys, and vLLM computes as if they had these values."""
_ONLY_IN_VLLM: dict[str, dict[str, Any]] = {
    "granite": {"logit_scale": 1.0},
    "mistral": {"logit_scale": 1.0, "llama_4_scaling": None},
}
"""vLLM reads these keys, and transformers computes as if they had these values."""
_NEVER_TIED = (*_DEEPSEEK, "glm4_moe", "gpt_oss", "nemotron_h", "qwen3_next")
"""vLLM's classes for these leave a tied head unloaded, and say nothing."""
_V3_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


class ContextLimit(NamedTuple):
    """The longest context in which the two libraries agree, and why they part beyond it."""

    tokens: int
    cause: str


def context_limit(text: Any, native: bool) -> ContextLimit | None:
    """`text` is the text model's config. A `native` model is vLLM's own, and any other runs transformers' code."""
    return min(_context_limits(text, native), default=None)


def differences(text: Any, native: bool) -> Iterator[str]:
    """What the two would compute differently at any length, each with its remedy."""
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        yield "use_bidirectional_attention is set, so a token's logprob depends on later tokens: turn it off"
    if not (declared := declared_keys(text)):
        return
    if any(rope.get("rope_theta") is None for rope in rope_sections(text).values()):
        yield "the rope has no rope_theta, so vLLM would guess one: hf_overrides must give all of rope_parameters"
    if native:
        yield from _native_differences(text)
    elif getattr(text, "attn_logit_softcapping", None) and "attn_logit_softcapping" not in declared:
        yield "vLLM applies attn_logit_softcapping, and transformers ignores it: remove it from config.json"


def _native_differences(text: Any) -> Iterator[str]:
    kind = text.model_type
    if kind in _NEVER_TIED and getattr(text, "tie_word_embeddings", False):
        yield "vLLM ignores tie_word_embeddings for this family: turn it off, and save the model with an lm_head"
    for key, value in _ASSUMED.get(kind, {}).items():
        given = getattr(text, key, value)
        if (list(given) if isinstance(given, tuple) else given) != value:
            yield f"{key} is {given!r}, and vLLM ignores it and uses {value!r}: train with that value"
    for key, value in _ONLY_IN_VLLM.get(kind, {}).items():
        if getattr(text, key, value) != value:
            yield f"vLLM applies {key}, and transformers ignores it: remove it from config.json"
    if kind == "deepseek_v3":
        for key, value in _V3_ROUTER.items():
            if getattr(text, key, None) != value:
                yield f"vLLM reads {key}, and transformers always uses {value!r}: set that in config.json"
    if kind == "gpt_oss":
        alternating = [
            "full_attention" if i % 2 else "sliding_attention" for i in range(len(text.layer_types))
        ]
        if list(text.layer_types) != alternating:
            yield "vLLM ignores layer_types, and gives the even layers a sliding window: train with those types"
    for layer_type, rope in rope_sections(text).items():
        yield from _rope_differences(text, rope, per_layer=bool(layer_type))


def _context_limits(text: Any, native: bool) -> Iterator[ContextLimit]:
    for rope in rope_sections(text).values():
        kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
        if kind == "longrope" and original and _switches(rope):
            yield ContextLimit(
                original,
                "with a longer one vLLM uses LongRoPE's long factors for every sequence, and transformers only for "
                "long ones (they agree if config.json has the long factors as short_factor too)",
            )
        elif kind == "dynamic" and "alpha" not in rope:
            yield ContextLimit(
                text.max_position_embeddings,
                "beyond it transformers rescales dynamic rope by each batch's length, which an engine cannot follow",
            )
        elif kind == "yarn" and native and original and rope.get("factor"):
            yield ContextLimit(
                int(original * rope["factor"]),
                "vLLM's table for YaRN rope ends at original_max_position_embeddings times factor",
            )
    declared, window = declared_keys(text), getattr(text, "sliding_window", None)
    has_windows = declared & {"sliding_window", "layer_types"} and text.model_type != "nemotron_h"
    if declared and not has_windows and isinstance(window, int) and window > 0:
        yield ContextLimit(
            window,
            "vLLM applies sliding_window, and transformers ignores it for this family "
            "(they agree if it is removed from config.json)",
        )


def _switches(rope: dict[str, Any]) -> bool:
    return any(rope.get(f"short_{key}") != rope.get(f"long_{key}") for key in ("factor", "mscale"))


def _rope_differences(text: Any, rope: dict[str, Any], per_layer: bool) -> Iterator[str]:
    family, kind = text.model_type, rope.get("rope_type")

    def only_in_vllm(*keys: str) -> Iterator[str]:
        for key in keys:
            if rope.get(key) is not None:
                yield f"vLLM applies the rope's {key}, and transformers ignores it: remove it"

    def only_in_transformers(*keys: str) -> Iterator[str]:
        for key in keys:
            if rope.get(key) is not None:
                yield f"transformers applies the rope's {key}, and vLLM ignores it: remove it"

    if family in _ROTATES_WHOLE_HEADS:
        yield from only_in_vllm("rope_dim")
        if kind == "default" and rope.get("partial_rotary_factor", 1) != 1:
            yield from only_in_vllm("partial_rotary_factor")
    if kind == "dynamic":
        if not family.startswith("hunyuan"):
            yield from only_in_vllm("alpha")
        if rope.get("max_trained_positions") != text.max_position_embeddings:
            yield from only_in_vllm("max_trained_positions")
    if kind == "longrope" and family != "phimoe":
        yield from only_in_vllm("short_mscale", "long_mscale")
        yield from only_in_transformers("attention_factor")
        if rope.get("factor") != text.max_position_embeddings / rope["original_max_position_embeddings"]:
            yield from only_in_transformers("factor")
    if kind == "yarn":
        if per_layer and rope.get("truncate") is False:
            yield from only_in_vllm("truncate")
        if "mrope_section" in rope and not family.startswith(_EXACT_MROPE):
            yield "vLLM computes YaRN rope with mrope_section for another context than transformers: use plain rope"
    if family == "gpt_oss":
        if kind != "yarn":
            yield f"the rope's type is {kind!r}, and vLLM always uses 'yarn' for this family: use that"
        yield from only_in_transformers("attention_factor")
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            yield from only_in_transformers("mscale")
    if family in _DEEPSEEK and kind != "default":
        if kind != "yarn":
            yield f"the rope's type is {kind!r}, and vLLM takes it for 'yarn' in this family: use that"
        yield from only_in_transformers("attention_factor")
        if rope.get("truncate") is False:
            yield from only_in_transformers("truncate")
        mscales = rope.get("mscale", 1), rope.get("mscale_all_dim", 0)
        if mscales != (1, 0) and not (rope.get("mscale") and rope.get("mscale_all_dim")):
            yield "transformers applies the rope's mscale and mscale_all_dim only as a pair, unlike vLLM: give both"

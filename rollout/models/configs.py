"""The config that the engines compute with, and how a trainer's differs from it."""

from __future__ import annotations

import dataclasses
import json
import re
from typing import Any

from rollout.models.pretrained import parse_config

_WITHOUT_EFFECT = re.compile(
    r"dropout|pdrop|layerdrop|jitter|loss|_token_(id|index)|^output_|^summary_|^use_cache$|_kernels$"
    r"|^init|^time_step_(min|max|floor)$|^rescale_prenorm|^pretraining_tp$|logits_to_keep|^(mamba_)?chunk_size$"
    r"|mtp|nextn|^vocab_size$|^tie_word_embeddings$|^max_position_embeddings$"
)
"""Keys that leave a policy's logprobs alone, or that the check of its tensors covers."""


def with_overrides(config_json: str, overrides: Any) -> str:
    """A `config.json` once vLLM has applied `hf_overrides` to it."""
    if not overrides or (config := parse_config(config_json)) is None:
        return config_json
    if callable(overrides):
        config = overrides(config)
    else:
        for key, value in overrides.items():
            if key in config.sub_configs and isinstance(value, dict):
                _update(getattr(config, key), value)
            else:
                setattr(config, key, value)
    return str(config.to_json_string(use_diff=False))


def _update(section: Any, changes: dict[str, Any]) -> None:
    """Within a section such as `text_config`, vLLM merges mappings where it would otherwise replace them."""
    for key, value in changes.items():
        held = section.get(key) if isinstance(section, dict) else getattr(section, key, None)
        if isinstance(value, dict) and held is not None:
            _update(held, value)
        elif isinstance(section, dict):
            section[key] = value
        else:
            setattr(section, key, value)


def config_difference(config: Any, served: Any) -> str | None:
    """The first setting by which two transformers configs would give text other logprobs."""
    ours, theirs = _settings(config), _settings(served)
    for key, value in theirs.items():
        if ours.get(key, value) != value:
            return f"its {key} is {ours[key]!r:.200}, and the service's is {value!r:.200}"
    return None


def rope_sections(text_config: Any) -> dict[str, dict[str, Any]]:
    """The rope parameters by layer type, or under "" if all layers share them."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    by_layer = {kind: each for kind, each in rope.items() if isinstance(each, dict)}
    return by_layer or ({"": rope} if rope.get("rope_type") else {})


def declared_keys(config: Any) -> set[str]:
    """The keys that the config's family has in transformers. A model of remote code has none."""
    from transformers import PreTrainedConfig

    if not type(config).__module__.startswith("transformers."):
        return set()
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return {field.name for field in dataclasses.fields(config)} - common


def _settings(config: Any) -> dict[str, Any]:
    text = config.get_text_config()
    stored = json.loads(text.to_json_string(use_diff=False))
    keys = sorted(declared_keys(text) & stored.keys())
    settings = {key: stored[key] for key in keys if not _WITHOUT_EFFECT.search(key)}
    if settings.pop("rope_parameters", None):
        for kind, rope in rope_sections(text).items():
            given = {key: value for key, value in rope.items() if key != "type" and value is not None}
            if given.get("partial_rotary_factor") == 1:
                del given["partial_rotary_factor"]
            # They matter only for images, so a text-only trainer may lack them.
            for key in given.keys() & {"mrope_section", "mrope_interleaved"}:
                settings[key] = json.loads(json.dumps(given.pop(key)))
            settings[f"rope_parameters.{kind}".rstrip(".")] = json.loads(json.dumps(given))
            if rope.get("rope_type") in ("dynamic", "longrope"):  # they derive their scale from it
                settings["max_position_embeddings"] = text.max_position_embeddings
    return settings

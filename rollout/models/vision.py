"""Whether a checkpoint takes images, and how its processor prepares them. It imports transformers only when used."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollout.common.dependencies import require_torchvision
from rollout.errors import one_line

FAMILIES = ("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
"""The model types whose images are known to agree with transformers. In all of them, attention is causal within an
image, and an image's tokens follow from its size alone."""

_MOST_IMAGES = 999
"""vLLM's default."""


@dataclass(frozen=True)
class Vision:
    """What a client needs to put images in a model's prompts."""

    token_id: int
    """The placeholder that an image's embeddings replace."""
    settings: str
    """As in an `Image`."""
    most: int
    """How many images a prompt can have."""
    chat_template: str | None
    """The processor's, which may differ from the tokenizer's."""


def find_vision(folder: Path, engine_args: Mapping[str, Any]) -> Vision | str:
    """If the model will take no images, this is the reason."""
    config = json.loads((folder / "config.json").read_bytes())
    if "vision_config" not in config:
        return "it has no vision tower"
    if config.get("model_type") not in FAMILIES:
        return f"images are served only for the model types {', '.join(FAMILIES)}"
    limit = (engine_args.get("limit_mm_per_prompt") or {}).get("image", _MOST_IMAGES)
    most = limit.get("count", _MOST_IMAGES) if isinstance(limit, Mapping) else limit
    if engine_args.get("language_model_only") or not most:
        return "its engine_args turn them off"
    try:
        processor = load_processor(folder)
        images = processor.image_processor
    except Exception as error:  # noqa: BLE001 - a text trainer's checkpoint often lacks the processor's files
        return f"its processor cannot be loaded ({one_line(error):.200})"
    given = engine_args.get("mm_processor_kwargs") or {}
    keywords = {key: value for key, value in given.items() if key in images.valid_kwargs.__annotations__}
    keywords |= given.get("images_kwargs", {})
    own = json.loads(images.to_json_string())
    if isinstance(size := keywords.get("size"), dict) and size.keys() <= own["size"].keys():
        keywords["size"] = own["size"] | size  # as vLLM completes it
    settings = {"class": type(images).__name__, "config": own, "keywords": keywords}
    return Vision(processor.image_token_id, json.dumps(settings), most, processor.chat_template)


def load_processor(folder: Path) -> Any:
    from transformers import AutoProcessor

    require_torchvision()
    return AutoProcessor.from_pretrained(folder, trust_remote_code=False)

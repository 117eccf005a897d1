"""What transformers knows about a checkpoint: which class loads it, and where each stored tensor goes.

This is the one module that calls transformers' loading internals to find out names. It imports transformers
only when it is used.
"""

from __future__ import annotations

import json
import logging
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from rollout.errors import one_line
from rollout.models.fp8 import Fp8

log = logging.getLogger(__name__)


class Destination(NamedTuple):
    """What `from_pretrained` does with one stored tensor."""

    name: str
    """The model's tensor that it goes into. If it is split, this is the first of them."""
    renamed: str
    """The stored name after the plain renamings, which is what `converter` matches."""
    converter: Any = None
    """The `WeightConverter` that stacks, splits or permutes it, if one does."""
    pattern: str | None = None
    """The source pattern of `converter` that it matches."""


def load_language_model(name: str | os.PathLike[str], *, towers: bool = False, **options: Any) -> Any:
    """`AutoModelForCausalLM.from_pretrained`, which also takes families that have no text-only class.

    With `towers` it loads a vision model whole. An FP8 checkpoint is dequantised.
    """
    from transformers import AutoConfig, FineGrainedFP8Config

    config = AutoConfig.from_pretrained(name, trust_remote_code=options.get("trust_remote_code", False))
    auto = _auto_classes(config)[-1 if towers else 0]
    if (scheme := Fp8.of_config(config.to_dict())) is None:
        return auto.from_pretrained(name, **options)

    def dequantise(_: Any, values: Any, scales: Any, output_dtype: Any = None) -> Any:
        """transformers infers the blocks from the shapes, which goes wrong where the last block is partial."""
        return scheme.dequantise(values, scales).to(output_dtype or scales.dtype)

    with mock.patch("transformers.integrations.finegrained_fp8.Fp8Dequantize._dequantize_one", dequantise):
        return auto.from_pretrained(
            name, quantization_config=FineGrainedFP8Config(dequantize=True), **options
        )


def _auto_classes(config: Any) -> list[Any]:
    """The auto classes that can load `config` for generation, the text-only one first."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    both = [AutoModelForCausalLM, AutoModelForImageTextToText]
    return [auto for auto in both if type(config) in auto._model_mapping] or both[:1]


def parse_config(config_json: str) -> Any:
    """A `config.json` as transformers reads it, or None if it cannot. Remote code is never run."""
    from transformers import CONFIG_MAPPING, AutoConfig

    stored = json.loads(config_json)
    if not isinstance(stored, dict) or stored.get("model_type") not in CONFIG_MAPPING:
        return None
    try:
        # Only from a file does transformers decode values such as infinity.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(config_json, encoding="utf-8")
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # noqa: BLE001 - vLLM reads configs that transformers' own classes refuse
        log.warning(
            "transformers cannot read this config, so tensors are matched by name: %s", one_line(error)
        )
        return None


def empty_models(config_json: str) -> list[Any]:
    """Each model that a trainer could load from the checkpoint, on the meta device, the most complete last.

    There is none if transformers does not know the architecture. Remote code is never run.
    """
    import torch
    from transformers.models.auto.auto_factory import _get_model_class

    if (config := parse_config(config_json)) is None:
        return []
    models = {}
    try:
        for auto in _auto_classes(config):
            kind = _get_model_class(config, auto._model_mapping)
            text_only = kind.config_class is config.sub_configs.get("text_config")
            if kind not in models:
                with torch.device("meta"):
                    models[kind] = kind(config.get_text_config() if text_only else config)
    except Exception as error:  # noqa: BLE001 - vLLM reads configs that transformers' own classes refuse
        log.warning(
            "transformers cannot build this model, so tensors are matched by name: %s", one_line(error)
        )
    return list(models.values())


def as_saved(model: Any) -> dict[str, Any]:
    """The model's tensors under the names that `save_pretrained` would give them, with a tied head left out."""
    from transformers.core_model_loading import revert_weight_conversion

    tied = getattr(model, "all_tied_weights_keys", None) or {}
    return revert_weight_conversion(
        model, {name: t for name, t in model.state_dict().items() if name not in tied}
    )


def destinations(model: Any, stored: Iterable[str]) -> dict[str, Destination]:
    """Where `from_pretrained` would put each of these tensors. Those that `model` lacks are left out."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    held, prefix, found = model.state_dict(), model.base_model_prefix, {}
    for name in sorted(stored, key=loading.dot_natural_key):
        renamed, _ = loading.rename_source_key(name, renamings, [])
        target, pattern = loading.rename_source_key(renamed, [], converters, prefix, held)
        if target in held:
            converter = next((each for each in converters if each.rename_source_key(renamed)[1]), None)
            found[name] = Destination(target, renamed, converter, pattern)
        elif name in held:
            found[name] = Destination(name, name)
    return found


def outside_text_model(config_json: str, stored: Iterable[str]) -> frozenset[str]:
    """The stored tensors that text never passes through, such as a vision tower and its projector."""
    models = empty_models(config_json)
    if not models or (head := models[-1].get_output_embeddings()) is None:
        return frozenset()
    model = models[-1]
    parts = model.get_decoder(), model.get_input_embeddings(), head
    text = {id(tensor) for part in parts for tensor in part.state_dict(keep_vars=True).values()}
    held = model.state_dict(keep_vars=True)
    return frozenset(
        name for name, to in destinations(model, stored).items() if id(held[to.name]) not in text
    )

"""Which tensors a push must hold, read from a checkpoint's headers.

The names are the checkpoint's own, since those are what vLLM is known to load for that model.
"""

from __future__ import annotations

import itertools
import json
import math
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollout.config import ServiceConfig
from rollout.errors import InputError, RolloutError, one_line
from rollout.models.checkpoint import weight_files
from rollout.models.fp8 import DTYPE, SCALE, Fp8
from rollout.models.layout import FLOATS, Layout, TensorSpec, spec_of
from rollout.models.pretrained import as_saved, empty_models, outside_text_model

if TYPE_CHECKING:
    from torch import Tensor

SAFETENSORS_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}

_UNUSED = re.compile(
    r"(^|\.)("
    r"rotary(_pos)?_emb\.(inv_freq|cos_cached|sin_cached)"
    r"|(attn|attention)\.(bias|masked_bias)"  # causal masks, which old checkpoints stored
    r"|layers\.\d+\.(embed_tokens|shared_head\.head)\.weight"  # an MTP layer runs on the policy's own
    r")$"
)
_ALWAYS_FP32 = re.compile(r"\.(e_score_correction_bias|expert_bias|A_log|dt_bias|\w+_scale_inv)$")
_MTP = re.compile(r"(^|\.)mtp(_[a-z_]+)?\.")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|embeddings?|tok_embeddings)\.weight$"
)
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
# These were published as bare base models, without the prefix that they have in memory.
_BASE_PREFIX = {"gpt2": "transformer.", "bloom": "transformer.", "opt": "model."}

_Stored = dict[str, tuple[TensorSpec, Path]]


def read_layout(folder: str, dtype: str | None) -> Layout:
    """The policy in a local checkpoint, for an engine that runs in `dtype`, or as stored. MTP layers are left out."""
    with _reading(folder):
        config, stored = _read(Path(folder))
        policy = {name: entry for name, entry in stored.items() if not is_mtp(name, config)}
        return _model_layout(policy, config, dtype)


def config_layouts(config_json: str, dtype: str) -> Iterator[Layout]:
    """The layouts that transformers would save a model of this config in, for an engine that runs in `dtype`."""
    for model in empty_models(config_json):
        specs = [spec_of(name, tensor) for name, tensor in as_saved(model).items() if not is_unused(name)]
        yield _model_layout({spec.name: (spec, Path()) for spec in specs}, json.loads(config_json), dtype)


def read_mtp_layout(folder: str, dtype: str | None) -> Layout | None:
    """The MTP layers inside a policy's checkpoint, if it has any."""
    with _reading(folder):
        config, stored = _read(Path(folder))
        return _mtp_layout(stored, config, dtype)


def _mtp_layout(stored: _Stored, config: dict[str, Any], dtype: str | None) -> Layout | None:
    mtp = [spec for name, (spec, _) in stored.items() if is_mtp(name, config)]
    return Layout(_as_sent(mtp, dtype), fp8=Fp8.of_config(config)) if mtp else None


def read_draft_layout(folder: str, dtype: str) -> Layout:
    """The MTP layers inside a policy's checkpoint, or else a whole EAGLE head or draft model."""
    with _reading(folder):
        config, stored = _read(Path(folder))
        if mtp := _mtp_layout(stored, config, dtype):
            return mtp
        if "fc.weight" in stored:
            # An EAGLE head's config is a copy of its target's, and says nothing of its own tying.
            return Layout(_as_sent([spec for spec, _ in stored.values()], dtype))
        return _model_layout(stored, config, dtype)


def count_parameters(config: ServiceConfig) -> int:
    """Count the parameters of a service's model. For a model that is not local, read only the hub's headers."""
    from huggingface_hub import get_safetensors_metadata, try_to_load_from_cache

    folder, args = Path(config.model).expanduser(), config.engine_args
    with _reading(config.model):
        if not folder.exists():
            cached = try_to_load_from_cache(
                config.model, "config.json", args.get("download_dir"), args.get("revision")
            )
            if not (isinstance(cached, str) and weight_files(folder := Path(cached).parent)):
                headers = get_safetensors_metadata(config.model, revision=args.get("revision"))
                return sum(headers.parameter_count.values())
        return sum(math.prod(spec.shape) for spec, _ in _read(folder)[1].values())


def read_tensors(folder: str, specs: Sequence[TensorSpec]) -> Iterator[tuple[str, Tensor]]:
    """These tensors of a local checkpoint, one at a time, in the dtypes of `specs`."""
    import torch
    from safetensors import safe_open

    with _reading(folder):
        stored = _read(Path(folder))[1]
        for file, run in itertools.groupby(specs, lambda spec: stored[spec.name][1]):
            with ExitStack() as stack:
                if file.suffix == ".safetensors":
                    read = stack.enter_context(safe_open(file, framework="pt")).get_tensor
                else:
                    read = _unpickle(file, "cpu").__getitem__
                for name, _, dtype in run:
                    yield name, read(stored[name][0].name).to(getattr(torch, dtype))


def locate_tensors(folder: Path, config: dict[str, Any], layout: Layout) -> _Stored:
    """A local checkpoint's tensors by name, each with its stored spec and its file, to be pushed as `layout`.

    They are the MTP layers if `layout` is made of those, and else the rest. If the checkpoint ties a head that
    `layout` does not, the embedding is listed under the head's name too.
    """
    with _reading(str(folder)):
        stored, wanted = _headers(folder, config), [spec.name for spec in layout.tensors]
        mtp = all(is_mtp(name, config) for name in wanted) and layout.config is None
        stored = {name: entry for name, entry in stored.items() if is_mtp(name, config) == mtp}
        if not stored:
            raise InputError(f"the checkpoint in {folder} has {'no' if mtp else 'only'} MTP layers")
        head = min(filter(_HEAD.search, wanted), key=len, default=None)
        if head and layout.config and not any(map(_HEAD.search, stored)):
            embedding = _embedding(stored)
            if embedding and _config_ties(config, stores_head=True):
                stored[head] = stored[embedding]
        return stored


def is_unused(name: str) -> bool:
    """Whether this is a tensor that checkpoints may store but an engine does not run on."""
    return _UNUSED.search(name) is not None


def stays_float32(name: str) -> bool:
    """Whether an engine holds this tensor in float32, whatever its dtype."""
    return _ALWAYS_FP32.search(name) is not None


@contextmanager
def _reading(folder: str) -> Iterator[None]:
    try:
        yield
    except RolloutError:
        raise
    except Exception as error:  # each file format has errors of its own
        raise InputError(f"cannot read the checkpoint in {folder}: {one_line(error)}") from error


def _read(folder: Path) -> tuple[dict[str, Any], _Stored]:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    return config, _headers(folder, config)


def _headers(folder: Path, config: dict[str, Any]) -> _Stored:
    prefix = _BASE_PREFIX.get(config.get("model_type", ""), "")
    stored: _Stored = {}
    for file in weight_files(folder):
        for spec in _safetensors_header(file) if file.suffix == ".safetensors" else _pickle_header(file):
            bare = not spec.name.startswith(prefix) and not _HEAD.search(spec.name)
            if not is_unused(spec.name):
                stored[prefix + spec.name if bare else spec.name] = spec, file
    if not stored:
        raise InputError(f"the checkpoint in {folder} has no weights in .safetensors or .bin files")
    return stored


def _safetensors_header(file: Path) -> list[TensorSpec]:
    from safetensors import SafetensorError, safe_open

    try:
        opened = safe_open(file, framework="numpy")  # for torch it would reserve memory for the whole file
    except SafetensorError as error:
        raise InputError(f"{file} is truncated or damaged: {one_line(error)}") from error
    with opened:
        views = {name: opened.get_slice(name) for name in opened.offset_keys()}
        return [
            TensorSpec(name, tuple(view.get_shape()), SAFETENSORS_DTYPES[view.get_dtype()])
            for name, view in views.items()
        ]


def _unpickle(file: Path, device: str) -> dict[str, Tensor]:
    import torch

    return torch.load(file, map_location=device, weights_only=True, mmap=zipfile.is_zipfile(file))


def _pickle_header(file: Path) -> list[TensorSpec]:
    return list(itertools.starmap(spec_of, _unpickle(file, "meta").items()))


def is_mtp(name: str, config: dict[str, Any]) -> bool:
    text = config.get("text_config") or config
    if text.get("num_nextn_predict_layers") and (layer := _LAYER.search(name)) and "vis" not in name:
        return int(layer[1]) >= text["num_hidden_layers"] or bool(_MTP.search(name))
    return bool(_MTP.search(name))


def _model_layout(stored: _Stored, config: dict[str, Any], dtype: str | None) -> Layout:
    ties = _ties(stored, config, dtype)
    specs = [spec._replace(name=name) for name, (spec, _) in stored.items() if name not in ties]
    text, optional = json.dumps(config), frozenset[str]()
    if "text_config" in config or "vision_config" in config:
        optional = outside_text_model(text, [spec.name for spec in specs if not spec.name.endswith(SCALE)])
        optional |= {name + SCALE for name in optional} & stored.keys()
    return Layout(_as_sent(specs, dtype), ties, optional, text, Fp8.of_config(config))


def _ties(stored: _Stored, config: dict[str, Any], dtype: str | None) -> dict[str, str]:
    head = min(filter(_HEAD.search, stored), key=len, default="lm_head.weight")
    embedding = _embedding(stored)
    if not _config_ties(config, stores_head=head in stored) or not embedding:
        return {}
    # Where safetensors hold a head that differs from the embedding, vLLM overrules the config.
    both = head in stored and stored[head][1].suffix == ".safetensors"
    if both and not _same_values(stored[head], stored[embedding], dtype or "bfloat16"):
        return {}
    return {head: embedding}


def _embedding(stored: _Stored) -> str | None:
    """The token embedding. It is the largest, because a multimodal model has other embeddings too."""
    return max(filter(_EMBEDDING.search, stored), key=lambda n: math.prod(stored[n][0].shape), default=None)


def _config_ties(config: dict[str, Any], stores_head: bool) -> bool:
    if "tie_word_embeddings" in config:
        return bool(config["tie_word_embeddings"])
    if not stores_head:
        return True
    from transformers import CONFIG_MAPPING

    kind = config.get("model_type")
    return kind in CONFIG_MAPPING and bool(getattr(CONFIG_MAPPING[kind](), "tie_word_embeddings", False))


def _same_values(one: tuple[TensorSpec, Path], other: tuple[TensorSpec, Path], dtype: str) -> bool:
    """Whether two stored tensors are equal in `dtype`. It reads a few rows at a time."""
    import torch
    from safetensors import safe_open

    if one[0].shape != other[0].shape:
        return False
    cast, rows, step = getattr(torch, dtype), one[0].shape[0], 4096
    with safe_open(one[1], framework="pt") as first, safe_open(other[1], framework="pt") as second:
        left, right = first.get_slice(one[0].name), second.get_slice(other[0].name)
        spans = (slice(start, min(start + step, rows)) for start in range(0, rows, step))
        return all(torch.equal(left[span].to(cast), right[span].to(cast)) for span in spans)


def _as_sent(specs: Iterable[TensorSpec], dtype: str | None) -> tuple[TensorSpec, ...]:
    specs = sorted(specs, key=lambda spec: _position(spec.name))
    if dtype is None:
        return tuple(specs)
    if dtype not in FLOATS:
        raise InputError(f"an engine's dtype is one of {', '.join(FLOATS)}, not {dtype!r}")
    sizes: Counter[str] = Counter()
    for spec in specs:
        sizes[spec.dtype] += 0 if spec.dtype == DTYPE or spec.name.endswith(SCALE) else math.prod(spec.shape)
    # An fp32 tensor in a checkpoint of a narrower dtype was kept so on purpose.
    mixed = max(sizes, key=sizes.__getitem__) != "float32"

    def sent(spec: TensorSpec) -> str:
        if spec.dtype not in FLOATS:
            return spec.dtype
        return "float32" if stays_float32(spec.name) or (mixed and spec.dtype == "float32") else dtype

    return tuple(spec._replace(dtype=sent(spec)) for spec in specs)


def _position(name: str) -> list[str]:
    """Sorts layer 2 before layer 10, and keeps each module's tensors together."""
    return [part.zfill(9) if part.isdigit() else part for part in name.split(".")]

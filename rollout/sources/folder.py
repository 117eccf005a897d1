"""A checkpoint folder as a trainer's model. Listing it reads the headers, and a pass reads a tensor at a time."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rollout.errors import InputError, WeightsError, one_line
from rollout.models.checkpoint import weight_files
from rollout.models.headers import locate_tensors
from rollout.models.layout import Layout, TensorSpec
from rollout.sources.weight import Weight

_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")
# The heads are here because they can differ between two models whose tensors have the same shapes.
_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "vocab_size")


@dataclass(frozen=True)
class StoredWeight(Weight):
    """A weight that is still on disk. `base` has only its shape and dtype, and `build` reads its values."""

    read: Callable[[], Tensor] = field(kw_only=True)

    def build(self, pieces: Sequence[Tensor]) -> Tensor:
        return self.read()


class CheckpointFolder:
    """Lists the tensors of a safetensors checkpoint that are meant for `layout`.

    If `transformed` is true, a transform follows, so the folder's config may describe another model.
    """

    def __init__(self, path: str | os.PathLike[str], layout: Layout, transformed: bool) -> None:
        self._path = Path(os.path.expanduser(path)).absolute()
        self._layout, self._transformed = layout, transformed

    def weights(self) -> list[Weight]:
        """The folder's weights as they are now. Reading one fails if its file has changed since."""
        with _reading(self._path):
            # A link such as `latest` is followed once, so that all the shards come from one checkpoint.
            folder = Path(os.path.realpath(self._path))
            reader = _FileReader(_shards(folder))
            stored = locate_tensors(folder, self._config(folder), self._layout)
        return [
            StoredWeight(name, _placeholder(spec), read=partial(reader.read, file, spec.name))
            for name, (spec, file) in stored.items()
        ]

    def _config(self, folder: Path) -> dict[str, Any]:
        """The folder's config, or the service's if it has none."""
        served, path = json.loads(self._layout.config or "{}"), folder / "config.json"
        if not path.exists():
            return served
        try:
            config = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise WeightsError(f"{path} is not a JSON object: {error}") from None
        if not self._transformed and (difference := _difference(config, served)):
            raise WeightsError(f"{folder} holds another model than the service's: {difference}")
        return config


class _FileReader:
    """Reads tensors from the files as they were when it was made, and keeps one file open at a time."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._stamps = {file: _stamp(file) for file in files}
        self._file: Path | None = None
        self._opened: Any = None

    def read(self, file: Path, name: str) -> Tensor:
        with _reading(file):
            try:
                if file != self._file:
                    # Mapped pages would stay resident, and would kill the process if the file were cut short.
                    self._opened, self._file = safe_open(file, framework="pt", backend="pread"), file
                return self._opened.get_tensor(name)
            finally:
                if _stamp(file) != self._stamps.get(file):
                    raise WeightsError(f"{file} changed while the checkpoint was being read")


def _stamp(file: Path) -> tuple[int, int, int]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _shards(folder: Path) -> list[Path]:
    """The safetensors files of a whole checkpoint. For anything else, say what the path is instead."""
    if not folder.exists():
        raise WeightsError(f"there is no such folder: {folder}")
    if not folder.is_dir():
        raise WeightsError(f"{folder} is a file: give the checkpoint's folder")
    os.listdir(folder)  # raises if it is unreadable, where a glob would find it empty
    files = weight_files(folder)
    if not files and any(folder.glob("adapter_*")):
        raise WeightsError(
            f"{folder} holds a PEFT adapter, not a whole model: push a folder that was saved after "
            "merge_and_unload(), or give a TrainerBridge the PEFT model itself"
        )
    if not files or files[0].suffix != ".safetensors":
        others = f", only {files[0].name}: save it again with transformers" if files else ""
        raise WeightsError(f"{folder} has no weights in .safetensors files{others}")
    # An index is written last, so a save that was cut short has none to say what is missing.
    if (first := _SHARD.fullmatch(files[0].name)) and len(files) < int(first[2]):
        raise WeightsError(f"a shard is missing: {folder} has {len(files)} of {int(first[2])}")
    return files


def _difference(config: dict[str, Any], served: dict[str, Any]) -> str | None:
    """How two configs' architectures differ. The text model of a multimodal checkpoint counts as the same."""
    text, served_text = (each.get("text_config") or each for each in (config, served))
    kinds = {config.get("model_type"), text.get("model_type")} - {None}
    served_kinds = {served.get("model_type"), served_text.get("model_type")} - {None}
    if kinds and served_kinds and kinds.isdisjoint(served_kinds):
        return f"its model_type is {config.get('model_type')}, not {served.get('model_type')}"
    for key in _SIZES:
        if text.get(key) and served_text.get(key) and text[key] != served_text[key]:
            return f"its {key} is {text[key]}, not {served_text[key]}"
    return None


def _placeholder(spec: TensorSpec) -> Tensor:
    """A host tensor of one element's memory. It holds NaN, so a sync would refuse it if it were ever sent."""
    dtype = getattr(torch, spec.dtype)
    return torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device="cpu").expand(
        spec.shape
    )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise WeightsError(str(error)) from error
    except (OSError, SafetensorError) as error:
        raise WeightsError(f"cannot read {path}: {one_line(error)}") from error

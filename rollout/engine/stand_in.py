"""A stand-in for a service's checkpoint, for an engine that starts after the folder was removed or overwritten.

A trainer's checkpoint rotation soon removes the folder that it resumed from. A new engine needs that only for its
config and its shapes, since it is restored to a later version. So it starts from sparse files of zeros.

A sync may never bring a vision tower or an MTP head. The controller keeps those from the first engine on.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from rollout.models.headers import SAFETENSORS_DTYPES, read_tensors
from rollout.models.layout import TensorSpec
from rollout.protocol.manifest import itemsize, nbytes_of
from rollout.protocol.messages import ModelInfo

_SHARD_BYTES = 4 << 30
_DTYPES = {torch_name: name for name, torch_name in SAFETENSORS_DTYPES.items()}


def export_unsynced(folder: Path, model: ModelInfo) -> bytes:
    """The bytes of `model.unsynced`, end to end."""
    import torch

    tensors = read_tensors(str(folder), model.unsynced)
    return b"".join(tensor.flatten().view(torch.uint8).numpy().data for _, tensor in tensors)


def write(folder: Path, model: ModelInfo, unsynced: bytes) -> Path:
    """`unsynced` is what `export_unsynced` gave."""
    folder.mkdir()
    for name, content in model.files.items():
        (folder / name).write_bytes(content)
    values, start = dict[str, bytes | memoryview](), 0
    for spec in model.unsynced:
        values[spec.name] = memoryview(unsynced)[start : (start := start + nbytes_of(spec))]
    # A head that equalled the embedding would be taken for a tied one.
    values |= {spec.name: b"\1\1" for spec in model.layout.tensors if spec.name.endswith("lm_head.weight")}
    shards, filled = [list[TensorSpec]()], 0
    for spec in (*model.layout.tensors, *(model.mtp_layout.tensors if model.mtp_layout else ())):
        if filled > _SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(spec)
        filled += nbytes_of(spec)
    files = {
        f"model-{number:05d}-of-{len(shards):05d}.safetensors": each for number, each in enumerate(shards, 1)
    }
    for name, specs in files.items():
        _write_sparse(folder / name, specs, values)
    weight_map = {spec.name: name for name, specs in files.items() for spec in specs}
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )
    return folder


def _write_sparse(path: Path, specs: Sequence[TensorSpec], values: Mapping[str, bytes | memoryview]) -> None:
    """A safetensors file, which its library could write only in full. Each tensor begins with its `values`."""
    header, starts, end = {}, {}, 0
    for spec in sorted(specs, key=lambda spec: -itemsize(spec.dtype)):  # so that each is aligned
        starts[spec.name], end = end, end + nbytes_of(spec)
        header[spec.name] = {
            "dtype": _DTYPES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": [starts[spec.name], end],
        }
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        first = file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(first + end)
        for name in values.keys() & starts.keys():
            file.seek(first + starts[name])
            file.write(values[name])

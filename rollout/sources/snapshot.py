"""Writes weights as a checkpoint folder, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import ctypes
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from rollout.common.files import fsync
from rollout.errors import InputError, WeightsError, one_line
from rollout.models.layout import FLOATS, Layout, TensorSpec, spec_of
from rollout.protocol.manifest import nbytes_of
from rollout.sources.lora import CONFIG_FILE, WEIGHTS_FILE, Lora
from rollout.weights.digest import checksum_of
from rollout.weights.tensors import finite

MARKER = "rollout_snapshot.json"
"""This file has a snapshot's label, and lists its files. A folder that holds any other file is never replaced."""

_FORMAT = 2
_INDEX = "model.safetensors.index.json"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Label(msgspec.Struct, frozen=True):
    """What a snapshot says of its weights. One of format 1 says nothing."""

    version: int | None = None
    """That of its bridge's last sync, if that sent these very weights."""
    step: int | None = None
    digest: str | None = None
    """As a trajectory of these weights has it. An adapter that was not synced has nothing before its `+`."""
    image_digest: str | None = None
    """The same for a trajectory with images, which covers the vision tower too."""


Checksums = dict[TensorSpec, int]


def read_label(folder: str | os.PathLike[str]) -> Label:
    """An empty one for any other checkpoint."""
    marker = Path(folder).expanduser() / MARKER
    if not os.path.isfile(marker):
        return Label()
    try:
        stored = json.loads(marker.read_bytes())
        if stored["format"] <= _FORMAT:
            return msgspec.convert(stored, Label)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{marker} is damaged: {one_line(error)}") from error
    raise InputError(
        f"{folder} is a snapshot of format {stored['format']}, and this release reads up to {_FORMAT}: "
        "upgrade rollout-service"
    )


def write_snapshot(
    path: str | os.PathLike[str],
    tensors: Iterator[tuple[str, torch.Tensor]],
    specs: Sequence[TensorSpec],
    files: Mapping[str, bytes],
    *,
    optional: frozenset[str] = frozenset(),
    shard_bytes: int = 1 << 30,
    label: Callable[[Checksums], Label] | None = None,
) -> None:
    """`tensors` has each of `specs`, or all but some that are `optional`, in any order. `label` gets their checksums.

    Host memory holds one shard at a time. `path` must be new, an empty folder or an earlier snapshot.
    After an error it is as it was, and `tensors` may not have been read to its end.
    """
    sums: Checksums = {}
    with _snapshot_folder(path, lambda: label(sums) if label else Label()) as draft:
        contents, layout = _small_files(files, specs), Layout(tuple(specs), optional=optional)
        contents[_INDEX] = _write_shards(draft, tensors, layout, shard_bytes, sums if label else None)
        for name, content in contents.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)


def write_adapter(path: str | os.PathLike[str], lora: Lora, dtype: str, base: str, label: Label) -> None:
    """A snapshot that PEFT loads, with the factors as an engine gets them. Their scaling is in them, and so is 1."""
    ranks = {re.escape(name): len(down) for name, (down, _, _) in lora.items()}
    most = max(ranks.values())
    others = {pattern: rank for pattern, rank in ranks.items() if rank != most}
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "r": most}
    config |= {
        "lora_alpha": most,
        "rank_pattern": others,
        "alpha_pattern": others,
        "target_modules": list(lora),
    }
    tensors = {}
    for name, (down, up, scale) in lora.items():
        for kind, factor in (("A", down.detach()), ("B", up.detach().float() * scale)):
            spec = TensorSpec(f"base_model.model.{name}.lora_{kind}.weight", tuple(factor.shape), dtype)
            tensors[spec.name] = _copy_as(spec, factor)
    with _snapshot_folder(path, lambda: label) as draft:
        _save(tensors, draft / WEIGHTS_FILE)
        (draft / CONFIG_FILE).write_bytes(_json(config))


@contextlib.contextmanager
def _snapshot_folder(path: str | os.PathLike[str], label: Callable[[], Label]) -> Iterator[Path]:
    """A new folder, which takes the place of `path` if the block ends well."""
    target = Path(path).expanduser().resolve()
    draft = target.parent / f".{target.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        _check_replaceable(target)
        draft.mkdir(parents=True)
        yield draft
        marker = {"format": _FORMAT, **msgspec.structs.asdict(label()), "files": sorted(_files_in(draft))}
        (draft / MARKER).write_bytes(_json(marker))
        for entry in [*draft.rglob("*"), draft]:
            fsync(entry)
        _check_replaceable(target)
        _publish(draft, target)
        fsync(target.parent)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot write a snapshot to {target}: {one_line(error)}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _files_in(folder: Path) -> set[str]:
    entries = (entry for entry in folder.rglob("*") if entry.is_symlink() or not entry.is_dir())
    return {entry.relative_to(folder).as_posix() for entry in entries}


def _check_replaceable(target: Path) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    try:
        ours = set(json.loads((target / MARKER).read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{target} exists and is not a snapshot, so it is left alone") from None
    if others := sorted(_files_in(target) - ours - {MARKER}):
        raise InputError(f"{target} holds {others[0]}, which is no part of a snapshot, so it is left alone")


def _small_files(files: Mapping[str, bytes], specs: Sequence[TensorSpec]) -> dict[str, bytes]:
    for name in files:
        if Path(name).is_absolute() or ".." in Path(name).parts or name.endswith(".safetensors"):
            raise InputError(f"a snapshot cannot hold a file named {name!r}")
    try:
        config = dict(json.loads(files["config.json"]))
    except (KeyError, ValueError, TypeError) as error:
        raise InputError(f"a snapshot needs a valid config.json: {one_line(error)}") from error
    floats = [spec for spec in specs if spec.dtype in FLOATS]
    if floats:
        dtype = config["dtype"] = max(floats, key=lambda spec: math.prod(spec.shape)).dtype
        for section in [config, *(value for value in config.values() if isinstance(value, dict))]:
            if section is config or "model_type" in section:
                section.update({key: dtype for key in ("dtype", "torch_dtype") if key in section})
    return {**files, "config.json": _json(config)}


def _write_shards(
    folder: Path,
    tensors: Iterator[tuple[str, torch.Tensor]],
    layout: Layout,
    shard_bytes: int,
    sums: Checksums | None,
) -> bytes:
    """Fills in `sums`, and returns the shards' index. Their names hold their count, so they get those at the end."""
    specs, offered = {spec.name: spec for spec in layout.tensors}, list[TensorSpec]()
    shards: list[list[str]] = []
    held: dict[str, torch.Tensor] = {}

    def save() -> None:
        _save(held, folder / str(len(shards)))
        shards.append(list(held))
        held.clear()

    filled = total = 0
    for name, tensor in tensors:
        offered.append(spec_of(name, tensor))
        if (spec := specs.get(name)) is None or spec.misfit(offered[-1]):
            continue  # the check names it
        if held and filled + nbytes_of(spec) > shard_bytes:
            save()
            filled = 0
        held[name] = _copy_as(spec, tensor.detach())
        if sums is not None:
            sums[spec] = checksum_of(spec, held[name])
        filled, total = filled + nbytes_of(spec), total + nbytes_of(spec)
    layout.check(offered)
    save()
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = (folder / str(number)).rename(
            folder / f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        )
        weight_map |= dict.fromkeys(names, file.name)
    return _json({"metadata": {"total_size": total}, "weight_map": weight_map})


def _save(tensors: dict[str, torch.Tensor], file: Path) -> None:
    save_file(tensors, file, metadata={"format": "pt"})
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors writes files that only their owner can read


def _copy_as(spec: TensorSpec, tensor: torch.Tensor) -> torch.Tensor:
    """Copy the tensor, because safetensors refuses strided tensors and those that share memory."""
    copy = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="cpu").copy_(tensor)
    if not finite(copy):
        raise WeightsError(f"{spec.name} holds a NaN or an infinity as {spec.dtype}", phase="snapshot")
    return copy


def _publish(draft: Path, target: Path) -> None:
    """Moves `draft` to `target`. An earlier snapshot ends up at `draft`."""
    if not target.exists():
        draft.rename(target)
    elif not _exchange(draft, target):
        # NFS and the like need two renames. A crash between them leaves both folders intact, beside `target`.
        earlier = target.rename(draft.with_suffix(".earlier"))
        try:
            draft.rename(target)
        except BaseException:
            earlier.rename(target)
            raise
        earlier.rename(draft)


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two folders in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return (
        rename is not None and rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0
    )


def _json(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()

"""Finds a checkpoint, and reads its config and tokenizer files."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import xxhash

from rollout.config import ServiceConfig
from rollout.errors import ConfigError, InputError

_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")
_FORMATS = {"model.safetensors": "*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}
"""The name of a checkpoint that is one file, and the pattern of every file in its format."""
_NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "scaler", "adapter_")


def locate(model: str, revision: str | None = None, cache_dir: str | None = None) -> Path:
    """The folder of a local checkpoint, or of a hub model, which is downloaded if need be."""
    for weights in _FORMATS.values():
        folder = _folder(model, revision, cache_dir, [*_SMALL_FILES, weights])
        if weight_files(folder):
            return folder
    raise ConfigError(f"model {model!r} has no weights (*.safetensors or pytorch_model*.bin)")


def locate_policy(config: ServiceConfig) -> Path:
    """The folder of a service's version 0."""
    return locate(config.model, config.engine_args.get("revision"), config.engine_args.get("download_dir"))


def find_local(model: str) -> Path | None:
    """The folder of a checkpoint or a hub model that is on this machine with its weights. Nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache

    folder = Path(model).expanduser()
    if not model or not folder.is_dir():
        try:
            cached = try_to_load_from_cache(model, "config.json")
        except ValueError:  # it is no hub id
            return None
        if not isinstance(cached, str):
            return None
        folder = Path(cached).parent
    return folder if weight_files(folder) else None


def read_config(config: ServiceConfig) -> dict[str, Any]:
    """The `config.json` of a service's model. No weights are downloaded for it."""
    args = config.engine_args
    path = (
        _folder(config.model, args.get("revision"), args.get("download_dir"), ["config.json"]) / "config.json"
    )
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{path} is not a JSON object: {error}") from None


def _folder(model: str, revision: str | None, cache_dir: str | None, patterns: list[str]) -> Path:
    folder = Path(model).expanduser()
    if not folder.exists():
        folder = _download(model, revision, cache_dir, patterns)
    if not (folder / "config.json").is_file():
        raise ConfigError(f"model {model!r} is not a checkpoint folder: it has no config.json")
    return folder


def _download(model: str, revision: str | None, cache_dir: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise ConfigError(f"model {model!r} not found: there is no such folder")
    try:
        found = snapshot_download(
            model,
            revision=revision,
            cache_dir=cache_dir,
            allow_patterns=patterns,
            ignore_patterns=["*/*", "consolidated*"],
        )
    except Exception as error:  # noqa: BLE001 - the hub client raises its own, httpx's and the OS's
        cause = str(error).strip().splitlines()[0]
        raise ConfigError(f"model {model!r} not found, as a folder or on the hub: {cause}") from None
    return Path(found)


def weight_files(folder: Path) -> list[Path]:
    """The files that hold a checkpoint's weights. Engines load these too.

    transformers leaves an earlier save's index or single file behind, and then reads the single file. That is the
    later save only if the shards are gone.
    """
    for name, pattern in _FORMATS.items():
        files = [file for file in sorted(folder.glob(pattern)) if not file.name.startswith(_NOT_WEIGHTS)]
        if not files:
            continue
        single, index = folder / name, folder / f"{name}.index.json"
        shards = _shards_in(index)
        missing = [shard for shard in shards if not shard.is_file()]
        if single in files and single not in shards:
            if shards and not missing:
                raise InputError(
                    f"{folder} holds two saves, and transformers would read {single.name} even if it is the older: "
                    f"delete that file, or {index.name}"
                )
            # transformers has no use for MTP layers, so some checkpoints keep them in a file of their own.
            return [single, *(file for file in files if "mtp" in file.name)]
        if missing:
            raise InputError(f"{index} names {os.path.relpath(missing[0], folder)}, which is not there")
        return shards or files
    return []


def _shards_in(index: Path) -> list[Path]:
    if not index.is_file():
        return []
    try:
        return [
            index.parent / name for name in sorted({*json.loads(index.read_bytes())["weight_map"].values()})
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{index} is not JSON with a weight_map") from None


def small_files(folder: Path) -> dict[str, bytes]:
    """Config and tokenizer files: what a snapshot needs beside new weights."""
    paths = [path for pattern in _SMALL_FILES for path in folder.glob(pattern) if path.is_file()]
    skipped = (".index.json", "trainer_state.json")
    return {path.name: path.read_bytes() for path in paths if not path.name.endswith(skipped)}


def fingerprint(folder: Path, probes: int = 256) -> str:
    """Hash evenly spread pages of the weights, to notice a checkpoint that changed or differs between nodes."""
    digest = xxhash.xxh3_64()
    for path in weight_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for probe in range(probes):
                file.seek(size * probe // probes)
                digest.update(file.read(4096))
    return digest.hexdigest()

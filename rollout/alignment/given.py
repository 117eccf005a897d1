"""Reads the `weights` that `audit` is given, in any of their forms. It loads none of them."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rollout.alignment.reference import WeightSource, loaded, no_progress_bars, roomy_device
from rollout.errors import InputError, one_line
from rollout.models.headers import stays_float32
from rollout.models.layout import without_quantization
from rollout.models.pretrained import empty_models
from rollout.models.wrappers import unwrap, unwrapped_name
from rollout.sources.lora import is_adapter_folder
from rollout.sources.snapshot import Label, read_label

Weights = Mapping[int, WeightSource] | Iterable[WeightSource] | str | Path
_FORMS = "weights must map version numbers to models or checkpoints, as in {0: base, 1: model}, or be a list of them"


@dataclass(eq=False)
class GivenSource:
    """One of the given weights."""

    name: str
    load: Callable[[], Any]
    """Gives a model, or the name of a checkpoint or an adapter."""
    label: Label = field(default_factory=Label)
    path: str | None = None
    was_searched_for: bool = False
    """It is one of the checkpoints of a folder, and was not named by itself."""


class GivenWeights:
    """`models` are more checkpoints, which may have the architecture, the tokenizer or the tensors' names."""

    def __init__(self, weights: Weights, models: Sequence[str], device: str | None, dtype: str) -> None:
        self._device, self._dtype = device, dtype
        self.by_version: dict[int, GivenSource] | None = None
        """None if they came as a list."""
        sources: list[Any]
        if isinstance(weights, Mapping):
            if not all(isinstance(version, Integral) and int(version) >= 0 for version in weights):
                raise InputError(_FORMS)
            numbered: Mapping[Any, Any] = weights
            # Only a dict is read, since another mapping may load on access.
            sources = list(numbered.values()) if isinstance(numbered, dict) else []
            self.by_version = {
                v: GivenSource(
                    f"version {v}", partial(self._load, f"version {v}", partial(numbered.__getitem__, v))
                )
                for v in numbered
            }
            self.entries = list(self.by_version.values())
        else:
            self.entries, sources = [], []
            for number, item in enumerate(_as_list(weights)):
                found, was_searched = _expand(item, number)
                for source in found:
                    path = source if isinstance(source, str) else None
                    name, label = path or f"weights[{number}]", read_label(path) if path else Label()
                    load = partial(self._load, name, partial(_same, source))
                    self.entries.append(GivenSource(name, load, label, path, was_searched))
                    sources.append(source)
        self._models = [source for source in sources if isinstance(source, nn.Module)]
        self.names = list(dict.fromkeys(filter(None, [*map(_name_of, sources), *models])))

    def _load(self, name: str, get: Callable[[], Any]) -> Any:
        source = loaded(get())
        if isinstance(source, os.PathLike):
            return os.fspath(source)
        return self._from_state_dict(name, source) if _is_state_dict(source) else source

    def _from_state_dict(self, name: str, state: Mapping[str, Tensor]) -> nn.Module:
        """In the first architecture at hand that has exactly these tensors."""
        state = {unwrapped_name(key): tensor.detach() for key, tensor in state.items()}
        cause = "there is none"
        for origin, config in self._configs():
            for empty in reversed(list(empty_models(json.dumps(without_quantization(config))))):
                try:
                    with no_progress_bars():
                        model, loading = type(empty).from_pretrained(
                            None,
                            config=empty.config,
                            state_dict=dict(state),
                            dtype=self._dtype,
                            output_loading_info=True,
                        )
                except (RuntimeError, ValueError) as error:
                    cause = one_line(error)
                    continue
                if odd := sorted([*loading["missing_keys"], *loading["unexpected_keys"]]):
                    cause = f"it differs from {origin or type(empty).__name__} in {odd[0]}"
                    continue
                for key, tensor in model.state_dict(keep_vars=True).items():
                    if stays_float32(key) and key in state:
                        tensor.data = state[key].to(tensor.device)
                model.name_or_path = origin
                return model.to(self._device or roomy_device(model))
        raise InputError(
            f"{name} is a state dict, so another of the weights must be a language model or a checkpoint of its "
            f"architecture, and {cause}"
        )

    def _configs(self) -> Iterator[tuple[str, dict[str, Any]]]:
        from transformers import AutoConfig

        for model in map(unwrap, self._models):
            if hasattr(model, "config"):
                yield _name_of(model), json.loads(model.config.to_json_string(use_diff=False))
        for name in self.names:
            with contextlib.suppress(OSError, ValueError):
                config = AutoConfig.from_pretrained(name, trust_remote_code=False)
                yield name, json.loads(config.to_json_string(use_diff=False))


def checkpoints_in(folder: Path) -> list[Path]:
    """The checkpoints and adapters at any depth, from the folder itself down. Unfinished ones are hidden."""
    found = [folder] if _is_checkpoint(folder) else []
    for root, folders, _ in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += filter(_is_checkpoint, (Path(root, name) for name in folders))
    return found


def _is_checkpoint(folder: Path) -> bool:
    return (folder / "config.json").is_file() or is_adapter_folder(folder)


def _as_list(weights: Any) -> list[Any]:
    if isinstance(weights, str | os.PathLike):
        return [weights]
    if not isinstance(weights, Iterable) or isinstance(weights, nn.Module):
        raise InputError(_FORMS)
    return list(weights)


def _expand(item: Any, number: int) -> tuple[list[Any], bool]:
    """The sources that it stands for, and whether it is a folder with checkpoints below it."""
    if not isinstance(item, str | os.PathLike):
        if callable(item) or _is_state_dict(item):
            return [item], False
        raise InputError(
            f"weights[{number}]: expected a model, a state dict, a checkpoint or a function that loads a model, "
            f"got {type(item).__name__}"
        )
    name = os.path.expanduser(os.fspath(item))
    if name and os.path.isdir(name):
        if not (found := checkpoints_in(Path(name))):
            raise InputError(f"{name!r} is no checkpoint, and has none in it")
        return list(map(str, found)), found != [Path(name)]
    if isinstance(item, os.PathLike) or name.startswith((".", os.sep)) or os.path.exists(name) or not name:
        raise InputError(f"there is no checkpoint folder at {name!r}")
    return [name], False


def _is_state_dict(source: Any) -> bool:
    if not isinstance(source, Mapping) or not source or not all(isinstance(key, str) for key in source):
        return False
    return all(isinstance(value, Tensor) for value in source.values())


def _name_of(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else getattr(source, "name_or_path", "")


def _same(source: Any) -> Any:
    return source

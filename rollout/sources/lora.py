"""Reads one LoRA adapter, without its base, from a PEFT model or from the folder that PEFT saved it in."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from rollout.errors import WeightsError, one_line
from rollout.models.wrappers import unwrapped_name
from rollout.sources.flat import FlatShards, without_fsdp1
from rollout.sources.unwrap import check_readable, is_fsdp2

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
MERGE_INSTEAD = "sync the merged model, with a bridge that has no `adapter=`"
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_UNSERVED = {
    "use_dora": "DoRA",
    "lora_bias": "lora_bias",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "layer_replication",
    "trainable_token_indices": "trainable_token_indices",
    "target_parameters": "target_parameters, as LoRA on fused experts does",
    "use_qalora": "QALoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
}
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


class Factors(NamedTuple):
    """A layer's weight is its base's plus `scale * up @ down`."""

    down: Tensor
    up: Tensor
    scale: float


Lora = dict[str, Factors]
"""By the name that each layer has in the trainer's model, without wrappers."""


def is_adapter_folder(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and (Path(path).expanduser() / CONFIG_FILE).is_file()


def has_lora(model: object) -> bool:
    return isinstance(model, nn.Module) and any("lora_A" in each._modules for each in model.modules())


class LoraModel:
    """The model's adapter called `name` if it has one, or else its active one. Each `read` sees its present state."""

    def __init__(self, model: nn.Module, name: str, trained_alone: bool = True) -> None:
        """If `trained_alone`, what would not be sent is refused: another trained parameter, or a stacked adapter."""
        self._model, self._name, self._trained_alone = model, name, trained_alone
        self._owner: Any = None
        self._config: Any = None
        self._outline: Any = None

    def read(self) -> Lora:
        """The trainer's own tensors, which may be sharded."""
        self._owner = self._owner or next(
            (m for m in self._model.modules() if "peft_config" in vars(m)), None
        )
        if self._owner is None:
            raise WeightsError(
                f"`adapter=` needs a PEFT model, and this {type(self._model).__name__} has no adapter"
            )
        key = self._choose()
        outline = key, [(name, id(config)) for name, config in self._owner.peft_config.items()]
        if outline != self._outline or self._owner.peft_config[key] is not self._config:
            self._survey(key)  # a walk would be much of a small push's time
            self._outline = outline
        for module in self._sharded:
            module.reshard()
        if self._trained_alone and (name := next((n for n, p in self._others if p.requires_grad), None)):
            raise WeightsError(
                f"{name} is trained too, and is no part of an adapter: freeze it, or {MERGE_INSTEAD}"
            )
        self._check_state(key)
        if self._trained_alone and (others := self.stacked_on()):
            raise WeightsError(
                f"the model runs adapter {key!r} together with {', '.join(map(repr, others))}, and an engine runs "
                f"one alone: make it the only active one with set_adapter, or {MERGE_INSTEAD}"
            )
        resolve = FlatShards(self._model if self._is_fsdp1 else None).resolve
        return {
            name: Factors(resolve(name, down.weight), resolve(name, up.weight), layer.scaling[key])
            for name, layer, down, up in self._layers
        }

    def is_active(self) -> bool:
        """Whether the model's forward pass runs the adapter that was read."""
        key = self._choose()
        return any(key in layer.active_adapters for _, layer, _, _ in self._layers)

    def stacked_on(self) -> list[str]:
        """The other adapters that the forward pass runs together with the one that was read."""
        if not self.is_active():
            return []
        return sorted({name for _, layer in self._tuned for name in layer.active_adapters} - {self._choose()})

    def _check_state(self, key: str) -> None:
        """PEFT keeps it in each layer, and another adapter's layers may be others than this one's."""
        for name, layer in self._tuned:
            if layer.merged:
                raise WeightsError(
                    f"adapter {layer.merged_adapters[0]!r} is merged into {name}: unmerge it first, and reload a "
                    "16-bit base, which unmerging does not restore"
                )
        active = self.is_active()
        for name, layer, _, _ in self._layers:
            if layer.disable_adapters or (active and key not in layer.active_adapters):
                raise WeightsError(f"the model's adapter is disabled in {name}: enable it first")

    def _choose(self) -> str:
        if self._name in self._owner.peft_config:
            return self._name
        active = self._owner.active_adapters
        active = active() if callable(active) else active  # transformers' own has a method
        if len(active) != 1:
            raise WeightsError(
                f"the model has no adapter called {self._name!r}, and {len(active)} are active: "
                "activate one, or give the bridge its name"
            )
        return active[0]

    def _survey(self, key: str) -> None:
        config = self._owner.peft_config[key]
        _check_config(config.to_dict())
        self._layers: list[tuple[str, Any, Any, Any]] = []
        self._sharded: list[Any] = []
        self._tuned: list[tuple[str, Any]] = []
        self._is_fsdp1 = False
        for path, module in self._model.named_modules():
            self._is_fsdp1 |= without_fsdp1(module) is not module
            layer: Any = module
            name = unwrapped_name(f"{path}.").removesuffix(".")
            if is_fsdp2(module):
                self._sharded.append(module)
            if "merged_adapters" in vars(module):
                self._tuned.append((name, module))
            if key in (module._modules.get("modules_to_save") or ()):
                raise _unserved(f"modules_to_save, for {name}")
            if key in (module._modules.get("lora_embedding_A") or ()):
                raise _unserved(f"LoRA on the embedding {name}")
            if key in (module._modules.get("lora_A") or ()):
                if layer.lora_variant.get(key) or not isinstance(without_fsdp1(layer.lora_A[key]), nn.Linear):
                    raise _unserved(
                        f"a variant of LoRA, or LoRA on another layer than a linear one, in {name}"
                    )
                check_readable(name, layer.lora_A[key].weight)
                self._layers.append((name, layer, layer.lora_A[key], layer.lora_B[key]))
        if not self._layers:
            raise WeightsError(f"the model's adapter {key!r} has no LoRA layer")
        self._others = [
            (unwrapped_name(name), parameter)
            for name, parameter in self._model.named_parameters()
            if ".lora_" not in name and ".modules_to_save." not in name
        ]
        self._config = config


class LoraFolder:
    """What `save_pretrained` or a bridge's `snapshot` wrote. Each `read` opens the files anew."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser()

    def config(self) -> dict[str, Any]:
        try:
            config = json.loads((self._path / CONFIG_FILE).read_bytes())
        except (OSError, ValueError) as error:
            raise WeightsError(
                f"{self._path} is no adapter: cannot read {CONFIG_FILE}: {one_line(error)}"
            ) from None
        if not isinstance(config, dict):
            raise WeightsError(f"{self._path / CONFIG_FILE} holds no JSON object")
        return config

    def read(self) -> Lora:
        _check_config(config := self.config())
        try:
            tensors = load_file(self._path / WEIGHTS_FILE)
        except (OSError, SafetensorError) as error:
            raise WeightsError(f"cannot read {self._path / WEIGHTS_FILE}: {one_line(error)}") from None
        pairs: dict[str, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            if (factor := _FACTOR.fullmatch(unwrapped_name(name))) is None:
                raise _unserved(f"{name}, which is no factor of a linear layer")
            pairs.setdefault(factor[1], {})[factor[2]] = tensor
        if not pairs or any(len(pair) < 2 or pair["A"].ndim != 2 for pair in pairs.values()):
            raise WeightsError(f"{self._path / WEIGHTS_FILE} does not have both factors of each layer")
        return {
            name: Factors(p["A"], p["B"], self._scale(config, name, len(p["A"]))) for name, p in pairs.items()
        }

    def _scale(self, config: Mapping[str, Any], layer: str, rank: int) -> float:
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        if not isinstance(alpha := next(own, config.get("lora_alpha")), int | float):
            raise WeightsError(f"{self._path / CONFIG_FILE} has no number for lora_alpha")
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def open_lora(model: object, name: str) -> LoraModel | LoraFolder:
    if isinstance(model, str | os.PathLike):
        return LoraFolder(model)
    if not isinstance(model, nn.Module):
        kind = type(model).__name__
        raise WeightsError(
            f"`adapter=` needs a PEFT model or its folder, since a {kind} lacks the adapter's scaling"
        )
    return LoraModel(model, name)


def _check_config(config: Mapping[str, Any]) -> None:
    if (method := getattr(kind := config.get("peft_type"), "value", kind)) != "LORA":
        raise WeightsError(f"only LoRA can be served as an adapter: its peft_type is {method!r}, not 'LORA'")
    for key, feature in _UNSERVED.items():
        if config.get(key):
            raise _unserved(feature)
    if config.get("bias", "none") != "none":
        raise _unserved("trained biases")
    if str(init := config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        raise _unserved(f"init_lora_weights={init!r}, which changes the base")


def _unserved(feature: str) -> WeightsError:
    return WeightsError(f"engines cannot serve an adapter that uses {feature}: {MERGE_INSTEAD}")

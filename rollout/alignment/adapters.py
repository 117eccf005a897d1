"""The weights of a sample that had an adapter: a base as it was served, with the adapter's factors beside it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rollout.alignment.digests import GivenDigests
from rollout.alignment.reference import Reference, WeightSource, loaded
from rollout.errors import InputError, WeightsError
from rollout.models.layout import FLOATS
from rollout.models.wrappers import BaseLayers, unwrapped_name
from rollout.sources.lora import Lora, LoraFolder, LoraModel, has_lora, is_adapter_folder
from rollout.sources.names import common_key
from rollout.weights.adapter_format import split_digest

Opener = Callable[[WeightSource], contextlib.AbstractContextManager[Reference]]


class BaseAndAdapter(NamedTuple):
    """Weights from two sources."""

    base: WeightSource
    adapter: WeightSource | None
    alone: bool
    """The LoRA that `base` itself has is left out, and not merged."""


VersionWeights = Mapping[int, WeightSource | BaseAndAdapter]


class AdapterWeights:
    """Opens the versions of one adapter's samples, or with `adapter` None those of the base's.

    `claims` has the digest that the samples carry for each version.
    """

    def __init__(
        self,
        weights: VersionWeights,
        adapter: str | None,
        claims: Mapping[int, str],
        digests: GivenDigests,
        served_as: str | None,
    ) -> None:
        self.digests = digests
        self._weights, self._adapter, self._claims = weights, adapter, claims
        self._dtype = getattr(torch, served_as if served_as and served_as in FLOATS else "float32")

    @contextlib.contextmanager
    def open(self, version: int, opener: Opener) -> Iterator[Reference]:
        given = self._weights[version]
        pair = given if isinstance(given, BaseAndAdapter) else None
        source = loaded(given.adapter if isinstance(given, BaseAndAdapter) else given)
        reader = self._reader(source)
        lora = _read(reader, version)
        del given
        if pair is None and isinstance(reader, LoraModel) and lora and reader.is_active():
            with self._own_forward(source, opener) as reference:
                self.digests.add_adapter(version, lora)
                if others := reader.stacked_on():
                    self.digests.give_up(
                        version, f"the model also runs adapter {others[0]!r}, and no engine did"
                    )
                yield reference
            return
        with contextlib.ExitStack() as stack:
            if pair is not None:
                source = loaded(pair.base)
            elif isinstance(reader, LoraFolder):
                source = self._base_of(reader, version)
            if (pair.alone if pair else reader) and isinstance(source, nn.Module):
                stack.enter_context(BaseLayers(source).alone())
            reference = stack.enter_context(opener(source))
            del source, reader  # the reference alone decides how long a loaded model lives
            if self._adapter is not None:
                lora = lora or self._earlier(version)
                self.digests.add_adapter(version, lora)
            elif lora:
                self.digests.give_up(version, "it is an adapter alone, and the engines had merged weights")
            for module, factors in _on_modules(reference, lora or {}):
                stack.enter_context(module.register_forward_hook(self._adding(*factors, module)))
            yield reference

    @contextlib.contextmanager
    def _own_forward(self, model: nn.Module, opener: Opener) -> Iterator[Reference]:
        """Scores through PEFT's own layers, so that whatever a push left out of the forward pass shows."""
        modes = [(module, module.training) for module in model.modules()]
        try:
            with contextlib.ExitStack() as stack:
                with BaseLayers(model).alone():  # the digest and the rounding are the base's
                    reference = stack.enter_context(opener(model))
                for module, _ in modes:
                    module.training = False
                yield reference
        finally:
            for module, training in modes:
                module.training = training

    def _reader(self, source: Any) -> LoraFolder | LoraModel | None:
        if is_adapter_folder(source):
            return LoraFolder(source)
        if self._adapter is not None and has_lora(source):
            return LoraModel(source, self._adapter, trained_alone=False)
        return None

    def _before(self, version: int) -> Iterator[tuple[int, Any]]:
        for earlier in sorted((each for each in self._weights if each < version), reverse=True):
            yield earlier, loaded(self._weights[earlier])

    def _base_of(self, folder: LoraFolder, version: int) -> WeightSource:
        """The latest whole model before an adapter's folder, or else the one that the folder names."""
        whole = (source for _, source in self._before(version) if not is_adapter_folder(source))
        if (base := next(whole, None) or folder.config().get("base_model_name_or_path")) is None:
            raise InputError(f"version {version} is an adapter alone: give its base too, as version 0")
        return base

    def _earlier(self, version: int) -> Lora | None:
        """If `version` pushed the base, the adapter is that of an earlier one. If not, it was given merged."""
        base, adapter = split_digest(claimed := self._claims.get(version, ""))
        if not adapter or split_digest(self.digests.of(version, claimed) or "")[0] != base:
            return None
        for earlier, source in self._before(version):
            with contextlib.suppress(InputError, WeightsError):
                lora = _read(self._reader(source), earlier)
                if lora and self.digests.of_adapter(lora, claimed) == adapter:
                    return lora
        return None

    def _adding(self, down: Tensor, up: Tensor, scale: float, module: nn.Module) -> Callable[..., Tensor]:
        """A hook that adds the adapter's part to a layer's output, with the factors rounded as they were sent."""
        device = next(module.parameters()).device
        down, up = (
            each.detach().to(self._dtype).to(device, torch.float32) for each in (down, up.float() * scale)
        )
        return lambda _, inputs, output: (output + inputs[0].float() @ down.T @ up.T).to(output.dtype)


def _read(reader: LoraFolder | LoraModel | None, version: int) -> Lora | None:
    try:
        return None if reader is None else reader.read()
    except WeightsError as error:
        raise InputError(f"version {version}: {error.cause}") from None


def _on_modules(reference: Reference, lora: Lora) -> Iterator[tuple[nn.Module, tuple[Tensor, Tensor, float]]]:
    modules = {
        common_key(unwrapped_name(f"{name}.weight")): each for name, each in reference.model.named_modules()
    }
    for name, factors in lora.items():
        if (module := modules.get(common_key(f"{name}.weight"))) is None:
            raise InputError(
                f"version {reference.version}: the adapter has a layer {name}, and its base does not"
            )
        yield module, factors

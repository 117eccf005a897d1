"""Checks that the base under a trainer's adapter is the one that the engines serve."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rollout.client.client import service_info
from rollout.controller.committed_base import committed_base
from rollout.errors import InputError, RolloutError, WeightsError, one_line
from rollout.models import checkpoint
from rollout.models.float32 import is_rounding_of, refuse_rounded
from rollout.models.fp8 import SCALE, Fp8
from rollout.models.headers import read_tensors
from rollout.models.layout import FLOATS, Layout, TensorSpec
from rollout.sources import WeightSource
from rollout.sources.lora import LoraFolder
from rollout.sources.lora_base import base_tensors, fingerprint
from rollout.sources.names import held_head
from rollout.sources.quantised import open_source, read_quantised
from rollout.sources.unwrap import Model
from rollout.sources.weight import Named
from rollout.weights.parts import Part, can_describe
from rollout.weights.sender import TrainerWeights, whole_blocks
from rollout.weights.sharding import EngineSharding, Rect
from rollout.weights.table import checksums
from trainer_bridge.ranks import Passes, Ranks
from trainer_bridge.shard_reader import ShardReader

if TYPE_CHECKING:
    from rollout.client.client import RolloutClient

_FLOAT32_NOISE = 1e-6
"""What merging and unmerging an adapter leaves in a float32 tensor, as a share of its largest value."""
_MODEL_ADVICE = (
    "Load the served weights into the trainer, in the engines' dtype or in float32, or sync this base first, by a "
    "bridge without `adapter=` and within PEFT's disable_adapter()"
)
_FOLDER_ADVICE = "Serve that base, or correct base_model_name_or_path in adapter_config.json"


class BaseCheck:
    """Compares a trainer's base with the served one, by the checksums that a sync of it would have.

    Each rank reads its own shards, and does so again only when they or the served version have changed.
    Its methods are collective, and only the first rank needs a client.
    """

    def __init__(
        self, client: RolloutClient | None, ranks: Ranks | None = None, group: dist.ProcessGroup | None = None
    ) -> None:
        self._given_client, self._ranks, self._group = client, ranks or Ranks(None), group
        self._version: int | None = None
        self._served: dict[str, int] = {}
        """The checksums of that version, on the first rank."""
        self._accepted: dict[str, int] = {}
        """The trainer's own when it last passed, for the tensors that cannot be compared with the served ones."""
        self._passed: Any = None

    def check_model(self, model: nn.Module) -> None:
        version = self._ranks.decide(self._follow_service)
        tensors, quantised, state = dict[str, Tensor](), False, None

        def has_changed() -> bool:
            nonlocal tensors, quantised, state
            tensors, quantised = base_tensors(model)
            state = version, fingerprint(tensors)
            return state != self._passed

        if any(self._ranks.gather(has_changed)):
            self._compare(tensors, quantised, "the trainer's base", _MODEL_ADVICE)
            self._passed = state

    def check_folder(self, adapter: LoraFolder) -> None:
        """For one rank alone. A folder only names its base, which says something only of version 0."""
        named = str(adapter.config().get("base_model_name_or_path") or "")
        if self._passed == named or (folder := checkpoint.find_local(named)) is None:
            return
        if (own := self._local_checkpoint()) is not None and folder.samefile(own):
            self._passed = named
            return
        config = folder / "config.json"
        readable = config.is_file() and checkpoint.weight_files(folder)[0].suffix == ".safetensors"
        if not readable or b'"quantization_config"' in config.read_bytes() or self._follow_service() > 0:
            return
        self._compare(folder, False, f"the adapter's base, {named},", _FOLDER_ADVICE)
        self._passed = named

    @property
    def _client(self) -> RolloutClient:
        assert self._given_client is not None
        return self._given_client

    def _follow_service(self) -> int:
        service = service_info(self._client)
        version, manifest = service.controller.coordinator.call(committed_base, self._version)
        if version == self._version:
            return version
        if manifest is None:
            specs = service.model.layout.tensors
            blocks = whole_blocks(specs, read_version_zero(self._client, list(specs)))
            filled = (spec for spec in specs if all(spec.shape))
            served = {spec.name: _checksum(block, spec) for spec, block in zip(filled, blocks, strict=True)}
        else:
            served = dict(zip((spec.name for spec in manifest.specs), manifest.checksums, strict=True))
        self._version, self._served, self._accepted = version, served, {}
        return version

    def _compare(self, base: Model, quantised: bool, subject: str, advice: str) -> None:
        source: WeightSource | None = None

        def describe() -> tuple[Layout, bytes]:
            served = service_info(self._client).model
            return served.layout, served.sharding

        def open_base() -> None:
            nonlocal source
            in_head = held_head(base, layout)
            rest = in_head and (lambda name: not in_head(name))
            source = open_source(base, layout, group=self._group, only=rest)
            try:
                source.check()
            except WeightsError as error:
                raise WeightsError(f"{subject} is not the served one: {error.cause}. {advice}") from None

        layout, encoded = self._ranks.decide(describe)
        if quantised:
            layout = dataclasses.replace(layout, optional=frozenset(spec.name for spec in layout.tensors))
        self._ranks.gather(open_base)
        assert source is not None
        if source.sharded and self._group is None and dist.get_world_size() > 1:
            raise InputError("the model is sharded: pass `group=` and call the bridge on every rank")
        sharding = EngineSharding.decode(encoded)
        found = ShardReader(sharding, {"": source}, self._ranks).run(lambda each: _checksums(each, sharding))
        differing = self._ranks.decide(lambda: self._differing(found))
        specs = [spec for spec in source.specs if spec.name in differing]

        def refuse_unless_rounded(passes: Passes) -> None:
            with passes() as tensors:
                name = self._first_beyond_rounding(specs, (each for each in tensors if each[0] in differing))
            if name is not None:
                raise WeightsError(
                    f"{subject} is not the served one, and an adapter is pushed without it: {name} differs from "
                    f"the service's version {self._version} ({len(specs)} of {len(found)} tensors do). {advice}"
                )

        if differing:
            self._ranks.lead(refuse_unless_rounded, source.tensors, source.sharded)
        self._accepted = found

    def _differing(self, found: dict[str, int]) -> set[str]:
        """A trainer cannot have the bits of a checkpoint that is published in FP8, so there it must only keep still."""
        model, served = service_info(self._client).model, self._served
        if model.published_in_fp8:
            quantised = model.layout.quantised_names
            served = {
                name: each for name, each in served.items() if name.removesuffix(SCALE) not in quantised
            }
        expected = found | self._accepted | served
        return {name for name, checksum in found.items() if checksum != expected[name]}

    def _first_beyond_rounding(self, specs: list[TensorSpec], tensors: Named) -> str | None:
        """A rounded copy of the checkpoint counts as quantised. Telling needs the checkpoint's own values."""
        hashes = service_info(self._client).model.rounded_hashes
        stored = self._stored_values(specs)
        for name, tensor in tensors:
            if name in hashes:
                refuse_rounded(name, tensor, hashes)
                return name
            if (exact := stored(name)) is None:
                return name
            noise = _FLOAT32_NOISE * exact.abs().max()
            if not is_rounding_of(tensor, exact) and not (tensor.cpu().float() - exact).abs().max() <= noise:
                return name
        return None

    def _local_checkpoint(self) -> Path | None:
        service = service_info(self._client)
        folder = checkpoint.find_local(service.launch.config.model)
        return folder if folder and checkpoint.fingerprint(folder) == service.model.fingerprint else None

    def _stored_values(self, specs: Collection[TensorSpec]) -> Callable[[str], Tensor | None]:
        """Gives each of these in turn, if the checkpoint is what is served and this machine has it."""
        if self._version or (folder := self._local_checkpoint()) is None:
            return lambda _: None
        plain = {
            spec.name: spec._replace(dtype="float32")
            for spec in specs
            if spec.dtype in FLOATS and not spec.name.endswith(SCALE)
        }
        values = read_tensors(str(folder), list(plain.values()))
        return lambda name: next(values)[1] if name in plain else None


def read_version_zero(client: RolloutClient, specs: list[TensorSpec]) -> Named:
    """These tensors of the service's checkpoint, as its engines loaded them."""
    service = service_info(client)
    try:
        folder = checkpoint.locate_policy(config := service.launch.config)
    except RolloutError as error:
        raise InputError(f"{specs[0].name} is needed from version 0: {one_line(error)}") from None
    if checkpoint.fingerprint(folder) != service.model.fingerprint:
        raise InputError(f"{specs[0].name} is needed from version 0, which {folder} no longer holds")
    scheme, stored = service.model.layout.fp8, Fp8.of_config(checkpoint.read_config(config))
    return read_tensors(str(folder), specs) if stored or not scheme else read_quantised(folder, specs, scheme)


def _checksums(weights: TrainerWeights, sharding: EngineSharding) -> dict[str, int]:
    """Each tensor's, from those of its shards. A shard that several ranks hold counts once."""

    def of_own_shards() -> dict[tuple[int, Rect], int]:
        own = weights.source_slices[weights.rank_group.rank]
        with weights.open_pass() as blocks:
            return {
                (tensor, rect): _checksum(block, sharding.specs[tensor], rect.row, rect.col)
                for (tensor, rect), block in zip(own, blocks, strict=True)
            }

    shards = {key: each for rank in weights.rank_group.gather(of_own_shards) for key, each in rank.items()}
    totals = Counter[str]()
    for (tensor, _), checksum in shards.items():
        totals[sharding.specs[tensor].name] += checksum
    return {name: total % 2**64 for name, total in totals.items()}


def _checksum(block: Tensor, spec: TensorSpec, row: int = 0, col: int = 0) -> int:
    block = block.to(getattr(torch, spec.dtype))
    return int(checksums([Part(block if can_describe(block) else block.contiguous(), row, col)])) % 2**64

"""A worker's adapters. All are in host memory, and `lora.max_adapters` of them are in vLLM's slots on the device.

An adapter goes into a slot when a step needs it, and is read back before that step runs. vLLM's own loader would
silently leave out a layer that it has no place for, and would look on disk for an adapter that it had evicted.
"""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollout.engine.worker.adapter_plan import CopyPlan, LoraLayers
from rollout.errors import RolloutError, WeightsError, one_line
from rollout.models.layout import TensorSpec
from rollout.weights import adapter_format, buffers
from rollout.weights.sharding import Corrupt, Sums
from rollout.weights.table import warm_up


@dataclass
class _Adapter:
    """One version of an adapter, in a mapped file that the node's ranks share."""

    name: str
    data: mmap.mmap
    plan: CopyPlan
    sums: Sums
    """Of this rank's parts, taken when the file matched its digest."""
    version: int = 0


class AdapterSlots:
    """One worker's adapters, and their slots on the device.

    `stage` has no effect on what runs. `switch` comes between the same two steps on every rank.
    """

    def __init__(self, runner: Any) -> None:
        self._layers, self._device = LoraLayers(runner), runner.device
        self._node = runner.parallel_config.node_rank
        self._dtype = str(runner.model_config.dtype).removeprefix("torch.")
        self._staged: dict[str, _Adapter] = {}
        self._held: dict[str, _Adapter] = {}
        self._slots: list[_Adapter | None] = [None] * self._layers.slots
        self._names: dict[str, int] = {}
        """The slot of each adapter that has one, with the least recently used first."""
        self._written: list[CopyPlan | None] = [None] * self._layers.slots
        self._versions = self._slot_versions()
        self._layers.before_each_step(self._activate)
        warm_up(buffers.HOST)

    def run(self, step: str, args: Sequence[Any]) -> dict[str, Any]:
        """An error is returned as a value: a call that raised would leave the other ranks' replies unread."""
        try:
            return {"value": getattr(self, step)(*args)}
        except Exception as error:  # noqa: BLE001 - the actor raises it
            return {"error": one_line(error)}

    def adaptable(self, specs: Iterable[TensorSpec]) -> list[str]:
        """The checkpoint's layers that this rank can adapt."""
        found = []
        for name, shape, _ in specs:
            if (
                len(shape) == 2
                and name.endswith(".weight")
                and self._layers.find(layer := name.removesuffix(".weight"))
            ):
                header = adapter_format.Header(
                    self._dtype, (adapter_format.Layer(layer, 1, shape[1], shape[0]),)
                )
                with contextlib.suppress(WeightsError, ValueError, RuntimeError):
                    CopyPlan(header.encode(), self._layers)
                    found.append(layer)
        return found

    def stage(self, name: str, key: str, digest: str, paths: Sequence[str]) -> None:
        """`paths` has a file on each node."""
        with open(paths[self._node], "rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        adapter_format.require_digest(data, digest)
        head = adapter_format.head_of(data)
        known = (
            each.plan for each in (*self._held.values(), *self._staged.values()) if each.plan.head == head
        )
        plan = next(known, None) or CopyPlan(head, self._layers)
        self._staged[key] = _Adapter(
            name, data, plan, plan.checksums(torch.frombuffer(data, dtype=torch.uint8))
        )

    def require_staged(self, key: str) -> None:
        if key not in self._staged:
            raise RolloutError("it no longer holds the pushed adapter")

    def switch(self, key: str, version: int) -> None:
        """Run every later step with what was staged."""
        adapter, keys = self._staged[key], list(self._staged)
        for earlier in keys[: keys.index(key) + 1]:
            if self._staged[earlier].name == adapter.name:
                del self._staged[earlier]
        adapter.version, self._held[adapter.name] = version, adapter

    def remove(self, name: str) -> None:
        """Its file is unmapped with the last reference to it. Its slot goes to the next adapter that needs one."""
        self._held.pop(name, None)
        self._staged = {key: each for key, each in self._staged.items() if each.name != name}
        self._slots = [None if each is None or each.name == name else each for each in self._slots]

    def export(self, name: str) -> bytes:
        return bytes(self._held[name].data) if self._layers.is_first_rank else b""

    def forget_slots(self) -> None:
        """The slots' memory has been away, so each adapter is loaded and read back again."""
        self._slots, self._written = [None] * len(self._slots), [None] * len(self._slots)

    def versions_at(self, positions: Tensor) -> Tensor:
        """For the `InputRecorder`: the version in the slot that the kernels used for each of these tokens, or 0 for
        none.
        """
        return self._versions[self._layers.slot_of_each_token()[positions]]

    def _activate(self, wanted: dict[str, int]) -> None:
        """Give a slot to each adapter of the coming step. `wanted` has vLLM's number for each."""
        for name in wanted.keys() & self._names.keys():
            self._names[name] = self._names.pop(name)
        for name, number in wanted.items():
            if name not in self._names:
                full = len(self._names) == len(self._slots)
                idle = (other for other in self._names if other not in wanted)
                self._names[name] = self._names.pop(next(idle)) if full else len(self._names)
                self._layers.assign(self._names[name], number)
            if self._slots[self._names[name]] is not self._held[name]:
                self._load(self._names[name], self._held[name])

    def _load(self, slot: int, adapter: _Adapter) -> None:
        self._slots[slot] = None
        if self._written[slot] is not adapter.plan:  # or else it overwrites all that is there
            self._layers.clear(slot)
        self._written[slot] = None
        if layer := adapter.plan.load(torch.frombuffer(adapter.data, dtype=torch.uint8), adapter.sums, slot):
            raise Corrupt(
                f"adapter {adapter.name!r} failed read-back: its slot does not hold what {layer} was sent"
            )
        self._slots[slot], self._written[slot] = adapter, adapter.plan
        self._versions = self._slot_versions()

    def _slot_versions(self) -> Tensor:
        """The last entry is for slot -1, which vLLM gives to the base's tokens."""
        versions = [0 if adapter is None else adapter.version for adapter in self._slots]
        return torch.tensor([*versions, 0], dtype=torch.int32, device=self._device)

"""Learns from vLLM, once, which part of each checkpoint tensor this rank needs, and where it lands in the model.

`load_weights` resolves every name anew on each call, and takes whole tensors. With the plan a load is one copy.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.model_loader.reload import finish_reload, plan_loads, start_reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded, reloads_directly

from rollout.models.fp8 import DTYPE, SCALE
from rollout.models.layout import DRAFT_PREFIX, TensorSpec
from rollout.sync.checksum import Part, checksums
from rollout.sync.geometry import Box, blocks_of, extent, whole
from rollout.sync.placement import Placement
from rollout.sync.read_watch import ReadWatch, address

log = logging.getLogger(__name__)


class LoadPlan:
    """Making one rehearses an update that writes nothing, to see which tensors vLLM then lays out anew.

    `live` has the others, whose bytes in the model are the checkpoint's. A push writes those in place, a delta
    patches them, and a peer can be given them.
    """

    def __init__(self, model: torch.nn.Module, specs: Sequence[TensorSpec]) -> None:
        self._model = model
        self._specs = {spec.name: spec for spec in specs}
        self._dests: dict[str, list[tuple[Box, Tensor]]] = {}
        """A name that is missing here goes through `load_weights`."""
        self._parameters: set[str] = set()
        self.writes: dict[str, Sequence[Any]] = {}
        """vLLM's `Write`s of each tensor that it could trace: a box, and the parameter that the box goes into."""
        self.live: dict[str, list[Tensor]] = {}
        self.spoiled = False
        """The rehearsal may have changed the model, so the checkpoint must be loaded again."""
        self.runs_as_loaded = False
        """Every tensor is live, and vLLM derives nothing from any. So writing them needs no post-load processing."""

    @torch.no_grad()
    def rehearse(self, model_config: Any, device: torch.device) -> None:
        model = self._model
        if not reloads_directly(model):
            return
        layouts = {tensor: _layout(tensor) for tensor in _tensors(model)}
        start_reload(model)
        self.trace()
        unsafe = {
            address(t) for t in layouts if _layout(t) != layouts[t] or getattr(t, "fill_on_reload", False)
        }
        views = {name: found for name in self._dests if (found := self._views(name, unsafe)) is not None}
        scrambled = [_scramble_if_constant(view) for each in views.values() for view in each]
        before = self._measure(views)
        for name, _ in itertools.chain(model.named_parameters(remove_duplicate=False), model.named_buffers()):
            mark_loaded(model, name)
        watch = ReadWatch({address(view) for each in views.values() for view in each})
        with torch.compiler.set_stance("force_eager"), watch:  # compiled code would show it fake tensors
            finish_reload(model, model_config, device)

        addresses = set(map(address, _tensors(model)))  # post-load processing may give a weight new memory
        moved = [
            n for n, dests in self._dests.items() if any(address(dest) not in addresses for _, dest in dests)
        ]
        for name in moved:
            del self._dests[name]
        after = self._measure(views)
        self.live = {
            name: views[name] for name in self._dests if name in views and before[name] == after[name]
        }
        all_live = all(name in self.live or name.startswith(DRAFT_PREFIX) for name in self._specs)
        self.spoiled = any(scrambled) or not all_live
        # A quantised kernel's extension may read a weight unseen.
        self.runs_as_loaded = all_live and not watch.reads and model_config.quantization is None
        log.debug("post-load processing reads the weights with %s", sorted(watch.reads))

    def wanted(self) -> dict[str, list[Box]]:
        return {
            name: list(dict(self._dests[name])) if name in self._dests else [whole(spec.shape)]
            for name, spec in self._specs.items()
        }

    def misquantised(self) -> str | None:
        """A tensor that is FP8 in the checkpoint or in the model, and not in both. vLLM would cast it silently."""
        for name, dests in self._dests.items():
            if any(
                (dest.dtype == torch.float8_e4m3fn) != (self._specs[name].dtype == DTYPE) for _, dest in dests
            ):
                return name
        unset = (n for n, p in self._model.named_parameters() if n.endswith(SCALE) and (p.float() < 0).any())
        return next(unset, None)

    def unplanned(self) -> list[str]:
        return [name for name in self._specs if name not in self._dests]

    def live_for(self, boxes: Sequence[Sequence[Box]]) -> dict[str, list[Tensor]]:
        """Those of `live` for which the rank gets just the boxes that it wanted."""
        given, wanted = dict(zip(self._specs, map(list, boxes), strict=True)), self.wanted()
        return {name: views for name, views in self.live.items() if given[name] == wanted[name]}

    def from_mirror(self, placement: Placement, tensors: Sequence[int]) -> Iterator[tuple[str, Tensor]]:
        """Copy these mirrored tensors into the model where the plan can, and yield the rest for `load_weights`."""
        for index in tensors:
            name = placement.shares.specs[index].name
            if name not in self._dests:
                yield name, placement.homes[index][0].clone()  # a loader may write to what it is given
                continue
            for box, dest in self._dests[name]:
                dest.copy_(placement.piece(index, box).reshape(dest.shape))

    def mark_loaded(self) -> None:
        """vLLM refuses an update that it has not seen load every parameter."""
        for name in self._parameters:
            mark_loaded(self._model, name)

    def trace(self) -> None:
        """Ask vLLM where each tensor lands. Call it within an update."""
        specs = [spec for spec in self._specs.values() if not spec.name.startswith(DRAFT_PREFIX)]
        try:
            plan = plan_loads(
                self._model, [ParamMeta(n, getattr(torch, dtype), shape) for n, shape, dtype in specs]
            )
        except Exception as error:  # noqa: BLE001 - `load_weights` works for any model
            log.warning("Each rank will be sent whole tensors, and load them without a plan: %s", error)
            return
        for name, entry in plan.entries.items():
            if (dests := plan.get_dest(name)) is not None:
                self._dests[name], self.writes[name] = dests, entry.writes
                self._parameters.update(".".join(filter(None, [w.module, w.tensor])) for w in entry.writes)

    def _views(self, name: str, unsafe: set[int]) -> list[Tensor] | None:
        """Each destination in the shape of its box, if that needs no copy and no cast."""
        spec, dests, views = self._specs[name], self._dests[name], []
        for box, dest in dests:
            if dest.dtype != getattr(torch, spec.dtype) or address(dest) in unsafe:
                return None
            views.append(dest.reshape(extent(box)))
            for block in blocks_of(views[-1], box, spec.shape):
                if address(block) != address(dest) or (block.stride(1) != 1 and block.shape[1] > 1):
                    return None
        return views if len(dict(dests)) == len(dests) else None

    def _measure(self, views: dict[str, list[Tensor]]) -> dict[str, list[int]]:
        sums = {}
        for name in views.keys() & self._dests.keys():
            pairs = zip(self._dests[name], views[name], strict=True)
            blocks = (
                block for (box, _), view in pairs for block in blocks_of(view, box, self._specs[name].shape)
            )
            sums[name] = checksums([Part(block, 0, 0) for block in blocks]).tolist()
        return sums


def _scramble_if_constant(view: Tensor) -> bool:
    """A tensor of one value, such as one that starts at zero, would look the same in any layout."""
    if view.numel() < 2 or view.element_size() < 2 or not view.is_floating_point():
        return False
    if constant := bool(torch.eq(*view.aminmax())):
        view.uniform_(0.5, 1.5, generator=torch.Generator(view.device).manual_seed(view.data_ptr()))
    return constant


def _tensors(model: torch.nn.Module) -> Iterator[Tensor]:
    return (tensor for tensor in itertools.chain(model.parameters(), model.buffers()) if not tensor.is_meta)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.storage_offset()

"""Learns from vLLM, once, which part of each checkpoint tensor this rank needs, and where it lands in the model.

`load_weights` resolves every name anew on each call, and takes whole tensors. With the plan a load is one copy.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_leaves
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.model_loader.reload import finish_reload, plan_loads, start_reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded, reloads_directly

from rollout.engine import vllm_patches
from rollout.models.fp8 import DTYPE, SCALE
from rollout.models.layout import DRAFT_PREFIX, TensorSpec
from rollout.weights.parts import can_describe
from rollout.weights.placement import Placement, parts_of
from rollout.weights.sharding import Box, blocks_of, extent, slices, whole
from rollout.weights.table import checksums

log = logging.getLogger(__name__)

_HARMLESS = {
    *(f"torch.Tensor.{name}.__get__" for name in ("shape", "ndim", "dtype", "device", "is_meta", "is_cuda")),
    *(f"torch.Tensor.{name}" for name in ("size", "stride", "dim", "numel", "element_size", "is_contiguous")),
}


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class ReadWatch(TorchFunctionMode):
    """Any use of a tensor in these storages counts as a read, unless it asks only for a shape, dtype or device.

    So taking a view or a pointer counts, which is how Triton and NumPy get at the values.
    """

    def __init__(self, storages: Collection[int]) -> None:
        super().__init__()
        self.reads: set[str] = set()
        self._storages = storages

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        watched = any(each.layout == torch.strided and address(each) in self._storages for each in tensors)
        if watched and (name := resolve_name(func) or str(func)) not in _HARMLESS:
            self.reads.add(name)
        return func(*args, **(kwargs or {}))


class LoadPlan:
    """Making one rehearses an update that writes nothing, to see which tensors vLLM then lays out anew.

    `live` has the others, whose bytes in the model are the checkpoint's. A push writes those in place, a delta
    patches them, and a peer can be given them. Experts count among those even if vLLM interleaves their rows: a push
    writes them where the kernel reads them, and `keeping_layout` stops vLLM from interleaving them again.
    """

    def __init__(self, model: Any, specs: Sequence[TensorSpec]) -> None:
        self._model = model
        self._specs = {spec.name: spec for spec in specs}
        self._dests: dict[str, list[tuple[Box, Tensor]]] = {}
        """A name that is missing here goes through `load_weights`."""
        self._parameters: set[str] = set()
        self.writes: dict[str, Sequence[Any]] = {}
        """vLLM's `Write`s of each tensor that it could trace: a box, and the parameter that the box goes into."""
        self.live: dict[str, list[Tensor]] = {}
        self.interleaved: dict[str, Tensor] = {}
        """For each of `live` that is not where its view is, the parameter that `parts_of` needs."""
        self._experts: dict[Any, list[str]] = {}
        """The modules of those parameters, and every tensor that goes into each."""
        self.spoiled = False
        """The rehearsal may have changed the model, so the checkpoint must be loaded again."""
        self.runs_as_loaded = False
        """Every tensor is live, and vLLM derives nothing from any. So writing them needs no post-load processing."""

    @torch.no_grad()
    def rehearse(self, model_config: Any, device: torch.device) -> None:
        if not reloads_directly(self._model):
            return
        self._experts = {module: [] for module in self._model.modules() if _may_interleave(module)}
        self._rehearse_update(model_config, device, first=True)
        if self._experts:  # again, as a push will do it
            self._rehearse_update(model_config, device, first=False)

    def _rehearse_update(self, model_config: Any, device: torch.device, first: bool) -> None:
        model = self._model
        layouts = {tensor: _layout(tensor) for tensor in _tensors(model)}
        with self.keeping_layout():
            start_reload(model)
            unsafe = {
                address(t) for t in layouts if _layout(t) != layouts[t] or getattr(t, "fill_on_reload", False)
            }
        if first:
            self.trace()
            unsafe |= {address(module.w13_weight) for module in self._assume_interleaved()}
        views = {name: found for name in self._dests if (found := self._views(name, unsafe)) is not None}
        scrambled = [_scramble_if_constant(view) for each in views.values() for view in each]
        before = self._measure(views, {} if first else self.interleaved)
        for name, _ in itertools.chain(model.named_parameters(remove_duplicate=False), model.named_buffers()):
            mark_loaded(model, name)
        watch = ReadWatch({address(view) for each in views.values() for view in each})
        # Compiled code would show the watch fake tensors.
        with (
            contextlib.nullcontext() if first else self.keeping_layout(),
            torch.compiler.set_stance("force_eager"),
            watch,
        ):
            finish_reload(model, model_config, device)

        addresses = set(map(address, _tensors(model)))  # post-load processing may give a weight new memory
        moved = [
            n for n, dests in self._dests.items() if any(address(dest) not in addresses for _, dest in dests)
        ]
        for name in moved:
            del self._dests[name]
        after = self._measure(views, self.interleaved)
        same = {name for name in after if before[name] == after[name]}
        self.live = {
            name: views[name] for name in self._dests if name in same and (first or name in self.live)
        }
        self.spoiled |= any(scrambled) or bool(self._experts) or not self._all_live()
        # A quantised kernel's extension may read a weight unseen.
        self.runs_as_loaded = self._all_live() and not watch.reads and model_config.quantization is None
        self._settle()
        log.debug("post-load processing reads the weights with %s", sorted(watch.reads))

    def accept(self, boxes: Sequence[Sequence[Box]]) -> None:
        """Keep in `live` only the tensors of which the rank gets just the boxes that it wanted."""
        given, wanted = dict(zip(self._specs, map(list, boxes), strict=True)), self.wanted()
        self.live = {name: views for name, views in self.live.items() if given[name] == wanted[name]}
        self._settle()

    @contextlib.contextmanager
    def keeping_layout(self) -> Iterator[None]:
        """Within it, a reload neither clears nor rearranges the interleaved experts.

        Once their kernel is set up, that is all that `UnquantizedFusedMoEMethod` does after a load.
        """
        with contextlib.ExitStack() as stack:
            for module in self._experts:
                stack.enter_context(vllm_patches.PROCESS_EXPERTS.applied(_leave, module.quant_method))
                for weight in module.parameters(recurse=False):
                    if getattr(weight, "fill_on_reload", False):  # its padding is still zero
                        stack.enter_context(mock.patch.object(weight, "fill_on_reload", False))
            yield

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

    def from_host_copy(self, placement: Placement, tensors: Sequence[int]) -> Iterator[tuple[str, Tensor]]:
        """Copy these tensors from the host copy into the model where the plan can, and yield the rest for
        `load_weights`.
        """
        for index in tensors:
            name = placement.sharding.specs[index].name
            if name not in self._dests:
                yield (
                    name,
                    placement.piece(index, whole(self._specs[name].shape)).clone(),
                )  # a loader may write to it
                continue
            for box, dest in self._dests[name]:
                dest.copy_(placement.piece(index, box).reshape(dest.shape), non_blocking=True)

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
                cut = [
                    each
                    for pair in zip(entry.writes, dests, strict=True)
                    for each in self._as_matrices(*pair)
                ]
                self._dests[name] = [(write.src, dest) for write, dest in cut]
                self.writes[name] = [write for write, _ in cut]
                self._parameters.update(".".join(filter(None, [w.module, w.tensor])) for w in entry.writes)

    def _as_matrices(self, write: Any, dest: tuple[Box, Tensor]) -> list[tuple[Any, Tensor]]:
        """Cut a write of many experts into one for each projection, if vLLM transposes or interleaves them."""
        (box, view), module = dest, self._model.get_submodule(write.module)
        interleaved = write.tensor == "w13_weight" and module in self._experts
        if len(box) != 3 or view.shape != extent(box) or (view.stride(2) == 1 and not interleaved):
            return [(write, view)]
        steps = [1, *view.shape[1:]]
        if interleaved:
            dim = 1 if view.stride(2) == 1 else 2
            steps[dim] = min(steps[dim], module.w13_weight.shape[1] // 2)
        cuts = (
            [(at, min(at + step, size)) for at in range(0, size, step)]
            for size, step in zip(view.shape, steps, strict=True)
        )
        found = []
        for inner in itertools.product(*cuts):
            src = tuple(
                (first + start, first + stop) for (first, _), (start, stop) in zip(box, inner, strict=True)
            )
            found.append((dataclasses.replace(write, src=src), view[slices(inner)]))
        return found

    def _assume_interleaved(self) -> list[Any]:
        """Until the rehearsal shows otherwise. Returns the modules into which `load_weights` may write too."""
        planned: defaultdict[torch.nn.Module, int] = defaultdict(int)
        for name, writes in self.writes.items():
            for write, (_, dest) in zip(writes, self._dests[name], strict=True):
                if (module := self._model.get_submodule(write.module)) in self._experts:
                    self._experts[module].append(name)
                    if write.tensor == "w13_weight":
                        self.interleaved[name] = module.w13_weight.data
                        planned[module] += dest.numel()
        return [module for module in self._experts if planned[module] != _unpadded_size(module)]

    def _settle(self) -> None:
        """A module keeps its layout only if no tensor of it comes from the host copy, which has the checkpoint's."""
        for module, names in list(self._experts.items()):
            if not names or not self.live.keys() >= set(names):
                del self._experts[module]
                self.runs_as_loaded = False
                for name in names:
                    self.live.pop(name, None)
                    self.interleaved.pop(name, None)

    def _all_live(self) -> bool:
        return all(name in self.live or name.startswith(DRAFT_PREFIX) for name in self._specs)

    def _views(self, name: str, unsafe: set[int]) -> list[Tensor] | None:
        """Each destination in the shape of its box, if that needs no copy and no cast."""
        spec, dests, views = self._specs[name], self._dests[name], []
        for box, dest in dests:
            if dest.dtype != getattr(torch, spec.dtype) or address(dest) in unsafe:
                return None
            views.append(dest.reshape(extent(box)))
            for block in blocks_of(views[-1], box, spec.shape):
                if address(block) != address(dest) or not can_describe(block):
                    return None
                if name in self.interleaved and not _is_one_projection(block, self.interleaved[name]):
                    return None
        return views if len(dict(dests)) == len(dests) else None

    def _measure(
        self, views: dict[str, list[Tensor]], interleaved: Mapping[str, Tensor]
    ) -> dict[str, list[int]]:
        parts = {
            name: [
                part
                for (box, _), view in zip(self._dests[name], views[name], strict=True)
                for part in parts_of(view, box, self._specs[name].shape, interleaved.get(name))
            ]
            for name in views.keys() & self._dests.keys()
        }
        sums = iter(checksums(list(itertools.chain(*parts.values()))).tolist())
        return {name: list(itertools.islice(sums, len(each))) for name, each in parts.items()}


def _may_interleave(module: Any) -> bool:
    """Whether it has gated experts that are not quantised, and runs them with the CuTe DSL kernel."""
    backend = getattr(getattr(module, "quant_method", None), "unquantized_backend", None)
    return backend is UnquantizedMoeBackend.FLASHINFER_CUTEDSL and module.moe_config.is_act_and_mul


def _is_one_projection(block: Tensor, experts: Tensor) -> bool:
    _, rows, width = experts.shape
    start, last = (
        int(block.storage_offset() - experts.storage_offset()),
        np.dot(np.array(block.shape) - 1, block.stride()),
    )
    half = rows // 2 * width
    return (
        address(block) == address(experts) and start % half == 0 and last < half and width in block.stride()
    )


def _unpadded_size(module: Any) -> int:
    experts, _, width = module.w13_weight.shape
    return experts * 2 * module.moe_config.intermediate_size_per_partition_unpadded * width


def _leave(layer: torch.nn.Module) -> None:
    """Takes the place of post-load processing."""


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

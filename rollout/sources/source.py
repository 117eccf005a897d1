"""The pipeline from a trainer's model to a push: unwrap, gather, merge, transform, rename, tie."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.errors import WeightsError, one_line
from rollout.models.layout import Layout, TensorSpec, spec_of
from rollout.sources.adapters import refuse_adapter_keys
from rollout.sources.flat import FlatShard
from rollout.sources.lockstep import Lockstep, widest_mesh
from rollout.sources.names import Names
from rollout.sources.rounding import RoundingMeter
from rollout.sources.shards import NoView, Shard, find_shards, local_views
from rollout.sources.unwrap import Model, is_dtensor, list_weights, open_model
from rollout.sources.weight import Named, Weight
from rollout.weights.sharding import Box

Order = Callable[[str], float]
"""Gives the key by which a tensor of the layout is sorted."""
Transform = Callable[[Named], Iterable[tuple[str, Tensor]]]
"""Turns a trainer's own layout into the checkpoint's.

It takes `(name, full tensor)` pairs in the model's order, with wrappers gone from the names and LoRA
merged, and yields `(checkpoint name, tensor)` pairs in any order. It may rename, split, join and drop.
Tensors come one at a time, so memory stays bounded if it holds only those that it still needs.

It runs several times a sync, on every rank of a sharded trainer, and must give the same names and shapes
each time. It must not write into a tensor that it was given or has yielded, nor communicate. The check
runs it on meta tensors; if that fails, on the real ones, or on zeros where those are sharded.
"""


class WeightSource:
    """Reads a trainer's model as the tensors of `layout`.

    It reads the model afresh at each `check` and each pass, and never writes to it.

    Example:
        source = WeightSource(model, layout)
        source.check()
        shapes = {name: tensor.shape for name, tensor in source.tensors()}
    """

    def __init__(
        self,
        model: Model,
        layout: Layout,
        *,
        transform: Transform | None = None,
        group: dist.ProcessGroup | None = None,
        only: Callable[[str], bool] | None = None,
    ) -> None:
        """`only` picks the model's tensors that are for this layout, by name."""
        self._only = only
        self._model = open_model(model, layout, transformed=transform is not None)
        self._layout, self._transform, self._group = layout, transform, group
        self._names = Names(layout)
        self.rounding = RoundingMeter(layout, self._names)
        self._offered: list[TensorSpec] = []
        self._specs: tuple[TensorSpec, ...] = ()
        self._mesh: Any = None
        self._outline: list[Any] = []
        self._shards: list[Shard] = []
        self.revision = 0
        """Rises whenever a check finds other names, shapes, dtypes or sharding than the last one did."""
        self.only_views = False
        """Whether a pass computes, gathers and reads nothing, as of the last check."""

    def check(self) -> None:
        """Refuse wrong names, shapes and dtypes with a `WeightsError`. Does not communicate."""
        specs, self._specs = self._specs, ()
        weights = self._weights()
        self._device = _device_of(weights)
        if specs and self._transform is None and _outline(weights) == self._outline:
            self._specs = specs
            return
        self._outline, self.revision = _outline(weights), self.revision + 1
        self._mesh = widest_mesh(piece for weight in weights for piece in weight.pieces)
        plain = (
            all(type(weight) is Weight and not weight.updates for weight in weights)
            and self._transform is None
        )
        self._plain, self.only_views = plain, plain and self._mesh is None
        offered = self._rehearse(weights)
        wanted = {spec.name: spec for spec in self._layout.tensors}
        refuse_adapter_keys(spec.name for spec in offered if spec.name not in wanted)
        self._layout.check(offered)
        # A tied tensor is sent once, at the position of the last of its names.
        backwards = dict.fromkeys(self._shared(spec.name) for spec in reversed(offered))
        self._offered, self._specs = offered, tuple(wanted[name] for name in reversed(backwards))

    @property
    def specs(self) -> Sequence[TensorSpec]:
        """The layout's specs, in the order in which `tensors` yields them."""
        if not self._specs:
            self.check()
        return self._specs

    @property
    def offered(self) -> Sequence[TensorSpec]:
        """The tensors in the trainer's own dtypes, as of the last check."""
        return self._offered

    @property
    def sharded(self) -> bool:
        """Whether the model had sharded tensors at the last check. Only then must every rank run each pass."""
        return bool(self.specs) and self._mesh is not None

    @property
    def device(self) -> torch.device:
        """The device of the full tensors. If the model spans several, it is that of the largest tensor."""
        if not self._specs:
            self.check()
        return self._device

    def find_shards(self, leads: bool, order: Order = lambda _: 0) -> list[tuple[str, Box]]:
        """The boxes of the layout's tensors that this rank holds. Raises `NoView` if they must be gathered."""
        if not self._plain:
            raise NoView("they are transformed, merged or read from a folder")
        weights = self._weights()
        metas = {
            weight.name: torch.empty(weight.base.shape, dtype=weight.dtype, device="meta")
            for weight in weights
        }
        converted = self._converted(weights, lambda weight: metas[weight.name])
        self._shards = find_shards(
            [weight.base for weight in weights], list(metas.values()), converted, leads
        )
        self._shards.sort(key=lambda shard: order(self._shared(shard.name)))
        boxes = Counter((self._shared(shard.name), shard.box) for shard in self._shards)
        names = Counter(self._shared(spec.name) for spec in self._offered)
        if any(count != names[name] for (name, _), count in boxes.items()):
            raise NoView("two tied weights are sharded in different ways")
        return list(boxes)

    def confer(self, gather: Callable[[Callable[[], Any]], list[Any]]) -> None:
        """Before each sync's `shards`, learn what is needed from the other ranks. `gather` runs a call on them all."""

    def shards(self) -> Iterator[tuple[str, Box, Tensor]]:
        """One pass over the boxes of `find_shards`, as views of this rank's own tensors. It does not communicate."""
        weights = self._weights()
        if _outline(weights) != self._outline:
            raise WeightsError("the model changed after its check")
        local = [local_views(weight.base) for weight in weights]
        seen: dict[tuple[str, Box], tuple[str, Tensor]] = {}
        for shard in self._shards:
            name, view = self._shared(shard.name), shard.view(local[shard.weight][shard.held])
            if (name, shard.box) in seen:
                _check_tie((shard.name, view), seen[name, shard.box])
            else:
                seen[name, shard.box] = shard.name, view
                yield name, shard.box, view

    def tensors(self) -> Named:
        """One pass: full, detached tensors, not cast, which may be strided views of the trainer's own.

        On a sharded model this is collective: every rank runs it to its end, or to the error that all
        of them raise.
        """
        lockstep = Lockstep(self._mesh if self.sharded else None, self._group)
        return lockstep.hand_out(self._pass(lockstep))

    def tensors_called(self, names: Container[str]) -> Named:
        """Like `tensors`, for a few that at most have another name in the model. After a transform there are none."""
        lockstep = Lockstep(self._mesh if self.sharded else None, self._group)

        def read() -> Named:
            if self._transform is not None:
                return
            for weight in self._weights():
                if (name := self._names.find(weight.name)) and name in names:
                    yield name, weight.build(lockstep.gather(weight.pieces))

        return lockstep.hand_out(read())

    def _shared(self, name: str) -> str:
        return self._layout.ties.get(name, name)

    def _weights(self) -> list[Weight]:
        weights = [
            weight for weight in list_weights(self._model) if not self._only or self._only(weight.name)
        ]
        if not weights:
            raise WeightsError("the model has none of the tensors that are asked for")
        if self._transform is not None:
            return weights
        weights.sort(key=lambda weight: self._names.position(weight.name))
        # A head that is the very parameter of its embedding needs neither gathering nor comparing.
        return [
            weight
            for before, weight in zip([None, *weights], weights, strict=False)
            if before is None or not self._is_alias(weight, before)
        ]

    def _is_alias(self, weight: Weight, of: Weight) -> bool:
        if weight.base is not of.base or weight.updates or of.updates:
            return False
        shared = self._layout.ties.get(self._names.find(weight.name) or "")
        return shared is not None and shared == self._names.find(of.name)

    def _converted(self, weights: list[Weight], read: Callable[[Weight], Tensor]) -> Named:
        tensors: Named = ((weight.name, read(weight)) for weight in weights)
        if self._transform is not None:
            tensors = transformed(self._transform, tensors)
        native = self._transform is None and self._names.as_in_transformers(weights)
        return self._names.conform(tensors, lambda: native)

    def _rehearse(self, weights: list[Weight]) -> list[TensorSpec]:
        def offer(read: Callable[[Weight], Tensor]) -> list[TensorSpec]:
            return [spec_of(name, tensor) for name, tensor in self._converted(weights, read)]

        def zeros(device: torch.device) -> Callable[[Weight], Tensor]:
            return lambda weight: torch.zeros(weight.base.shape, dtype=weight.dtype, device=device)

        try:
            return offer(zeros(torch.device("meta")))
        except WeightsError:  # the transform needs values, or is broken
            if self._mesh is not None:
                return offer(zeros(self._device))
            return offer(lambda weight: weight.build([piece.detach() for piece in weight.pieces]))

    def _pass(self, lockstep: Lockstep) -> Named:
        weights = self._weights()
        self.rounding.reset()
        tensors = self._converted(weights, lambda w: self.rounding.build(w, lockstep.gather(w.pieces)))
        to_come = Counter(self._shared(spec.name) for spec in self._offered)
        held: dict[str, tuple[str, Tensor]] = {}
        for expected, item in zip_longest(self._offered, tensors):
            if item is None or spec_of(*item) != expected:
                got = None if item is None else spec_of(*item)
                raise WeightsError(f"the model changed after its check: {_show(got)} for {_show(expected)}")
            name = self._shared(item[0])
            if name in held:
                _check_tie(item, held.pop(name))
            to_come[name] -= 1
            if to_come[name]:
                held[name] = item
            else:
                yield name, item[1]


def _outline(weights: list[Weight]) -> list[Any]:
    """All that a check depends on."""

    def of(piece: Any) -> tuple[Any, ...]:
        if isinstance(piece, FlatShard):
            return piece.shape, piece.dtype, (piece.device_mesh, piece.offset, len(piece.shard))
        return piece.shape, piece.dtype, (piece.device_mesh, piece.placements) if is_dtensor(piece) else None

    return [(weight.name, type(weight), *map(of, weight.pieces)) for weight in weights]


def _device_of(weights: list[Weight]) -> torch.device:
    largest = max((weight.base for weight in weights), key=torch.numel)
    mesh = widest_mesh([largest])
    return largest.device if mesh is None else torch.empty(0, device=mesh.device_type).device


def transformed(transform: Transform, tensors: Named) -> Named:
    try:
        for name, tensor in transform(tensors):
            if not isinstance(name, str) or not isinstance(tensor, Tensor):
                raise TypeError(f"it yielded ({type(name).__name__}, {type(tensor).__name__})")
            yield name, tensor.detach()
    except WeightsError:
        raise
    except Exception as error:
        raise WeightsError(f"the transform failed: {one_line(error)}") from error


def _check_tie(one: tuple[str, Tensor], other: tuple[str, Tensor]) -> None:
    left, right = one[1], other[1].to(one[1].device)
    if left.dtype != right.dtype:
        left, right = left.float(), right.float()
    if left.is_set_to(right) or torch.equal(left, right):
        return
    # A NaN differs from itself, but is no fault of the tying.
    if not bool(((left == right) | (left.isnan() & right.isnan())).all()):
        raise tie_error(one[0], other[0])


def tie_error(name: str, other: str) -> WeightsError:
    return WeightsError(
        f"{name} differs from {other}, but the engine's model ties them: tie them in the trainer "
        "(with PEFT, set ensure_weight_tying), or serve a checkpoint with tie_word_embeddings off"
    )


def _show(spec: TensorSpec | None) -> str:
    return "nothing" if spec is None else f"{spec.name} ({spec.dtype} {list(spec.shape)})"

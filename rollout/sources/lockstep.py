"""Keeps the ranks of a sharded trainer together through a pass over its weights.

Before each gather, and before they yield tensors, the ranks vote: an all-reduce tells them whether any has
failed. A rank that fails votes at once, and its all-reduce pairs with the others' next one. So all ranks
raise, after yielding the same tensors.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.errors import SyncError, WeightsError, one_line
from rollout.sources.unwrap import is_dtensor, is_sharded
from rollout.sources.weight import Named

# Small tensors are handed out together, so that thousands of experts do not cost a vote each.
_BYTES_PER_VOTE = 16 << 20


def widest_mesh(tensors: Iterable[Tensor]) -> Any:
    """The largest device mesh among the sharded tensors, or None if there are none."""
    meshes = [mesh for tensor in tensors if (mesh := _mesh(tensor)) is not None]
    return max(meshes, key=lambda mesh: mesh.size(), default=None)


def _mesh(tensor: Any) -> Any:
    return tensor.device_mesh if is_sharded(tensor) else None


class Lockstep:
    """Gathers and votes for one pass over the weights. Without a mesh it does not communicate."""

    def __init__(self, mesh: Any, group: dist.ProcessGroup | None) -> None:
        self._mesh = mesh
        self._groups = [] if mesh is None else mesh.get_all_groups() if group is None else [group]
        self._failure: SyncError | None = None

    def gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the full tensors, detached. A tensor that is not sharded is not copied."""
        pieces: list[Any] = [tensor.detach() for tensor in tensors]
        sharded = [index for index, piece in enumerate(pieces) if _mesh(piece) is not None]
        if not sharded:
            return pieces
        for index in sharded:
            if is_dtensor(pieces[index]):  # with CPU offload, shards are not on the mesh's device
                pieces[index] = pieces[index].to(_mesh(pieces[index]).device_type)
        self._vote()
        with self._communicating():
            for index in sharded:
                pieces[index] = pieces[index].full_tensor()
        return pieces

    def hand_out(self, tensors: Named) -> Named:
        """Yields `tensors`, and turns any rank's error into the same `WeightsError` on all."""
        more = True
        while more:
            ready: list[tuple[str, Tensor]] = []
            try:
                more = self._fill(ready, tensors)
            except Exception as error:  # noqa: BLE001 - the vote raises it
                self._vote(error)
            self._vote()
            ready.reverse()
            while ready:
                yield ready.pop()

    def _fill(self, ready: list[tuple[str, Tensor]], tensors: Named) -> bool:
        nbytes = 0
        for name, tensor in tensors:
            ready.append((name, tensor))
            nbytes += tensor.nbytes
            if not self._groups or nbytes >= _BYTES_PER_VOTE:
                return True
        return False

    def _vote(self, error: Exception | None = None) -> None:
        if self._failure is None:
            cause = (
                None if error is None else error.cause if isinstance(error, SyncError) else one_line(error)
            )
            if not self._groups:
                self._failure = None if cause is None else WeightsError(cause)
            elif failures := self._failures(cause):
                rank, cause = min(failures)
                self._failure = WeightsError(cause, peer=f"trainer rank {rank}")
            if self._failure is not None:
                self._failure.__cause__ = error
        if self._failure is not None:
            raise self._failure

    def _failures(self, cause: str | None) -> list[tuple[int, str]]:
        failures = [] if cause is None else [(dist.get_rank(), cause)]
        on_host = all("gloo" in dist.get_backend_config(group) for group in self._groups)
        with self._communicating():
            count = torch.tensor([len(failures)], device="cpu" if on_host else self._mesh.device_type)
            for group in self._groups:
                dist.all_reduce(count, group=group)
            for group in self._groups if count.item() else []:
                gathered: list[Any] = [None] * group.size()
                dist.all_gather_object(gathered, failures, group=group)
                failures = [failure for of_rank in gathered for failure in of_rank]
        return failures

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        """Record a failed collective as the pass's failure, since the group cannot vote after one."""
        try:
            yield
        except RuntimeError as error:
            self._failure = SyncError(one_line(error), "gather", "the trainer's other ranks")
            raise self._failure from error

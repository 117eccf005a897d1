"""Keeps a multi-rank trainer's ranks in step through a sync."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rollout.errors import InputError, RolloutError, SyncError, one_line
from rollout.sources.weight import Named
from rollout.weights.transports.group import close_gloo

T = TypeVar("T")
Passes = Callable[[], contextlib.AbstractContextManager[Named]]
"""Opens one pass over the trainer's whole tensors."""

_PATIENCE = timedelta(hours=2)


@functools.cache
def _side_group(group: dist.ProcessGroup) -> Any:
    """A gloo group in which the other ranks wait for a sync, which may outlast the trainer's NCCL timeout."""
    ranks = dist.get_process_group_ranks(group)
    return dist.new_group(ranks, _PATIENCE, "gloo", use_local_synchronization=True)


class Ranks:
    """Runs work on the first rank or on every rank, and makes all ranks return or raise alike."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if group is not None and dist.get_rank(group) < 0:
            raise InputError("this process is not a member of `group`")
        self.rank, self.size = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        self._group = None if group is None or self.size == 1 else _side_group(group)

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and return all results. If it fails on any, all raise the lowest rank's error."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        ours = self._outcome(work)
        with _communicating():
            dist.all_gather_object(outcomes, ours, self._group)
        if error := next((error for _, error in outcomes if error), None):
            raise error
        return [value for value, _ in outcomes]

    def decide(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank, and return or raise the same on all."""
        return self.lead(lambda _: work())

    def lead(
        self, work: Callable[[Passes], T], tensors: Callable[[], Named] | None = None, sharded: bool = False
    ) -> T:
        """Run `work` on the first rank, and return or raise the same on all.

        If the weights are `sharded`, the other ranks take part in each pass that `work` opens.
        """
        together = sharded and self.size > 1

        @contextlib.contextmanager
        def open_pass() -> Iterator[Named]:
            assert tensors is not None
            if together:
                self._share(None)
            with read_to_end(tensors()) if together else contextlib.nullcontext(tensors()) as stream:
                yield stream

        if self.size == 1:
            return work(open_pass)
        if self.rank == 0:
            ending = self._share(self._outcome(lambda: work(open_pass)))
        else:
            while (ending := self._share(None)) is None:
                assert tensors is not None
                _drain(tensors())
        if ending[1] is not None:
            raise ending[1]
        return ending[0]

    def start_count(self, choice: int, choices: int) -> Future[list[int]]:
        """How many ranks have made each choice. It is quicker than `gather`, and need not be waited for at once."""
        counts, result = torch.zeros(choices, dtype=torch.int32, device="cpu"), Future[list[int]]()
        counts[choice] = 1

        def finish(summed: torch.futures.Future[Any]) -> None:
            try:
                with _communicating():
                    summed.wait()
            except SyncError as error:
                result.set_exception(error)
            else:
                result.set_result(counts.tolist())

        with _communicating():
            dist.all_reduce(counts, group=self._group, async_op=True).get_future().add_done_callback(finish)
        return result

    def abort_trainer_groups(self) -> None:
        """From any thread, end every collective that this process waits in, but for these ranks' own."""
        for group in list(dist.distributed_c10d._world.pg_map):
            if group is not self._group:
                for device in group._device_types:
                    backend = group._get_backend(device)
                    close_gloo(backend) if isinstance(backend, dist.ProcessGroupGloo) else backend.abort()

    def _share(self, value: Any) -> Any:
        box = [value]
        with _communicating():
            dist.broadcast_object_list(box, group=self._group, group_src=0)
        return box[0]

    def _outcome(self, work: Callable[[], Any]) -> tuple[Any, RolloutError | None]:
        try:
            return work(), None
        except RolloutError as error:
            return None, error
        except Exception as error:  # noqa: BLE001 - the other ranks would wait for ever
            return None, SyncError(one_line(error), "check", f"trainer rank {dist.get_rank(self._group)}")


@contextlib.contextmanager
def read_to_end(stream: Named) -> Iterator[Named]:
    """For a collective pass. The other ranks are waiting in its next gather, whatever happens in the block."""
    try:
        yield stream
    finally:
        _drain(stream)


@contextlib.contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise SyncError(one_line(error), "gather", "the trainer's other ranks") from error


def _drain(stream: Named) -> None:
    with contextlib.suppress(RolloutError):
        # Every rank meets it at the same tensor, and the leader reports it.
        for _ in stream:
            pass

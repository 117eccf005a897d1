"""One call of a trainer's export, on every rank. Its iterator may run collectives, so no rank may leave it alone."""

from __future__ import annotations

import concurrent.futures
import contextlib
import enum
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rollout.common.threads import spawn
from rollout.errors import SyncError, WeightsError, one_line
from rollout.models.wrappers import unwrapped_name
from rollout.sources.export import Export
from rollout.sources.flat import FlatShards
from rollout.sources.unwrap import check_readable, is_sharded
from rollout.sources.weight import Named
from trainer_bridge.ranks import Ranks

_VOTES = 1024
"""In a pass, summed over the ranks. A vote takes longer the more ranks there are, so then fewer tensors get one."""
_VOTE_WAIT_S = 2.0
"""After this a rank reads on, since the others may need it in a collective before they can vote."""
_GRACE_S = 10.0
"""How long a rank that has failed waits for the others, who may be in a collective that it will never join."""
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Vote(enum.IntEnum):
    """What a rank says of its pass."""

    READING = 0
    ENDED = 1
    FAILED = 2


@contextlib.contextmanager
def read_export(export: Export, ranks: Ranks, expected: int, timeout_s: float) -> Iterator[Named]:
    """Gives the export's tensors, whole. The block is to read all of them, which are about `expected`.

    It is collective. If the export or the block fails on any rank, or the ranks' tensors differ, all raise alike.
    """
    with contextlib.closing(_whole(export)) as tensors:
        if ranks.size == 1:
            yield tensors
            return
        together = _PassInStep(tensors, ranks, -(-expected * ranks.size // _VOTES), timeout_s)
        try:
            yield together.tensors
        except Exception as error:  # noqa: BLE001 - it is raised on every rank
            together.end(error)
        else:
            together.end(None)
        finally:
            together.stop_watching()


def _whole(export: Export) -> Any:
    def pairs() -> Iterator[Any]:
        exported = export()
        yield from exported.items() if hasattr(exported, "items") else exported

    try:
        for name, tensor in pairs():
            if not isinstance(name, str):
                raise TypeError(f"it yielded a name of type {type(name).__name__}")
            if name.endswith("_extra_state"):
                continue
            tensor = FlatShards().resolve(name, tensor)
            check_readable(name, tensor)
            if is_sharded(tensor):
                tensor = tensor.detach().full_tensor()
            yield unwrapped_name(name), tensor.detach()
    except SyncError:
        raise
    except Exception as error:
        raise WeightsError(f"the export failed: {one_line(error)}") from error


class _PassInStep:
    """Reads an export on one of several ranks. They vote before every `stride`-th tensor, and at the end.

    So if one rank's export breaks off, the others stop short of the next collective. One that is in it already can
    be freed only by aborting the trainer's groups, which a thread does.
    """

    def __init__(self, tensors: Named, ranks: Ranks, stride: int, timeout_s: float) -> None:
        self._source, self._ranks, self._stride, self._timeout_s = tensors, ranks, stride, timeout_s
        self._peer = f"trainer rank {ranks.rank}"
        self._sums: dict[str, Tensor] = {}
        self._vote: concurrent.futures.Future[list[int]] | None = None
        """The last, until it has been counted."""
        self._vote_wait_s, self._has_failed = _VOTE_WAIT_S, False
        self._deadline, self._has_aborted, self._stopped = math.inf, False, threading.Event()
        self._watching = spawn("export", self._watch)
        self.tensors = self._read()

    def end(self, error: Exception | None) -> None:
        """Raise the failure that came first on any rank. `error` is this rank's own."""
        failed_at = time.time()
        with contextlib.suppress(SyncError):
            deque(self.tensors, maxlen=0)  # the others may need this rank in their collectives
        sums = {name: int(each) for name, each in self._sums.items()}
        if self._has_failed:
            error = None  # it says only that the export was cut short
        self._deadline = math.inf if error is None else time.monotonic() + min(_GRACE_S, self._timeout_s)
        while not self._has_failed:
            self._vote = self._vote or self._ranks.start_count(
                _Vote.FAILED if error else _Vote.ENDED, len(_Vote)
            )
            if self._count()[_Vote.ENDED] == self._ranks.size:
                break
        self._deadline = math.inf
        if self._has_failed:
            raise self._first_failure(error, failed_at) from error
        self._compare(sums)

    def stop_watching(self) -> None:
        self._stopped.set()
        self._watching.result()

    def _read(self) -> Named:
        for number in itertools.count():
            if number % self._stride == 0:
                self._vote = self._vote or self._ranks.start_count(_Vote.READING, len(_Vote))
                if concurrent.futures.wait([self._vote], self._vote_wait_s).done:
                    self._count()
                else:
                    self._vote_wait_s = 0
            if self._has_failed:
                raise WeightsError("another rank's export failed")
            self._deadline = time.monotonic() + self._timeout_s
            if (pair := next(self._source, None)) is None:
                return
            words = pair[1].view(_INTEGERS[pair[1].element_size()])
            self._sums[pair[0]] = words.sum(dtype=words.dtype)  # it wraps, and needs no wider copy
            yield pair

    def _count(self) -> list[int]:
        assert self._vote is not None
        votes, self._vote = self._vote.result(), None
        self._has_failed = votes[_Vote.FAILED] > 0
        return votes

    def _first_failure(self, error: Exception | None, failed_at: float) -> WeightsError:
        own = None
        if error is not None:
            cause, phase = (
                (error.cause, error.phase) if isinstance(error, SyncError) else (one_line(error), "check")
            )
            own = failed_at, cause, phase, self._peer
        reports = self._ranks.gather(lambda: (own, self._has_aborted))
        _, cause, phase, peer = min(failure for failure, _ in reports if failure is not None)
        if any(has_aborted for _, has_aborted in reports):
            cause += ". A rank was left waiting in the export, so the trainer's process groups were aborted"
        return WeightsError(cause, phase, peer)

    def _compare(self, sums: dict[str, int]) -> None:
        """Each rank sends a part of each tensor, so all must have had the same values."""
        first = self._ranks.decide(lambda: sums)

        def compare() -> None:
            for name in itertools.chain(first, sums):
                if first.get(name) != sums.get(name):
                    raise WeightsError(
                        f"its export has another {name} than the first rank's, or one has a NaN there. Every rank "
                        "must give every tensor, whole and with the same values",
                        peer=self._peer,
                    )
            if self._has_aborted:  # NCCL then lets a collective end with no error, and with no data
                raise WeightsError(
                    "its export stalled, so the trainer's process groups were aborted", peer=self._peer
                )

        self._ranks.gather(compare)

    def _watch(self) -> None:
        while not self._stopped.wait(0.2):
            if time.monotonic() > self._deadline:
                self._has_aborted = True
                self._ranks.abort_trainer_groups()
                return

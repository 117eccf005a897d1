"""A stand-in for NCCL's point-to-point calls, and for the order in which it launches kernels.

A communicator's kernel holds its multiprocessors from when its stream reaches it. The round begins once every rank's
kernel has, takes each rank's bytes through that rank's adapter in turn with other rounds, and ends for all at once.
Under `NCCL_LAUNCH_ORDER_IMPLICIT=1`, a kernel also waits until the one that was launched before it on its GPU has
begun, whatever their communicators are (`ncclLaunchPrepare` and `ncclLaunchKernel`, in NCCL's `enqueue.cc`).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from benchmarks.wire.clock import Event, Process
from benchmarks.wire.device import Cuda, Gpu, Op, Stream


@dataclass
class _Kernel:
    """One rank's launch. Its messages are (sender, receiver, bytes)."""

    process: Process
    messages: list[tuple[int, int, int]]
    end: Callable[[], None] | None = None


@dataclass
class _Group:
    """What the ranks of one communicator share."""

    rounds: defaultdict[int, dict[int, _Kernel]] = field(default_factory=lambda: defaultdict(dict))
    pairs: set[tuple[int, int]] = field(default_factory=set)


class Communicator:
    """One rank's handle."""

    def __init__(self, nccl: Nccl, key: Any, rank: int, size: int, ctas: int) -> None:
        self.rank, self._size, self._ctas = rank, size, ctas
        self._nccl, self._cuda, self._group = nccl, nccl.cuda, nccl.groups[key]
        self._process, self._launched, self._aborted = nccl.cuda.clock.thread.process, 0, False
        self._running: list[Callable[[], None]] = []

    def launch(self, stream: Stream, messages: list[tuple[int, int, int]], host_s: float) -> None:
        clock, gpu, number = self._cuda.clock, self._process.gpu, self._launched
        began, after = Event(clock), gpu.last_nccl_began if gpu in self._nccl.ordered else None
        self._launched, gpu.last_nccl_began = number + 1, began

        def run(ended: Callable[[], None]) -> None:
            def end() -> None:
                if end in self._running:
                    self._running.remove(end)
                    gpu.hold(-self._ctas)
                    ended()

            self._running.append(end)
            gpu.hold(self._ctas)
            began.set()
            if self._aborted:
                end()
                return
            (kernels := self._group.rounds[number])[self.rank] = _Kernel(self._process, messages, end)
            if len(kernels) == self._size:
                self._exchange(self._group.rounds.pop(number))

        stream.add(Op(clock.spend(host_s), after=after, run=run))

    def abort(self) -> None:
        """Its own kernels end. Its peers are not told."""
        self._aborted = True
        for end in list(self._running):
            self._cuda.clock.at(self._cuda.clock.monotonic(), end)

    def _exchange(self, kernels: dict[int, _Kernel]) -> None:
        clock, rates = self._cuda.clock, self._cuda.rates
        sent = {each for rank, kernel in kernels.items() for each in kernel.messages if each[0] == rank}
        if sent != {each for rank, kernel in kernels.items() for each in kernel.messages if each[1] == rank}:
            raise RuntimeError("the ranks' sends and receives do not match")
        if any(kernel.process.frozen for kernel in kernels.values()):  # so is its proxy thread
            return
        self._group.pairs.update(each[:2] for each in sent)
        ends_at = clock.now
        for kernel in kernels.values():
            gpu, seconds = kernel.process.gpu, sum(each[2] for each in kernel.messages) / rates.network
            if seconds:
                gpu.network_free_at = max(gpu.network_free_at, clock.now) + seconds
                ends_at = max(ends_at, gpu.network_free_at)
        for kernel in kernels.values():
            clock.at(ends_at + rates.nccl_round_s, kernel.end)


class Nccl:
    """`ordered` has the GPUs whose process has set `NCCL_LAUNCH_ORDER_IMPLICIT`."""

    def __init__(self, cuda: Cuda) -> None:
        self.cuda = cuda
        self.ordered: set[Gpu] = set()
        self.groups: defaultdict[Any, _Group] = defaultdict(_Group)

    def process_group(self) -> type:
        """torch's `ProcessGroupNCCL`, whose all-to-all also sends empty messages."""
        nccl, cuda = self, self.cuda

        class Group:
            @staticmethod
            def Options(**_: Any) -> Any:
                return SimpleNamespace(config=SimpleNamespace())

            def __init__(self, store: Any, rank: int, size: int, options: Any) -> None:
                self._comm = Communicator(nccl, store.prefix, rank, size, options.config.max_ctas)
                self._stream, self.abort = Stream(cuda, cuda.gpu), self._comm.abort

            def eager_connect_single_device(self, _: Any) -> None:
                """Connecting is not timed."""

            def alltoall_base(self, target: Any, source: Any, ins: list[int], outs: list[int]) -> Any:
                rank, rates = self._comm.rank, cuda.rates
                messages = [(peer, rank, size) for peer, size in enumerate(ins)]
                messages += [(rank, peer, size) for peer, size in enumerate(outs)]
                self._stream.wait_stream(cuda.stream)
                cuda.gpu.counts["nccl_launches"] += 1
                host_s = rates.nccl_launch_s + len(messages) * rates.nccl_message_s
                self._comm.launch(self._stream, messages, host_s)
                done = self._stream.record_event()
                return SimpleNamespace(
                    is_completed=done.query,
                    wait=done.synchronize,
                    synchronize=lambda: cuda.stream.wait_event(done),
                )

        return Group

"""A stand-in for NCCL's point-to-point calls, and for the order in which it launches kernels.

A kernel holds its multiprocessors from when its stream reaches it until all its messages have arrived. A message sets
out once the kernels at both of its ends have begun, and takes its turn on both ranks' network adapters.
Under `NCCL_LAUNCH_ORDER_IMPLICIT=1`, a kernel also waits until the one that was launched before it on its GPU has
begun, whatever their communicators are (`ncclLaunchPrepare` and `ncclLaunchKernel`, in NCCL's `enqueue.cc`).
"""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from benchmarks.wire.clock import Event, Process
from benchmarks.wire.device import Cuda, Gpu, Op, Stream

Message = tuple[int, int, int]
"""A sender, a receiver and a size."""


class _Kernel:
    """One rank's launch, from when it has begun."""

    __slots__ = ("end", "ends_at", "process", "unmatched")

    def __init__(self, process: Process, unmatched: int, end: Callable[[], None]) -> None:
        self.process, self.unmatched, self.end, self.ends_at = process, unmatched, end, 0.0


class Communicator:
    """One rank's handle. Connecting takes no time."""

    def __init__(self, nccl: Nccl, name: Any, rank: int, ctas: int) -> None:
        self.rank, self._ctas, self._nccl, self._waiting = rank, ctas, nccl, nccl.pairs[name]
        self._clock, self._rates = nccl.cuda.clock, nccl.cuda.rates
        self._process, self._aborted = self._clock.thread.process, False
        self._running: list[Callable[[], None]] = []

    def launch(self, stream: Stream, messages: list[Message], host_s: float) -> None:
        gpu, began = self._process.gpu, Event(self._clock)
        after, gpu.last_nccl_began = gpu.last_nccl_began if gpu in self._nccl.ordered else None, began

        def run(ended: Callable[[], None]) -> None:
            def end() -> None:
                if end in self._running:
                    self._running.remove(end)
                    gpu.hold(-self._ctas)
                    ended()

            self._running.append(end)
            gpu.hold(self._ctas)
            began.set()
            if self._aborted or not messages:
                end()
            else:
                self._begin(_Kernel(self._process, len(messages), end), messages)

        stream.add(Op(self._clock.spend(host_s), after=after, run=run))

    def abort(self) -> None:
        """Its own kernels end. Its peers are not told."""
        self._aborted = True
        for end in self._running:
            self._clock.at(self._clock.monotonic(), end)

    def _begin(self, kernel: _Kernel, messages: list[Message]) -> None:
        now = self._clock.now
        for sender, receiver, size in messages:
            waiting = self._waiting[sender, receiver]
            if not waiting or waiting[0][0].process is kernel.process:
                waiting.append((kernel, size))
                continue
            peer, expected = waiting.popleft()
            if size != expected:
                raise RuntimeError(f"ranks {sender} and {receiver} disagree on the size of a message")
            if peer.process.frozen or kernel.process.frozen:  # so is the thread that drives its adapter
                continue
            arrives_at = now
            for gpu in (kernel.process.gpu, peer.process.gpu) if size else ():
                gpu.network_free_at = max(gpu.network_free_at, now) + size / self._rates.network
                arrives_at = max(arrives_at, gpu.network_free_at)
            for end in (kernel, peer):
                end.ends_at, end.unmatched = max(end.ends_at, arrives_at), end.unmatched - 1
                if not end.unmatched:
                    self._clock.at(end.ends_at + self._rates.nccl_latency_s, end.end)


class Nccl:
    """NCCL's bindings. `ordered` has the GPUs whose process has set `NCCL_LAUNCH_ORDER_IMPLICIT`."""

    DataType, Result, NCCLError = SimpleNamespace(Uint8=1), SimpleNamespace(Success=0), ArithmeticError

    def __init__(self, cuda: Cuda) -> None:
        self.cuda, self._names = cuda, itertools.count()
        self.ordered: set[Gpu] = set()
        self.pairs: defaultdict[Any, defaultdict[Any, deque[Any]]] = defaultdict(lambda: defaultdict(deque))
        """For each communicator, and each pair of ranks that it has connected, the ends that wait for the other."""
        self._messages: list[Message] = []
        self._target: tuple[Communicator, Stream] | None = None

    def Config(self) -> Any:
        config = SimpleNamespace()
        config.ptr = config
        return config

    def get_unique_id(self) -> bytes:
        return next(self._names).to_bytes(8)

    def comm_init_rank_scalable(self, size: int, rank: int, _: int, name: bytes, config: Any) -> Communicator:
        return Communicator(self, bytes(name), rank, config.max_ctas)

    def comm_get_async_error(self, comm: Communicator) -> int:
        return self.Result.Success

    def check_status(self, status: int) -> None:
        """No call fails."""

    def comm_abort(self, comm: Communicator) -> None:
        comm.abort()

    def group_start(self) -> None:
        self._messages, self._target = [], None

    def send(self, address: int, size: int, kind: int, peer: int, comm: Communicator, stream: Stream) -> None:
        self._messages.append((comm.rank, peer, size))
        self._target = comm, stream

    def recv(self, address: int, size: int, kind: int, peer: int, comm: Communicator, stream: Stream) -> None:
        self._messages.append((peer, comm.rank, size))
        self._target = comm, stream

    def group_end(self) -> None:
        if self._target is not None:
            (comm, stream), rates = self._target, self.cuda.rates
            self.cuda.gpu.counts["nccl_launches"] += 1
            comm.launch(
                stream, self._messages, rates.nccl_launch_s + len(self._messages) * rates.nccl_message_s
            )

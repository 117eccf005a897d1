"""A stand-in for CUDA: streams on the virtual clock, and tensors that have a shape and an address but no values.

Each torch call on such a tensor is charged by its kind and by the bytes that it moves. Where the product asks
for a value, the answer is that of healthy weights, of which `Cuda.changed` have changed.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.wire.clock import Clock, Event
from benchmarks.wire.rates import Rates
from rollout.weights import parts

_SECTOR_BYTES = 32
_PINNED = 1 << 61
"""Addresses from here on are of pinned host memory."""
GPU, HOST = torch.device("cuda", 0), torch.device("cpu")


@dataclass(slots=True)
class Op:
    """An entry of a stream. It begins once it is first, the host has launched it, and `after` has happened."""

    launched_at: float
    seconds: float = 0.0
    after: Event | None = None
    run: Callable[[Callable[[], None]], None] | None = None
    """For an op that takes more than a known time. It calls its argument when it ends."""
    then: Event | None = None
    launches: int = 1


class Stream:
    """`torch.cuda.Stream`."""

    def __init__(self, cuda: Cuda, gpu: Gpu) -> None:
        self._clock, self._rates, self._gpu = cuda.clock, cuda.rates, gpu
        self._ops: deque[Op] = deque()
        self._queued = 0
        self.cuda_stream = self
        gpu.streams.append(self)

    def add(self, op: Op) -> None:
        while self._queued >= self._rates.launch_queue:
            self._clock.sleep(0.001)
            op.launched_at = self._clock.now
        self._queued += 1
        last = self._ops[-1] if len(self._ops) > 1 else None
        if last and not (last.run or last.then or op.run or op.after):  # one entry is quicker to simulate
            last.launched_at = max(last.launched_at, op.launched_at - last.seconds)
            last.seconds, last.then, last.launches = last.seconds + op.seconds, op.then, last.launches + 1
            return
        self._ops.append(op)
        if len(self._ops) == 1:
            self._begin()

    def record_event(self) -> Any:
        event = Event(self._clock)
        self.add(Op(self._clock.spend(self._rates.view_s), then=event))
        return SimpleNamespace(query=event.is_set, synchronize=event.wait, event=event)

    def wait_event(self, recorded: Any) -> None:
        self.add(Op(self._clock.spend(self._rates.view_s), after=recorded.event))

    def wait_stream(self, other: Stream) -> None:
        self.wait_event(other.record_event())

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def _begin(self) -> None:
        op, clock = self._ops[0], self._clock
        if op.after and not op.after.happened:
            op.after.then(self._begin)
        elif op.run:
            clock.at(op.launched_at, lambda: op.run(self._end))
        else:
            clock.at(max(op.launched_at, clock.now) + op.seconds, self._end)

    def _end(self) -> None:
        op = self._ops.popleft()
        self._queued -= op.launches
        if self._ops:
            self._begin()
        if op.then:
            op.then.set()


class Gpu:
    """One device, with its network adapter."""

    def __init__(self, cuda: Cuda) -> None:
        self.streams: list[Stream] = []
        self.stream = Stream(cuda, self)
        self.counts: Counter[str] = Counter()
        self.network_free_at = 0.0
        self.last_nccl_began: Event | None = None
        self.taken_s = 0.0
        """The time that kernels have taken from decoding."""
        self.held_multiprocessors, self._held_since = 0, 0.0
        self._cuda = cuda

    def hold(self, multiprocessors: int) -> None:
        """NCCL's kernels keep some for as long as they run or wait. A negative number gives them back."""
        now, rest = self._cuda.clock.now, self._cuda.rates.multiprocessors - self.held_multiprocessors
        self.taken_s += (now - self._held_since) * self.held_multiprocessors / max(rest, 1)
        self.held_multiprocessors, self._held_since = self.held_multiprocessors + multiprocessors, now

    def synchronize(self) -> None:
        for stream in self.streams:
            stream.synchronize()


@dataclass(slots=True)
class Memory:
    """One allocation."""

    device: torch.device
    address: int


class Hollow(Tensor):
    """A tensor with no values, on the GPU or on the host."""

    memory: Memory
    cuda_standin: Cuda

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.cuda_standin.call(func, args, kwargs or {})

    device = property(lambda self: self.memory.device)
    is_cpu = property(lambda self: self.memory.device == HOST)
    is_cuda = property(lambda self: self.memory.device == GPU)
    is_meta = property(lambda self: False)

    def data_ptr(self) -> int:
        return self.memory.address + self.storage_offset() * self.element_size()

    def copy_(self, source: Tensor, non_blocking: bool = False) -> Tensor:
        self.cuda_standin.copy(self, source, non_blocking)
        return self


_FACTS = {
    *("shape", "dtype", "ndim", "nbytes", "size", "stride", "numel", "element_size", "storage_offset", "dim"),
    *("__len__", "is_contiguous", "is_floating_point", "__hash__", "__repr__"),
}
_VIEWS = {"view", "as_strided", "detach", "atleast_1d", "split", "flatten", "reshape", "contiguous"}


class Cuda:
    """Every simulated process calls this one object, which finds the caller's GPU and stream by its thread."""

    def __init__(self, clock: Clock, rates: Rates) -> None:
        self.clock, self.rates = clock, rates
        self.changed = 1.0
        """The share of the words that differ between any two tensors that are compared."""
        self._addresses = itertools.count(1 << 48, 1 << 38)
        self._results: dict[Any, Any] = {}

    @property
    def gpu(self) -> Gpu:
        return self.clock.thread.process.gpu

    @property
    def stream(self) -> Stream:
        return self.clock.thread.stream or self.gpu.stream

    def empty(
        self, shape: Any, dtype: torch.dtype, device: torch.device = GPU, pinned: bool = False
    ) -> Tensor:
        memory = Memory(device, next(self._addresses) + _PINNED * pinned)
        return _wrap(torch.empty(shape, dtype=dtype, device="meta"), memory)

    def launch(self, seconds: float, host_s: float | None = None, computes: bool = True) -> None:
        """Queue a kernel, or a copy that leaves the multiprocessors free."""
        seconds = max(seconds, self.rates.kernel_s)
        self.gpu.counts["launches"] += 1
        self.gpu.taken_s += seconds * computes
        self.stream.add(Op(self.clock.spend(host_s or self.rates.launch_s), seconds))

    def on_host(self, nbytes: float) -> None:
        self.gpu.counts["host_pass_bytes"] += int(nbytes)
        self.clock.spend(nbytes / self.rates.host_memory)

    def copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            written, read = target.nbytes, source.nbytes
        if target.is_cuda and source.is_cuda:
            self.launch((written + read) / self.rates.memory)
        elif target.is_cpu and source.is_cpu:
            self.on_host(written)
        else:
            host = target if target.is_cpu else source
            kind = "pinned" if isinstance(host, Hollow) and host.memory.address >= _PINNED else "pageable"
            self.gpu.counts[f"{kind}_bytes"] += host.nbytes
            self.launch(host.nbytes / getattr(self.rates, kind), computes=False)
            if kind == "pageable" or not non_blocking:
                self.stream.synchronize()

    # torch's calls.

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _FACTS or name in _VIEWS or (name == "__getitem__" and not torch.is_tensor(args[1])):
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs)
                if name in _FACTS:
                    return result
                self.clock.spend(self.rates.view_s)
                return _wrap(result, args[0].memory)
        if special := getattr(self, f"_on_{name.strip('_')}", None):
            return special(*args, **kwargs)
        inputs = list(_tensors([args, list(kwargs.values())]))
        device = next(each.device for each in inputs if isinstance(each, Hollow))
        return self._compute(name, func, args, kwargs, inputs, device)

    def _compute(
        self, name: str, func: Any, args: Any, kwargs: Any, inputs: list[Tensor], device: torch.device
    ) -> Any:
        in_place = name.endswith("_") and (name.startswith(("__i", "__set")) or not name.endswith("__"))
        with self.clock.unmetered(), torch._C.DisableTorchFunctionSubclass():
            key = func, _outline([args, list(kwargs.values())])
            if key not in self._results and not in_place:  # torch works out most shapes in Python, slowly
                self._results[key] = func(*_on_meta(args), **kwargs)
            result = args[0] if in_place else _wrap(self._results[key], Memory(device, next(self._addresses)))
            read = inputs[1:] if name in ("__getitem__", "index_select") else inputs
            nbytes = sum(
                each.nbytes for each in itertools.chain(read, () if in_place else _tensors([result]))
            )
            scattered = inputs[1].numel() if name == "__getitem__" else 0
        if device == HOST:
            self.on_host(nbytes)
        else:
            self.launch(nbytes / self.rates.memory + scattered / self.rates.scattered_words)
        return result

    def _on_copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        self.copy(target, source, non_blocking)
        return target

    def _on_to(self, tensor: Tensor, *args: Any, non_blocking: bool = False, **kwargs: Any) -> Tensor:
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        device, dtype = device or tensor.device, dtype or tensor.dtype
        if (device, dtype) == (tensor.device, tensor.dtype):
            return tensor
        moved = self._on_copy(self.empty(tensor.shape, dtype, device), tensor, non_blocking)
        if not isinstance(tensor, Hollow) and tensor.shape[1:] == (parts.FIELDS,):  # a table, for `Kernels`
            field = tensor.numpy().T
            sizes = field[parts.ROWS] * field[parts.COLS] * field[parts.WORD_BYTES]
            moved.pinned_bytes = int(sizes[field[parts.ADDRESS] >= _PINNED].sum())
        return moved

    def _on_cpu(self, tensor: Tensor) -> Tensor:
        return self._on_to(tensor, HOST)

    def _on_zero(self, tensor: Tensor) -> Tensor:
        if tensor.is_cuda:
            self.launch(tensor.nbytes / self.rates.memory)
        return tensor

    def _on_numpy(self, tensor: Tensor) -> Any:
        return torch.zeros(tensor.shape, dtype=tensor.dtype).numpy()

    def _on_tolist(self, tensor: Tensor) -> Any:
        return torch.ones(self._on_cpu(tensor).shape, dtype=tensor.dtype).tolist()

    def _on_count_nonzero(self, tensor: Tensor) -> Tensor:
        self.launch(tensor.nbytes / self.rates.memory)
        self.stream.synchronize()
        return torch.tensor(int(tensor.numel() * self.changed))

    def _on_nonzero(self, tensor: Tensor) -> Tensor:
        count = int(self._on_count_nonzero(tensor))
        self.launch((tensor.nbytes + 8 * count) / self.rates.memory)
        return self.empty((count, 1), torch.int64)

    def _on_new_tensor(self, tensor: Tensor, values: Any) -> Tensor:
        made = torch.tensor(values, dtype=tensor.dtype)
        self._on_to(made, GPU)
        return made

    def _on_searchsorted(self, positions: Tensor, edges: Tensor) -> Tensor:
        """The changes are spread evenly."""
        self.launch(0)
        self.stream.synchronize()
        return edges.long() * len(positions) // max(int(edges[-1]), 1)

    # Its place in torch.

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        calls = {
            "Stream": lambda *_, **__: Stream(self, self.gpu),
            "current_stream": lambda *_: self.stream,
            "stream": self._use_stream,
            "device": contextlib.nullcontext,
            **dict.fromkeys(["set_device", "empty_cache"], lambda *_: None),
        }
        makers = {name: self._maker(getattr(torch, name)) for name in ("zeros", "empty", "arange")}
        to = Tensor.to

        def moved(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            involved = isinstance(tensor, Hollow) or (args and args[0] == GPU)
            return (self._on_to if involved else to)(tensor, *args, **kwargs)

        with (
            mock.patch.multiple(torch.cuda, **calls),
            mock.patch.multiple(torch, **makers),
            mock.patch.object(Tensor, "to", moved),
            mock.patch.object(Hollow, "cuda_standin", self, create=True),
        ):
            yield

    def _maker(self, make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(make)
        def made(*args: Any, **kwargs: Any) -> Tensor:
            if kwargs.get("device") != GPU:
                return make(*args, **kwargs)
            meta = make(*args, **kwargs | {"device": "meta"})
            return self._on_zero(self.empty(meta.shape, meta.dtype))

        return made

    @contextlib.contextmanager
    def _use_stream(self, stream: Stream) -> Iterator[None]:
        thread = self.clock.thread
        before, thread.stream = thread.stream, stream
        try:
            yield
        finally:
            thread.stream = before


class Kernels:
    """`gpu_kernels`. What a table has in pinned memory goes at the rate of the link to the host."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda, self._rates = cuda, cuda.rates

    def checksum(self, table: Any, base: int, *_: Tensor) -> None:
        self._launch(table.nbytes / self._rates.checksum, table.parts.pinned_bytes)

    def copy(self, table: Any, base: int, targets: Any) -> None:
        self._launch(2 * table.nbytes / self._rates.memory, targets.parts.pinned_bytes)

    def patch(self, table: Any, targets: Any, changes: Tensor, sums: Tensor | None) -> None:
        seconds = changes.nbytes / self._rates.memory + len(changes) / 3 / self._rates.scattered_words
        touched = min(len(changes) / 3 * _SECTOR_BYTES / table.nbytes, 1)
        self._launch(seconds, int(touched * targets.parts.pinned_bytes))

    def _launch(self, seconds: float, pinned_bytes: int) -> None:
        self._cuda.gpu.counts["pinned_bytes"] += pinned_bytes
        self._cuda.launch(seconds + pinned_bytes / self._rates.pinned, self._rates.triton_launch_s)


def _wrap(result: Any, memory: Memory) -> Any:
    if isinstance(result, tuple):
        return tuple(_wrap(each, memory) for each in result)
    tensor = result.as_subclass(Hollow)
    tensor.memory = memory
    return tensor


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    return tuple(map(_outline, value)) if isinstance(value, list | tuple) else repr(value)


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return type(value)(map(_on_meta, value)) if isinstance(value, list | tuple) else value

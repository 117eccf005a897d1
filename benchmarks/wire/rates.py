"""What the simulation assumes of an H100 node. None of it was measured on one."""

from __future__ import annotations

import msgspec


class Rates(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Rates are for one GPU, in bytes a second. The names of times end in `_s`."""

    network: float = 45e9
    """A 400 Gb/s adapter, in each direction."""
    pinned: float = 50e9
    """Between the GPU and pinned host memory. Such a copy is queued, and the host goes on."""
    pageable: float = 10e9
    """The same for other host memory. The host waits for the stream, and then for the copy."""
    memory: float = 2000e9
    """Of what a kernel reads and writes in the GPU's memory, whose peak is 3,350 GB/s."""
    checksum: float = 1000e9
    """Our kernel for it also multiplies each word in 64 bits."""
    scattered_words: float = 10e9
    """Words a second, where a kernel reads or writes each at a place of its own."""
    host_memory: float = 8e9
    """One thread's pass over host memory."""
    kernel_s: float = 2e-6
    """The least that a kernel takes."""

    view_s: float = 2e-6
    launch_s: float = 10e-6
    triton_launch_s: float = 30e-6
    nccl_launch_s: float = 150e-6
    nccl_message_s: float = 3e-6
    """The host's time for a view or an event, for each kind of launch, and for each message of an NCCL launch."""
    nccl_latency_s: float = 30e-6
    launch_queue: int = 1024
    """A launch blocks while this many are queued on its stream."""

    step_s: float = 0.030
    schedule_s: float = 0.002
    prepare_s: float = 0.003
    """A decoding step on the GPU, in the scheduler and in a worker. Async scheduling hides the last two."""
    multiprocessors: int = 132

    call_s: float = 0.001
    """A Ray call, each way."""
    core_call_s: float = 0.0003
    """From an engine's actor to its core, or from the core to the workers, each way."""
    store_s: float = 0.0002
    store_request_s: float = 50e-6
    """A request's way to the store and back, and the time for which it keeps the store from any other."""
    objects: float = 1e9
    """Python objects that go from one process to another."""

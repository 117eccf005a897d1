"""The receiving end of a trainer's NCCL broadcast. vLLM's own consumer has no deadline, and knows one layout."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch import Tensor
from vllm.distributed.weight_transfer.packed_tensor import _Unpacker, chunks

from rollout.common.threads import spawn
from rollout.errors import SENDER, InputError, RolloutError, SyncError, one_line
from rollout.gateway.trainer import handshake, packing
from rollout.gateway.trainer.packing import Packing, Release, Spec
from rollout.models.layout import TensorSpec
from rollout.sources.weight import Named

T = TypeVar("T")


class BroadcastReceiver:
    """The one worker of a trainer's weight-transfer group. Any thread may close it, which ends every wait.

    Example:
        receiver.join(served, None)
        for name, tensor in receiver.expect(update_info):
            ...
    """

    def __init__(self, init_info: Any, device: torch.device, timeout_s: float) -> None:
        self._given, self._info = init_info, handshake.read_init_info(init_info)
        self._device, self._timeout_s = device, timeout_s
        self._group: Any = None
        self._is_joined = False
        self._release: Release | None = None
        self._announced: dict[int, tuple[list[str], list[Spec]]] = {}
        """The last tensors of each rank that sends."""
        self._closed: Future[str] = Future()

    def join(self, served: Sequence[TensorSpec], release: Release | None) -> None:
        """`release` is that of the trainer's vLLM, if it was given.

        Every refusal comes once the group has formed, since until then the trainer may not read a reply.
        """
        joining = spawn("relay-join", lambda: handshake.connect(self._info, self._device))
        self._closed.add_done_callback(lambda _: joining.add_done_callback(_destroy))
        with self._closing_on_error("join"):
            self._group = self._result(joining, "join", "its NCCL group did not form")
            self._release = release or packing.find_release(self._given)
            # As finely aligned as in bfloat16, and as large as in float32 with every tensor tied to another.
            self._choose_packing([(spec.shape, torch.bfloat16) for spec in served] * 4)
        self._is_joined = True

    def check_open(self) -> None:
        if self._closed.done():
            cause = f"the weight-transfer group has ended, since {self._closed.result()}"
            raise InputError(f"{cause}: call /init_weight_transfer_engine again")
        if not self._is_joined:
            raise InputError("the weight-transfer group has not formed yet")

    def expect(self, update_info: Any) -> Named:
        """The tensors of one `/update_weights`, as they arrive. Each may be overwritten once the next is asked for."""
        self.check_open()
        src, names, specs, older_size = handshake.read_update_info(update_info)
        if not 0 <= src < self._info.rank_offset:
            raise InputError(f"update_info: src {src} is no rank of the trainer")
        if names:
            self._announced[src] = names, specs
        elif src not in self._announced:
            raise InputError("update_info has no names, and no earlier one had any")
        names, specs = self._announced[src]
        layout = self._choose_packing(specs) if older_size is None else packing.whole_tensor_chunks
        if layout is None:
            return self._one_by_one(src, names, specs)
        size = self._info.packed_buffer_size_bytes if older_size is None else older_size
        return self._packed(src, names, specs, layout, size)

    def close(self, why: str) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self._closed.set_result(why)

    def _choose_packing(self, specs: Sequence[Spec]) -> Packing | None:
        """None if the trainer does not pack."""
        if not self._info.packed:
            return None
        if known := packing.packing_of(self._release):
            return known
        if packing.packed_alike(specs, self._info.packed_buffer_size_bytes):
            return chunks
        found = (
            "unknown" if self._release is None else "{}.{}, whose layout is unknown".format(*self._release)
        )
        raise InputError(
            f"how weights are packed depends on the trainer's vLLM, and its version is {found}: give the endpoint "
            "`trainer_vllm` (--trainer-vllm), of at most {}.{}".format(*packing.INSTALLED)
        )

    def _packed(self, src: int, names: list[str], specs: list[Spec], layout: Packing, size: int) -> Named:
        """It holds one chunk, and a tensor that lies in several. The older layout's tensors may be unaligned."""
        with self._closing_on_error("transfer"):
            buffer, unpacker = self._empty([0], torch.uint8), _Unpacker(size, views=layout is chunks)
            unpacker.feed(names, specs)
            for chunk in layout(specs, size):
                if chunk.nbytes > len(buffer):
                    del buffer
                    buffer = self._empty([chunk.nbytes], torch.uint8)
                if chunk.sent:
                    self._receive(buffer[: chunk.nbytes], src)
                for piece in chunk.pieces:
                    yield from unpacker.unpack(buffer, [piece])

    def _one_by_one(self, src: int, names: list[str], specs: list[Spec]) -> Named:
        with self._closing_on_error("transfer"):
            for name, (shape, dtype) in zip(names, specs, strict=True):
                self._receive(tensor := self._empty(shape, dtype), src)
                yield name, tensor

    def _empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(tuple(shape), dtype=dtype, device=self._group.device)

    def _receive(self, tensor: Tensor, src: int) -> None:
        """On the caller's stream, so behind its reads of the last chunk. NCCL would wait for ever for a dead peer."""
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None

        def receive() -> None:
            if stream is not None:
                torch.cuda.set_device(tensor.device)
            self._group.broadcast(tensor, src, stream)
            if stream is not None:
                stream.synchronize()

        self._raise_if_closed("transfer")
        self._result(spawn("relay-receive", receive), "transfer", "its broadcast did not arrive")

    def _result(self, work: Future[T], phase: str, late: str) -> T:
        either: list[Future[Any]] = [work, self._closed]
        concurrent.futures.wait(either, self._timeout_s, concurrent.futures.FIRST_COMPLETED)
        self._raise_if_closed(phase)  # an aborted receive returns as if it had its bytes
        if not work.done():
            raise SyncError(f"{late} within sync.timeout_s ({self._timeout_s:g} s)", phase, SENDER)
        return work.result()

    def _raise_if_closed(self, phase: str) -> None:
        if self._closed.done():
            raise SyncError(self._closed.result(), phase, SENDER)

    @contextlib.contextmanager
    def _closing_on_error(self, phase: str) -> Iterator[None]:
        """After any error the two ends may be out of step, and a later receive would get the wrong bytes."""
        try:
            yield
        except RolloutError as error:
            self.close(one_line(error))
            raise
        except Exception as error:  # noqa: BLE001 - from NCCL, the trainer's store or the allocator
            self.close(one_line(error))
            raise SyncError(one_line(error), phase, "the relay") from None


def _destroy(joined: Future[Any]) -> None:
    """vLLM aborts the communicator, which ends a receive that waits."""
    if joined.exception() is None:
        spawn("relay-abort", joined.result().destroy)

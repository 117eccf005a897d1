"""Stand-ins for NCCL, CUDA's streams and FlashAttention. vLLM's rendezvous and packing, and all of TRL, stay real.

As a script it runs another under them: python -m tests.foreign.stand_ins SCRIPT [ARG...]
"""

import contextlib
import ctypes
import runpy
import socket
import sys
import threading
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

CPU = torch.device("cpu")
mismatches = []
"""The sizes at the two ends of each broadcast that differed. NCCL would have hung, or delivered other bytes."""


class Communicator:
    """`PyNcclCommunicator` for two ranks, on a socket. As over NVLink, only an abort ends a wait for a dead peer."""

    disabled, device = False, CPU

    def __init__(self, group, device):
        from vllm.distributed.device_communicators.pynccl_wrapper import ncclUniqueId

        self.group, self.rank, self._aborted = group, group.rank, threading.Event()
        name = ncclUniqueId()
        if self.rank == 0:
            with socket.create_server(("127.0.0.1", 0)) as listener:
                ctypes.memmove(name.internal, listener.getsockname()[1].to_bytes(2), 2)
                group.broadcast_obj(name, src=0)
                self._socket = listener.accept()[0]
        else:
            port = int.from_bytes(bytes(group.broadcast_obj(name, src=0))[:2])
            self._socket = socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def broadcast(self, tensor, src, stream=None):
        data = memoryview(tensor.detach().view(-1).view(torch.uint8).numpy())
        try:
            self._socket.sendall(len(data).to_bytes(8))
            if (theirs := int.from_bytes(self._read(bytearray(8)))) != len(data):
                mismatches.append((len(data), theirs))
                raise ConnectionError
            self._socket.sendall(data) if src == self.rank else self._read(data)
        except OSError:
            self._aborted.wait()

    def destroy(self):
        self._aborted.set()
        with contextlib.suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self, data):
        rest = memoryview(data)
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise ConnectionError
            rest = rest[count:]
        return data


class Idle(contextlib.nullcontext):
    """A stream or an event with nothing to wait for."""

    def __init__(self, *_, **__):
        super().__init__()

    def __getattr__(self, _):
        return Idle


class TorchWithStreams:
    Event = Idle
    cuda = SimpleNamespace(current_stream=Idle, stream=Idle, Stream=Idle)
    accelerator = SimpleNamespace(
        current_stream=Idle, device_index=Idle, current_device_index=int, is_available=bool
    )

    def __getattr__(self, name):
        return getattr(torch, name)

    def empty(self, *shape, device=None, **options):
        return torch.empty(*shape, **options)


@contextlib.contextmanager
def for_vllm():
    transfer = "vllm.distributed.weight_transfer"
    with (
        mock.patch("vllm.distributed.device_communicators.pynccl.PyNcclCommunicator", Communicator),
        mock.patch(f"{transfer}.nccl_common.torch", TorchWithStreams()),
        mock.patch(f"{transfer}.nccl_engine.torch", TorchWithStreams()),
        mock.patch(f"{transfer}.packed_tensor.torch", TorchWithStreams()),
        mock.patch.object(torch.Tensor, "record_stream", Idle),
        mock.patch.dict("os.environ", VLLM_HOST_IP="127.0.0.1"),
    ):
        yield


def varlen_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, **_):
    """FlashAttention's causal call on packed sequences, whose mask is aligned at the bottom right."""
    parts = []
    for rows, columns in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        q = query[slice(*rows)].transpose(0, 1)
        k, v = (each[slice(*columns)].transpose(0, 1) for each in (key, value))
        sees = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        attended = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, sees, scale=softmax_scale, enable_gqa=True
        )
        parts.append(attended.transpose(0, 1))
    return torch.cat(parts)


@contextlib.contextmanager
def for_trl():
    from trl.generation.vllm_client import VLLMClient

    check, kernels = (
        VLLMClient._check_weight_transfer,
        SimpleNamespace(flash_attn_varlen_func=varlen_attention),
    )
    with (
        for_vllm(),
        mock.patch.object(VLLMClient, "_check_weight_transfer", lambda client, _: check(client, "cuda")),
        mock.patch("trl.trainer.async_grpo_trainer._flash_attn", lambda *_: kernels),
        mock.patch("trl.trainer.async_grpo_trainer.get_peak_flops_per_device", lambda *_: None),
    ):
        yield


if __name__ == "__main__":
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    with for_trl():
        runpy.run_path(sys.argv[0], run_name="__main__")

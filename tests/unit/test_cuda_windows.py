"""The `ipc` transport, against a stand-in for CUDA's runtime that keeps the real bindings' types and rules."""

import contextlib
import ctypes
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import runtime

from rollout import SyncError
from rollout.weights.transports import shared
from tests.gpu.rig import SPECS, Rank, Rig, Trainer, split, until

OK = runtime.cudaError_t.cudaSuccess


class Runtime:
    """Its GPU memory is the host's, and a copy must stay within an allocation that is mapped."""

    def __init__(self):
        self.memory, self.owned, self.opened, self.peer_access = {}, set(), [], True

    def __getattr__(self, name):
        assert (
            not name.startswith("cuda")
            or not callable(found := getattr(runtime, name))
            or isinstance(found, type)
        )
        return getattr(runtime, name)

    def cudaMalloc(self, nbytes):
        memory = ctypes.create_string_buffer(nbytes)
        self.memory[address := ctypes.addressof(memory)] = memory
        self.owned.add(address)
        return OK, address

    def cudaIpcGetMemHandle(self, address):
        ctypes.memmove((handle := runtime.cudaIpcMemHandle_t()).getPtr(), address.to_bytes(64, "big"), 64)
        return OK, handle

    def cudaIpcOpenMemHandle(self, handle, flags):
        if not self.peer_access:
            return runtime.cudaError_t.cudaErrorPeerAccessUnsupported, None
        self.opened.append(address := int.from_bytes(ctypes.string_at(handle.getPtr(), 64), "big"))
        return OK, address

    def cudaMemcpyAsync(self, target, source, nbytes, kind, stream):
        ends = [(start, start + len(self.memory[start])) for start in list(self.memory)]
        assert not nbytes or any(
            start <= at and at + nbytes <= end for start, end in ends for at in (target, source)
        )
        ctypes.memmove(target, source, nbytes)
        return (OK,)

    def cudaFree(self, address):
        self.owned.remove(address)

    def cudaIpcCloseMemHandle(self, address):
        self.opened.remove(address)


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(shared, "_runtime", lambda _: contextlib.nullcontext(stand_in))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
    stand_in = Runtime()
    return stand_in


def test_pushes_arrive_whole_and_every_buffer_is_given_back(cuda):
    shares = split(SPECS, 2)
    with Rig() as rig:
        trainer, ranks = (
            rig.local(Trainer, shares, transport="ipc"),
            [rig.local(Rank, shares, r) for r in (0, 1)],
        )
        rig.connect(trainer, ranks)
        for seed in (1, 2):
            rig.push(trainer, ranks, seed, direct=seed == 1)
            assert all(rank.holds(seed) for rank in ranks)
        assert 2 <= len(cuda.owned) <= 4 and len(cuda.opened) == 2 * len(cuda.owned)
    until(lambda: not cuda.owned and not cuda.opened)


def test_gpus_without_peer_access_are_told_what_to_use(cuda):
    cuda.peer_access, shares = False, split(SPECS, 1)
    with Rig() as rig:
        trainer, rank = rig.local(Trainer, shares, transport="ipc"), rig.local(Rank, shares)
        joining = rig.start(rank.join, trainer.invite(), False)
        assert "sync.transport 'shm'" in str(trainer.connect()["engine"])
        assert isinstance(joining.exception(), SyncError)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it makes calls that fail only without a GPU")
def test_the_real_bindings_take_our_arguments(monkeypatch):
    monkeypatch.setattr(shared, "_runtime", lambda _: contextlib.nullcontext(runtime))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
    device, data = torch.device("cpu"), torch.zeros(8, dtype=torch.uint8)
    for call in (
        lambda: shared.CudaWindow.create(8, device),
        lambda: shared.CudaWindow.open(8, device, bytes(64), []),
        lambda: shared.CudaWindow(8, device, 4096, b"", True).write(data),
    ):
        with pytest.raises(RuntimeError, match="failed with cudaError"):
            call()

"""Host memory stays registered with CUDA for just as long as it is used. CUDA's runtime is a recorder here."""

from types import SimpleNamespace

import pytest
import torch

from rollout.errors import ConfigError
from rollout.weights import buffers
from rollout.weights.placement import Placement
from tests.gpu.rig import SPECS, split

GPU = torch.device("cuda", 0)


@pytest.fixture
def pinned(monkeypatch):
    ranges = {}
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, nbytes, _: ranges.update({address: nbytes}),
        cudaHostUnregister=ranges.pop,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", lambda _: None)
    return ranges


def test_the_mirror_is_pinned_until_its_placement_goes(pinned):
    placement = Placement(split(SPECS, 1), 0, GPU, {})
    ((address, nbytes),) = pinned.items()
    assert all(address <= part.data.data_ptr() < address + nbytes for part in placement.parts)
    del placement
    assert not pinned


def test_any_view_keeps_the_memory_pinned(pinned):
    view = buffers.allocate_on_host(4096, pinned=True)[64:].view(torch.float32).detach().numpy()
    assert len(pinned) == 1 and not view.any()
    del view
    assert not pinned


def test_a_mirror_that_does_not_fit_is_refused_with_its_size(pinned, monkeypatch):
    monkeypatch.setattr(buffers, "host_room", lambda: 2 * split(SPECS, 1).nbytes(0))
    with pytest.raises(ConfigError, match=r"each rank needs .* of pinned host memory"):
        Placement(split(SPECS, 1), 0, GPU, {}, neighbours=8)

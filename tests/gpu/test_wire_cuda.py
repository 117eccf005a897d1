import pytest
import torch

from rollout.sync.transports import choose_transport
from rollout.sync.transports.channel import device_uuid
from tests.gpu import cases

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


class TestSeal(cases.SealCases):
    device = "cuda"


class TestWire(cases.WireCases):
    device, transport = "cuda", "nccl"


def test_a_shared_gpu_is_recognised():
    one, same = device_uuid(torch.device("cuda")), device_uuid(torch.device("cuda", 0))
    assert one
    assert one == same
    assert choose_transport("auto", one, [same]) == "gloo"

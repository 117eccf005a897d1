import pytest
import torch

from rollout.sync import staging
from rollout.sync.transports import choose_transport
from rollout.sync.transports.channel import device_uuid
from tests.gpu import cases
from tests.gpu.rig import SPECS, Rank, Rig, Trainer, split

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


class TestChecksums(cases.ChecksumCases):
    device = "cuda"


class TestWire(cases.WireCases):
    device, transport = "cuda", "nccl"


class TestIpc(cases.SharedMemoryCases):
    device, transport = "cuda", "ipc"


class TestHostMemory(cases.SharedMemoryCases):
    device, transport = "cuda", "shm"


def test_a_shared_gpu_is_recognised():
    one, same = device_uuid(torch.device("cuda")), device_uuid(torch.device("cuda", 0))
    assert one
    assert one == same
    assert choose_transport("auto", [one], [same]) == "gloo"
    assert choose_transport("auto", [one], [same], together=True) == "ipc"


def test_host_staging_and_the_shadow_are_pinned():
    with Rig() as rig:
        rank = rig.local(Rank, split(SPECS, 2), 0, "cuda", "host")
        trainer = rig.local(Trainer, split(SPECS, 2), device="cuda")
        for memory in (rank.intake.space.image, trainer.shippers[0].outbox.shadow):
            assert memory.is_cpu and memory.is_pinned()


def test_syncs_share_one_stream_that_torch_never_deals_to_decoding():
    device, used = torch.device("cuda", 0), set()
    for _ in range(40):
        with staging.beside_decoding(device):
            used.add(torch.cuda.current_stream().cuda_stream)
    assert len(used) == 1 and used.isdisjoint(torch.cuda.Stream().cuda_stream for _ in range(64))


def test_a_push_arrives_while_the_decoding_stream_is_busy():
    shares, decoding = split(SPECS, 1), torch.cuda.Stream()
    with Rig() as rig:
        rank, trainer = rig.local(Rank, shares, 0, "cuda", "host"), rig.remote(Trainer, shares)
        rig.connect(trainer, [rank])
        rig.push(trainer, [rank], 1)  # loads the kernels
        with torch.cuda.stream(decoding):
            torch.cuda._sleep(20 * 10**9)
        assert trainer.send("key", 2) == {} and not decoding.query()
        rank.load("key")
        assert rank.holds(2)

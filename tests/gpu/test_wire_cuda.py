import json
import threading

import pytest
import torch
import torch.distributed as dist

from benchmarks.wire import measure
from rollout.common.threads import spawn
from rollout.weights import buffers
from rollout.weights.transports import choose_transport
from rollout.weights.transports.group import device_uuid
from rollout.weights.transports.nccl import NcclGroup
from tests.gpu import cases, step_cases
from tests.gpu.rig import (
    PATIENCE_S,
    SPECS,
    ExpandingTrainer,
    Rank,
    Rig,
    Trainer,
    masters,
    nudged,
    split,
    until,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


class TestChecksums(cases.ChecksumCases):
    device = "cuda"


class TestTables(cases.TableCases):
    device = "cuda"


class TestStep(step_cases.LogprobCases, step_cases.AdapterCases):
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


def test_host_staging_the_mirror_and_the_shadow_are_pinned():
    with Rig() as rig:
        rank = rig.local(Rank, split(SPECS, 2), 0, "cuda", "host", via_host=["embed"])
        trainer = rig.local(Trainer, split(SPECS, 2), device="cuda")
        for memory in (
            rank.receiver.space.staging_buffer,
            rank.placement.parts[0].data,
            trainer.weight_senders[0].packer.last_sent,
        ):
            assert memory.is_cpu and memory.is_pinned()


def test_a_round_needs_no_memory_on_an_engine_and_little_on_the_trainer(record_property):
    """It also reports the rates, for `python -m benchmarks --only wire --rates FILE`."""
    costs, sizes = measure.costs(torch.device("cuda", 0))
    record_property("rates", json.dumps(measure.rates(costs, sizes)))
    assert [costs[name].peak_bytes for name in ("checksum", "unpack", "check_delta", "apply_delta")] == [
        0
    ] * 4
    assert costs["pack"].peak_bytes < 1 << 20
    assert costs["find_changes"].peak_bytes < sizes["bytes"]


def test_untruncated_logprobs_of_a_full_batch_need_no_copy_of_the_logits():
    logits = torch.randn(1024, 151_936, dtype=torch.bfloat16, device="cuda")
    tokens, wanted = logits.argmax(1), dict.fromkeys(range(1024), (0.8, 0))
    torch.cuda.reset_peak_memory_stats()
    before, found = torch.cuda.memory_allocated(), step_cases.read_step(logits, wanted, tokens)
    assert torch.cuda.max_memory_allocated() - before < 1 << 20
    expected = (logits.float() / 0.8).log_softmax(1).amax(1).tolist()
    assert found.untruncated.tolist() == pytest.approx(expected, abs=1e-4)


def test_nccl_carries_a_message_behind_the_work_on_the_current_stream():
    """To the rank itself, since two ranks on one GPU can hang."""
    pytest.importorskip("nccl.bindings")
    data, size = torch.zeros(2, 1 << 20, dtype=torch.uint8, device="cuda"), 1 << 20
    (group := NcclGroup(data.device, lambda: None)).connect(dist.HashStore(), 0, 1)
    for value in (1, 2):
        torch.cuda._sleep(10**8)
        data[0] = value
        (work := group.exchange(data, [(0, 0, size)], [(0, size, size)])).wait()
        assert data.eq(value).all() and until(work.is_completed)
    group.abort()


def test_a_communicator_whose_peer_never_comes_can_be_aborted():
    pytest.importorskip("nccl.bindings")

    def give_up():
        if group._comm is not None:
            raise RuntimeError("given up")

    torch.zeros(1, device="cuda")
    group = NcclGroup(torch.device("cuda", 0), give_up)
    with pytest.raises(RuntimeError, match="given up"):
        group.connect(dist.HashStore(), 0, 2)
    spawn("abort", group.abort).result(PATIENCE_S)


def test_a_trainer_with_expandable_segments_sends_by_cuda_ipc():
    sharding = split(SPECS, 1)
    with Rig() as rig:
        rank = rig.local(Rank, sharding, 0, "cuda")
        trainer = rig.remote(ExpandingTrainer, sharding, device="cuda", transport="ipc")
        rig.connect(trainer, [rank])
        rig.push(trainer, [rank], 1)
        assert trainer.expands() and rank.holds(1)


@pytest.mark.parametrize("where", ["device", "host"])
def test_a_replaying_graph_sees_the_old_weights_until_the_load_and_then_the_new(where):
    sharding, graph, stop = split(SPECS, 1), torch.cuda.CUDAGraph(), threading.Event()
    with Rig() as rig:
        rank, trainer = rig.local(Rank, sharding, 0, "cuda", where), rig.remote(Trainer, sharding)
        rig.connect(trainer, [rank])
        rig.push(trainer, [rank], 1)
        with torch.cuda.graph(graph):
            seen = rank.placement.parts[0].data.float()

        def replay():
            graph.replay()
            return seen.cpu()

        def decode(expected):
            steps = 0
            while not (stop.is_set() and steps):
                assert replay().equal(expected)
                steps += 1

        before = masters(1)
        for key, after in (("full", masters(2)), ("delta", nudged(masters(2), 0))):
            stop.clear()
            decoding = rig.start(decode, before["embed"].bfloat16().float())
            try:
                assert trainer.send(key, after, delta=key == "delta") == {}
            finally:
                stop.set()
            decoding.result(PATIENCE_S)
            rank.load(key)
            assert replay().equal(after["embed"].bfloat16().float())
            before = after


def test_syncs_share_one_stream_that_torch_never_deals_to_decoding():
    device, used = torch.device("cuda", 0), set()
    for _ in range(40):
        with buffers.beside_decoding(device):
            used.add(torch.cuda.current_stream().cuda_stream)
    assert len(used) == 1 and used.isdisjoint(torch.cuda.Stream().cuda_stream for _ in range(64))


def test_a_push_arrives_while_the_decoding_stream_is_busy():
    sharding, decoding = split(SPECS, 1), torch.cuda.Stream()
    with Rig() as rig:
        rank, trainer = rig.local(Rank, sharding, 0, "cuda", "host"), rig.remote(Trainer, sharding)
        rig.connect(trainer, [rank])
        rig.push(trainer, [rank], 1)  # loads the kernels
        with torch.cuda.stream(decoding):
            torch.cuda._sleep(20 * 10**9)
        assert trainer.send("key", 2) == {} and not decoding.query()
        rank.load("key")
        assert rank.holds(2)

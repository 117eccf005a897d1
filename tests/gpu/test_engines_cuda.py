"""Real CUDA engines, with compilation and CUDA graphs on. Each test is skipped if there are too few GPUs for it."""

import threading
from importlib.util import find_spec

import pytest
import torch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.skipif(not (find_spec("vllm") and find_spec("ray")), reason="needs vLLM and Ray"),
    pytest.mark.timeout(3600),
]


@pytest.fixture
def life():
    from tests.gpu import engine_cases

    return engine_cases


@pytest.mark.parametrize("memory", [{"kv_cache_memory_bytes": 1 << 28}, {"gpu_memory_utilization": 0.3}])
def test_an_engine_shares_its_gpu_with_a_trainer_that_keeps_working(life, tmp_path, memory):
    done = threading.Event()

    def train():
        while not done.is_set():
            activations = torch.empty(1 << 31, dtype=torch.uint8, device="cuda")
            done.wait(0.5)
            del activations
            torch.cuda.empty_cache()
            done.wait(0.5)

    with life.start(tmp_path, device="cuda", engine_args=memory) as rig:
        life.sync_in_every_mode(rig, "cuda", "ipc")
        (trainer := threading.Thread(target=train)).start()
        try:
            life.lose_an_engine(rig)
        finally:
            done.set()
            trainer.join()


@pytest.mark.parametrize(
    "layout",
    [
        {"head_dtype": "float32"},
        {"speculative": {"method": "ngram"}},
        {
            "speculative": {
                "method": "suffix",
                "num_speculative_tokens_per_batch_size": [[1, 2, 3], [3, 4, 0]],
            }
        },
        {"engines": 2},
        {"tensor_parallel": 2},
        {"engines": 2, "tensor_parallel": 2},
    ],
    ids=str,
)
def test_engines_on_their_own_gpus_sync_over_nccl(life, tmp_path, layout):
    needed = 1 + layout.get("engines", 1) * layout.get("tensor_parallel", 1)
    if torch.cuda.device_count() < needed:
        pytest.skip(f"needs {needed} GPUs")
    with life.start(tmp_path, device="cuda", trainer_gpus=1, **layout) as rig:
        life.keeps_only_its_own_environment(rig)
        (gpu,) = rig.client.trainer_gpus()
        life.sync_in_every_mode(rig, f"cuda:{gpu}", "nccl")
        life.lose_an_engine(rig)
        life.sync_in_every_mode(rig, f"cuda:{gpu}", "nccl")


@pytest.mark.parametrize("ranks", [1, 2])
def test_colocated_engines_give_their_memory_up_and_serve_adapters(life, tmp_path, ranks):
    from rollout import ServiceError

    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    with life.start(tmp_path, device="cuda", colocate=True, lora={}, tensor_parallel=ranks) as rig:
        free, total = torch.cuda.mem_get_info(0)
        rig.client.sleep()
        assert torch.cuda.mem_get_info(0)[0] - free > 0.4 * total
        trainers = torch.empty(int(0.7 * total), dtype=torch.uint8, device="cuda")
        with pytest.raises(ServiceError, match="found no memory"):
            rig.client.wake()
        del trainers
        torch.cuda.empty_cache()
        rig.client.wake()
        life.sleep_with_an_adapter(rig, "cuda", "ipc")

"""The plans benchmark on a narrow model: vLLM's own shares for two ranks, from four ranks of FSDP2."""

import pytest

from benchmarks import large_models
from rollout.models.headers import read_layout
from rollout.protocol.manifest import nbytes_of
from rollout.weights.plan import plan_transfer
from rollout.weights.sharding import EngineSharding


def test_a_checkpoint_of_thousands_of_experts_keeps_its_plan_and_even_shares(cuda, tmp_path):
    narrow = {"num_hidden_layers": 11, "hidden_size": 128, "moe_intermediate_size": 256, "vocab_size": 512}
    large_models.write_hollow_checkpoint(tmp_path, large_models.MODELS["Qwen3 235B"] | narrow)
    folder, specs = str(tmp_path), read_layout(str(tmp_path), "bfloat16").tensors
    wanted, unplanned, _ = zip(
        *(cuda(large_models.engine_rank, folder, rank, 2) for rank in (0, 1)), strict=True
    )
    assert len(specs) > 4096 and unplanned == (0, 0)
    sharding = EngineSharding.divide(specs, wanted)
    route = plan_transfer(
        sharding, [large_models.trainer_rank(folder, sharding, r, 4)[0] for r in range(4)], 1 << 24
    )
    for side in route:
        over_even = [each.nbytes * len(side) / sum(map(nbytes_of, specs)) for each in side]
        assert over_even == pytest.approx([1.04] * len(side), abs=0.05)

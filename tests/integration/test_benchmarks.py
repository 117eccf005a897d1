"""Benchmarks in a short form, on the two-layer model."""

from benchmarks import adapters
from rollout import ServiceConfig


def test_the_adapters_benchmark_pushes_adapters_between_syncs_of_their_base(ray_cluster, tiny_folder):
    config = ServiceConfig(model=str(tiny_folder), name="benchmark", device="cpu", max_model_len=128)
    result = adapters.run(config, rounds=1, batch=4, length=2)
    for kind in ("peft_default", "all_linear"):
        assert result[kind]["sent_over_bytes"]["min"] >= 1
    assert result["tokens_per_s"]["adapters"]["min"] > 0

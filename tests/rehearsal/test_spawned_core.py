"""The life of `tests/gpu`'s engines, on the CPU. The core is spawned, so it inherits nothing from its actor."""

from pathlib import Path

import pytest

from tests.gpu import engine_cases


def address_space(pid):
    """A fork has its parent's auxiliary vector, and a new program has its own."""
    return Path(f"/proc/{pid}/auxv").read_bytes()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_engine_with_a_spawned_core_syncs_fails_and_is_replaced(ray_cluster, tmp_path, ranks):
    settings = {"head_dtype": "float32", "lora": {}, "engine_args": {"max_num_batched_tokens": 128}}
    with engine_cases.start(tmp_path, device="cpu", tensor_parallel=ranks, **settings) as rig:
        (engine,) = rig.client.status().engines
        assert address_space(engine.core_pid) != address_space(engine.pid)
        engine_cases.keeps_only_its_own_environment(rig)
        engine_cases.sync_in_every_mode(rig, "cpu", "shm")
        engine_cases.sleep_with_an_adapter(rig, "cpu", "shm")
        engine_cases.lose_an_engine(rig)

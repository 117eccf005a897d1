"""A service's life on any device: syncs in mid-generation, an engine that runs out of memory, and its replacement.

`test_engines_cuda.py` runs it on GPUs, and `tests/rehearsal/test_spawned_core.py` on the CPU.
"""

import os

import ray

from rollout import Sampling
from rollout.engine.actor import EngineActor
from tests import tiny, trainers
from tests.rig import Rig, prompts

OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB"
SAMPLING = Sampling(max_tokens=160, ignore_eos=True)
TRAINERS_ENV = {
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "PYTORCH_ALLOC_CONF": "expandable_segments:True",
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "NCCL_LAUNCH_ORDER_IMPLICIT": "1",
    "TORCH_NCCL_BLOCKING_WAIT": "1",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
    "LOCAL_RANK": "3",
    "ACCELERATE_USE_FSDP": "true",
    "CUBLAS_WORKSPACE_CONFIG": ":16:8",
    "NCCL_IB_TIMEOUT": "22",
}
ENGINES_ENV = {
    "VLLM_ALLOW_INSECURE_SERIALIZATION": 1,  # lets us send the functions below to the workers
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
}


def _environment(worker, names):
    return {name: os.environ[name] for name in names if name in os.environ}


def _run_out_of_memory(worker):
    import torch
    from vllm.logger import init_logger

    def execute_model(*_, **__):
        raise torch.OutOfMemoryError(OUT_OF_MEMORY)

    try:
        import an_optional_kernel  # noqa: F401
    except ImportError:  # as vLLM's own optional imports are logged, long before anything goes wrong
        init_logger("vllm.tests").warning("Failed to import an optional kernel", exc_info=True)
        init_logger("vllm.tests").exception("Failed to import an optional kernel")
    worker.model_runner.execute_model = execute_model


class SpawningEngine(EngineActor):
    """It spawns its core on any device, as vLLM does for a GPU engine, and can be made to fail."""

    def build(self):
        os.environ.update(TRAINERS_ENV)  # as if Ray had been started from the trainer's shell
        return super().build()

    async def workers_env(self):
        return await self.core.llm.collective_rpc(_environment, args=([*TRAINERS_ENV],))

    async def run_out_of_memory(self):
        await self.core.llm.collective_rpc(_run_out_of_memory)


def start(folder, **settings):
    """A bfloat16 service with the device's own defaults."""
    defaults = {
        "name": "life",
        "dtype": "bfloat16",
        "engine_env": ENGINES_ENV,
        "sync": {"timeout_s": 120},
        "recovery": {"stall_timeout_s": 120, "client_timeout_s": 60},
        "engine_args": {"max_num_seqs": None, "kv_cache_memory_bytes": None}
        | settings.pop("engine_args", {}),
    }
    return Rig(tiny.save_model(folder, **trainers.UNTIED), SpawningEngine, **defaults | settings)


def keeps_only_its_own_environment(rig):
    for handle in rig.handles().values():
        for found in ray.get(handle.workers_env.remote()):
            assert found == {"NCCL_IB_TIMEOUT": "22", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}


def sync_in_every_mode(rig, device, transport):
    for mode, clear_cache in [("direct", True), ("staged", True), ("staged", False)]:
        version = rig.client.version + 1
        trainer = trainers.plain(version, dtype="bfloat16", **trainers.UNTIED)
        job = rig.hold(prompts(4), SAMPLING)
        report = rig.sync(trainer.model.to(device), trainer.reference, mode=mode, clear_cache=clear_cache)
        rig.client.resume()
        assert (report.version, report.mode, report.transport) == (version, mode, transport)
        assert all(set(sample.versions) == {version - 1, version} for sample in job.result())
        rig.assert_sound(job.result())


def sleep_with_an_adapter(rig, device, transport):
    first = rig.push("a", rig.adapter().to(device)).version
    job = rig.hold(prompts(4), [SAMPLING, SAMPLING.model_copy(update={"adapter": "a"})] * 2)
    rig.client.sleep()
    trainer = trainers.plain(first, dtype="bfloat16", **trainers.UNTIED)
    assert rig.sync(trainer.model.to(device), trainer.reference).transport == transport
    rig.push("a", rig.adapter().to(device))
    rig.client.wake()
    rig.client.resume()
    assert [sample.versions[-1] for sample in job.result()] == [first + 1, first + 2] * 2
    rig.assert_sound(job.result())


def lose_an_engine(rig):
    job = rig.hold(prompts(4), SAMPLING)
    victim = max(rig.client.status().engines, key=lambda engine: engine.active_requests).id
    ray.get(rig.handles()[victim].run_out_of_memory.remote())
    rig.client.resume()
    samples = job.result()
    assert [len(sample.token_ids) for sample in samples] == [SAMPLING.max_tokens] * 4
    assert any(resume.cause == "failover" for sample in samples for resume in sample.resumes)
    rig.assert_sound(samples)
    rig.assert_serves(samples[0].versions[0])
    assert (
        f"its engine core died: torch.OutOfMemoryError: {OUT_OF_MEMORY}" in rig.client.status().last_failure
    )

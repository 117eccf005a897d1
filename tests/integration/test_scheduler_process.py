"""The protocol across vLLM's process boundary: `AsyncLLM`, the core's own loop, and two worker ranks."""

import asyncio
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from rollout.engine.cpu import engine_env
from tests.scheduler_rig import Sample, first_misaligned, prompts, sampling_params, vllm_args
from tests.tiny import save_model


async def scenario(model):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    llm = AsyncLLM.from_engine_args(
        AsyncEngineArgs(**vllm_args("torch", model, flat=False, tensor_parallel_size=2))
    )
    core, samples, arrived = llm.engine_core, {}, asyncio.Event()
    stock_get_output = core.get_output_async

    async def get_output():
        batch = await stock_get_output()
        for row, output in enumerate(batch.outputs):
            samples[output.request_id].take(batch, row)
        arrived.set()
        return batch

    async def until(condition):
        while not condition():
            arrived.clear()
            await arrived.wait()

    async def progress(count):
        goals = [(sample, len(sample.tokens) + count) for sample in samples.values()]
        await until(lambda: all(sample.finish or len(sample.tokens) >= goal for sample, goal in goals))

    core.get_output_async = get_output
    try:
        await llm.update_weight_version("0")
        for name, prompt in zip(("dropped", "corrupted", "finished", "aborted"), prompts(4), strict=True):
            samples[name] = Sample(prompt)
            inputs = {"type": "token", "prompt_token_ids": prompt}
            params = sampling_params(seed=1, max_tokens=240)
            await core.add_request_async(
                llm.input_processor.process_inputs(name, inputs, params, ("generate",))
            )
        await progress(3)

        await core.call_utility_async("rollout_arm", "first-token-drop")
        await llm.pause_generation(mode="keep", clear_cache=True)
        await llm.resume_generation()
        await until(lambda: samples["dropped"].finish)
        await core.call_utility_async("rollout_arm", "accepted-count-race")
        await progress(6)
        victims = await core.call_utility_async("rollout_victims")

        await llm.pause_generation(mode="keep", clear_cache=False)
        await llm.update_weight_version("1")
        await llm.resume_generation()
        await progress(6)
        await llm.pause_generation(mode="keep", clear_cache=False)
        await core.call_utility_async("rollout_finish", ["corrupted", "finished"])
        await until(lambda: samples["finished"].finish)
        await llm.pause_generation(mode="abort")
        await until(lambda: samples["aborted"].finish)
        return samples, victims, await core.call_utility_async("rollout_stats")
    finally:
        llm.shutdown()


def main(model):
    os.environ.update(engine_env("torch"), VLLM_NO_USAGE_STATS="1", OMP_NUM_THREADS="1")

    async def run():
        async with asyncio.timeout(500):
            return await scenario(model)

    return asyncio.run(run())


@pytest.mark.slow
def test_notes_receipts_and_drills_cross_the_process_boundary(tmp_path):
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        samples, victims, stats = pool.submit(main, save_model(tmp_path)).result()

    dropped = samples["dropped"]
    assert dropped.finish == "error" and dropped.receipt["index"] == first_misaligned(dropped)
    assert victims.keys() == {"corrupted"} and first_misaligned(samples["corrupted"]) >= victims["corrupted"]
    for sample in (samples["finished"], samples["aborted"]):
        assert sample.whole and sample.finish == "abort" and first_misaligned(sample) is None
        assert sample.stale_from == [sample.versions.index(1)]
        assert [resume[1:] for resume in sample.resumes] == [("pause", True), ("pause", False)]
    assert (stats["running"], stats["ledger_findings"], stats["faults_fired"]) == (0, 1, 2)

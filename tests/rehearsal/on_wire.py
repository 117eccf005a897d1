"""Simulated NCCL syncs of a 30 GB mixture of experts. They run in the process that `pretend` has set up."""

import asyncio
import contextlib
import dataclasses
import functools
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks import large_models
from benchmarks.wire import layouts, syncs
from benchmarks.wire.cluster import simulate
from rollout import ServiceConfig
from rollout.weights import receive_loop
from rollout.weights.packer import BucketPacker

MODEL = large_models.MODELS["Qwen3 235B"] | {"num_hidden_layers": 72, "hidden_size": 2048, "vocab_size": 1024}
MODEL |= {"num_experts": 8, "moe_intermediate_size": 4096, "num_attention_heads": 8}


@functools.cache
def _layouts(ranks, stages):
    with tempfile.TemporaryDirectory() as folder:
        found = layouts.find(Path(folder), MODEL, 4, tensor_parallel=ranks, pipeline_parallel=stages)
    return dataclasses.replace(found, read_s=0)


def _with_a_host_copy(found):
    """As if vLLM laid the experts out in a way that we do not know."""
    ranks = [
        dataclasses.replace(rank, live=rank.live - rank.interleaved, interleaved=set(), runs_as_loaded=False)
        for rank in found.engine
    ]
    return dataclasses.replace(found, engine=ranks)


def run(script, ranks=2, stages=1, window=None, host_copy=False, **settings):
    """`script` runs after a first sync. `window` and `host_copy` bring back faults that the simulation must see."""

    async def later(cluster):
        await syncs.timed_sync(cluster)
        return await script(cluster)

    config = ServiceConfig(model="m", engines=2, tensor_parallel=ranks, pipeline_parallel=stages)
    config, found = config.replace(sync={"bucket_mb": 128}).replace(**settings), _layouts(ranks, stages)
    with mock.patch.object(receive_loop, "WINDOW", window) if window else contextlib.nullcontext():
        return simulate(later, config, _with_a_host_copy(found) if host_copy else found, metered=False)


async def staged(cluster):
    return await syncs.timed_sync(cluster) | syncs.describe_plan(cluster)


async def delta(cluster):
    return await syncs.timed_sync(cluster, 0.01)


async def frozen_trainer(cluster):
    await syncs.freeze_the_trainer(cluster)
    return await syncs.watch_decoding(cluster, 130)


async def frozen_trainer_and_a_wait_for_the_device(cluster):
    await syncs.freeze_the_trainer(cluster)
    await asyncio.sleep(2)
    waits = [asyncio.ensure_future(engine.core.synchronize()) for engine in cluster.engines.values()]
    blocked, later = await syncs.watch_decoding(cluster, 40), await syncs.watch_decoding(cluster, 40)
    return blocked, later, all(wait.done() for wait in waits)


async def frozen_engine(cluster):
    cluster.engines["engine-0"].workers[1].process.frozen = True
    return (await cluster.sync()).lost_engines


async def frozen_engine_and_a_trainer_that_waits_for_its_device(cluster):
    """The engine freezes in mid-transfer, with its receives posted."""
    pack = BucketPacker.round

    def wait_and_pack(packer, number):
        cluster.engines["engine-0"].workers[1].process.frozen |= number == 5
        cluster.cuda.gpu.synchronize()
        return pack(packer, number)

    with mock.patch.object(BucketPacker, "round", wait_and_pack):
        return (await asyncio.wait_for(cluster.sync(), 60)).lost_engines

"""The trainer's endpoint: its tokens/s beside `vllm serve` for the same client, and its relay's memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import re
import secrets
from pathlib import Path
from typing import Any

import ray
import torch

from benchmarks.common import change, judged, random_prompts, ratio, spread, trainer_model
from benchmarks.gateway import start_actor, vllm_serve
from benchmarks.http_load import Load
from benchmarks.slices import Rival, race
from rollout import RolloutClient, RolloutService, ServiceConfig
from rollout.client.client import service_info
from tests.foreign import stand_ins

_CHUNK_MB = 64
_BUCKETS_IN_A_CHUNK = 4
"""As with the defaults: vLLM's chunk of 1 GiB, and `sync.bucket_mb`."""
_M_MMAP_THRESHOLD = -3


def _as_trl(prompt: list[int], params: dict[str, Any]) -> dict[str, Any]:
    """What `AsyncGRPOTrainer` sends by default."""
    as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    return {"prompt": prompt, "logprobs": 8, "seed": secrets.randbits(63), **as_ids, **params}


def _as_prime_rl(prompt: list[int], params: dict[str, Any]) -> dict[str, Any]:
    return {"token_ids": prompt, "sampling_params": {"logprobs": 1, **params}}


class Front:
    """A Ray actor that holds the endpoint, as `rollout gateway` does."""

    def start(self, client: RolloutClient, on_stand_ins: bool = False) -> tuple[str, int]:
        from rollout.gateway import TrainerEndpoint

        self._stack = contextlib.ExitStack()
        if on_stand_ins:
            self._stack.enter_context(stand_ins.for_vllm())
            # Or glibc would keep what one sync frees, and the next would seem to need nothing.
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)
        self._endpoint = self._stack.enter_context(TrainerEndpoint(client))
        gc.collect()
        gc.freeze()
        return self._endpoint.url, os.getpid()


def throughput(config: ServiceConfig, rounds: int, batch: int, length: int) -> dict[str, Any]:
    config, key = config.replace(engines=1, trainer_gpus=0), secrets.token_hex(8)
    if "gpu_memory_utilization" in config.engine_args or config.device == "cuda":
        config = config.replace(engine_args={"gpu_memory_utilization": 0.4})  # they may share one GPU
    results: dict[str, Any] = {"batch": batch, "tokens_each": length}
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(RolloutService.start(config)).client()
        launch, front = service_info(client).launch, start_actor(stack, Front)
        ours, pid = ray.get(front.start.remote(client))
        theirs, server = stack.enter_context(vllm_serve(launch, key, "--enable-scale-out"))
        sides = {
            "ours": (ours, [pid, client.status().engines[0].pid], start_actor(stack, Load)),
            "theirs": (theirs.removesuffix("/v1"), [server], start_actor(stack, Load)),
        }

        def sample(load: Any, url: str, body: Any) -> int:
            params = {"max_tokens": length, "ignore_eos": True}
            return ray.get(load.sample.remote(url, key, [body(p, params) for p in random_prompts(batch, 16)]))

        for name, path, body in (
            ("completions_over_vllm_serve", "/v1/completions", _as_trl),
            ("generate_over_vllm_serve", "/inference/v1/generate", _as_prime_rl),
        ):
            rivals = {
                side: Rival(
                    functools.partial(sample, load, url + path, body), [*pids, ray.get(load.pid.remote())]
                )
                for side, (url, pids, load) in sides.items()
            }
            rates = race(rivals, rounds, launch.device)
            results[name] = ratio(rates["ours"], rates["theirs"], at_least=1.0)
            results[name]["vllm_serve_tokens_per_s"] = spread(rates["theirs"])
    return results


def _resident_mb(pid: int, field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert found is not None
    return int(found[1]) / 1024


def memory(config: ServiceConfig, rounds: int) -> dict[str, Any]:
    """On a CPU, so the relay's process shows what would be on its GPU and on its host together.

    The peak is what a sync adds, and the bridge's two buffers. The copy of what it last sent is always on the host.
    """
    from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, ModuleSource, nccl_engine
    from vllm.utils.network_utils import get_open_port

    config = config.replace(sync={"bucket_mb": _CHUNK_MB / _BUCKETS_IN_A_CHUNK})
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(RolloutService.start(config)).client()
        url, pid = ray.get(start_actor(stack, Front).start.remote(client, True))
        stack.enter_context(stand_ins.for_vllm())
        model = trainer_model(client)
        info = nccl_engine.NCCLTrainerInitInfo("127.0.0.1", get_open_port(), 2, True, _CHUNK_MB << 20, rank=0)
        sender = nccl_engine.NCCLTrainerWeightTransferEngine.trainer_init(
            info, client=HTTPVLLMWeightSyncClient(url), source=ModuleSource(model)
        )
        stack.callback(sender.shutdown)

        def growth_mb(share: float) -> float:
            with torch.no_grad():
                change(model.parameters(), share)
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets its peak
            before = _resident_mb(pid, "VmRSS")
            sender.send_weights()
            return _resident_mb(pid, "VmHWM") - before

        at_start, first = _resident_mb(pid, "VmRSS"), growth_mb(1)
        buffers = 2 / _BUCKETS_IN_A_CHUNK
        chunks = {
            kind: judged(spread([buffers + growth_mb(share) / _CHUNK_MB for _ in range(rounds)]), at_most=2.0)
            for kind, share in (("full", 1), ("delta", 0.01))
        }
        sizes = [weight.nbytes / 2**20 for weight in model.parameters()]
        return {
            "chunk_mb": _CHUNK_MB,
            "model_mb": round(sum(sizes)),
            "largest_tensor_mb": round(max(sizes)),
            "first_sync_peak_mb": round(first),
            "kept_between_syncs_mb": round(_resident_mb(pid, "VmRSS") - at_start),
            "peak_in_chunks": chunks,
        }

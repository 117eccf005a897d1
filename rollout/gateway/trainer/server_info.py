"""The service as `/server_info` and `/metrics` describe one vLLM server. It has the parts that trainers read."""

from __future__ import annotations

from typing import Any

from rollout.client.loop import ServiceInfo
from rollout.types import ServiceStatus

_ANY_NUMBER = 1 << 20


def vllm_config(service: ServiceInfo) -> dict[str, Any]:
    model, config = service.model, service.launch.config
    return {
        "model_config": {
            "model": config.model,
            "dtype": f"torch.{model.dtype}",
            "max_model_len": model.max_model_len,
            "quantization": None,  # TRL asks whether it may send plain weights, which a sync quantises
            "logprobs_mode": "processed_logprobs",
            "return_sampling_mask": True,
        },
        "parallel_config": {"data_parallel_size": 1, "tensor_parallel_size": 1, "pipeline_parallel_size": 1},
        "weight_transfer_config": {"backend": "nccl"},
        # TRL asks how many may be loaded before one is evicted. The service's take turns, and none is.
        "lora_config": config.lora and {"max_lora_rank": config.lora.max_rank, "max_loras": _ANY_NUMBER},
    }


def metrics(service: ServiceInfo, status: ServiceStatus, waiting: int) -> str:
    """In Prometheus's text, with a line for each engine, as for vLLM's data-parallel ones."""
    cache = service.model.kv_cache
    longest = service.model.max_model_len
    tokens = int(cache.blocks * longest / (cache.per_token * longest + cache.bounded(longest)))
    serving = [each for each in status.engines if each.state == "serving"]
    lines = [f'vllm:num_requests_waiting{{engine="endpoint"}} {waiting}']
    lines += [f'vllm:cache_config_info{{engine="{e.id}",kv_cache_size_tokens="{tokens}"}} 1' for e in serving]
    lines += [f'vllm:kv_cache_usage_perc{{engine="{e.id}"}} {e.kv_usage}' for e in serving]
    lines += [f'vllm:num_requests_running{{engine="{e.id}"}} {e.active_requests}' for e in serving]
    lines += [
        f'vllm:num_preemptions_total{{engine="{e.id}"}} {e.counters.get("preemptions", 0)}' for e in serving
    ]
    return "\n".join(lines) + "\n"

"""From a config to vLLM's arguments and environment. Pure, so that GPU layouts can be tested anywhere."""

from __future__ import annotations

from typing import Any, Literal

from rollout.common import seeded_noise
from rollout.common.env import LOOPBACK_SOCKETS
from rollout.config import ServiceConfig
from rollout.engine import cpu
from rollout.errors import ConfigError
from rollout.protocol.messages import Launch
from rollout.sampling import MAX_TOP_LOGPROBS
from scheduler_ext.protocol import (
    CONSTRAINT_BUDGET,
    DRILLS,
    FLAT_LOGPROBS,
    KV_REQUESTS,
    ROUTING,
    scheduler_class,
)

_NORMALISING = {"do_normalize", "do_rescale", "image_mean", "image_std", "rescale_factor"}
_MARKERS = ("reasoning_start_str", "reasoning_end_str")
_SHARED_UTILIZATION = 0.7
"""An engine that is given at most this much of its GPU is taken to share it, as vLLM's own advice does."""
_COLOCATED_UTILIZATION = 0.6
"""The rest is for what a colocated trainer keeps on the GPU while the engines are awake."""
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""Those that vLLM has slots for."""
_DRAFTER_KEYS = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "suffix": ("suffix_decoding_max_tree_depth", "suffix_decoding_corpus_tokens"),
}
"""The keys of `speculative` that only one method reads."""


def _cpu_runner(config: ServiceConfig) -> Literal["torch", "triton"]:
    if config.cpu_runner != "auto":
        return config.cpu_runner
    return "triton" if config.speculative else "torch"


def sampler_of(launch: Launch) -> str | None:
    """Names the noise that tokens are drawn with. Speculation draws in another way, which cannot be replayed."""
    if launch.config.speculative:
        return None
    return (
        seeded_noise.CPU
        if launch.device == "cpu" and _cpu_runner(launch.config) == "torch"
        else seeded_noise.VLLM
    )


def engine_env(launch: Launch) -> dict[str, str]:
    """Variables that an engine's process must have before it imports vLLM: the user's, and the service's own."""
    given, own = launch.config.engine_env, _own_env(launch)
    for name in given.keys() & own.keys():
        if given[name] != own[name]:
            raise ConfigError(f"engine_env.{name} is refused: the service sets it to {own[name]!r}")
    return given | own


def _own_env(launch: Launch) -> dict[str, str]:
    env = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    env["VLLM_HOST_IP"] = "127.0.0.1"  # unless the engine has several nodes
    if launch.loopback:
        env |= LOOPBACK_SOCKETS
    if launch.config.lora:  # vLLM's default would be layer by layer, which our unwrapping makes needless
        env["VLLM_RELOAD_MODE"] = "direct"
    if launch.gpu_ids:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(launch.gpu_ids)
    if launch.device == "cuda":
        env["VLLM_USE_DEEP_GEMM_E8M0"] = (
            "0"  # or vLLM would quantise FP8 weights a second time, with other scales
        )
        # Attention in float32 falls to a Triton kernel, which would otherwise round its products to TF32.
        return env | {cpu.RUNNER_VARIABLE: "", "TRITON_F32_DEFAULT": "ieee"}
    return env | cpu.engine_env(_cpu_runner(launch.config)) | {"OMP_NUM_THREADS": str(launch.threads)}


def staging_request(launch: Launch) -> Literal["auto", "device", "host", "none"]:
    """A colocated service, or one for direct syncs, spends no GPU memory on staging unless told to."""
    sync = launch.config.sync
    direct = sync.mode == "direct" or (launch.config.colocate and sync.mode == "auto" and not sync.rolling)
    unwanted = sync.staging == "auto" and direct and launch.device == "cuda"
    return "none" if unwanted else sync.staging


def vllm_args(launch: Launch, receiver: dict[str, Any] | None = None, images: bool = False) -> dict[str, Any]:
    """Keywords of `AsyncEngineArgs`: the device's defaults, then the user's, then what the promises need.

    The defaults that depend on the GPU and the model are in `rollout.engine.gpu`.
    """
    config, on_cpu = launch.config, launch.device == "cpu"
    args: dict[str, Any] = {"disable_log_stats": True}
    args |= ({} if images else _text_only(config)) | (_cpu_defaults(config) if on_cpu else {})
    if config.colocate and not on_cpu and not config.engine_args.get("kv_cache_memory_bytes"):
        args["gpu_memory_utilization"] = _COLOCATED_UTILIZATION
    extra = {FLAT_LOGPROBS: True} | (args.get("additional_config") or {})
    for layer in (config.engine_args, receiver or {}):
        args |= {key: value for key, value in layer.items() if value is not None or key not in args}
        extra |= layer.get("additional_config") or {}
    args |= _measured_memory(launch) | (_for_images(launch) if images else {})
    extra[CONSTRAINT_BUDGET] = config.limits.constraint_ms_per_token / 1e3
    if config.routed_experts:
        extra[ROUTING] = True
    if launch.drills:
        extra[DRILLS] = True
    if launch.kv_requests:
        extra[KV_REQUESTS] = launch.kv_requests
    if config.head_dtype != "auto":
        args["hf_overrides"] = (args.get("hf_overrides") or {}) | {"head_dtype": config.head_dtype}
    if config.expert_parallel:
        args["enable_expert_parallel"] = True
    if config.colocate and not on_cpu:
        args["enable_sleep_mode"] = True
    if config.lora:
        rank = next(rank for rank in _LORA_RANKS if rank >= config.lora.max_rank)
        args |= {"enable_lora": True, "max_lora_rank": rank, "max_loras": config.lora.max_adapters}
    if launch.rendezvous:
        args["master_addr"], args["master_port"], args["node_rank"] = launch.rendezvous
    if not launch.async_scheduling:
        args.pop("async_scheduling_depth", None)
    return args | {
        "model": config.model,
        "dtype": "float32" if on_cpu and config.dtype == "auto" else config.dtype,
        "max_model_len": config.max_model_len,
        "tensor_parallel_size": config.tensor_parallel,
        "pipeline_parallel_size": config.pipeline_parallel,
        "nnodes": config.nodes_per_engine,
        # Inside a placement group vLLM would default to Ray workers, which would need a second group.
        "distributed_executor_backend": "mp" if config.ranks > 1 else "uni",
        "async_scheduling": launch.async_scheduling,
        "scheduler_cls": scheduler_class(launch.async_scheduling),
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": MAX_TOP_LOGPROBS,
        "enable_batch_sharded_sampling": False,
        "scheduling_policy": "priority",
        "reasoning_config": dict(zip(_MARKERS, config.thinking_markers, strict=True)),
        "generation_config": "vllm",
        "structured_outputs_config": {"backend": "xgrammar"},
        "speculative_config": _speculative(config),
        "additional_config": extra,
    }


def _cpu_defaults(config: ServiceConfig) -> dict[str, Any]:
    """The plugin's defaults, moved as far as the user's own settings need."""
    args, given = cpu.engine_args(_cpu_runner(config)), config.engine_args
    sequences = given.get("max_num_seqs") or max(args["max_num_seqs"], given.get("max_num_active_seqs") or 0)
    tokens = given.get("max_num_batched_tokens") or max(args["max_num_batched_tokens"], sequences)
    args |= {"max_num_seqs": min(sequences, tokens), "max_num_batched_tokens": tokens}
    if given.get("enable_chunked_prefill") is False:
        del args["max_num_batched_tokens"]  # vLLM makes room for a whole context
    return args


def _text_only(config: ServiceConfig) -> dict[str, Any]:
    """A tower that no request can reach would only cost memory."""
    return {} if "limit_mm_per_prompt" in config.engine_args else {"language_model_only": True}


def _for_images(launch: Launch) -> dict[str, Any]:
    """vLLM's cache of processed images has a half in each process, and a sync's pause would empty only one."""
    limits = (launch.config.engine_args.get("limit_mm_per_prompt") or {}) | {"video": 0, "audio": 0}
    args = {"limit_mm_per_prompt": limits, "mm_processor_cache_gb": 0}
    given = launch.config.engine_args.get("mm_processor_kwargs") or {}
    if _NORMALISING & {*given, *given.get("images_kwargs", ())}:
        args["mm_device_do_normalize"] = False  # which would use the checkpoint's values
    return args | ({"skip_mm_profiling": True} if launch.device == "cpu" else {})


def _measured_memory(launch: Launch) -> dict[str, Any]:
    """For a later engine on a shared GPU. vLLM's memory profile fails if a neighbour frees memory meanwhile."""
    given = launch.config.engine_args
    small = (given.get("gpu_memory_utilization") or 1) <= _SHARED_UTILIZATION
    shared = launch.device == "cuda" and (small or launch.config.colocate)
    chosen = given.get("kv_cache_memory_bytes") or given.get("enable_extensible_kv_cache")
    if not shared or chosen or not launch.kv_cache_bytes:
        return {}
    return {"kv_cache_memory_bytes": launch.kv_cache_bytes, "gpu_memory_utilization": None}


def _speculative(config: ServiceConfig) -> dict[str, Any] | None:
    if (spec := config.speculative) is None:
        return None
    unused = {key for method, keys in _DRAFTER_KEYS.items() if method != spec.method for key in keys}
    return spec.model_dump(exclude=unused, exclude_none=True)

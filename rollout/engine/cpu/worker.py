"""The worker class that the CPU platform gives to vLLM."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.platforms import current_platform
from vllm.v1.worker.cpu_worker import CPUWorker

from . import launches, layers, patches, sampling, startup
from .support import refuse

_apply_experts = CPUUnquantizedExperts.apply
_NAN = 0xFF
"""As each byte of a number, in every floating-point format."""


def _apply_own_experts(
    self: Any, *, topk_ids: torch.Tensor, expert_map: torch.Tensor | None, **rest: Any
) -> None:
    _apply_experts(self, topk_ids=layers.own_experts(topk_ids, expert_map), expert_map=expert_map, **rest)


class RolloutCpuWorker(CPUWorker):
    """vLLM's CPU worker, with our functions patched in where vLLM has no extension point."""

    def init_device(self) -> None:
        self._sleep = Sleep()
        patches.HAS_AMX.apply(lambda: False)  # torch still uses AMX itself
        patches.EXPERTS.apply(_apply_own_experts)
        patches.LINEAR.apply(lambda _layer, *args: layers.linear(*args))
        patches.TOP_K_TOP_P.apply(sampling.top_k_top_p)
        patches.LOGPROBS.apply(sampling.token_logprobs)
        patches.RANKS.apply(sampling.token_ranks)
        launches.install()
        if not current_platform.uses_standalone_cpu_model_runner():
            from . import interpreter

            interpreter.install()
        if self.model_config.is_hybrid:
            from . import gated_delta

            gated_delta.install()
        if self.model_config.quantization:
            from . import fp8

            fp8.install()
        set_num_threads = torch.set_num_threads
        super().init_device()
        torch.set_num_threads = set_num_threads  # vLLM disables it to protect a binding that we do not make
        startup.end()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        experts = [m.moe_config for m in self.get_model().modules() if hasattr(m, "moe_config")]
        names = {config.activation.value for config in experts}
        refuse({f"the expert activation '{name}'": name not in layers.ACTIVATIONS for name in names})

    def sleep(self, level: int = 1) -> None:
        models = filter(None, [self.get_model(), self.get_draft_model()])
        self._sleep.begin((p for model in models for p in model.parameters()), self.model_runner.kv_caches)

    def wake_up(self, tags: list[str] | None = None) -> None:
        if tags is None or "weights" in tags:
            self._sleep.restore_weights()
        if tags is None or "kv_cache" in tags:
            self._sleep.restore_caches()

    def determine_available_memory(self) -> int:
        """Cap the KV cache at what a full batch of the longest requests can fill, since each start zeroes it."""
        if self.vllm_config.speculative_config is not None or self.model_config.is_hybrid:
            return super().determine_available_memory()  # a drafter or recurrent states need room too
        model, parallel, cache = self.model_config, self.parallel_config, self.cache_config
        heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
        tokens = (model.max_model_len + cache.block_size) * (self.scheduler_config.max_num_seqs + 1)
        fill = tokens * heads * 2 * model.get_head_size() * model.dtype.itemsize
        if cache.kv_cache_memory_bytes:  # vLLM would refuse a size meant for a GPU, though we use only part
            cache.kv_cache_memory_bytes = min(cache.kv_cache_memory_bytes, fill)
        return min(super().determine_available_memory(), fill)


def _storages(tensors: Iterable[Tensor]) -> list[Tensor]:
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    return [torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages.values()]


class Sleep:
    """Simulates sleep. What a GPU would give up is filled with NaN, so that anything that uses it shows.

    Like vLLM's allocator, it keeps a copy of the weights and none of the KV cache, which comes back as zeros.
    """

    def __init__(self) -> None:
        self._weights: list[tuple[Tensor, Tensor]] = []
        self._caches: list[Tensor] = []

    def begin(self, weights: Iterable[Tensor], caches: Iterable[Tensor]) -> None:
        self._weights = self._weights or [(memory, memory.clone()) for memory in _storages(weights)]
        self._caches = _storages(caches)
        for memory in (*(memory for memory, _ in self._weights), *self._caches):
            memory.fill_(_NAN)

    def restore_weights(self) -> None:
        while self._weights:
            Tensor.copy_(*self._weights.pop())

    def restore_caches(self) -> None:
        while self._caches:
            self._caches.pop().zero_()

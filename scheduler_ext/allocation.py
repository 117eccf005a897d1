"""Spares vLLM's KV cache manager the calls in which it would do nothing.

vLLM asks it twice in each step about every running request, and in most steps a request neither needs a block nor
fills one. Those calls take about a third of the scheduler's time.
"""

from __future__ import annotations

from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request, RequestStatus


def skip_idle_calls(cache: Any) -> None:
    """Only for a prefix cache of plain attention. Windows, states and partial blocks can have work in any step."""
    group, *others = cache.coordinator.single_type_managers or [None]
    if others or type(group) is not FullAttentionManager or not cache.enable_caching:
        return
    if (size := group.block_size) != cache.block_pool.hash_block_size:
        return
    allocate, publish, running = cache.allocate_slots, cache.cache_blocks, RequestStatus.RUNNING

    def allocate_slots(
        request: Request, num_new_tokens: int, *args: Any, num_lookahead_tokens: int = 0, **kwargs: Any
    ) -> Any:
        end, name = request.num_computed_tokens + num_new_tokens, request.request_id
        if (
            request.status is running
            and not (args or kwargs)
            and end + num_lookahead_tokens <= size * len(group.req_to_blocks.get(name, ()))
            and end // size <= group.num_cached_block.get(name, 0)
        ):
            return cache.empty_kv_cache_blocks
        return allocate(request, num_new_tokens, *args, num_lookahead_tokens=num_lookahead_tokens, **kwargs)

    def cache_blocks(request: Request, num_computed_tokens: int) -> None:
        if num_computed_tokens // size > group.num_cached_block.get(request.request_id, 0):
            publish(request, num_computed_tokens)

    cache.allocate_slots, cache.cache_blocks = allocate_slots, cache_blocks

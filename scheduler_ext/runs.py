"""The KV of agents' runs between their turns.

vLLM evicts the blocks that were freed first. Those belong to the run that has waited longest for a tool, while the
blocks of runs that have ended stay. So blocks that no run will come back for are moved to the front of its queue.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from scheduler_ext.protocol import RUN, RunTurn


@dataclass(slots=True)
class LastTurn:
    """What a run's last request on this engine left in the prefix cache."""

    number: int
    tokens: np.ndarray
    """Those whose KV it computed."""
    hashes: list[Any]
    adapter: str | None
    windows_from: int
    """The first block that may still hold a sliding window of an earlier turn."""
    is_stale: bool
    """Some of its KV is from older weights."""
    is_cleared: bool = False

    def lends_old_kv(self, request: Any) -> bool:
        """Only the turn that extends this one gets it, and only until it is preempted."""
        turn = _turn_of(request)
        is_next = turn is not None and turn.follows == self.number and not request.num_preemptions
        return is_next and self.is_stale and not self.is_cleared

    def shared_with(self, request: Any) -> int:
        """How many of the request's first tokens it computed."""
        tokens = _tokens_of(request)[: len(self.tokens)]
        return int(np.append(tokens != self.tokens[: len(tokens)], True).argmax())


def _turn_of(request: Any) -> RunTurn | None:
    params = request.sampling_params
    turn = params and params.extra_args and params.extra_args.get(RUN)
    return RunTurn(*turn) if turn else None


def _tokens_of(request: Any) -> np.ndarray:
    return np.array(request._all_token_ids, np.int32)


class _Turns:
    """Last turns by their runs' keys. Beyond `most_tokens` the oldest go, since their KV has been evicted."""

    def __init__(self, most_tokens: int) -> None:
        self.by_key: dict[str, LastTurn] = {}
        self._tokens, self._most_tokens = 0, most_tokens

    def put(self, key: str, last: LastTurn) -> None:
        self.by_key[key], self._tokens = last, self._tokens + len(last.tokens)
        while self._tokens > self._most_tokens:
            self.pop(next(iter(self.by_key)))

    def pop(self, key: str) -> LastTurn | None:
        if last := self.by_key.pop(key, None):
            self._tokens -= len(last.tokens)
        return last


class RunCache:
    """The last turn of each run, by the run's key."""

    def __init__(self, pool: Any, groups: Sequence[Any]) -> None:
        self._pool, self._groups = pool, [i for i, group in enumerate(groups) if group.prefix_cacheable]
        windows = {i: getattr(groups[i].manager_config.params, "sliding_window", None) for i in self._groups}
        self._windows = {group: window for group, window in windows.items() if window}
        tokens = pool.num_gpu_blocks * max((group.block_size for group in groups), default=1)
        # Shared prompts let runs have more tokens than the cache. A client that dies releases nothing.
        self._live, self._released = _Turns(8 * tokens), _Turns(tokens)

    def last_turn(self, request: Any) -> LastTurn | None:
        """A run that was released may come back, and find its KV still there."""
        if (turn := _turn_of(request)) is None:
            return None
        return self._live.by_key.get(turn.key) or self._released.by_key.get(turn.key)

    def finished(self, request: Any, *, is_stale: bool, is_cleared: bool) -> None:
        """Call it once vLLM has freed the request's blocks."""
        if not request.num_computed_tokens:
            return
        if (turn := _turn_of(request)) is None:
            if self._live.by_key:
                self._evict_first(request.block_hashes, self._groups)
            return
        size, before = self._pool.hash_block_size, self.forget(request)
        tokens = _tokens_of(request)[: min(request.num_computed_tokens, request.num_tokens - 1)]
        start = before.windows_from if before else request.num_prompt_tokens // size
        end = max((request.num_prompt_tokens - max(self._windows.values(), default=0)) // size - 1, start)
        if self._windows:
            self._pool.deprioritize_blocks(self._blocks(request.block_hashes[start:end], self._windows))
        adapter = request.lora_request and request.lora_request.lora_name
        last = LastTurn(turn.number, tokens, request.block_hashes, adapter, end, is_stale, is_cleared)
        self._live.put(turn.key, last)

    def release(self, keys: Iterable[str]) -> None:
        """These runs have ended, or have given up their room."""
        for key in keys:
            if last := self._live.pop(key):
                self._released.put(key, last)
                self._evict_first([] if last.is_cleared else last.hashes, self._groups)

    def forget(self, request: Any) -> LastTurn | None:
        """Drops its run's last turn."""
        turn = _turn_of(request)
        return (self._live.pop(turn.key) or self._released.pop(turn.key)) if turn else None

    def weights_changed(self, adapter: str | None = None, *, cleared: bool = False) -> None:
        """Those of one adapter, or else the base's, on which every run depends."""
        for last in (*self._live.by_key.values(), *self._released.by_key.values()):
            if adapter in (None, last.adapter):
                last.is_stale, last.is_cleared = True, last.is_cleared or cleared

    def _evict_first(self, hashes: Sequence[Any], groups: Iterable[int]) -> None:
        """Leaves out the prefix that another run has too. A block's hash covers every token up to its end."""
        shared = 0
        for other in (last.hashes for last in self._live.by_key.values() if not last.is_cleared):
            length = min(len(hashes), len(other))
            if shared < length and hashes[shared] == other[shared]:
                shared = bisect_left(range(length), True, shared, key=lambda i: hashes[i] != other[i])
        self._pool.deprioritize_blocks(self._blocks(hashes[shared:], groups))

    def _blocks(self, hashes: Sequence[Any], groups: Iterable[int]) -> list[Any]:
        """From the last, since a prefix is of use without its end."""
        found = (self._pool.get_cached_block(each, [group]) for each in reversed(hashes) for group in groups)
        return list({blocks[0].block_id: blocks[0] for blocks in found if blocks}.values())


def describe_cache(groups: Sequence[Any], vllm_config: Any) -> tuple[float, int, list[tuple[int, float]]]:
    """The blocks that a context takes: for each token, for each request, and for each token of a sliding window."""
    per_token, per_request, windows = 0.0, 0, []
    longest = vllm_config.model_config.max_model_len
    for group in groups:
        params, most = group.manager_config.params, group.max_allocated_blocks_per_request(vllm_config)
        if window := getattr(params, "sliding_window", None) or getattr(params, "attention_chunk_size", None):
            windows.append((window, 1 / group.block_size))
            per_request += 1
        elif issubclass(group.manager_cls, FullAttentionManager):
            per_token += most / math.ceil(longest / group.block_size) / group.block_size
            per_request += 1
        else:
            per_request += most
    return per_token, per_request, windows

"""The defaults of a GPU engine that depend on the device and the model. Each yields to the user's own setting."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from rollout.weights.manifest import Layout
from rollout.weights.plan import SETTINGS, nbytes_of

_COMMUNICATOR_BYTES = 1 << 30
"""An allowance for the NCCL communicator of a sync, which is made after vLLM has sized the KV cache."""
_CONTEXT_BYTES = 2 << 30
"""An allowance for the CUDA context and vLLM's own communicators, which vLLM's budget does not count."""
_RELOAD_LAYERS = 3
"""With less free memory than this many times its largest layer, vLLM unmaps the KV cache during each update."""
_LEAST_UTILIZATION = 0.9

_BLOCK = re.compile(r".*?\.\d+\.[^.]+")
_GRAPH_SIZES = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "decode_cudagraph_capture_request_sizes",
    "max_decode_cudagraph_capture_requests",
    "max_decode_cudagraph_capture_tokens",
)


def memory_args(args: Mapping[str, Any], layout: Layout, total_bytes: int) -> dict[str, Any]:
    """A `gpu_memory_utilization` that leaves a sync its room. vLLM's own default gives all to the KV cache."""
    if args.get("gpu_memory_utilization") is not None:
        return {}
    ranks = args["tensor_parallel_size"]
    room = _COMMUNICATOR_BYTES + _CONTEXT_BYTES + _RELOAD_LAYERS * _largest_layer(layout) / ranks
    most = max(math.floor(100 * (1 - room / total_bytes)) / 100, _LEAST_UTILIZATION)
    if not (kv_bytes := args.get("kv_cache_memory_bytes")):
        return {"gpu_memory_utilization": most}
    # vLLM now only checks that this share is free at start. Asking for more than the engine needs would fail
    # beside a trainer.
    receiver = args["additional_config"][SETTINGS]
    staging = receiver["image_bytes"] if receiver["mode"] in ("auto", "device") else 0
    needed = kv_bytes + receiver["image_bytes"] / ranks + staging + 2 * receiver["buffer_bytes"] + room
    return {"gpu_memory_utilization": min(math.ceil(100 * needed / total_bytes) / 100, most)}


def _largest_layer(layout: Layout) -> int:
    """An upper bound: vLLM fuses tensors only within one block's attention, or its MLP or experts."""
    sizes = Counter[str]()
    for spec in layout.tensors:
        block = _BLOCK.match(spec.name)
        sizes[block[0] if block else spec.name] += nbytes_of(spec)
    return max(sizes.values())


def graph_args(args: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """The arguments that widen the decode graphs of `config` to a full batch, if they need it.

    On an H100 vLLM captures up to 512 tokens, so with three draft tokens only 128 requests would get a graph.
    """
    given, graphs = args.get("compilation_config") or {}, config.compilation_config
    if not isinstance(given, dict) or any(
        at.get(key) is not None for at in (given, args) for key in _GRAPH_SIZES
    ):
        return {}
    sequences = config.scheduler_config.max_num_seqs
    if not graphs.cudagraph_capture_sizes or (graphs.max_decode_cudagraph_capture_requests or 0) >= sequences:
        return {}
    # Setting any size turns off vLLM's tuning of the others for this model, so its result is passed on.
    sizes = {"prefill_cudagraph_capture_token_sizes": graphs.prefill_cudagraph_capture_token_sizes}
    return {"compilation_config": sizes | given | {"max_decode_cudagraph_capture_requests": sequences}}

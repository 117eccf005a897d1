"""The defaults of a GPU engine that depend on the device and the model. Each yields to the user's own setting."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from rollout.models.layout import Layout, TensorSpec
from rollout.protocol.manifest import SETTINGS, nbytes_of

_COMMUNICATOR_BYTES = 1 << 30
"""An allowance for the NCCL communicator of a sync, which is made after vLLM has sized the KV cache."""
_CONTEXT_BYTES = 2 << 30
"""An allowance for the CUDA context and vLLM's own communicators, which vLLM's budget does not count."""
_RELOAD_LAYERS = 3
"""With less free memory than this many times its largest layer, vLLM unmaps the KV cache during each update."""
_LEAST_UTILIZATION = 0.9
_STATE_SHARE = 0.8
"""Of a hybrid model's cache. Each request needs attention blocks too, and activations need their room."""

_RECURRENT = re.compile("linear|mamba|hybrid|conv")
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
    layer = _largest_layer(layout) / args["tensor_parallel_size"]
    room = _COMMUNICATOR_BYTES + _CONTEXT_BYTES + _RELOAD_LAYERS * layer
    most = max(math.floor(100 * (1 - room / total_bytes)) / 100, _LEAST_UTILIZATION)
    if not (kv_bytes := args.get("kv_cache_memory_bytes")):
        return {"gpu_memory_utilization": most}
    # vLLM now only checks that this share is free at start. Beside a trainer, no more may be free than a dead
    # engine has just given back.
    return {"gpu_memory_utilization": min((kv_bytes + _weights_bytes(args)) / total_bytes, most)}


def _weights_bytes(args: Mapping[str, Any]) -> float:
    """What a rank holds of the weights: its shard, the bucket buffers, and a staging copy if it must."""
    receiver = args["additional_config"][SETTINGS]
    ranks = args["tensor_parallel_size"] * args["pipeline_parallel_size"]
    share = sum(nbytes_of(TensorSpec(*spec)) for spec in receiver["specs"]) / ranks
    return share * (2 if receiver["mode"] == "device" else 1) + 2 * min(receiver["bucket_bytes"], share)


def batch_args(args: Mapping[str, Any], config: Any, total_bytes: int) -> dict[str, Any]:
    """A `max_num_seqs` for a model with recurrent layers, if its cache cannot hold the states of the default.

    No more requests than that could run at once, and vLLM refuses to start with many more.
    """
    if args.get("max_num_seqs") or args.get("max_num_active_seqs") or not (state := _state_bytes(config)):
        return {}
    budget = args["gpu_memory_utilization"] * total_bytes
    cache = args.get("kv_cache_memory_bytes") or budget - _weights_bytes(args)
    most = int(_STATE_SHARE * cache / state)
    return {"max_num_seqs": most} if 0 < most < config.scheduler_config.max_num_seqs else {}


def _state_bytes(config: Any) -> int:
    """Of one request on one rank, over all its Mamba or linear-attention layers."""
    model, text = config.model_config, config.model_config.hf_text_config
    if not (model.is_hybrid or model.is_attention_free):
        return 0
    kind, _ = model.registry.resolve_model_cls(model.architecture, model_config=model)
    if not hasattr(kind, "get_mamba_state_shape_from_config"):
        return 0
    states = zip(
        kind.get_mamba_state_shape_from_config(config),
        kind.get_mamba_state_dtype_from_config(config),
        strict=False,
    )
    types = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ()
    parallel = config.parallel_config
    recurrent = sum(bool(_RECURRENT.search(each)) for each in types)
    layers = math.ceil(recurrent / parallel.pipeline_parallel_size) or model.get_num_layers(parallel)
    return layers * sum(math.prod(shape) * dtype.itemsize for shape, dtype in states)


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

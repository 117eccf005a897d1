"""A 70B and a 235B model without values: what each trainer rank holds, and what each engine rank asks for.

Both sides are the real code: FSDP2 around transformers' class, and vLLM's CUDA class with its own load plan.
Neither plans for parameters on the meta device, so those get address space that is never touched.
The engine's side needs a process in which `tests.rehearsal.pretend` is installed.
"""

from __future__ import annotations

import json
import struct
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import ServiceConfig
from rollout.models.headers import read_layout
from rollout.sources import WeightSource
from rollout.weights.plan import SourceSlice
from rollout.weights.sharding import Box, EngineSharding, rects_of
from tests import tiny, trainers
from tests.rehearsal import on_cuda, pretend
from trainer_bridge.shard_reader import held_boxes

_SHARED = {"num_attention_heads": 64, "head_dim": 128, "tie_word_embeddings": False, "dtype": "bfloat16"}
MODELS: dict[str, dict[str, Any]] = {
    "Llama 3 70B": _SHARED
    | {"model_type": "llama", "vocab_size": 128_256, "num_hidden_layers": 80, "hidden_size": 8192}
    | {"intermediate_size": 28_672, "num_key_value_heads": 8},
    "Qwen3 235B": _SHARED
    | {"model_type": "qwen3_moe", "vocab_size": 151_936, "num_hidden_layers": 94, "hidden_size": 4096}
    | {"moe_intermediate_size": 1536, "num_experts": 128, "num_experts_per_tok": 8, "num_key_value_heads": 4},
}


def _on_meta(config: Any) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def write_hollow_checkpoint(folder: Path, settings: dict[str, Any]) -> None:
    """Its weights are a hole in a sparse file. Experts lie one by one, as published checkpoints have them."""
    model, header, end = _on_meta(AutoConfig.for_model(**settings)), {}, 0
    model.config.architectures = [type(model).__name__]
    for name, tensor in trainers.per_expert(model).items():
        header[name] = {
            "dtype": "BF16",
            "shape": tensor.shape,
            "data_offsets": [end, end := end + tensor.nbytes],
        }
    model.config.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    with (folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.truncate(file.write(struct.pack("<Q", len(text)) + text) + end)


def engine_rank(folder: str, rank: int, ranks: int) -> tuple[dict[str, list[Box]], int, float]:
    """The boxes that the rank wants, how many tensors have no planned load, and the seconds that took."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import start_reload
    from vllm.model_executor.model_loader.reload.direct import record_checkpoint_layout
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    from rollout.engine.worker.load_plan import LoadPlan

    setup = on_cuda.configure(ServiceConfig(model=folder, tensor_parallel=ranks, max_model_len=512))
    with pretend.as_rank(rank, ranks), set_current_vllm_config(setup.config), pretend.TensorsOnCpu():
        with set_default_torch_dtype(torch.bfloat16), torch.device("cpu"):
            model = initialize_model(setup.config)
        record_checkpoint_layout(model)
        plan, began = LoadPlan(model, setup.layout.tensors), time.perf_counter()
        start_reload(model)
        plan.trace()
    return plan.wanted(), len(plan.unplanned()), time.perf_counter() - began


def trainer_rank(
    folder: str, sharding: EngineSharding, rank: int, ranks: int
) -> tuple[list[SourceSlice], float, float]:
    """What the rank holds under FSDP2, and the bridge's seconds to find that, and to read it in each sync."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        model = trainers.fsdp2(_on_meta(AutoConfig.from_pretrained(folder)))
        model.to_empty(device="cpu")
        source, began = WeightSource(model, read_layout(folder, "bfloat16")), time.perf_counter()
        source.check()
        boxes = held_boxes(source, sharding, rank == 0)
        held = [
            SourceSlice(index, rect)
            for index, box in boxes
            for rect in rects_of(box, sharding.specs[index].shape)
        ]
        found = time.perf_counter()
        source.check()
        list(source.shards())
        return held, found - began, time.perf_counter() - found
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # or the next rank's tensors would get this one's mesh

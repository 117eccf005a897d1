"""Trainers of every kind around the tiny models, each with the plain model that it should amount to.

    trainer = KINDS["lora"](seed=1)
    folder = trainer.save_checkpoint(tmp_path)   # the same architecture, with other weights
    ...push trainer.model, with transform=trainer.transform; compare with trainer.reference

Those in `RANK_KINDS` need a default process group, and are built alike on every rank.
"""

import copy
import os
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from rollout.sampling import Sampling
from rollout.types import Trajectory
from tests import tiny

UNTIED = {"tie_word_embeddings": False}
PROJECTIONS = ["q_proj", "v_proj", "down_proj"]


@dataclass
class Trainer:
    model: object
    reference: nn.Module
    kind: str = "llama"
    overrides: dict = field(default_factory=dict)
    transform: Callable | None = None
    dtype: str = "float32"
    """The engine's dtype."""

    def save_checkpoint(self, folder):
        return tiny.save_model(folder, 0, self.kind, **self.overrides)


def make_model(seed, kind="llama", **overrides):
    """Norms and biases are random too, so that every tensor differs between seeds."""
    model = tiny.make_model(seed, kind, **overrides)
    _perturb((p for p in model.parameters() if p.ndim == 1), seed)
    return model


def _perturb(parameters, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        parameter.data.add_(0.1 * torch.randn(parameter.shape, generator=generator))


def scored(model, prompt, length, temperature=1.0, *, seed=0, version=0):
    """Random tokens, with the logprobs that an engine holding `model` would report for them."""
    ids = torch.randint(4, tiny.VOCAB, (prompt + length,), generator=torch.Generator().manual_seed(seed))
    with torch.no_grad():
        logits = model(ids[None]).logits[0, prompt - 1 : -1] / (temperature or 1.0)
    logprobs = logits.log_softmax(-1)[range(length), ids[prompt:]].tolist()
    prompt_ids, token_ids = ids[:prompt].tolist(), ids[prompt:].tolist()
    sampling = Sampling(temperature=temperature)
    return Trajectory(prompt_ids, token_ids, logprobs, [version] * length, sampling=sampling)


def plain(seed=1, wrap=lambda model: model, kind="llama", dtype="float32", **overrides):
    model = make_model(seed, kind, **overrides)
    reference = copy.deepcopy(model)
    for parameter in reference.parameters():
        parameter.data.copy_(parameter.data.to(getattr(torch, dtype)))
    return Trainer(wrap(model), reference, kind, overrides, dtype=dtype)


def with_lora(model, seed, *, adapter="default", **settings):
    """Adds an adapter that has been trained, so to speak: a new one would change nothing."""
    from peft import LoraConfig, PeftModel, get_peft_model

    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": PROJECTIONS} | settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if isinstance(model, PeftModel):
            model.add_adapter(adapter, config)
        else:
            model = get_peft_model(model, config, adapter)
    _perturb((p for name, p in model.named_parameters() if f".{adapter}" in name), seed)
    return model.eval()


def lora(seed=1, wrap=lambda model: model, kind="llama", overrides=None, **settings):
    model = with_lora(make_model(seed, kind, **overrides or {}), seed, **settings)
    reference = copy.deepcopy(model).merge_and_unload()
    return Trainer(wrap(model), reference, kind, overrides or {})


def wrap_layers(model, wrap):
    layers = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    for index, layer in enumerate(layers):
        layers[index] = wrap(layer)
    return model


def compiled(model):
    return torch.compile(model, backend="eager")


def checkpointed(model):
    return wrap_layers(model, checkpoint_wrapper)


def nested(model):
    return compiled(wrap_layers(model, lambda layer: compiled(checkpoint_wrapper(layer))))


def strided(model):
    def spread(tensor):
        return tensor.T.contiguous().T if tensor.ndim == 2 else tensor.repeat_interleave(2)[::2]

    return {name: spread(tensor) for name, tensor in model.state_dict().items()}


def per_expert(model):
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, model.state_dict())


def own_layout(seed=1):
    """A trainer with names of its own, one matrix for gate and up, and a value head."""

    def transform(tensors):
        for name, tensor in tensors:
            name = name.replace("blocks.", "model.layers.")
            if name.endswith("fc1.weight"):
                gate, up = tensor.chunk(2)
                yield name.replace("fc1", "gate_proj"), gate
                yield name.replace("fc1", "up_proj"), up
            elif name != "value_head.weight":
                yield name, tensor

    reference = make_model(seed)
    weights = {n.replace("model.layers.", "blocks."): t.clone() for n, t in reference.state_dict().items()}
    for mlp in ("blocks.0.mlp", "blocks.1.mlp"):
        halves = [weights.pop(f"{mlp}.{half}_proj.weight") for half in ("gate", "up")]
        weights[f"{mlp}.fc1.weight"] = torch.cat(halves)
    return Trainer(weights | {"value_head.weight": torch.ones(1, 64)}, reference, transform=transform)


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def fsdp2(model, **settings):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    settings.setdefault("mesh", init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    return fully_shard(wrap_layers(model, partial(fully_shard, **settings)), **settings)


def fsdp1(model, **settings):
    """Each decoder layer is a unit, and so is each LoRA factor, as PEFT's own policy has it."""
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import CustomPolicy

    def is_unit(module):
        is_factor = has_lora and isinstance(module, nn.Linear) and module.weight.requires_grad
        return is_factor or type(module).__name__.endswith("DecoderLayer")

    has_lora = hasattr(model, "peft_config")
    policy, device = CustomPolicy(is_unit), torch.device("cpu")
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device, **settings)


DEEPSPEED = Path(sys.prefix, "deepspeed")


def zero3(model, bfloat16=False):
    sys.path.append(str(DEEPSPEED))
    os.environ["LOCAL_RANK"] = str(torch.distributed.get_rank())
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # optional, and minutes to compile
    zero = {"stage": 3, "stage3_param_persistence_threshold": 100, "reduce_bucket_size": 100_000}
    config = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": bfloat16}, "zero_optimization": zero}
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-2)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def export_of(weights, seed=None):
    """An export that overwrites each tensor once the next is asked for, and with a seed shuffles them."""

    def export():
        pairs = list((weights.state_dict() if isinstance(weights, nn.Module) else weights).items())
        if seed is not None:
            random.Random(seed() if callable(seed) else seed).shuffle(pairs)
        for name, tensor in pairs:
            yield name, (lent := tensor.clone(memory_format=torch.contiguous_format))
            lent.view(-1).view(torch.uint8).fill_(255)

    return export


KINDS = {
    "module": plain,
    "state_dict": partial(plain, wrap=lambda model: model.state_dict()),
    "named_parameters": partial(plain, wrap=lambda model: dict(model.named_parameters())),
    "compiled": partial(plain, wrap=compiled),
    "checkpointed": partial(plain, wrap=checkpointed),
    "nested": partial(plain, wrap=nested),
    "nested_state_dict": partial(plain, wrap=lambda model: nested(model).state_dict()),
    "strided": partial(plain, wrap=strided),
    "transform": own_layout,
    "lora": lora,
    "lora_nested": partial(lora, wrap=nested),
    "rslora": partial(lora, use_rslora=True, rank_pattern={"v_proj": 2}),
    "lora_modules_to_save": partial(lora, modules_to_save=["norm"]),
    # The kinds above share one architecture, and so can share an engine.
    "fp32_master": partial(plain, dtype="bfloat16"),
    "untied": partial(plain, **UNTIED),
    "lora_embeddings": partial(lora, overrides=UNTIED, target_modules=["embed_tokens", "lm_head"]),
    "lora_tokens": partial(lora, trainable_token_indices=[9, 5]),
    "gpt2": partial(plain, kind="gpt2"),
    "lora_gpt2": partial(lora, kind="gpt2", target_modules=["c_proj"], fan_in_fan_out=True, lora_bias=True),
    "moe": partial(plain, kind="qwen3_moe"),
    "moe_per_expert": partial(plain, kind="qwen3_moe", wrap=per_expert),
    "lora_moe": partial(
        lora,
        kind="qwen3_moe",
        target_modules=["q_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj", "gate.weight"],
    ),
    "mixtral": partial(plain, kind="mixtral"),
    "mixtral_state_dict": partial(plain, kind="mixtral", wrap=lambda model: model.state_dict()),
}

RANK_KINDS = {
    "ddp": partial(plain, wrap=ddp),
    "ddp_state_dict": partial(plain, wrap=lambda model: ddp(model).state_dict()),
    "ddp_lora": partial(lora, wrap=lambda model: compiled(ddp(model))),
    "fsdp2": partial(plain, wrap=fsdp2),
    "fsdp2_state_dict": partial(plain, wrap=lambda model: fsdp2(model).state_dict()),
    "fsdp2_nested": partial(plain, wrap=lambda model: compiled(fsdp2(checkpointed(model)))),
    "fsdp2_lora": partial(lora, wrap=fsdp2, r=3),  # a rank that two shards cannot split evenly
    "fsdp2_lora_tokens": partial(lora, wrap=fsdp2, trainable_token_indices=[9, 5, 300]),
    "fsdp1": partial(plain, wrap=fsdp1),
    "fsdp1_own_parameters": partial(plain, wrap=partial(fsdp1, use_orig_params=True)),
    "fsdp1_lora": partial(lora, wrap=fsdp1, r=3),
    "fsdp1_moe": partial(plain, kind="qwen3_moe", wrap=fsdp1),
    "fsdp2_moe": partial(plain, kind="qwen3_moe", wrap=fsdp2),
}

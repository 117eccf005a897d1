"""Drafters for the tiny Llama of `tests.tiny`. Each is often right and often wrong, with no training."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.tiny import make_model, make_tokenizer


def save_draft_model(folder, seed=0, noise=0.01):
    """The target model of that seed, with a little noise in its weights."""
    model = make_model(seed)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight += noise * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(Path(folder))


def save_eagle_head(folder, seed=0):
    """An EAGLE head that mostly reads the token's embedding, and runs copies of the target's layers on it."""
    target = make_model(seed)
    weights = {
        name: weight.clone() for name, weight in target.model.layers.state_dict(prefix="layers.").items()
    }
    # EAGLE's first layer has no input norm, so its projections take over the norm's usual scale.
    del weights["layers.0.input_layernorm.weight"]
    scale = target.model.embed_tokens.weight.detach().square().mean().rsqrt()
    for projection in "qkv":
        weights[f"layers.0.self_attn.{projection}_proj.weight"] *= scale
    identity = torch.eye(target.config.hidden_size)
    weights["fc.weight"] = torch.cat([identity, 0.001 * identity], dim=1)

    target.config.architectures = ["LlamaForCausalLM"]
    target.config.save_pretrained(folder)
    save_file(weights, Path(folder) / "model.safetensors")
    return str(Path(folder))

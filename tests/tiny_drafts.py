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


def save_eagle3_head(folder, seed=0):
    """An EAGLE-3 head with a smaller vocabulary. It runs the target's first layer on the token's embedding."""
    target, kept = make_model(seed), 300
    layer = target.model.layers[0].state_dict(prefix="midlayer.")
    weights = {name: weight.clone() for name, weight in layer.items()}
    for name in [f"midlayer.self_attn.{projection}_proj.weight" for projection in "qkv"]:
        weights[name] = torch.cat([weights[name], torch.zeros_like(weights[name])], 1)
    size = target.config.hidden_size
    weights |= {"midlayer.hidden_norm.weight": torch.ones(size), "norm.weight": torch.ones(size)}
    weights |= {
        "fc.weight": 0.01 * torch.eye(size).repeat(1, 3),
        "lm_head.weight": target.lm_head.weight[:kept].clone(),
    }
    weights |= {
        "d2t": torch.zeros(kept, dtype=torch.long),
        "t2d": torch.arange(target.config.vocab_size) < kept,
    }

    changes = {"num_hidden_layers": 1, "draft_vocab_size": kept, "tie_word_embeddings": False}
    target.config.update(changes | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}})
    target.config.architectures = ["LlamaForCausalLMEagle3"]
    target.config.save_pretrained(folder)
    save_file({name: weight.detach() for name, weight in weights.items()}, Path(folder) / "model.safetensors")
    return str(Path(folder))

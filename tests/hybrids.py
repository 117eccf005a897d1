"""Two-layer hybrid models in Qwen's shapes, with MTP heads that are often right, and often wrong."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

from tests import tiny

_LAYERS = dict(
    layer_types=["linear_attention", "full_attention"],
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    tie_word_embeddings=False,
    mtp_num_hidden_layers=1,
)
_EXPERTS = dict(
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=64,
    shared_expert_intermediate_size=64,
    num_nextn_predict_layers=1,
)
_VISION = dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=64)
KINDS = ("qwen3_5_text", "qwen3_5", "qwen3_next")


def make_hybrid(seed=0, kind="qwen3_5_text"):
    """`qwen3_5` is the published shape, with a vision tower."""
    if kind == "qwen3_5":
        return _with_tower(make_hybrid(seed))
    model = tiny.make_model(seed, kind, **_LAYERS | ({} if kind == "qwen3_5_text" else _EXPERTS))
    with torch.no_grad():
        model.model.layers[0].linear_attn.A_log.fill_(-3.0)  # or a wrong state would be forgotten at once
        model.model.embed_tokens.weight.mul_(30)  # so that the last token often decides the next
    return model


def _with_tower(text_model):
    text = text_model.config.to_dict()
    text["rope_parameters"] |= dict(mrope_section=[2, 1, 1], mrope_interleaved=True)
    marks = dict(image_token_id=316, video_token_id=317, vision_start_token_id=318, vision_end_token_id=319)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = Qwen3_5Config(text_config=text, vision_config=_VISION, tie_word_embeddings=False, **marks)
        whole = Qwen3_5ForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(text_model.model.state_dict())
    whole.lm_head.load_state_dict(text_model.lm_head.state_dict())
    return whole


def mtp_head(stored):
    """From a model's stored tensors: a copy of its attention layer, run on the token's embedding alone."""
    head = {
        f"mtp.layers.0.{name.partition('.layers.1.')[2]}": weight.clone()
        for name, weight in stored.items()
        if ".layers.1." in name
    }
    scale = next(weight for name, weight in stored.items() if "embed_tokens" in name).std()
    head["mtp.fc.weight"] = scale * torch.eye(64, 128)
    return head | {
        f"mtp.{name}.weight": torch.zeros(64)
        for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }


def save_hybrid(folder, seed=0, kind="qwen3_5_text"):
    make_hybrid(seed, kind).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    stored = load_file(file := Path(folder, "model.safetensors"))
    save_file(
        {name: weight.clone() for name, weight in stored.items()} | mtp_head(stored), file, {"format": "pt"}
    )
    return str(folder)


def rounding(folder):
    """The most that float32 moves a saved model's logprobs. Linear attention rounds about five times as much."""
    return 5e-4 if "linear_attention" in Path(folder, "config.json").read_text() else 1e-4

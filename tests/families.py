"""Tiny random checkpoints of today's model families, with the tensor names and layouts that they are published in."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from rollout.models import vision
from tests import tiny, vlms

_TEXT = dict(
    vocab_size=tiny.VOCAB,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    max_position_embeddings=4096,
    tie_word_embeddings=False,
    pad_token_id=tiny.PAD,
    bos_token_id=tiny.BOS,
    eos_token_id=tiny.EOS,
)
_TIED = dict(tie_word_embeddings=True)
_EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=96)
# More than ten, so that a sort by text would misplace one.
_QWEN_EXPERTS = dict(_EXPERTS, num_experts=12, norm_topk_prob=True)
_SHARED = dict(shared_expert_intermediate_size=96)
_GROUPED = dict(_EXPERTS, n_routed_experts=4, n_group=1, topk_group=1, n_shared_experts=1)
_DEEPSEEK = dict(
    _GROUPED,
    first_k_dense_replace=1,
    topk_method="noaux_tc",
    scoring_func="sigmoid",
    num_nextn_predict_layers=1,
)
_GATED_DELTA = dict(
    layer_types=["linear_attention", "full_attention"], linear_num_key_heads=2, linear_num_value_heads=4
)
_QWEN_VISION = dict(depth=1, hidden_size=64, intermediate_size=64, num_heads=2, out_hidden_size=128)
_GEMMA_VISION = dict(
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    image_size=28,
    patch_size=14,
    vision_use_head=False,
)


def _qwen_vl(text, sections, **rope):
    rope |= dict(rope_type="default", rope_theta=1e6, mrope_section=sections, mrope_interleaved=True)
    tower = dict(_QWEN_VISION, deepstack_visual_indexes=[0] if "layer_types" not in text else [])
    return dict(
        text_config=_TEXT | text | {"rope_parameters": rope}, vision_config=tower, tie_word_embeddings=False
    )


def _without(settings, key):
    return {name: value for name, value in settings.items() if name != key}


def _with_mtp(name):
    return lambda tensors: tensors | {name: torch.ones(128, 256, dtype=torch.bfloat16)}


def _siglip_prefix(tensors):
    return {
        re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", n): t
        for n, t in tensors.items()
    }


def _transposed_experts(tensors):
    return {name: tensor.mT if ".experts." in name else tensor for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Family:
    architecture: str
    settings: dict
    landmarks: dict
    """Names that the published checkpoints have, with the shapes that they take at this size."""
    publish: Callable = lambda tensors: tensors
    """From what `save_pretrained` writes to the published layout."""
    fused: bool = False
    """It is published as transformers holds it, although transformers knows an older layout too."""

    def save(self, folder, seed, **changes):
        """Every tensor is random, so none is the same under two seeds. `changes` are to sizes that it sets."""
        settings = copy.deepcopy(self.settings)
        text = settings.get("text_config", settings)
        text |= {key: value for key, value in changes.items() if key in text}
        kind = getattr(transformers, self.architecture)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            model = kind(kind.config_class(**settings))
            for tensor in model.state_dict().values():
                tensor.add_(0.05 * torch.randn(tensor.shape))
        model.bfloat16().save_pretrained(folder, save_original_format=not self.fused)
        file = Path(folder, "model.safetensors")
        tensors = {
            name: tensor.contiguous().clone() for name, tensor in self.publish(load_file(file)).items()
        }
        assert changes or {name: tuple(tensors[name].shape) for name in self.landmarks} == self.landmarks
        save_file(tensors, file, {"format": "pt"})
        tiny.make_tokenizer().save_pretrained(folder)
        return Path(folder)

    @property
    def has_vision(self):
        return "vision_config" in self.settings

    @property
    def takes_images(self):
        return self._model_type in vision.FAMILIES

    def add_processor(self, folder):
        vlms.make_processor(self._model_type).save_pretrained(folder)

    @property
    def _model_type(self):
        return getattr(transformers, self.architecture).config_class.model_type


FAMILIES = {
    "Llama 3": Family("LlamaForCausalLM", _TEXT, {"model.layers.0.self_attn.k_proj.weight": (128, 128)}),
    "Qwen3": Family("Qwen3ForCausalLM", _TEXT | _TIED, {"model.layers.0.self_attn.q_norm.weight": (64,)}),
    "Qwen3 MoE": Family(
        "Qwen3MoeForCausalLM",
        _TEXT | _QWEN_EXPERTS,
        {"model.layers.1.mlp.experts.11.up_proj.weight": (96, 128)},
    ),
    "Qwen3-Next": Family(
        "Qwen3NextForCausalLM",
        _TEXT | _QWEN_EXPERTS | _SHARED | _GATED_DELTA,
        {"model.layers.0.linear_attn.in_proj_ba.weight": (8, 128), "mtp.fc.weight": (128, 256)},
        _with_mtp("mtp.fc.weight"),
    ),
    "Qwen3.5": Family(
        "Qwen3_5ForConditionalGeneration",
        _qwen_vl(_GATED_DELTA, [3, 3, 2], partial_rotary_factor=0.25),
        {"model.language_model.layers.0.linear_attn.A_log": (4,), "model.visual.merger.norm.weight": (64,)},
        _with_mtp("mtp.fc.weight"),
    ),
    "Qwen3.5 MoE": Family(
        "Qwen3_5MoeForConditionalGeneration",
        _qwen_vl(_GATED_DELTA | _QWEN_EXPERTS | _SHARED, [3, 3, 2], partial_rotary_factor=0.25),
        {"model.language_model.layers.0.mlp.experts.gate_up_proj": (12, 192, 128)},
        _with_mtp("mtp.fc.weight"),
        fused=True,
    ),
    "Qwen2.5-VL": Family(
        "Qwen2_5_VLForConditionalGeneration",
        dict(
            text_config=_TEXT
            | dict(
                head_dim=32,
                num_key_value_heads=4,
                rope_parameters=dict(rope_theta=1e6, mrope_section=[6, 5, 5]),
            ),
            vision_config=_QWEN_VISION | dict(fullatt_block_indexes=[0]),
            tie_word_embeddings=False,
        ),
        {"model.norm.weight": (128,), "visual.blocks.0.attn.qkv.weight": (192, 64)},
    ),
    "Qwen3-VL": Family(
        "Qwen3VLForConditionalGeneration",
        _qwen_vl({}, [12, 10, 10]),
        {"model.language_model.norm.weight": (128,), "model.visual.blocks.0.attn.qkv.weight": (192, 64)},
    ),
    "Qwen3-VL MoE": Family(
        "Qwen3VLMoeForConditionalGeneration",
        _qwen_vl(_QWEN_EXPERTS, [12, 10, 10]),
        {
            "model.language_model.layers.0.mlp.experts.gate_up_proj": (12, 128, 192),
            "model.language_model.layers.0.mlp.experts.down_proj": (12, 96, 128),
        },
        _transposed_experts,
        fused=True,
    ),
    "SmolVLM": Family(
        "Idefics3ForConditionalGeneration",
        dict(
            text_config=_TEXT | dict(model_type="llama"),
            vision_config=_without(_GEMMA_VISION, "vision_use_head"),
            pad_token_id=tiny.PAD,
        ),
        {
            "model.text_model.norm.weight": (128,),
            "model.connector.modality_projection.proj.weight": (128, 256),
        },
    ),
    "Gemma 3 1B": Family(
        "Gemma3ForCausalLM", _TEXT | _TIED, {"model.layers.0.pre_feedforward_layernorm.weight": (128,)}
    ),
    "Gemma 3": Family(
        "Gemma3ForConditionalGeneration",
        dict(text_config=_TEXT | _TIED, vision_config=_GEMMA_VISION, mm_tokens_per_image=4),
        {
            "language_model.model.norm.weight": (128,),
            "vision_tower.vision_model.post_layernorm.weight": (64,),
        },
        _siglip_prefix,
    ),
    "GLM-4 MoE": Family(
        "Glm4MoeForCausalLM",
        _TEXT | _DEEPSEEK,
        {
            "model.layers.1.mlp.gate.e_score_correction_bias": (4,),
            "model.layers.2.eh_proj.weight": (128, 256),
        },
        _with_mtp("model.layers.2.eh_proj.weight"),
    ),
    "gpt-oss": Family(
        "GptOssForCausalLM",
        _TEXT | dict(max_position_embeddings=131072, num_local_experts=4, num_experts_per_tok=2),
        {"model.layers.0.mlp.experts.gate_up_proj": (4, 128, 512), "model.layers.0.self_attn.sinks": (4,)},
    ),
    "DeepSeek V3": Family(
        "DeepseekV3ForCausalLM",
        _without(_TEXT, "head_dim") | _DEEPSEEK | dict(num_key_value_heads=4, q_lora_rank=128),
        {
            "model.layers.0.self_attn.kv_a_proj_with_mqa.weight": (576, 128),
            "model.layers.1.mlp.experts.3.gate_proj.weight": (96, 128),
        },
        _with_mtp("model.layers.2.eh_proj.weight"),
    ),
    "Nemotron-H": Family(
        "NemotronHForCausalLM",
        _without(_TEXT, "num_hidden_layers")
        | _GROUPED
        | dict(hybrid_override_pattern="M*E-", mamba_num_heads=8, mamba_head_dim=64, n_groups=2)
        | dict(moe_shared_expert_intermediate_size=96),
        {
            "backbone.embeddings.weight": (320, 128),
            "backbone.layers.2.mixer.experts.3.up_proj.weight": (96, 128),
        },
    ),
}

"""What a trainer computes with besides the tensors that it sends: its config, rotary frequencies, dtypes and base."""

import copy
import json

import peft
import pytest
import torch
import transformers
from torch import nn

from rollout import WeightsError
from rollout.alignment import audit
from rollout.models.configs import config_difference, with_overrides
from rollout.models.float32 import refuse_rounded, rounded_hashes
from rollout.models.pretrained import load_language_model, parse_config
from rollout.models.rotary import rotary_frequencies
from rollout.sources.lora import LoraModel
from rollout.sources.lora_base import base_tensors, fingerprint
from tests import hybrids, tiny, trainers
from tests.families import FAMILIES
from trainer_bridge import restore_float32

YARN = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=256)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_as_it_is_loaded_has_its_checkpoints_settings(tmp_path, name):
    served = parse_config((FAMILIES[name].save(tmp_path, 0) / "config.json").read_text())
    for towers in {False, FAMILIES[name].has_vision}:
        model = load_language_model(tmp_path, towers=towers, dtype=torch.bfloat16)
        model.config.get_text_config().update(dict(use_cache=False, pad_token_id=7, attention_dropout=0.1))
        assert config_difference(model.config, served) is None
        found = rotary_frequencies(model)
        assert not any(each.is_rounded() or each.is_foreign() for each in found)
        assert bool(found) == (name != "Nemotron-H")
        assert all(each.is_rounded() for each in rotary_frequencies(model.bfloat16().float()))


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("llama", "rope_parameters", YARN),
        ("llama", "rope_parameters", dict(rope_type="default", rope_theta=5e5)),
        ("llama", "rms_norm_eps", 1e-3),
        ("llama", "hidden_act", "gelu"),
        ("mistral", "sliding_window", 16),
        ("gemma2", "final_logit_softcapping", 5.0),
        ("granite", "logits_scaling", 2.0),
        ("qwen3_moe", "num_experts_per_tok", 1),
        ("qwen3_moe", "norm_topk_prob", True),
    ],
)
def test_another_setting_is_named_unless_the_service_overrides_it_too(kind, key, value):
    stored = transformers.AutoConfig.for_model(kind).to_json_string()
    trainer = transformers.AutoConfig.for_model(kind, **{key: copy.deepcopy(value)})
    assert config_difference(trainer, parse_config(stored)).startswith(f"its {key} is")
    assert config_difference(trainer, parse_config(with_overrides(stored, {key: value}))) is None


def test_overrides_of_a_section_are_merged_into_it():
    stored = transformers.Qwen3_5Config().to_json_string()
    changed = with_overrides(stored, {"text_config": {"rope_parameters": {"rope_theta": 5.0}}})
    before, after = (json.loads(each)["text_config"]["rope_parameters"] for each in (stored, changed))
    assert after == before | {"rope_theta": 5.0} and len(after) > 1


def test_the_audit_scores_a_cast_model_with_exact_frequencies_and_leaves_it_as_it_was():
    model = tiny.make_model()
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    cast = copy.deepcopy(model).bfloat16().float()
    rounded = cast.model.rotary_emb.inv_freq
    assert audit([trainers.scored(model, 300, 20)], {0: cast}).ok
    assert not audit([trainers.scored(cast, 300, 20)], {0: cast}).ok
    assert cast.model.rotary_emb.inv_freq is rounded


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_next"])
def test_a_hybrid_that_was_loaded_in_16_bits_gets_its_float32_tensors_back(tmp_path, kind):
    saved = hybrids.make_hybrid(0, kind)
    saved.get_decoder().layers[0].linear_attn.A_log.data.uniform_(-3, -2)
    saved.save_pretrained(tmp_path)
    hashes = rounded_hashes(str(tmp_path))
    name = next(name for name in hashes if name.endswith("A_log"))
    model = load_language_model(tmp_path, dtype=torch.bfloat16).bfloat16()
    held = model.get_decoder().layers[0].linear_attn.A_log
    for tensor in (held, held.float()):
        with pytest.raises(WeightsError, match=r"A_log is float32.*restore_float32"):
            refuse_rounded(name, tensor, hashes)
    restore_float32(model)
    refuse_rounded(name, held, hashes)
    assert held.equal(saved.get_decoder().layers[0].linear_attn.A_log)
    assert not any(each.is_rounded() for each in rotary_frequencies(model))
    model(torch.tensor([[5, 6, 7]])).logits.sum().backward()
    assert held.grad.dtype == torch.float32 and model.lm_head.weight.dtype == torch.bfloat16
    saved.bfloat16().save_pretrained(tmp_path)
    assert rounded_hashes(str(tmp_path)) == {}


def test_another_adapter_counts_if_it_is_stacked_or_merged_wherever_its_layers_are():
    model = tiny.with_lora(tiny.make_model(), target_modules=["q_proj"])
    source = LoraModel(model, "default")
    source.read()
    model.add_adapter("other", peft.LoraConfig(target_modules=["up_proj"]))
    source.read()
    model.base_model.set_adapter(["default", "other"])
    with pytest.raises(WeightsError, match="together with 'other'"):
        source.read()
    model.set_adapter("default")
    model.merge_adapter(["other"])
    with pytest.raises(WeightsError, match=r"'other' is merged into .*up_proj"):
        source.read()
    model.unmerge_adapter()
    model.base_model.model.model.layers[1].self_attn.q_proj.enable_adapters(False)
    with pytest.raises(WeightsError, match=r"disabled in model\.layers\.1"):
        source.read()


def test_the_fingerprint_follows_the_base_and_not_the_adapter():
    model = tiny.with_lora(tiny.make_model(intermediate_size=2048))
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    seen = [fingerprint(base_tensors(model)[0])]
    layer.lora_A.default.weight.data += 1
    assert fingerprint(base_tensors(model)[0]) == seen[0]
    with torch.no_grad():
        for change in (
            lambda: layer.weight[1, 1].add_(1),
            lambda: layer.weight.data.mul_(1.01),
            lambda: model.base_model.model.model.norm.weight.data[5].add_(1),
        ):
            change()
            seen.append(fingerprint(base_tensors(model)[0]))
            assert seen[-1] not in seen[:-1]


def test_quantised_layers_are_left_out_of_the_base_with_their_scales():
    model = tiny.make_model()
    everything = set(model.state_dict())
    layer = model.model.layers[0].mlp.up_proj
    layer.weight = nn.Parameter(torch.zeros(4096, 1, dtype=torch.uint8), requires_grad=False)
    layer.register_buffer("scales", torch.ones(4))
    tensors, quantised = base_tensors(tiny.with_lora(model))
    assert quantised and everything - set(tensors) == {"model.layers.0.mlp.up_proj.weight"}
    assert set(tensors) < everything
    model.config.quantization_config = {"quant_method": "bitsandbytes"}
    assert set(base_tensors(model)[0]) == {name for name in everything if "_proj" not in name}

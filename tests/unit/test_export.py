"""An export, in any order and with each tensor overwritten, must convert to what its Module does."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from rollout.errors import WeightsError
from rollout.models.fp8 import Fp8
from rollout.models.headers import read_layout, read_mtp_layout
from rollout.models.layout import Layout, TensorSpec
from rollout.sources.export import ExportConverter
from rollout.sources.quantised import open_source
from tests import tiny, trainers
from tests.families import FAMILIES
from tests.trainers import export_of

UP = "model.layers.1.mlp.up_proj.weight"


def converted(pairs, layout, head=None, transform=None, rounded=None):
    converter = ExportConverter(layout, head, transform, rounded or {})
    found = [(name, tensor.clone()) for name, tensor in converter.convert(iter(pairs))]
    assert len(found) == len(dict(found))
    return dict(found)


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    assert all(found[name].float().equal(wanted[name].float()) for name in wanted)


@pytest.mark.parametrize(
    "kind", ["module", "untied", "gpt2", "moe", "moe_per_expert", "mixtral", "transform"]
)
def test_any_order_gives_what_the_module_does(kind, tmp_path):
    trainer = trainers.KINDS[kind]()
    layout = read_layout(trainer.save_checkpoint(tmp_path), "float32")
    wanted = dict(open_source(trainer.reference, layout).tensors())
    for seed in range(3):
        assert_same(converted(export_of(trainer.model, seed)(), layout, transform=trainer.transform), wanted)


@pytest.mark.parametrize("family", ["Qwen3.5", *(name for name, each in FAMILIES.items() if each.fused)])
def test_a_family_in_transformers_form_or_the_checkpoints_gives_the_checkpoint(family, tmp_path):
    folder = FAMILIES[family].save(tmp_path, 0)
    layout, head = read_layout(str(folder), "bfloat16"), read_mtp_layout(str(folder), "bfloat16")
    stored = load_file(folder / "model.safetensors")
    wanted = {spec.name: stored[spec.name] for spec in layout.tensors}
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    model = getattr(transformers, architecture).from_pretrained(folder)
    assert_same(converted(export_of(model, 0)(), layout, head), wanted)
    wanted |= {spec.name: stored[spec.name] for spec in (head.tensors if head else ())}
    assert_same(converted(export_of(stored, 0)(), layout, head), wanted)


def test_a_vision_tower_may_be_left_out_but_not_half_of_an_mtp_head(tmp_path):
    folder = str(FAMILIES["Qwen3.5"].save(tmp_path, 0))
    layout, head = read_layout(folder, "bfloat16"), read_mtp_layout(folder, "bfloat16")
    text = {
        name: each for name, each in load_file(f"{folder}/model.safetensors").items() if "visual" not in name
    }
    assert converted(text.items(), layout, head).keys() == text.keys()
    head = Layout((*head.tensors, TensorSpec("mtp.last.weight", (4,), "bfloat16")))
    with pytest.raises(WeightsError, match=r"missing tensors: mtp\.last\.weight"):
        converted(text.items(), layout, head)


def test_it_is_quantised_as_a_module_is_unless_it_is_already(tmp_path):
    layout = read_layout(tiny.save_model(tmp_path), "bfloat16").quantised(Fp8(block=(32, 32)))
    wanted = dict(open_source(model := trainers.make_model(1), layout).tensors())
    assert UP in layout.quantised_names
    for weights in (model, wanted):
        assert_same(converted(export_of(weights, 0)(), layout), wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: [each for each in w.items() if each[0] != UP], f"missing tensors: {UP}"),
        (lambda w: [*w.items(), (UP, w[UP])], f"repeated tensors: {UP}"),
        (lambda w: [*w.items(), ("lm_head.weight", w["lm_head.weight"])], "repeated tensors: lm_head"),
        (lambda w: (w | {"value": torch.ones(1)}).items(), "unexpected tensors: value"),
        (lambda w: (w | {"q_proj.lora_A.weight": torch.ones(1)}).items(), "LoRA state dict"),
        (lambda w: (w | {UP: w[UP].T}).items(), rf"{UP} has shape \[64, 128\]"),
        (lambda w: (w | {UP: w[UP].long()}).items(), f"{UP} has dtype int64"),
        (lambda w: (w | {"lm_head.weight": w["lm_head.weight"] + 1}).items(), "the engine's model ties them"),
        (lambda w: [], "missing tensors: model"),
    ],
)
def test_a_faulty_export_is_refused_by_name(tiny_folder, change, message):
    with pytest.raises(WeightsError, match=message):
        converted(change(trainers.make_model(1).state_dict()), read_layout(tiny_folder, "float32"))


def test_a_rounded_float32_tensor_is_refused(tiny_folder):
    weights = trainers.make_model(1).bfloat16().state_dict()
    with pytest.raises(WeightsError, match=f"{UP} is float32 in the service's checkpoint"):
        converted(weights.items(), read_layout(tiny_folder, "float32"), rounded={UP: 0})

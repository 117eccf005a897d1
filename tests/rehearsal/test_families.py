"""Each family, from a transformers trainer through the bridge and the receiver into vLLM's CUDA model class."""

import functools
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rollout import ServiceConfig
from rollout.alignment import audit
from rollout.alignment.digests import GivenDigests
from rollout.engine import fp8_copy
from rollout.models.fp8 import Fp8
from rollout.models.headers import read_layout
from rollout.models.pretrained import load_language_model
from rollout.protocol.manifest import TAG_LENGTH
from rollout.sources import WeightSource
from rollout.sources.quantised import open_source
from tests import trainers
from tests.families import FAMILIES
from tests.rehearsal import on_cuda

EACH = pytest.mark.parametrize("name", FAMILIES)


def slow_but(quick, names):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return functools.cache(lambda name, seed: FAMILIES[name].save(tmp_path_factory.mktemp("family"), seed))


def whole_model(name, folder):
    kind = getattr(transformers, FAMILIES[name].architecture)
    model, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not loading["missing_keys"]
    return model


def synced(
    cuda, tmp_path, old, trainer, expected, update=(on_cuda.update,), lora=None, restores=False, **engine_args
):
    config = ServiceConfig(
        model=old, lora=lora, max_model_len=512, sync={"bucket_mb": 0.2}, engine_args=engine_args
    )
    source = open_source(trainer, cuda(on_cuda.layout_of, config))
    torch.save({name: tensor.clone() for name, tensor in source.tensors()}, tmp_path / "pushed")
    return cuda(*update, config, str(tmp_path / "pushed"), expected, restores=restores)


@EACH
def test_an_update_equals_a_cold_load_of_the_new_weights(cuda, published, tmp_path, name):
    old, new = published(name, 0), published(name, 1)
    result = synced(cuda, tmp_path, old, trainer := whole_model(name, new), new)
    assert len(result["parameters"]) > 10
    assert (result["unlike_cold"], result["unchanged"], result["moved"]) == ([], [], [])
    assert result["delta"] and result["planned"] > 0.5
    assert result["routers"] == ("experts" in str(FAMILIES[name].settings))
    # vLLM stores the exponential of this tensor, in another dtype.
    unread = (
        (["backbone.layers.0.mixer.A_log"], ["model.layers.0.mixer.A"]) if name == "Nemotron-H" else ([], [])
    )
    assert (result["unread"], result["missed_flips"]) == unread
    given = GivenDigests({v: {result["digest"][:TAG_LENGTH]: "bfloat16"} for v in range(3)}, [])
    for version, source in enumerate([str(new), trainer, str(old)]):
        given.take(version, source, trainer)
    assert [given.of(v, result["digest"]) == result["digest"] for v in range(3)] == [True, True, False]
    assert result["runs_as_loaded"] == (
        name
        in {"Llama 3", "Qwen3", "Qwen2.5-VL", "SmolVLM", "Qwen3-VL", "Gemma 3 1B", "Gemma 3"}
        | {"Qwen3 MoE", "Qwen3-VL MoE"}
    )
    assert not [
        each for each in result["via_host"] if not re.search(r"conv1d|dt_bias|A_log|mlp\.gate\.", each)
    ]


@pytest.mark.parametrize(
    "name", slow_but(["Qwen3 MoE", "Qwen3.5"], [name for name in FAMILIES if name != "gpt-oss"])
)
def test_an_fp8_update_equals_a_cold_load_of_the_new_weights_quantised(cuda, tmp_path, name):
    wide = dict.fromkeys(
        ["moe_intermediate_size", "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"],
        256,
    )
    for seed, age in enumerate(("old", "new")):
        fp8_copy.write(FAMILIES[name].save(tmp_path / age, seed, **wide), tmp_path / f"{age}-fp8", Fp8())
    trainer = whole_model(name, tmp_path / "new")
    result = synced(cuda, tmp_path, tmp_path / "old-fp8", trainer, tmp_path / "new-fp8")
    assert not [each for each in result["via_host"] if "experts" in each and "scale" not in each]
    assert result["refusal"] is None and len(result["fp8"]) >= 6
    assert (result["unlike_cold"], result["moved"]) == ([], [])
    assert not [each for each in result["unchanged"] + result["missed_flips"] if "weight" in each]
    assert result["delta"] and result["routers"] == any(
        "experts.w" in each or "_experts.w" in each for each in result["fp8"]
    )
    for source in (str(tmp_path / "new"), str(tmp_path / "new-fp8"), trainer):
        given = GivenDigests({0: {result["digest"][:TAG_LENGTH]: "bfloat16"}}, [], Fp8())
        given.take(0, source, trainer)
        assert given.of(0, result["digest"]) == result["digest"], given.obstacles


def test_a_weight_whose_last_block_is_partial_loads_for_the_checker(published, tmp_path):
    fp8_copy.write(published("DeepSeek V3", 0), tmp_path / "fp8", Fp8())
    name, stored = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight", {}
    for file in (tmp_path / "fp8").glob("*.safetensors"):
        stored |= load_file(file)
    loaded = load_language_model(tmp_path / "fp8", dtype=torch.float32).state_dict()[name]
    assert len(loaded) == 576
    assert loaded.equal(stored[name].float() * stored[f"{name}_scale_inv"].repeat_interleave(128, 0)[:576])


@pytest.mark.parametrize("how", ["torch", "numpy"])
def test_what_a_layer_derives_from_a_weight_that_stays_in_place_is_derived_again(
    cuda, published, tmp_path, how
):
    old, new = published("Qwen3", 0), published("Qwen3", 1)
    result = synced(cuda, tmp_path, old, whole_model("Qwen3", new), new, (on_cuda.update_deriving, how))
    assert result["in_place"] == 1 and not result["runs_as_loaded"]
    assert result["unlike_cold"] == [] and result["moved"]  # only the derived tensors are made anew


@pytest.mark.parametrize("name", ["Qwen3.5", "Qwen3.5 MoE"])
def test_a_trainer_without_the_vision_tower_updates_the_rest(cuda, published, tmp_path, name):
    old, new = published(name, 0), published(name, 1)
    trainer = transformers.AutoModelForCausalLM.from_pretrained(new, dtype=torch.float32)
    assert not any("visual" in key for key in trainer.state_dict())
    result = synced(cuda, tmp_path, old, trainer, new)
    assert (result["unlike_cold"], result["unchanged"]) == ([], [])


def test_a_vision_tower_that_the_engine_loaded_and_the_trainer_lacks_stays_as_it_is(
    cuda, published, tmp_path
):
    old, new = published("Qwen3.5", 0), published("Qwen3.5", 1)
    expected = shutil.copytree(new, tmp_path / "expected")
    tower = {
        name: tensor for name, tensor in load_file(old / "model.safetensors").items() if "visual" in name
    }
    save_file(load_file(new / "model.safetensors") | tower, expected / "model.safetensors")
    trainer = transformers.AutoModelForCausalLM.from_pretrained(new)
    result = synced(cuda, tmp_path, old, trainer, expected, language_model_only=False)
    assert result["unlike_cold"] == []
    assert result["unchanged"] == [name for name in result["parameters"] if "visual" in name] != []


@pytest.mark.parametrize(
    "name", slow_but(["Qwen3-VL"], [name for name, family in FAMILIES.items() if family.takes_images])
)
@pytest.mark.parametrize("pushed", [True, False])
def test_with_images_on_the_tower_is_updated_and_read_back(cuda, published, tmp_path, name, pushed):
    old, new = (shutil.copytree(published(name, seed), tmp_path / str(seed)) for seed in (0, 1))
    tensors = load_file(new / "model.safetensors")
    tower = read_layout(str(new), "bfloat16").optional
    if not pushed:
        tensors |= {
            name: tensor for name, tensor in load_file(old / "model.safetensors").items() if name in tower
        }
        save_file(tensors, new / "model.safetensors")
    for folder in (old, new):
        FAMILIES[name].add_processor(folder)
    trainer = {n: t for n, t in tensors.items() if (pushed or n not in tower) and not n.startswith("mtp.")}
    result = synced(cuda, tmp_path, old, trainer, new)
    seeing = [each for each in result["parameters"] if re.search("visual|vision|connector", each)]
    assert len(seeing) > 10 and result["unchanged"] == ([] if pushed else seeing)
    assert (result["unlike_cold"], result["moved"], result["unread"], result["missed_flips"]) == (
        [],
        [],
        [],
        [],
    )

    given = GivenDigests({0: {result["digest"][:TAG_LENGTH]: "bfloat16"}}, [])
    given.take(0, str(new), None)
    assert given.of(0, result["digest"]) == result["digest"]


def test_experts_that_start_at_zero_still_take_a_delta_in_the_layout_of_their_kernel(
    cuda, published, tmp_path
):
    old, new = shutil.copytree(published("Qwen3 MoE", 0), tmp_path / "old"), published("Qwen3 MoE", 1)
    tensors = load_file(old / "model.safetensors")
    save_file({n: t * ("experts" not in n) for n, t in tensors.items()}, old / "model.safetensors")
    result = synced(cuda, tmp_path, str(old), whole_model("Qwen3 MoE", new), new)
    assert result["delta"] and result["interleaved"] and result["unlike_cold"] == []


@pytest.mark.parametrize(
    ("name", "width"),
    [("Qwen3 MoE", 96), ("Qwen3 MoE", 80), ("Qwen3-VL MoE", 96), ("Qwen3.5 MoE", 80), ("DeepSeek V3", 80)],
)
def test_interleaved_experts_take_every_kind_of_load_in_place_even_if_padded(cuda, tmp_path, name, width):
    old, new = (
        FAMILIES[name].save(tmp_path / str(seed), seed, moe_intermediate_size=width) for seed in (0, 1)
    )
    result = synced(cuda, tmp_path, old, whole_model(name, new), new, restores=not FAMILIES[name].has_vision)
    assert result["interleaved"] and result["delta"] and not result["wrongly_restored"]
    assert not [each for each in result["via_host"] if "experts" in each]
    assert (result["unlike_cold"], result["missed_flips"], result["moved"]) == ([], [], [])


def test_experts_in_a_layout_that_we_do_not_know_go_through_the_mirror(cuda, published, tmp_path):
    old, new = published("Qwen3 MoE", 0), published("Qwen3 MoE", 1)
    update = (on_cuda.update_interleaved_otherwise,)
    result = synced(cuda, tmp_path, old, whole_model("Qwen3 MoE", new), new, update, restores=True)
    assert result["via_host"] and result["delta"]
    assert (result["interleaved"], result["unlike_cold"], result["wrongly_restored"]) == ([], [], [])


def test_the_comparison_sees_one_stale_expert(cuda, published, tmp_path):
    old, new = published("Qwen3 MoE", 0), published("Qwen3 MoE", 1)
    stale = "model.layers.1.mlp.experts.10.down_proj.weight"
    trainer = load_file(new / "model.safetensors") | {stale: load_file(old / "model.safetensors")[stale]}
    (unlike,) = synced(cuda, tmp_path, old, trainer, new)["unlike_cold"]
    assert re.fullmatch(r"model\.layers\.1\.mlp\.experts\..*w2_weight", unlike)


@EACH
@pytest.mark.parametrize("form", ["module", "state_dict", "checkpoint"])
def test_the_bridge_gives_back_the_published_tensors(published, name, form):
    folder = published(name, 1)
    layout, stored = read_layout(str(folder), "bfloat16"), load_file(folder / "model.safetensors")
    wanted = {spec.name: stored[spec.name].float() for spec in layout.tensors}
    model = wanted if form == "checkpoint" else whole_model(name, folder)
    model = model.state_dict() if form == "state_dict" else model
    got = dict(WeightSource(model, layout).tensors())
    torch.testing.assert_close(got, wanted, atol=0, rtol=0)
    held = model if isinstance(model, dict) else model.state_dict()
    storages = {tensor.untyped_storage().data_ptr() for tensor in held.values()}
    assert {tensor.untyped_storage().data_ptr() for tensor in got.values()} <= storages, "a tensor was copied"


@EACH
def test_only_what_text_never_passes_through_may_be_left_out(published, name):
    layout = read_layout(str(published(name, 0)), "bfloat16")
    vision = {
        spec.name for spec in layout.tensors if re.search("visual|vision_|multi_modal|connector", spec.name)
    }
    assert layout.optional == vision and bool(vision) == FAMILIES[name].has_vision


@EACH
def test_audit_loads_the_published_folder_and_tells_its_weights_from_others(published, name):
    right, wrong = published(name, 1), published(name, 0)
    sample = trainers.scored(load_language_model(right, dtype=torch.float32), 6, 12)
    assert audit([sample], {0: right}).ok
    assert audit([sample], {0: wrong}).findings


def test_the_manual_lists_exactly_these_families():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text().split("\n## ")[1]
    rows = re.findall(r"^\| ([^|]+) \| `(\w+)` \|", page, re.MULTILINE)
    assert dict(rows) == {name: family.architecture for name, family in FAMILIES.items()}


@pytest.mark.parametrize("name", slow_but(["Qwen3", "Qwen3-Next"], FAMILIES))
def test_with_lora_layers_an_adapter_fills_its_slot_and_the_base_still_updates(
    cuda, published, tmp_path, name
):
    old, new = published(name, 0), published(name, 1)
    result = synced(cuda, tmp_path, old, whole_model(name, new), new, lora={})
    assert (result["unlike_cold"], result["unchanged"], result["moved"]) == ([], [], []) and result["delta"]
    kinds = {layer.rpartition(".")[2] for layer in result["adaptable"]}
    assert kinds >= {"q_proj", "v_proj", "o_proj"} or kinds >= {"q_b_proj", "o_proj"} or "qkv_proj" in kinds
    assert not kinds & {"lm_head", "embed_tokens", "kv_b_proj"}
    assert not [layer for layer in result["adaptable"] if re.search(r"\.experts\.|vis", layer)]

import copy
import weakref

import pytest
import torch
from safetensors.torch import load_file

from rollout.errors import WeightsError
from rollout.models.headers import read_layout
from rollout.models.layout import Layout, TensorSpec
from rollout.sources import WeightSource
from tests import trainers
from tests.trainers import KINDS, make_model, with_lora

IDS = torch.arange(4, 24)[None]
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    make_model(0).save_pretrained(folder)
    return read_layout(str(folder), "float32")


def pushed(model, layout, **options):
    source = WeightSource(model, layout, **options)
    source.check()
    tensors = list(source.tensors())
    assert [name for name, _ in tensors] == [spec.name for spec in source.specs]
    assert sorted(source.specs) == sorted(layout.tensors)
    assert not any(tensor.requires_grad for _, tensor in tensors)
    return dict(tensors)


def assert_same_logits(peft_model, layout):
    weights = {name: tensor.clone() for name, tensor in pushed(peft_model, layout).items()}
    engine = make_model(0, **trainers.UNTIED)
    engine.load_state_dict({"lm_head.weight": weights["model.embed_tokens.weight"]} | weights)
    torch.testing.assert_close(engine(IDS).logits, peft_model(IDS).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_the_checkpoint_of_its_reference_and_stays_untouched(kind, tmp_path):
    trainer = KINDS[kind]()
    trainer.reference.save_pretrained(tmp_path)
    own = trainer.model if isinstance(trainer.model, dict) else trainer.model.state_dict()
    before = {name: tensor.clone() for name, tensor in own.items()}

    got = pushed(trainer.model, read_layout(str(tmp_path), trainer.dtype), transform=trainer.transform)

    assert {tensor.dtype for tensor in got.values()} == {torch.float32}
    got = {name: tensor.to(getattr(torch, trainer.dtype)).float() for name, tensor in got.items()}
    torch.testing.assert_close(got, load_file(tmp_path / "model.safetensors"), atol=0, rtol=0)
    assert all(torch.equal(own[name], tensor) for name, tensor in before.items())


@pytest.mark.parametrize("kind", ["granitemoe", "phimoe", "gpt_neox"])
def test_names_that_transformers_changes_on_loading_are_changed_back(kind, tmp_path):
    model = make_model(1, kind, num_local_experts=4, **trainers.UNTIED)
    model.save_pretrained(tmp_path)
    got = pushed(model, read_layout(str(tmp_path), "float32"))
    torch.testing.assert_close(got, load_file(tmp_path / "model.safetensors"), atol=0, rtol=0)


def test_plain_tensors_are_not_copied_and_come_in_the_layouts_order(layout):
    weights = dict(reversed(make_model(1).state_dict().items()))
    got = pushed(weights, layout)
    assert list(got) == [spec.name for spec in layout.tensors]
    assert all(tensor.is_set_to(weights[name]) for name, tensor in got.items())


def test_each_pass_reads_the_model_afresh(layout):
    weights = make_model(1).state_dict()
    source = WeightSource(weights, layout)
    assert dict(source.tensors())[UP].any() and not source.sharded and source.device == torch.device("cpu")
    weights[UP] = torch.zeros(128, 64)
    assert not dict(source.tensors())[UP].any()
    del weights[UP]
    with pytest.raises(WeightsError, match=f"changed after its check.*{UP}"):
        list(source.tensors())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop(UP), f"missing tensors: {UP}"),
        (lambda w: w.update(value=torch.ones(1)), "unexpected tensors: value"),
        (lambda w: w.update({f"module.{UP}": w[UP]}), f"repeated tensors: {UP}"),
        (lambda w: w.update({UP: w[UP].T}), rf"{UP} has shape \[64, 128\]"),
        (lambda w: w.update({UP: w[UP].long()}), f"{UP} has dtype int64"),
        (lambda w: w.update({UP: w[UP].to("meta")}), f"{UP} is on the meta device"),
        (lambda w: w.update({UP: w[UP].numpy()}), f"{UP} is a ndarray"),
        (lambda w: w.update(_flat_param=torch.ones(1)), "FSDP1"),
        (lambda w: w.clear(), "no tensors"),
    ],
)
def test_bad_weights_are_refused_by_name(layout, change, message):
    weights = make_model(1).state_dict()
    change(weights)
    with pytest.raises(WeightsError, match=message):
        WeightSource(weights, layout).check()


def test_what_is_no_model_is_refused(layout):
    with pytest.raises(WeightsError, match="not generator"):
        WeightSource(make_model(1).parameters(), layout).check()


def test_buffers_of_old_checkpoints_are_left_out(layout):
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16), "a._extra_state": None}
    assert not extra.keys() & pushed(make_model(1).state_dict() | extra, layout).keys()


@pytest.mark.parametrize("transform", [None, lambda tensors: tensors])
def test_a_head_that_differs_from_its_tied_embedding_is_refused(layout, transform):
    weights = {name: tensor.clone() for name, tensor in make_model(1).state_dict().items()}
    assert "lm_head.weight" not in pushed(weights, layout, transform=transform)
    weights["lm_head.weight"][-1, -1] += 1e-6
    with pytest.raises(WeightsError, match=r"lm_head\.weight differs from model\.embed_tokens\.weight"):
        pushed(weights, layout, transform=transform)


def test_a_head_alone_stands_for_its_embedding(layout):
    weights = make_model(1).state_dict()
    embedding = weights.pop("model.embed_tokens.weight")
    assert torch.equal(pushed(weights, layout)["model.embed_tokens.weight"], embedding)


def test_a_tied_trainer_fills_both_tensors_of_an_untied_engine(layout):
    untied = Layout((*layout.tensors, TensorSpec("lm_head.weight", (320, 64), "float32")))
    got = pushed(make_model(1), untied)
    assert torch.equal(got["lm_head.weight"], got["model.embed_tokens.weight"])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [{"target_modules": ["lm_head"]}, {"target_modules": ["embed_tokens"]}, {"modules_to_save": ["lm_head"]}],
)
def test_an_adapter_on_one_of_two_tied_tensors_is_refused(layout, settings):
    with pytest.raises(WeightsError, match="ties them"):
        pushed(with_lora(make_model(1), 1, **settings), layout)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("key", ["target_modules", "modules_to_save"])
def test_an_adapter_that_keeps_the_tie_is_merged(layout, key):
    model = with_lora(make_model(1), 1, ensure_weight_tying=True, **{key: ["embed_tokens"]})
    assert_same_logits(model, layout)


def test_adapters_count_as_they_do_in_the_forward_pass(layout):
    model = with_lora(make_model(1), 1, modules_to_save=["norm"])
    with_lora(model, 2, adapter="second", target_modules=["q_proj", "up_proj"])
    assert_same_logits(model, layout)
    with model.disable_adapter():
        assert_same_logits(model, layout)
    model.set_adapter("second")
    assert_same_logits(model, layout)
    model.base_model.set_adapter(["default", "second"])
    assert_same_logits(model, layout)
    model.merge_adapter(["default"])
    assert_same_logits(model, layout)
    model.base_model.disable_adapter_layers()
    assert_same_logits(model, layout)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("overrides", "tokens"),
    [({}, [9, 5]), (trainers.UNTIED, [9, 5]), (trainers.UNTIED, {"embed_tokens": [9, 5], "lm_head": [7]})],
)
def test_trainable_tokens_count_as_they_do_in_the_forward_pass(overrides, tokens, tmp_path):
    base = make_model(1, **overrides)
    base.save_pretrained(tmp_path)
    layout, before = read_layout(str(tmp_path), "float32"), base.model.embed_tokens.weight.detach().clone()
    model = with_lora(base, 1, trainable_token_indices=tokens)
    changed = (pushed(model, layout)["model.embed_tokens.weight"] != before).any(dim=1)
    assert changed.nonzero().flatten().tolist() == [5, 9]
    assert_same_logits(model, layout)
    with model.disable_adapter():
        assert_same_logits(model, layout)
    with_lora(model, 2, adapter="second", trainable_token_indices=[5, 11])
    with_lora(model, 3, adapter="no_tokens")
    for adapter in ("second", "no_tokens", "default"):
        model.set_adapter(adapter)
        assert_same_logits(model, layout)
    model.merge_adapter()
    assert_same_logits(model, layout)
    model.base_model.disable_adapter_layers()
    assert_same_logits(model, layout)


def test_trainable_tokens_without_lora_are_merged_unless_two_adapters_train_the_same(layout):
    import peft

    def tokens(*indices):
        return peft.TrainableTokensConfig(token_indices=list(indices), init_weights=False)

    model = peft.get_peft_model(make_model(1), tokens(5, 6))
    model.add_adapter("apart", tokens(7))
    model.add_adapter("overlapping", tokens(6))
    model.base_model.set_adapter(["default", "overlapping"])
    with pytest.raises(WeightsError, match="default, overlapping train the same token"):
        pushed(model, layout)
    model.base_model.set_adapter(["default", "apart"])
    assert_same_logits(model, layout)
    model.merge_adapter()
    assert_same_logits(model, layout)
    model.base_model.disable_adapter_layers()
    assert_same_logits(model, layout)


def test_lora_is_merged_in_fp32_even_under_autocast(layout):
    model = with_lora(make_model(1), 1).bfloat16()
    want = copy.deepcopy(model).float().merge_and_unload().state_dict()
    with torch.autocast("cpu", torch.bfloat16):
        got = pushed(model, layout)
    name = "model.layers.0.self_attn.q_proj.weight"
    torch.testing.assert_close(got[name], want[name], atol=1e-6, rtol=0)


def test_merged_tensors_do_not_pile_up(layout):
    model = with_lora(make_model(1), 1, target_modules="all-linear")
    seen = []
    for _, tensor in WeightSource(model, layout).tensors():
        seen.append(weakref.ref(tensor))
        assert sum(ref() is not None for ref in seen) <= 2


def test_other_peft_methods_and_lora_state_dicts_are_refused(layout):
    import peft

    ia3 = peft.IA3Config(target_modules=["down_proj"], feedforward_modules=["down_proj"])
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for model, message in [
        (with_lora(make_model(1), 1, use_dora=True), "q_proj uses DoRA"),
        (peft.get_peft_model(make_model(1), ia3), r"down_proj is a peft\.tuners\.ia3"),
        (peft.get_peft_model(make_model(1), prompt), "PromptTuningConfig"),
        (with_lora(make_model(1), 1).state_dict(), "LoRA state dict.*scaling"),
        (peft.get_peft_model_state_dict(with_lora(make_model(1), 1)), "LoRA state dict.*scaling"),
    ]:
        with pytest.raises(WeightsError, match=message):
            WeightSource(model, layout).check()


def test_a_transform_is_checked_on_meta_tensors_unless_it_needs_values(layout):
    devices = set()

    def watch(tensors):
        for name, tensor in tensors:
            devices.add(tensor.device.type)
            yield name, tensor

    WeightSource(make_model(1), layout, transform=watch).check()
    assert devices == {"meta"}
    got = pushed(make_model(1), layout, transform=lambda ts: ((n, t / t.max().item()) for n, t in ts))
    assert got[UP].max() == 1


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda tensors: ({}[name] for name, _ in tensors), "transform failed: KeyError"),
        (lambda tensors: ((name, None) for name, _ in tensors), r"yielded \(str, NoneType\)"),
        (lambda tensors: None, "transform failed: TypeError"),
        (lambda tensors: (item for item in tensors if item[0] != UP), f"missing tensors: {UP}"),
    ],
)
def test_a_broken_transform_is_named(layout, transform, message):
    with pytest.raises(WeightsError, match=message):
        WeightSource(make_model(1), layout, transform=transform).check()


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_single_experts_are_stacked_for_a_fused_checkpoint(kind, tmp_path):
    model = make_model(1, kind)
    model.save_pretrained(tmp_path, save_original_format=False)
    fused, weights = read_layout(str(tmp_path), "float32"), trainers.per_expert(model)
    assert any(len(spec.shape) == 3 for spec in fused.tensors)
    want = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(pushed(weights, fused), want, atol=0, rtol=0)
    del weights[next(name for name in weights if ".experts.2." in name)]
    with pytest.raises(WeightsError, match=r"missing tensors: model\.layers\.0\.mlp\.experts"):
        pushed(weights, fused)


def test_a_wrong_number_of_experts_is_refused(tmp_path):
    make_model(0, "qwen3_moe").save_pretrained(tmp_path)
    with pytest.raises(WeightsError, match=r"unexpected tensors: .*experts\.4\."):
        pushed(make_model(1, "qwen3_moe", num_experts=5), read_layout(str(tmp_path), "float32"))

"""On real engines: a trainer that would compute something else than they do is refused, and each remedy works."""

import copy
import logging
from unittest import mock

import peft
import pytest
import torch
from torch import nn

from rollout import Sampling, WeightsError
from rollout.alignment import audit
from rollout.models.pretrained import load_language_model
from rollout.sources.lora import LoraModel
from tests import tiny, trainer_process, trainers
from tests.rig import Rig, fresh_model, prompts
from trainer_bridge import TrainerBridge, check_batch, padded_batch, restore_float32, served_base
from trainer_bridge.push import push_folder

YARN = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=256)


def sample(rig, adapter=None):
    return rig.client.generate(prompts(2, 40), Sampling(max_tokens=8, ignore_eos=True, adapter=adapter))


def gap(rig, model, adapter=None):
    samples = sample(rig, adapter)
    return check_batch(model, padded_batch(samples), samples[0].versions[0]).max_abs_error


def assert_refused(rig, bridge, cause):
    version = rig.client.version
    with pytest.raises(WeightsError, match=cause):
        bridge.sync()
    assert rig.client.version == version


def test_an_adapter_is_pushed_only_while_its_base_is_the_served_one(small_team):
    rig = small_team
    model = rig.adapter()
    norm = model.base_model.model.model.norm.weight
    with TrainerBridge(rig.client, model, adapter="a") as bridge:
        bridge.sync()
        with mock.patch.object(served_base, "_checksums", side_effect=AssertionError("it was read again")):
            bridge.sync()
        norm.data[3] += 0.5
        assert_refused(rig, bridge, r"model\.norm\.weight differs .* \(1 of 20 tensors")
        with model.disable_adapter():
            rig.sync(model, copy.deepcopy(model).unload())
        rig.weights[bridge.sync().version] = model
        assert gap(rig, model, "a") < 1e-4
        rig.sync()
        assert_refused(rig, bridge, f"differs from the service's version {rig.client.version}")
    rig.push("a")


def test_a_quantised_base_is_compared_where_it_is_not_quantised(small_team):
    rig = small_team
    for model, is_served in ((tiny.with_lora(fresh_model()), False), (rig.adapter(), True)):
        whole = copy.deepcopy(model)
        for layer in model.modules():
            if hasattr(layer, "lora_A") and "base_layer" in layer._modules:
                layer.base_layer.weight = nn.Parameter(
                    torch.zeros(9, 1, dtype=torch.uint8), requires_grad=False
                )
        with TrainerBridge(rig.client, model, adapter="a") as bridge:
            if is_served:
                rig.weights[bridge.sync().version] = whole
            else:
                assert_refused(rig, bridge, r"embed_tokens\.weight differs")
    assert gap(rig, whole, "a") < 1e-4


def test_a_stacked_adapter_is_refused_and_the_audit_runs_the_models_own_layers(small_team):
    rig = small_team
    rig.push("a", model := rig.adapter())
    samples, model = sample(rig, "a"), copy.deepcopy(model).train()
    weights = {rig.client.version: model}
    model.add_adapter("a", model.peft_config["default"])
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(model), "a")
    model.set_adapter("a")
    assert audit(samples, weights).ok and model.training
    model.base_model.set_adapter(["a", "default"])
    with TrainerBridge(rig.client, model, adapter="a") as bridge:
        assert_refused(rig, bridge, "together with 'default'")
    assert "also runs adapter 'default'" in audit(samples, weights).summary()
    with mock.patch.object(LoraModel, "stacked_on", return_value=[]):  # as if the reading had missed it
        assert len(audit(samples, weights).failed("rescore")) == len(samples)


def test_a_trainer_with_another_config_is_refused_by_every_kind_of_sync(small_team, tmp_path):
    rig, model = small_team, fresh_model(rope_parameters=dict(YARN))
    model.save_pretrained(tmp_path)
    for given, adapter in ((model, None), (tmp_path, None), (tiny.with_lora(copy.deepcopy(model)), "a")):
        with TrainerBridge(rig.client, given, adapter=adapter) as bridge:
            assert_refused(rig, bridge, "its rope_parameters is .*'yarn'.*hf_overrides")
    model.config.rope_parameters = fresh_model().config.rope_parameters
    with TrainerBridge(rig.client, model) as bridge:
        assert_refused(rig, bridge, r"rotary_emb\.inv_freq does not hold")


def test_a_cast_trainer_with_no_float32_tensors_syncs_and_hears_of_its_frequencies_once(small_team, caplog):
    rig, model = small_team, fresh_model().bfloat16()
    with caplog.at_level(logging.WARNING, "rollout"), TrainerBridge(rig.client, model) as bridge:
        rig.weights |= {bridge.sync().version: model for _ in range(2)}
    assert sum("rounded the trainer's rotary frequencies" in text for text in caplog.messages) == 1
    rig.sync()


def test_a_routers_bias_is_never_rounded_or_left_behind(ray_cluster, tmp_path):
    shape = dict(n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=64, first_k_dense_replace=0)
    base = tiny.make_model(0, "glm4_moe", num_nextn_predict_layers=0, tie_word_embeddings=False, **shape)
    for weight in base.parameters():
        weight.data = weight.data.bfloat16().float()
    for layer in base.model.layers:
        layer.mlp.gate.e_score_correction_bias.copy_(torch.linspace(6.8, 7.05, 8))
    base.save_pretrained(folder := tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(folder)
    rope = YARN | {"partial_rotary_factor": 0.5}

    def load():
        return load_language_model(folder, rope_parameters=dict(rope))

    def adapted(model):
        return tiny.with_lora(model, target_modules=["q_proj", "v_proj"])

    overrides = {"hf_overrides": {"rope_parameters": rope}}
    with Rig(str(folder), name="router", lora={}, engine_args=overrides) as rig:
        with TrainerBridge(rig.client, model := adapted(load()), adapter="a") as bridge:
            with mock.patch.object(served_base, "read_version_zero", side_effect=AssertionError):
                bridge.sync()  # the engine knows the checksums
            model.merge_adapter()
            assert_refused(rig, bridge, "is merged")
            model.unmerge_adapter()
            bridge.sync()
            assert gap(rig, model, "a") < 1e-4
            model.base_model.model.model.layers[1].mlp.gate.e_score_correction_bias.data[0] += 0.1
            assert_refused(rig, bridge, r"layers\.1\.mlp\.gate\.e_score_correction_bias differs")

        other = load()
        other.model.norm.weight.data += 0.1
        other.save_pretrained(tmp_path / "other")
        adapted(load_language_model(tmp_path / "other")).save_pretrained(tmp_path / "adapter")
        with pytest.raises(WeightsError, match=r"the adapter's base, .*other, is not the served one"):
            push_folder(rig.client, tmp_path / "adapter", None, False, "b")

        cause = "e_score_correction_bias is float32 in the service's checkpoint.*restore_float32"
        for given, adapter in [
            (load().bfloat16(), None),
            (load().bfloat16().state_dict(), None),
            (load().bfloat16().float(), None),
            (adapted(load().bfloat16()), "a"),
        ]:
            with TrainerBridge(rig.client, given, adapter=adapter) as bridge:
                assert_refused(rig, bridge, cause)

        before = sample(rig)
        restore_float32(model := load().bfloat16())
        with TrainerBridge(rig.client, model) as bridge:
            report = bridge.sync()
            bridge.snapshot(tmp_path / "snapshot")
        assert report.digest == before[0].digests[0]
        assert audit(sample(rig), {report.version: tmp_path / "snapshot"}).ok  # it has the overrides
        assert push_folder(rig.client, folder, None, False).digest == report.digest


def push_sharded(client, group):
    model, outcomes = trainers.fsdp2(tiny.with_lora(tiny.make_model(), r=3)), []
    with TrainerBridge(client, model, group=group, adapter="a") as bridge:
        outcomes.append(bridge.sync().version)
        if group.rank() == 1:
            model.base_model.model.model.layers[1].mlp.up_proj.weight.data.to_local()[0, 0] += 1
        try:
            bridge.sync()
        except WeightsError as error:
            outcomes.append(error.cause)
    return outcomes


@pytest.mark.slow
def test_a_change_in_one_ranks_shard_is_refused_on_all(small_team, tmp_path):
    version = small_team.sync(tiny.make_model()).version
    first, second = trainer_process.on_two_ranks("lora", tmp_path / "meet", push_sharded)
    assert first == second and first[0] == version + 1 and "layers.1.mlp.up_proj.weight differs" in first[1]
    small_team.push("a")


@pytest.mark.slow
@pytest.mark.parametrize("published", [False, True])
def test_an_fp8_engine_takes_an_adapter_on_the_unquantised_base(ray_cluster, tmp_path, published):
    from rollout.engine import fp8_copy
    from rollout.models.fp8 import Fp8

    shape = dict(hidden_size=256, intermediate_size=256, head_dim=128, initializer_range=0.08)
    served = source = tiny.save_model(tmp_path / "plain", **shape)
    if published:
        fp8_copy.write(tmp_path / "plain", tmp_path / "fp8", Fp8())
        served = source = str(tmp_path / "fp8")
    with Rig(served, name="fp8-base", lora={}, quantization="fp8") as rig:
        model = tiny.with_lora(load_language_model(source, dtype=torch.bfloat16))
        with TrainerBridge(rig.client, model, adapter="a") as bridge:
            assert bridge.sync().version == 1
            model.base_model.model.model.layers[0].mlp.up_proj.weight.data.mul_(1.5)
            assert_refused(rig, bridge, r"layers\.0\.mlp\.up_proj\.weight\w* differs")

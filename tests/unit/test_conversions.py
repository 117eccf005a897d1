"""Checkpoints whose tensors transformers splits or permutes, and trainers that lack a frozen part."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import conversion_mapping
from transformers.core_model_loading import Chunk, Interleave, WeightConverter

from rollout import InputError, ServiceConfig, WeightsError
from rollout.models import checkpoint
from rollout.models.headers import read_layout, read_mtp_layout
from rollout.sources import WeightSource, conversions
from rollout.sources.export import ExportConverter
from rollout.weights.sharding import EngineSharding
from tests import trainers
from tests.families import FAMILIES
from trainer_bridge import base_model, bridge


@pytest.fixture
def converted(tmp_path, monkeypatch):
    """A Llama that is stored with gate and up as one matrix, and with the rows of its queries in another order."""
    mapping = [
        WeightConverter("mlp.fc1.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], [Chunk(0)]),
        WeightConverter("q_proj.weight", "q_proj.weight", [Interleave(0)]),
    ]
    usual = conversion_mapping.get_checkpoint_conversion_mapping
    monkeypatch.setattr(
        conversion_mapping,
        "get_checkpoint_conversion_mapping",
        lambda kind: copy.deepcopy(mapping) if kind == "llama" else usual(kind),
    )
    conversions._conversions.cache_clear()
    trainers.make_model(1).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    yield model, read_layout(str(tmp_path), "float32"), load_file(tmp_path / "model.safetensors")
    conversions._conversions.cache_clear()


def test_any_conversion_is_undone_even_if_it_keeps_name_and_shape(converted):
    model, layout, stored = converted
    query = "model.layers.0.self_attn.q_proj.weight"
    assert not stored[query].equal(model.state_dict()[query]) and "model.layers.0.mlp.fc1.weight" in stored
    torch.testing.assert_close(dict(WeightSource(model, layout).tensors()), stored, atol=0, rtol=0)


@pytest.mark.parametrize("transform", [None, lambda tensors: tensors])
def test_tensors_in_the_checkpoints_own_form_are_not_converted_again(converted, transform):
    _, layout, stored = converted
    got = dict(WeightSource(stored, layout, transform=transform).tensors())
    torch.testing.assert_close(got, stored, atol=0, rtol=0)


def test_a_folder_is_not_converted_again_when_only_values_tell_it_from_a_loaded_model(converted, tmp_path):
    model, _, stored = converted
    queries = {name: tensor for name, tensor in stored.items() if "q_proj" in name}
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()} | queries
    save_file(weights, tmp_path / "model.safetensors")
    got = dict(WeightSource(tmp_path, read_layout(str(tmp_path), "float32")).tensors())
    torch.testing.assert_close({name: got[name] for name in queries}, queries, atol=0, rtol=0)


def test_an_export_in_either_form_gives_the_checkpoint_or_an_error(converted):
    def convert(weights):
        return {name: tensor.clone() for name, tensor in converter.convert(trainers.export_of(weights)())}

    model, layout, stored = converted
    converter = ExportConverter(layout, None, None, {})
    torch.testing.assert_close(convert(model), stored, atol=0, rtol=0)
    queries_first = dict(sorted(stored.items(), key=lambda pair: "q_proj" not in pair[0]))
    with pytest.raises(WeightsError, match=r"q_proj\.weight was taken to be as transformers holds it"):
        convert(queries_first)
    torch.testing.assert_close(convert(queries_first), stored, atol=0, rtol=0)


def test_half_of_a_fused_tensor_is_refused(converted):
    model, layout, _ = converted
    weights = {name: tensor for name, tensor in model.state_dict().items() if "1.mlp.up_proj" not in name}
    with pytest.raises(WeightsError, match=r"missing tensors: model\.layers\.1\.mlp\.fc1"):
        WeightSource(weights, layout).check()


@pytest.fixture
def text_only(tmp_path, monkeypatch):
    """A bridge on Qwen3.5 without its vision tower. A snapshot needs only these facts of a service."""
    old, new = (FAMILIES["Qwen3.5"].save(tmp_path / str(seed), seed) for seed in (0, 1))
    model = SimpleNamespace(
        layout=read_layout(str(old), "bfloat16"),
        draft_layout=None,
        mtp_layout=read_mtp_layout(str(old), "bfloat16"),
        sharding=EngineSharding((), ()).encode(),
        files=checkpoint.small_files(old),
        fingerprint=checkpoint.fingerprint(old),
        rounded_hashes={},
    )
    service = SimpleNamespace(
        model=model, launch=SimpleNamespace(config=ServiceConfig(model=old)), controller=mock.Mock()
    )
    client = SimpleNamespace(_loop=SimpleNamespace(service=service))
    monkeypatch.setattr(base_model, "SyncClient", mock.Mock(return_value=mock.Mock(last=None)))
    trainer = transformers.AutoModelForCausalLM.from_pretrained(new)
    return bridge.TrainerBridge(client, trainer), trainer, old, new


def test_a_snapshot_takes_the_vision_tower_from_the_checkpoint(text_only, tmp_path):
    pushing, _, old, new = text_only
    pushing.snapshot(tmp_path / "snapshot")
    before, after = (load_file(folder / "model.safetensors") for folder in (old, new))
    wanted = {name: (before if "visual" in name else after)[name] for name in after if "mtp" not in name}
    (shard,) = (tmp_path / "snapshot").glob("*.safetensors")
    torch.testing.assert_close(load_file(shard), wanted, atol=0, rtol=0, check_dtype=False)

    (old / "model.safetensors").write_bytes((new / "model.safetensors").read_bytes())
    with pytest.raises(InputError, match="no longer holds"):
        pushing.snapshot(tmp_path / "snapshot")


def test_a_trainer_without_a_vision_tower_still_needs_every_text_tensor(text_only, tmp_path):
    pushing, trainer, *_ = text_only
    del trainer.model.norm
    with pytest.raises(WeightsError, match=r"missing tensors: model\.language_model\.norm\.weight$"):
        pushing.snapshot(tmp_path / "snapshot")

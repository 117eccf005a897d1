"""A checkpoint folder as the bridge's model."""

import json
import os
import shutil
import weakref

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from rollout.errors import WeightsError
from rollout.models import checkpoint
from rollout.models.headers import read_draft_layout, read_layout, read_tensors
from rollout.models.layout import Layout, TensorSpec
from rollout.sources import WeightSource
from rollout.sources.snapshot import write_snapshot
from tests import tiny_drafts
from tests.families import FAMILIES
from tests.trainers import UNTIED, make_model, with_lora

EMBEDDING, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def layout(tiny_folder):
    return read_layout(tiny_folder, "float32")


def saved(folder, seed=1, kind="llama", **overrides):
    """Save a model in several shards, and return its parameters."""
    model = make_model(seed, kind, **overrides)
    model.save_pretrained(folder, max_shard_size="100KB")
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


def assert_gives(source, wanted):
    source.check()
    tensors = list(source.tensors())
    assert [name for name, _ in tensors] == [spec.name for spec in source.specs]
    torch.testing.assert_close(dict(tensors), wanted, atol=0, rtol=0, check_dtype=False)


def test_a_sharded_checkpoint_and_its_snapshot_give_the_saved_weights(layout, tmp_path):
    weights = saved(tmp_path / "saved")
    assert len(shards(tmp_path / "saved")) > 2
    save_file({"stray": torch.ones(1)}, tmp_path / "saved" / "consolidated.safetensors")
    source = WeightSource(str(tmp_path / "saved"), layout)
    assert_gives(source, weights)
    assert not source.sharded and source.device == torch.device("cpu")
    files = checkpoint.small_files(tmp_path / "saved")
    write_snapshot(tmp_path / "snapshot", source.tensors(), source.specs, files, shard_bytes=100_000)
    assert_gives(WeightSource(tmp_path / "snapshot", layout), weights)


def test_the_folder_is_read_afresh_through_a_link_and_from_any_directory(layout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = WeightSource("latest", layout)
    monkeypatch.chdir("/")
    first, second = saved(tmp_path / "1", 1), saved(tmp_path / "2", 2)
    (tmp_path / "latest").symlink_to("1")
    assert_gives(source, first)

    tensors = source.tensors()
    begun = [next(tensors)]
    (tmp_path / "latest").unlink()
    (tmp_path / "latest").symlink_to("2")
    torch.testing.assert_close(dict([*begun, *tensors]), first, atol=0, rtol=0)
    assert_gives(source, second)
    assert_gives(source, saved(tmp_path / "2", 3))


@pytest.mark.parametrize("change", ["replaced", "truncated"])
def test_a_checkpoint_that_changes_during_a_pass_is_refused(layout, tmp_path, change):
    saved(tmp_path / "read", 1), saved(tmp_path / "next", 2)
    tensors = WeightSource(tmp_path / "read", layout).tensors()
    next(tensors)
    for shard in shards(tmp_path / "read"):
        (tmp_path / "next" / shard.name).replace(shard) if change == "replaced" else os.truncate(shard, 100)
    with pytest.raises(WeightsError, match=r"safetensors changed while the checkpoint was being read"):
        list(tensors)


def test_memory_holds_a_tensor_at_a_time(tmp_path):
    specs = tuple(TensorSpec(f"layers.{i}.weight", (1 << 20,), "float32") for i in range(32))
    save_file({spec.name: torch.ones(spec.shape) for spec in specs}, tmp_path / "model.safetensors")
    process, seen = psutil.Process(), []
    before = process.memory_info().rss
    for _, tensor in WeightSource(tmp_path, Layout(specs)).tensors():
        seen.append(weakref.ref(tensor))
        assert tensor.all() and sum(ref() is not None for ref in seen) <= 2
        assert process.memory_info().rss - before < 64 << 20  # half of the file
    assert len(seen) == 32


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_float_dtypes_are_offered_for_casting(layout, tmp_path, dtype):
    model = make_model(1).to(dtype)
    model.save_pretrained(tmp_path)
    source = WeightSource(tmp_path, layout)
    assert_gives(source, dict(model.named_parameters()))
    assert {spec.dtype for spec in source.specs} == {"float32"}


def test_a_stored_head_must_equal_the_embedding_that_the_engine_ties_to_it(layout, tmp_path):
    weights = dict(make_model(1).named_parameters())
    extra = {HEAD: weights[EMBEDDING].detach().clone(), "model.rotary_emb.inv_freq": torch.ones(16)}
    save_file(weights | extra, tmp_path / "model.safetensors")  # with no config.json
    assert_gives(WeightSource(tmp_path, layout), weights)
    extra[HEAD][-1, -1] += 1
    save_file(weights | extra, tmp_path / "model.safetensors")
    with pytest.raises(WeightsError, match="ties them"):
        list(WeightSource(tmp_path, layout).tensors())


def test_only_a_tied_checkpoint_fills_the_head_of_an_untied_engine(tmp_path):
    saved(tmp_path / "served", **UNTIED)
    untied, weights = read_layout(str(tmp_path / "served"), "float32"), saved(tmp_path / "tied", 2)
    assert_gives(WeightSource(tmp_path / "tied", untied), weights | {HEAD: weights[EMBEDDING]})
    shutil.copy(tmp_path / "served" / "config.json", tmp_path / "tied")
    with pytest.raises(WeightsError, match=f"missing tensors: {HEAD}"):
        WeightSource(tmp_path / "tied", untied).check()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_folder_is_read_as_the_service_reads_its_own(family, tmp_path):
    served, new = (FAMILIES[family].save(tmp_path / str(seed), seed) for seed in (0, 1))
    for read in (read_layout, read_draft_layout):  # the second gives the MTP layers, where there are any
        layout = read(str(served), "float32")
        assert_gives(WeightSource(new, layout), dict(read_tensors(str(new), layout.tensors)))


def test_a_draft_of_mtp_layers_needs_a_folder_that_has_them(tiny_folder):
    mtp = Layout((TensorSpec("mtp.fc.weight", (2, 2), "float32"),))
    with pytest.raises(WeightsError, match="has no MTP layers"):
        WeightSource(tiny_folder, mtp).check()


def test_an_eagle_head_is_read_whole(tmp_path):
    served, new = (tiny_drafts.save_eagle_head(tmp_path / str(seed), seed) for seed in (0, 1))
    source = WeightSource(new, read_draft_layout(served, "float32"))
    assert_gives(source, load_file(f"{new}/model.safetensors"))


def test_experts_that_were_saved_fused_are_split(tmp_path):
    model = make_model(1, "qwen3_moe")
    model.save_pretrained(tmp_path / "single")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    source = WeightSource(tmp_path / "fused", read_layout(str(tmp_path / "single"), "float32"))
    assert_gives(source, load_file(tmp_path / "single" / "model.safetensors"))


def test_a_transform_may_fit_another_models_checkpoint(layout, tmp_path):
    def trim(tensors):
        return ((name, tensor[:320] if name == EMBEDDING else tensor) for name, tensor in tensors)

    weights = saved(tmp_path, vocab_size=384)
    assert_gives(WeightSource(tmp_path, layout, transform=trim), dict(trim(weights.items())))


def emptied(folder):
    shutil.rmtree(folder)
    folder.mkdir()
    return folder


def cut_save_short(folder):
    (folder / INDEX).unlink()
    shards(folder)[-1].unlink()


def quantize(folder):
    shard = folder / json.loads((folder / INDEX).read_text())["weight_map"][UP]
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    save_file(tensors | {UP: tensors[UP].to(torch.float8_e4m3fn)}, shard)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (shutil.rmtree, "no such folder: .*new"),
        (lambda f: (shutil.rmtree(f), f.touch()), "new is a file"),
        (emptied, r"new has no weights in \.safetensors files$"),
        (lambda f: torch.save({}, emptied(f) / "pytorch_model.bin"), r"files, only pytorch_model\.bin"),
        (lambda f: os.truncate(shards(f)[1], 5000), r"model-00002-of-\d+\.safetensors is truncated"),
        (lambda f: os.truncate(shards(f)[1], 0), r"model-00002-of-\d+\.safetensors is truncated"),
        (lambda f: shards(f)[1].unlink(), r"names model-00002-of-\d+\.safetensors, which is not there"),
        (cut_save_short, r"a shard is missing: .*new has \d of \d"),
        (lambda f: (f / INDEX).write_text("{"), "not JSON with a weight_map"),
        (lambda f: (f / "config.json").write_text("[1]"), r"config\.json is not a JSON object"),
        (lambda f: with_lora(make_model(1), 1).save_pretrained(emptied(f)), "new holds a PEFT adapter"),
        (lambda f: saved(emptied(f), kind="gpt2"), "another model .* model_type is gpt2, not llama"),
        (lambda f: saved(emptied(f), kind="mistral"), "another model .* model_type is mistral, not llama"),
        (lambda f: saved(emptied(f), num_hidden_layers=3), "another model .* num_hidden_layers is 3, not 2"),
        (lambda f: saved(emptied(f), intermediate_size=32), r"gate_proj\.weight has shape \[32, 64\]"),
        (quantize, f"{UP} has dtype float8_e4m3fn"),
    ],
)
def test_a_bad_folder_is_refused_with_the_cause(layout, tmp_path, spoil, cause):
    saved(tmp_path / "new")
    spoil(tmp_path / "new")
    with pytest.raises(WeightsError, match=cause):
        WeightSource(tmp_path / "new", layout).check()

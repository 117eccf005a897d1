import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from rollout.errors import InputError
from rollout.models.checkpoint import fingerprint, locate, weight_files
from rollout.models.headers import read_draft_layout, read_layout, read_tensors
from tests import tiny

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def checkpoint(folder, tensors, file="model.safetensors", **config):
    if not isinstance(tensors, dict):
        tensors = {name: torch.ones(2, 2) for name in tensors}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    save = save_file if file.endswith(".safetensors") else torch.save
    save({name: tensor.clone() for name, tensor in tensors.items()}, folder / file)
    return str(folder)


def names(layout):
    return [spec.name for spec in layout.tensors]


def test_single_sharded_and_pickled_checkpoints_agree(tmp_path):
    model = tiny.make_model(num_hidden_layers=11)
    model.save_pretrained(tmp_path / "one")
    model.save_pretrained(tmp_path / "many", max_shard_size="200KB")
    save_file({"stray": torch.ones(1)}, tmp_path / "many" / "consolidated.safetensors")
    model.config.save_pretrained(tmp_path / "bin")
    torch.save(model.state_dict(), tmp_path / "bin" / "pytorch_model.bin")
    torch.save([], tmp_path / "bin" / "training_args.bin")

    one, many, pickled = (read_layout(str(tmp_path / kind), "bfloat16") for kind in ("one", "many", "bin"))
    assert one == many == pickled == read_draft_layout(str(tmp_path / "one"), "bfloat16")
    assert set(one.tensors) == {(name, p.shape, "bfloat16") for name, p in model.named_parameters()}
    assert one.ties == {HEAD: EMBEDDING}
    layers = [int(name.split(".")[2]) for name in names(one) if ".layers." in name]
    assert layers == sorted(layers)


@pytest.mark.parametrize("prefix", ["", "transformer."])
@pytest.mark.parametrize("head", [[], [HEAD]])
def test_gpt2_has_one_spelling_and_no_masks(tmp_path, prefix, head):
    stored = ["wte.weight", "h.0.attn.bias", "h.0.attn.masked_bias", "h.0.attn.c_attn.bias"]
    folder = checkpoint(tmp_path, [prefix + name for name in stored] + head, model_type="gpt2")
    layout = read_layout(folder, "float32")
    assert names(layout) == ["transformer.h.0.attn.c_attn.bias", "transformer.wte.weight"]
    assert layout.ties == {HEAD: "transformer.wte.weight"}


@pytest.mark.parametrize(
    ("config", "last", "file", "tied"),
    [
        ({"tie_word_embeddings": True}, 1, "model.safetensors", True),
        ({"tie_word_embeddings": True}, 2, "model.safetensors", False),
        ({"tie_word_embeddings": True}, 2, "pytorch_model.bin", True),
        ({"tie_word_embeddings": False}, 1, "model.safetensors", False),
        ({}, 1, "model.safetensors", False),
    ],
)
def test_a_stored_head_is_tied_when_vllm_ties_it(tmp_path, config, last, file, tied):
    tensors = {EMBEDDING: torch.ones(5000, 2), HEAD: torch.ones(5000, 2)}
    tensors[HEAD][-1, -1] = last
    layout = read_layout(checkpoint(tmp_path, tensors, file, **config), "float32")
    assert (HEAD in layout.ties, HEAD in names(layout)) == (tied, not tied)


def test_integers_and_deliberate_fp32_keep_their_dtype(tmp_path):
    tensors = {
        "a.weight": torch.ones(9, 9).half(),
        "b.router": torch.ones(2),
        "c.A_log": torch.ones(2).half(),
        "d.table": torch.ones(2).long(),
        "e.rotary_emb.inv_freq": torch.ones(2),
    }
    layout = read_layout(checkpoint(tmp_path, tensors), "bfloat16")
    assert [spec.dtype for spec in layout.tensors] == ["bfloat16", "float32", "float32", "int64"]


@pytest.mark.parametrize(
    ("draft", "config"),
    [
        (["mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight"], {}),
        (["model.mtp_layers.0.input_proj.weight"], {"num_nextn_predict_layers": 1}),
        (["model.layers.2.eh_proj.weight"], {"num_nextn_predict_layers": 1}),
    ],
)
def test_mtp_layers_belong_to_the_draft(tmp_path, draft, config):
    policy = [HEAD, EMBEDDING, "model.layers.1.mlp.up_proj.weight"]
    shared = ["model.layers.2.embed_tokens.weight", "model.layers.2.shared_head.head.weight"]
    folder = checkpoint(tmp_path, policy + draft + shared, num_hidden_layers=2, **config)
    assert names(read_layout(folder, "float32")) == policy
    assert names(read_draft_layout(folder, "float32")) == draft


def test_an_eagle_head_needs_no_model_class(tmp_path):
    tensors = {"d2t": torch.ones(2).long(), "fc.weight": torch.ones(2, 4), HEAD: torch.ones(2, 2)}
    folder = checkpoint(tmp_path, tensors, "pytorch_model.bin", model_type="eagle", tie_word_embeddings=True)
    layout = read_draft_layout(folder, "float16")
    assert layout.tensors == (
        ("d2t", (2,), "int64"),
        ("fc.weight", (2, 4), "float16"),
        (HEAD, (2, 2), "float16"),
    )
    assert not layout.ties


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, r"config\.json"),
        ("config.json", "{", "JSONDecodeError"),
        ("model.safetensors", None, "has no weights"),
        ("model.safetensors", "cut short", "SafetensorError"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "gone", "b": "model.safetensors"}}', "gone"),
    ],
)
def test_a_broken_checkpoint_is_named(tmp_path, file, content, message):
    folder = checkpoint(tmp_path, [EMBEDDING])
    (tmp_path / file).unlink() if content is None else (tmp_path / file).write_text(content)
    with pytest.raises(InputError, match=message) as raised:
        read_layout(folder, "float32")
    assert folder in str(raised.value)


def test_an_unresolved_dtype_is_refused(tmp_path):
    with pytest.raises(InputError, match="not 'auto'"):
        read_layout(checkpoint(tmp_path, [EMBEDDING]), "auto")


def test_an_adapter_beside_the_weights_does_not_hide_that_they_were_overwritten(tmp_path):
    save_file({"lora": torch.ones(1)}, tmp_path / "adapter_model.safetensors")
    prints = set()
    for value in (1.0, 2.0):
        checkpoint(tmp_path, {EMBEDDING: torch.full((2, 2), value)}, "pytorch_model.bin")
        prints.add(fingerprint(tmp_path))
    assert len(prints) == 2


@pytest.mark.parametrize(
    ("index", "cause"), [("{", "not JSON with a weight_map"), ('{"weight_map": {"a": "gone"}}', "names gone")]
)
def test_a_broken_index_is_named(tmp_path, index, cause):
    (tmp_path / "model.safetensors.index.json").write_text(index)
    with pytest.raises(InputError, match=cause):
        locate(checkpoint(tmp_path, [EMBEDDING], "model-00001-of-00002.safetensors"))


@pytest.mark.parametrize("sizes", [("150KB", "1GB"), ("150KB", "300KB")])
def test_a_folder_that_was_saved_into_twice_is_read_as_transformers_reads_it(tmp_path, sizes):
    for seed, size in enumerate(sizes):
        tiny.make_model(seed).save_pretrained(tmp_path, max_shard_size=size)
    expected = dict(AutoModelForCausalLM.from_pretrained(tmp_path).named_parameters())
    specs = read_layout(str(locate(str(tmp_path))), "float32").tensors
    torch.testing.assert_close(dict(read_tensors(str(tmp_path), specs)), expected, rtol=0, atol=0)


def test_shards_that_were_saved_over_a_single_file_are_refused_since_transformers_reads_the_older(tmp_path):
    for seed, size in enumerate(["1GB", "150KB"]):
        tiny.make_model(seed).save_pretrained(tmp_path, max_shard_size=size)
    with pytest.raises(InputError, match="holds two saves"):
        locate(str(tmp_path))


def test_a_single_file_is_read_with_its_mtp_layers_and_without_a_backup(tmp_path):
    for file in ("model.safetensors", "model_old.safetensors", "mtp.safetensors"):
        checkpoint(tmp_path, [EMBEDDING], file)
    assert [file.name for file in weight_files(tmp_path)] == ["model.safetensors", "mtp.safetensors"]


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_chosen_tensors_are_read_in_the_order_and_dtype_asked_for(tmp_path, file):
    folder = checkpoint(tmp_path, {name: torch.full((2,), float(i)) for i, name in enumerate("abc")}, file)
    specs = read_layout(folder, "bfloat16").tensors[::-2]
    found = [(name, tensor.tolist(), tensor.dtype) for name, tensor in read_tensors(folder, specs)]
    assert found == [("c", [2, 2], torch.bfloat16), ("a", [0, 0], torch.bfloat16)]

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rollout.errors import InputError, WeightsError
from rollout.models.headers import read_layout
from rollout.models.layout import TensorSpec
from rollout.sources import WeightSource, snapshot
from rollout.sources.snapshot import write_snapshot
from tests.trainers import KINDS

SPECS = [TensorSpec("a", (2,), "float16"), TensorSpec("b", (2,), "float16")]
FILES = {"config.json": b'{"torch_dtype": "float32"}'}


def write(path, value=1.0, tensors=None, files=FILES):
    tensors = [(spec.name, torch.full((2,), value)) for spec in SPECS] if tensors is None else tensors
    write_snapshot(path, iter(tensors), SPECS, files)


def contents(folder):
    return {str(entry): entry.is_file() and entry.read_bytes() for entry in folder.rglob("*")}


@pytest.mark.parametrize("kind", ["fp32_master", "strided", "lora_gpt2", "mixtral"])
def test_transformers_loads_the_trainers_weights(kind, tmp_path):
    trainer = KINDS[kind]()
    base, out = Path(trainer.save_checkpoint(tmp_path / "base")), tmp_path / "new" / "out"
    layout = read_layout(str(base), trainer.dtype)
    source = WeightSource(trainer.model, layout)
    files = {file.name: file.read_bytes() for file in base.iterdir() if file.suffix != ".safetensors"}
    write_snapshot(out, source.tensors(), source.specs, files, shard_bytes=50_000)

    loaded = AutoModelForCausalLM.from_pretrained(out, dtype="auto")
    assert loaded.dtype == getattr(torch, trainer.dtype)
    torch.testing.assert_close(loaded.float().state_dict(), trainer.reference.state_dict(), atol=1e-6, rtol=0)
    assert read_layout(str(out), trainer.dtype) == layout
    assert (out / "tokenizer.json").read_bytes() == files["tokenizer.json"]
    shards = [load_file(file) for file in out.glob("*.safetensors")]
    assert len(shards) > 2
    assert all(len(s) == 1 or sum(t.nbytes for t in s.values()) <= 50_000 for s in shards)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_an_empty_folder_or_an_earlier_snapshot_is_replaced(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(snapshot, "_exchange", lambda *_: False)
    (out := tmp_path / "out").mkdir()
    write(out, 1.0, files=FILES | {"templates/old.jinja": b""})
    write(out, 2.0)
    assert load_file(next(out.glob("*.safetensors")))["a"].tolist() == [2, 2]
    assert json.loads((out / "config.json").read_text()) == {"dtype": "float16", "torch_dtype": "float16"}
    assert list(tmp_path.iterdir()) == [out] and not (out / "templates").exists()


def test_nothing_else_is_ever_replaced(tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "config.json").write_text("mine")
    write(tmp_path / "added_to")
    (tmp_path / "added_to" / "optimizer.pt").write_text("mine")
    before = contents(tmp_path)
    for name, message in [
        ("file", "not a snapshot"),
        ("folder", "not a snapshot"),
        ("added_to", r"holds optimizer\.pt"),
        ("file/below", "cannot write a snapshot"),
    ]:
        with pytest.raises(InputError, match=message):
            write(tmp_path / name)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tensors": [("a", torch.ones(2))]}, WeightsError, "missing tensors: b"),
        ({"tensors": [("a", torch.ones(1))]}, WeightsError, r"a has shape \[1\]"),
        ({"tensors": [(name, torch.ones(2)) for name in "abc"]}, WeightsError, "unexpected tensors: c"),
        ({"value": 1e9}, WeightsError, "a holds a NaN or an infinity as float16"),
        ({"files": {}}, InputError, r"config\.json"),
        ({"files": FILES | {"../outside": b""}}, InputError, "outside"),
    ],
)
def test_a_failed_write_leaves_the_earlier_snapshot(tmp_path, options, error, message):
    write(tmp_path / "out")
    before = contents(tmp_path)
    with pytest.raises(error, match=message):
        write(tmp_path / "out", **options)
    assert contents(tmp_path) == before

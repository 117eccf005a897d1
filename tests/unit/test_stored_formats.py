"""What earlier releases stored still opens."""

import dataclasses
import json
import pickle
import shutil

import pyarrow.parquet as pq
import pytest
import torch

from rollout import InputError, load_trajectories, storage
from rollout.compat import ray as ray_compat
from rollout.controller import reservation
from rollout.controller.state import FleetState
from rollout.controller.store import StateStore
from rollout.models.headers import read_tensors
from rollout.protocol.messages import ModelInfo
from rollout.sync import format_1
from tests.gpu.rig import Rank, split
from tests.stored import V1


@pytest.fixture(autouse=True)
def no_gcs(monkeypatch):
    monkeypatch.setattr(ray_compat, "get_record", lambda _: None)
    monkeypatch.setattr(ray_compat, "put_record", lambda *_: None)


def plain(trajectory):
    fields = {field.name: getattr(trajectory, field.name) for field in dataclasses.fields(trajectory)}
    return json.loads(json.dumps(fields, default=lambda sampling: sampling.model_dump(exclude_unset=True)))


def test_a_version_1_trajectory_file_opens_whole():
    """`trajectories.jsonl` has the fields that the samples had before they were saved."""
    expected = [json.loads(line) for line in (V1 / "trajectories.jsonl").read_text().splitlines()]
    loaded = map(plain, load_trajectories(V1 / "trajectories.parquet"))
    assert [{name: row[name] for name in expected[0]} for row in loaded] == expected


def test_version_1_trajectories_have_no_digests_which_a_later_file_must_have(tmp_path):
    old = load_trajectories(V1 / "trajectories.parquet")
    assert all((sample.digests, sample.sampler) == ({}, None) for sample in old)
    del vars(old[0])["digests"], vars(old[0])["sampler"]
    assert pickle.loads(pickle.dumps(old[0])).digests == {}
    new = [dataclasses.replace(old[1], digests={0: "a", 7: "b"}, sampler="some")]
    storage.save_trajectories(tmp_path / "new.parquet", new)
    assert load_trajectories(tmp_path / "new.parquet") == new
    table = pq.read_table(V1 / "trajectories.parquet")
    pq.write_table(table.replace_schema_metadata({storage._FORMAT_KEY: "2"}), tmp_path / "new.parquet")
    with pytest.raises(InputError, match="no column 'digests'"):
        load_trajectories(tmp_path / "new.parquet")


def test_a_version_1_controller_folder_opens_and_is_stored_again_unchanged(tmp_path):
    store = StateStore(shutil.copytree(V1 / "service", tmp_path / "service"))
    records = {"state": FleetState, "model": ModelInfo, "trainer": reservation._Stored}
    state, model, trainer = old = [store.load(name, kind) for name, kind in records.items()]
    assert (state.committed.version, state.pause.paused, state.bridge) == (1, True, "c17f192eeb7f")
    assert state.committed.manifest.digest == "3b4e5297bc3b17f1ed929ac16a91ff40"
    assert [(m.id, m.state, m.version, m.info.staging) for m in state.members.values()] == [
        ("engine-0", "serving", 1, "host")
    ]
    assert model.layout.tensors == state.committed.manifest.specs and trainer.handed_out
    assert model.layout.ties == {"lm_head.weight": "model.embed_tokens.weight"}
    for name, value in zip(records, old, strict=True):
        store.save(name, value)
    assert [store.load(name, kind) for name, kind in records.items()] == old


def test_version_1_kept_weights_equal_the_snapshot_of_the_same_sync():
    manifest = StateStore(V1 / "service").load("state", FleetState).committed.manifest
    (path,) = (V1 / "service").glob("*.weights")
    kept = dict(format_1.read_tensors(str(path), manifest))
    torch.testing.assert_close(kept, dict(read_tensors(str(V1 / "snapshot"), manifest.specs)), rtol=0, atol=0)
    for rank in range(2):
        engine = Rank(split(manifest.specs, 2), rank)
        engine.load_kept([str(path)], manifest)
        assert engine.holds(kept)

"""What earlier releases stored still opens."""

import dataclasses
import json

import pyarrow.parquet as pq
import pytest

from rollout import InputError, load_trajectories, storage
from rollout.alignment.digests import _digest
from rollout.models.headers import read_layout
from rollout.sources.quantised import open_source
from tests.stored import V1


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
    new = [dataclasses.replace(old[1], digests={0: "a", 7: "b"}, sampler="some")]
    storage.save_trajectories(tmp_path / "new.parquet", new)
    assert load_trajectories(tmp_path / "new.parquet") == new
    table = pq.read_table(V1 / "trajectories.parquet")
    pq.write_table(table.replace_schema_metadata({storage._FORMAT_KEY: "2"}), tmp_path / "new.parquet")
    with pytest.raises(InputError, match="no column 'digests'"):
        load_trajectories(tmp_path / "new.parquet")


def test_a_version_1_snapshot_has_the_digest_that_a7ff696_gave_it():
    layout = read_layout(str(V1 / "snapshot"), "float32")
    assert (
        _digest(layout.tensors, open_source(V1 / "snapshot", layout).tensors())
        == "cf5a2319117c3dead9b891cf4ad44262"
    )

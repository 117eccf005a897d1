"""What earlier releases stored still opens."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from rollout import InputError, Trajectory, load_trajectories, save_trajectories
from rollout.alignment import audit
from rollout.alignment.digests import _digest
from rollout.models.headers import read_layout
from rollout.sources.quantised import open_source
from rollout.sources.snapshot import Label, read_label
from tests.copies import COPIERS, assert_same
from tests.stored import V1, V2, V3, V4


def plain(trajectory):
    fields = {field.name: getattr(trajectory, field.name) for field in dataclasses.fields(trajectory)}
    return json.loads(json.dumps(fields, default=spelled))


def spelled(value):
    if isinstance(value, np.ndarray):
        return [str(value.dtype), value.tolist()]
    if isinstance(value, bytes):
        return value.hex()
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_unset=True)
    return vars(value) if dataclasses.is_dataclass(value) else list(value)


@pytest.mark.parametrize(
    "file",
    [*(folder / "trajectories.parquet" for folder in (V1, V2, V3, V4)), V4 / "unclosed.parquet.1.partial"],
    ids=lambda file: file.parent.name + file.suffix,
)
def test_a_trajectory_file_of_each_version_opens_whole(file):
    """`trajectories.jsonl` has the fields that the samples had before they were saved."""
    expected = [json.loads(line) for line in file.with_name("trajectories.jsonl").read_text().splitlines()]
    loaded = map(plain, load_trajectories(file))
    assert [{name: row[name] for name in expected[0]} for row in loaded] == expected


@pytest.mark.parametrize("copier", ["pandas-arrow", "duckdb", "polars"])
@pytest.mark.parametrize("folder", [V1, V2, V3], ids=lambda folder: folder.name)
def test_a_copy_of_an_earlier_version_opens_whole(tmp_path, folder, copier):
    original = load_trajectories(folder / "trajectories.parquet")
    COPIERS[copier](folder / "trajectories.parquet", tmp_path / "copy", [0])
    assert_same(load_trajectories(tmp_path / "copy"), [each for each in original if each.sample_index == 0])


def test_a_pandas_copy_of_version_3_opens_unless_its_seeds_were_rounded(tmp_path):
    original, copy = load_trajectories(V3 / "trajectories.parquet"), tmp_path / "copy"
    pd.read_parquet(V3 / "trajectories.parquet").to_parquet(copy)
    with pytest.raises(InputError, match=r"seeds were rounded.*dtype_backend"):
        load_trajectories(copy)
    pd.read_parquet(V3 / "trajectories.parquet", filters=[("seed", ">", 0)]).to_parquet(copy)
    assert_same(load_trajectories(copy), [each for each in original if each.seed])


def test_version_1_trajectories_have_no_digests_which_a_later_file_must_have(tmp_path):
    old = load_trajectories(V1 / "trajectories.parquet")
    assert all((sample.digests, sample.sampler) == ({}, None) for sample in old)
    new = [dataclasses.replace(old[1], digests={0: "a", 7: "b"}, sampler="some")]
    save_trajectories(tmp_path / "new.parquet", new)
    assert load_trajectories(tmp_path / "new.parquet") == new
    table = pq.read_table(V1 / "trajectories.parquet")
    pq.write_table(
        table.replace_schema_metadata({"rollout.trajectories.format": "2"}), tmp_path / "new.parquet"
    )
    with pytest.raises(InputError, match="no column 'digests'"):
        load_trajectories(tmp_path / "new.parquet")


@pytest.mark.parametrize("folder", [V1, V2], ids=lambda folder: folder.name)
def test_a_snapshot_of_each_version_has_the_digest_that_a7ff696_gave_it_and_is_matched_by_it(folder):
    layout, digest = (
        read_layout(str(snapshot := folder / "snapshot"), "float32"),
        "cf5a2319117c3dead9b891cf4ad44262",
    )
    assert _digest(layout.tensors, open_source(snapshot, layout).tensors()) == digest
    assert read_label(snapshot) == (Label() if folder is V1 else Label(3, 30, digest))
    sample = Trajectory([5], [6], [-1.0], [3], digests={3: digest}, dtype="float32")
    assert audit([sample], [snapshot]).matched == {str(snapshot): [3]}

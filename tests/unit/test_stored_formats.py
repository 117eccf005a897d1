"""What earlier releases stored still opens."""

import dataclasses
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollout import InputError, load_trajectories, storage
from tests.stored import V1


def plain(trajectory):
    fields = {field.name: getattr(trajectory, field.name) for field in dataclasses.fields(trajectory)}
    return json.loads(json.dumps(fields, default=lambda sampling: sampling.model_dump(exclude_unset=True)))


def test_a_version_1_trajectory_file_opens_whole():
    """`trajectories.jsonl` has the fields that the samples had before they were saved."""
    expected = [json.loads(line) for line in (V1 / "trajectories.jsonl").read_text().splitlines()]
    loaded = map(plain, load_trajectories(V1 / "trajectories.parquet"))
    assert [{name: row[name] for name in expected[0]} for row in loaded] == expected


def test_a_new_column_leaves_older_files_readable_and_is_required_of_newer_ones(monkeypatch, tmp_path):
    expected = load_trajectories(V1 / "trajectories.parquet")
    monkeypatch.setattr(storage, "_SCHEMA", storage._SCHEMA.append(pa.field("later", pa.int64())))
    monkeypatch.setattr(storage, "_ADDED_IN", {"later": 2})
    monkeypatch.setattr(storage, "FORMAT_VERSION", 2)
    assert load_trajectories(V1 / "trajectories.parquet") == expected
    table = pq.read_table(V1 / "trajectories.parquet")
    pq.write_table(table.replace_schema_metadata({storage._FORMAT_KEY: "2"}), tmp_path / "new.parquet")
    with pytest.raises(InputError, match="no column 'later'"):
        load_trajectories(tmp_path / "new.parquet")

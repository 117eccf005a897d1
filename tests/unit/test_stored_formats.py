"""What earlier releases stored still opens."""

import dataclasses
import json

from rollout import load_trajectories
from tests.stored import V1


def plain(trajectory):
    fields = {field.name: getattr(trajectory, field.name) for field in dataclasses.fields(trajectory)}
    return json.loads(json.dumps(fields, default=lambda sampling: sampling.model_dump(exclude_unset=True)))


def test_a_version_1_trajectory_file_opens_whole():
    """`trajectories.jsonl` has the fields that the samples had before they were saved."""
    expected = [json.loads(line) for line in (V1 / "trajectories.jsonl").read_text().splitlines()]
    loaded = map(plain, load_trajectories(V1 / "trajectories.parquet"))
    assert [{name: row[name] for name in expected[0]} for row in loaded] == expected

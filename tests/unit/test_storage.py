import copy
import dataclasses
import math
import pickle
import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollout.common.token_set import TokenSet
from rollout.errors import InputError
from rollout.sampling import Sampling
from rollout.storage import TrajectoryWriter, iter_trajectories, load_trajectories, save_trajectories
from rollout.types import NUMBER_FIELDS, Image, KeptKv, Rerouting, Resume, Timing, Trajectory, Turn
from tests.copies import COPIERS, assert_same
from trainer_bridge import packed_batch

PLAIN = Trajectory([], [], [], [])
FULL = Trajectory(
    prompt_ids=[1, 2],
    token_ids=[3, 4, 5],
    logprobs=[-0.1, 0.0, -math.inf],
    versions=[0, -1, 2**40],
    text="é\x00😀\n",
    finish_reason="error",
    error="it broke",
    prompt_index=2**40,
    sample_index=3,
    sampling=Sampling(n=2, seed=2**70, stop=("a", "b"), json_schema={"properties": {"z": {}, "a": {}}}),
    stale_kv=True,
    loss_mask=[0, 0, 1],
    seed=2**63 - 1,
    resumes=[Resume(2, "failover", True)],
    turns=[Turn(0, 1, Sampling(choice=("x", "y"))), Turn(2, 3, Sampling(temperature=0.1 + 0.2))],
    ledger_index=0,
    dtype="bfloat16",
    eos_token_ids=(2, 7),
    digests={0: "0a" * 20, 2**40: "f1" * 20},
    sampler="cpu-race-1",
    untruncated_logprobs=[-0.3, 0.0, -9.0],
    top_logprobs=[{9: -0.1, 3: -0.3}, {}, {}],
    kept_ids=[TokenSet(bytes(range(8))), TokenSet(), TokenSet()],
    metadata={"answer": [4, None]},
    stop_string="a",
    thinking_ids=((1,), (2, 3)),
    strict_json=True,
    routed_experts=np.arange(16, dtype=np.uint8).reshape(4, 2, 2),
    kept_kv=[KeptKv(2, 3)],
    run_id="9d2f",
    fork="retry",
    discarded=True,
    rewards={"tests": 1.0, "länge": -0.1},
    turn_rewards=[0.5, -2.0],
    timings=[Timing(0.1, 0.2, 0.3, 0.4, 5, 6, "engine-7", 8.5, 0.01, 0.02, 0.03), Timing()],
    steps={2**40: -3},
    rerouted=[Rerouting(2, 1, np.full((1, 2, 2), 300, np.uint16))],
    quantization="fp8-128x128",
    images=[Image(0, 2, 1, b"\x89PNG\0", '{"class": "A"}')],
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.parquet"


def test_every_field_comes_back_exactly(path):
    for field in dataclasses.fields(Trajectory):
        assert repr(getattr(FULL, field.name)) != repr(getattr(PLAIN, field.name)), (
            f"FULL must set {field.name}"
        )
    save_trajectories(path, [FULL, PLAIN])
    loaded = load_trajectories(path)
    assert loaded == [FULL, PLAIN]
    assert repr(loaded) == repr([FULL, PLAIN])  # types too, and a schema's key order, which a grammar follows
    assert repr((loaded[0].routed_experts, loaded[0].rerouted)) == repr((FULL.routed_experts, FULL.rerouted))
    save_trajectories(path, [])
    assert load_trajectories(path) == []


def test_files_of_formats_2_and_3_load_without_the_later_fields(path):
    save_trajectories(path, [FULL])
    later = {
        "kept_kv": [],
        "run_id": None,
        "fork": None,
        "discarded": False,
        "rewards": {},
        "turn_rewards": [],
        "timings": [],
        "steps": {},
    }
    restamp(path, "3", drop=list(later))
    assert load_trajectories(path) == [dataclasses.replace(FULL, **later)]
    restamp(path, "2", drop=["routed_experts", "rerouted", "quantization", "images"])
    (loaded,) = load_trajectories(path)
    assert loaded == dataclasses.replace(FULL, quantization=None, images=[], **later)
    assert (loaded.routed_experts, loaded.rerouted) == (None, [])


def test_damaged_trajectories_can_be_saved_for_the_checker(path):
    save_trajectories(path, [Trajectory([-1], [1, 2, 3], [None, math.nan], [0], error="bad \ud800")])
    (loaded,) = load_trajectories(path)
    assert (loaded.logprobs[0], math.isnan(loaded.logprobs[1]), loaded.error) == (None, True, "bad \\ud800")


def test_the_writer_streams_and_publishes_at_the_end(path, monkeypatch):
    monkeypatch.setattr("rollout.storage.writer._GROUP_ROWS", 2)
    monkeypatch.setattr("rollout.storage.writer._BLOCK_ROWS", 2)
    with TrajectoryWriter(path) as writer:
        for _ in range(5):
            writer.write(FULL)
        with pytest.raises(InputError, match="cannot store trajectory 5"):
            writer.write(dataclasses.replace(FULL, token_ids=["x"]))
        assert not path.exists()
    assert pq.ParquetFile(path).num_row_groups == 3
    assert load_trajectories(path) == [FULL] * 5
    with pytest.raises(InputError, match="closed"):
        writer.write(FULL)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path):
    save_trajectories(path, [PLAIN])
    with pytest.raises(InputError):
        save_trajectories(path, [FULL, "not a trajectory"])
    assert load_trajectories(path) == [PLAIN]
    assert list(path.parent.iterdir()) == [path]
    for target in (path.parent, path / "inside"):
        with pytest.raises(InputError, match="cannot write"):
            save_trajectories(target, [])


def restamp(path, stamp, drop=()):
    table = pq.read_table(path).drop_columns(list(drop))
    pq.write_table(table.replace_schema_metadata({"rollout.trajectories.format": stamp}), path)


def flip_a_bit(path):
    column, data = pq.ParquetFile(path).metadata.row_group(0).column(7), bytearray(path.read_bytes())
    data[column.data_page_offset - 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "cannot read"),
        (lambda path: path.write_bytes(b""), "not a Parquet file"),
        (lambda path: path.write_text('{"prompt": "hi"}'), "not a Parquet file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), "truncated or damaged"),
        (flip_a_bit, "truncated or damaged"),
        (lambda path: pq.write_table(pa.table({"prompt": ["hi"]}), path), "not one of trajectories"),
        (lambda path: restamp(path, "5"), "format version 5.*upgrade"),
        (lambda path: pd.read_parquet(path).assign(format_version=5).to_parquet(path), "version 5.*upgrade"),
        (
            lambda path: pd.read_parquet(path).iloc[:, :20].assign(format_version=4).to_parquet(path),
            "no column 'untr",
        ),
        (
            lambda path: pd.read_parquet(path).assign(token_ids="a").to_parquet(path),
            "'token_ids' has the type",
        ),
        (lambda path: (path.unlink(), path.mkdir()), "it is a folder"),
        (lambda path: restamp(path, "1", drop=["versions"]), "no column 'versions'"),
    ],
)
def test_a_bad_file_gets_a_clear_error(path, damage, message):
    save_trajectories(path, [FULL])
    damage(path)
    with pytest.raises(InputError, match=message):
        load_trajectories(path)


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("kept", [(0, 1, 2), (0,), (1,), ()], ids=["all", "full", "plain", "none"])
def test_a_filtered_copy_loads_to_equal_trajectories(path, copier, kept):
    odd = dataclasses.replace(FULL, seed=2**64 - 1, text="", error="", top_logprobs=[{}, {}, {}])
    samples = [dataclasses.replace(each, sample_index=i) for i, each in enumerate([FULL, PLAIN, odd, FULL])]
    save_trajectories(path, samples)
    COPIERS[copier](path, copy := path.with_name("copy"), kept)
    assert_same(load_trajectories(copy), [samples[index] for index in kept])


@pytest.mark.parametrize("partial", [False, True])
def test_iterating_holds_a_small_part_of_a_file(path, partial, monkeypatch):
    monkeypatch.setattr("rollout.storage.writer._GROUP_BYTES", 4 << 20)
    ids = np.random.default_rng(0).integers(1000, 50_000, (300, 2000))
    writer = TrajectoryWriter(path)
    for index, row in enumerate(ids):
        data = np.random.default_rng(index).bytes(100_000)
        writer.write(Trajectory([1], row.tolist(), [], [], images=[Image(0, 1, 1, data, "")]))
    writer.flush() if partial else writer.close()
    tracemalloc.start()
    try:
        sums = [sum(each.token_ids) for each in iter_trajectories(path, partial)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sums == ids.sum(1).tolist()
    assert peak < 15e6  # all of them take over 50 MB


def test_it_needs_no_torch():
    code = "import sys, rollout.storage; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_folder_loads_its_parts_in_order_with_one_that_is_still_being_written(tmp_path):
    first, second, third = (dataclasses.replace(PLAIN, prompt_index=index) for index in range(3))
    save_trajectories(tmp_path / "b.parquet", [second])
    save_trajectories(tmp_path / "a.parquet", [first])
    (tmp_path / "notes.txt").write_text("Day one.")
    with TrajectoryWriter(tmp_path / "c.parquet") as writer:
        writer.write(third)
        writer.flush()
        assert load_trajectories(tmp_path) == [first, second, third]
    assert list(iter_trajectories(tmp_path)) == [first, second, third]


@pytest.mark.parametrize("container", [list, iter])
def test_an_image_is_stored_once_and_any_row_still_has_it(tmp_path, container):
    images = [Image(0, 1, 1, random.Random(seed).randbytes(1 << 20), "{}") for seed in range(3)]
    rows = [dataclasses.replace(PLAIN, sample_index=i, images=[images[i % 3], images[0]]) for i in range(24)]
    save_trajectories(path := tmp_path / "run.parquet", container(rows))
    assert path.stat().st_size < 3.1 * (1 << 20) and load_trajectories(path) == rows
    pq.write_table(pq.read_table(path).slice(23), path)
    assert load_trajectories(path) == rows[23:]


def test_numbers_stay_in_arrays_until_they_are_read_and_are_then_ordinary_lists(tmp_path):
    def has_no_list(sample):
        return not any(isinstance(sample._stored(name), list) for name in NUMBER_FIELDS)

    given = Trajectory([1, 2], [3, 4], [-0.1, -0.5], [2**40, -1], untruncated_logprobs=[-0.1, -0.5])
    save_trajectories(path := tmp_path / "run.parquet", [given])
    (loaded,) = load_trajectories(path)
    save_trajectories(path, [loaded])
    packed_batch([loaded])
    twin, pickled = copy.copy(loaded), pickle.loads(pickle.dumps(loaded))
    assert all(map(has_no_list, (loaded, twin, pickled))) and loaded.as_array("token_ids").tolist() == [3, 4]
    loaded.logprobs[0] = 0.0
    loaded.token_ids = [5, 6]
    assert (loaded.as_array("logprobs")[0], loaded.untruncated_logprobs[0]) == (0, -0.1)
    assert pickle.loads(pickle.dumps(loaded)).token_ids == [5, 6] and twin == pickled == given
    assert all(type(getattr(twin, name)) is list for name in NUMBER_FIELDS)
    with pytest.raises(ValueError, match="read-only"):
        loaded.as_array("versions")[0] = 1
    assert pickle.loads(pickle.dumps(Trajectory([10**30], [], [], []))).prompt_ids == [10**30]

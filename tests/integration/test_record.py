"""A stream's record and its metrics, on real engines."""

import asyncio
import errno
import gc
import itertools
import pickle
import re
import time
import weakref
from collections import Counter
from pathlib import Path

import duckdb
import numpy as np
import openai
import pandas as pd
import pytest
import torch

from rollout import InputError, Sampling, load_trajectories
from rollout.alignment import audit
from rollout.gateway import Gateway
from rollout.storage import parts
from tests.records import headers
from tests.rig import fresh_model, prompts
from tests.waiting import until
from trainer_bridge import padded_batch, token_logprobs

PAIR = Sampling(n=2, max_tokens=6, ignore_eos=True)


def rows_of(count):
    return [{"prompt": prompt, "number": number} for number, prompt in enumerate(prompts(count))]


def test_every_group_is_recorded_with_its_fate_its_rewards_and_its_step(rig, tmp_path):
    def keep(group):
        group.set_rewards([{"right": group.prompt_index, "short": 0.5}, 1])
        return group.prompt_index % 3

    rows, taken, reports = [*rows_of(9), {"prompt": [2**70]}, {"prompt": [5] * 600}], [], []
    with rig.client.stream(rows, PAIR, max_staleness=None, keep=keep, record=tmp_path) as stream:
        reports.append(rig.sync(step=0))
        while groups := list(itertools.islice(stream, 2)):
            taken += [(group, len(reports) - 1) for group in groups]
            reports.append(rig.sync(step=np.int64(len(reports))))
        metrics = stream.metrics()
    table = pd.read_parquet(tmp_path).set_index(["prompt_index", "sample_index"]).sort_index()
    fates = {index: "failed" if index > 8 else "taken" if index % 3 else "filtered" for index in range(11)}
    assert dict(table.fate.xs(0, level=1)) == fates and len(table) == 22
    loaded = {(each.prompt_index, each.sample_index): each for each in load_trajectories(tmp_path)}
    for group, step in taken:
        rows = table.loc[group.prompt_index]
        assert list(rows.step) == [step] * 2 and set(rows.version) == {reports[step].version}
        assert set(rows.staleness) == {group.staleness} and rows.group_id.nunique() == 1
        if not group.error:
            assert list(rows.reward) == [group.prompt_index + 0.5, 1]
            assert [loaded[group.prompt_index, index] for index in (0, 1)] == group
            assert loaded[group.prompt_index, 0].timings == group[0].timings
    assert table.loc[[9, 10]].reward.isna().all() and table.loc[3].reward.tolist() == [3.5, 1]
    rig.assert_sound([each for each in loaded.values() if each.prompt_index < 9])

    syncs = [sync for header in headers(tmp_path) for sync in header.syncs]
    assert [(each.version, each.step, each.digest, each.total_s) for each in syncs] == [
        (each.version, each.step, each.digest, each.total_s) for each in reports
    ]
    intervals = [each for header in headers(tmp_path) for each in header.intervals]
    assert {each.step for each in intervals} == set(range(len(reports)))
    for each in intervals:
        assert sum(each.trainer_s.values()) == pytest.approx(each.ended_at - each.began_at, abs=0.1)
        assert sum(each.engines_s.values()) == pytest.approx(sum(each.trainer_s.values()))

    assert [metrics[f"groups/{fate}"] for fate in ("taken", "filtered", "failed", "dropped")] == [6, 3, 2, 0]
    assert metrics["groups/filtered_share"] == 3 / 11 and metrics["runs/failed_share"] == 4 / 22
    assert metrics["reward/mean"] == pytest.approx(table[table.fate == "taken"].reward.mean())
    assert metrics["reward/std"] == pytest.approx(table[table.fate == "taken"].reward.std(ddof=0))
    assert metrics["reward/unfiltered_mean"] == pytest.approx(table.reward.mean())
    assert (metrics["reward/part/right"], metrics["length/mean"], metrics["tokens/sampled"]) == (4.5, 6, 108)
    assert metrics["wait/sync_s"] == pytest.approx(sum(each.total_s for each in reports), rel=0.2)
    assert all(type(value) is float for value in metrics.values())
    assert stream.metrics()["groups/taken"] == 0


def test_rewards_that_come_late_reach_the_record_and_what_else_the_trainer_changes_does_not(
    rig, tmp_path, monkeypatch
):
    monkeypatch.setattr(parts, "_PART_ROWS", 4)
    with rig.client.stream(rows_of(6), PAIR, max_staleness=None, record=tmp_path) as stream:
        groups = list(stream)
        before = load_trajectories(tmp_path)
        assert len(before) == 12 and "reward/mean" not in stream.metrics()
        for group in groups:
            group[0].token_ids.append(0)
            group.set_rewards([7, 7])
            group.set_rewards([group.prompt_index, None])
        assert stream.metrics()["reward/mean"] == 2.5
        assert pickle.loads(pickle.dumps(groups[0])) == groups[0]
        with pytest.raises(InputError, match="has 2 samples, and got 3"):
            groups[0].set_rewards([1, 2, 3])
        with pytest.raises(InputError, match="finite"):
            groups[0].set_rewards([9, float("nan")])
    after = load_trajectories(tmp_path)
    assert [each.token_ids for each in after] == [each.token_ids for each in before]
    assert [each.rewards for each in after] == [
        {} if each.sample_index else {"reward": each.prompt_index} for each in before
    ]


def test_a_dropped_group_is_recorded_and_a_new_stream_goes_on_in_the_folder(rig, tmp_path):
    async def agent(episode, row):
        await episode.agenerate()
        if row["number"] == 0 and not slow:
            slow.append(episode)
            await asyncio.Event().wait()
        return {"tests": 1.0}

    slow, options = [], {"max_staleness": 0, "batch_size": 2, "stragglers": "drop", "record": tmp_path}
    with rig.client.stream(rows_of(4), PAIR, agent=agent, **options) as stream:
        groups = list(itertools.islice(stream, 2))
        rig.sync(step=1)
        groups.append(next(stream))
        groups[0].set_rewards([3, {"judge": 4}])
        state, dropped, metrics = stream.state_dict(), stream.dropped, stream.metrics()
    assert [run.reward for run in groups[0].runs] == [3, 4] and metrics["reward/mean"] == 11 / 6
    assert dropped == metrics["groups/dropped"] >= 1 and metrics["runs/failed_share"] == 0
    first = {part: part.read_bytes() for part in tmp_path.glob("*.parquet")}
    with rig.client.stream(rows_of(4), PAIR, agent=agent, **options) as stream:
        stream.load_state_dict(state)
        groups += stream
    assert all(part.read_bytes() == data for part, data in first.items())
    query = f"select distinct group_id, prompt_index, fate from '{tmp_path}/*.parquet'"
    fates = Counter((index, fate) for _, index, fate in duckdb.sql(query).fetchall())
    assert all(fates[index, "taken"] == 1 for index in range(4)) and fates[0, "dropped"] == 1
    assert fates.total() == 4 + dropped


def test_a_full_disk_holds_up_no_stream_and_loses_nothing_if_it_ends(rig, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(parts, "write_parquet", full)
        with rig.client.stream(rows_of(5), PAIR, max_staleness=None, record=tmp_path) as stream:
            groups = list(stream)
            assert stream.metrics()["record/unwritten_groups"] == 5
    until(lambda: list(tmp_path.glob("*.parquet")))
    assert load_trajectories(tmp_path) == [each for group in groups for each in group]


@pytest.mark.parametrize("by_url", [False, True])
def test_the_metrics_name_slow_tools_behind_a_gateway(agent_rig, tmp_path, by_url):
    def agent(session, _):
        with openai.OpenAI(base_url=session.base_url, api_key=session.api_key) as api:
            for _ in range(2):
                api.completions.create(model=session.model, prompt="the cat", max_tokens=2)
                time.sleep(1.5)  # the tool
        return 1

    with Gateway(agent_rig.client, record=tmp_path / "gateway") as gateway:
        where = {"gateway": gateway.url, "gateway_key": gateway.api_key} if by_url else {"gateway": gateway}
        with pytest.raises(InputError, match="would be there twice"):
            agent_rig.client.stream([0], PAIR, agent=agent, record=tmp_path / "gateway", **where)
        with agent_rig.client.stream([0], PAIR, agent=agent, record=tmp_path / "run", **where) as stream:
            (group,), metrics = list(stream), stream.metrics()
    assert metrics["wait/tools_s"] > 2.5 and metrics["engines/tools_s"] > 2.5
    assert metrics["runs/forks_mean"] == 1 and len(group) == 4
    assert sorted(each.timings[0].outside_s > 1.4 for each in group) == [False, False, True, True]
    assert load_trajectories(tmp_path / "run") == group


def test_a_stream_that_its_own_agent_leads_to_is_collected(rig, tmp_path):
    class Trainer:
        async def play(self, episode, _):
            await episode.agenerate()

    trainer = Trainer()
    trainer.stream = rig.client.stream(rows_of(1), PAIR, agent=trainer.play, record=tmp_path)
    next(trainer.stream)
    gone = weakref.ref(trainer)
    del trainer
    until(lambda: gc.collect() >= 0 and gone() is None)
    until(lambda: list(tmp_path.glob("*.parquet")))
    assert len(load_trajectories(tmp_path)) == 2


def test_a_record_that_cannot_be_made_is_refused_at_once(rig, tmp_path):
    (tmp_path / "file").touch()
    for record, cause in [(tmp_path / "file", "it is a file"), (True, "name of a folder"), (" ", "empty")]:
        with pytest.raises(InputError, match=cause):
            rig.client.stream(["a"], record=record)


def test_the_guides_loop_resumes_after_a_crash_and_its_record_passes_the_audit(rig, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/long-runs.md").read_text()
    code, logged = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], []

    def train(model, optimizer, groups):
        if len(logged) == crash_after:
            raise MemoryError
        token_logprobs(model, padded_batch([each for group in groups for each in group])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def run():
        model = fresh_model()
        rows = [{"prompt": prompt, "sampling": {"max_tokens": 6}} for prompt in prompts(40)]
        given = {
            "client": rig.client,
            "prompts": rows,
            "model": model,
            "train": train,
            "steps": 5,
            "save_every": 2,
        }
        given |= {"optimizer": torch.optim.Adam(model.parameters()), "grade": lambda sample: len(sample.text)}
        exec(code, given | {"log": lambda metrics, step: logged.append((step, metrics))})

    monkeypatch.chdir(tmp_path)
    try:
        crash_after = 3
        with pytest.raises(MemoryError):
            run()
        crash_after = None
        run()
    finally:
        rig.sync()
    assert [step for step, _ in logged] == [1, 2, 3, 3, 4, 5]
    assert all({"reward/mean", "sync/total_s", "wait/decode_s"} <= metrics.keys() for _, metrics in logged)
    table = pd.read_parquet(record := tmp_path / "runs/first/record").query("fate == 'taken'")
    trained = table[(table.step < 2) | (table.writer_id != table.writer_id.iloc[0])]
    assert trained.reward.notna().all() and len(trained) == 5 * 4 * 8 == 8 * trained.prompt_index.nunique()
    report = audit(record, [tmp_path / "runs/first/snapshots"], partial=True, tokenizer=rig.tokenizer)
    assert report.ok and report.checked_tokens, report.summary()

"""`rollout show` in a terminal: its figures, its transcripts, and the files that it opens."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from rollout import InputError, Trajectory, TrajectoryWriter, load_trajectories, save_trajectories
from rollout.cli import build
from rollout.client.group_totals import GroupTotals
from rollout.client.tree import Node, Tree
from rollout.show import choice
from rollout.show.decoder import TokenDecoder
from rollout.show.roles import find_roles
from rollout.show.summary import RunSummary
from rollout.show.table import SampleTable
from rollout.show.transcript import Transcript
from rollout.storage import parts
from rollout.storage.record import Entry, reward_of
from rollout.types import Timing
from tests import light_install, stored, tiny, transcripts
from tests.copies import COPIERS
from tests.transcripts import HOSTILE, SPELLED, T0, agent_run, sample, write, write_day


def show(*arguments):
    result = CliRunner().invoke(build(), ["show", *map(str, arguments)], env={"COLUMNS": "200"})
    if result.exception:
        raise result.exception
    return result.output


def summarise(path):
    return RunSummary(SampleTable(path))


def test_a_reward_counts_once_for_a_run_and_never_for_a_failure(tmp_path):
    forked = agent_run(answers=["a", "b", "c"], run_id="forked", rewards={"right": 1.0, "format": 2.0})
    hung_up = agent_run(run_id="hung up", rewards={"right": 0.0, "format": 0.0})
    hung_up[0].finish_reason = "aborted"
    others = [
        sample(run_id="failed", finish_reason="error", error="it broke", rewards={"right": 0.0}),
        sample(run_id="cancelled", finish_reason="aborted"),
        sample(run_id="unrewarded"),
        sample(run_id="infinite", metadata={"reward": math.inf}),
    ]
    whole = summarise(write(tmp_path, [({}, forked + hung_up + others)])).whole
    assert (whole["runs"], whole["failed"]) == (6, 1)
    assert (whole["reward"], whole["part/right"], whole["part/format"]) == (1.5, 0.5, 1.0)
    assert whole["longest"] == max(sum(sum(leaf.loss_mask) for leaf in run) for run in (forked, hung_up))
    printed = show(tmp_path)
    assert "1 failed, 1 aborted; forks: 3 retry" in printed and "it broke" in printed
    assert "left out of its mean: 2" in printed
    assert "reward" not in show(tmp_path, "--run", "failed")


def test_steps_that_come_again_after_a_resume_stay_apart(tmp_path):
    write_day(tmp_path, [None, 1, 2])
    write_day(tmp_path, [None, 2, 3], at=T0 + 86_400, rewards={"reward": 9.0})
    summary = summarise(tmp_path)
    steps = summary.by_step(100)
    assert (summary.axis, steps["x"].tolist()) == ("step", [0, 1, 2, 1, 2, 3])
    assert steps["label"] == ["version 0", "step 1", "step 2", "version 0", "step 2", "step 3"]
    assert steps["reward"] == pytest.approx([2.5 / 6, 3.5 / 6, 4.5 / 6, 9, 9, 9])
    assert steps["taken_reward"][:3] == pytest.approx([2.5 / 3, 3.5 / 3, 4.5 / 3])
    tokens = sum(sum(each.loss_mask) for each in load_trajectories(tmp_path))
    assert steps["tokens_per_s"] == pytest.approx([tokens / 120] * 6)  # the night between them does not count
    assert ("tokens/s", f"{tokens / 120:.0f}", f"{tokens:,} in 2.0 min") in summary.facts()
    assert summary.time()["trainer"] == {"trainer": 30, "tools": 72, "sync": 18}
    assert steps["time"]["engines"]["decode"].tolist() == [15] * 6
    merged = summary.by_step(3)
    assert (merged["writer"].tolist(), merged["runs"].tolist()) == ([0, 0, 1, 1], [12, 6, 12, 6])


def test_with_no_steps_two_days_versions_do_not_collide(tmp_path):
    for day in range(2):
        write_day(tmp_path / "record", [None] * 2, at=T0 + day * 86_400, rewards={"reward": float(day)})
    samples = [
        sample(version=version, digests={version: f"{day}-{version}"}, metadata={"reward": day})
        for day in range(2)
        for version in range(2)
    ]
    save_trajectories(tmp_path / "plain.parquet", samples)
    for name in ("record", "plain.parquet"):
        steps = (summary := summarise(tmp_path / name)).by_step(100)
        assert (summary.axis, steps["x"].tolist()) == ("version", [0, 1, 2, 3])
        assert (steps["last"].tolist(), steps["reward"].tolist()) == ([0, 1, 0, 1], [0, 0, 1, 1])
    assert len(summary.table.group_row) == 4  # each job numbered its prompt 0


def test_writers_at_once_share_their_time_and_a_record_with_no_intervals_has_the_runs(tmp_path):
    for _ in range(2):
        write(tmp_path, [({"version": 0}, [sample(), sample(sample_index=1)])])
    summary = summarise(tmp_path)
    causes = {"queue": 3, "kv_room": 1, "prefill": 2, "recompute": 0, "decode": 8, "tools": 0, "sync": 0}
    assert summary.time() == {"runs": causes}
    assert summary.facts()[-1][2] == f"{4 * len(sample().token_ids)} in 10 s"
    assert "No run has a reward" in show(tmp_path) and "only the runs' is shown" in show(tmp_path)


def test_a_records_summary_reads_no_tokens_and_its_rows_are_the_loaders(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_PART_ROWS", 8)
    write_day(tmp_path, range(4))
    read, real = set(), pq.ParquetFile.iter_batches
    with monkeypatch.context() as patch:
        patch.setattr(
            pq.ParquetFile, "iter_batches", lambda *args, **more: read.update(args[3]) or real(*args, **more)
        )
        table = SampleTable(tmp_path)
    assert "reward" in read and not read & {"prompt_ids", "token_ids", "logprobs", "loss_mask", "text"}
    samples = load_trajectories(tmp_path)
    assert len(table.files) == 4 and table.load([31, 0, 9]) == {row: samples[row] for row in (0, 9, 31)}


def test_a_live_record_can_grow_between_its_summary_and_its_samples(tmp_path):
    writer, early = parts.RecordWriter(tmp_path), [sample(run_id="early")]
    growing = parts.RecordedGroup(Entry("a", "taken", T0), lambda: early)
    writer.add(growing)
    writer.add(parts.RecordedGroup(Entry("b", "taken", T0), lambda: agent_run(run_id="moved")))
    writer.flush()
    table, before = SampleTable(tmp_path), load_trajectories(tmp_path)
    early.append(sample(run_id="late"))
    writer.add(growing)
    writer.close()
    assert [each.run_id for each in load_trajectories(tmp_path)] == ["early", "late", "moved", "moved"]
    assert table.load([0, 1, 2]) == dict(enumerate(before)) and table.load([2]) == {2: before[2]}


@pytest.mark.parametrize("version", [stored.V1, stored.V2, stored.V3, stored.V4], ids=lambda path: path.name)
def test_each_stored_format_is_shown(version, tmp_path):
    samples, table = load_trajectories(file := version / "trajectories.parquet"), SampleTable(file)
    assert table["sampled_tokens"].tolist() == [sum(each.loss_mask) for each in samples]
    assert table["reward"].tolist() == pytest.approx(
        [math.nan if reward_of(each) is None else reward_of(each) for each in samples], nan_ok=True
    )
    assert "not a record" in show(file, "--html", tmp_path / "page.html")
    for number, each in enumerate(samples):
        printed = show(file, "--sample", number)
        assert f"Trajectory {number} " in printed and "--tokenizer" in printed
        assert " ".join(map(str, each.token_ids[:1])) in printed


def test_a_stored_record_is_shown():
    printed = show(stored.V1 / "record")
    assert "1 taken, 1 filtered, 1 failed" in printed and "step 103" in printed and "0.75" in printed
    assert "--tokenizer" not in show(stored.V1 / "record", "--sample", 0)


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("is_record", [True, False])
def test_a_copy_by_another_program_is_shown(copier, is_record, tmp_path):
    (source,) = write_day(tmp_path / "record", [None, 1]).glob("*.parquet")
    if not is_record:
        save_trajectories(source := tmp_path / "plain.parquet", load_trajectories(tmp_path / "record"))
    COPIERS[copier](source, copy := tmp_path / "copy", [0])
    summary = summarise(copy)
    assert (len(summary.table), summary.whole["runs"], len(summary.table.group_row)) == (8, 4, 4)
    assert summary.whole["reward"] == (
        0.75 if copier in ("duckdb", "polars") else 1.0
    )  # the others add a column
    transcripts.tokenizer().save_pretrained(tmp_path / "model")
    assert "There are 7." in show(copy, "--sample", -1, "--tokenizer", tmp_path / "model")


def test_a_file_that_is_still_being_written_is_shown(tmp_path):
    with TrajectoryWriter(file := tmp_path / "run.parquet") as writer:
        writer.write(sample("first"))
        writer.flush()
        assert "── its stored text\nfirst" in show(file, "--sample", 0)


def test_a_transcript_names_each_part_and_whose_it_is(tmp_path):
    leaves = agent_run(run_id="abcdef", rewards={"right": 1.0, "format": 0.5})
    leaves[1].turn_rewards[0] = 0.25
    first, second = show(write(tmp_path, [({"step": 7}, leaves)]), "--run", "abc").split("Trajectory ")[1:]
    headings = [line[3:].split(" · tools")[0] for line in first.splitlines() if line.startswith("──")]
    assert headings == [
        *("system", "user", "thinking · shared with trajectory 1", "tool call · shared with trajectory 1"),
        *("tool result · environment", "assistant · sampled"),
    ]
    assert "step 7 · taken · reward 1.5 (right 1, format 0.5)" in first
    assert "fork: retry" in second and "version 0 → 1" in second
    assert "thinking · sampled · turn 1 · reward 0.25 · queue 1.00 s" in second


def test_a_turn_of_a_fork_that_is_missing_is_not_called_the_environments():
    tree, answers = Tree(), [sample(text) for text in ("One.", "Two.", "Three.", "Four.", "Five.")]
    result = transcripts.encode(transcripts.RESULT % 7)
    first = tree.add(Node.root(answers[0].prompt_ids), [], answers[0], 0, "")
    second = tree.add(first, result, answers[1], 1, "")
    for parent, answer in zip((second, second, first), answers[2:], strict=True):
        tree.add(parent, result, answer, 2, "retry")
    leaves = dict(enumerate(tree.trajectories(sample(run_id="one"))))

    def replies(*numbers):
        run = {number: leaves[number] for number in numbers}
        blocks = Transcript(0, run, TokenDecoder.of(transcripts.tokenizer())).blocks
        return [(each.source, each.owner) for each in blocks if each.role == "assistant"]

    assert replies(0, 1, 2) == [("shared", 2), ("shared", 1), ("sampled", None)]
    assert replies(0, 2) == [("shared", 2), ("context", None), ("sampled", None)]


def test_users_text_cannot_control_a_terminal(tmp_path):
    fields = {"run_id": HOSTILE, "fork": HOSTILE, "error": HOSTILE, "metadata": {HOSTILE: HOSTILE}}
    folder = tmp_path / "[red]"
    write(folder, [({}, [sample(HOSTILE, HOSTILE, rewards={HOSTILE: 1.0}, **fields)])], model=HOSTILE)
    summary, transcript = show(folder), show(folder, "--sample", 0)
    assert "[red]" in summary and summary.count("[bold]\\x1b[2J") == 9
    assert transcript.count(SPELLED) == 6
    assert not {"\x1b", "\u202e"} & set(summary + transcript)


PARTS = ["<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>", "<think>", "</think>", "<tool_call>"]
TEXTS = st.lists(
    st.sampled_from([*PARTS, "</tool_call>", "<tool_response>", "\n", "a b", "é€😀"]), max_size=8
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(TEXTS, TEXTS, TEXTS)
def test_blocks_hold_every_token_once(question, result, answer):
    question, result, answer = ("".join(each) for each in (question, result, answer))
    leaves = dict(enumerate(agent_run(question, 2, result, [answer + ".", answer + "!"], run_id="one")))
    for number, leaf in leaves.items():
        blocks = Transcript(number, leaves, TokenDecoder.of(transcripts.tokenizer())).blocks
        assert "".join(each.text for each in blocks) == transcripts.tokenizer().decode(
            leaf.prompt_ids + leaf.token_ids
        )
        output = [each for each in blocks if each.source != "prompt"]
        assert [at for each in output for at in range(each.start, each.end)] == list(
            range(len(leaf.token_ids))
        )
        assert [each.source == "sampled" for each in output for _ in each.pieces] == leaf.loss_mask


@pytest.mark.parametrize(
    ("text", "roles"),
    [
        ("<|start_header_id|>ipython<|end_header_id|>\n7", ["tool result"]),
        ("<start_of_turn>user\na<end_of_turn><start_of_turn>model\n", ["user", "assistant"]),
        ("<\uff5cUser\uff5c>a<\uff5cAssistant\uff5c><think>", ["user", "assistant", "thinking"]),
        (
            "<|start|>assistant<|channel|>commentary to=functions.a<|call|>",
            ["assistant", "tool call", "assistant"],
        ),
        ("<|im_start|>user\nWrite <tool_call> or <think>", ["user"]),
    ],
)
def test_roles_are_found_under_common_templates(text, roles):
    assert [role for _, role in find_roles(text)[1:]] == roles


def test_a_page_that_cannot_hold_all_has_each_fate_and_is_spread_over_the_run(tmp_path, monkeypatch):
    groups = [
        ({"version": n, "step": n, "fate": "dropped" if n == 77 else "taken"}, [sample()]) for n in range(200)
    ]
    summary = summarise(write(tmp_path, groups))
    monkeypatch.setattr(choice, "MOST_GROUPS", 20)
    chosen = sorted(choice.choose_groups(summary, np.arange(200), 1e7))
    assert len(chosen) == 20 and {77, 199} <= set(chosen) and max(np.diff([0, *chosen])) <= 32

    def on_page(*options):
        printed = show(tmp_path, "--html", page := tmp_path / "page.html", *options)
        data = page.read_text().split('type="application/json">')[1].split("</script>")[0]
        return [group["place"] for group in json.loads(data)["groups"]], printed

    assert on_page("--steps", "10:12")[0] == [10, 11, 12] and on_page("--steps", "5")[0] == [5]
    places, printed = on_page("--fate", "dropped")
    assert places == [77] and "199 groups do not match" in printed
    places, printed = on_page("--page-mb", 0)
    assert places == [199] and "has 1 of 200 groups, and leaves out 199" in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sample", 8], "has trajectories 0 to 7, and no trajectory 8"),
        (["--run", "run"], "has 6 runs whose id begins with 'run'"),
        (["--run", "x"], "has no runs whose id"),
        (["--run", "x", "--sample", 0], "not both"),
        (["--steps", "1:2"], "need --html"),
        (["--html", "p.html", "--steps", "2:1"], "FIRST:LAST"),
        (["--html", "p.html", "--fate", "kept"], "one of taken"),
        (["--html", "missing/p.html"], "no folder missing"),
        (["--tokenizer", "."], "there is no file tokenizer.json"),
    ],
)
def test_bad_options_are_named(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(write_day(tmp_path, [0]))
    with pytest.raises(InputError, match=message):
        show(tmp_path, *options)


def test_bad_files_are_named(tmp_path):
    (part,) = write_day(tmp_path / "cut", [0]).glob("*.parquet")
    part.write_bytes(part.read_bytes()[:-100])
    save_trajectories(tmp_path / "empty.parquet", [])
    (tmp_path / "nothing").mkdir()
    causes = {
        "cut": f"{part.name} is truncated",
        "empty.parquet": "no trajectory in it",
        "gone": "No such file",
    }
    for name, message in (causes | {"nothing": "no trajectory file"}).items():
        with pytest.raises(InputError, match=message):
            show(tmp_path / name)


def test_a_record_that_lost_its_tokenizer_shows_ids(tmp_path):
    next(write(tmp_path, [({}, [replace(sample(), text="")])]).glob("__tokenizers__/*")).unlink()
    assert " ".join(map(str, sample().token_ids)) in show(tmp_path, "--sample", 0)
    assert TokenDecoder.of(tiny.make_tokenizer()).pieces([10**9]) == ["[1000000000]"]


@pytest.mark.parametrize("is_light", [False, True])
def test_it_imports_nothing_heavy_and_works_in_the_light_install(is_light, tmp_path):
    python = light_install.environment("light") / "bin/python" if is_light else sys.executable
    code = (
        "import sys; from rollout.cli import build; build()(sys.argv[1:], standalone_mode=False); "
        "print({'torch', 'vllm', 'ray', 'transformers'} & set(sys.modules))"
    )
    arguments = ["show", write_day(tmp_path, [0]), "--html", tmp_path / "page.html"]
    assert subprocess.check_output(
        [python, "-c", code, *arguments], cwd=light_install.ROOT, text=True
    ).endswith("set()\n")


def timed(tokens=100, version=0, at=T0, **fields):
    """A run that took a second. Its version's step is 500 more."""
    labels = {"digests": {version: "d"}, "steps": {version: 500 + version}} if tokens else {}
    timings = [Timing(decode_s=1, began_at=at)]
    return Trajectory(
        [1], [3] * tokens, [-1.0] * tokens, [version] * tokens, timings=timings, **labels | fields
    )


def record_of(folder, *groups):
    writer = parts.RecordWriter(folder)
    for number, (fields, samples) in enumerate(groups):
        entry = Entry(f"{writer.id}-{number}", **{"fate": "taken", "recorded_at": T0} | fields)
        writer.add(parts.RecordedGroup(entry, samples.copy))
    writer.close()
    return folder


def test_a_dropped_groups_quick_runs_count_in_no_reward_here_or_in_a_streams_metrics(tmp_path):
    groups, totals = {"taken": (1000, 0.0), "filtered": (1000, 0.5), "dropped": (10, 1.0)}, GroupTotals()
    samples = {fate: [timed(tokens, rewards={"reward": reward})] for fate, (tokens, reward) in groups.items()}
    for fate, group in samples.items():
        totals.add(fate, group)
    whole = summarise(
        record_of(tmp_path, *(({"fate": f, "version": 0}, s) for f, s in samples.items()))
    ).whole
    metrics = totals.metrics(1)
    assert whole["reward"] == metrics["reward/unfiltered_mean"] == 0.25
    assert whole["taken_reward"] == metrics["reward/mean"] == 0
    assert whole["length"] == metrics["length/mean"] == 1000


def test_a_gateways_late_and_failed_sessions_stay_in_their_step(tmp_path):
    sessions = [
        ({"recorded_at": T0 + second + (300 if second == 19 else 1)}, [timed(100, second // 10, T0 + second)])
        for second in range(40)
    ]
    sessions.insert(25, ({"recorded_at": T0 + 25}, [timed(0, at=T0 + 24, finish_reason="error", error="x")]))
    figures = summarise(record_of(tmp_path, *sessions)).by_step(99)
    assert figures["label"] == [f"step {step}" for step in range(500, 504)]
    assert list(figures["tokens_per_s"]) == [100] * 4 and list(figures["failed"]) == [0, 0, 1, 0]


def test_a_writer_without_steps_leaves_the_others_by_step(tmp_path):
    record_of(tmp_path, *(({"version": version, "step": 500 + version}, [timed()]) for version in (1, 2)))
    record_of(tmp_path, *(({"version": version}, [timed()]) for version in (0, 1)))
    assert summarise(tmp_path).by_step(99)["label"] == ["step 501", "step 502", "version 0", "version 1"]

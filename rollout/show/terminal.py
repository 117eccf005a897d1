"""A run's summary and a sample's transcript, for a terminal. All text is `Text`, so none is read as markup."""

from __future__ import annotations

import itertools
import json
import math
import shlex
from collections.abc import Iterable, Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from rollout.common.text import harmless
from rollout.show.summary import RunSummary
from rollout.show.table import SampleTable
from rollout.show.transcript import NO_TOKENIZER, Transcript, reward_text
from rollout.types import ENVIRONMENT_VERSION

VERSION_STYLES = ("cyan", "yellow", "green", "magenta", "bright_blue", "bright_red")
_ROWS = 12
_COLUMNS = {
    "runs": ("Runs", ",.0f"),
    "failed": ("Failed", ",.0f"),
    "reward": ("Reward", ".3f"),
    "length": ("Length", ",.0f"),
    "staleness": ("Staleness", ".2f"),
    "tokens_per_s": ("Tokens/s", ",.0f"),
}


def version_style(version: int) -> str:
    """The rich style of a version's tokens, for a legend."""
    return "dim" if version == ENVIRONMENT_VERSION else VERSION_STYLES[version % len(VERSION_STYLES)]


def summary_lines(summary: RunSummary) -> Iterator[RenderableType]:
    table = summary.table
    yield _line(str(table.path), "bold")
    yield _table([(name.capitalize(), value, detail) for name, value, detail in summary.facts()], right=[1])
    if table.headers or len(summary.writers) > 1:
        header, *rows = summary.writer_rows()
        yield from (Text(), _table(rows, header, right=[5, 6]))

    steps = summary.by_step(_ROWS)
    names = [name for name in _COLUMNS if not all(map(math.isnan, steps[name]))]
    rows = [
        [
            f"{summary.writers[steps['writer'][row]].name}, {label}" if len(summary.writers) > 1 else label,
            *(
                "" if math.isnan(steps[name][row]) else format(steps[name][row], _COLUMNS[name][1])
                for name in names
            ),
        ]
        for row, label in enumerate(steps["label"])
    ]
    header = [f"By {summary.axis}", *(_COLUMNS[name][0] for name in names)]
    yield from (Text(), _table(rows, header, right=range(1, len(header))))

    if time := summary.time():
        rows = [[view.capitalize(), _shares(causes)] for view, causes in time.items()]
        yield from (Text(), _line("Where the time went", "bold"), _table(rows))
    if errors := table.labels["error"].counts(most=5):
        yield from (Text(), _line("The commonest errors", "bold"))
        yield _table([[f"{count:,}", error] for error, count in errors.items()], right=[0])
    yield from (Text(), _line("To read a sample, add", "bold"))
    yield _table([[_option(table, row), name] for name, row in summary.notable().items()])
    if notes := summary.notes():
        yield from (Text(), *(_line(note, "dim") for note in notes))


def transcript_lines(transcript: Transcript, table: SampleTable, has_text: bool) -> Iterator[Text]:
    sample, row = transcript.sample, transcript.number
    yield _line(" · ".join([f"Trajectory {row}", *transcript.facts]), "bold")
    facts = [f"run {sample.run_id}"] if sample.run_id else []
    facts += [
        f"{name} {table[name][row]:.0f}" for name in ("step", "staleness") if not math.isnan(table[name][row])
    ]
    facts += filter(None, [table.labels["fate"][row], reward_text(sample, table["reward"][row])])
    if facts:
        yield _line(" · ".join(facts))
    if sample.metadata:
        yield _line(f"metadata {json.dumps(sample.metadata, ensure_ascii=False)}", "dim")
    if sample.error:
        yield _line(f"error: {sample.error}", "red")
    for block in transcript.blocks:
        if block.role != "template":
            yield Text()
            yield _line("── " + " · ".join([block.label, *transcript.turn_facts(block)]), "bold")
        if block.source != "sampled":
            yield Text(block.text.strip("\n"), "dim" if block.role == "template" else "")
            continue
        text, tokens = Text(), zip(sample.versions[block.start : block.end], block.pieces, strict=False)
        for version, pairs in itertools.groupby(tokens, lambda pair: pair[0]):
            text.append("".join(piece for _, piece in pairs), version_style(version))
        yield text
    if not has_text:
        if sample.text:
            yield from (Text(), _line("── its stored text", "bold"), Text(harmless(sample.text)))
        yield from (Text(), _line(NO_TOKENIZER, "dim"))


def _option(table: SampleTable, row: int) -> str:
    """A run's id stays the same while a record grows, and with several writers a row's number does not."""
    run_id = table.labels["run_id"][row]
    return f"--run {shlex.quote(run_id)}" if run_id else f"--sample {row}"


def _shares(causes: dict[str, float]) -> str:
    total = sum(causes.values())
    ranked = sorted(causes.items(), key=lambda pair: -pair[1])
    return ", ".join(f"{cause} {seconds / total:.0%}" for cause, seconds in ranked if seconds >= total / 200)


def _line(text: str, style: str = "") -> Text:
    return Text(harmless(text, one_line=True), style)


def _table(rows: Sequence[Sequence[str]], header: Sequence[str] = (), right: Iterable[int] = ()) -> Table:
    table, right = Table(box=None, show_header=bool(header), pad_edge=False), set(right)
    for index, name in enumerate(header or [""] * len(rows[0])):
        table.add_column(_line(name), justify="right" if index in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_line, row))
    return table

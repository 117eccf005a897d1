"""`rollout show`: what a run did, with no weights and no service."""

import math
from pathlib import Path
from typing import Annotated

import typer

from rollout.cli.audit import check_output, write_page
from rollout.errors import InputError

_FATES = ("taken", "filtered", "dropped", "failed")


def show(
    path: Annotated[
        Path, typer.Argument(help="A recorded folder, or a trajectory file.", metavar="FOLDER_OR_FILE")
    ],
    sample: Annotated[
        int | None, typer.Option(metavar="N", help="Print trajectory N, from 0. The last is -1.")
    ] = None,
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="Print the run whose id begins so, with its forks.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="PAGE", help="Also write one HTML page.")] = None,
    steps: Annotated[
        str | None, typer.Option(metavar="FIRST:LAST", help="Put only these steps' groups on the page.")
    ] = None,
    fate: Annotated[str | None, typer.Option(help=f"Or only those of one fate: {', '.join(_FATES)}.")] = None,
    page_mb: Annotated[float, typer.Option(min=0, help="About how much the page's groups may take.")] = 25,
    tokenizer: Annotated[
        str | None, typer.Option(help="A folder with a tokenizer.json. By default the record's own.")
    ] = None,
) -> None:
    """Print a run's summary or one of its samples, or write them as a page."""
    from rich.console import Console

    from rollout.show.choice import GroupFilter
    from rollout.show.decoder import TokenDecoder
    from rollout.show.page import render_page
    from rollout.show.summary import RunSummary
    from rollout.show.table import SampleTable
    from rollout.show.terminal import summary_lines, transcript_lines
    from rollout.show.transcript import Transcript

    if sample is not None and run is not None:
        raise InputError("give --sample or --run, and not both")
    if html is None and (steps is not None or fate is not None):
        raise InputError("--steps and --fate choose a page's groups, so they need --html")
    if fate not in (None, *_FATES):
        raise InputError(f"--fate takes one of {', '.join(_FATES)}, got {fate!r}")
    wanted = GroupFilter(*_parse_steps(steps), fate)
    if html is not None:
        check_output(html, [path])
    decoder = None if tokenizer is None else TokenDecoder.load(tokenizer)

    console, table, summary = Console(), SampleTable(path.expanduser()), None
    if sample is None and run is None:
        for part in summary_lines(summary := RunSummary(table)):
            console.print(part)
    else:
        rows = table.find_run(run) if run is not None else [table.find_row(sample or 0)]
        leaves = table.load(table.leaves(rows[0]))
        for row in rows:
            own = decoder or table.decoder(row)
            for line in transcript_lines(Transcript(row, leaves, own), table, own.has_text):
                console.print(line, soft_wrap=True)
            console.print()
    if html is not None:
        page, left_out = render_page(summary or RunSummary(table), wanted, page_mb * 1e6, decoder)
        write_page(html, page)
        for note in left_out:
            typer.echo(note, err=True)


def _parse_steps(text: str | None) -> tuple[float, float]:
    first, colon, last = (":" if text is None else text).partition(":")
    try:
        low, high = (int(first) if first else -math.inf), (int(last) if last else math.inf)
    except ValueError:
        low, high = math.inf, -math.inf
    if low > high or not (colon or first):
        raise InputError(f"--steps takes a step or FIRST:LAST, such as 100:200 or 100:, got {text!r}")
    return low, high if colon else low

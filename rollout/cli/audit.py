"""`rollout audit`: check a trajectory file or a recorded run offline."""

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from rollout.common.text import harmless
from rollout.errors import InputError


def audit(
    file: Annotated[
        Path,
        typer.Argument(help="A recorded folder, a trajectory file, or its .partial file.", metavar="PATH"),
    ],
    weights: Annotated[
        list[str],
        typer.Option(
            "--weights",
            "-w",
            metavar="[VERSION=]PATH",
            help="A checkpoint folder or hub id, or a folder of them. Repeat it for more. With no VERSION= they are "
            "matched by digest.",
        ),
    ],
    control: Annotated[
        Path | None, typer.Option(help="A comparable run, whose lengths and finish reasons to expect.")
    ] = None,
    tokenizer: Annotated[str | None, typer.Option(help="By default the checkpoints' own.")] = None,
    tolerance: Annotated[float | None, typer.Option(help="In nats. By default it follows the dtype.")] = None,
    device: Annotated[str | None, typer.Option(help="By default the GPU, if it has room.")] = None,
    dtype: Annotated[str, typer.Option(help="What to load the checkpoints as.")] = "float32",
    partial: Annotated[bool, typer.Option("--partial", help="Skip versions that have no --weights.")] = False,
    max_model_len: Annotated[
        int | None, typer.Option(min=1, help="The engines' context, which excuses a short output.")
    ] = None,
    draws: Annotated[
        bool, typer.Option(help="Test the draws. Turn it off for samples that were picked by their content.")
    ] = True,
    false_alarms: Annotated[float, typer.Option(help="The chance that a sound run fails.")] = 1e-3,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(help="Also write the report as one HTML page.")] = None,
) -> None:
    """Rescore saved trajectories under their stamped versions. Exits with 1 unless they pass."""
    checkpoints = _parse_weights(weights)
    if html is not None:
        check_output(html, [file, control])

    from rich.console import Console

    from rollout import alignment
    from rollout.alignment.reference import load_tokenizer

    decoder = None if tokenizer is None else load_tokenizer(tokenizer)
    with Console(stderr=True).status("Rescoring") as status:
        report = alignment.audit(
            file,
            checkpoints,
            tokenizer=decoder,
            control=control,
            tolerance=tolerance,
            device=device,
            dtype=dtype,
            partial=partial,
            max_model_len=max_model_len,
            draws=draws,
            false_alarms=false_alarms,
            progress=lambda done, total: status.update(f"Rescored {done} of {total} versions"),
        )
    print(report.to_json() if as_json else harmless(report.summary(max_findings=20)))
    if html is not None:
        for name in (
            checkpoints.values() if isinstance(checkpoints, dict) else [*report.matched, *checkpoints]
        ):
            with contextlib.suppress(InputError):  # the page then shows ids
                decoder = load_tokenizer(name) if decoder is None else decoder
        write_page(html, alignment.render_html(report, tokenizer=decoder, title=f"Audit of {file.name}"))
    if not report.ok:
        raise typer.Exit(1)


def _parse_weights(items: list[str]) -> dict[int, str] | list[str]:
    if not any(re.match(r"-?\d+=", item) and not os.path.exists(item) for item in items):
        return items
    checkpoints: dict[int, str] = {}
    for item in items:
        version, _, path = item.partition("=")
        if not version.isdecimal() or not path:
            raise InputError(
                f"--weights takes VERSION=PATH, such as 0=./base, for all of them or for none, got {item!r}"
            )
        if int(version) in checkpoints:
            raise InputError(f"--weights names version {int(version)} twice")
        checkpoints[int(version)] = os.path.expanduser(path)
    return checkpoints


def write_page(path: Path, page: str) -> None:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    print(f"Wrote {path}", file=sys.stderr)


def check_output(path: Path, inputs: list[Path | None]) -> None:
    """Refuse a path that cannot be written, before the slow work starts."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if any(source is not None and path.resolve() == source.resolve() for source in inputs):
        raise InputError(f"writing {path} would overwrite the input")

"""`rollout generate`: sample from a running service, from a file of prompts to a file of trajectories."""

import contextlib
import json
import signal
import sys
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollout.cli.operate import Address, Name, locate
from rollout.common.text import harmless
from rollout.errors import InputError

if TYPE_CHECKING:
    from rollout.client.job import Job
    from rollout.prompts.files import Row
    from rollout.types import Trajectory

_LOG_EVERY_S = 5.0
_MOST_NAMED = 10


def generate(
    file: Annotated[Path, typer.Argument(help="Prompts: text, JSON Lines, CSV or Parquet.", metavar="INPUT")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="By default INPUT's name with .trajectories.parquet."),
    ] = None,
    key: Annotated[
        str | None, typer.Option(help="The field or column that holds the prompt. a.b is b inside a.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each text prompt as a user's message.")] = False,
    n: Annotated[int, typer.Option("--n", "-n", help="Samples for each prompt.")] = 1,
    max_tokens: int = 256,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 1.0,
    top_p: float = 1.0,
    top_k: Annotated[int, typer.Option(help="0 keeps every token.")] = 0,
    min_p: float = 0.0,
    min_tokens: int = 0,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    thinking_budget: int | None = None,
    top_logprobs: int = 0,
    chat_template_kwargs: Annotated[
        str | None, typer.Option(help="A JSON object, for the chat template.")
    ] = None,
    priority: Annotated[int, typer.Option(help="Higher goes first.")] = 0,
    seed: Annotated[int | None, typer.Option(help="Random by default.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="A stop string. It can be repeated.")] = None,
    stop_token_id: Annotated[list[int] | None, typer.Option(help="It can be repeated.")] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos")] = False,
    json_schema: Annotated[Path | None, typer.Option(help="A file with a JSON schema to follow.")] = None,
    grammar: Annotated[Path | None, typer.Option(help="A file with an EBNF grammar to follow.")] = None,
    regex: Annotated[str | None, typer.Option(help="A pattern to follow.")] = None,
    choice: Annotated[list[str] | None, typer.Option(help="An allowed answer. Repeat it for each.")] = None,
    adapter: Annotated[str | None, typer.Option(help="A LoRA adapter that the service has.")] = None,
    name: Name = None,
    address: Address = None,
) -> None:
    """Sample from a running service. Exits with 1 if samples failed. Ctrl-C keeps those that are done."""
    from rollout.prompts.chat import as_settings
    from rollout.prompts.files import read_prompts
    from rollout.sampling import Sampling
    from rollout.storage import TrajectoryWriter, save_trajectories

    sampling = Sampling(
        n=n,
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        min_tokens=min_tokens,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        thinking_budget=thinking_budget,
        top_logprobs=top_logprobs,
        seed=seed,
        stop=stop or (),
        stop_token_ids=stop_token_id or (),
        ignore_eos=ignore_eos,
        json_schema=_read(json_schema),
        grammar=_read(grammar),
        regex=regex,
        choice=choice or None,
        adapter=adapter,
    )
    output = _choose_output(file, output, [json_schema, grammar])
    with TrajectoryWriter(output) as writer:
        rows = read_prompts(file, key)
        prompts = [
            row.metadata
            | {
                "prompt": [{"role": "user", "content": row.prompt}]
                if chat and isinstance(row.prompt, str)
                else row.prompt
            }
            for row in rows
        ]
        template = as_settings(chat_template_kwargs, "--chat-template-kwargs")

        from rollout.client.client import RolloutClient

        client = RolloutClient.connect(locate(name, address).name)
        with contextlib.chdir(file.expanduser().parent):  # the paths of its images start there
            job = client.submit(prompts, sampling, chat_template_kwargs=template, priority=priority)
        with _cancel_on_signal(job) as signals:
            kept = []
            with contextlib.closing(_with_progress(job)) as finished:
                for trajectory in finished:
                    if signals and trajectory.finish_reason == "aborted":
                        continue
                    # With --key, a row may have another field that is named `prompt`.
                    kept.append(replace(trajectory, metadata=rows[trajectory.prompt_index].metadata))
                    writer.write(kept[-1])
            if not kept:
                print("Interrupted before any sample was done, so nothing was written", file=sys.stderr)
                raise typer.Exit(128 + signals[0])
            # The writer has them in the order in which they finished, for a run that does not get this far.
            kept.sort(key=lambda each: (each.prompt_index, each.sample_index))
            save_trajectories(output, kept)
            writer.discard()
    failed = _report_failures(file, rows, kept)
    tokens = sum(len(trajectory.token_ids) for trajectory in kept)
    count = f"Interrupted: wrote {len(kept)} of {len(job)}" if len(kept) < len(job) else f"Wrote {len(kept)}"
    print(harmless(f"{count} samples ({tokens} tokens, {failed} failed) to {output}", one_line=True))
    raise typer.Exit(128 + signals[0] if len(kept) < len(job) else int(failed > 0))


def _read(path: Path | None) -> str | None:
    if path is None:
        return None
    try:
        data = path.expanduser().read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"cannot read {path}: save it as UTF-8") from None


def _choose_output(file: Path, output: Path | None, other_inputs: list[Path | None]) -> Path:
    if output is None:
        output = Path(f"{Path(file.name.removesuffix('.gz')).stem}.trajectories.parquet")
        if output.exists():
            raise InputError(f"{output} exists; to replace it, or to write elsewhere, give --output")
    for source in (file, *other_inputs):
        if source is not None and output.expanduser().resolve() == source.expanduser().resolve():
            raise InputError(f"--output would overwrite the input {source}")
    if output.exists() and not (output.is_file() or output.is_dir()):
        raise InputError(f"cannot write {output}: it is not a regular file")
    return output


@contextlib.contextmanager
def _cancel_on_signal(job: "Job") -> Iterator[list[int]]:
    """Cancel `job` on SIGINT, on SIGTERM or when the block ends, and yield the list of signals received.

    The handler does not raise, so a second Ctrl-C cannot spoil the output file.
    """
    signals: list[int] = []

    def cancel(number: int, _: object) -> None:
        signals.append(number)
        job.cancel()

    before = {number: signal.signal(number, cancel) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield signals
    finally:
        job.cancel()
        for number, handler in before.items():
            signal.signal(number, handler)


def _with_progress(job: "Job") -> "Generator[Trajectory]":
    """Each sample as it finishes. Show a bar on a terminal, and otherwise print a line every few seconds."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, began, logged = Console(stderr=True), time.monotonic(), None
    bar = Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), "{task.fields[rate]}", console=console
    )
    task = bar.add_task("Sampling", total=len(job), rate="")
    with bar if console.is_terminal else contextlib.nullcontext():
        done = 0
        for trajectory in job.as_completed():
            yield trajectory
            if trajectory.finish_reason == "aborted":
                continue
            done, now = done + 1, time.monotonic()
            rate = f"{job.num_tokens / max(now - began, 1e-3):,.0f} tokens/s"
            bar.update(task, completed=done, rate=rate)
            if not console.is_terminal and (logged is None or now - logged > _LOG_EVERY_S):
                print(f"{done} of {len(job)} samples, {rate}", file=sys.stderr)
                logged = now


def _report_failures(file: Path, rows: "list[Row]", trajectories: "list[Trajectory]") -> int:
    failed = [each for each in trajectories if each.finish_reason in ("error", "aborted")]
    causes = {each.prompt_index: each.error or each.finish_reason for each in failed}
    for index, cause in list(causes.items())[:_MOST_NAMED]:
        print(harmless(f"{file}, {rows[index].where}: {cause}", one_line=True), file=sys.stderr)
    if len(causes) > _MOST_NAMED:
        print(f"and {len(causes) - _MOST_NAMED} more prompts; see the `error` column", file=sys.stderr)
    return len(failed)

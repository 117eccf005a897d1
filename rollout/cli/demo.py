"""`rollout demo`: swap a base model for its chat-tuned sibling in mid-generation, and prove every token."""

import concurrent.futures
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.console import Console
from rich.text import Text

from rollout.common.dependencies import require_vllm

if TYPE_CHECKING:
    from rollout.alignment import AuditReport
    from rollout.client.client import RolloutClient
    from rollout.types import SyncReport, Trajectory

PROMPTS = (
    "The capital of France is",
    "Photosynthesis is the process by which",
    "To make a good cup of tea, first",
    "The first computers were",
    "def fibonacci(n):",
    "Once upon a time, in a small village,",
    "The main causes of inflation are",
    "A black hole forms when",
    "My favourite thing about the sea is",
    "In chess, the best way to begin is",
    "The Roman Empire fell because",
    "Reinforcement learning teaches a model to",
    "Three tips for sleeping better:",
)
MAX_ERROR = 1e-3


def demo(
    base: Annotated[str, typer.Option(help="What the engines start with.")] = "HuggingFaceTB/SmolLM2-135M",
    tuned: Annotated[
        str, typer.Option(help="What the trainer pushes. It must have the same architecture.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="cuda needs two GPUs.")] = "cpu",
    max_tokens: Annotated[int | None, typer.Option(min=8, help="48 on a CPU and 256 on a GPU.")] = None,
) -> None:
    """Swap weights under 13 running requests on two engines. Exits with 1 unless all 13 are aligned."""
    require_vllm("`rollout demo`")
    console, began = Console(highlight=False), time.monotonic()

    def step(text: str) -> None:
        console.print(Text.assemble((f"[{time.monotonic() - began:4.0f} s] ", "dim"), text))

    from rollout import RolloutService, Sampling, ServiceConfig
    from rollout.client.client import service_info
    from rollout.models import checkpoint

    length = max_tokens or (48 if device == "cpu" else 256)
    sampling = Sampling(max_tokens=length, temperature=0.7, ignore_eos=True, seed=0)
    config = ServiceConfig(
        model=base,
        name=f"demo-{os.getpid()}",
        engines=2,
        device=device,
        dtype="float32",
        max_model_len=length + 64,
    )
    step(f"Fetching {base} and {tuned}")
    folders = [checkpoint.locate(name) for name in (base, tuned)]
    step("Starting Ray and two vLLM engines")
    with RolloutService.start(config) as service:
        step("Loading the trainer's model")
        import torch
        from transformers import AutoModelForCausalLM
        from transformers.utils.logging import disable_progress_bar

        from rollout.alignment import audit

        disable_progress_bar()
        model = AutoModelForCausalLM.from_pretrained(folders[1], dtype=torch.float32)
        client = service.client()
        step(f"Generating {len(PROMPTS)} samples, and pushing new weights while they run")
        samples, sync = _swap(client, model, sampling)
        step(
            f"Version {sync.version}: {sync.nbytes / 1e6:.0f} MB, {sync.mode} over {sync.transport}; "
            f"generation stopped for {sync.paused_s:.2f} s of {sync.total_s:.2f} s"
        )
        tokenizer = service_info(client).codec.tokenizer
    step("Rescoring every token with transformers, under the version stamped on it")
    report = audit(samples, {0: folders[0], 1: model})
    if not _show(
        console, samples, report, tokenizer, Text.assemble((base, "cyan"), " | ", (tuned, "yellow"))
    ):
        raise typer.Exit(1)


def _swap(client: "RolloutClient", model: Any, sampling: Any) -> tuple[list["Trajectory"], "SyncReport"]:
    from trainer_bridge import TrainerBridge

    with TrainerBridge(client, model) as bridge, concurrent.futures.ThreadPoolExecutor(1) as trainer:
        jobs = [client.submit([prompt], sampling) for prompt in PROMPTS]
        while not all(job.num_tokens or job.done() for job in jobs):
            time.sleep(0.005)
        sync = trainer.submit(bridge.sync)
        # Fast engines would finish before the weights arrive, so they wait for them at the halfway mark.
        while not sync.done() and max(job.num_tokens for job in jobs) < sampling.max_tokens // 2:
            time.sleep(0.005)
        if not sync.done():
            client.pause()
        report = sync.result()
        client.resume()
        return [job.result()[0] for job in jobs], report


def verdicts(samples: Sequence["Trajectory"], report: "AuditReport") -> list[str | None]:
    """For each sample, why it does not count as aligned, or None if it does."""
    findings = {finding.trajectory: finding for finding in report.findings}

    def miss(position: int, sample: "Trajectory") -> str | None:
        if finding := findings.get(position):
            return f"{finding.kind} at {finding.place}"
        if sample.error or len(set(sample.versions)) < 2:
            return sample.error or "it did not cross the swap"
        if not (report.errors[position] < MAX_ERROR).all():
            return f"a logprob is unchecked, or off by {MAX_ERROR:g} or more"
        return None

    return [miss(position, sample) for position, sample in enumerate(samples)]


def _show(
    console: Console, samples: list["Trajectory"], report: "AuditReport", tokenizer: Any, legend: Text
) -> bool:
    from rollout.alignment.text import version_text

    misses = verdicts(samples, report)
    console.print(Text.assemble("\n", legend, "\n"))
    for prompt, sample, miss in zip(PROMPTS, samples, misses, strict=True):
        mark = ("MISS ", "bold red") if miss else ("ok   ", "green")
        output = version_text(sample, tokenizer, one_line=True, mark="|")
        console.print(Text.assemble(mark, (prompt, "dim"), output, (f"  <- {miss}" if miss else "", "red")))
    total, aligned = len(samples), misses.count(None)
    crossed = [position for position, sample in enumerate(samples) if len(set(sample.versions)) > 1]
    balanced = sum(samples[position].error is None for position in crossed)
    rescored = len(set(crossed) - report.failed("rescore"))
    console.print(f"\ncrossed the swap  {len(crossed)}/{total}")
    console.print(f"ledger            {balanced}/{total}  (sampled = committed = delivered)")
    console.print(
        f"rescoring         {rescored}/{total}  ({report.checked_tokens} tokens, "
        f"largest fp32 logprob error {report.max_error:.1e}, limit {MAX_ERROR:.0e})"
    )
    for reason in report.inconclusive:
        console.print(Text(f"inconclusive: {reason}", "red"))
    passed = aligned == total and report.ok
    console.print(Text(f"{aligned}/{total} aligned", "bold green" if passed else "bold red"))
    return passed

"""The cases that `rollout verify` runs, and how their results become verdicts. It starts nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from rollout.config import ServiceConfig
from rollout.engine.worker.drills import LOAD_FAULTS
from rollout.errors import InputError
from scheduler_ext.protocol import FAULTS, Fault

if TYPE_CHECKING:
    from rollout.alignment import AuditReport

FORMAT_VERSION = 1
DRILLS = FAULTS | dict.fromkeys(LOAD_FAULTS, Fault(provoked_by="pause"))
_PROMPT_ROOM = 56


@dataclass(frozen=True)
class Case:
    """One combination of engine settings and disturbances to generate under."""

    async_scheduling: bool = True
    speculation: bool = False
    clear_cache: bool | None = None
    """None means no sync."""
    grammar: bool = False
    preemption: bool = False
    fault: str | None = None

    @property
    def name(self) -> str:
        words = {
            "sync": self.clear_cache,
            "sync keeping KV": self.clear_cache is False,
            "grammar": self.grammar,
            "preemption": self.preemption,
            f"injected {self.fault}": self.fault,
        }
        engine = (
            f"async {'on' if self.async_scheduling else 'off'}{', speculation' if self.speculation else ''}"
        )
        return f"{engine}: {' + '.join(word for word, used in words.items() if used) or 'control'}"


def plan(config: ServiceConfig, device: str, quick: bool, fault: str | None) -> tuple[list[Case], list[str]]:
    """The cases, grouped by the engine that they need, and what they leave out."""
    own = config.speculative is not None
    if fault is not None:
        if fault not in DRILLS:
            raise InputError(f"unknown fault {fault!r}: choose from {', '.join(DRILLS)}")
        needs = DRILLS[fault]
        engine = True, own or needs.needs_speculation
        clear_cache = True if needs.provoked_by == "pause" else None
        drill = Case(*engine, clear_cache, needs.needs_grammar, fault=fault)
        return [Case(*engine), drill], ["the rest of the matrix, because of --inject"]
    skipped, speculations = [], [own] if quick else [False, True]
    if quick:
        skipped.append(f"async scheduling off, and speculation {'off' if own else 'on'}, because of --quick")
    elif device == "cpu" and not own:
        speculations = [False]
        skipped.append("speculation, which is very slow on a CPU: add a `speculative` section to check it")
    cases = []
    for engine in [(a, s) for s in speculations for a in ([True] if quick else [True, False])]:
        cases += [Case(*engine), Case(*engine, True), Case(*engine, False), Case(*engine, True, grammar=True)]
        cases += [Case(*engine, preemption=True), Case(*engine, True, grammar=True, preemption=True)]
    return cases, skipped


def tight_config(
    config: ServiceConfig, device: str, case: Case, samples: int, max_tokens: int
) -> tuple[ServiceConfig, int]:
    """Return the config with a short context, and a number of requests that forces preemption.

    The cache is sized and mapped as in a real run, but the scheduler gets only the blocks that `samples`
    requests need.
    """
    block = config.engine_args.get("block_size") or (32 if device == "cpu" else 16)
    length = max_tokens + _PROMPT_ROOM
    blocks = samples * math.ceil(length / block) + 1
    crowd = blocks // math.ceil((max_tokens + 4) / block) + samples
    args: dict[str, Any] = {"max_num_seqs": crowd, "max_num_active_seqs": None}
    if tokens := config.engine_args.get("max_num_batched_tokens"):
        args["max_num_batched_tokens"] = max(tokens, crowd)
    if case.fault and DRILLS[case.fault].provoked_by == "preempt":
        args["async_scheduling_depth"] = 3  # deep enough for two preemptions to overlap
    changes: dict[str, Any] = {
        "name": f"{config.name[:50]}-verify",
        "max_model_len": length,
        "engine_args": args,
    }
    changes["speculative"] = None
    if case.speculation:
        changes["speculative"] = config.speculative or {"method": "ngram", "prompt_lookup_min": 1}
        if config.speculative and (ranges := config.speculative.num_speculative_tokens_per_batch_size):
            changes["speculative"] = {
                "num_speculative_tokens_per_batch_size": _fit_ranges(ranges, samples, crowd)
            }
        if case.fault == "grammar-rollback":  # only this drafter can be made to propose EOS
            changes["speculative"] = {
                "method": "ngram",
                "model": None,
                "num_speculative_tokens_per_batch_size": None,
                "prompt_lookup_min": 1,
                "prompt_lookup_max": 1,
            }
        changes["cpu_runner"] = "auto"
    return config.replace(**changes), crowd


def _fit_ranges(ranges: list[tuple[int, int, int]], samples: int, crowd: int) -> list[tuple[int, int, int]]:
    """The user's draft counts, moved to the batch sizes that the cases have.

    A batch of `samples` gets the largest count, so that every case drafts. The cases with preemption start
    with `crowd` requests, and pass through the smaller counts as their batch shrinks.
    """
    largest, *smaller = sorted({count for _, _, count in ranges}, reverse=True)
    width = max((crowd - samples) // (len(smaller) + 1), 1)
    starts = itertools.count(samples + 1, width)
    later = [(first, first + width - 1, count) for first, count in zip(starts, smaller, strict=False)]
    return [(1, samples, largest), *later]


@dataclass
class CaseResult:
    """The result of one case: its audit, its throughput and its verdict."""

    case: Case
    report: AuditReport
    tokens_per_s: float
    growth: Mapping[str, int]
    """How far the engines' counters moved during the case."""
    problems: list[str] = field(init=False)
    gaps: list[str] = field(init=False)
    """What the case was meant to exercise and did not."""

    def __post_init__(self) -> None:
        case, samples, growth = self.case, self.report.trajectories, self.growth
        self.problems = [str(finding) for finding in self.report.findings]
        self.problems += [f"beyond chance: {line}" for line in self.report.beyond_chance()]
        self.problems += [
            f"trajectory {position}: {sample.error}"
            for position, sample in enumerate(samples)
            if sample.error and sample.ledger_index is None
        ]
        if repairs := growth["repairs"]:
            self.problems.append(f"a guard had to repair the scheduler's state {repairs} time(s)")
        if failures := growth["read_back_failures"]:
            self.problems.append(f"the weights failed read-back {failures} time(s)")
        if restarts := growth["restarts"]:
            self.problems.append(f"{restarts} engine(s) failed and were replaced")
        crossed = any(len(set(sample.versions)) > 1 for sample in samples)
        preempted = any(resume.cause == "preemption" for sample in samples for resume in sample.resumes)
        missed = {
            "no request crossed the sync": case.clear_cache is not None and not crossed,
            "no request was preempted": case.preemption and not preempted,
            "no draft was accepted": case.speculation and not growth["drafts_accepted"],
            "the fault did not fire": case.fault and not growth["faults_fired"],
            "the fault fired, and nothing caught it": growth["faults_fired"] and not self.problems,
        }
        self.gaps = [*self.report.inconclusive, *(gap for gap, found in missed.items() if found)]

    @property
    def verdict(self) -> Literal["pass", "fail", "inconclusive"]:
        return "fail" if self.problems else "inconclusive" if self.gaps else "pass"


@dataclass
class Matrix:
    """The results of all cases, and what the run skipped."""

    rows: list[CaseResult]
    skipped: list[str]
    tokenizer: Any = None

    @property
    def ok(self) -> bool:
        """Whether no case failed, at least one passed, and any injected fault fired and was noticed."""
        verdicts = [row.verdict for row in self.rows]
        return (
            "fail" not in verdicts
            and "pass" in verdicts
            and not any(r.case.fault and r.gaps for r in self.rows)
        )

    def not_checked(self) -> list[str]:
        lines = list(self.skipped)
        for row in self.rows:
            unchecked = [f"{count} tokens: {reason}" for reason, count in row.report.unchecked.items()]
            lines += [f"{row.case.name}: {gap}" for gap in (*row.gaps, *unchecked, *row.report.caveats)]
        return lines

    def table(self) -> list[list[str]]:
        cells = [["Case", "Verdict", "Samples", "<32", "<64", "<128", "<256", "Tokens/s", "Max error"]]
        for row in self.rows:
            short = [str(sign.count) for sign in row.report.signs if sign.name.startswith("under")]
            figures = [f"{row.tokens_per_s:.0f}", f"{row.report.max_error:.1e}"]
            cells.append([row.case.name, row.verdict, str(len(row.report.trajectories)), *short, *figures])
        return cells

    def to_dict(self) -> dict[str, Any]:
        rows = [
            vars(row.case)
            | {"name": row.case.name, "verdict": row.verdict, "tokens_per_s": row.tokens_per_s}
            | {"problems": row.problems, "counters": dict(row.growth), "audit": row.report.to_dict()}
            for row in self.rows
        ]
        return {
            "format_version": FORMAT_VERSION,
            "ok": self.ok,
            "rows": rows,
            "not_checked": self.not_checked(),
        }

"""What `audit` costs: beside a plain forward pass, as its input grows, and at a large vocabulary."""

from __future__ import annotations

import functools
import os
import pickle
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import xgrammar
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import interleave, random_prompts, ratio, spread
from benchmarks.trainer_endpoint import _resident_mb
from rollout import Sampling, Trajectory
from rollout.alignment import AuditReport, audit
from rollout.alignment.digests import _digest
from rollout.common.seeded_noise import VLLM
from rollout.models.headers import read_layout
from rollout.sources import WeightSource
from rollout.storage.rows import to_batch
from rollout.types import Resume
from tests import tiny
from tests.counting import counting
from tests.step_sampler import THINKING, drawn, teacher_forced
from tests.unit.test_alignment_support import generate, nudged

_PENALTIES: dict[str, Any] = {"repetition_penalty": 1.1, "frequency_penalty": 0.001}
_REGEX = "[a-z ,.]{100000}"


class Workload(NamedTuple):
    """Sound samples, and what `audit` needs for them."""

    samples: list[Trajectory]
    weights: dict[int, Any]
    options: dict[str, Any]

    def audit(self) -> None:
        report = audit(self.samples, self.weights, **self.options)
        assert report.ok and not report.unchecked, report.summary()

    @torch.no_grad()
    def forward(self) -> None:
        """One batch, under one version. The samples have one length."""
        rows = [[*each.as_array("prompt_ids"), *each.as_array("token_ids")] for each in self.samples]
        self.weights[0](torch.tensor(rows), use_cache=False)


def workloads(model: Any, tokenizer: Any, count: int, length: int) -> Iterator[tuple[str, Workload]]:
    """Each has `count` samples of about `length` tokens, or one sample as long as those together."""
    rng, total = random.Random(0), count * length
    manual = tokenizer((Path(__file__).parents[1] / "docs/api.md").read_text())["input_ids"]

    def text(size: int) -> list[int]:
        start = rng.randrange(len(manual))
        return [manual[(start + at) % len(manual)] for at in range(size)]

    def given(samples: list[Trajectory], **options: Any) -> Workload:
        return Workload(pickle.loads(pickle.dumps(samples)), {0: model}, options)

    def long(**settings: Any) -> Workload:
        sampling = Sampling(max_tokens=total, ignore_eos=True, **settings)
        return given([teacher_forced(model, THINKING[0], [(text(total), [])], sampling)], draws=False)

    def short(allow: Any = None, **settings: Any) -> list[Trajectory]:
        return drawn(model, prompts, Sampling(max_tokens=length, ignore_eos=True, **settings), allow=allow)

    prompts = [text(16) for _ in range(count)]
    # These seeds did not draw the tokens, but the audit learns that only by replaying every draw.
    yield "plain", given([replace(each, seed=seed, sampler=VLLM) for seed, each in enumerate(short())])
    yield "top_p_with_kept_ids", given(short(top_p=0.95, return_kept_ids=True, top_logprobs=5))
    yield "grammar", given(short(_masks(model, tokenizer, count), regex=_REGEX), tokenizer=tokenizer)
    yield "one_long", long()
    yield "penalties", long(**_PENALTIES)
    yield "thinking_budget", long(thinking_budget=total - 8)

    turn = Sampling(max_tokens=16, ignore_eos=True)
    prompt = text(length * 2)
    group = [teacher_forced(model, prompt, [(text(16), [])], turn) for _ in range(count)]
    yield "shared_prompt", given(group, draws=False)
    agent = teacher_forced(model, text(16), [(text(16), text(16)) for _ in range(total // 32)], turn)
    yield "agent", given([agent], draws=False)
    yield (
        "agent_with_stale_kv",
        given([replace(agent, stale_kv=True, resumes=[Resume(0, "pause", False)])], draws=False),
    )

    versions, stamps = {0: model, 1: nudged(model, 1e-3)}, [0] * (length // 2) + [1] * (length // 2)
    for name, keep_kv in (("two_versions", False), ("two_versions_with_stale_kv", True)):
        yield name, given(generate(versions, stamps, prompts, keep_kv=keep_kv))._replace(weights=versions)


def _masks(model: Any, tokenizer: Any, count: int) -> Callable[[int, list[int]], torch.Tensor]:
    vocab = model.config.vocab_size
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=vocab)
    compiled = xgrammar.GrammarCompiler(info).compile_regex(_REGEX)
    matchers, every = [xgrammar.GrammarMatcher(compiled) for _ in range(count)], torch.arange(vocab)

    def allow(row: int, tokens: list[int]) -> torch.Tensor:
        assert not tokens or matchers[row].accept_token(tokens[-1])
        matchers[row].fill_next_token_bitmask(mask := xgrammar.allocate_token_bitmask(1, vocab))
        return (mask[0, every // 32] >> (every % 32)) & 1 == 1

    return allow


def _cpu_s(call: Callable[[], None]) -> float:
    began = time.process_time()
    call()
    return time.process_time() - began


def _peak_mb(call: Callable[[], None]) -> int:
    """How far the process grows."""
    Path("/proc/self/clear_refs").write_text("5")  # resets its peak
    before = _resident_mb(os.getpid(), "VmRSS")
    call()
    return round(_resident_mb(os.getpid(), "VmHWM") - before)


def against_forward(name: str, rounds: int) -> dict[str, Any]:
    model, results = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), {}
    for shape, work in workloads(model, AutoTokenizer.from_pretrained(name), 8, 128):
        rivals = {"audit": work.audit, "forward": work.forward}
        times = interleave({key: functools.partial(_cpu_s, call) for key, call in rivals.items()}, rounds)
        results[shape] = {
            "over_forward": ratio(times["audit"], times["forward"], at_most=2),
            "forward_s": spread(times["forward"]),
        }
    return results


def growth(rounds: int) -> dict[str, Any]:
    """On a two-layer model, so that the checker's own work shows."""
    model, tokenizer, results = tiny.make_model(), tiny.make_tokenizer(), {}
    sizes = (workloads(model, tokenizer, 8, length) for length in (256, 2560))
    for (shape, usual), (_, large) in zip(*sizes, strict=True):
        rivals = {"usual": usual.audit, "large": large.audit, "forward": large.forward}
        times = interleave({key: functools.partial(_cpu_s, call) for key, call in rivals.items()}, rounds)
        results[shape] = {key + "_s": spread(values) for key, values in times.items()}
        results[shape] |= {
            "large_over_forward": ratio(times["large"], times["forward"]),
            "peak_mb": _peak_mb(large.audit),
        }
    return results


def large_folder(count: int = 100_000) -> dict[str, Any]:
    """A record of two services, with 1,024 samples of 256 tokens for each version, and the weights of two versions."""
    models, per_version = [tiny.make_model(seed) for seed in range(2)], 1024
    sampling, versions = Sampling(max_tokens=256, ignore_eos=True), -(-count // per_version)
    with tempfile.TemporaryDirectory() as folder:
        layout = read_layout(tiny.save_model(Path(folder, "model")), "float32")
        digests = [_digest(layout.tensors, WeightSource(each, layout).tensors()) for each in models]
        groups = [drawn(each, random_prompts(8, 16, 0), sampling) for each in models]
        (run := Path(folder, "run")).mkdir()
        for number in range(versions):
            day, version = divmod(number, -(-versions // 2))
            stamps = {"versions": [version] * 256, "dtype": "float32"}
            digest = digests[day] if version == 1 else f"{digests[0][:8]}{number:024x}"
            rows = to_batch(*(replace(each, digests={version: digest}, **stamps) for each in groups[day]))
            part = pa.Table.from_batches([rows] * (min(per_version, count - number * per_version) // 8))
            pq.write_table(part, run / f"{number:06}.parquet")
        reports: list[AuditReport] = []
        began = time.process_time()
        peak = _peak_mb(lambda: reports.append(audit(run, models, partial=True, draws=False)))
        cpu_s, (report,) = round(time.process_time() - began), reports
    assert report.ok and report.checked_tokens == 2 * per_version * 256, report.summary()
    return {"samples": len(report.trajectories), "cpu_s": cpu_s, "peak_mb": peak}


def long_sample() -> dict[str, Any]:
    """Under penalties and a thinking budget together, on a two-layer model with a vocabulary of 150,000."""
    model, results = tiny.make_model(vocab_size=150_000), {}
    for length in (3_200, 32_000):
        sampling = Sampling(max_tokens=length, thinking_budget=length - 8, **_PENALTIES)
        tokens = random.Random(0).choices(range(10, 150_000), k=length)
        work = Workload(
            [teacher_forced(model, THINKING[0], [(tokens, [])], sampling)], {0: model}, {"draws": False}
        )
        began = time.process_time()
        with counting(model) as counts:
            peak = _peak_mb(work.audit)
        results[str(length)] = {"cpu_s": round(time.process_time() - began, 1), "peak_mb": peak, **counts}
    return results

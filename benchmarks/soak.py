"""Soak a bfloat16 engine through real optimiser steps, audit every token, then make faults for the audit to find.

Run: python -m benchmarks.soak [--models dense experts smollm2]
"""

from __future__ import annotations

import argparse
import copy
import functools
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from benchmarks import soak_faults
from benchmarks.common import random_prompts, until
from benchmarks.soak_faults import SoakEngine, on_engines
from rollout import RolloutClient, RolloutService, Sampling, ServiceConfig, Trajectory
from rollout.alignment import AuditReport, audit
from rollout.client.client import service_info
from tests import tiny
from tests.plant import plant, restamp
from trainer_bridge import TrainerBridge, padded_batch, token_logprobs

_GROUP, _LENGTH, _LEARNING_RATE = 8, 32, 1e-6
_AFTER, _SAMPLER_TOKENS, _BATCH = 16, 2000, 32
_TOKEN_FAULTS = ("dropped", "doubled", "swapped")
_SETTINGS: list[dict[str, Any]] = [
    *[{}] * 4,
    {"temperature": 0.7},
    {"top_k": 20},
    {"top_p": 0.9},
    {"temperature": 0.8, "regex": "[a-z ]+"},
]
_TEXTS = (
    "The history of the bicycle begins",
    "def merge(left, right):\n",
    "Q: Why is the sky blue?\nA:",
    "Once upon a time there was a",
    "To solve 3x + 5 = 20, first",
    "Dear customer,\n",
    "The main causes of inflation are",
)


class Size(NamedTuple):
    """`kind` is that of a two-layer model. `audits` small ones count false alarms, and `trials` test each sampler."""

    kind: str | None
    engines: int
    samples: int
    syncs: int
    faults: int
    audits: int
    trials: int


SIZES = {
    "dense": Size("llama", 2, 20_480, 200, 1500, 320, 10),
    "experts": Size("qwen3_moe", 2, 20_480, 200, 1500, 320, 10),
    "smollm2": Size(None, 1, 512, 4, 300, 0, 1),
}


class _Trainer:
    """Takes AdamW steps on float32 weights, and keeps each version: as a module if it is tiny, or as a snapshot."""

    def __init__(self, client: RolloutClient, name: str, folder: Path | None, prompts: list[Any]) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.bridge, self._folder = TrainerBridge(client, self.model), folder
        self.weights: dict[int, Any] = {0: name}
        self.digests: list[str] = []
        self._optimizer = torch.optim.AdamW(self.model.parameters(), _LEARNING_RATE, fused=True)
        self._rollouts, self._rng = client.generate(prompts, Sampling(max_tokens=8, seed=1)), random.Random(0)

    def step(self) -> None:
        """A policy-gradient step, with random advantages."""
        batch = padded_batch(self._rng.sample(self._rollouts, 2))
        advantages = torch.tensor([1.0, -1.0])[batch.trajectory_index]
        (advantages * token_logprobs(self.model, batch))[batch.loss_mask].mean().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        version = len(self.weights)
        self.weights[version] = self._folder / str(version) if self._folder else copy.deepcopy(self.model)
        if self._folder:
            self.bridge.snapshot(self.weights[version])

    def sync(self) -> None:
        """A third are deltas, a third staged in full, and a third direct."""
        turn = len(self.digests) % 3
        report = self.bridge.sync(mode="direct" if turn == 2 else "staged", delta=turn == 1, rolling=False)
        self.digests.append(report.digest)


Check = Callable[..., AuditReport]


def _soak(client: RolloutClient, trainer: _Trainer, prompts: list[Any], syncs: int) -> list[Trajectory]:
    samplings = [Sampling(n=_GROUP, max_tokens=_LENGTH, seed=0, **settings) for settings in _SETTINGS]
    job = client.submit(prompts, [samplings[i % len(samplings)] for i in range(len(prompts))])
    for number in range(1, syncs + 1):
        trainer.step()
        due = number * len(job) * _LENGTH / (1.15 * (syncs + 1))  # with a margin for samples that stop early
        until(lambda due=due: job.num_tokens >= due or job.done())
        trainer.sync()
    return job.result()


def _healthy(samples: list[Trajectory], check: Check, audits: int) -> dict[str, Any]:
    report = check(samples)
    batches = [check(samples[start : start + _BATCH]) for start in range(0, audits * _BATCH, _BATCH)]
    result = {
        "samples": len({(t.prompt_index, t.sample_index) for t in samples}),
        "finish_reasons": Counter(t.finish_reason for t in samples),
        "crossed_a_sync": sum(len(set(t.versions)) > 1 for t in samples),
        "tokens": sum(len(t.token_ids) for t in samples),
        "tokens_rescored": report.checked_tokens,
        "verdict": report.verdict,
        "summary": report.summary(),
        "mean_error": report.mean_error,
        "small_audits": Counter(batch.verdict for batch in batches),
    }
    whole = result["samples"] == len(samples) and set(result["finish_reasons"]) <= {"stop", "length"}
    proven = set(report.stamps.values()) == {"digests"} and report.checked_tokens == result["tokens"]
    return result | {"ok": whole and proven and report.ok and all(batch.ok for batch in batches)}


def _wrong_versions(samples: list[Trajectory], trainer: _Trainer, check: Check, count: int) -> dict[str, Any]:
    rng, last = random.Random(0), max(version for sample in samples for version in sample.versions)
    wrong = [restamp(sample, rng, last) for sample in rng.sample(samples, count)]
    found = {
        f.trajectory: f.index
        for f in check([sample for sample, _, _ in wrong]).findings
        if f.level == "digest"
    }
    chosen, weights = rng.sample(samples, count // 3), trainer.weights
    shifted = check(chosen, weights={v: weights[v - 1 if v else 1] for v in weights})
    result = {
        "restamped": Counter(how for _, how, _ in wrong),
        "found": len(found),
        "found_at_exact_index": sum(found.get(i) == index for i, (_, _, index) in enumerate(wrong)),
        "audited_with_a_neighbours_weights": len(chosen),
        "of_those_found": len(shifted.failed("digest")),
    }
    return result | {"ok": len(found) == count and result["of_those_found"] == len(chosen)}


def _planted(samples: list[Trajectory], check: Check, count: int, vocab: int) -> dict[str, Any]:
    """Only rescoring can find these: they never met the ledger, and their lengths give nothing away."""
    damaged, planted = plant(samples, count, vocab=vocab, faults=_TOKEN_FAULTS, after=_AFTER)
    for fault in planted:
        sample = damaged[fault.trajectory]
        roomy = sample.sampling.model_copy(update={"max_tokens": 2 * _LENGTH})
        damaged[fault.trajectory] = replace(sample, finish_reason="aborted", sampling=roomy)
    report = check(damaged)
    found = {finding.trajectory: finding for finding in report.findings if finding.level == "rescore"}
    hits = [(fault, found[fault.trajectory]) for fault in planted if fault.trajectory in found]
    distances = [abs(finding.index - fault.index) for fault, finding in hits]
    right = {"dropped": "lost", "doubled": "doubled"}
    result = {
        "planted": Counter(fault.fault for fault in planted),
        "found": Counter(fault.fault for fault, _ in hits),
        "share_found": len(hits) / count,
        "placed_within": {limit: sum(distance <= limit for distance in distances) for limit in (0, 1, 3)},
        "furthest": max(distances, default=None),
        "named": sum(finding.kind == right.get(fault.fault) for fault, finding in hits),
        "misnamed": sum(finding.kind not in (right.get(fault.fault), "diverged") for fault, finding in hits),
        "false_alarms": len(report.failed() - {fault.trajectory for fault in planted}),
    }
    return result | {"ok": result["share_found"] >= 0.99 and not result["false_alarms"]}


def _wrong_samples(
    client: RolloutClient, fault: str, prompts: list[Any], trials: int
) -> list[list[Trajectory]]:
    sampling = Sampling(max_tokens=40, ignore_eos=True, **soak_faults.SAMPLERS[fault])
    on_engines(client, SoakEngine.break_sampler, fault)
    runs = [client.generate(prompts[: _SAMPLER_TOKENS // 40], sampling) for _ in range(trials)]
    on_engines(client, SoakEngine.break_sampler, None)
    return runs


def _unseeded(samples: list[Trajectory]) -> list[Trajectory]:
    """As under speculation, where draws cannot be replayed."""
    return [replace(sample, sampler=None) for sample in samples]


def run(size: Size) -> dict[str, Any]:
    torch.set_num_threads(1)
    groups, began = size.samples // _GROUP, time.monotonic()
    texts = [f"{i}. {_TEXTS[i % len(_TEXTS)]}" for i in range(groups)]
    prompts: list[Any] = random_prompts(groups, 12, seed=0) if size.kind else texts
    with tempfile.TemporaryDirectory() as folder:
        name = tiny.save_model(folder, 0, size.kind) if size.kind else "HuggingFaceTB/SmolLM2-135M"
        config = ServiceConfig(
            model=name, engines=size.engines, device="cpu", dtype="bfloat16", max_model_len=128
        )
        config = config.replace(engine_args={"max_num_seqs": 96})
        with RolloutService._start(config, drills=True, engine_class=SoakEngine) as service:
            client = service.client()
            trainer = _Trainer(client, name, None if size.kind else Path(folder), prompts[:16])
            info = service_info(client)
            check = functools.partial(audit, weights=trainer.weights, tokenizer=info.codec.tokenizer)
            with trainer.bridge:
                samples, drills = _soak(client, trainer, prompts, size.syncs), {}
                for fault in soak_faults.DRILLS:
                    trainer.step()
                    drills[fault] = soak_faults.drill(client, fault, prompts[:4], trainer.sync, check)
            wrong = {
                fault: _wrong_samples(client, fault, prompts, size.trials) for fault in soak_faults.SAMPLERS
            }
        generated = time.monotonic()
        torch.set_num_threads(1 if size.kind else 2)

        some = random.Random(0).sample(samples, min(len(samples), 5 * size.faults))
        failed = {
            fault: {
                "runs": len(runs),
                "failed": sum(check(each).verdict == "fail" for each in runs),
                "failed_without_seeds": sum(check(_unseeded(each)).verdict == "fail" for each in runs),
            }
            for fault, runs in wrong.items()
        }
        parts: dict[str, dict[str, Any]] = {
            "syncs": {"count": size.syncs, "ok": len(set(trainer.digests)) == len(trainer.digests)},
            "healthy": _healthy(samples, check, size.audits),
            "wrong_versions": _wrong_versions(samples, trainer, check, size.faults // 5),
            "drills": drills | {"ok": all(each["found"] for each in drills.values())},
            "planted": _planted(some, check, size.faults, info.model.vocab_size),
            "samplers": failed | {"ok": all(each["failed"] == each["runs"] for each in failed.values())},
        }
        without_seeds = _planted(_unseeded(some), check, size.faults, info.model.vocab_size)
    seconds = {"generate_s": round(generated - began), "check_s": round(time.monotonic() - generated)}
    return (
        parts | {"planted_without_seeds": without_seeds, "ok": all(p["ok"] for p in parts.values())} | seconds
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SIZES, default=list(SIZES))
    fields = ("samples", "syncs", "faults", "audits", "trials")
    for field in fields:
        parser.add_argument(f"--{field}", type=int, help="by default it depends on the model")
    options = vars(parser.parse_args())
    given = {field: options[field] for field in fields if options[field] is not None}
    results = {name: run(SIZES[name]._replace(**given)) for name in options["models"]}
    print(json.dumps({"format_version": 2} | results, indent=2))
    sys.exit(not all(result["ok"] for result in results.values()))


if __name__ == "__main__":
    main()

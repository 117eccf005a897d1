"""How far an FP8 engine is from the checker's quantised reference, and which faults the checker still finds.

Run: python -m benchmarks.fp8 [--config FILE]. The config must serve FP8.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from rollout import RolloutService, Sampling, ServiceConfig
from rollout.alignment import audit
from rollout.client.client import service_info
from rollout.engine import fp8_copy
from rollout.models import checkpoint
from rollout.models.fp8 import Fp8
from tests.plant import plant

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SCHEME = Fp8((64, 64))
"""Its 576 columns do not fill blocks of 128."""
_TOPICS = ("rivers", "sorting a list", "bread", "the moon", "prime numbers", "chess", "trains", "sleep")


def _errors(report: Any) -> dict[str, float]:
    errors = np.concatenate(report.errors)
    figures = {"mean": np.nanmean(errors), "99.9%": np.nanquantile(errors, 0.999), "max": np.nanmax(errors)}
    return {name: float(f"{value:.2g}") for name, value in figures.items()}


def run(config: ServiceConfig, unquantised: str | None, groups: int) -> dict[str, Any]:
    chats = [[{"role": "user", "content": f"Write about {topic}."}] for topic in _TOPICS]
    with RolloutService.start(config) as service:
        samples = service.client().generate(chats, Sampling(n=groups, max_tokens=96, min_tokens=32, seed=0))
        vocab = service_info(service.client()).model.vocab_size
    weights = {0: checkpoint.locate_policy(config)}
    sound = audit(samples, weights)
    faults = ("dropped", "doubled", "replaced", "swapped")
    damaged, planted = plant(samples, len(samples) // 4, vocab=vocab, faults=faults, after=8)
    found = set(audit(damaged, weights).failed("rescore"))
    result = {
        "format_version": 1,
        "scheme": samples[0].quantization,
        "tokens": sound.checked_tokens,
        "verdict": sound.verdict,
        "error": _errors(sound),
        "planted": len(planted),
        "found_by_rescoring": len(found & {each.trajectory for each in planted}),
        "false_findings": len(sound.findings) + len(found - {each.trajectory for each in planted}),
    }
    if unquantised:
        plain = [dataclasses.replace(sample, quantization=None, digests={}) for sample in samples]
        result["error_against_the_trainer"] = _errors(audit(plain, {0: unquantised}, tolerance=100))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, help=f"by default, {_MODEL} on a CPU in bfloat16")
    parser.add_argument("--n", type=int, default=16, help="samples for each of 8 prompts")
    parser.add_argument("--output", type=Path, default=Path("results/fp8.json"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.config:
            config = ServiceConfig.load(args.config)
            result = run(config, config.model if config.quantization == "fp8" else None, args.n)
        else:
            fp8_copy.write(checkpoint.locate(_MODEL), copy := Path(folder, "fp8"), _SCHEME)
            config = ServiceConfig(model=str(copy), device="cpu", dtype="bfloat16", max_model_len=256)
            result = run(config.replace(recovery={"stall_timeout_s": 300}), _MODEL, args.n)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(text := json.dumps(result, indent=2) + "\n")
    print(text, end="")


if __name__ == "__main__":
    main()

"""Soak a two-layer model through many syncs, rescore every token, then plant faults for the checker to find.

Run: python -m benchmarks.soak
"""

from __future__ import annotations

import argparse
import functools
import json
import sys
import tempfile
import time
from collections import Counter
from typing import Any

import torch

from benchmarks.common import random_prompts
from rollout import RolloutService, Sampling, ServiceConfig
from rollout.alignment import audit
from tests import tiny
from tests.plant import plant
from trainer_bridge import TrainerBridge

_GROUP, _LENGTH = 8, 24
_SETTINGS: list[dict[str, Any]] = [
    *[{}] * 4,
    {"temperature": 0.7},
    {"top_k": 20},
    {"top_p": 0.9},
    {"temperature": 0.8, "regex": "[a-z ]+"},
]


def run(samples: int, syncs: int, faults: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    groups, began = samples // _GROUP, time.monotonic()
    samplings = [Sampling(n=_GROUP, max_tokens=_LENGTH, seed=0, **settings) for settings in _SETTINGS]
    with tempfile.TemporaryDirectory() as folder:
        config = ServiceConfig(model=tiny.save_model(folder), engines=2, device="cpu", max_model_len=128)
        with RolloutService.start(config.replace(engine_args={"max_num_seqs": 48})) as service:
            client, model = service.client(), tiny.make_model(0)
            job = client.submit(random_prompts(groups, 12, seed=0), [samplings[i % 8] for i in range(groups)])
            with TrainerBridge(client, model) as bridge:
                for version in range(1, sys.maxsize):
                    model.load_state_dict(tiny.make_model(version).state_dict())
                    # Spread over the run, with a margin for the samples that finish during each sync.
                    while len(job._finished) < version * samples / (1.15 * syncs) and not job.done():
                        time.sleep(0.005)
                    if job.done():
                        break
                    bridge.sync(mode=("direct", "staged")[version % 2], rolling=version % 4 == 1)
            trajectories, synced = job.result(), client.version
    generated = time.monotonic()

    weights = {version: functools.partial(tiny.make_model, version) for version in range(synced + 1)}
    check = functools.partial(audit, weights=weights, tokenizer=tiny.make_tokenizer())
    report = check(trajectories)
    damaged, planted = plant(trajectories, faults, vocab=tiny.VOCAB, seed=0)
    found = {finding.trajectory: finding.index for finding in check(damaged).findings}
    result = {
        "samples": len({(t.prompt_index, t.sample_index) for t in trajectories}),
        "finish_reasons": Counter(t.finish_reason for t in trajectories),
        "syncs": synced,
        "crossed_a_sync": sum(len(set(t.versions)) > 1 for t in trajectories),
        "tokens": sum(len(t.token_ids) for t in trajectories),
        "tokens_rescored": report.checked_tokens,
        "findings": len(report.findings),
        "verdict": report.verdict,
        "max_logprob_error": report.max_error,
        "planted": len(planted),
        "planted_found": sum(fault.trajectory in found for fault in planted),
        "planted_found_at_exact_index": sum(found.get(fault.trajectory) == fault.index for fault in planted),
        "false_alarms_beside_planted": len(found.keys() - {fault.trajectory for fault in planted}),
        "generate_s": round(generated - began),
        "check_s": round(time.monotonic() - generated),
    }
    whole = result["samples"] == samples and set(result["finish_reasons"]) <= {"stop", "length"}
    rescored = report.ok and report.checked_tokens == result["tokens"]
    caught = result["planted_found"] == faults and not result["false_alarms_beside_planted"]
    return result | {"ok": whole and synced >= syncs and rescored and caught}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--samples", 20_480), ("--syncs", 200), ("--faults", 1000)):
        parser.add_argument(flag, type=int, default=default)
    outcome = run(**vars(parser.parse_args()))
    print(json.dumps(outcome, indent=2))
    sys.exit(not outcome["ok"])

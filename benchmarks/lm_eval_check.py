"""lm-eval's `local-completions` on the gateway, beside its `hf` backend. Run: python -m benchmarks.lm_eval_check

It needs `pip install 'lm-eval[api]'`. The items are made here, so no dataset is downloaded.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import sys
from typing import Any

from datasets import Dataset, DatasetDict

from rollout import RolloutService, ServiceConfig
from rollout.models import checkpoint

_MOST_DIFFERENCE = 1e-3


def _tasks(count: int) -> list[dict[str, Any]]:
    rng, rows = random.Random(0), []
    for _ in range(count):
        a, b, right = rng.randrange(1, 9), rng.randrange(1, 9), rng.randrange(4)
        choices = [str(a + b + offset - right) for offset in range(4)]
        question = f"Q: What is 2 + 3?\nA: 5\n\nQ: What is {a} + {b}?\nA:"
        rows.append({"question": question, "choices": choices, "right": right, "answer": str(a + b)})
    data = DatasetDict(test=Dataset.from_list(rows))
    shared = {"custom_dataset": lambda **_: data, "test_split": "test", "doc_to_text": "question"}
    stops = {"until": ["\n", ".", "Q:", "A:", ","], "max_gen_toks": 8, "do_sample": False}
    own = {
        "multiple_choice": {"doc_to_target": "right", "doc_to_choice": "choices"},
        "loglikelihood_rolling": {"doc_to_target": "question", "metric_list": [{"metric": "bits_per_byte"}]},
        "generate_until": {"doc_to_target": "answer", "generation_kwargs": stops},
    }
    return [shared | {"task": kind, "output_type": kind} | settings for kind, settings in own.items()]


def _evaluate(backend: str, settings: dict[str, Any], count: int) -> tuple[dict[str, list[Any]], Any]:
    """Each task's answers, in order, and its metrics."""
    from lm_eval import simple_evaluate

    found = simple_evaluate(backend, settings, _tasks(count), batch_size=8, device="cpu", bootstrap_iters=0)
    answers = {
        task: [
            answer
            for item in sorted(items, key=lambda item: item["doc_id"])
            for answer in item["filtered_resps"]
        ]
        for task, items in found["samples"].items()
    }
    metrics = {
        k: v for task in found["results"].values() for k, v in task.items() if "," in k and "stderr" not in k
    }
    return answers, metrics


def main() -> None:
    from rollout.gateway import Gateway

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--items", type=int, default=40)
    args = parser.parse_args()
    folder = str(checkpoint.locate(args.model))
    config = ServiceConfig(model=args.model, device="cpu", dtype="float32", max_model_len=512)
    with RolloutService.start(config) as service, Gateway(service.client()) as gateway:
        os.environ["OPENAI_API_KEY"] = gateway.api_key
        served = {"model": gateway.model, "base_url": f"{gateway.url}/v1/completions", "tokenizer": folder}
        ours, our_metrics = _evaluate("local-completions", served | {"max_length": 512}, args.items)
    theirs, their_metrics = _evaluate(
        "hf", {"pretrained": folder, "dtype": "float32", "max_length": 512}, args.items
    )
    pairs = {task: list(zip(ours[task], theirs[task], strict=True)) for task in ours}
    gaps = [abs(a[0] - b[0]) for a, b in pairs["multiple_choice"]]
    gaps += [abs(a - b) for a, b in pairs["loglikelihood_rolling"]]
    unlike = sum(a[1] != b[1] for a, b in pairs["multiple_choice"]) + sum(
        a != b for a, b in pairs["generate_until"]
    )
    result = {
        "loglikelihoods": len(gaps),
        "largest_difference": max(gaps),
        "generations": len(pairs["generate_until"]),
    }
    print(json.dumps(result | {"unlike": unlike, "gateway": our_metrics, "hf": their_metrics}, indent=2))
    sys.exit(bool(unlike) or max(gaps) > _MOST_DIFFERENCE)


if __name__ == "__main__":
    main()

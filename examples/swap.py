"""Swap a model's weights while it generates, and prove every token. Run: python examples/swap.py"""

import sys
import time

import torch
from transformers import AutoModelForCausalLM

from rollout import RolloutService, Sampling, ServiceConfig
from rollout.alignment import audit
from trainer_bridge import TrainerBridge


def main(
    base: str = "HuggingFaceTB/SmolLM2-135M", tuned: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
) -> None:
    model = AutoModelForCausalLM.from_pretrained(tuned, dtype=torch.float32)  # stands in for your trainer's
    prompts = ["The capital of France is", "To make a good cup of tea, first"]

    with RolloutService.start(ServiceConfig(model=base, dtype="float32", max_model_len=512)) as service:
        client = service.client()
        with TrainerBridge(client, model) as bridge:
            job = client.submit(prompts, Sampling(n=2, max_tokens=96, temperature=0.7, ignore_eos=True))
            while job.num_tokens < 8 and not job.done():  # a training step would go here
                time.sleep(0.01)
            sync = bridge.sync()  # the same requests carry on under the new weights
            trajectories = job.result()

    print(f"version {sync.version}: generation stopped for {sync.paused_s:.2f} s")
    for sample in trajectories:
        print(f"{sample.versions.count(0)} old + {sample.versions.count(1)} new tokens: {sample.text!r}")

    report = audit(trajectories, {0: base, 1: model})
    print(report.summary())
    if not report.ok:
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])

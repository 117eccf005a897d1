"""The manual's training loop: at how many steps it has a mismatch figure, what that shows, and what it costs."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.common import random_prompts, spread, trainer_model
from rollout import RolloutService, Sampling, ServiceConfig
from trainer_bridge import MismatchProbe, TrainerBridge, micro_batches, token_logprobs, tree_batch

_PLANTED = 1.1


def run(config: ServiceConfig, steps: int = 19) -> dict[str, Any]:
    """At each step the probe is also checked against two wrong trainers, outside the timed part."""
    sampling, seen = Sampling(n=8, top_p=0.95, max_tokens=128, ignore_eos=True), defaultdict(list)
    prompts = (random_prompts(1, 32)[0] for _ in itertools.count())
    with RolloutService.start(config) as service:
        model = trainer_model(client := service.client()).float()
        optimizer, before = torch.optim.AdamW(model.parameters(), 1e-3), _copy(model)
        with TrainerBridge(client, model) as bridge, client.stream(prompts, sampling, batch_size=4) as stream:
            bridge.sync()
            for step in range(steps):
                samples = [sample for group in itertools.islice(stream, 4) for sample in group]
                advantages, began = torch.randn(len(samples), device=model.device), time.thread_time()
                probe = MismatchProbe(client, samples)
                own_s = time.thread_time() - began
                for batch in micro_batches(samples, 32_768, tree_batch):
                    logprobs = token_logprobs(model, batch := batch.to(model.device))
                    own_s -= time.thread_time()
                    probe.add(batch, logprobs)
                    own_s += time.thread_time()
                    (advantages[batch.trajectory_index] * logprobs).mean().backward()
                trained = time.thread_time()
                found = probe.check(model)
                now = time.thread_time()
                tokens = sum(len(sample.token_ids) for sample in samples)
                seen["trainer_cpu_share"].append((own_s + now - trained) / (now - began))
                seen["sampled_tokens_share"].append(found.tokens / tokens)
                seen["current_tokens"].append(sum(each.versions.count(found.version) for each in samples))
                seen["tokens"].append(found.tokens)
                seen["error"].append(found.mean_abs_error)
                if found.stale and found.stale.tokens:
                    seen["stale_error"].append(found.stale.mean_abs_error)
                with _hotter(model):
                    seen["error_at_a_wrong_temperature"].append(probe.check(model).mean_abs_error)
                present = _copy(model)
                if step:
                    model.load_state_dict(before)
                    seen["error_with_the_last_steps_weights"].append(probe.check(model).mean_abs_error)
                    model.load_state_dict(present)
                before = present
                optimizer.step()
                optimizer.zero_grad()
                bridge.sync()
    counts = {
        "steps": steps,
        "steps_with_a_figure": sum(map(bool, seen.pop("tokens"))),
        "steps_with_a_current_training_token": sum(map(bool, seen.pop("current_tokens"))),
    }
    return counts | {name: spread(values) for name, values in seen.items()}


def _copy(model: Any) -> dict[str, torch.Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}


@contextlib.contextmanager
def _hotter(model: Any) -> Iterator[None]:
    """Its logits are those of a temperature that is 10% too high."""
    with model.base_model.norm.register_forward_hook(lambda _, __, output: output / _PLANTED):
        yield

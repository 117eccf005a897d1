"""What an adapter's push costs beside a full sync, and what serving four adapters costs in tokens/s."""

from __future__ import annotations

import copy
import functools
import time
from typing import Any

from benchmarks.common import change, interleave, judged, random_prompts, ratio, spread, trainer_model, until
from rollout import RolloutClient, RolloutService, Sampling, ServiceConfig, SyncReport
from tests.tiny import with_lora
from trainer_bridge import TrainerBridge

_KINDS = {"peft_default": ["q_proj", "v_proj"], "all_linear": "all-linear"}
_RANK, _ADAPTERS = 8, 4


def _until_first_token(runs: list[tuple[SyncReport, float]]) -> list[float]:
    """From the trainer's call. An adapter is loaded into its slot only in the step that needs it."""
    return [report.total_s + first_token_s for report, first_token_s in runs]


def _adapted(base: Any, seed: int = 0, **settings: Any) -> Any:
    """It shares the base's memory, since an adapter is only pushed from the base that is served."""
    model = copy.deepcopy(base)
    for own, shared in zip(model.parameters(), base.parameters(), strict=True):
        own.data = shared.data
    return with_lora(model, seed, r=_RANK, **settings)


def _syncs(client: RolloutClient, base: Any, rounds: int) -> dict[str, Any]:
    """To an idle engine. The first token after a sync waits for the read-back, and for an adapter's load."""
    models = {"full": base} | {kind: _adapted(base, target_modules=layers) for kind, layers in _KINDS.items()}
    bridges = {
        kind: TrainerBridge(client, model, adapter=None if kind == "full" else kind)
        for kind, model in models.items()
    }

    def push(kind: str) -> tuple[SyncReport, float]:
        if kind != "full":  # the first push after a sync of the base reads all of it, as a run does once
            bridges[kind].sync()
            until(lambda: client.status().kept)
        change(weight for weight in models[kind].parameters() if weight.requires_grad)
        report, began = bridges[kind].sync(), time.perf_counter()
        client.generate(random_prompts(1, 2), Sampling(max_tokens=1, adapter=report.adapter))
        first_token_s = time.perf_counter() - began
        until(lambda: client.status().kept)
        return report, first_token_s

    runs = interleave({kind: functools.partial(push, kind) for kind in models}, rounds)
    for bridge in bridges.values():
        bridge.close()
    result: dict[str, Any] = {"full_s": spread(full := [report.total_s for report, _ in runs["full"]])}
    result["then_first_token_s"] = {kind: spread([s for _, s in each]) for kind, each in runs.items()}
    for kind in _KINDS:
        reports = [report for report, _ in runs[kind]]
        factors = sum(weight.numel() for weight in models[kind].parameters() if weight.requires_grad)
        nbytes = factors * next(base.parameters()).element_size()
        result[kind] = {
            "bytes": nbytes,
            "seconds": {phase: spread([r.phases[phase] for r in reports]) for phase in reports[0].phases},
            "paused_s": spread([report.paused_s for report in reports]),
            "sent_over_bytes": judged(
                spread([report.sent_bytes / nbytes for report in reports]), at_most=1.1
            ),
            "time_over_full": ratio([report.total_s for report in reports], full),
            "until_first_token_over_full": ratio(
                *(_until_first_token(runs[each]) for each in (kind, "full"))
            ),
        }
    return result


def _throughput(client: RolloutClient, base: Any, rounds: int, batch: int, length: int) -> dict[str, Any]:
    names = [f"adapter-{number}" for number in range(_ADAPTERS)]
    for seed, name in enumerate(names):
        with TrainerBridge(client, _adapted(base, seed), adapter=name) as bridge:
            bridge.sync()

    def rate(adapters: list[Any]) -> float:
        samplings = [Sampling(max_tokens=length, ignore_eos=True, adapter=each) for each in adapters]
        began = time.perf_counter()
        samples = client.generate(random_prompts(batch, 16), samplings * (batch // len(samplings)))
        return sum(len(sample.token_ids) for sample in samples) / (time.perf_counter() - began)

    rates = interleave({"base": lambda: rate([None]), "adapters": lambda: rate(names)}, rounds)
    return {
        "tokens_per_s": {name: spread(values) for name, values in rates.items()},
        "four_adapters_over_base": ratio(rates["adapters"], rates["base"]),
    }


def run(config: ServiceConfig, rounds: int, batch: int = 0, length: int = 0) -> dict[str, Any]:
    """Tokens/s are measured only with a `batch`."""
    with RolloutService.start(config.replace(lora={"max_rank": _RANK, "max_adapters": _ADAPTERS})) as service:
        base = trainer_model(client := service.client())
        result = _syncs(client, base, 3 * rounds)
        return result | (_throughput(client, base, rounds, batch, length) if batch else {})

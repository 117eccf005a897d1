"""What the plug-in reads of verl's config, and what it refuses there."""

from __future__ import annotations

from typing import Any

from rollout.client.loop import ServiceInfo
from rollout.common.strict import StrictModel
from rollout.errors import ConfigError

NAME = "rollout_service"
_ROLLOUT = "actor_rollout_ref.rollout"


class VerlOptions(StrictModel):
    """The keys under `actor_rollout_ref.rollout.engine_kwargs.rollout_service`."""

    name: str = "rollout"
    """The service's."""
    trajectories: str | None = None
    """A folder in which each of verl's agent workers writes a trajectory file, for `audit`."""

    @classmethod
    def of(cls, rollout: Any) -> VerlOptions:
        return cls(**((rollout.engine_kwargs or {}).get(NAME) or {}))


def check_config(config: Any, service: ServiceInfo) -> None:
    """Refuse whatever would make verl train on other samples than its config describes."""
    rollout, model = config.actor_rollout_ref.rollout, config.actor_rollout_ref.model
    has_lora = model.lora_rank > 0 or model.lora.rank > 0 or model.lora_adapter_path
    longest, context = rollout.prompt_length + rollout.response_length, service.model.max_model_len
    is_separate = config.trainer.v1.trainer_mode == "separate_async"
    for is_refused, cause in (
        (not config.trainer.use_v1, "trainer.use_v1=False: it needs verl's V1 trainer"),
        (
            is_separate and rollout.checkpoint_engine.backend != NAME,
            f"{_ROLLOUT}.checkpoint_engine.backend={rollout.checkpoint_engine.backend}: set it to {NAME}",
        ),
        (
            is_separate and service.launch.config.colocate,
            "trainer_mode=separate_async on a service with `colocate: true`, whose engines cannot generate while "
            "verl trains on their GPUs: use colocate_async, or give the service GPUs of its own",
        ),
        (
            longest > context,
            f"prompts and responses of {longest} tokens, which a context of {context} would cut short: raise the "
            "service's max_model_len",
        ),
        (
            has_lora and not model.lora.merge,
            "a LoRA adapter by itself: set actor_rollout_ref.model.lora.merge=True",
        ),
        (
            rollout.logprobs_mode != "processed_logprobs",
            f"{_ROLLOUT}.logprobs_mode={rollout.logprobs_mode}: it gives processed_logprobs",
        ),
        (rollout.quantization, f"{_ROLLOUT}.quantization: set that in the service's config"),
        (rollout.full_determinism, f"{_ROLLOUT}.full_determinism"),
        (rollout.enable_rollout_routing_replay, f"{_ROLLOUT}.enable_rollout_routing_replay"),
        (
            not rollout.disable_log_stats,
            f"{_ROLLOUT}.disable_log_stats=False: scrape the service's own metrics",
        ),
    ):
        if is_refused:
            raise ConfigError(f"{NAME} cannot serve {cause}")

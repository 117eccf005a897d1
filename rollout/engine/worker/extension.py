"""What vLLM imports in each worker, through `worker_extension_cls`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from vllm.platforms import current_platform

import rollout.engine.worker.transfer_engine  # noqa: F401 - registers the weight-transfer engine
from rollout.engine import vllm_patches
from rollout.engine.worker.adapter_plan import leave_experts_alone
from rollout.engine.worker.steps import WorkerSteps
from rollout.weights.transports.nccl import MOST_CTAS


def _leave_room_for_nccl() -> None:
    whole_gpu = vllm_patches.TRUNCATION_GRID.stock()

    def capacity(key: tuple[Any, ...], args: dict[str, Any]) -> int:
        multiprocessors = torch.cuda.get_device_properties(key[0]).multi_processor_count
        return whole_gpu(key, args) // multiprocessors * max(multiprocessors - MOST_CTAS, 1)

    vllm_patches.TRUNCATION_GRID.apply(capacity)


leave_experts_alone()
if current_platform.is_cuda():
    _leave_room_for_nccl()


class WorkerExtension:
    """vLLM mixes this into its worker, so that `collective_rpc` can reach `WorkerSteps`."""

    rollout_steps: WorkerSteps

    def rollout_weights(
        self, step: str, phase: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        if not hasattr(self, "rollout_steps"):
            self.rollout_steps = WorkerSteps(self)
        return self.rollout_steps.run(step, phase, args, kwargs)

    def rollout_adapters(self, step: str, args: Sequence[Any]) -> dict[str, Any]:
        assert self.rollout_steps.adapters is not None
        return self.rollout_steps.adapters.run(step, args)

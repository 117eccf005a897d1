"""What vLLM imports in each worker, through `worker_extension_cls`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME
from vllm.platforms import current_platform

import rollout.engine.worker.transfer_engine  # noqa: F401 - registers the weight-transfer engine
from rollout.engine import vllm_patches
from rollout.engine.worker.adapter_plan import leave_experts_alone
from rollout.engine.worker.steps import WorkerSteps
from rollout.models.checkpoint import weight_files
from rollout.weights.transports.nccl import MOST_CTAS


def _leave_room_for_nccl() -> None:
    whole_gpu = vllm_patches.TRUNCATION_GRID.stock()

    def capacity(key: tuple[Any, ...], args: dict[str, Any]) -> int:
        multiprocessors = torch.cuda.get_device_properties(key[0]).multi_processor_count
        return whole_gpu(key, args) // multiprocessors * max(multiprocessors - MOST_CTAS, 1)

    vllm_patches.TRUNCATION_GRID.apply(capacity)


def _load_our_weight_files() -> None:
    stock = vllm_patches.PREPARE_WEIGHTS.stock()

    def prepare(
        self: Any,
        model_name_or_path: str,
        subfolder: str | None,
        revision: str | None,
        fall_back_to_pt: bool,
        allow_patterns_overrides: list[str] | None,
    ) -> tuple[str, list[str], bool, str]:
        is_whole_folder = subfolder is None and allow_patterns_overrides is None
        if is_whole_folder and (files := weight_files(Path(model_name_or_path))):
            is_safetensors = files[0].suffix == ".safetensors"
            return model_name_or_path, list(map(str, files)), is_safetensors, SAFE_WEIGHTS_INDEX_NAME
        return stock(self, model_name_or_path, subfolder, revision, fall_back_to_pt, allow_patterns_overrides)

    vllm_patches.PREPARE_WEIGHTS.apply(prepare)


leave_experts_alone()
_load_our_weight_files()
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

"""What vLLM imports in each worker, through `worker_extension_cls`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import rollout.engine.worker.transfer_engine  # noqa: F401 - registers the weight-transfer engine
from rollout.engine.worker.adapter_plan import leave_experts_alone
from rollout.engine.worker.steps import WorkerSteps

leave_experts_alone()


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

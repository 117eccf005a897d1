"""Runs in each worker, and tells the ledger what the model was really fed in a step, and under which version."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

NO_VERSION = -2
"""The worker's weights are not whole. No token can rightly be stamped with this."""

_ATTRIBUTE = "rollout_inputs"


class Inputs(NamedTuple):
    """One forward pass. Row i of the batch was fed `token_ids[starts[i] : starts[i + 1]]`."""

    version: int
    token_ids: NDArray[np.integer[Any]]
    positions: NDArray[np.integer[Any]]
    starts: NDArray[np.integer[Any]]


def inputs_of(model_runner_output: Any) -> Inputs | None:
    """None if the workers have no witness, or the step ran nothing."""
    return getattr(model_runner_output, _ATTRIBUTE, None)


def testify(model_runner_output: Any, inputs: Inputs) -> None:
    setattr(model_runner_output, _ATTRIBUTE, inputs)


class Witness:
    """Whoever loads weights in this worker sets `version`. It is independent of the stamp that the core gives."""

    def __init__(self) -> None:
        self.version = 0

    def watch(self, runner: Any) -> None:
        """Add the `Inputs` to each output of vLLM's model runner."""
        sample_tokens = runner.sample_tokens

        def witnessed(*args: Any, **kwargs: Any) -> Any:
            if (state := runner.execute_model_state) is None:
                return sample_tokens(*args, **kwargs)
            batch = state.input_batch
            # These are the buffers that the model read. The copies are queued ahead of the sampled tokens',
            # which vLLM waits for, so nothing here waits for a GPU.
            copies = [
                buffer.to("cpu", non_blocking=True, copy=True).numpy()
                for buffer in (
                    batch.input_ids[: batch.num_tokens],
                    batch.positions[: batch.num_tokens],
                    batch.query_start_loc[: batch.num_reqs + 1],
                )
            ]
            output = sample_tokens(*args, **kwargs)
            testify(getattr(output, "model_runner_output", output), Inputs(self.version, *copies))
            return output

        runner.sample_tokens = witnessed

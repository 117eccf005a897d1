"""Moves a step's logprobs into its notes, as plain floats.

vLLM gives each output three small arrays. Slicing, encoding and decoding them calls Python a dozen times
a token, half of them under the GIL that the scheduler needs.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from scheduler_ext.ledger import Step
from scheduler_ext.protocol import LOGPROBS


def attach(outputs: Iterable[Any], request_ids: Sequence[str], scores: Any) -> None:
    """`scores` is the step's `LogprobsLists`, whose first column is the sampled token's.

    An output whose tokens are not the ones that were scored gets no logprobs.
    """
    scored, logprobs = scores.logprob_token_ids[:, 0].tolist(), scores.logprobs[:, 0].tolist()
    starts = dict(zip(request_ids, scores.cu_num_generated_tokens or range(len(scored)), strict=False))
    for output in outputs:
        if tokens := output.new_token_ids:
            start = starts[output.request_id]
            end = start + len(tokens)
            if scored[start:end] == tokens:
                note = {LOGPROBS: logprobs[start:end]}
                output.kv_transfer_params = note | other if (other := output.kv_transfer_params) else note


def beside_seals(step: Step, scores: Any) -> bytes:
    """A float32 for each token that the step sampled, or NaN where the worker scored another token."""
    starts = np.array(scores.cu_num_generated_tokens or range(len(step.sizes)))[: len(step.sizes)]
    rows = np.repeat(starts + step.sizes - step.ends, step.sizes) + np.arange(len(step.sampled))
    is_own = scores.logprob_token_ids[rows, 0] == step.sampled
    return np.where(is_own, scores.logprobs[rows, 0], np.nan).astype(np.float32).tobytes()


def attach_details(outputs: Iterable[Any], details: Any) -> None:
    """`details` is the step's `Details`."""
    for output in outputs:
        if output.request_id in details.requests and output.new_token_ids:
            note = details.note(output.request_id, len(output.new_token_ids))
            output.kv_transfer_params = note | (output.kv_transfer_params or {})

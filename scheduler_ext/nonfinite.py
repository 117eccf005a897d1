"""Finds tokens that were drawn from NaN or infinite logits. Such a token is noise, and its logprob is not finite."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

CAUSE = (
    "the model's logits are NaN or infinite: its activations overflowed, as they do once training diverges "
    "or a weight is far too large"
)


def withhold(request_ids: Sequence[str], sampled: Sequence[list[int]], scores: Any) -> list[str]:
    """Cut each frame, in place, before its first such token. Returns the requests whose frames were cut.

    `scores` is the step's `LogprobsLists`, whose first column is the sampled token's.
    """
    finite = np.isfinite(scores.logprobs[:, 0])
    if finite.all():
        return []
    cut = []
    starts = scores.cu_num_generated_tokens or range(len(finite))
    for request_id, frame, start in zip(request_ids, sampled, starts, strict=False):
        if not (good := finite[start : start + len(frame)]).all():
            del frame[int(good.argmin()) :]
            cut.append(request_id)
    return cut

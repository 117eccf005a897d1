"""A prompt that is ready to be sampled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rollout.sampling import Sampling
from rollout.types import Image


@dataclass(slots=True, eq=False)
class PromptRequest:
    """One prompt of a job, as token ids. Its `sampling.n` samples share this object."""

    index: int
    prompt_ids: list[int]
    sampling: Sampling
    max_tokens: int
    seed: int
    error: str | None = None
    """Why its samples fail, if they do."""
    engine: str | None = None
    """The engine that it should go to if it can, and afterwards the one that it went to."""
    min_version: int = 0
    first_sample: int = 0
    """The `sample_index` of its first sample."""
    priority: int = 0
    metadata: dict[str, Any] = field(default_factory=dict)
    scored: int = 0
    """As in an `EngineRequest`. The engine's answer is put in `scores`."""
    scores: tuple[list[float], list[dict[int, float]]] | None = None
    images: Sequence[Image] = ()
    needs_text: bool = True
    """False if its caller decodes the tokens itself."""

"""vLLM's statistics of an engine's steps, from its raw outputs.

vLLM gathers them in its output processor, which the actor skips, so its own loggers would report zeros.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rollout.protocol.metrics import Measurements

_STEP_CALLS_S = 2.0
"""The calls for one step come well within this time."""


class StepStats:
    """Totals since the engine started, under vLLM's names and by its definitions."""

    def __init__(self) -> None:
        self._measured = Measurements()
        self._gaps = self._measured.histogram("inter_token_latency_seconds")
        self._step_sizes = self._measured.histogram("iteration_tokens_total")
        self._prompt_tokens = self._cached_tokens = self._generation_tokens = 0
        self._last_token_at: dict[str, float] = {}
        self._step_at, self._step_tokens = 0.0, 0
        self._heard_at = 0.0

    def record(self, outputs: Sequence[Any], timestamp: float) -> None:
        """Take `EngineCoreOutput`s. vLLM passes a large step on in several calls, which have one timestamp."""
        if timestamp != self._step_at:
            self._end_step()
            self._step_at, self._heard_at = timestamp, time.monotonic()
        last_token_at, earlier, generated = self._last_token_at, [], 0
        for output in outputs:
            request_id = output.request_id
            if tokens := output.new_token_ids:
                generated += len(tokens)
                earlier.append(last_token_at.get(request_id))
                last_token_at[request_id] = timestamp
            if (prefill := output.prefill_stats) is not None:
                self._prompt_tokens += prefill.num_prompt_tokens
                self._cached_tokens += prefill.num_cached_tokens
                self._step_tokens += prefill.num_computed_tokens
            if output.finish_reason is not None:
                last_token_at.pop(request_id, None)
        self._generation_tokens += generated
        self._step_tokens += generated
        for then, requests in Counter(earlier).items():  # nearly all were in the step before
            if then is not None:
                self._gaps.observe(timestamp - then, requests)

    def totals(self) -> Measurements:
        """The last step counts once no more of it can come, since a bucket must never fall."""
        if time.monotonic() - self._heard_at > _STEP_CALLS_S:
            self._end_step()
        totals = Measurements()
        totals.add(self._measured)
        totals.counts["prompt_tokens",] = self._prompt_tokens
        totals.counts["prompt_tokens_cached",] = self._cached_tokens
        totals.counts["generation_tokens",] = self._generation_tokens
        return totals

    def _end_step(self) -> None:
        if self._step_tokens:
            self._step_sizes.observe(self._step_tokens)
        self._step_tokens = 0

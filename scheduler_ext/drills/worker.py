"""The `accepted-count-race` drill in a worker. Only an engine that was started for drills loads this module."""

from __future__ import annotations

from typing import Any

import torch

from scheduler_ext import patches


class _CountsByRow:
    """Keeps a hybrid model's accepted counts by batch row, and not by request, as vLLM once did.

    Rows move when a request joins or leaves, and a request then reads the count of the one that had its row.
    """

    def __init__(self, state: Any) -> None:
        self.targets: set[str] | None = set()
        """The requests that read the next row's count, whether rows have moved or not. None leaves it to the rows."""
        self.most, self.hit = 0, list[str]()
        self._state, self._counts = state, list[int]()
        self._before, self._after = state.preprocess_state, state.postprocess_state
        patches.PREPROCESS_STATE.apply(self._read, state)
        patches.POSTPROCESS_STATE.apply(self._keep, state)

    def _keep(self, slots: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        self._after(slots, *args, **kwargs)
        self._counts = self._state.num_accepted_tokens_gpu[slots].tolist()

    def _read(self, batch: Any, *args: Any, **kwargs: Any) -> None:
        counts, by_row = self._state.num_accepted_tokens_gpu, self._counts
        if self.targets is not None:
            by_row = by_row[1:] + by_row[:1]
        rows = zip(batch.req_ids, batch.idx_mapping.tolist(), batch.is_prefilling_np, by_row, strict=False)
        for request_id, slot, prefilling, count in rows:
            chosen = self.targets is None or (request_id in self.targets and len(self.hit) < self.most)
            if chosen and not prefilling and counts[slot] != count:
                counts[slot] = count
                self.hit.append(request_id)
        self._before(batch, *args, **kwargs)


def race(worker: Any, targets: list[str] | None, most: int) -> list[str]:
    """Sets up the coming step. Returns the requests that have read a wrong count since the last call."""
    if not hasattr(worker, "_counts_by_row"):
        worker._counts_by_row = _CountsByRow(worker.model_runner.model_state)
    fault = worker._counts_by_row
    hit, fault.hit = fault.hit, []
    fault.targets, fault.most = None if targets is None else set(targets) - set(hit), most - len(hit)
    return hit


def corrupt_last_token(worker: Any, request_id: str) -> None:
    """For a model that has no such counts. The request's next step starts from a token that it never sampled."""
    states = worker.model_runner.req_states
    with torch.inference_mode():
        last = states.last_sampled_tokens[states.req_id_to_index[request_id]]
        last.copy_((last + 17) % worker.model_config.get_vocab_size())

"""Runs in the worker that answers the scheduler, and reads from a step's logits what vLLM's sampler does not report.

vLLM gives a token's logprob either before or after truncation, for the whole engine. A request that asks through
`WANTED` also gets the logprob over the whole vocabulary, the likeliest tokens, or the tokens that the sampler kept.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from scheduler_ext import patches
from scheduler_ext.protocol import KEPT, TOP_LOGPROBS, UNTRUNCATED, WANTED

_ELEMENTS_AT_ONCE = 1 << 24
"""vLLM has not set memory aside for this, so the logits are read in pieces."""
_FORCED = 1e6
"""A thinking budget forces a token by giving it a logit so far above the rest."""


class Details(NamedTuple):
    """What one step's logits gave, beside vLLM's logprobs."""

    requests: dict[str, tuple[int, int, int, int | None]]
    """Each one's first row, its number of top logprobs and their first row, and its first row of `kept`, if any."""
    untruncated: NDArray[np.float32]
    top_ids: NDArray[np.int64]
    top_logprobs: NDArray[np.float32]
    kept: NDArray[np.uint8]
    """A bit for each token of the vocabulary."""

    def note(self, request_id: str, count: int) -> dict[str, Any]:
        """The notes for a request's first `count` tokens of the step."""
        first, top, first_top, kept = self.requests[request_id]
        note: dict[str, Any] = {UNTRUNCATED: self.untruncated[first : first + count].tolist()}
        if top:
            rows = slice(first_top, first_top + count)
            note[TOP_LOGPROBS] = [self.top_ids[rows, :top].tolist(), self.top_logprobs[rows, :top].tolist()]
        if kept is not None:
            note[KEPT] = [_nonzero_words(row) for row in self.kept[kept : kept + count].view("<u4")]
        return note


def _nonzero_words(words: NDArray[np.uint32]) -> bytes:
    places = np.flatnonzero(words)
    return np.stack([places, words[places]], 1).astype("<u4").tobytes()


class _Wanted(NamedTuple):
    """What a request asked for."""

    temperature: float
    top: int
    kept: bool


class _Reading:
    """One step's work. Nothing in it waits for a GPU."""

    def __init__(self, batch: Any, wanted: dict[int, _Wanted]) -> None:
        self.requests: dict[str, tuple[int, int, int, int | None]] = {}
        self._with_top: list[int] = []
        """Positions in `_rows`."""
        self._rows, self._temperatures, kept_rows = list[int](), list[float](), list[int]()
        edges = batch.cu_num_logits_np.tolist()
        for number, slot in enumerate(batch.idx_mapping_np.tolist()):
            if (want := wanted.get(slot)) is not None:
                rows = range(edges[number], edges[number + 1])
                first_kept = len(kept_rows) if want.kept else None
                self.requests[batch.req_ids[number]] = (
                    len(self._rows),
                    want.top,
                    len(self._with_top),
                    first_kept,
                )
                if want.top:
                    self._with_top += range(len(self._rows), len(self._rows) + len(rows))
                self._rows += rows
                self._temperatures += [want.temperature] * len(rows)
                kept_rows += rows if want.kept else ()
        self._kept_rows, self._processed = np.array(kept_rows, np.int64), 0
        self._kept: list[Tensor] = []
        self._logits: Tensor | None = None

    def read_raw(self, logits: Tensor) -> None:
        """Only the first call counts, which comes before a grammar masks the logits in place."""
        if self._logits is not None:
            return
        self._logits, self._index = logits, _beside(logits, torch.tensor(self._rows))
        self._heat = _beside(logits, torch.tensor(self._temperatures, dtype=torch.float32))
        self._totals = _logsumexp(logits, self._index, self._heat)
        self._top_ids, self._top_logprobs = torch.empty(0, 0, dtype=torch.int64), torch.empty(0, 0)
        if self._with_top:
            chosen, top = (
                _beside(logits, torch.tensor(self._with_top)),
                max(t for _, t, *_ in self.requests.values()),
            )
            parts = (logits[rows].topk(top) for rows in self._index[chosen].split(_rows_at_once(logits)))
            scores, self._top_ids = map(torch.cat, zip(*parts, strict=True))
            self._top_logprobs = scores.float() / self._heat[chosen, None] - self._totals[chosen, None]

    def read_processed(self, logits: Tensor) -> None:
        """The rows come in order, in one call or in several."""
        rows, self._processed = self._kept_rows - self._processed, self._processed + len(logits)
        if not len(rows := rows[(rows >= 0) & (rows < len(logits))]):
            return
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        for some in _beside(logits, torch.from_numpy(rows)).split(_rows_at_once(logits)):
            scores = logits[some]
            bits = pad(scores > scores.amax(-1, keepdim=True) - _FORCED, (0, -logits.shape[1] % 32))
            self._kept.append((bits.byte().unflatten(1, (-1, 8)) << shifts).sum(-1, dtype=torch.uint8))

    def finish(self, tokens: Tensor) -> Details:
        """`tokens` has one for each row of the logits. A sampled token was allowed, so its logit was not masked."""
        assert self._logits is not None
        own = self._logits[self._index, tokens[self._index].long().clamp(0, self._logits.shape[1] - 1)]
        columns = (
            (own.float() / self._heat - self._totals).clamp(max=0),
            self._top_ids,
            self._top_logprobs,
            torch.cat(self._kept) if self._kept else torch.empty(0, 0, dtype=torch.uint8),
        )
        return Details(self.requests, *(column.to("cpu", non_blocking=True).numpy() for column in columns))


def _logsumexp(logits: Tensor, rows: Tensor, temperatures: Tensor) -> Tensor:
    if logits.is_cuda:
        from scheduler_ext.worker.logsumexp import logsumexp

        return logsumexp(logits, rows, temperatures)
    pieces = zip(rows.split(_rows_at_once(logits)), temperatures.split(_rows_at_once(logits)), strict=True)
    return torch.cat([logits[some].float().div_(heat[:, None]).logsumexp(-1) for some, heat in pieces])


def _beside(logits: Tensor, values: Tensor) -> Tensor:
    return (values.pin_memory() if logits.is_cuda else values).to(logits.device, non_blocking=True)


def _rows_at_once(logits: Tensor) -> int:
    return max(_ELEMENTS_AT_ONCE // logits.shape[1], 1)


class DetailReader:
    """Hooks into vLLM's model runner. A step in which no request wants details costs nothing."""

    def __init__(self, runner: Any) -> None:
        self._wanted: dict[int, _Wanted] = {}
        """By the request's slot in the runner. A slot keeps its entry until the next request takes it."""
        self._reading: _Reading | None = None
        self._details: Details | None = None
        self._sample, self._add_request = runner.sample, runner.sampler.add_request
        patches.RUNNER_SAMPLE.apply(self._sample_and_read, runner)
        patches.ADD_REQUEST.apply(self._add, runner.sampler)
        self._watch(patches.APPLY_GRAMMAR, runner.structured_outputs_worker)
        self._watch(patches.SAMPLE, runner.sampler, processed=1)
        if (rejection := getattr(runner, "rejection_sampler", None)) is not None:
            self._watch(patches.VERIFY_DRAFTS, rejection)
            self._watch(patches.VERIFY_CHUNK, rejection, processed=0)

    def take(self) -> Details | None:
        """Those of the step that was just sampled."""
        details, self._details = self._details, None
        return details

    def _add(self, slot: int, params: Any) -> None:
        self._add_request(slot, params)
        self._wanted.pop(slot, None)
        if (wanted := (params.extra_args or {}).get(WANTED)) is not None:
            self._wanted[slot] = _Wanted(params.temperature or 1.0, *wanted)

    def _sample_and_read(self, hidden_states: Tensor, batch: Any, grammar_output: Any) -> Any:
        reading = _Reading(batch, self._wanted) if self._wanted else None
        self._reading = reading if reading and reading.requests else None
        result = self._sample(hidden_states, batch, grammar_output)
        if self._reading is not None:
            self._details = self._reading.finish(result[0].logprobs_tensors.logprob_token_ids[:, 0])
        self._reading = None
        return result

    def _watch(self, patch: patches.Patch, owner: Any, processed: int | None = None) -> None:
        """The method takes the logits first. `processed` is where its result has those that were sampled from."""
        method: Callable[..., Any] = patch.stock(owner)

        def watched(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
            if (reading := self._reading) is not None:
                reading.read_raw(logits)
            result = method(logits, *args, **kwargs)
            if reading is not None and processed is not None:
                reading.read_processed(result[processed])
            return result

        patch.apply(watched, owner)

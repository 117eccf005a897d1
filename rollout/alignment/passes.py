"""Runs one batch through a model, and judges its logits a block at a time."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.alignment import details, evidence
from rollout.alignment.batching import BatchRow
from rollout.alignment.distribution import SamplingRule, judge
from rollout.alignment.expert_replay import ExpertReplay, Stage
from rollout.alignment.grammar import Grammars, unpack
from rollout.alignment.plan import Chain, Leg, seed_of, spans
from rollout.alignment.reference import Reference
from rollout.alignment.shaping import Shaper, is_shaped
from rollout.sampling import bans_tokens
from rollout.types import Trajectory, Turn

_SCORE_ELEMENTS, _MASK_ELEMENTS = 1 << 22, 1 << 26
"""Bounds on a pass's new positions times all of them: where attention may hold that for each head, and for a mask."""
_WHOLE_TOKENS = range(8192, 65536 + 1)
"""A sample this long is read in one pass if it can be. Attention with a mask would take over twice the time, and the
KV cache about as much memory as the activations."""
_CACHED_LOGITS = 1 << 20
"""A CPU judges this many logits at a time, so that they stay in its cache."""


class PassSetup(NamedTuple):
    """What all the batches of one version have in common."""

    reference: Reference
    rule: Callable[[Trajectory, Turn], SamplingRule]
    grammars: Grammars
    step_tokens: int
    block_tokens: int
    """How many tokens' logits are held at once."""


@dataclass(eq=False)
class _Span:
    """The tokens `first:last` of one turn and leg, in one row of a batch."""

    row: int
    chain: Chain
    leg: Leg
    turn: Turn
    first: int
    last: int
    rule: SamplingRule
    masks: Iterator[np.ndarray | None] | None
    shaper: Shaper | None
    has_details: bool

    @property
    def offset(self) -> int:
        """The column that predicts token 0."""
        return len(self.chain.sample.prompt_ids) - 1


class _BlockPart(NamedTuple):
    """The tokens `first:last` of a span, which are the rows `at` of a block."""

    span: _Span
    first: int
    last: int
    at: slice


class Pass:
    """A batch, padded on the right. It fills in its legs. Column c predicts the token at position c + 1."""

    def __init__(self, setup: PassSetup, rows: Sequence[BatchRow]) -> None:
        self._setup, self._reference = setup, setup.reference
        self._width = max(row.length for row in rows) - 1
        self._ids = np.zeros((len(rows), self._width + 1), np.int64)
        by_rule: defaultdict[SamplingRule, list[_Span]] = defaultdict(list)
        for number, row in enumerate(rows):
            self._ids[number, : row.length] = row.ids(row.length)
            for span in self._spans_of(number, row):
                by_rule[span.rule].append(span)
        self._spans = [span for alike in by_rule.values() for span in alike]
        self._images = rows[0].sample.images
        """A sample that has any is alone in its batch."""
        self.routing = ExpertReplay(setup.reference, rows, self._width)

    def _spans_of(self, number: int, row: BatchRow) -> Iterator[_Span]:
        sample, turns = row.sample, spans(row.sample)
        shaper, has_details = (
            Shaper(sample, self._ids[number, : row.length]),
            details.turns_with_details(sample),
        )
        for chain, leg in row.legs:
            count = max(leg.high - leg.low, 0)
            leg.expected, leg.bad = np.full(count, np.nan, np.float32), np.zeros(count, np.bool_)
            leg.evidence = evidence.blank(count)
            for turn in turns:
                if (first := max(turn.start, leg.low)) < (last := min(turn.end, leg.high)):
                    masks = self._setup.grammars.turn_masks(self._reference, sample, turn, first, last)
                    yield _Span(
                        *(number, chain, leg, turn, first, last),
                        rule=self._setup.rule(sample, turn),
                        masks=masks if turn.sampling.constraint else None,
                        shaper=shaper if is_shaped(turn.sampling) else None,
                        has_details=has_details(turn.sampling),
                    )

    def run_in_stages(self, stages: Sequence[Stage]) -> None:
        """For one row, whose context was routed anew within its leg. The KV before each change is reused."""
        cache, held = None, 0
        for stage in stages:
            self.routing.see(0, stage.index)
            cache, held = self.run(held, stage.keep, cache, True, stage.first), stage.keep
            if any(self._blocks(max(stage.first, held), stage.end)):
                self.run(held, stage.end, copy.deepcopy(cache), False, stage.first)

    def run(self, start: int, stop: int | None, cache: Any, keep: bool, first: int = 0) -> Any:
        """Columns before `first` are only read."""
        stop = self._width if stop is None else stop
        while start < stop:
            end = (
                stop if start == 0 and not keep and self._fits_one_pass(stop) else self._step_end(start, stop)
            )
            inputs = torch.from_numpy(self._ids[:, start:end])
            with self.routing.over(start, end):
                states, cache = self._reference.read(inputs, start, cache, keep or end < stop, self._images)
            for block in self._blocks(max(start, first), end):
                self._score(block, states, start)
            start = end
        return cache

    def _fits_one_pass(self, length: int) -> bool:
        return length in _WHOLE_TOKENS and len(self._images) < 2 and self._reference.needs_no_mask

    def _step_end(self, start: int, stop: int) -> int:
        """Where the forward pass from `start` ends. It cuts no image, and has at most one."""
        rows, most = len(self._ids), self._setup.step_tokens
        # With no cache there is no mask, and a GPU may then lack a fused kernel for float32.
        is_fused = self._reference.fuses_attention and (start > 0 or self._reference.device.type == "cpu")
        elements = _MASK_ELEMENTS if is_fused else _SCORE_ELEMENTS
        end = min(stop, start + max(16, min(most, elements // min(stop, start + most)) // rows))
        if end < stop and not self._reference.reads_in_parts:
            end = stop
        inside = [image for image in self._images if image.start < end and start < image.end]
        if inside and (len(inside) > 1 or inside[0].end > end):
            end = min(stop, inside[0].end)
        return end

    def _blocks(self, start: int, end: int) -> Iterator[list[_BlockPart]]:
        """The tokens that these columns predict."""
        block, size, most = list[_BlockPart](), 0, self._setup.block_tokens
        for span in self._spans:
            first, last = max(span.first, start - span.offset), min(span.last, end - span.offset)
            while first < last:
                count = min(last - first, most - size)
                block.append(_BlockPart(span, first, first + count, slice(size, size + count)))
                first, size = first + count, size + count
                if size == most:
                    yield block
                    block, size = [], 0
        if block:
            yield block

    def _score(self, block: list[_BlockPart], states: Tensor, start: int) -> None:
        """`states` are those of the columns from `start` on."""
        sizes = [part.last - part.first for part in block]
        rows = np.repeat([part.span.row for part in block], sizes)
        columns = np.concatenate([np.arange(first, last) + span.offset for span, first, last, _ in block])
        own_seeds = [(seed_of(span.chain.sample, span.turn) or 0) % 2**63 for span, *_ in block]
        seeds = np.repeat(np.array(own_seeds, np.int64), sizes)
        logprobs = [np.asarray(span.chain.sample.logprobs[a:b], np.float32) for span, a, b, _ in block]
        table = torch.from_numpy(np.stack([rows, columns - start, self._ids[rows, columns + 1]])).to(
            states.device
        )
        logits = self._reference.logits(states[table[0], table[1]])
        tokens, reported = (
            table[2].to(logits.device),
            torch.from_numpy(np.concatenate(logprobs)).to(logits.device),
        )

        for part in block:
            self._check_details(part, logits[part.at], tokens[part.at])
        allowed, results = self._shape(block, logits), []
        step = max(1, _CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
        for rule, group in groupby(block, lambda part: part.span.rule):
            parts = list(group)
            for first in range(parts[0].at.start, end := parts[-1].at.stop, step):
                at = slice(first, min(first + step, end))
                arguments = (
                    logits[at],
                    tokens[at],
                    reported[at],
                    rule,
                    None if allowed is None else allowed[at],
                )
                verdicts = torch.stack(judge(*arguments), 1)
                results.append(torch.cat([verdicts, evidence.measure(*arguments, seeds[at], columns[at])], 1))
        found = torch.cat(results).cpu().numpy()
        for span, first, last, at in block:
            leg, window = span.leg, span.leg.window(first, last)
            leg.expected[window], leg.bad[window] = found[at, 0], found[at, 1]
            leg.evidence[window] = found[at, 2:].view(evidence.COLUMNS)[:, 0]

    def _check_details(self, part: _BlockPart, logits: Tensor, tokens: Tensor) -> None:
        span, leg = part.span, part.span.leg
        sure = leg.end if span.chain.sure_until is None else min(leg.end, span.chain.sure_until)
        first, last = max(part.first, leg.start), min(part.last, sure)
        if span.has_details and first < last and (leg.wrong_detail is None or first < leg.wrong_detail[0]):
            own = slice(first - part.first, last - part.first)
            wrong = details.first_wrong(
                logits[own], tokens[own], span.chain.sample, span.turn.sampling, first, span.rule
            )
            leg.wrong_detail = wrong or leg.wrong_detail

    def _shape(self, block: list[_BlockPart], logits: Tensor) -> Tensor | None:
        """Applies biases and penalties in place, and returns which tokens are allowed, unless all are."""
        masks: list[np.ndarray | None] = []
        for span, first, last, _ in block:
            masks += [None] * (last - first) if span.masks is None else islice(span.masks, last - first)
        allowed = unpack(masks, logits.shape[1], logits.device)
        for span, first, _, at in block:
            if span.shaper:
                span.shaper.shift(logits[at], span.turn, first)
            if span.shaper and bans_tokens(span.turn.sampling):
                allowed = torch.ones_like(logits, dtype=torch.bool) if allowed is None else allowed
                span.shaper.ban(allowed[at], span.turn, first)
        return allowed

"""Rescores tokens under the versions that sampled them."""

from __future__ import annotations

import copy
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from rollout.alignment import details, distribution, evidence, expert_replay
from rollout.alignment.adapters import AdapterWeights
from rollout.alignment.digests import GivenDigests
from rollout.alignment.distribution import SamplingRule, judge
from rollout.alignment.grammar import BadGrammar, Grammars, pack, unpack
from rollout.alignment.plan import Chain, Leg, seed_of, spans
from rollout.alignment.reference import Reference, WeightSource, open_reference
from rollout.alignment.stamps import wanted_digests
from rollout.alignment.tolerance import noise_for, precision_of, usual_noise
from rollout.common.seeded_noise import SAMPLERS
from rollout.errors import InputError
from rollout.models.fp8 import Fp8
from rollout.types import Trajectory, Turn

LOGIT_ELEMENTS = 1 << 24
"""Logits held at once: 64 MB in fp32."""
STEP_TOKENS = 4096
"""Tokens in one forward pass, which bounds the activations."""
BATCH_KV_BYTES = 1 << 30
CARRIED_KV_BYTES = 2 << 30
"""KV kept from one version to the next. Chains beyond it wait for another sweep over the versions."""

Row = tuple[Chain, Leg]
AfterChain = Callable[[Reference, Chain, Any], None]


class Scorer:
    """Scores chains with one version in memory at a time, in batches of bounded size."""

    def __init__(
        self,
        weights: Mapping[int, WeightSource],
        *,
        tokenizer: Any = None,
        tolerance: float | None = None,
        device: str | None = None,
        dtype: str = "float32",
        samples: Sequence[Trajectory] = (),
    ) -> None:
        """`samples` say in which dtype the weights were served, and which digests to compute."""
        self.versions = set(weights)
        self._tolerance, self._device, self._dtype = tolerance, device, dtype
        self.grammars = Grammars(tokenizer, _names(weights))
        schemes = {sample.quantization for sample in samples if sample.token_ids}
        if len(schemes) > 1:
            raise InputError(
                f"audit the samples of each quantization apart: these have {sorted(map(str, schemes))}"
            )
        scheme = next((Fp8.parse(name) for name in schemes if name), None)
        self._towers = any(sample.images for sample in samples)
        self.replays = True
        """Whether to replay the draws that can be."""
        dtypes = {sample.dtype for sample in samples if sample.token_ids}
        self._served_as = dtypes.pop() if len(dtypes) == 1 else None
        self._models: dict[str | None, AdapterWeights] = {}
        """By adapter. A push of the base gives one version to the weights of them all."""
        for adapter in {None, *(sample.adapter for sample in samples)}:
            own = [sample for sample in samples if sample.adapter == adapter]
            claims = {version: digest for sample in own for version, digest in sample.digests.items()}
            digests = GivenDigests(wanted_digests(own), _names(weights), scheme)
            self._models[adapter] = AdapterWeights(weights, adapter, claims, digests, self._served_as)
        self.routed = False
        """Some sample of a mixture of experts was scored without its routing."""
        self.parameters, self.on_gpu = 1, False
        """The size and place of the model last opened. Diagnosis uses them to limit its work."""

    @property
    def digests(self) -> dict[str | None, GivenDigests]:
        """By adapter."""
        return {adapter: model.digests for adapter, model in self._models.items()}

    def rule(self, reference: Reference, sample: Trajectory, turn: Turn) -> SamplingRule:
        routed = reference.routed and not reference.replays(sample)
        self.routed |= routed
        noise = noise_for(precision_of(sample), reference.dtype, tolerance=self._tolerance, routed=routed)
        if self._tolerance is not None:
            return SamplingRule.of(turn.sampling, noise, noise)
        replayable = self.replays and sample.sampler in SAMPLERS and seed_of(sample, turn) is not None
        usual = usual_noise(precision_of(sample), reference.dtype)
        return SamplingRule.of(turn.sampling, noise, usual, sample.sampler if replayable else None)

    def score(
        self,
        chains: Sequence[Chain],
        after: AfterChain | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        """Fills in each leg, up to the first whose weights are missing. `after` gets each final cache."""
        total = len(
            {
                (c.sample.adapter, leg.version)
                for c in chains
                for leg in c.legs
                if leg.version in self.versions
            }
        )
        done = 0
        for adapter in dict.fromkeys(chain.sample.adapter for chain in chains):
            for left in self._sweep(
                self._models[adapter], [c for c in chains if c.sample.adapter == adapter], after
            ):
                done += 1
                if progress:
                    progress(done, max(total, done + left))

    def _sweep(
        self, model: AdapterWeights, chains: Sequence[Chain], after: AfterChain | None
    ) -> Iterator[int]:
        """Scores one adapter's chains. After each version it yields how many are still waiting."""
        waiting: dict[int, list[tuple[Chain, int]]] = defaultdict(list)
        for chain in chains:
            if chain.legs[0].version in self.versions:
                waiting[chain.legs[0].version].append((chain, 0))
        caches: dict[Chain, tuple[Any, int]] = {}
        options = self._device, self._dtype, self._served_as, model.digests.take, model.digests.fp8_layout
        version = -1

        def opener(source: WeightSource) -> AbstractContextManager[Reference]:
            return open_reference(source, version, *options, self._towers)

        while waiting:
            version = min((later for later in waiting if later > version), default=min(waiting))
            with model.open(version, opener) as reference:
                self.parameters, self.on_gpu = reference.parameters, reference.device.type != "cpu"
                self._visit(reference, waiting, caches, after)
            yield len(waiting)

    def _visit(
        self,
        reference: Reference,
        waiting: dict[int, list[tuple[Chain, int]]],
        caches: dict[Chain, tuple[Any, int]],
        after: AfterChain | None,
    ) -> None:
        plain: list[Row] = []
        held = sum(size for _, size in caches.values())
        for chain, step in waiting.pop(reference.version):
            leg = chain.legs[step]
            goes_on = step + 1 < len(chain.legs) and chain.legs[step + 1].version in self.versions
            cache, size = caches.pop(chain, (None, 0))
            held -= size
            size = reference.kv_bytes * (len(chain.sample.prompt_ids) + chain.legs[-1].end)
            if goes_on and step == 0 and caches and held + size > CARRIED_KV_BYTES:
                waiting[reference.version].append((chain, 0))
            elif not self._fits(reference, chain, leg):
                continue
            elif step == 0 and not goes_on and after is None:
                if (
                    reference.replays(chain.sample)
                    and len(stages := expert_replay.stages(chain.sample, leg)) > 1
                ):
                    _Pass(self, reference, [(chain, leg)]).run_in_stages(stages)
                else:
                    plain.append((chain, leg))
            else:
                cache = self._carry(reference, chain, step, cache)
                if goes_on:
                    caches[chain], held = (cache, size), held + size
                    waiting[chain.legs[step + 1].version].append((chain, step + 1))
                elif after and step + 1 == len(chain.legs):
                    after(reference, chain, cache)
        for batch in _batches(plain, reference):
            _Pass(self, reference, batch).run(0, None, None, keep=False)

    def _carry(self, reference: Reference, chain: Chain, step: int, cache: Any) -> Any:
        """Scores one leg on top of `cache`, and returns the cache as the next leg finds it."""
        leg, offset = chain.legs[step], len(chain.sample.prompt_ids) - 1
        reading = _Pass(self, reference, [(chain, leg)])
        cache = reading.run(
            offset + chain.legs[step - 1].end if step else 0, offset + leg.end, cache, keep=True
        )
        if leg.high > leg.end:
            reading.run(offset + leg.end, None, copy.deepcopy(cache), keep=False)
        return cache

    def _fits(self, reference: Reference, chain: Chain, leg: Leg) -> bool:
        """Cuts the leg short of anything that the model cannot read, and says whether some is left."""
        sample, vocab = chain.sample, reference.vocab
        limit, problem = leg.high, None
        if max(sample.prompt_ids) >= vocab:
            limit, problem = 0, ("bad_token", f"the prompt has an id outside the vocabulary of {vocab}")
        elif max(sample.token_ids[: max(limit, 0)], default=0) >= vocab:
            limit = next(i for i, token in enumerate(sample.token_ids) if token >= vocab)
            problem = "bad_token", f"id {sample.token_ids[limit]} is outside the vocabulary of {vocab}"
        if reference.positions and len(sample.prompt_ids) + limit - 1 > reference.positions:
            limit = max(0, reference.positions + 1 - len(sample.prompt_ids))
            problem = "overrun", f"the model has only {reference.positions} positions"
        for turn in spans(sample):
            if turn.start < limit and turn.sampling.constraint:
                try:
                    next(self.grammars.masks(reference, sample, turn.start, turn.start + 1), None)
                except BadGrammar as error:
                    limit, problem = turn.start, ("bad_grammar", str(error))
        if problem:
            chain.problem = (limit, *problem)
            leg.high, leg.end = limit, min(leg.end, limit)
            if leg.end == limit:
                del chain.legs[next(i for i, other in enumerate(chain.legs) if other is leg) + 1 :]
        return problem is None or leg.start < limit


class _Span(NamedTuple):
    """The tokens `first:last` of one turn, in one row of a batch."""

    row: int
    sample: Trajectory
    leg: Leg
    turn: Turn
    first: int
    last: int

    def among(self, columns: np.ndarray) -> tuple[list[int], list[int]]:
        """The places in `columns` that are about these tokens, and each one's token index."""
        indices = columns - (len(self.sample.prompt_ids) - 1)
        places = np.flatnonzero((indices >= self.first) & (indices < self.last))
        return places.tolist(), indices[places].tolist()


class _Pass:
    """A batch, padded on the right. Column c of each table is about the token that input c predicts."""

    def __init__(self, scorer: Scorer, reference: Reference, rows: Sequence[Row]) -> None:
        self.reference = reference
        self.width = max(len(chain.sample.prompt_ids) + leg.high for chain, leg in rows) - 1
        shape = (len(rows), self.width)
        self.ids = np.zeros((len(rows), self.width + 1), np.int64)
        self.reported = np.zeros(shape, np.float32)
        self.rule_of = np.full(shape, -1, np.int32)
        self.expected, self.bad = np.full(shape, np.nan, np.float32), np.zeros(shape, np.bool_)
        self.seeds, self.evidence = np.zeros(shape, np.int64), evidence.blank(*shape)
        self.masks: dict[int, Iterator[np.ndarray | None]] = {}
        self.shaped: list[_Span] = []
        self.detailed: list[_Span] = []
        rules: dict[SamplingRule, int] = {}
        for row, (chain, leg) in enumerate(rows):
            sample, offset = chain.sample, len(chain.sample.prompt_ids) - 1
            ids = [*sample.prompt_ids, *sample.token_ids[: max(leg.high, 0)]][: offset + leg.high + 1]
            self.ids[row, : len(ids)] = ids
            for turn in spans(sample):
                first, last = max(turn.start, leg.low), min(turn.end, leg.high)
                if first < last:
                    rule = scorer.rule(reference, sample, turn)
                    self.rule_of[row, offset + first : offset + last] = rules.setdefault(rule, len(rules))
                    self.reported[row, offset + first : offset + last] = sample.logprobs[first:last]
                    self.seeds[row, offset + first : offset + last] = (seed_of(sample, turn) or 0) % 2**63
                    if distribution.is_shaped(turn.sampling):
                        self.shaped.append(_Span(row, sample, leg, turn, first, last))
                    if details.has_details(sample, turn.sampling):
                        sure = leg.end if chain.sure_until is None else min(leg.end, chain.sure_until)
                        self.detailed.append(
                            _Span(row, sample, leg, turn, max(first, leg.start), min(last, sure))
                        )
                    if turn.sampling.constraint and row not in self.masks:
                        self.masks[row] = scorer.grammars.masks(reference, sample, leg.low, leg.high)
            scored = slice(offset + leg.low, offset + leg.high)
            leg.expected, leg.bad = self.expected[row, scored], self.bad[row, scored]
            leg.evidence = self.evidence[row, scored]
        self.images = rows[0][0].sample.images
        """A sample that has any is alone in its batch."""
        self.rules = list(rules)
        self.routing = expert_replay.ExpertReplay(reference, rows, self.width)

    def run_in_stages(self, stages: Sequence[expert_replay.Stage]) -> None:
        """For one row, whose context was routed anew within its leg. The KV before each change is reused."""
        cache, held = None, 0
        for stage in stages:
            self.routing.see(0, stage.index)
            cache, held = self.run(held, stage.keep, cache, True, stage.first), stage.keep
            if (self.rule_of[0, max(stage.first, held) : stage.end] >= 0).any():
                self.run(held, stage.end, copy.deepcopy(cache), False, stage.first)

    def run(self, start: int, stop: int | None, cache: Any, keep: bool, first: int = 0) -> Any:
        """Columns before `first` are only read."""
        stop = self.width if stop is None else stop
        rows = len(self.ids)
        wanted = self.rule_of.max(0) >= 0
        wanted[:first] = False
        most_logits = max(1, LOGIT_ELEMENTS // (rows * self.reference.vocab))
        # Attention over a cache may build a [new, all] score matrix for each head.
        most_columns = max(16, min(STEP_TOKENS, (STEP_TOKENS << 10) // max(stop, 1)) // rows)
        while start < stop:
            end = min(stop, start + most_columns)
            columns = np.flatnonzero(wanted[start:end])
            if len(columns) > most_logits:
                end = start + int(columns[most_logits])
            end = min(stop, next((image.end for image in self.images if image.start < end < image.end), end))
            columns = np.flatnonzero(wanted[start:end])
            inputs = torch.from_numpy(self.ids[:, start:end])
            with self.routing.over(start, end):
                logits, cache = self.reference.forward(
                    inputs, torch.from_numpy(columns), start, cache, keep or end < stop, self.images
                )
            self._judge(logits, columns + start)
            start = end
        return cache

    def _judge(self, logits: torch.Tensor, columns: np.ndarray) -> None:
        rule_of = self.rule_of[:, columns]
        masks: dict[tuple[int, int], np.ndarray | None] = {}
        for row, source in self.masks.items():
            places = np.flatnonzero(rule_of[row] >= 0).tolist()
            masks.update(zip(((row, place) for place in places), islice(source, len(places)), strict=True))

        def tensor(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array).to(logits.device)

        self._check_details(logits, columns)
        logits = self._shaped(logits, columns, masks)
        for number in np.unique(rule_of[rule_of >= 0]):
            rows, places = np.nonzero(rule_of == number)
            at = columns[places]
            keys = zip(rows.tolist(), places.tolist(), strict=True)
            allowed = unpack([masks.get(key) for key in keys], logits.shape[-1]) if masks else None
            arguments = (
                logits[tensor(rows), tensor(places)],
                tensor(self.ids[rows, at + 1]),
                tensor(self.reported[rows, at]),
                self.rules[number],
                None if allowed is None else tensor(allowed),
            )
            expected, bad = judge(*arguments)
            self.expected[rows, at], self.bad[rows, at] = expected.cpu().numpy(), bad.cpu().numpy()
            self.evidence[rows, at] = evidence.measure(*arguments, self.seeds[rows, at], at)

    def _check_details(self, logits: torch.Tensor, columns: np.ndarray) -> None:
        for span in self.detailed:
            places, indices = span.among(columns)
            if places and span.leg.wrong_detail is None:
                rule = self.rules[self.rule_of[span.row, columns[places[0]]]]
                own = logits[span.row, places]
                span.leg.wrong_detail = details.first_wrong(
                    own, span.sample, span.turn.sampling, indices, rule
                )

    def _shaped(
        self, logits: torch.Tensor, columns: np.ndarray, masks: dict[tuple[int, int], np.ndarray | None]
    ) -> torch.Tensor:
        """The logits after biases and penalties. What is banned is taken out of `masks`."""
        logits, vocab = logits.to(torch.float32, copy=True) if self.shaped else logits, logits.shape[-1]
        for span in self.shaped:
            for place, index in zip(*span.among(columns), strict=True):
                mask = unpack([masks.get((span.row, place))], vocab)
                allowed = torch.from_numpy(np.ones(vocab, np.bool_) if mask is None else mask[0]).to(
                    logits.device
                )
                distribution.shape(logits[span.row, place], allowed, span.sample, span.turn, index)
                masks[span.row, place] = pack(allowed.cpu().numpy())
        return logits


def _batches(rows: list[Row], reference: Reference) -> Iterator[list[Row]]:
    """Rows of like length together, longest first."""

    def length(row: Row) -> int:
        return len(row[0].sample.prompt_ids) + row[1].high

    yield from ([row] for row in rows if row[0].sample.images)
    rows = sorted((row for row in rows if not row[0].sample.images), key=length, reverse=True)
    most_tokens = min(STEP_TOKENS, BATCH_KV_BYTES // reference.kv_bytes)
    most_rows = min(STEP_TOKENS // 16, LOGIT_ELEMENTS // (16 * reference.vocab))
    start = 0
    while start < len(rows):
        count = max(1, min(most_rows, most_tokens // length(rows[start])))
        yield rows[start : start + count]
        start += count


def _names(weights: Mapping[int, WeightSource]) -> list[str]:
    """Names that a tokenizer may load from. Only a dict is read, since another mapping may load on access."""
    sources = weights.values() if isinstance(weights, dict) else ()
    return [
        os.fspath(source) if isinstance(source, str | os.PathLike) else getattr(source, "name_or_path", "")
        for source in sources
    ]

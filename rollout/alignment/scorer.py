"""Rescores tokens under the versions that sampled them."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from rollout.alignment import batching, expert_replay
from rollout.alignment.adapters import AdapterWeights, VersionWeights
from rollout.alignment.batching import BatchRow
from rollout.alignment.digests import GivenDigests
from rollout.alignment.distribution import SamplingRule
from rollout.alignment.grammar import Grammars
from rollout.alignment.passes import Pass, PassSetup
from rollout.alignment.plan import Chain, Leg, seed_of, spans
from rollout.alignment.reference import Reference, WeightSource, free_gpu_bytes, open_reference
from rollout.alignment.stamps import wanted_digests
from rollout.alignment.tolerance import noise_for, precision_of, usual_noise
from rollout.common.seeded_noise import SAMPLERS
from rollout.errors import InputError
from rollout.models.fp8 import Fp8
from rollout.types import Trajectory, Turn

LOGIT_ELEMENTS = 1 << 24
"""Logits held at once: 64 MB in fp32."""
_GPU_BLOCKS = 4
"""A GPU holds this many times more, or it would wait for its kernels to be launched."""
STEP_TOKENS = 4096
"""Tokens in one forward pass, which bounds the activations."""
BATCH_KV_BYTES = 1 << 30
SHARED_KV_BYTES = 4 << 30
"""KV of a shared prefix, which is held beside a batch's own."""
CARRIED_KV_BYTES = 2 << 30
"""KV kept from one version to the next. Chains beyond it wait for another sweep over the versions."""
_CARRIED_SHARE = 3
"""On a GPU it may be up to one in so many of the free bytes, since each sweep loads the versions again."""

AfterChain = Callable[[Reference, Chain, Any], None]


class Scorer:
    """Scores chains with one version in memory at a time, in batches of bounded size."""

    def __init__(
        self,
        weights: VersionWeights,
        *,
        names: Sequence[str] = (),
        tokenizer: Any = None,
        tolerance: float | None = None,
        device: str | None = None,
        dtype: str = "float32",
        samples: Sequence[Trajectory] = (),
    ) -> None:
        """`samples` say in which dtype the weights were served, and which digests to compute.

        `names` are checkpoints that may have the tokenizer, or the engines' names for the tensors.
        """
        self.versions = set(weights)
        self._tolerance, self._device, self._dtype = tolerance, device, dtype
        self.grammars = Grammars(tokenizer, names)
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
            digests = GivenDigests(wanted_digests(own), names, scheme)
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
        options = self._dtype, self._served_as, model.digests.take, model.digests.fp8_layout
        version, device = -1, self._device

        def opener(source: WeightSource) -> AbstractContextManager[Reference]:
            return open_reference(source, version, device, *options, self._towers)

        while waiting:
            version = min((later for later in waiting if later > version), default=min(waiting))
            with model.open(version, opener) as reference:
                self.parameters, self.on_gpu = reference.parameters, reference.device.type != "cpu"
                self._visit(reference, waiting, caches, after)
                device = self._device or (str(reference.device) if caches else None)  # where their KV is
            yield len(waiting)

    def _visit(
        self,
        reference: Reference,
        waiting: dict[int, list[tuple[Chain, int]]],
        caches: dict[Chain, tuple[Any, int]],
        after: AfterChain | None,
    ) -> None:
        plain: list[tuple[Chain, Leg]] = []
        block = max(1, LOGIT_ELEMENTS * (_GPU_BLOCKS if self.on_gpu else 1) // reference.vocab)
        setup = PassSetup(reference, partial(self.rule, reference), self.grammars, STEP_TOKENS, block)
        held = sum(size for _, size in caches.values())
        spare = (free_gpu_bytes(reference.device) + held) if reference.device.type == "cuda" else 0
        most_held = max(CARRIED_KV_BYTES, spare // _CARRIED_SHARE)
        for chain, step in waiting.pop(reference.version):
            leg = chain.legs[step]
            goes_on = step + 1 < len(chain.legs) and chain.legs[step + 1].version in self.versions
            cache, size = caches.pop(chain, (None, 0))
            held -= size
            size = reference.kv_bytes * (len(chain.sample.prompt_ids) + chain.legs[-1].end)
            if goes_on and step == 0 and caches and held + size > most_held:
                waiting[reference.version].append((chain, 0))
            elif not self._fits(reference, chain, leg):
                continue
            elif step == 0 and not goes_on and after is None:
                if (
                    reference.replays(chain.sample)
                    and len(stages := expert_replay.stages(chain.sample, leg)) > 1
                ):
                    Pass(setup, [BatchRow([(chain, leg)])]).run_in_stages(stages)
                else:
                    plain.append((chain, leg))
            else:
                cache = self._carry(setup, chain, step, cache)
                if goes_on:
                    caches[chain], held = (cache, size), held + size
                    waiting[chain.legs[step + 1].version].append((chain, step + 1))
                elif after and step + 1 == len(chain.legs):
                    after(reference, chain, cache)
        _score_together(setup, plain)

    def _carry(self, setup: PassSetup, chain: Chain, step: int, cache: Any) -> Any:
        """Scores one leg on top of `cache`, and returns the cache as the next leg finds it."""
        leg, offset = chain.legs[step], len(chain.sample.prompt_ids) - 1
        reading = Pass(setup, [BatchRow([(chain, leg)])])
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
        if np.max(sample.prompt_ids) >= vocab:
            limit, problem = 0, ("bad_token", f"the prompt has an id outside the vocabulary of {vocab}")
        elif np.max(sample.token_ids[: max(limit, 0)], initial=0) >= vocab:
            limit = next(i for i, token in enumerate(sample.token_ids) if token >= vocab)
            problem = "bad_token", f"id {sample.token_ids[limit]} is outside the vocabulary of {vocab}"
        if reference.positions and len(sample.prompt_ids) + limit - 1 > reference.positions:
            limit = max(0, reference.positions + 1 - len(sample.prompt_ids))
            problem = "overrun", f"the model has only {reference.positions} positions"
        for turn in spans(sample):
            is_constrained = turn.start < min(limit, turn.end) and turn.sampling.constraint
            if is_constrained and (cause := self.grammars.problem(reference, sample, turn.sampling)):
                limit, problem = turn.start, ("bad_grammar", cause)
        if problem:
            chain.problem = (limit, *problem)
            leg.high, leg.end = limit, min(leg.end, limit)
            if leg.end == limit:
                del chain.legs[next(i for i, other in enumerate(chain.legs) if other is leg) + 1 :]
        return problem is None or leg.start < limit


def _score_together(setup: PassSetup, legs: Sequence[tuple[Chain, Leg]]) -> None:
    """Scores legs that compute their own context and leave no KV. A prefix that several share is read once."""
    reference = setup.reference
    rows = batching.as_rows(legs, reference.replays)
    for shared, group in batching.by_prefix(rows, SHARED_KV_BYTES // reference.kv_bytes, reference.replays):
        shared = shared if shared and reference.reads_in_parts else 0
        prefix = _read_prefix(setup, group, shared) if shared else None
        for batch in batching.batches(group, shared, STEP_TOKENS, BATCH_KV_BYTES // reference.kv_bytes):
            cache = None if prefix is None else reference.branches(prefix, len(batch))
            Pass(setup, batch).run(shared, None, cache, keep=False)


def _read_prefix(setup: PassSetup, rows: Sequence[BatchRow], shared: int) -> Any:
    """The cache of the first `shared` positions, which these rows have in common."""
    sample = rows[0].sample
    edge = shared - (len(sample.prompt_ids) - 1)
    context = Leg(setup.reference.version, edge, edge, edge, edge, is_context=True)
    cache = Pass(setup, [BatchRow([(Chain(sample, [context]), context)])]).run(0, shared, None, keep=True)
    for row in rows:
        for _, leg in row.legs:
            leg.add_strays(*context.strays)
    return cache

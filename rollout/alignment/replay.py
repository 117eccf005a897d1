"""The replay check, which compares a run with an undisturbed run that should give the same tokens."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rollout.alignment.report import AuditReport, Finding, as_samples
from rollout.alignment.signs import fleet_signs
from rollout.alignment.tolerance import FLOAT32, noise_for
from rollout.errors import InputError
from rollout.sampling import Sampling, counts_tokens
from rollout.types import Trajectory

_WINDOW = 6
_MAX_SHIFT = 16
_LARGE_LOGIT = 30.0  # the logits are not at hand, so assume those of a trained model


class Tail(NamedTuple):
    """A request that must give `token_ids[start:]` again, on the weights of `version`.

    Example:
        if tail := tail_of(sample):
            [replayed] = client.generate([tail.prompt_ids], tail.sampling)
    """

    start: int
    version: int
    prompt_ids: list[int]
    sampling: Sampling


def compare(
    trajectories: Iterable[Trajectory], control: Iterable[Trajectory], *, tolerance: float | None = None
) -> AuditReport:
    """Compares two runs of the same requests, in the same order, token by token."""
    samples, controls = as_samples(trajectories), as_samples(control)
    if len(samples) != len(controls):
        raise InputError(f"cannot compare {len(samples)} trajectories with a control run of {len(controls)}")
    for position, (sample, other) in enumerate(zip(samples, controls, strict=True)):
        if list(sample.prompt_ids) != list(other.prompt_ids) or _prompt_images(sample) != _prompt_images(
            other
        ):
            raise InputError(f"trajectory {position} and its control have different prompts")
    report = _report(samples, {i: (0, other) for i, other in enumerate(controls)}, Counter(), tolerance)
    report.signs = fleet_signs(samples, controls)
    return report


def tail_of(sample: Trajectory) -> Tail | None:
    """What to run to replay the tokens after the last swap, or None if they cannot be replayed."""
    if _obstacle(sample):
        return None
    start = sample.versions.index(sample.versions[-1])
    # A stop string may span the cut, so the replay runs to the same length instead.
    budget = len(sample.token_ids) if sample.sampling.stop else sample.sampling.max_tokens
    most = max(budget - start, 1)
    least = min(max(sample.sampling.min_tokens - start, 0), most)
    sampling = sample.sampling.model_copy(
        update={"n": 1, "max_tokens": most, "min_tokens": least, "stop": ()}
    )
    return Tail(start, sample.versions[-1], [*sample.prompt_ids, *sample.token_ids[:start]], sampling)


def replay_tails(
    trajectories: Iterable[Trajectory],
    generate: Callable[[list[list[int]], list[Sampling]], Sequence[Trajectory]],
    *,
    tolerance: float | None = None,
) -> AuditReport:
    """Runs each tail through `generate`, such as an idle `client.generate`, and compares the tokens."""
    samples = as_samples(trajectories)
    tails = {position: tail for position, sample in enumerate(samples) if (tail := tail_of(sample))}
    unchecked: Counter[str] = Counter()
    for sample in samples:
        if reason := _obstacle(sample):
            unchecked[reason] += len(sample.token_ids)
    requests = list(tails.values())
    replays = generate([t.prompt_ids for t in requests], [t.sampling for t in requests]) if requests else []
    pairs = {}
    for (position, tail), replayed in zip(tails.items(), replays, strict=True):
        if set(replayed.versions) - {tail.version}:
            unchecked["the replay ran on another version"] += len(samples[position].token_ids) - tail.start
        else:
            pairs[position] = tail.start, replayed
    return _report(samples, pairs, unchecked, tolerance)


def _prompt_images(sample: Trajectory) -> list[bytes]:
    return [image.data for image in sample.images if image.start < len(sample.prompt_ids)]


def _obstacle(sample: Trajectory) -> str | None:
    if len(set(sample.versions)) < 2:
        return "the sample crossed no swap"
    if sample.turns or min(sample.versions) < 0:
        return "an episode cannot be replayed as one request"
    if sample.images:
        return "a replay would not have their images"
    if sample.stale_kv:
        return "a replay would not have their stale KV"
    if sample.sampling.constraint:
        return "a replay would restart their grammar"
    if counts_tokens(sample.sampling):
        return "a replay would restart the counts of their penalties"
    return "only greedy output can be replayed from the middle" if sample.sampling.temperature else None


def _report(
    samples: list[Trajectory],
    pairs: dict[int, tuple[int, Trajectory]],
    unchecked: Counter[str],
    tolerance: float | None,
) -> AuditReport:
    errors = [np.full(len(sample.token_ids), np.nan, np.float32) for sample in samples]
    report = AuditReport(samples, errors, signs=fleet_signs(samples))
    for position, (start, other) in pairs.items():
        sample = samples[position]
        tail = replace(sample, token_ids=sample.token_ids[start:], logprobs=sample.logprobs[start:])
        at, kind, detail = _Pair(tail, other, tolerance).difference(errors[position][start:])
        if kind:
            report.findings.append(Finding.at(position, sample, start + at, kind, "replay", detail))
        elif detail:
            unchecked[detail] += len(tail.token_ids) - at
    report.unchecked = dict(+unchecked)
    if not report.checked_tokens:
        report.inconclusive.append("there was no token to compare")
    return report


class _Pair:
    """Compares one trajectory with its control."""

    def __init__(self, ours: Trajectory, theirs: Trajectory, tolerance: float | None) -> None:
        self.ours, self.theirs = ours, theirs
        samplings = [turn.sampling for turn in ours.turns] or [ours.sampling]
        self.greedy = all(sampling.temperature == 0 for sampling in samplings)
        # A token on a top-k or top-p boundary moves the others' logprobs by any amount.
        self.truncated = any(s.temperature and (s.top_k > 0 or s.top_p < 1) for s in samplings)
        noise = noise_for(ours.dtype, theirs.dtype, tolerance=tolerance)
        self.coarse = noise_for(ours.dtype, theirs.dtype) != FLOAT32
        scale = min(1.0, *(sampling.temperature or 1.0 for sampling in samplings))
        self.slack = (noise.base + noise.relative * _LARGE_LOGIT) / scale + noise.floor

    def difference(self, errors: np.ndarray) -> tuple[int, str | None, str]:
        """Fill in `errors`, and return the index, kind and cause of the first difference.

        The kind is None if the difference is not a finding.
        """
        ours, theirs = self.ours.token_ids, self.theirs.token_ids
        for at, (token, other) in enumerate(zip(ours, theirs, strict=False)):
            gap = self._gap(at, at)
            if token != other or (gap > self.slack and not self.truncated):
                kind, detail = self._explain(at)
                if kind:
                    errors[at] = gap if token == other else math.inf
                return at, kind, detail
            errors[at] = gap
        at = min(len(ours), len(theirs))
        shorter = self.ours if len(ours) < len(theirs) else self.theirs
        if len(ours) == len(theirs):
            return at, None, ""
        if shorter.finish_reason in ("aborted", "error"):
            return at, None, "the control ended early"
        kind = (
            "lost" if shorter is self.ours else "doubled" if at and ours[at] == ours[at - 1] else "diverged"
        )
        return at, kind, f"it has {len(ours)} tokens where the control has {len(theirs)}"

    def _gap(self, ours: int, theirs: int) -> float:
        try:
            gap = abs(self.ours.logprobs[ours] - self.theirs.logprobs[theirs])
        except (IndexError, TypeError):
            return math.inf
        return math.inf if math.isnan(gap) else gap

    def _agree(self, ours: int, theirs: int) -> int:
        """How many tokens match from these two positions on, or 0 if any in the window differs."""
        pairs = list(zip(self.ours.token_ids[ours:][:_WINDOW], self.theirs.token_ids[theirs:], strict=False))
        same = all(a == b and self._gap(ours + i, theirs + i) <= self.slack for i, (a, b) in enumerate(pairs))
        return len(pairs) if same else 0

    def _explain(self, at: int) -> tuple[str | None, str]:
        ours, theirs = self.ours.token_ids, self.theirs.token_ids
        enough = _WINDOW if self.coarse else 1
        for shift in range(1, _MAX_SHIFT + 1):
            if self._agree(at, at + shift) >= enough:
                return "lost", f"it skips ids {theirs[at : at + shift]}, and then follows the control"
            if (
                shift <= at
                and ours[at : at + shift] == ours[at - shift : at]
                and (self._agree(at + shift, at) >= enough or self._gap(at, at - shift) == 0)
            ):
                return "doubled", f"it repeats ids {ours[at : at + shift]}"
        if ours[at] == theirs[at]:
            return "diverged", f"id {ours[at]} has a logprob {self._gap(at, at):.4f} away from the control's"
        # After a true tie the contexts differ. If the rest is the same, the token was rewritten.
        rewritten = self._agree(at + 1, at + 1) and self._gap(at + 1, at + 1) <= FLOAT32.floor
        if self.greedy and not rewritten and self._gap(at, at) <= self.slack:
            if min(self.ours.logprobs[at], self.theirs.logprobs[at]) <= math.log(0.5) + self.slack / 2:
                return None, "the runs part at a greedy near-tie"
        elif self.coarse and not self.greedy and not rewritten:
            return None, "in low precision, noise alone can change a seeded draw"
        return "diverged", f"it has id {ours[at]} where the control has {theirs[at]}"

"""Rescores a mixture of experts through the experts that the engine used, so that rounding cannot pick others."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rollout.alignment.batching import BatchRow
from rollout.alignment.plan import Leg
from rollout.alignment.reference import Reference
from rollout.alignment.structure import Flaw
from rollout.models.routers import replaying
from rollout.protocol.expert_log import apply
from rollout.types import Trajectory

_MOST_STRAYS = {False: 0.02, True: 0.2}
"""The share of experts that rounding may change, in float32 and in low precision."""


class Stage(NamedTuple):
    """The columns `first:end` of a leg, which saw the context as token `index` did. KV before `keep` outlasts it."""

    index: int  # type: ignore[assignment]
    first: int
    end: int
    keep: int


def stages(sample: Trajectory, leg: Leg) -> list[Stage]:
    offset, starts = len(sample.prompt_ids) - 1, dict[int, int]()
    for change in sample.rerouted:
        if leg.start < change.index < leg.end:
            starts[change.index] = min(change.start, starts.get(change.index, change.start))
    found, end, keep = list[Stage](), offset + leg.high, offset + leg.high
    for index, start in reversed(starts.items()):
        found.append(Stage(index, offset + index, end, keep))
        end = offset + index
        keep = min(keep, start, end)
        keep = next((image.start for image in sample.images if image.start < keep < image.end), keep)
    found.append(Stage(leg.start, 0, end, keep))
    return found[::-1]


class ExpertReplay:
    """The routing of a padded batch. It does nothing if no row has any."""

    def __init__(self, reference: Reference, rows: Sequence[BatchRow], width: int) -> None:
        self._model, self._rows, self._width = reference.model, rows, width
        self._experts: np.ndarray | None = None
        for number, row in enumerate(rows):
            if reference.replays(row.sample):
                leg = row.legs[0][1]  # a row has several only if they saw one routing
                self.see(number, max(leg.end - 1, min(leg.low, leg.end)))

    def see(self, row: int, index: int) -> None:
        """Give a row the routing that its token `index` saw."""
        sample = self._rows[row].sample
        assert sample.routed_experts is not None
        seen = apply(sample.routed_experts[: self._width], (c for c in sample.rerouted if c.index <= index))
        if self._experts is None:
            self._experts = np.full((len(self._rows), self._width, *seen.shape[1:]), -1, np.int16)
        self._experts[row, : len(seen)] = seen

    @contextlib.contextmanager
    def over(self, start: int, end: int) -> Iterator[None]:
        """Around a forward pass of these columns."""
        if self._experts is None:
            yield
            return
        experts = torch.from_numpy(self._experts[:, start:end])
        strays = torch.zeros(experts.shape[:2], dtype=torch.long)
        with replaying(self._model, experts.flatten(0, 1), strays.view(-1)):
            yield
        for row, stray, given in zip(self._rows, strays, experts >= 0, strict=True):
            for _, leg in row.legs:
                own = slice(max(len(row.sample.prompt_ids) - 1 + leg.end - start, 0))
                leg.add_strays(int(stray[own].sum()), int(given[own].sum()))


def foreign(legs: Sequence[Leg], coarse: bool) -> Flaw | None:
    """Replay would excuse an engine that routes wrongly, so most experts must be those that the routers pick."""
    for leg in legs:
        strays, total = leg.strays
        allowed = _MOST_STRAYS[coarse] * total
        if strays > allowed + 4 * math.sqrt(allowed):
            detail = f"{strays} of its {total} routed experts are not those that version {leg.version} picks"
            return Flaw(leg.start, "diverged", detail)
    return None

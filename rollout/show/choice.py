"""Chooses the groups for a page that cannot hold them all."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from rollout.show.summary import RunSummary
from rollout.show.table import Numbers

MOST_GROUPS, MOST_ROWS_OF_A_GROUP = 2000, 128
_MOST_READS, _READ_ROWS = 100, 4096
"""To get one row, Parquet decodes its neighbours too. So the groups come from few places."""
_USUAL_BYTES = 25e6
"""A larger page may have more groups and reads, in proportion."""
_SAMPLED_BYTES, _CONTEXT_BYTES, _ROW_BYTES = 14, 4, 1000
"""About what a token and a trajectory take on the page."""


@dataclass(frozen=True)
class GroupFilter:
    """The groups that the user asked for."""

    first: float = -np.inf
    last: float = np.inf
    """Steps, or versions for a run with no steps."""
    fate: str | None = None

    def matching(self, summary: RunSummary) -> Numbers:
        table = summary.table
        point = summary.point[table.run[table.group_row]]
        place = (summary.position if summary.axis == "step" else summary.version)[point]
        matches = np.full(len(place), True)
        if np.isfinite([self.first, self.last]).any():
            matches &= (self.first <= place) & (place <= self.last)
        if self.fate:
            matches &= table.labels["fate"].is_in(self.fate)[table.group_row]
        return np.flatnonzero(matches)


def choose_groups(summary: RunSummary, groups: Numbers, most_bytes: float) -> dict[int, Numbers]:
    """The rows of those that fit, the most wanted first: the notable ones, and then each fate's, evenly spread."""
    table = summary.table
    rows = np.lexsort((table.run, table.group))
    edges = np.searchsorted(table.group[rows], np.arange(len(table.group_row) + 1))
    prompt, sampled = np.nan_to_num(table["prompt_tokens"]), np.nan_to_num(table["sampled_tokens"])
    between = np.fmax(table["context_tokens"] - prompt - sampled, 0)
    sizes = sampled * _SAMPLED_BYTES + between * _CONTEXT_BYTES + _ROW_BYTES
    is_wanted = np.zeros(len(table.group_row), bool)
    is_wanted[groups] = True
    notable = [group for row in summary.notable().values() if is_wanted[group := table.group[row]]]
    fates = table.labels["fate"].codes[table.group_row[groups]]
    by_fate = [_spread(groups[fates == fate])[:8].tolist() for fate in np.unique(fates)]
    files, blocks = table.file[table.group_row].tolist(), (table.group_row // _READ_ROWS).tolist()

    scale = max(most_bytes / _USUAL_BYTES, 1)
    chosen, reads = dict[int, Numbers](), set[tuple[int, int]]()
    for group in itertools.chain(notable, *by_fate, _spread(groups).tolist()):
        read = (files[group], blocks[group])
        if group in chosen or (read not in reads and len(reads) >= _MOST_READS * scale):
            continue
        own = rows[edges[group] : edges[group + 1]][:MOST_ROWS_OF_A_GROUP]
        size = sizes[own].sum() + prompt[own].max() * _CONTEXT_BYTES
        if size <= most_bytes or not chosen:
            chosen[int(group)], most_bytes = own, most_bytes - size
            reads.add(read)
        if len(chosen) >= MOST_GROUPS * scale or most_bytes < _ROW_BYTES:
            break
    return chosen


def _spread(values: Numbers) -> Numbers:
    """From the last, in an order whose every start is evenly spread."""
    places = np.arange(len(values))
    mirrored = sum(((places >> bit) & 1) << (40 - bit) for bit in range(len(values).bit_length() + 1))
    return values[::-1][np.argsort(mirrored)]

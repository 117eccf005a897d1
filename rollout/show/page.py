"""A run as one self-contained page. This module gives the data, and its scripts draw it, with Plotly."""

from __future__ import annotations

import base64
import functools
import hashlib
import io
import itertools
import json
import math
from collections import defaultdict
from importlib import resources
from typing import Any

import msgspec
import numpy as np

from rollout.common.text import harmless
from rollout.show.choice import MOST_ROWS_OF_A_GROUP, GroupFilter, choose_groups
from rollout.show.decoder import TokenDecoder
from rollout.show.summary import RunSummary
from rollout.show.table import Numbers
from rollout.show.templates import environment
from rollout.show.transcript import NO_TOKENIZER, TextBlock, Transcript, reward_text
from rollout.storage.record import CAUSES
from rollout.types import Image, Trajectory

_POINTS, _TIME_BINS, _MOST_SYNCS = 500, 600, 20_000
_THUMBNAIL_PIXELS = 320
_SCRIPTS = ("charts.js", "groups.js")


def render_page(
    summary: RunSummary, wanted: GroupFilter, most_bytes: float, decoder: TokenDecoder | None = None
) -> tuple[str, list[str]]:
    """The page, and what it leaves out. `decoder` replaces the record's own."""
    from plotly.offline import get_plotlyjs

    table, matching = summary.table, wanted.matching(summary)
    chosen = choose_groups(summary, matching, most_bytes)
    groups = _PageGroups(summary, decoder)
    groups.add_all(chosen, most_bytes)
    steps = summary.by_step(_POINTS)
    syncs = summary.syncs

    left_out = []
    if missing := len(table.group_row) - len(groups.shown):
        unasked = len(table.group_row) - len(matching)
        left_out.append(
            f"The page has {len(groups.shown):,} of {len(table.group_row):,} groups, and leaves out {missing:,}. "
            "Its figures and its charts by step count them all."
        )
        if unasked:
            left_out.append(f"{unasked:,} groups do not match --steps or --fate.")
        if missing > unasked:
            left_out.append(
                f"{missing - unasked:,} groups did not fit. Those shown are spread over the run and its fates. "
                "Choose others with --steps and --fate, or raise --page-mb."
            )
    if cut := sum(group["left_out"] for group in groups.shown.values()):
        left_out.append(
            f"A group shows at most {MOST_ROWS_OF_A_GROUP} trajectories, which leaves out {cut:,}."
        )
    if steps["span"] > 1:
        left_out.append(f"Each point of a chart is over {steps['span']:,} {summary.axis}s.")
    if len(syncs) > _MOST_SYNCS:
        left_out.append(f"The timeline has the last {_MOST_SYNCS:,} of {len(syncs):,} syncs.")

    data = _safe(
        {
            "axis": summary.axis,
            "causes": CAUSES,
            "writers": [writer.name for writer in summary.writers],
            "steps": steps,
            "time": summary.time(),
            "running": _running(summary),
            "syncs": msgspec.to_builtins(syncs[-_MOST_SYNCS:]),
        }
    )
    data |= {"texts": list(groups.texts), "groups": [groups.shown[group] for group in sorted(groups.shown)]}
    scripts = [
        get_plotlyjs(),
        *(resources.files("rollout.show").joinpath(name).read_text("utf-8") for name in _SCRIPTS),
    ]
    page = (
        environment()
        .get_template("page.html.jinja")
        .render(
            title=table.path.absolute().name,
            summary=summary,
            notes_on_data=[*summary.notes(), *[NO_TOKENIZER] * groups.lacks_text],
            left_out=left_out,
            fates=table.labels["fate"].counts(table.group_row),
            errors=table.labels["error"].counts(most=5),
            # With no `<` in it, no text can end the element that holds it.
            data=msgspec.json.encode(data).decode().replace("<", "\\u003c"),
            scripts=scripts,
            hashes=[base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts],
        )
    )
    return page, left_out


class _PageGroups:
    """The groups on a page. A text that was not sampled is stored once, since prompts and forks repeat it."""

    def __init__(self, summary: RunSummary, decoder: TokenDecoder | None) -> None:
        self._summary, self._table, self._decoder = summary, summary.table, decoder
        self._sizes = np.bincount(summary.table.group)
        self.shown: dict[int, dict[str, Any]] = {}
        self.texts: dict[str, int] = {}
        self.lacks_text, self._bytes = False, 0

    def add_all(self, chosen: dict[int, Numbers], most_bytes: float) -> None:
        """A file is read once. The sizes by which the groups were chosen were estimates, so it may stop early."""
        by_file = defaultdict(list)
        for group, rows in chosen.items():
            by_file[self._table.file[rows[0]]].append(group)
        for groups in by_file.values():
            samples = self._table.load(row for group in groups for row in chosen[group])
            for group in groups:
                self._add(group, {row: samples.pop(row) for row in chosen[group].tolist()})
                if self._bytes > most_bytes:
                    return

    def _add(self, group: int, samples: dict[int, Trajectory]) -> None:
        table, summary, first = self._table, self._summary, next(iter(samples))
        decoder, point = self._decoder or table.decoder(first), summary.point[table.run[first]]
        self.lacks_text |= not decoder.has_text
        runs = []
        for run, rows in itertools.groupby(samples, table.run.__getitem__):
            leaves = {row: samples[row] for row in rows}
            shown = _safe(
                {
                    "id": leaves[min(leaves)].run_id,
                    "reward": summary.reward[run],
                    "end": "aborted" if summary.aborted[run] else "failed" if summary.failed[run] else None,
                }
            )
            shown["leaves"] = [self._leaf(Transcript(row, leaves, decoder), decoder) for row in leaves]
            self._bytes += len(msgspec.json.encode(shown))
            runs.append(shown)
        self.shown[group] = _safe(
            {
                "id": table.labels["group_id"][first],
                "prompt": table["prompt_index"][first],
                "writer": table.writer[first],
                "place": (summary.position if summary.axis == "step" else summary.version)[point],
                "label": summary.label(point, point),
                "fate": table.labels["fate"][first],
                "staleness": table["staleness"][first],
                "left_out": self._sizes[group] - len(samples),
            }
        ) | {"runs": runs}

    def _leaf(self, transcript: Transcript, decoder: TokenDecoder) -> dict[str, Any]:
        sample = transcript.sample
        return _safe(
            {
                "number": transcript.number,
                "facts": transcript.facts,
                "reward": reward_text(sample, self._table["reward"][transcript.number]),
                "error": sample.error,
                "metadata": json.dumps(sample.metadata, ensure_ascii=False, indent=1)
                if sample.metadata
                else "",
                "text": "" if decoder.has_text else sample.text,
                "resumes": sample.resumes,
                "images": [self._intern(_thumbnail(image)) for image in sample.images],
                "timings": [
                    (each.began_at, each.outside_s, each.queued_s, each.prefill_s, each.decode_s, each.engine)
                    for each in sample.timings
                    if each.began_at
                ],
            }
        ) | {"blocks": [self._block(transcript, block) for block in transcript.blocks]}

    def _block(self, transcript: Transcript, block: TextBlock) -> dict[str, Any]:
        shown: dict[str, Any] = {"source": block.source, "role": block.role, "label": block.label}
        if block.source != "sampled":
            return shown | {"text": self._intern(block.text), "tokens": len(block.pieces)}
        sample, own = transcript.sample, slice(block.start, block.end)
        return shown | {
            "facts": transcript.turn_facts(block),
            "start": block.start,
            "pieces": block.pieces,
            "logprobs": sample.as_array("logprobs")[own].astype(float).round(3).tolist(),
            "versions": [
                (version, len(list(same))) for version, same in itertools.groupby(sample.versions[own])
            ],
        }

    def _intern(self, text: str) -> int:
        if text not in self.texts:
            self.texts[text], self._bytes = len(self.texts), self._bytes + len(text)
        return self.texts[text]


@functools.lru_cache(maxsize=16)
def _thumbnail(image: Image) -> str:
    """A data URL, or nothing for a file that cannot be read."""
    try:
        picture = image.open()
    except (OSError, ValueError):
        return ""
    picture.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    picture.save(file := io.BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _running(summary: RunSummary) -> dict[str, Any] | None:
    """The mean number of runs in flight, in equal stretches of the whole time."""
    timed = ~np.isnan(summary.began_at)
    if not timed.any():
        return None
    origin = summary.began_at[timed].min()
    began, ended = np.sort(summary.began_at[timed] - origin), np.sort(summary.ended_at[timed] - origin)
    edges = np.linspace(0, max(ended[-1], 1e-3), _TIME_BINS + 1)

    def seconds_since(times: Numbers) -> Numbers:
        counts = np.searchsorted(times, edges)
        return counts * edges - np.append(0, np.cumsum(times))[counts]

    runs = np.diff(seconds_since(began) - seconds_since(ended)) / edges[1]
    return {"at": edges + origin, "runs": np.append(runs, 0).clip(0).round(2)}


def _safe(value: Any) -> Any:
    """Plain data whose strings cannot reorder a page. JSON has no NaN, so that becomes None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {harmless(key): _safe(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_safe, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return harmless(value) if isinstance(value, str) else value

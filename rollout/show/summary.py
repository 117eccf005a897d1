"""A run's figures, as a whole and by step. A reward counts once for each run, and never for one that failed."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import numpy as np

from rollout.show.table import Numbers, SampleTable, distinct
from rollout.show.transcript import duration
from rollout.storage.record import JUDGED, RUN_CAUSES, Interval, RecordedSync

_MOST_PARTS = 8


@dataclass
class WriterFacts:
    """One stream, gateway or endpoint. A restart begins a new one."""

    name: str
    id: str
    model: str = ""
    syncs: list[RecordedSync] = field(default_factory=list)
    intervals: list[Interval] = field(default_factory=list)
    began_at: float = math.nan
    ended_at: float = math.nan


class RunSummary:
    """A point is one writer's groups under one version. So steps and versions that come again stay apart."""

    def __init__(self, table: SampleTable) -> None:
        self.table, rows, runs = table, table.run_row, len(table.run_row)
        self.failed = np.bincount(table.run, ~table.failed, runs) == 0
        """For each run. One whose agent went on after a failed turn did not fail."""
        self.aborted = self.failed & (
            _sum(table.run, table.labels["finish_reason"].is_in("error"), runs) == 0
        )
        """Those of them that were only cancelled, as in a dropped group."""
        fates = table.labels["fate"]
        counts = fates.is_in(*JUDGED) | (fates.codes < 0)
        self._has_result = ~self.failed & counts[rows]
        self._is_rewarded = counts & ~table.failed & np.isfinite(table["reward"])
        self.reward = _mean(table.run, np.where(self._is_rewarded, table["reward"], np.nan), runs)
        self.tokens = _sum(table.run, table["sampled_tokens"], runs)
        self._lengths = np.where(self._has_result, self.tokens, np.nan)
        self.began_at = _extreme(np.fmin, table.run, table["began_at"], runs)
        self.ended_at = _extreme(np.fmax, table.run, table["ended_at"], runs)
        self._is_taken = table.labels["fate"].is_in("taken")[rows]
        self._is_first = np.isin(rows, table.group_row)
        self._parts = self._reward_parts()

        # A plain file's forks may end under different versions, and its run counts under the last of them.
        version, step = (_extreme(np.fmax, table.run, table[name], runs) for name in ("version", "step"))
        if not np.isnan(table["recorded_at"]).all():
            known = _last_known(table.writer[rows], ~np.isnan(version))
            version, step = version[known], step[known]
        point, first = distinct(table.writer[rows], version, step)
        order = np.lexsort((np.nan_to_num(version[first], nan=-1), table.writer[rows[first]]))
        self.point, first = np.argsort(order)[point], first[order]
        """For each run. A writer's points are in a row."""
        self.writer, self.version, self.step = table.writer[rows[first]], version[first], step[first]
        self.writers = self._find_writers()
        syncs = {(sync.began_at, sync.version): sync for writer in self.writers for sync in writer.syncs}
        self.syncs = [syncs[key] for key in sorted(syncs)]
        self._seconds = self._point_lengths()
        self.axis, self.position = self._place_points()
        self.whole = {name: values[0] for name, values in self._figures(np.zeros(len(first), int)).items()}

    def by_step(self, most: int) -> dict[str, Any]:
        """Columns of about `most` rows at most. Where there are more points, each row has `span` of them."""
        span = math.ceil(len(self.writer) / most)
        place = np.arange(len(self.writer)) - np.searchsorted(self.writer, self.writer)
        row, first = distinct(self.writer, place // span)
        last = np.append(first[1:], len(row)) - 1
        figures = self._figures(row)
        shown = self.position if self.axis == "step" else self.version
        return figures | {
            "span": span,
            "writer": self.writer[first],
            "x": self.position[last],
            "first": _extreme(np.fmin, row, shown, len(first)),
            "last": _extreme(np.fmax, row, shown, len(first)),
            "label": [self.label(start, end) for start, end in zip(first, last, strict=True)],
            "time": self._time(row),
        }

    def label(self, first: int, last: int) -> str:
        """Of those points and the ones between them."""
        steps = self.step[first : last + 1]
        name, values = "step", steps[~np.isnan(steps)]
        if self.axis != "step" or not len(values):
            name, values = "version", self.version[first : last + 1]
            values = values[~np.isnan(values)]
        if not len(values):
            return "no version"
        return f"{name} {values[0]:.0f}" + (f" to {values[-1]:.0f}" if values[-1] != values[0] else "")

    def writer_rows(self) -> list[list[str]]:
        """A table with a header."""
        groups = np.bincount(self.table.writer[self.table.group_row], minlength=len(self.writers))
        rows = [["Writer", "Model", "From (UTC)", "For", "Covers", "Groups", "Syncs"]]
        for number, writer in enumerate(self.writers):
            points, is_timed = np.flatnonzero(self.writer == number), not math.isnan(writer.began_at)
            rows.append(
                [
                    f"{number + 1} {writer.id}",
                    writer.model,
                    _moment(writer.began_at) if is_timed else "",
                    duration(writer.ended_at - writer.began_at) if is_timed else "",
                    self.label(points[0], points[-1]) if len(points) else "",
                    f"{groups[number]:,}",
                    f"{len(writer.syncs):,}",
                ]
            )
        return rows

    def facts(self) -> list[tuple[str, str, str]]:
        """The headline figures: each one's name, value and detail."""
        table, whole, labels = self.table, self.whole, self.table.labels

        def listed(counts: dict[str, int]) -> str:
            return ", ".join(f"{count:,} {name}" for name, count in counts.items())

        aborted = {"aborted": int(self.aborted.sum())} if self.aborted.any() else {}
        forks = listed(labels["fork"].counts())
        facts = [
            ("groups", f"{len(table.group_row):,}", listed(labels["fate"].counts(table.group_row))),
            (
                "runs",
                f"{len(table.run_row):,}",
                listed({"failed": whole["failed"]} | aborted) + (forks and f"; forks: {forks}"),
            ),
            ("trajectories", f"{len(table):,}", listed(labels["finish_reason"].counts())),
        ]
        if count := np.isfinite(self.reward).sum():
            detail = f"over {count:,} runs, from {np.nanmin(self.reward):.4g} to {np.nanmax(self.reward):.4g}"
            parts = ", ".join(f"{name} {whole[f'part/{name}']:.3g}" for name in self._parts)
            facts.append(("mean reward", f"{whole['reward']:.3g}", detail + (parts and f"; {parts}")))
        if self._has_result.any():
            facts.append(
                ("mean length", f"{whole['length']:,.0f}", f"sampled tokens; at most {whole['longest']:,.0f}")
            )
        if not math.isnan(whole["staleness"]):
            facts.append(("mean staleness", f"{whole['staleness']:.2f}", f"at most {whole['stalest']:.0f}"))
        if seconds := self._busy_s():
            tokens = self.tokens[np.isfinite(self._seconds[self.point])].sum()
            facts.append(("tokens/s", f"{tokens / seconds:,.0f}", f"{tokens:,.0f} in {duration(seconds)}"))
        if syncs := self.syncs:
            total, paused = np.mean([(sync.total_s, sync.paused_s) for sync in syncs], axis=0)
            facts.append(
                ("syncs", f"{len(syncs):,}", f"{duration(total)} each, with a pause of {duration(paused)}")
            )
        return facts

    def time(self) -> dict[str, dict[str, float]]:
        """Seconds by cause: the trainer's and the mean engine's if a stream measured them, and all runs' together."""
        views: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for interval in (interval for writer in self.writers for interval in writer.intervals):
            for view, causes in (("trainer", interval.trainer_s), ("engines", interval.engines_s)):
                for cause, seconds in causes.items():
                    views[view][cause] += seconds
        views["runs"] = {cause: float(np.nansum(self.table[cause])) for cause in RUN_CAUSES}
        return {view: dict(causes) for view, causes in views.items() if sum(causes.values()) > 0}

    def notes(self) -> list[str]:
        """What the figures lack, and why."""
        table, notes = self.table, []
        if self.axis != "step":
            notes.append("The trainer gave no `step` in its syncs, so the figures are by version.")
        if np.isnan(table["recorded_at"]).all():
            notes.append("This is not a record, so it has no fates, staleness or syncs.")
        if np.isnan(self.reward).all():
            notes.append("No run has a reward. In a stream's loop, `group.set_rewards` records them.")
        elif count := (np.isnan(self.reward) & self._has_result).sum():
            notes.append(f"Runs that have no finite reward, and are left out of its mean: {count:,}.")
        if not (time := self.time()):
            notes.append("It has no timings.")
        elif "trainer" not in time:
            notes.append(
                "No stream measured the trainer's and the engines' time, so only the runs' is shown."
            )
        if (table.labels["run_id"].codes < 0).any():
            notes.append("Trajectories with no `run_id` count as a run each, even if they are forks.")
        if (names := len(table.labels["part_name"].values)) > _MOST_PARTS:
            notes.append(f"Of the reward's {names:,} parts, the {_MOST_PARTS} commonest are shown.")
        return notes

    def notable(self) -> dict[str, int]:
        """Rows that are worth reading. Of equals, the latest."""
        scores = {
            "latest": np.zeros(len(self.reward)),
            "highest reward": self.reward,
            "lowest reward": -self.reward,
            "longest": self._lengths,
            "slowest": self.ended_at - self.began_at,
            "failed": np.where(self.failed & ~self.aborted, 0, np.nan),
        }
        return {
            name: int(self.table.run_row[len(score) - 1 - np.nanargmax(score[::-1])])
            for name, score in scores.items()
            if not np.isnan(score).all()
        }

    def _reward_parts(self) -> dict[str, Numbers]:
        """Each run's value of each named part."""
        table, names = self.table, self.table.labels["part_name"]
        rows, parts = np.repeat(np.arange(len(table)), table["part_count"]), {}
        for name in names.counts(most=_MOST_PARTS):
            own = names.is_in(name) & self._is_rewarded[rows]
            parts[name] = _mean(table.run[rows[own]], table["part_value"][own], len(table.run_row))
        return {} if list(parts) == ["reward"] else parts

    def _find_writers(self) -> list[WriterFacts]:
        table, count = self.table, len(self.table.writer_row)
        ids = [table.labels["writer_id"][row] or "" for row in table.writer_row]
        writers = [WriterFacts(f"writer {number + 1}", each) for number, each in enumerate(ids)]
        by_id = {writer.id: writer for writer in writers}
        for header in table.headers.values():
            if writer := by_id.get(header.writer_id):
                writer.model = header.model
                writer.syncs += header.syncs
                writer.intervals += header.intervals
        began = _extreme(np.fmin, table.writer, np.fmin(table["began_at"], table["recorded_at"]), count)
        ended = _extreme(np.fmax, table.writer, np.fmax(table["ended_at"], table["recorded_at"]), count)
        for writer, start, end in zip(writers, began, ended, strict=True):
            writer.began_at = float(np.fmin.reduce([start, *(each.began_at for each in writer.intervals)]))
            writer.ended_at = float(np.fmax.reduce([end, *(each.ended_at for each in writer.intervals)]))
        return writers

    def _point_lengths(self) -> Numbers:
        """From the last group of the point before to its own last. Without a stream, a group may be written late."""
        table = self.table
        times = np.where(np.isnan(table["staleness"]), table["ended_at"], table["recorded_at"])
        ends = _extreme(np.fmax, self.point[table.run], times, len(self.writer))
        lengths = np.full(len(ends), np.nan)
        for number, writer in enumerate(self.writers):
            own = np.flatnonzero((self.writer == number) & ~np.isnan(ends))
            own = own[np.argsort(ends[own])]
            lengths[own] = np.diff(ends[own], prepend=writer.began_at)
        return lengths

    def _busy_s(self) -> float:
        """For how long any writer was at work."""
        total, edge = 0.0, -math.inf
        for start, end in sorted(
            (w.began_at, w.ended_at) for w in self.writers if not math.isnan(w.began_at)
        ):
            total, edge = total + max(end - max(start, edge), 0), max(end, edge)
        return total

    def _place_points(self) -> tuple[str, Numbers]:
        """What the charts' axis is, and each point's place on it. By version, each writer follows the one before."""
        points = [np.flatnonzero(self.writer == number) for number in np.unique(self.writer)]
        lacking = [own for own in points if np.isnan(self.step[own]).all()]
        is_by_step = len(lacking) < len(points)
        position, edge = np.empty(len(self.writer)), None
        for own in points:
            if (
                is_by_step
            ):  # a version with no step is just before the writer's first, or at the step before it
                known = self.step[own][~np.isnan(self.step[own])]
                edge = known[0] - 1 if len(known) else edge or 0
                for point in own:
                    position[point] = edge = edge if np.isnan(self.step[point]) else self.step[point]
            else:
                versions = np.nan_to_num(self.version[own], nan=-1)
                position[own] = versions if edge is None else versions - versions[0] + edge + 1
                edge = position[own[-1]]
        return "step" if is_by_step else "version", position

    def _figures(self, row_of_point: Numbers) -> dict[str, Numbers]:
        row, count = row_of_point[self.point], row_of_point[-1] + 1
        staleness = np.where(
            self._is_taken & self._is_first, self.table["staleness"][self.table.run_row], np.nan
        )
        seconds = _sum(row_of_point, self._seconds, count)
        timed_tokens = _sum(row, self.tokens * np.isfinite(self._seconds[self.point]), count)
        return {
            "runs": np.bincount(row, minlength=count),
            "failed": np.bincount(row[self.failed & ~self.aborted], minlength=count),
            "reward": _mean(row, self.reward, count),
            "taken_reward": _mean(row, np.where(self._is_taken, self.reward, np.nan), count),
            "length": _mean(row, self._lengths, count),
            "longest": _extreme(np.fmax, row, self._lengths, count),
            "staleness": _mean(row, staleness, count),
            "stalest": _extreme(np.fmax, row, staleness, count),
            "tokens_per_s": timed_tokens / np.where(seconds > 0, seconds, np.nan),
        } | {f"part/{name}": _mean(row, values, count) for name, values in self._parts.items()}

    def _time(self, row_of_point: Numbers) -> dict[str, dict[str, Numbers]]:
        """As `time`, for each row. An interval of a version with no group counts in the writer's next that has one."""
        count = row_of_point[-1] + 1
        views: dict[str, dict[str, Numbers]] = defaultdict(lambda: defaultdict(lambda: np.zeros(count)))
        for number, writer in enumerate(self.writers):
            if not len(own := np.flatnonzero(self.writer == number)):
                continue
            versions = [interval.version for interval in writer.intervals]
            places = np.searchsorted(np.nan_to_num(self.version[own], nan=-1), versions).clip(
                max=len(own) - 1
            )
            for interval, row in zip(writer.intervals, row_of_point[own[places]], strict=True):
                for view, causes in (("trainer", interval.trainer_s), ("engines", interval.engines_s)):
                    for cause, seconds in causes.items():
                        views[view][cause][row] += seconds
        rows = row_of_point[self.point[self.table.run]]
        views["runs"] = {cause: _sum(rows, self.table[cause], count) for cause in RUN_CAUSES}
        return {view: dict(causes) for view, causes in views.items() if any(map(np.any, causes.values()))}


def _last_known(writers: Numbers, is_known: Numbers) -> Numbers:
    """For each run, its writer's latest up to it that has a version. A session that failed at once has none."""
    order = np.argsort(writers, kind="stable")
    is_source = is_known[order] | np.append(True, np.diff(writers[order]) != 0)
    return order[np.maximum.accumulate(np.where(is_source, np.arange(len(order)), 0))][np.argsort(order)]


def _moment(unix_time: float) -> str:
    return f"{datetime.fromtimestamp(unix_time, UTC):%Y-%m-%d %H:%M}"


def _sum(codes: Numbers, values: Numbers, count: int) -> Numbers:
    return np.bincount(codes, np.where(np.isfinite(values), values, 0), count)


def _mean(codes: Numbers, values: Numbers, count: int) -> Numbers:
    known = np.bincount(codes, np.isfinite(values), count)
    return _sum(codes, values, count) / np.where(known > 0, known, np.nan)


def _extreme(how: np.ufunc, codes: Numbers, values: Numbers, count: int) -> Numbers:
    how.at(result := np.full(count, np.nan), codes, values)
    return result

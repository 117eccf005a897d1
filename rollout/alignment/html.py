"""Renders audit reports as one self-contained page, which runs no script and makes no request.

This module chooses what to show. The markup is in `report.html.jinja` and `report_parts.jinja`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollout.alignment.recorded import Record, error_blocks
from rollout.alignment.report import AuditReport, Finding
from rollout.show.decoder import TokenDecoder
from rollout.show.templates import environment
from rollout.show.transcript import TextBlock, Transcript
from rollout.types import Resume, Trajectory

_PAGE_TRAJECTORIES = 120
_LEAST_TRAJECTORIES = 8
_SHOWN_TOKENS = 400
_REPEATED_PROMPT = 200
"""A prompt of more tokens is shown once in a section, and linked to after that."""
_BADGES = {"pass": "pass", "ok": "pass", "fail": "fail", "inconclusive": "inconclusive"}

_TEMPLATES = environment("rollout.alignment")
_TEMPLATES.globals.update(badge_style=lambda word: word.isascii() and _BADGES.get(word.lower()))
_LOW, _HIGH = -8, 2  # powers of ten
_WIDTH, _LEFT = 1000, 44
_BINS_PER_DECADE = 6


def render_html(
    reports: AuditReport | Mapping[str, AuditReport],
    *,
    tokenizer: Any = None,
    title: str = "Token alignment",
    table: Sequence[Sequence[object]] = (),
    not_checked: Iterable[str] = (),
) -> str:
    """Return the page for one report, or for several reports by title.

    Args:
        tokenizer: Turns ids into text. Without one the page shows the ids.
        table: A summary to put on top, as rows of plain cells. The first row is the header.
        not_checked: What the run as a whole could not check.
    """
    named = {"": reports} if isinstance(reports, AuditReport) else reports
    limit = max(_LEAST_TRAJECTORIES, _PAGE_TRAJECTORIES // max(len(named), 1))
    decoder = TokenDecoder.of(tokenizer)
    sections = [_Section(str(name), report, decoder, limit) for name, report in named.items()]
    # `str` makes plain text even of an argument that claims to be markup.
    return _TEMPLATES.get_template("report.html.jinja").render(
        title=str(title),
        summary=[[str(cell) for cell in row] for row in table or ()],
        not_checked=[str(line) for line in not_checked],
        sections=sections,
        anchors={section.name: f"s{number}" for number, section in enumerate(sections)},
    )


class _Section:
    """One report on the page. It shows up to `limit` trajectories: those with findings, then resumed ones."""

    def __init__(self, name: str, report: AuditReport, decoder: TokenDecoder, limit: int) -> None:
        self.name, self.report = name, report
        findings: dict[int, list[Finding]] = defaultdict(list)
        for finding in report.findings:
            findings[finding.trajectory].append(finding)
        samples = report.trajectories
        at_hand = samples.held if isinstance(samples, Record) else dict(enumerate(samples))
        others = sorted(at_hand.keys() - findings.keys(), key=lambda i: (not at_hand[i].resumes, i))
        runs: dict[str | None, dict[int, Trajectory]] = defaultdict(dict)
        for i, sample in at_hand.items():
            runs[sample.run_id][i] = sample
        self.cards, prompts = dict[int, _Card](), dict[tuple[int, ...], int]()
        for i in [*sorted(i for i in findings if 0 <= i < len(samples)), *others][:limit]:
            sample = samples[i]
            run = runs[sample.run_id] | {i: sample} if sample.run_id else {i: sample}
            if len(at_hand) < len(samples) and sample.run_id and (sample.fork or sample.loss_mask[:1] == [0]):
                _read_neighbours(samples, i, run)
            transcript = Transcript(i, dict(sorted(run.items())), decoder)
            self.cards[i] = _Card(transcript, report.errors[i], findings[i])
            prompt = tuple(sample.prompt_ids)
            if len(prompt) > _REPEATED_PROMPT and prompts.setdefault(prompt, i) != i:
                self.cards[i].same_prompt_as = prompts[prompt]
        self.version_styles = {
            version: version_class(card.sample, at)
            for card in self.cards.values()
            for at, version in enumerate(card.sample.versions)
        }
        self.unchecked = [f"{count:,} tokens: {reason}" for reason, count in report.unchecked.items()]
        self.histogram = histogram(error_blocks(report.errors))


def _read_neighbours(samples: Sequence[Trajectory], position: int, run: dict[int, Trajectory]) -> None:
    """Add the run's other leaves, which a file has side by side."""
    for side in (range(position - 1, -1, -1), range(position + 1, len(samples))):
        for i in side:
            if (other := run.get(i) or samples[i]).run_id != run[position].run_id:
                break
            run[i] = other


class _Card:
    """One trajectory on the page. A long output is cut to the tokens around its first finding or resume."""

    def __init__(self, transcript: Transcript, errors: np.ndarray, findings: list[Finding]) -> None:
        self.transcript, self.sample, self._errors = transcript, (sample := transcript.sample), errors
        self.findings, self.length = findings, len(sample.token_ids)
        self.same_prompt_as: int | None = None
        self._resumes = {resume.index: resume for resume in sample.resumes}
        self.marks = {finding.index for finding in findings}
        focus = min(self.marks or self._resumes, default=sample.turns[0].start if sample.turns else 0)
        self.start = max(0, min(focus - _SHOWN_TOKENS // 2, self.length - _SHOWN_TOKENS))
        self.end = min(self.length, self.start + _SHOWN_TOKENS)
        self.blocks = [
            block
            for block in transcript.blocks
            if block.source != "prompt" and block.start < self.end and block.end > self.start
        ]
        self.plot = "" if np.isnan(errors).all() else trace(sample, errors, self.marks)

    def tokens(self, block: TextBlock) -> Iterator[tuple[str, str, str, Resume | None]]:
        """Yield each shown token's text, CSS classes and tooltip, and the resume before it, if any."""
        sample, errors = self.sample, self._errors
        for at in range(max(block.start, self.start), min(block.end, self.end)):
            piece = block.pieces[at - block.start]
            version, logprob = (c[at] if at < len(c) else None for c in (sample.versions, sample.logprobs))
            error = "not checked" if np.isnan(errors[at]) else f"error {errors[at]:.2g}"
            shown = f"{logprob:.4f}" if isinstance(logprob, float) else logprob
            hint = f"token {at}: id {sample.token_ids[at]}, version {version}, logprob {shown}, {error}"
            style = version_class(sample, at) + (" bad" if at in self.marks else "")
            text = piece.replace("\n", "↵\n") or ("∅" if at in self.marks else "")
            yield text, style, hint, self._resumes.get(at)


def _decades(errors: np.ndarray) -> np.ndarray:
    return np.log10(np.clip(errors, 10.0**_LOW, 10.0**_HIGH))


def _label(power: int) -> str:
    return str(10**power) if power >= 0 else f"1e{power}"


def histogram(blocks: Iterable[np.ndarray]) -> str:
    """How many tokens have each size of error. Heights are logarithmic, so a single outlier shows."""
    counts = np.zeros((_HIGH - _LOW) * _BINS_PER_DECADE, int)
    for errors in blocks:
        counts += np.histogram(_decades(errors.astype(float)), len(counts), (_LOW, _HIGH))[0]
    width, floor = 520, 150
    step, top = (width - _LEFT - 16) / len(counts), max(1, math.ceil(math.log10(counts.max(initial=1))))

    def height(count: float) -> float:
        return (floor - 10) * (0.3 + math.log10(count)) / (0.3 + top)

    parts = []
    for power in range(0, top + 1, 1 + top // 5):
        y = floor - height(10**power)
        label = f"{10**power:,}" if power < 5 else f"1e{power}"
        parts.append(f'<path class="grid" d="M{_LEFT} {y:.1f}H{width - 16}"/>')
        parts.append(f'<text x="{_LEFT - 5}" y="{y + 4:.1f}" text-anchor="end">{label}</text>')
    parts += [
        f'<rect class="bar" x="{_LEFT + i * step:.1f}" y="{floor - height(count):.1f}" '
        f'width="{step - 1:.1f}" height="{height(count):.1f}"><title>{count:,} tokens</title></rect>'
        for i, count in enumerate(counts)
        if count
    ]
    parts += [
        f'<text x="{_LEFT + (power - _LOW) * _BINS_PER_DECADE * step:.1f}" y="{floor + 16}" '
        f'text-anchor="middle">{_label(power)}</text>'
        for power in range(_LOW, _HIGH + 1, 2)
    ]
    parts.append(f'<path class="axis" d="M{_LEFT} {floor}H{width - 16}"/>')
    return _svg(width, floor + 22, "Tokens by logprob error", parts)


def trace(sample: Trajectory, errors: np.ndarray, marks: set[int]) -> str:
    """One trajectory's error by token. A long one shows the worst error of each stretch."""
    floor, count = 76, max(len(errors), 1)

    def x(index: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - 8) * min(max(index, 0), count) / count

    def y(power: float) -> float:
        return floor - (floor - 6) * (power - _LOW) / (_HIGH - _LOW)

    parts = []
    for power in (-6, -3, 0):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(power):.1f}H{_WIDTH - 8}"/>')
        parts.append(f'<text x="{_LEFT - 5}" y="{y(power) + 4:.1f}" text-anchor="end">{_label(power)}</text>')
    places = sorted({round(x(resume.index)) for resume in sample.resumes})
    parts += [f'<path class="pause" d="M{place} 2V{floor}"/>' for place in places]
    powers, stride = _decades(errors), math.ceil(count / 300)
    dots: dict[str, list[str]] = {}
    for start in range(0, len(errors), stride):
        if not np.isnan(powers[start : start + stride]).all():
            at = start + int(np.nanargmax(powers[start : start + stride]))
            dots.setdefault(version_class(sample, at), []).append(f"M{x(at + 0.5):.0f} {y(powers[at]):.0f}h0")
    parts += [f'<path class="dots {name}" d="{"".join(path)}"/>' for name, path in dots.items()]
    parts += [
        f'<circle class="ring" cx="{x(at + 0.5):.0f}" cy="{y(powers[at]):.0f}" r="6"/>'
        for at in sorted(marks)
        if 0 <= at < len(errors) and not np.isnan(powers[at])
    ]
    parts.append(f'<path class="axis" d="M{_LEFT} {floor}H{_WIDTH - 8}"/>')
    parts.append(f'<text x="{_LEFT}" y="{floor + 14}">token 0</text>')
    parts.append(f'<text x="{_WIDTH - 8}" y="{floor + 14}" text-anchor="end">{len(errors):,}</text>')
    return _svg(_WIDTH, floor + 18, "Logprob error by token", parts)


def version_class(sample: Trajectory, index: int) -> str:
    version = sample.versions[index] if index < len(sample.versions) else None
    return f"v{version % 6}" if isinstance(version, int) and version >= 0 else "env"


def _svg(width: int, height: int, label: str, parts: list[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{label}">{"".join(parts)}</svg>'

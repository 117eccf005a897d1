"""Inline SVG plots of logprob errors, on a log scale."""

from __future__ import annotations

import math

import numpy as np

from rollout.types import Trajectory

_LOW, _HIGH = -8, 2  # powers of ten
_WIDTH, _LEFT = 1000, 44
_BINS_PER_DECADE = 6


def _decades(errors: np.ndarray) -> np.ndarray:
    return np.log10(np.clip(errors, 10.0**_LOW, 10.0**_HIGH))


def _label(power: int) -> str:
    return str(10**power) if power >= 0 else f"1e{power}"


def histogram(errors: np.ndarray) -> str:
    """How many tokens have each size of error. Heights are logarithmic, so a single outlier shows."""
    counts, _ = np.histogram(_decades(errors), (_HIGH - _LOW) * _BINS_PER_DECADE, (_LOW, _HIGH))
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

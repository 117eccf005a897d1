"""Reports as one self-contained page, with no script and no request."""

from __future__ import annotations

import html
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from itertools import islice
from typing import Any

import numpy as np

from rollout.alignment import plots
from rollout.alignment.report import AuditReport, Finding
from rollout.alignment.text import pieces
from rollout.common.text import harmless
from rollout.types import ENVIRONMENT_VERSION, Trajectory

_PAGE_TRAJECTORIES = 120
_LEAST_TRAJECTORIES = 8
_SHOWN_TOKENS = 400
_SHOWN_PROMPT = 60
_LISTED = 200
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_VERDICTS = {"pass": "pass", "ok": "pass", "fail": "fail", "inconclusive": "inconclusive"}


def render_html(
    reports: AuditReport | Mapping[str, AuditReport],
    *,
    tokenizer: Any = None,
    title: str = "Token alignment",
    table: Sequence[Sequence[object]] = (),
    not_checked: Iterable[str] = (),
) -> str:
    """One report, or several by title.

    Args:
        tokenizer: Turns ids into text. Without one the page shows the ids.
        table: A summary to put on top, as rows of plain cells. The first row is the header.
        not_checked: What the run as a whole could not check.
    """
    sections = {"": reports} if isinstance(reports, AuditReport) else dict(reports)
    shown = max(_LEAST_TRAJECTORIES, _PAGE_TRAJECTORIES // max(len(sections), 1))
    anchors = {name: f"s{number}" for number, name in enumerate(sections)}
    body = [f"<h1>{_text(title)}</h1>"]
    if table:
        body.append(_table(table[0], ([_summary_cell(cell, anchors) for cell in row] for row in table[1:])))
    elif len(sections) > 1:
        rows = ([_summary_cell(name, anchors), _badge(report.verdict)] for name, report in sections.items())
        body.append(_table(["Section", "Verdict"], rows))
    body.append(_notes("Not checked", list(not_checked)))
    body += [_section(name, anchors[name], r, tokenizer, shown) for name, r in sections.items()]
    style = files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{_text(title)}</title><style>{style}</style></head><body>{''.join(body)}</body></html>\n"
    )


def _text(value: object) -> str:
    return html.escape(harmless(str(value)))


def _badge(word: str) -> str:
    return f'<span class="badge {_VERDICTS[word.lower()]}">{word}</span>'


def _summary_cell(cell: object, anchors: Mapping[str, str]) -> str:
    plain = str(cell)
    if plain and plain in anchors:
        return f'<a href="#{anchors[plain]}">{_text(plain)}</a>'
    return _badge(plain) if plain.isascii() and plain.lower() in _VERDICTS else _text(plain)


def _table(header: Sequence[object], rows: Iterable[Sequence[str]], style: str = "") -> str:
    """`rows` hold markup."""
    head = "".join(f"<th>{_text(cell)}</th>" for cell in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return (
        f'<div class="table {style}"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
    )


def _notes(heading: str, lines: Sequence[str], style: str = "") -> str:
    items = "".join(f"<li>{_text(line)}</li>" for line in lines[:_LISTED])
    if len(lines) > _LISTED:
        items += f"<li>and {len(lines) - _LISTED:,} more</li>"
    return f'<div class="notes {style}"><h3>{heading}</h3><ul>{items}</ul></div>' if lines else ""


def _section(name: str, anchor: str, report: AuditReport, tokenizer: Any, limit: int) -> str:
    by_position: dict[int, list[Finding]] = defaultdict(list)
    for finding in report.findings:
        by_position[finding.trajectory].append(finding)
    samples = report.trajectories
    order = sorted(range(len(samples)), key=lambda i: (i not in by_position, not samples[i].resumes))
    shown = order[:limit]
    errors = np.concatenate([np.empty(0), *report.errors])
    errors = errors[~np.isnan(errors)]
    figures = {
        "trajectories": f"{len(samples):,}",
        "with findings": f"{len(by_position):,}",
        "tokens checked": f"{len(errors):,}",
        "largest error": f"{report.max_error:.2g}".replace("inf", "∞"),
        "mean error": f"{report.mean_error:.2g}",
    }
    parts = [
        f"<h2>{_text(name or 'Result')} {_badge(report.verdict)}</h2>",
        '<div class="figures">',
        *(f"<div><b>{value}</b>{label}</div>" for label, value in figures.items()),
        "</div>",
        _notes("Inconclusive", report.inconclusive, "inconclusive"),
        _notes("Not checked", [f"{count:,} tokens: {reason}" for reason, count in report.unchecked.items()]),
        _findings(report.findings, anchor, set(shown)),
        f'<div class="pair"><div><h3>Lengths and finish reasons</h3>{_signs(report)}</div>',
        f"<div><h3>Tokens by logprob error, in nats</h3>{plots.histogram(errors)}</div></div>",
    ]
    if shown:
        parts.append(f"<h3>Trajectories</h3>{_legend([samples[i] for i in shown])}")
    if len(shown) < len(samples):
        parts.append(
            f'<p class="muted">Showing {len(shown):,} of {len(samples):,}: those with findings first, '
            "then those that were resumed.</p>"
        )
    parts += [
        _card(anchor, i, samples[i], report.errors[i], by_position.get(i, []), tokenizer) for i in shown
    ]
    return f'<section id="{anchor}">{"".join(parts)}</section>'


def _findings(findings: Sequence[Finding], anchor: str, shown: set[int]) -> str:
    if not findings:
        return ""
    rows = (
        [
            f'<a href="#{anchor}-{f.trajectory}">{f.trajectory}</a>'
            if f.trajectory in shown
            else str(f.trajectory),
            _text(f.place),
            f"<b>{_text(f.kind)}</b>",
            _text(f.level),
            _text(f.detail),
        ]
        for f in findings[:_LISTED]
    )
    rest = f'<p class="muted">The first {_LISTED} of {len(findings):,}. The JSON report has them all.</p>'
    listing = _table(["Trajectory", "First bad token", "Kind", "Level", "Evidence"], rows, "findings")
    return f"<h3>Findings</h3>{listing}{rest if len(findings) > _LISTED else ''}"


def _signs(report: AuditReport) -> str:
    controlled = any(sign.p_value is not None for sign in report.signs)
    rows = []
    for sign in report.signs:
        row = [_text(sign.name), f"{sign.count:,}"]
        if controlled:
            flag = ' <span class="badge fail">beyond chance</span>' if sign.flagged else ""
            row += [f"{sign.control_count:,} of {sign.control_total:,}", f"{sign.p_value:.2g}{flag}"]
        rows.append(row)
    return _table(["Outputs", "This run", *(["Control", "p"] if controlled else [])], rows, "numbers")


def _legend(samples: Sequence[Trajectory]) -> str:
    classes = {v: plots.version_class(s, i) for s in samples for i, v in enumerate(s.versions)}
    versions = sorted(version for version, style in classes.items() if style != "env")
    chips = [f'<span class="{classes[version]}">version {version}</span>' for version in islice(versions, 6)]
    if len(versions) > 6:
        chips.append("colours repeat every six versions")
    if "env" in classes.values():
        chips.append('<span class="env">environment</span>')
    chips += ['<span><i class="resume"></i> resume</span>', '<span class="bad">first bad token</span>']
    return f'<p class="legend">{"".join(chips)}</p>'


def _card(
    anchor: str,
    position: int,
    sample: Trajectory,
    errors: np.ndarray,
    findings: list[Finding],
    tokenizer: Any,
) -> str:
    marks = {finding.index for finding in findings}
    versions = [
        _text(version) for version in dict.fromkeys(sample.versions) if version != ENVIRONMENT_VERSION
    ]
    if len(versions) > 6:
        versions[3:-2] = ["…"]
    facts = [
        f"prompt {_text(sample.prompt_index)}, sample {_text(sample.sample_index)}",
        f"{len(sample.token_ids):,} tokens",
        *([f"version {' → '.join(versions)}"] if versions else []),
        _text(sample.finish_reason),
        *(["stale KV"] if sample.stale_kv else []),
    ]
    parts = [f'<header><b>Trajectory {position}</b> <span class="muted">{" · ".join(facts)}</span></header>']
    parts += [
        f'<p class="finding"><b>{_text(f.kind)}</b> [{_text(f.level)}], '
        f"{_text(f.place)}: {_text(f.detail)}</p>"
        for f in findings
    ]
    if sample.error and all(finding.detail != sample.error for finding in findings):
        parts.append(f'<p class="muted">{_text(sample.error[:1000])}</p>')
    prompt = "".join(pieces(sample.prompt_ids[-_SHOWN_PROMPT:], tokenizer))
    cut = "… " if len(sample.prompt_ids) > _SHOWN_PROMPT else ""
    tokens = _tokens(sample, errors, marks, tokenizer)
    parts.append(f'<div class="tokens"><span class="muted">{cut}{_text(prompt)}</span>{tokens}</div>')
    if not np.isnan(errors).all():
        parts.append(plots.trace(sample, errors, marks))
    return (
        f'<article id="{anchor}-{position}" class="{"faulty" if findings else ""}">{"".join(parts)}</article>'
    )


def _tokens(sample: Trajectory, errors: np.ndarray, marks: set[int], tokenizer: Any) -> str:
    """A long output is cut to the part around its finding, or else around its first resume."""
    count, resumes = len(sample.token_ids), {resume.index: resume for resume in sample.resumes}
    start = max(0, min(min(marks or resumes, default=0) - _SHOWN_TOKENS // 2, count - _SHOWN_TOKENS))
    end = min(count, start + _SHOWN_TOKENS)
    parts = [f'<span class="gap">{start:,} earlier tokens</span>'] if start else []
    for at, piece in enumerate(pieces(sample.token_ids[start:end], tokenizer), start):
        if resume := resumes.get(at):
            hint = f"{resume.cause}, KV {'recomputed' if resume.recomputed else 'kept'}"
            parts.append(f'<i class="resume" title="{_text(hint)}"></i>')
        version, logprob = (c[at] if at < len(c) else None for c in (sample.versions, sample.logprobs))
        error = "not checked" if np.isnan(errors[at]) else f"error {errors[at]:.2g}"
        shown = f"{logprob:.4f}" if isinstance(logprob, float) else logprob
        hint = f"token {at}: id {sample.token_ids[at]}, version {version}, logprob {shown}, {error}"
        style = plots.version_class(sample, at) + (" bad" if at in marks else "")
        visible = piece.replace("\n", "↵\n") or ("∅" if at in marks else "")
        parts.append(f'<span class="{style}" title="{_text(hint)}">{_text(visible)}</span>')
    if end < count:
        parts.append(f'<span class="gap">{count - end:,} more tokens</span>')
    elif marks and max(marks) >= count:
        parts.append('<span class="bad">missing</span>')
    return "".join(parts)

"""The token-alignment checker and its reports. It never imports vLLM."""

from rollout.alignment.checker import audit
from rollout.alignment.html import render_html
from rollout.alignment.replay import Tail, compare, replay_tails, tail_of
from rollout.alignment.report import AuditReport, Finding
from rollout.alignment.signs import Sign, fleet_signs
from rollout.alignment.text import version_text
from rollout.alignment.whole_run import RunTest
from rollout.common.text import harmless

__all__ = [
    "AuditReport",
    "Finding",
    "RunTest",
    "Sign",
    "Tail",
    "audit",
    "compare",
    "fleet_signs",
    "harmless",
    "render_html",
    "replay_tails",
    "tail_of",
    "version_text",
]

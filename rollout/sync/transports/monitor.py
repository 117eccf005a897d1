"""What the receivers report through the sender's store, and whom to blame when a push stalls.

A stuck broadcast holds up healthy ranks too, so progress alone does not show the culprit. Receivers
therefore also send heartbeats while they have work.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from rollout.errors import SENDER

GO, VERDICT = "go", "verdict"
"""Keys in the store. `GO` is set once all ranks have connected.
`VERDICT` holds the first failure's (cause, phase, peer)."""

BEAT_S = 0.02
SILENT_S = 1.0
"""A rank that has sent no heartbeat for this long is dead or frozen."""


def report_key(rank: int) -> str:
    return f"report/{rank}"


class PeerReport(NamedTuple):
    """A receiver's heartbeat count and progress, which it writes to the sender's store."""

    beat: int = 0
    posted: int = 0
    """Broadcasts that this rank has posted since it joined, the warm-up included."""
    done: int = 0
    """Those of them that it has received and verified."""
    left: bool = False
    uuid: str | None = None

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, raw: bytes) -> PeerReport:
        return cls(*json.loads(raw))


class PeerMonitor:
    """Keeps each receiver's latest report for the sender, and names the rank that stalls a push."""

    def __init__(self, peers: Sequence[str]) -> None:
        self.peers = list(peers)
        self.reports = [PeerReport()] * len(peers)
        self._heard = [float("-inf")] * len(peers)

    def update(self, reports: Sequence[PeerReport], now: float) -> None:
        for index, (old, new) in enumerate(zip(self.reports, reports, strict=True)):
            if new.beat != old.beat:
                self._heard[index] = now
        self.reports = list(reports)

    def blame(self, goal: int, now: float) -> tuple[str, str]:
        """Return who keeps the group from finishing `goal` broadcasts, and how."""
        behind = [i for i, report in enumerate(self.reports) if report.done < goal]
        reports = self.reports
        for how, suspects in (
            ("it never joined", [i for i in behind if not reports[i].beat]),
            ("it stopped answering", [i for i in behind if self._silent(i, now)]),
            ("it left the group", [i for i in behind if reports[i].left]),
        ):
            if suspects:
                return ", ".join(self.peers[i] for i in suspects), how
        if not behind:
            return SENDER, "its own broadcast did not end"
        last = min(behind, key=lambda i: (reports[i].posted, reports[i].done))
        return self.peers[last], "it fell behind"

    def _silent(self, index: int, now: float) -> bool:
        return not self.reports[index].left and now - self._heard[index] >= SILENT_S

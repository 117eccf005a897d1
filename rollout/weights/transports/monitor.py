"""What the ranks of one group say through the store, and whom to blame when a push stalls.

A stuck exchange holds up healthy ranks too, so progress alone does not show the culprit. Ranks therefore also
send heartbeats while they have work.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

from rollout.errors import SyncError

GO, VERDICT, SYMPTOM = "go", "verdict", "symptom"
"""Keys of a group. `GO` is set once all its ranks have called. `VERDICT` holds the failure that ended it, and
`SYMPTOM` the first error that any rank had from the backend."""

CHECK_S = 0.02
"""Between two looks at a deadline."""
SILENT_S = 1.0
"""A rank that has sent no heartbeat for this long is dead or frozen."""
CONNECT_SILENT_S = 10.0
"""An engine does not decode while it connects by NCCL. So it gives up when a peer has been silent for this long."""


def beat_s(timeout_s: float) -> float:
    """The time between heartbeats. One thread of the trainer answers those of every rank in the fleet."""
    return min(SILENT_S / 5, timeout_s / 10)


def report_key(rank: int) -> str:
    return f"report/{rank}"


def order_key(number: int, rank: int) -> str:
    """An empty order ends the group."""
    return f"order/{number}/{rank}"


def sums_key(rank: int) -> str:
    return f"sums/{rank}"


def encode_failure(failure: SyncError) -> bytes:
    return msgspec.msgpack.encode([failure.cause, failure.phase, failure.peer])


def decode_failure(raw: bytes) -> SyncError:
    return SyncError(*msgspec.msgpack.decode(raw))


class TransferHeader(msgspec.Struct, frozen=True):
    """Tells one receiver what is about to arrive."""

    key: str
    """Names the push."""
    kind: Literal["staged", "direct", "delta"]
    schedule: str
    """Where the store has this receiver's schedule. Another schedule always has another name."""
    sizes: list[list[int]] = []
    """For a delta, the bytes that each sender has in each round."""
    base: int = 0
    """For a delta, the digest of the share that it applies to."""


class PeerReport(NamedTuple):
    """A rank's heartbeat count and progress."""

    beat: int = 0
    posted: int = 0
    """Exchanges that this rank has posted since it joined, the warm-up included."""
    done: int = 0
    """Those of them that it has finished with."""
    left: bool = False

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, raw: bytes | None) -> PeerReport:
        """None stands for a rank that has not reported yet."""
        return cls() if raw is None else cls(*msgspec.msgpack.decode(raw))


class PeerMonitor:
    """Keeps each rank's latest report, and names the rank that stalls a push."""

    def __init__(self, peers: Sequence[str]) -> None:
        self.peers = list(peers)
        self.reports = [PeerReport()] * len(peers)
        self._heard = [float("-inf")] * len(peers)

    def update(self, reports: Sequence[PeerReport], now: float) -> None:
        for index, (old, new) in enumerate(zip(self.reports, reports, strict=True)):
            if new.beat != old.beat:
                self._heard[index] = now
        self.reports = list(reports)

    def blame(self, goal: int, now: float, first_to_fail: str | None = None) -> tuple[str, str]:
        """Return who keeps the group from finishing `goal` exchanges, and how."""
        reports = self.reports
        behind = [i for i, report in enumerate(reports) if report.done < goal] or range(len(reports))
        for how, suspects in (
            ("it never joined", [i for i in behind if not reports[i].beat]),
            ("it stopped answering", [i for i in behind if self.silent(i, now)]),
            ("it left the group", [i for i in behind if reports[i].left]),
            (
                "its end of the group failed",
                [i for i, peer in enumerate(self.peers) if peer == first_to_fail],
            ),
        ):
            if suspects:
                return ", ".join(self.peers[i] for i in suspects), how
        # A tie goes to a receiver, since a sender cannot finish before it has posted.
        last = min(reversed(behind), key=lambda i: (reports[i].posted, reports[i].done))
        return self.peers[last], "it fell behind"

    def silent(self, index: int, now: float, for_s: float = SILENT_S) -> bool:
        return not self.reports[index].left and now - self._heard[index] >= for_s

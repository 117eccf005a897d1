"""Tells a prompt that fails by itself from an outage, in which every prompt would. Pure.

A failed group is held until that is known. If a group that started after the failure succeeds, there was no outage.
If many fail in a row, the stream starts no more, and waits for those that run: failures are quick and successes slow,
so the first groups to end say little. If none of those succeeds either, it is an outage.
"""

from __future__ import annotations

from dataclasses import dataclass

MOST_IN_A_ROW = 8


@dataclass
class GroupFailure:
    """Why a group gave no result, and what is to become of its prompt."""

    cause: str
    by_service: bool
    """As far as is known, neither its row nor its agent is to blame."""
    was_retried: bool
    retry: bool
    """Its prompt is to be sampled again. If not, it is handed out as an error group."""
    started_before: int
    """How many groups the stream had started when it failed."""


class FailedGroups:
    """The failed groups that a stream holds, by their positions."""

    def __init__(self) -> None:
        self.held: dict[int, GroupFailure] = {}
        self._in_a_row: list[GroupFailure] = []

    @property
    def too_many(self) -> bool:
        """Whether the stream must start no group."""
        return len(self._in_a_row) >= MOST_IN_A_ROW

    def add(self, position: int, failure: GroupFailure) -> None:
        self.held[position] = failure
        if failure.was_retried:  # retries start together, so bad rows would fail in a row
            return
        self._in_a_row.append(failure)
        if self.too_many:
            for each in self._in_a_row[-MOST_IN_A_ROW:]:
                each.retry = True

    def succeeded(self, number: int) -> dict[int, GroupFailure]:
        """The stream's `number`th group, from 0, gave a result. Returns the failures that need be held no longer."""
        self._in_a_row = []
        return self._take([at for at, each in self.held.items() if each.started_before <= number])

    def is_outage(self, source_ended: bool) -> bool:
        """Ask when no group runs. A source's last groups may well be those whose agents hang."""
        return self.too_many and (not source_ended or self._in_a_row[-1].by_service)

    def report_outage(self) -> str:
        """Have every held prompt sampled again, and return the message for the caller."""
        self._in_a_row = []
        for each in self.held.values():
            each.retry = True
        cause = next(reversed(self.held.values())).cause
        return f"{len(self.held)} groups failed, and their prompts stay pending; the last cause: {cause}"

    def take_retries(self) -> dict[int, GroupFailure]:
        """At the source's end, where no other group can show whether they would succeed."""
        self._in_a_row = []
        return self._take([at for at, each in self.held.items() if each.retry])

    def take_last(self, service_works: bool, rows: int) -> dict[int, GroupFailure]:
        """At the end of a source of `rows`: all that are held, or none if they amount to an outage."""
        count = len(self.held)
        are_few = count < MOST_IN_A_ROW or count <= rows / 2
        return self._take(list(self.held)) if count == 1 or (service_works and are_few) else {}

    def _take(self, positions: list[int]) -> dict[int, GroupFailure]:
        return {position: self.held.pop(position) for position in positions}

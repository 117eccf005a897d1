"""What the controller knows and must not forget. Pure, and stored after every change.

The invariant: an engine is `serving` only if it has reported valid weights of the committed version, or of
the one before while a commit is on its way to it. Nothing else leads out of `starting` or `restoring`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rollout.protocol.messages import (
    UNSYNCED,
    AdapterVersion,
    ClientProcess,
    Committed,
    EngineInfo,
    Pause,
    SyncOutcome,
    Versions,
)
from rollout.types import EngineState

_RESTART_WINDOW_S = 3600.0
_FIRST_BACK_OFF_S, _LONGEST_BACK_OFF_S = 2.0, 30.0
_REMEMBERED_PUSHES = 1024
BASE = ""
"""The base model, as the target of a sync. Any other target is an adapter's name."""


@dataclass
class EngineRecord:
    """One engine, as the controller knows it."""

    id: str
    state: EngineState = "starting"
    version: int = 0
    info: EngineInfo | None = None
    waiting_since: float | None = None
    """Since when it has waited for a sync, because neither a peer nor the kept copy could restore it."""
    why_lost: str = "it left the fleet"
    has_served: bool = False
    restarted_at: float | None = None
    """When it was launched, if it replaces another."""

    @classmethod
    def numbered(cls, number: int) -> EngineRecord:
        return cls(f"engine-{number}")

    @property
    def uuids(self) -> list[str | None]:
        """The GPU of each rank, once it has started."""
        return self.info.uuids if self.info else []


@dataclass(frozen=True)
class Bridge:
    """The one bridge that may sync a target, and its process until it is closed. That may have died since."""

    id: str
    trainer: ClientProcess | None = None


@dataclass
class FleetState:
    """The engines, the committed version and the rules for replacing an engine."""

    target: int
    max_restarts: int
    outage_timeout_s: float = float("inf")
    members: dict[str, EngineRecord] = field(default_factory=dict)
    committed: Committed = field(default_factory=Committed)
    outcome: SyncOutcome = field(default_factory=SyncOutcome)
    """Of the committed push, for a bridge whose call was cut off by the controller's death."""
    pause: Pause = field(default_factory=Pause)
    bridges: dict[str, Bridge] = field(default_factory=dict)
    """By target."""
    incarnation: int = 0
    """Numbers the controller's processes."""
    launched: int = 0
    """Numbers the engines. An id is never used twice."""
    owed: int = 0
    """Engines lost and not yet replaced."""
    restarts: int = 0
    recent_restarts: list[float] = field(default_factory=list)
    failed_starts: int = 0
    """How many engines in a row were lost before they served. The cause is then likely outside them."""
    next_start: float = 0.0
    """While starts fail, the time before which no replacement is tried."""
    last_failure: str | None = None
    was_ready: bool = False
    unserved_since: float | None = None
    """When the last serving engine was lost, if none has served since."""
    wake_failed_since: float | None = None
    """Since when the engines have found no memory to wake in, after their sleep's holder died."""
    kv_cache_bytes: int | None = None
    """The size of the first engine's KV cache, on each of its ranks."""
    fingerprint: str | None = None
    """Of the checkpoint, if it is a folder and the controller has all that an engine needs to start without it."""
    pins: tuple[str, ...] = ()
    """The `pin_version` blocks that are open."""
    adapters: dict[str, AdapterVersion] = field(default_factory=dict)
    adapter_pushes: list[tuple[int, str]] = field(default_factory=list)
    """The version and the name of the latest, by which streams count staleness."""
    removed: int = 0
    """As in `Versions`."""
    steps: list[tuple[int, int | None]] = field(default_factory=list)
    """The version and the trainer's label of the base's latest pushes."""

    @property
    def versions(self) -> Versions:
        adapters = {name: push.version for name, push in self.adapters.items()}
        pushes: list[Committed | AdapterVersion] = [self.committed, *self.adapters.values()]
        steps = {push.version: push.step for push in pushes if push.step is not None}
        return Versions(self.committed.version, adapters, removed=self.removed, steps=steps)

    @property
    def version(self) -> int:
        """That of the last push, whether of the base or of an adapter."""
        return self.versions.latest

    @property
    def step(self) -> int | None:
        """The trainer's label for that push."""
        versions = self.versions
        return versions.steps.get(max([versions.base, *versions.adapters.values()]))

    def step_of(self, version: int) -> int | None:
        """The trainer's label for the base that a version has, if it gave one and that is remembered."""
        return next((step for pushed, step in reversed(self.steps) if pushed <= version), None)

    @property
    def kept_parts(self) -> dict[str, int]:
        """The number of files of each committed push's kept copy, by the push's key."""
        adapters = {push.key: 1 for push in self.adapters.values()}
        return adapters | {self.committed.kept_key: len(self.committed.paths), UNSYNCED: 1}

    def version_of(self, member: EngineRecord) -> int:
        """The latest version at which the base was the one that an engine has."""
        return self.version if member.version == self.committed.version else member.version

    def staying(self) -> list[EngineRecord]:
        return [member for member in self.members.values() if member.state != "draining"]

    def is_up_to_date(self, member: EngineRecord) -> bool:
        """Whether it serves the committed version."""
        return (
            member.id in self.members
            and member.state == "serving"
            and member.version == self.committed.version
        )

    def launch(self, now: float) -> EngineRecord | None:
        """A new member, if the fleet is short of one and, for a replacement, the back-off and the cap allow."""
        missing = self.target - len(self.staying())
        self.owed = min(self.owed, max(missing, 0))
        if missing <= 0 or (self.owed and not self.was_ready):
            return None
        member = EngineRecord.numbered(self.launched)
        if missing == self.owed:
            if self._capped(now) or now < self.next_start:
                return None
            self.owed -= 1
            self.restarts += 1
            self.recent_restarts.append(now)
            member.restarted_at = now
            self._back_off(now)
        self.launched += 1
        self.members[member.id] = member
        return member

    def _back_off(self, now: float) -> None:
        """While starts fail, the whole fleet tries one at a time, at growing intervals."""
        if self.failed_starts:
            doubled = _FIRST_BACK_OFF_S * 2 ** min(self.failed_starts - 1, 16)
            self.next_start = now + min(doubled, _LONGEST_BACK_OFF_S)

    def _capped(self, now: float) -> bool:
        self.recent_restarts = [at for at in self.recent_restarts if now - at < _RESTART_WINDOW_S]
        return len(self.recent_restarts) >= self.max_restarts

    def restored(self, member: EngineRecord, weights_valid: bool, now: float) -> None:
        """Record an engine's answer to a restore or a commit."""
        if weights_valid:
            member.version, member.waiting_since = self.committed.version, None
            self.unserved_since = None
            if not member.has_served:
                member.has_served, self.failed_starts, self.next_start = True, 0, 0.0
        elif member.waiting_since is None:
            member.waiting_since = now
        if member.state != "draining":
            member.state = "serving" if weights_valid else "restoring"
        self.was_ready |= self.ready

    def lose(self, member: EngineRecord, cause: str, now: float = 0.0) -> None:
        del self.members[member.id]
        member.why_lost = cause
        if member.state != "draining":
            self.owed += 1
            self.last_failure = f"{member.id}: {cause}"
            if not member.has_served:  # the back-off limits these, so an outage does not spend the cap
                self.failed_starts += 1
                self._back_off(now)
                if member.restarted_at in self.recent_restarts:
                    self.recent_restarts.remove(member.restarted_at)
            if self.unserved_since is None and all(
                other.state != "serving" for other in self.members.values()
            ):
                self.unserved_since = now

    def scale(self, target: int, nodes: Mapping[str, str] | None = None) -> list[EngineRecord]:
        """Set the size, and return the members that must go.

        Those not serving go first. Then, if `nodes` says where each is, go those of the emptiest nodes, so that
        whole nodes come free. Otherwise the newest go.
        """
        self.target, self.owed, self.recent_restarts = target, 0, []
        self.failed_starts, self.next_start = 0, 0.0
        where = {member.id: (nodes or {}).get(member.id, "") for member in self.staying()}
        crowd, seniority = Counter(where.values()), list(where.values()).index

        def rank(member: EngineRecord) -> tuple[bool, int, int]:
            return member.state != "serving", -crowd[where[member.id]], seniority(where[member.id])

        leaving = sorted(self.staying(), key=rank)[target:]
        for member in leaving:
            member.state = "draining"
        return leaving

    def commit(self, committed: Committed) -> None:
        if committed.version <= self.committed.version:
            raise ValueError(f"version {committed.version} does not follow {self.committed.version}")
        self.committed, self.outcome = committed, SyncOutcome(kept=committed.paths)
        self.steps = [*self.steps, (committed.version, committed.step)][-_REMEMBERED_PUSHES:]

    def commit_adapter(self, push: AdapterVersion) -> None:
        """Like `commit`, it changes no container in place, so that it can be tried on a shallow copy."""
        self.adapters = self.adapters | {push.name: push}
        self.adapter_pushes = [*self.adapter_pushes, (push.version, push.name)][-_REMEMBERED_PUSHES:]

    def remove_adapter(self, name: str) -> None:
        self.removed = max(self.removed, self.adapters[name].version)
        self.adapters = {other: push for other, push in self.adapters.items() if other != name}
        # A trainer that pushes each step under a new name would otherwise leave a closed bridge here for each.
        self.bridges = {other: each for other, each in self.bridges.items() if other != name or each.trainer}

    def move_kept_copy(self, path: str, parts: int) -> None:
        self.committed = replace(self.committed, path=path, parts=parts)

    @property
    def ready(self) -> bool:
        return [member.state for member in self.members.values()] == ["serving"] * self.target

    def overdue(self, now: float, hold_timeout_s: float) -> list[EngineRecord]:
        since = [(member, member.waiting_since) for member in self.members.values()]
        return [member for member, at in since if at is not None and now - at > hold_timeout_s]

    def fatal(self, now: float, hold_timeout_s: float) -> str | None:
        """Why waiting cannot help a request, if that is so."""
        if self.owed and not self.was_ready:
            return f"could not start {self.last_failure}"
        staying = self.staying()
        if not staying and self.owed >= self.target and self._capped(now):
            cap = f"the cap of {self.max_restarts} restarts an hour is reached"
            return f"no engine is left, and {cap}; the last failure was {self.last_failure}"
        if (
            self.unserved_since is not None
            and not self.pause.sleep
            and now - self.unserved_since > self.outage_timeout_s
        ):
            outage = f"no engine has served for {self.outage_timeout_s:g} s"
            return f"{outage}; the last failure was {self.last_failure}"
        if self.wake_failed_since is not None and now - self.wake_failed_since > hold_timeout_s:
            return f"the process that put the engines to sleep has died, and they cannot wake: {self.last_failure}"
        if staying and len(self.overdue(now, hold_timeout_s)) >= len(staying):
            return (
                f"no engine holds version {self.committed.version} whole, there is no kept copy of it that loads, "
                f"and no sync came within {hold_timeout_s:g} s; the last failure was: {self.last_failure}"
            )
        return None

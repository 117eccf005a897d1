"""What the controller knows and must not forget. Pure, and stored after every change.

The invariant: an engine is `serving` only if it has reported valid weights of the committed version, or of
the one before while a commit is on its way to it. Nothing else leads out of `starting` or `restoring`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from rollout.protocol.messages import AdapterVersion, Committed, EngineInfo, Pause, SyncOutcome, Versions
from rollout.types import EngineState

_RESTART_WINDOW_S = 3600.0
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

    @classmethod
    def numbered(cls, number: int) -> EngineRecord:
        return cls(f"engine-{number}")

    @property
    def uuids(self) -> list[str | None]:
        """The GPU of each rank, once it has started."""
        return self.info.uuids if self.info else []


@dataclass(frozen=True)
class TrainerProcess:
    """The process that made a bridge: Ray's ids for it and its node, and how a user would find it."""

    worker_id: str
    node_id: str
    host: str
    pid: int


@dataclass(frozen=True)
class Bridge:
    """The one bridge that may sync a target, and its process until it is closed. That may have died since."""

    id: str
    trainer: TrainerProcess | None = None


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
    last_failure: str | None = None
    was_ready: bool = False
    unserved_since: float | None = None
    """When the last serving engine was lost, if none has served since."""
    kv_cache_bytes: int | None = None
    """The size of the first engine's KV cache, on each of its ranks."""
    pins: tuple[str, ...] = ()
    """The `pin_version` blocks that are open."""
    adapters: dict[str, AdapterVersion] = field(default_factory=dict)
    adapter_pushes: list[tuple[int, str]] = field(default_factory=list)
    """The version and the name of the latest, by which streams count staleness."""

    @property
    def versions(self) -> Versions:
        return Versions(self.committed.version, {name: push.version for name, push in self.adapters.items()})

    @property
    def version(self) -> int:
        """That of the last push, whether of the base or of an adapter."""
        return self.versions.latest

    @property
    def step(self) -> int | None:
        """The trainer's label for that push."""
        pushes: list[Committed | AdapterVersion] = [self.committed, *self.adapters.values()]
        return max(pushes, key=lambda push: push.version).step

    @property
    def kept_parts(self) -> dict[str, int]:
        """The number of files of each committed push's kept copy, by the push's key."""
        adapters = {push.key: 1 for push in self.adapters.values()}
        return adapters | {self.committed.key: len(self.committed.paths)}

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
        """A new member, if the fleet is short of one and, for a replacement, the cap on restarts allows."""
        missing = self.target - len(self.staying())
        self.owed = min(self.owed, max(missing, 0))
        if missing <= 0 or (self.owed and not self.was_ready):
            return None
        if missing == self.owed:
            if self._capped(now):
                return None
            self.owed -= 1
            self.restarts += 1
            self.recent_restarts.append(now)
        member = EngineRecord.numbered(self.launched)
        self.launched += 1
        self.members[member.id] = member
        return member

    def _capped(self, now: float) -> bool:
        self.recent_restarts = [at for at in self.recent_restarts if now - at < _RESTART_WINDOW_S]
        return len(self.recent_restarts) >= self.max_restarts

    def restored(self, member: EngineRecord, weights_valid: bool, now: float) -> None:
        """Record an engine's answer to a restore or a commit."""
        if weights_valid:
            member.version, member.waiting_since = self.committed.version, None
            self.unserved_since = None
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

    def commit_adapter(self, push: AdapterVersion) -> None:
        """Like `commit`, it changes no container in place, so that it can be tried on a shallow copy."""
        self.adapters = self.adapters | {push.name: push}
        self.adapter_pushes = [*self.adapter_pushes, (push.version, push.name)][-_REMEMBERED_PUSHES:]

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
        if staying and len(self.overdue(now, hold_timeout_s)) >= len(staying):
            return (
                f"no engine holds version {self.committed.version} whole, there is no kept copy of it that loads, "
                f"and no sync came within {hold_timeout_s:g} s; the last failure was: {self.last_failure}"
            )
        return None

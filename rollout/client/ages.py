"""How old a stream's groups are, in pushes that changed their own weights. Pure."""

from __future__ import annotations

from rollout.protocol.messages import Versions


class Ages:
    """A push of the base ages every sample, and a push of an adapter only that adapter's."""

    def __init__(self) -> None:
        self.now: Versions | None = None
        self.clock = 0
        """Advances as the stream's fastest-changing weights do. With no adapters it is the service's version."""
        self._pushes: dict[int, str] = {}
        self._in_use: set[str | None] = set()
        self._known: dict[tuple[str | None, int], int] = {}

    def observe(self, now: Versions, oldest: int) -> None:
        """No later question is about a version before `oldest`."""
        before, self.now = self.now, now
        if before is None:
            self.clock = now.latest
        elif now.latest != before.latest:
            self._pushes = {v: name for v, name in (*self._pushes.items(), *now.pushes) if v > oldest}
            self._known = {}
            self.clock += max(self.age(adapter, before.latest) for adapter in self._in_use or [None])

    def age(self, adapter: str | None, since: int) -> int:
        """The pushes after version `since` that changed the weights of `adapter`, or of the base alone."""
        assert self.now is not None
        self._in_use.add(adapter)
        if (key := (adapter, since)) not in self._known:
            others = sum(version > since and name != adapter for version, name in self._pushes.items())
            self._known[key] = self.now.latest - since - others if self.now.stamp(adapter) > since else 0
        return self._known[key]

"""Which version of its adapter each request was scheduled under. Pure.

An adapter changes between two steps, with frames in flight. So each step remembers the versions at its launch. They
stamp its tokens, and are held against those that the worker saw in its slots.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from scheduler_ext.protocol import ADAPTER

Versions = Mapping[str, tuple[int, str]]
"""The version and the digest of each adapter."""


class AdapterVersions:
    """The version of its adapter that each request was scheduled under.

    `launch` and `land` go with those of the frames.
    """

    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        """The adapter of each request that has one."""
        self.outdated: set[str] = set()
        """Requests whose KV is of an older version, and must be computed again before their next step."""
        self._current: Versions = {}
        self._flights: deque[Versions] = deque()
        self._told: dict[str, int] = {}

    def switch(self, name: str, version: int, digest: str) -> None:
        self._current = {**self._current, name: (version, digest)}

    def version_for(self, request_id: str) -> int:
        """Under which the request's next step will run. It is 0 without an adapter."""
        return self._current[self.names[request_id]][0] if request_id in self.names else 0

    def launch(self) -> None:
        self._flights.append(self._current)

    def land(self) -> Versions:
        return self._flights.popleft()

    def mismatches(
        self, due: Versions, request_ids: Sequence[str], seen: Sequence[int], live: Container[str]
    ) -> Iterator[tuple[str, str]]:
        """Each live request that the worker ran with another adapter than it was scheduled under, and how."""
        for request_id, version in zip(request_ids, seen, strict=True):
            right = due[self.names[request_id]][0] if request_id in self.names else 0
            if version != right and request_id in live:
                yield request_id, f"the model ran with {_describe(version)}, in place of {_describe(right)}"

    def annotate(self, outputs: Iterable[Any], due: Versions) -> None:
        """Put a note on each request's first tokens under a version."""
        for output in outputs:
            name = self.names.get(request_id := output.request_id)
            if name is not None and output.new_token_ids and self._told.get(request_id) != due[name][0]:
                self._told[request_id] = due[name][0]
                output.kv_transfer_params = (output.kv_transfer_params or {}) | {ADAPTER: due[name]}

    def forget(self, request_id: str) -> None:
        self.names.pop(request_id, None)
        self._told.pop(request_id, None)


def _describe(version: int) -> str:
    return f"the adapter of version {version}" if version else "no adapter"

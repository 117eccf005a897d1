"""A stand-in for the group's store, which the first trainer rank hosts."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from benchmarks.wire.clock import Clock, Event, Process
from benchmarks.wire.rates import Rates


class Store:
    """torch's `TCPStore` and `PrefixStore`."""

    def __init__(self, clock: Clock, rates: Rates, host: Process) -> None:
        self._clock, self._rates, self._host, self.prefix = clock, rates, host, ""
        self._values: dict[str, bytes] = {}
        self._written: defaultdict[str, Event] = defaultdict(lambda: Event(clock))

    @staticmethod
    def within(prefix: str, store: Store) -> Store:
        inner = store.clone()
        inner.prefix += f"{prefix}/"
        return inner

    def clone(self) -> Store:
        twin = object.__new__(Store)
        vars(twin).update(vars(self))
        return twin

    def multi_set(self, keys: list[str], values: list[Any]) -> None:
        self._request(sum(map(len, values)))
        for key, value in zip(keys, values, strict=True):
            self._values[self.prefix + key] = value.encode() if isinstance(value, str) else value
            self._written[self.prefix + key].set()

    def multi_get(self, keys: list[str]) -> list[bytes]:
        self.wait(keys)
        self._request(sum(map(len, values := [self._values[self.prefix + key] for key in keys])))
        return values

    def wait(self, keys: list[str], _: Any = None) -> None:
        for key in keys:
            if self.prefix + key not in self._values:
                self._written[self.prefix + key].wait()

    def set(self, key: str, value: Any) -> None:
        self.multi_set([key], [value])

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def compare_set(self, key: str, expected: str, value: str) -> bytes:
        if self.get(key) == expected.encode():
            self.set(key, value)
        return self.get(key)

    def delete_key(self, key: str) -> None:
        self._request(0)

    def _request(self, nbytes: int) -> None:
        self._clock.sleep(self._rates.store_s + nbytes / self._rates.objects)
        if self._host.frozen:
            Event(self._clock).wait()

"""The engine core's caches: salting the prefix cache after a sync, and sharing images among requests."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import xxhash

_MARK = "\0rollout-kv-"


class _PrivateHasher(NamedTuple):
    """Gives a request's blocks hashes that no other request arrives at."""

    stock: Callable[[Any], list[bytes]]
    seed: int

    def __call__(self, request: Any) -> list[bytes]:
        return [xxhash.xxh3_128_digest(each, self.seed) for each in self.stock(request)]


def has_stale_kv(request: Any) -> bool:
    return isinstance(request._block_hasher, _PrivateHasher)


class CacheSalt:
    """Adds a suffix to each admitted request's `cache_salt`. `retire` changes the suffix.

    A block's hash chains from its request's salt. A request takes the current salt each time it is
    admitted, and keeps it while it runs. So after `retire`, nothing admitted can find an older block, nor
    one that an older request fills later, and those admitted together still share prefixes.

    A block that is filled on top of older KV gets a private hash. So a block that two requests can both find was
    computed by one version alone, and a run's next turn finds exactly the KV that its last turn had.
    """

    def __init__(self) -> None:
        self._suffix = ""
        self._retired = 0
        self._empty = True
        self._seeds = itertools.count(1)

    def cleared(self) -> None:
        """Drop the suffix. Call it when the cache is empty and no request runs, so unsalted hashes are safe."""
        self._suffix, self._empty = "", True

    def retire(self) -> None:
        if not self._empty:
            self._retired += 1
            self._suffix = f"{_MARK}{self._retired}"

    def admit(self, request: Any, adapter_version: int = 0) -> None:
        """vLLM tells adapters apart by name alone, so their versions go into the salt too."""
        self._empty = False
        salt = (request.cache_salt or "").partition(_MARK)[0] + self._suffix
        salt += f"{_MARK}@{adapter_version}" if adapter_version else ""
        if salt != (request.cache_salt or ""):
            if has_stale_kv(request):
                request._block_hasher = request._block_hasher.stock
            request.cache_salt = salt or None
            request.block_hashes.clear()
            request.update_block_hashes()

    def keep(self, request: Any, hashes: Sequence[bytes]) -> None:
        """The request goes on from the blocks with these hashes, under newer weights, until it is admitted anew."""
        stock = request._block_hasher.stock if has_stale_kv(request) else request._block_hasher
        request._block_hasher = _PrivateHasher(stock or (lambda _: []), next(self._seeds))
        request.cache_salt = (request.cache_salt or "").partition(_MARK)[0] + f"{_MARK}private"
        request.block_hashes[:] = hashes
        request.update_block_hashes()


class SharedPixels:
    """One copy of each image's tensors, for all the requests that have it.

    Each sample arrives with its own copy, of tens of megabytes, and keeps it in case it is recomputed.
    """

    def __init__(self) -> None:
        self._items = WeakValueDictionary[str, Any]()

    def share(self, request: Any) -> None:
        for feature in request.mm_features or ():
            if feature.data is not None:
                feature.data = self._items.setdefault(feature.identifier, feature.data)

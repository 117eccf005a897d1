"""The engine core's caches: salting the prefix cache after a sync, and sharing images among requests."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

_MARK = "\0rollout-kv-"


class CacheSalt:
    """Adds a suffix to each admitted request's `cache_salt`. `retire` changes the suffix.

    A block's hash chains from its request's salt. A request takes the current salt each time it is
    admitted, and keeps it while it runs. So after `retire`, nothing admitted can find an older block, nor
    one that an older request fills later, and those admitted together still share prefixes.
    """

    def __init__(self) -> None:
        self._suffix = ""
        self._retired = 0
        self._empty = True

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
            request.cache_salt = salt or None
            request.block_hashes.clear()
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

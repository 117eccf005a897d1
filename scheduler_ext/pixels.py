"""Keeps one copy of each image's tensors in the engine core, however many requests have it."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary


class SharedPixels:
    """Each sample arrives with its own copy, of tens of megabytes, and keeps it in case it is recomputed."""

    def __init__(self) -> None:
        self._items = WeakValueDictionary[str, Any]()

    def share(self, request: Any) -> None:
        for feature in request.mm_features or ():
            if feature.data is not None:
                feature.data = self._items.setdefault(feature.identifier, feature.data)

"""Sleep for a CPU worker. What a GPU would give up is filled with NaN, so that anything that uses it shows."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

_NAN = 0xFF
"""As each byte of a number, in every floating-point format."""


def _storages(tensors: Iterable[Tensor]) -> list[Tensor]:
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    return [torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages.values()]


class Sleep:
    """Like vLLM's allocator, it keeps a copy of the weights and none of the KV cache, which comes back as zeros."""

    def __init__(self) -> None:
        self._weights: list[tuple[Tensor, Tensor]] = []
        self._caches: list[Tensor] = []

    def begin(self, weights: Iterable[Tensor], caches: Iterable[Tensor]) -> None:
        self._weights = self._weights or [(memory, memory.clone()) for memory in _storages(weights)]
        self._caches = _storages(caches)
        for memory in (*(memory for memory, _ in self._weights), *self._caches):
            memory.fill_(_NAN)

    def restore_weights(self) -> None:
        while self._weights:
            Tensor.copy_(*self._weights.pop())

    def restore_caches(self) -> None:
        while self._caches:
            self._caches.pop().zero_()

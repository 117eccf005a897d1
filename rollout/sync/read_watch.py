"""Notices whether a piece of code reads certain tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_leaves

_HARMLESS = {
    *(f"torch.Tensor.{name}.__get__" for name in ("shape", "ndim", "dtype", "device", "is_meta", "is_cuda")),
    *(f"torch.Tensor.{name}" for name in ("size", "stride", "dim", "numel", "element_size", "is_contiguous")),
}


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class ReadWatch(TorchFunctionMode):
    """Any use of a tensor in these storages counts as a read, unless it asks only for a shape, dtype or device.

    So taking a view or a pointer counts, which is how Triton and NumPy get at the values.
    """

    def __init__(self, storages: Collection[int]) -> None:
        super().__init__()
        self.reads: set[str] = set()
        self._storages = storages

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        watched = any(each.layout == torch.strided and address(each) in self._storages for each in tensors)
        if watched and (name := resolve_name(func) or str(func)) not in _HARMLESS:
            self.reads.add(name)
        return func(*args, **(kwargs or {}))

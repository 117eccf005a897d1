"""Counts what a call would cost on a GPU: a model's passes and tokens, and the reads that wait for the device."""

import contextlib
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode

_READS = {"cpu", "item", "tolist", "nonzero", "unique", "bincount", "__bool__", "__int__", "__float__"}


class _HostReads(TorchFunctionMode):
    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        is_masked = name in ("__getitem__", "__setitem__") and getattr(args[1], "dtype", None) == torch.bool
        self._counts["host_reads"] += name in _READS or is_masked
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def counting(model):
    """Yields the counts of `passes`, `tokens` and `host_reads`."""
    counts = Counter()
    hook = model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: counts.update(passes=1, tokens=ids[0].numel())
    )
    with hook, _HostReads(counts):
        yield counts

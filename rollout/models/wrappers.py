"""The wrappers that trainers put around a model: DDP, DataParallel, `torch.compile`, PEFT and checkpointing."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
"""These wrappers hold their model in `module`."""

_INNER_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.)+")


def unwrap(model: Any) -> Any:
    """Return the model inside any nesting of DDP, DataParallel, `torch.compile` and PEFT."""
    while True:
        if isinstance(model, DATA_PARALLEL):
            model = model.module
        elif hasattr(model, "_orig_mod"):
            model = model._orig_mod
        elif hasattr(model, "get_base_model") and model.get_base_model() is not model:
            model = model.get_base_model()  # PEFT's adapters are inside the base model, so they still apply
        else:
            return model


@functools.lru_cache(1 << 16)
def unwrapped_name(name: str) -> str:
    """Remove the parts that wrappers add to a tensor's name, such as `module.` and `_orig_mod.`."""
    return _OUTER_WRAPPERS.sub("", _INNER_WRAPPER.sub("", name))


class BaseLayers:
    """The places in a model at which PEFT or vLLM has put a LoRA layer around one of its own."""

    def __init__(self, model: nn.Module) -> None:
        self._places = [
            (parent._modules, name, child)
            for parent in model.modules()
            for name, child in parent._modules.items()
            if child is not None and "base_layer" in child._modules
        ]

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """For a while, the model has the modules and names that it had without them."""
        for modules, name, layer in reversed(self._places):  # they may be nested
            modules[name] = layer._modules["base_layer"]
        try:
            yield
        finally:
            for modules, name, layer in self._places:
                modules[name] = layer

"""The wrappers that trainers put around a model: DDP, DataParallel, `torch.compile`, PEFT and checkpointing."""

from __future__ import annotations

import functools
import re
from typing import Any

from torch import nn

DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
"""These wrappers hold their model in `module`."""

_INNER_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")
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

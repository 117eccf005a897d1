"""Tunes an engine's process as it starts, which is mostly imports and garbage collection."""

from __future__ import annotations

import gc
import multiprocessing
import os
import sys

START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
_THRESHOLDS = gc.get_threshold()


def begin() -> None:
    """Call as vLLM picks its platform, with most of its imports still ahead."""
    gc.set_threshold(200_000)  # imports make many objects and little garbage
    for library in ("b12x", "triton_kernels"):  # GPU kernels, which vLLM imports if it finds them
        sys.modules.setdefault(library, None)  # type: ignore[arg-type]
    if multiprocessing.current_process().name == "EngineCore":
        # A new core can fork its workers, as it does on a GPU outside Ray. That spares each its imports.
        os.environ[START_METHOD] = "fork"


def end() -> None:
    """Call once the imports are done. vLLM's several full collections then skip what they made."""
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)

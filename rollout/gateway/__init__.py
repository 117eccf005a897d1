"""An OpenAI-compatible endpoint in front of a service, whose sessions record the exact tokens."""

import gc

import torch
from vllm.model_executor.layers.quantization import get_quantization_config

from rollout.gateway.gateway import Gateway
from rollout.gateway.session import Session

__all__ = ["Gateway", "Session"]

# Each full collection would walk the million objects of vLLM's modules, and stall every agent for half a second.
# A frozen cycle is never freed, so this is left out once one could hold GPU memory.
if not torch.cuda.is_initialized():
    get_quantization_config("fp8")  # imports 700 more modules, which a model's config would ask for later
    gc.collect()
    gc.freeze()

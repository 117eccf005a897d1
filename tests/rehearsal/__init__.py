"""The GPU path, as far as it can run without a GPU: vLLM's CUDA platform and model classes, and Ray's placement.

Kernels, graph capture, memory sizing and NCCL are out of its reach. `tests/gpu` has those.
"""

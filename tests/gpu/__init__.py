"""Tests that need GPUs. Their bodies are in the `*cases.py` files, and run on the CPU too.

All but those of engines need only one GPU, torch with Triton, numpy, numba, msgspec, xxhash and pytest, and one needs
nccl4py. On a bare machine:

    python -m pytest --confcutdir tests/gpu tests/gpu
"""

import pytest

pytest.register_assert_rewrite("tests.gpu.cases", "tests.gpu.engine_cases", "tests.gpu.step_cases")

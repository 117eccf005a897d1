"""Tests that need GPUs. Their bodies are in `cases.py` and `engine_cases.py`, and run on the CPU too.

Those of the weight wire need one GPU, torch, numpy, numba, msgspec, xxhash and pytest. On a bare machine:

    python -m pytest --confcutdir tests/gpu tests/gpu
"""

import pytest

pytest.register_assert_rewrite("tests.gpu.cases", "tests.gpu.engine_cases")

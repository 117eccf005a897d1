"""Tests of the weight wire that need one GPU, torch, numpy, xxhash and pytest, and nothing else.

Their bodies are in `cases.py`, and run on the CPU too. On a bare machine:

    python -m pytest --confcutdir tests/gpu tests/gpu
"""

import pytest

pytest.register_assert_rewrite("tests.gpu.cases")

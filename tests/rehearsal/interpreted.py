"""The cases of `tests/gpu` for our Triton kernels. `test_kernels.py` runs them on CPU tensors, interpreted."""

import pytest

from rollout.sync import gpu_kernels, table
from tests.gpu import cases


@pytest.fixture(autouse=True)
def triton_kernels(monkeypatch):
    monkeypatch.setattr(table, "kernels_for", lambda _: gpu_kernels)
    monkeypatch.setattr(gpu_kernels, "PROGRAMS_FOR_A_PART", gpu_kernels.tl.constexpr(3))  # so that each loops


class TestTables(cases.TableCases):
    device = "cpu"


def test_the_warm_up_runs():
    table.warm_up(cases.torch.device("cpu"))

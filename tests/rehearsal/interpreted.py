"""The cases of `tests/gpu` for our Triton kernels. `test_kernels.py` runs them on CPU tensors, interpreted."""

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from rollout.weights import gpu_kernels, table
from scheduler_ext.worker import details, logsumexp
from tests.gpu import cases, step_cases


def unseen_logsumexp(*args):
    """The interpreter makes calls to torch of its own."""
    with _disable_current_modes():
        return logsumexp.logsumexp(*args)


@pytest.fixture(autouse=True)
def triton_kernels(monkeypatch):
    monkeypatch.setattr(table, "kernels_for", lambda _: gpu_kernels)
    monkeypatch.setattr(details, "_logsumexp", unseen_logsumexp)
    monkeypatch.setattr(gpu_kernels, "PROGRAMS_FOR_A_PART", gpu_kernels.tl.constexpr(3))  # so that each loops


class TestTables(cases.TableCases):
    device = "cpu"


class TestLogprobs(step_cases.LogprobCases):
    device = "cpu"

    def test_torch_is_never_given_whole_rows(self):
        logits = torch.randn(8, 1000)
        with step_cases.Calls() as calls:
            step_cases.read_step(logits, dict.fromkeys(range(8), (0.7, 0)), torch.zeros(8))
        assert [size for size in calls.sizes if size >= 1000] == [
            logits.numel()
        ]  # to pick the sampled tokens


def test_the_warm_up_runs():
    table.warm_up(torch.device("cpu"))

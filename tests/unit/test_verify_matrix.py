"""How a row's evidence becomes `rollout verify`'s verdict."""

from collections import Counter
from unittest import mock

import pytest
import torch

from rollout import ServiceConfig
from rollout.alignment import AuditReport
from rollout.checks.matrix import Case, CaseResult, Matrix
from rollout.checks.verify import _Runner


def row(case, **growth):
    return CaseResult(case, AuditReport([], []), 1.0, Counter(growth))


@pytest.mark.parametrize(
    ("growth", "verdict", "gaps"),
    [
        ({}, "inconclusive", ["the fault did not fire"]),
        ({"faults_fired": 1}, "inconclusive", ["the fault fired, and nothing caught it"]),
        ({"faults_fired": 1, "repairs": 1}, "fail", []),
    ],
)
def test_a_drill_never_passes(growth, verdict, gaps):
    drill = row(Case(fault="accepted-count-race"), **growth)
    assert (drill.verdict, drill.gaps) == (verdict, gaps)
    assert Matrix([row(Case())], []).ok and not Matrix([row(Case()), drill], []).ok


@pytest.mark.parametrize(("gpus", "device"), [([4, 5], "cuda:4"), ([], "cpu")])
def test_verify_pushes_only_from_a_gpu_that_is_the_trainers(monkeypatch, tiny_folder, gpus, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    client = mock.Mock(trainer_gpus=lambda: gpus)
    client._loop.service.launch.config = ServiceConfig(model=tiny_folder)
    assert _Runner(client, mock.Mock(), 32).device == device

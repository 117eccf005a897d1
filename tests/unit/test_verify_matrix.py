"""How a row's evidence becomes `rollout verify`'s verdict."""

from collections import Counter
from unittest import mock

import pytest
import torch

from rollout import ServiceConfig
from rollout.alignment import AuditReport
from rollout.checks.matrix import Case, CaseResult, Matrix, tight_config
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


@pytest.mark.parametrize(("device", "samples", "max_tokens"), [("cpu", 4, 48), ("cuda", 64, 320)])
def test_every_case_drafts_and_a_crowd_meets_every_count(device, samples, max_tokens):
    ranges = [[1, 2, 3], [3, 500, 1], [501, 1024, 0]]
    speculative = {"method": "suffix", "num_speculative_tokens_per_batch_size": ranges}
    config = ServiceConfig(model="m", speculative=speculative)
    tight, crowd = tight_config(config, device, Case(speculation=True), samples, max_tokens)
    fitted = tight.speculative.num_speculative_tokens_per_batch_size
    assert tight.speculative.method == "suffix" and fitted[0] == (1, samples, 3)
    assert [count for first, _, count in fitted if first <= crowd] == [3, 1, 0]

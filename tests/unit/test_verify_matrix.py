"""How a row's evidence becomes `rollout verify`'s verdict."""

from collections import Counter

import pytest

from rollout.alignment import AuditReport
from rollout.checks.matrix import Case, Matrix, Row


def row(case, **growth):
    return Row(case, AuditReport([], []), 1.0, Counter(growth))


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

"""How the benchmarks take turns, and judge a target."""

from benchmarks.common import interleave, ratio, targets
from benchmarks.recipe import scratch


def test_rivals_take_turns_to_go_first_and_the_first_round_is_thrown_away():
    calls = []
    results = interleave({name: lambda name=name: calls.append(name) or len(calls) for name in "ab"}, 2)
    assert "".join(calls) == "baabba"
    assert results == {"a": [3, 6], "b": [4, 5]}


def test_a_ratio_is_taken_round_by_round_and_judged_on_its_median():
    ours, theirs = [1, 20, 9], [2, 10, 10]
    result = {"speed": ratio(ours, theirs, at_least=0.95), "cost": {"own": ratio(ours, theirs, at_most=0.9)}}
    assert result["speed"] == {"median": 0.9, "min": 0.5, "max": 2, "at_least": 0.95, "met": False}
    assert list(targets(result, "x")) == [
        "MISSED x.speed: 0.9 (at least 0.95)",
        "met    x.cost.own: 0.9 (at most 0.9)",
    ]


def test_scratch_space_does_not_grow_with_the_model(monkeypatch):
    monkeypatch.setattr("benchmarks.recipe._SCRATCH_BYTES", 10)
    pieces = scratch([4, 4, 4, 12, 1], "cpu")
    assert [(piece.storage_offset(), len(piece)) for piece in pieces] == [
        (0, 4),
        (4, 4),
        (8, 4),
        (0, 12),
        (0, 1),
    ]

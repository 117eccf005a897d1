"""The chaos benchmark, in a short form."""

from benchmarks.chaos import Chaos


def test_every_sample_survives_each_kind_of_kill_under_continuous_syncs(rig):
    faults = [
        "engine and controller killed",
        "core killed",
        "trainer killed",
        "state damaged, controller killed",
    ]
    result = Chaos(rig.client, rig.weights, seed=0).run(samples=320, faults=faults)
    assert result["ok"], result
    assert result["syncs"] >= 4
    assert result["carried_on_in_mid_request"] and result["crossed_a_sync"]

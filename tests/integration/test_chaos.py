"""The chaos benchmark, in a short form."""

from benchmarks.chaos import VICTIMS, Chaos


def test_every_sample_survives_each_kind_of_kill_under_continuous_syncs(rig):
    result = Chaos(rig.client, rig.weights, seed=0).run(samples=320, kills=4)
    assert result["ok"], result
    assert set(result["kills"]) == set(VICTIMS) and result["syncs"] >= 4
    assert result["carried_on_in_mid_request"] and result["crossed_a_sync"]

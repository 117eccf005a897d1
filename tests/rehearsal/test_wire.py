"""NCCL syncs through the loops that production runs, on the virtual clock of `benchmarks.wire`.

No real time is charged, so the figures are the same on every machine.
"""

import pytest
import torch

from benchmarks.wire import measure, syncs
from benchmarks.wire.rates import Rates
from tests.rehearsal import on_wire

RATES = Rates()
ORDERED = {"engine_env": {"NCCL_LAUNCH_ORDER_IMPLICIT": 1}}


@pytest.mark.parametrize("staging", ["device", "host"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_staged_transfer_runs_at_the_speed_of_the_wire_beside_decoding(cuda, ranks, staging):
    sync = cuda(on_wire.run, on_wire.staged, ranks, sync={"staging": staging})
    assert sync["phases"]["transfer"] < 1.1 * sync["share_bytes"] / RATES.network + 5 * RATES.step_s
    assert sync["steps_kept"] > 0.8
    counts = sync["most_on_a_receiver"]
    assert counts["launches"] <= 4 * sync["rounds"] + 10 and counts["pageable_bytes"] < 1e5


def test_the_simulation_sees_a_window_that_is_too_narrow(cuda):
    sync = cuda(on_wire.run, on_wire.staged, window=2)
    assert sync["phases"]["transfer"] > sync["rounds"] * RATES.step_s


@pytest.mark.parametrize("ranks", [1, 2])
def test_decoding_goes_on_beside_a_frozen_trainer(cuda, ranks):
    seen = cuda(on_wire.run, on_wire.frozen_trainer, ranks)
    assert seen["steps_kept"] > 0.9 and not seen["engines_lost"]


def test_the_simulation_sees_decoding_wait_under_implicit_launch_order(cuda):
    assert cuda(on_wire.run, on_wire.staged, **ORDERED)["steps_kept"] < 0.7
    assert cuda(on_wire.run, on_wire.frozen_trainer, **ORDERED)["steps_kept"] < 0.8


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_engine_that_a_frozen_trainer_does_block_gives_the_transfer_up_before_it_is_replaced(cuda, ranks):
    blocked, later, freed = cuda(on_wire.run, on_wire.frozen_trainer_and_a_wait_for_the_device, ranks)
    assert blocked["steps_kept"] < 0.5 < 0.95 < later["steps_kept"]
    assert freed and (blocked["engines_lost"], later["engines_lost"]) == (0, 0)


@pytest.mark.parametrize(
    "script", [on_wire.frozen_engine, on_wire.frozen_engine_and_a_trainer_that_waits_for_its_device]
)
def test_a_frozen_engine_costs_no_engine_that_shares_its_stream_the_sync(cuda, script):
    assert cuda(on_wire.run, script, engines=9, sync={"timeout_s": 5}) == ("engine-0",)


def test_a_delta_of_experts_moves_only_what_changed(cuda):
    host = {"sync": {"staging": "host"}}
    ours, via_host = (
        cuda(on_wire.run, on_wire.delta, host_copy=host_copy, **host) for host_copy in (False, True)
    )
    share_bytes = cuda(on_wire.run, on_wire.staged, **host)["share_bytes"]
    assert ours["most_on_a_receiver"]["pinned_bytes"] < 0.07 * share_bytes and ours["silence_s"] < 0.1
    assert via_host["most_on_a_receiver"]["pinned_bytes"] > share_bytes and via_host["silence_s"] > 0.5
    for sync in (ours, via_host):
        assert sync["most_on_a_receiver"]["pageable_bytes"] < 1e5
        assert "host_pass_bytes" not in sync["most_on_a_receiver"]


def test_a_direct_sync_is_silent_for_the_transfer_that_a_staged_one_decodes_through(cuda):
    runs = cuda(on_wire.run, syncs.every_kind)
    assert (
        runs["staged"]["silence_s"] < 0.1 < runs["direct"]["phases"]["transfer"] < runs["direct"]["silence_s"]
    )
    assert runs["delta"]["sent_share"] < 0.05


def test_both_stages_of_a_pipeline_receive_in_every_round_and_no_two_senders_connect(cuda):
    sync = cuda(on_wire.run, on_wire.staged, stages=2)
    assert sync["receivers_busy"] > 0.8 and sync["connections_in_a_group"] == 4 * 4


def test_what_a_gpu_measures_can_take_the_place_of_the_assumed_rates():
    measured = measure.rates(*measure.costs(torch.device("cpu"), experts=32))
    assert Rates(**measured) != RATES and min(measured.values()) > 0

"""A sync, from the controller's side, with failures at each of its steps."""

import asyncio
import logging
import random
import shutil

import pytest
import ray

from rollout import SyncError
from rollout.protocol.messages import EnginesLost
from tests.unit.fleet import play, until

OUT_OF_MEMORY = ray.exceptions.OutOfMemoryError("the node is running low on memory")
TRANSFER = {"direct": "receive", "staged": "stage"}
both_modes = pytest.mark.parametrize("mode", TRANSFER)


def dying(fleet, number, error=None):
    async def hook():
        fleet.handles[f"engine-{number}"].die(error)
        await asyncio.sleep(0)

    return hook


async def broken():
    raise RuntimeError("it broke")


@both_modes
def test_each_sync_gives_every_engine_the_next_version_and_logs_a_line(tmp_path, caplog, mode):
    async def script(fleet):
        for version in (1, 2):
            outcome = await fleet.sync(mode)
            assert [fleet.core(n).version for n in (0, 1)] == [version] * 2
            assert list(outcome.phases) == ["commit"]
            fleet.core(0).hooks["join"] = broken  # the group is made once
        assert (fleet.state.committed.step, outcome.lost_engines) == (2, [])
        await fleet.settled()

    with caplog.at_level(logging.INFO):
        play(script, tmp_path)
    assert [line.partition(":")[0] for line in caplog.messages] == [
        f"sync to version {v} (step {v})" for v in (1, 2)
    ]


@both_modes
@pytest.mark.parametrize("step", ["join", "transfer"])
@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (None, "its actor died"),
        (OUT_OF_MEMORY, "ran out of memory"),
        (ray.exceptions.WorkerCrashedError(), "WorkerCrashedError"),
    ],
    ids=["killed", "out of memory", "any other error of Ray's"],
)
def test_an_engine_lost_before_the_commit_costs_the_others_nothing(
    tmp_path, caplog, mode, step, error, cause
):
    async def script(fleet):
        await fleet.sync(mode)
        fleet.endpoints = {}
        fleet.core(1).hooks[TRANSFER[mode] if step == "transfer" else step] = dying(fleet, 1, error)
        assert (await fleet.sync(mode)).lost_engines == ["engine-1"]
        assert cause in fleet.state.last_failure and fleet.core(0).version == 2
        await fleet.settled()
        assert list(fleet.state.members) == ["engine-0", "engine-2"]
        await fleet.sync(mode)
        await fleet.settled()

    play(script, tmp_path)
    starts = [" ".join(line.split()[:2]) for line in caplog.messages]
    assert sorted(starts) == ["engine-1 leaves", "engine-1 misses", "restart 1:"]


@both_modes
def test_a_sync_that_loses_every_engine_says_so_and_the_next_needs_none(tmp_path, mode):
    async def script(fleet):
        for number in (0, 1):
            fleet.core(number).hooks[TRANSFER[mode]] = dying(fleet, number, OUT_OF_MEMORY)
        with pytest.raises(EnginesLost, match="ran out of memory"):
            await fleet.sync(mode)
        await fleet.sync(mode)
        await fleet.settled()
        assert fleet.core(2).version == 1

    play(script, tmp_path)


@both_modes
@pytest.mark.parametrize("spoiled_loads", [1, 2])
def test_an_engine_that_fails_read_back_is_restored_or_replaced(tmp_path, mode, spoiled_loads):
    async def script(fleet):
        fleet.core(0).spoiled_loads = spoiled_loads + (mode == "direct")  # its transfer is a load too
        await fleet.sync(mode)
        await fleet.settled()  # which also sees that no token of the spoiled weights was delivered
        assert "failed read-back" in fleet.state.last_failure
        assert fleet.state.restarts == (spoiled_loads == 2)

    play(script, tmp_path)


def test_a_half_written_engine_is_not_listed_as_serving(tmp_path):
    async def script(fleet):
        await fleet.sync()
        restoring = asyncio.Event()
        fleet.core(0).hooks = {"receive": broken, "load_from_peer": restoring.wait}
        assert (await fleet.sync("direct")).lost_engines == ["engine-0"]
        assert fleet.state.members["engine-0"].state == "restoring" and fleet.core(0).paused
        restoring.set()
        await fleet.settled()
        assert fleet.state.restarts == 0

    play(script, tmp_path)


def test_a_direct_push_spares_an_engine_if_there_is_no_kept_copy(tmp_path):
    async def script(fleet):
        async def give_up():
            sync.abandon("it died")
            await asyncio.Event().wait()

        fleet.writes_kept_copy = False
        await fleet.sync()
        fleet.core(0).hooks["receive"] = give_up
        fleet.core(1).hooks["receive"] = broken
        with pytest.raises(SyncError, match="it died"):
            await fleet.finish(sync := fleet.begin("direct"))
        await fleet.settled()
        assert (await fleet.sync("direct")).lost_engines == []
        await fleet.settled()
        assert (fleet.core(1).version, fleet.state.restarts) == (2, 0) and "receive" in fleet.core(1).hooks

    play(script, tmp_path)


@both_modes
def test_a_restore_that_hangs_does_not_block_a_sync(tmp_path, mode):
    async def script(fleet):
        await fleet.sync()
        fleet.core(0).hooks["send_to_peer"] = asyncio.Event().wait
        fleet.kill("engine-1")
        await until(lambda: fleet.supervisor.top_up() or "send_to_peer" not in fleet.core(0).hooks)
        assert (await fleet.sync(mode)).lost_engines == []
        assert fleet.core(2).version == 2
        await fleet.settled()

    play(script, tmp_path)


@pytest.mark.parametrize("rolling", [False, True])
def test_an_engine_that_fails_the_commit_is_replaced_and_the_sync_stands(tmp_path, rolling):
    async def script(fleet):
        fleet.core(0).hooks["load"] = broken
        assert (await fleet.sync(rolling=rolling)).lost_engines == ["engine-0"]
        await fleet.settled()
        assert fleet.core(2).version == 1

    play(script, tmp_path)


@both_modes
def test_an_engine_that_the_commit_does_not_reach_at_first_still_gets_the_version(tmp_path, mode):
    async def script(fleet):
        decide = fleet.supervisor.decide

        def commit_and_break_the_connection(change):
            decide(change)
            fleet.handles["engine-0"].unreachable_calls = 4

        fleet.supervisor.decide = commit_and_break_the_connection
        assert (await fleet.sync(mode)).lost_engines == []
        assert (fleet.core(0).version, fleet.state.last_failure) == (1, None)

    play(script, tmp_path)


@both_modes
def test_a_version_that_cannot_be_stored_is_never_served(tmp_path, mode):
    async def script(fleet):
        def refuse(_):
            raise ConnectionError("no GCS")

        fleet.supervisor.decide = refuse
        with pytest.raises(SyncError, match="at the controller: ConnectionError: no GCS"):
            await fleet.sync(mode)
        await fleet.settled()
        assert fleet.state.committed.version == 0

    play(script, tmp_path)


def test_the_bridge_gets_an_answer_even_if_the_rollback_breaks(tmp_path):
    async def script(fleet):
        fleet.core(0).hooks["receive"] = fleet.core(1).hooks["receive"] = broken
        await fleet.sync()
        sync = fleet.begin("direct")
        sync._roll_back = lambda _: broken()
        with pytest.raises(SyncError):
            await fleet.finish(sync)
        await fleet.settled()  # the pings found the engines that were left paused

    play(script, tmp_path)


@both_modes
def test_a_sync_waits_for_the_last_ones_recomputation_without_pausing_an_engine(tmp_path, mode):
    async def script(fleet):
        cores = fleet.core(0), fleet.core(1)
        cores[0].running_requests = 3
        assert (await fleet.sync(mode)).recomputed_tokens == 30
        assert (await fleet.sync(mode, clear_cache=False)).recomputed_tokens == 0  # that one need not wait

        async def asked():
            assert not any(core.paused for core in cores)
            times.append(None)
            cores[0].hooks["stats"] = asked if len(times) < 5 else None
            cores[0].recomputing *= len(times) < 5

        times, cores[0].hooks["stats"] = [], asked
        outcome = await fleet.sync(mode)
        assert len(times) == 5 and outcome.phases["catch_up"] > 0 and outcome.recomputed_tokens == 30
        await fleet.supervisor.set_paused(True)
        assert "catch_up" not in (await fleet.sync(mode)).phases  # a paused engine would never get there

    play(script, tmp_path)


@both_modes
def test_a_sync_goes_on_when_its_folder_is_removed_under_it(tmp_path, mode):
    async def script(fleet):
        async def clean():
            shutil.rmtree(fleet.folder)

        fleet.core(0).hooks[TRANSFER[mode]] = clean
        await fleet.sync(mode)
        assert fleet.supervisor.restorer.kept_copy_fault() is None
        await fleet.sync(mode)
        await fleet.settled()

    play(script, tmp_path)


@pytest.mark.parametrize("seed", range(40))
def test_no_mix_of_faults_makes_an_engine_run_on_wrong_weights_or_a_version_fall(tmp_path, seed):
    rng = random.Random(seed)

    async def script(fleet):
        version = 0
        for _ in range(8):
            mode = rng.choice(list(TRANSFER))
            sync = fleet.begin(mode, rolling=mode == "staged" and rng.random() < 0.3)
            for _ in range(rng.randrange(120)):
                await asyncio.sleep(0)
            fault = rng.choice(["none", "engine", "memory", "trainer", "pause", "controller"])
            if fault in ("engine", "memory"):
                fleet.handles[rng.choice(list(fleet.state.members))].die(
                    OUT_OF_MEMORY if fault == "memory" else None
                )
            elif fault == "trainer":
                sync.abandon("it died")
            elif fault == "pause":
                await asyncio.gather(*(fleet.supervisor.set_paused(rng.random() < 0.5) for _ in range(3)))
            if fault == "controller":
                sync.abandon("the controller died")
                sync.bridge.cancel()
                await fleet.kill_controller()
                await fleet.start_controller()
            else:
                await until(sync.bridge.done)
            committed = fleet.state.committed
            assert committed.version == version + (committed.key == sync.request.key)
            version = committed.version
            fleet.weights[version] = committed.manifest.digest if version else ""
            await fleet.settled()

    play(script, tmp_path, seed=seed)

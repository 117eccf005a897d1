"""Watching engines, keeping them as they should be, and taking them over from an earlier controller."""

import asyncio
import random
import shutil
import time
from types import SimpleNamespace

import pytest
import ray

from rollout import SyncError
from rollout.controller.launcher import EngineLauncher
from rollout.controller.state import FleetState
from rollout.controller.store import StateStore
from rollout.engine.health import StallTimer
from rollout.protocol.messages import Pause
from rollout.weights import kept_copy
from tests.unit.fleet import play, until


@pytest.mark.parametrize("seed", range(10))
def test_the_last_of_racing_pauses_and_resumes_holds_when_they_return(tmp_path, seed):
    async def script(fleet):
        for last in (False, True, False):
            await asyncio.gather(*(fleet.supervisor.set_paused(paused) for paused in (last, not last, last)))
            assert [fleet.core(n).paused for n in (0, 1)] == [last] * 2

    play(script, tmp_path, seed=seed)


@pytest.mark.parametrize("wanted", [False, True])
def test_an_engine_whose_pause_is_not_the_wanted_one_is_corrected(tmp_path, wanted):
    async def script(fleet):
        fleet.handles["engine-0"].unreachable_calls = 3  # it misses the call
        await fleet.supervisor.set_paused(wanted)
        await fleet.handles["engine-1"].engine.set_pause(Pause(99, not wanted))
        await fleet.settled()
        assert (fleet.state.pause.paused, fleet.state.restarts) == (wanted, 0)

    play(script, tmp_path)


def test_a_replacement_never_runs_under_a_pause(tmp_path):
    async def script(fleet):
        await fleet.sync()
        await fleet.supervisor.set_paused(True)
        fleet.kill("engine-0")
        await fleet.settled()
        assert fleet.core(2).version == 1 and not fleet.core(2).ran - {(0, "")}

    play(script, tmp_path)


@pytest.mark.parametrize("broken", [(), ("kept copy",), ("peer",), ("kept copy", "peer")])
def test_a_replacement_asks_a_peer_and_then_the_kept_copy_and_else_waits_for_a_sync(tmp_path, broken):
    async def script(fleet):
        async def refuse():
            raise SyncError("it is busy", "restore", "engine-0")

        await fleet.sync()
        if "kept copy" in broken:
            fleet.supervisor.store.write(fleet.state.committed.key, 0, kept_copy.DATA_START, b"?")
        if "peer" in broken:
            fleet.core(0).hooks["send_to_peer"] = refuse
        fleet.kill("engine-1")
        if len(broken) == 2:
            await until(lambda: fleet.supervisor.top_up() or fleet.state.overdue(time.time() + 2, 1))
            assert fleet.state.last_failure == (
                "no engine can give version 1 to engine-2, "
                "and the kept copy: it is damaged: w does not match its checksum"
            )
            await fleet.sync()
        await fleet.settled()
        assert fleet.state.restarts == 1

    play(script, tmp_path)


def test_an_engine_whose_group_cannot_be_aborted_is_replaced(tmp_path):
    async def script(fleet):
        async def stuck():
            raise SyncError("ncclCommAbort failed", "abort", "engine-0 rank 0")

        fleet.core(0).hooks = {"stage": stuck, "leave": stuck}
        await fleet.sync()
        await fleet.settled()
        assert (
            list(fleet.state.members) == ["engine-1", "engine-2"]
            and "ncclCommAbort" in fleet.state.last_failure
        )

    play(script, tmp_path)


def test_a_frozen_engine_is_replaced(tmp_path):
    async def script(fleet):
        fleet.handles["engine-0"].awake.clear()
        await until(lambda: "engine-0" not in fleet.state.members)
        assert fleet.state.last_failure == "engine-0: its actor did not answer for 0.2 s"

    play(script, tmp_path, recovery={"stall_timeout_s": 0.2})


def test_a_controller_that_was_frozen_blames_no_engine(tmp_path):
    async def script(fleet):
        handle = fleet.handles["engine-0"]
        handle.awake.clear()
        await until(lambda: not all(call.done() for call in handle._calls))
        time.sleep(1.2)  # noqa: ASYNC251 - this is the freeze, with a ping on its way
        handle.unreachable_calls = 2  # Ray has closed the connection meanwhile
        before = fleet.supervisor.health.get("engine-0")
        asyncio.get_running_loop().call_later(0.01, handle.awake.set)
        await until(lambda: not handle.unreachable_calls or "engine-0" not in fleet.state.members)
        await until(lambda: fleet.supervisor.health.get("engine-0") is not before)
        assert fleet.state.last_failure is None

    play(script, tmp_path, recovery={"stall_timeout_s": 1})


def test_only_work_without_progress_or_a_silent_core_counts_as_a_stall():
    timer = StallTimer()
    for has_work, update, steps, stalled_s in [
        (False, None, 0, 0),
        (True, None, 0, 1),
        (True, None, 0, 2),
        (True, None, 1, 0),
        (True, "a sync", None, 0),
        (True, "a sync", None, 0),
        (False, None, None, 1),
        (False, "its restore", None, 2),  # a frozen core is found out though updates keep coming
        (False, "the next sync", None, 3),
        (False, "the next sync", 1, 0),
        (False, "the next sync", None, 0),
    ]:
        timer.advance(1, update=update, has_work=has_work)
        if steps is not None:
            timer.answered({"steps": steps})
        assert timer.stalled_s == stalled_s


def damage(fleet, how):
    state = fleet.folder / "state"
    if how == "removed":
        shutil.rmtree(fleet.folder)
    elif how == "emptied":
        state.write_bytes(b"")
    elif how == "cut short":
        state.write_bytes(state.read_bytes()[:-9])
    else:
        state.write_bytes(fleet.earlier)


@pytest.mark.parametrize("how", ["removed", "emptied", "cut short", "out of date"])
@pytest.mark.parametrize("also", ["nothing", "the GCS copy", "every engine"])
def test_the_version_never_falls_whatever_is_lost(tmp_path, how, also):
    async def script(fleet):
        await fleet.sync()
        fleet.earlier = (fleet.folder / "state").read_bytes()
        fleet.kill("engine-1")
        await fleet.settled()
        await fleet.sync()
        await fleet.sync()
        await fleet.supervisor.set_paused(True)
        committed = fleet.state.committed
        await fleet.kill_controller()
        damage(fleet, how)
        if also == "the GCS copy":
            fleet.records.clear()
        for engine in list(fleet.handles) if also == "every engine" else ():
            fleet.kill(engine)
        await fleet.start_controller()
        assert (fleet.state.committed, fleet.state.pause.paused) == (committed, True)
        if also == "every engine" and how == "removed":
            fleet.supervisor.top_up()
            await until(lambda: len(fleet.state.overdue(time.time() + 2, 1)) == 2)
            assert "no kept copy" in fleet.state.fatal(time.time() + 2, 1)
            assert fleet.state.last_failure.endswith("and the kept copy: there is none")
        else:
            await fleet.settled()
            assert also == "every engine" or list(fleet.state.members) == ["engine-0", "engine-2"]
        await fleet.sync()
        await fleet.settled()
        assert fleet.state.committed.version == 4 and len(fleet.handles) == (
            5 if also == "every engine" else 3
        )

    play(script, tmp_path)


def test_only_this_services_groups_count_as_its_engines(monkeypatch):
    names = {
        "0": "CREATED",
        "other/id/engine-1": "CREATED",
        "ours/id/engine-2": "REMOVED",
        "ours/id/engine-3": "CREATED",
    }
    table = {name: {"name": name, "state": state} for name, state in names.items()}
    monkeypatch.setattr(ray.util, "placement_group_table", lambda: table)
    assert EngineLauncher.placed(SimpleNamespace(_prefix="ours/id/")) == {2: False, 3: True}


def test_a_changed_bit_in_the_state_file_is_never_believed(tmp_path):
    async def script(fleet):
        await fleet.sync()
        await fleet.kill_controller()
        fleet.records.clear()
        store, path, rng = StateStore(fleet.folder), fleet.folder / "state", random.Random(0)
        good, state = path.read_bytes(), store.load("state", FleetState)
        assert state.committed.version == 1
        for at in range(len(good)):
            path.write_bytes(good[:at] + bytes([good[at] ^ 1 << rng.randrange(8)]) + good[at + 1 :])
            assert store.load("state", FleetState) in (None, state)

    play(script, tmp_path)

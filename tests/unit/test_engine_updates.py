"""One engine's side of a sync, with calls that fail, are cancelled or come late."""

import asyncio

import pytest

from rollout import SyncError
from rollout.engine.adapters import EngineAdapters
from rollout.engine.updater import EngineUpdater
from rollout.protocol.messages import Committed, Pause, UpdateId
from tests.unit.fleet import Core, kept_copy, manifest, until

FIRST, SECOND, THIRD = (UpdateId(1, serial) for serial in (1, 2, 3))


def version(number):
    return Committed(number, f"key-{number}", manifest(number))


def on_an_engine(script):
    """The script starts on an engine that serves version 1."""

    async def main():
        core = Core()
        updater = EngineUpdater(
            core, core, core, EngineAdapters(core, None, None, ""), kept_copy, "engine-0", 30
        )
        await updater.load_from_peer(FIRST, version(1), "loan", manifest(1).digest)
        await script(updater, core)
        assert core.ran <= {(number, manifest(number).digest) for number in (1, 2)}

    asyncio.run(main())


def test_a_resume_does_not_release_half_written_weights():
    async def script(updater, core):
        core.hooks["receive"] = lambda: updater.set_pause(Pause(1, False))
        await updater.receive(SECOND, "key-2", True)
        await updater.set_pause(Pause(2, False))
        assert core.paused and not updater.weights.valid
        await updater.commit(SECOND, version(2), True)
        assert (core.paused, core.version) == (False, 2)

    on_an_engine(script)


def test_a_pause_that_was_overtaken_is_ignored_and_one_that_stands_outlasts_a_sync():
    async def script(updater, core):
        await updater.set_pause(Pause(2, False))
        await updater.set_pause(Pause(1, True))
        assert not core.paused
        await updater.set_pause(Pause(3, True))
        await updater.stage(SECOND, "key-2")
        await updater.commit(SECOND, version(2), True)
        assert (core.paused, core.version) == (True, 2)

    on_an_engine(script)


def test_a_restore_ends_a_transfer_that_hangs_and_refuses_one_that_comes_after_it():
    async def script(updater, core):
        core.hooks["receive"] = asyncio.Event().wait
        hanging = asyncio.create_task(updater.receive(SECOND, "key-2", True))
        await until(lambda: core.weights == "a mixture")
        assert not await updater.restore(THIRD, version(1))
        for transfer in (hanging, updater.receive(SECOND, "key-2", True)):
            with pytest.raises(SyncError, match="given up"):
                await transfer
        await updater.load_from_peer(THIRD, version(1), "loan", manifest(1).digest)
        assert (core.paused, core.weights) == (False, manifest(1).digest)

    on_an_engine(script)


def test_a_restore_uses_what_is_staged_and_needs_no_kept_copy():
    async def script(updater, core):
        await updater.stage(SECOND, "key-2")
        assert await updater.restore(THIRD, version(2)) and core.version == 2

    on_an_engine(script)


def test_an_engine_that_cannot_get_the_version_stops_serving_the_old_one_and_lends_nothing():
    async def script(updater, core):
        assert not await updater.restore(SECOND, version(2))
        with pytest.raises(SyncError, match="checksum"):
            await updater.load_from_peer(THIRD, version(2), "loan", "damaged")
        with pytest.raises(SyncError, match="does not hold version 1"):
            await updater.send_to_peer(1, "loan", "host", 64, 1)
        assert core.paused and not updater.weights.valid

    on_an_engine(script)


def test_an_engine_never_goes_back_a_version_or_serves_what_it_lacks():
    async def script(updater, core):
        with pytest.raises(SyncError, match="holds version 1, which is past 0"):
            await updater.restore(SECOND, Committed())
        assert not core.paused
        with pytest.raises(SyncError, match="no longer holds"):
            await updater.commit(SECOND, version(2), True)
        assert (core.paused, core.version, updater.weights.committed) == (True, 1, version(1))

    on_an_engine(script)


def test_a_commit_resumes_at_once_and_delivers_only_after_the_read_back():
    async def script(updater, core):
        read, new = asyncio.Event(), (2, manifest(2).digest)
        core.hooks["read_back"] = read.wait
        await updater.stage(SECOND, "key-2")
        await updater.commit(SECOND, version(2), True)
        assert not core.paused and core.held == {new} and new not in core.ran
        read.set()
        await updater.read_back.wait()
        assert new in core.ran

    on_an_engine(script)


def test_weights_that_fail_read_back_deliver_nothing_and_are_loaded_from_elsewhere():
    async def script(updater, core):
        core.spoiled_loads = 1
        await updater.stage(SECOND, "key-2")
        await updater.commit(SECOND, version(2), True)
        await updater.read_back.wait()
        assert core.paused and not updater.weights.valid
        assert updater.read_back.error == "version 2 failed read-back: rank 0: w is not what was loaded"
        assert not await updater.restore(THIRD, version(2))
        await updater.load_from_peer(THIRD, version(2), "loan", manifest(2).digest)
        assert (core.paused, updater.read_back.failures, updater.read_back.error) == (False, 1, None)

    on_an_engine(script)


def test_an_engine_that_spoils_a_restore_says_that_the_fault_is_its_own():
    async def script(updater, core):
        core.spoiled_loads = 1
        with pytest.raises(SyncError, match="failed read-back") as raised:
            await updater.load_from_peer(SECOND, version(2), "loan", manifest(2).digest)
        assert raised.value.phase == "load" and core.paused

    on_an_engine(script)


def test_version_0_is_read_back_too_and_loaded_again_if_it_fails():
    async def main():
        core = Core()
        core.weights, core.paused = "spoiled", True
        updater = EngineUpdater(
            core, core, core, EngineAdapters(core, None, None, ""), kept_copy, "engine-0", 30
        )
        assert await updater.restore(FIRST, Committed())
        assert (updater.read_back.failures, core.ran) == (1, {(0, "")})

    asyncio.run(main())

"""One engine's side of a sync, with calls that fail, are cancelled or come late."""

import asyncio
import contextlib

import pytest

from rollout import SyncError
from rollout.protocol.messages import Committed, Pause
from rollout.sync.engine import EngineUpdater
from tests.unit.fleet import Core, kept_copy, manifest, until


def version(number, path=__file__):
    return Committed(number, f"key-{number}", manifest(number), path)


def on_an_engine(script):
    """The script starts on an engine that serves version 1."""

    async def main():
        core = Core()
        updater = EngineUpdater(core, core, kept_copy, "engine-0", 30)
        assert await updater.restore(version(1))
        await script(updater, core)
        assert core.ran <= {(number, manifest(number).digest) for number in (1, 2)}

    asyncio.run(main())


def test_a_resume_does_not_release_half_written_weights():
    async def script(updater, core):
        core.hooks["receive_direct"] = lambda: updater.set_pause(Pause(1, False))
        await updater.join({}, 1)
        await updater.receive(manifest(2), True)
        await updater.set_pause(Pause(2, False))
        assert core.paused and not updater.weights_valid
        await updater.commit(version(2), True)
        assert (core.paused, core.version) == (False, 2)

    on_an_engine(script)


def test_a_pause_that_was_overtaken_is_ignored_and_one_that_stands_outlasts_a_sync():
    async def script(updater, core):
        await updater.set_pause(Pause(2, False))
        await updater.set_pause(Pause(1, True))
        assert not core.paused
        await updater.set_pause(Pause(3, True))
        await updater.stage(manifest(2))
        await updater.commit(version(2), True)
        assert (core.paused, core.version) == (True, 2)

    on_an_engine(script)


def test_a_restore_ends_a_transfer_that_hangs_and_refuses_one_that_comes_after_it():
    async def script(updater, core):
        core.hooks["receive_direct"] = asyncio.Event().wait
        await updater.join({}, 1)
        hanging = asyncio.create_task(updater.receive(manifest(2), True))
        await until(lambda: core.weights == "a mixture")
        assert await updater.restore(version(1))
        for transfer in (hanging, updater.receive(manifest(2), True)):
            with pytest.raises(SyncError, match="given up"):
                await transfer
        assert (core.paused, core.weights) == (False, manifest(1).digest)

    on_an_engine(script)


def test_a_restore_uses_what_is_staged_and_needs_no_kept_copy():
    async def script(updater, core):
        await updater.stage(manifest(2))
        assert await updater.restore(version(2, path=None)) and core.version == 2

    on_an_engine(script)


@pytest.mark.parametrize("path", [None, "/no/such/file"])
def test_an_engine_that_cannot_get_the_version_stops_serving_the_old_one(path):
    async def script(updater, core):
        with contextlib.suppress(SyncError):
            assert not await updater.restore(version(2, path))
        assert core.paused and not updater.weights_valid

    on_an_engine(script)


def test_an_engine_never_goes_back_a_version_or_commits_what_it_lacks():
    async def script(updater, core):
        with pytest.raises(SyncError, match="holds version 1, which is past 0"):
            await updater.restore(Committed())
        with pytest.raises(SyncError, match="no longer holds"):
            await updater.commit(version(2), True)
        assert (core.paused, core.version, updater.committed) == (False, 1, version(1))

    on_an_engine(script)

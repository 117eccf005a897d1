"""Pins, pauses, sleeps, syncs, pushes and deaths on the controller's real logic: something can always go on."""

import asyncio
import contextlib
import itertools
import random

import pytest

from rollout import ServiceError, SyncError
from rollout.protocol.messages import ClientProcess
from tests.unit.fleet import play, until

_numbers = itertools.count()


class User:
    """A process that follows the manual's recipes."""

    def __init__(self, fleet, chance=None):
        self.fleet, self.chance, self.id = fleet, chance or random.Random(0), f"user-{next(_numbers)}"
        self.process = ClientProcess(self.id, "node", "host", 0)

    async def _ask(self, method, *args):
        """Asks until it is granted, as a client does."""
        while (answer := await getattr(self.fleet.coordinator, method)(*args)) is None or answer is False:
            pass
        return answer

    async def think(self):
        await asyncio.sleep(self.chance.random() * 0.004)

    async def generate(self, adapter=None):
        def some_engine_runs():
            fleet = self.fleet.supervisor
            running = [m for m in fleet.up_to_date() if self.fleet.handles[m.id].engine.updater.pause.running]
            return any(adapter is None or adapter in fleet.adapters.served_by(member) for member in running)

        await self.think()
        await until(some_engine_runs)

    @contextlib.asynccontextmanager
    async def pin(self):
        coordinator, pin = self.fleet.coordinator, f"pin-{next(_numbers)}"
        version = await self._ask("pin", pin)

        async def renew():
            while self.process not in self.fleet.dead:
                await coordinator.renew_pin(pin)
                await asyncio.sleep(0.01)

        self.fleet.supervisor.tasks.spawn(renew())
        yield
        assert await coordinator.unpin(pin) == version

    async def evaluate(self, nested=False):
        try:
            async with self.pin():
                await self.generate()
                if not nested and self.chance.random() < 0.3:  # it waits for a task that pins too
                    await self.evaluate(nested=True)
        except ServiceError as error:
            assert "overlap and wait" in str(error)

    async def sync(self):
        await self.fleet.coordinator.attach(self.id, trainer=self.process)
        with contextlib.suppress(SyncError):  # engines die too, and another trainer may take over
            await self.fleet.sync_as(self.id, self.chance.choice(["staged", "direct"]))

    async def stop(self, how, stop=True):
        await self._ask(how, stop, self.process)

    async def train(self):
        await self.generate()
        how = self.chance.choice([None, "set_paused", "set_asleep"])
        if how:
            await self.stop(how)
        await self.think()
        await self.sync()
        if how:
            await self.stop(how, False)

    async def train_adapter(self):
        with contextlib.suppress(SyncError):
            await self.fleet.push_adapter(self.id)
            await self.generate(self.id)
        if self.chance.random() < 0.3:
            await self.fleet.coordinator.remove_adapter(self.id)


@pytest.mark.parametrize("seed", range(30))
def test_whoever_lives_gets_through_in_any_order_of_events(tmp_path, seed):
    chance = random.Random(seed)

    async def script(fleet):
        async def work(user, recipe):
            for _ in range(5):
                await getattr(user, recipe)()

        def start(recipe):
            user = User(fleet, chance)
            return user, recipe, asyncio.create_task(work(user, recipe))

        fleet.keep_tending()
        users = [start(recipe) for recipe in ["train", *["evaluate"] * 3, *["train_adapter"] * 2]]
        for _ in range(4):
            await asyncio.sleep(chance.random() * 0.04)
            if chance.random() < 0.3 and fleet.state.ready:
                fleet.handles[chance.choice(list(fleet.state.members))].die()
                continue
            user, recipe, task = users.pop(chance.choice([0, chance.randrange(len(users))]))
            if task.done():
                task.result()
            task.cancel()
            fleet.dead.add(user.process)
            users.insert(0 if recipe == "train" else len(users), start(recipe))
        await until(lambda: all(task.done() for _, _, task in users))
        await asyncio.gather(*(task for _, _, task in users))
        await User(fleet).evaluate()

        def all_is_kept_and_held():
            supervisor, state = fleet.supervisor, fleet.state
            wanted = dict(state.versions.adapters)
            return (
                state.ready
                and all(fleet.handles[engine].engine.core.adapters == wanted for engine in state.members)
                and supervisor.adapters.all_kept()
                and not (state.committed.version and supervisor.restorer.kept_copy_fault())
            )

        await until(all_is_kept_and_held)
        assert not fleet.supervisor.adapters.lost

    play(script, tmp_path, seed=seed, recovery={"client_timeout_s": 1})


@pytest.mark.parametrize("how", ["set_paused", "set_asleep"])
def test_a_stop_outlives_one_of_its_holders_and_a_controller_but_not_all_of_them(tmp_path, how):
    async def script(fleet):
        first, second = User(fleet), User(fleet)
        await first.stop(how)
        await second.stop(how)
        fleet.dead.add(second.process)
        await fleet.coordinator.tend()
        await fleet.coordinator._ending_stop
        assert fleet.state.pause.stopped
        await fleet.kill_controller()
        fleet.records.clear()
        (fleet.folder / "state").unlink()
        await fleet.start_controller()
        fleet.keep_tending()
        fleet.dead.add(first.process)
        await User(fleet).generate()
        assert "died during its" in fleet.state.last_failure

    play(script, tmp_path)


def test_samples_fail_if_the_dead_trainers_memory_never_comes_free_and_engines_wake_once_it_does(tmp_path):
    async def script(fleet):
        await (trainer := User(fleet)).stop("set_asleep")
        fleet.core(0).no_memory = True
        fleet.dead.add(trainer.process)
        fleet.keep_tending()
        await until(lambda: fleet.state.wake_failed_since)
        assert "they cannot wake" in fleet.state.fatal(fleet.state.wake_failed_since + 601, 600)
        fleet.core(0).no_memory = False
        await until(lambda: not fleet.state.pause.sleep and not fleet.state.wake_failed_since)

    play(script, tmp_path)


def test_a_sync_that_could_only_wait_for_its_own_sleep_says_so(tmp_path):
    async def script(fleet):
        await fleet.coordinator.pin("an evaluation")
        await fleet.coordinator.set_asleep(True, User(fleet).process, at_once=True)
        with pytest.raises(SyncError, match=r"stayed pinned .* asleep"):
            await fleet.sync_as("bridge", "direct")

    play(script, tmp_path, sync={"timeout_s": 1})


@pytest.mark.parametrize("keep", [True, False])
def test_an_adapter_is_not_lost_to_a_restore_that_ends_while_its_push_commits(tmp_path, keep):
    async def script(fleet):
        async def restore_meanwhile():
            fleet.state.scale(2)
            fleet.supervisor.top_up()
            await until(lambda: fleet.state.members["engine-1"].info)
            bringing = fleet.supervisor.restorer.bring_adapters(fleet.state.members["engine-1"])
            await asyncio.wait([bringing], timeout=0.2)

        fleet.core(0).hooks["rollout_switch_adapter"] = restore_meanwhile
        await fleet.push_adapter("a")
        await until(lambda: fleet.core(1).adapters == {"a": 1})
        assert not fleet.supervisor.adapters.lost and fleet.state.last_failure is None

    play(script, tmp_path, engines=1, sync={"keep": keep})


def test_an_engine_that_missed_a_removal_frees_the_adapter_and_no_controller_brings_it_back(tmp_path):
    async def script(fleet):
        await fleet.push_adapter("a")
        fleet.supervisor.decide(lambda state: state.remove_adapter("a"))
        await fleet.kill_controller()
        await fleet.start_controller()
        await until(lambda: not fleet.core(0).adapters and not fleet.core(1).adapters)
        await fleet.kill_controller()
        fleet.records.clear()
        (fleet.folder / "state").unlink()
        await fleet.start_controller()
        assert not fleet.state.adapters and (await fleet.push_adapter("b")).version == 2

    play(script, tmp_path)


def test_a_task_that_is_cancelled_just_as_the_fleet_changes_ends(tmp_path):
    async def script(fleet):
        waiting = asyncio.create_task(fleet.supervisor.next_change(5))
        await asyncio.sleep(0.01)
        fleet.supervisor.changed()
        waiting.cancel()
        await asyncio.wait([waiting])
        assert waiting.cancelled()

    play(script, tmp_path)

"""The faults that the chaos benchmark injects. Each returns once the service should be able to get over it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import random
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import ray

from benchmarks.common import random_prompts
from rollout import RolloutClient, Sampling
from rollout.client.client import service_info
from rollout.cluster import family, ray_internals
from rollout.controller.actor import Controller
from rollout.types import EngineStatus

MEMORY_ROOM = 8 << 30
"""How far above the machine's use at the start Ray's memory monitor must be set to kill, for `run_out_of_memory`."""
THRESHOLD_VARIABLE = "RAY_memory_usage_threshold"
_PIECE = 1 << 27
_IN_A_WRITE = " during the background write"


class Faults:
    """`wait(condition)` must keep reading the trainer's pipe. `trainer` is the benchmark's `Trainer`."""

    def __init__(
        self,
        client: RolloutClient,
        trainer: Any,
        wait: Callable[[Callable[[], Any]], Any],
        rng: random.Random,
    ) -> None:
        self._client, self._trainer, self._wait, self._rng = client, trainer, wait, rng
        self._service = service = service_info(client)
        self._config = service.launch.config
        self._folder = Path(self._config.sync.keep_dir or "", f"rollout-{service.launch.service_id}")
        self.seen: set[psutil.Process] = set()
        self.complaints: list[str] = []
        """What a fault did that it should not have, besides harming samples."""

    def inject(self, name: str) -> None:
        if name.endswith(_IN_A_WRITE):
            self._await_a_write()
        status = self._client.status()
        for pid in [status.controller_pid, *(engine.pid for engine in status.engines if engine.pid)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.seen.update(family(psutil.Process(pid)))
        self._controller, self._engines = psutil.Process(status.controller_pid), status.engines
        for fault in FAULTS[name]:
            fault(self)
        after = self._client.status()
        if after.version < status.version:
            self.complaints.append(f"{name}: the version fell from {status.version} to {after.version}")
        serving = {engine.id for engine in status.engines if engine.state == "serving"}
        if name in SPARE_ENGINES and not serving <= {engine.id for engine in after.engines}:
            self.complaints.append(f"{name}: it cost an engine ({after.last_failure})")

    def _await_a_write(self) -> None:
        self._trainer.stall_next_write()
        self._wait(lambda: self._trainer.stalled)
        if self._client.status().kept:
            self.complaints.append("the kept copy counted as complete while it was being written")

    def _victim(self) -> EngineStatus:
        up = [engine for engine in self._engines if engine.pid]
        return self._rng.choice([engine for engine in up if engine.active_requests] or up)

    def _await_loss(self, victim: EngineStatus) -> None:
        self._wait(lambda: victim.id not in [engine.id for engine in self._client.status().engines])

    @contextlib.contextmanager
    def _frozen(self, process: psutil.Process, seconds: float) -> Iterator[None]:
        process.suspend()
        end = time.monotonic() + seconds
        try:
            yield
            self._wait(lambda: time.monotonic() > end)
        finally:
            process.resume()

    def kill_engine(self) -> None:
        psutil.Process(self._victim().pid).kill()

    def kill_core(self) -> None:
        psutil.Process(self._victim().core_pid).kill()

    def kill_every_engine(self) -> None:
        for engine in self._engines:
            if engine.pid:
                psutil.Process(engine.pid).kill()

    def kill_controller(self) -> None:
        self._controller.kill()

    def kill_trainer(self) -> None:
        self._trainer.stop()
        self._trainer.start()

    def freeze_engine(self) -> None:
        psutil.Process((victim := self._victim()).pid).suspend()
        self._await_loss(victim)

    def freeze_core(self) -> None:
        psutil.Process((victim := self._victim()).core_pid).suspend()
        self._await_loss(victim)

    def freeze_controller(self) -> None:
        with self._frozen(self._controller, 1.5 * self._config.recovery.stall_timeout_s):
            pass

    def kill_engine_while_controller_is_frozen(self) -> None:
        with self._frozen(self._controller, 1.5 * self._config.recovery.stall_timeout_s):
            self.kill_engine()

    def freeze_trainer(self) -> None:
        with self._frozen(psutil.Process(self._trainer.process.pid), 1.5 * self._config.sync.timeout_s):
            pass

    def remove_folder(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def damage_state(self) -> None:
        """Both copies, with the controller stopped so that it cannot write them again. Only the engines know now."""
        self._controller.suspend()
        ray_internals.delete_records(self._folder.name)
        (self._folder / "state").write_bytes(self._rng.randbytes(100))

    def send_bad_constraints(self) -> None:
        nested = "(" * 50000 + self._rng.choice("abcdefgh") + ")" * 50000
        bad = {
            "crashes xgrammar": Sampling(n=8, json_schema={"type": "string", "pattern": nested}),
            "too slow": Sampling(n=8, regex=rf"(.{{0,80}}\n?){{1,20}}END{self._rng.randrange(999)}"),
        }
        job = self._client.submit(random_prompts(2, 12), list(bad.values()))
        self._wait(job.done)
        for sample in job.result():
            if list(bad)[sample.prompt_index] not in (sample.error or ""):
                self.complaints.append(f"a bad constraint ended as {sample.error or sample.finish_reason}")

    def run_out_of_memory(self) -> None:
        """An engine takes memory in the middle of a direct sync, until Ray's memory monitor kills it."""

        def arm(actor: Any) -> None:
            async def fill(short_of_limit: int) -> None:
                limit = float(os.environ[THRESHOLD_VARIABLE]) * psutil.virtual_memory().total
                while (memory := psutil.virtual_memory()).total - memory.available < limit - short_of_limit:
                    taken.append(b"x" * _PIECE)
                    await asyncio.sleep(0.02)

            async def receive(_: Any) -> None:
                await fill(-(1 << 30))
                await asyncio.Event().wait()

            async def prepare() -> None:
                # Filling all of it in the sync would take longer than the sync's deadline.
                await fill(1 << 30)
                actor.updater._loader.receive = receive

            taken: list[bytes] = []
            actor._starting.get_loop().call_soon_threadsafe(actor._tasks.spawn, prepare())

        victim = self._rng.choice([engine for engine in self._engines if engine.state == "serving"])
        handle = self._service.controller.call(Controller.watch, None).engines[victim.id].handle
        ray.get(handle.__ray_call__.remote(arm))
        self._await_loss(victim)
        try:
            ray.get(handle.health.remote())
        except ray.exceptions.RayError as error:
            if "memory" not in str(error):
                self.complaints.append(f"Ray's memory monitor did not kill {victim.id}: {error}")


FAULTS: dict[str, list[Callable[[Faults], None]]] = {
    "engine killed": [Faults.kill_engine],
    "core killed": [Faults.kill_core],
    "controller killed": [Faults.kill_controller],
    "trainer killed": [Faults.kill_trainer],
    "engine frozen": [Faults.freeze_engine],
    "core frozen": [Faults.freeze_core],
    "controller frozen": [Faults.freeze_controller],
    "trainer frozen": [Faults.freeze_trainer],
    "bad constraints": [Faults.send_bad_constraints],
    "folder removed": [Faults.remove_folder],
    "out of memory in a sync": [Faults.run_out_of_memory],
    "folder removed, controller killed": [Faults.remove_folder, Faults.kill_controller],
    "state damaged, controller killed": [Faults.damage_state, Faults.kill_controller],
    "folder removed, every process killed": [
        Faults.remove_folder,
        Faults.kill_controller,
        Faults.kill_every_engine,
    ],
    "engine and controller killed": [Faults.kill_engine, Faults.kill_controller],
    "engine and trainer killed": [Faults.kill_engine, Faults.kill_trainer],
    "both engines killed": [Faults.kill_every_engine],
    "controller frozen, engine killed": [Faults.kill_engine_while_controller_is_frozen],
}
FAULTS |= {
    name + _IN_A_WRITE: FAULTS[name]
    for name in (
        "engine killed",
        "trainer killed",
        "controller killed",
        "engine and trainer killed",
        "both engines killed",
    )
}
_ENGINE_WORDS = ("engine", "core", "memory", "every process")
SPARE_ENGINES = {name for name in FAULTS if not any(word in name for word in _ENGINE_WORDS)}
"""The faults that must cost no engine."""

"""Sample under continuous syncs while processes are killed or frozen, files are lost and bad requests arrive.

Samples and agents need more than the KV cache, so runs also wait for room and give it up.

Run: python -m benchmarks.chaos
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import functools
import itertools
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
import torch

from benchmarks.common import random_prompts, until
from benchmarks.faults import FAULTS, MEMORY_ROOM, THRESHOLD_VARIABLE, Faults
from rollout import RolloutClient, RolloutService, Sampling, ServiceConfig, SyncError, Trajectory
from rollout.alignment import audit
from rollout.cluster import family, is_running
from rollout.common.env import environment
from rollout.weights import kept_writer
from tests import tiny, trainer_process
from trainer_bridge import TrainerBridge

_GROUP, _TURNS = 4, 4
_STALL_S = 3.0
"""A tiny model's kept copy is written at once, so a fault that is to land in the write stretches it."""
_SETTINGS: list[dict[str, Any]] = [{}, {"top_p": 0.9}, {"regex": "[a-z ]{30,60}"}, {"stop": ["ee", "t "]}]


def train(pipe: Any, address: str, name: str, first_seed: int) -> None:
    """Pushes for ever. Each attempt has its own weights, and says so first, so a mixed-up version would show."""
    client, model = RolloutClient.connect(name, address), tiny.make_model(0)
    bridge, write_at = TrainerBridge(client, model), kept_writer.write_at

    def stall_before_the_last_write(descriptor: int, offset: int, data: Any) -> None:
        if offset == 0 and pipe.poll():
            pipe.send(pipe.recv())
            time.sleep(_STALL_S)
        write_at(descriptor, offset, data)

    kept_writer.write_at = stall_before_the_last_write
    for seed in itertools.count(first_seed):
        model.load_state_dict(tiny.make_model(seed).state_dict())
        pipe.send((client.version + 1, seed))
        try:
            bridge.sync(mode=("direct", "staged")[seed % 2], rolling=seed % 4 == 1)
        except SyncError as error:
            pipe.send(error)
        if (writer := bridge._target.sync_client._writer) is not None:
            writer.wait()
        time.sleep(0.3)


class Trainer:
    """The process that runs `train`. It records in `weights` what each version may be."""

    def __init__(self, name: str, weights: dict[int, Any]) -> None:
        self.errors, self.stalled = Counter[str](), False
        self._name, self._weights, self._lives = name, weights, itertools.count(1)

    def start(self) -> None:
        self.process, self._pipe = trainer_process.start(train, self._name, 100_000 * next(self._lives))

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.listen()

    def stall_next_write(self) -> None:
        self.stalled = False
        self._pipe.send("stall")

    def listen(self) -> None:
        with contextlib.suppress(EOFError):
            while self._pipe.poll():
                if isinstance(news := self._pipe.recv(), SyncError):
                    cause = ", out of memory" if "ran out of memory" in news.cause else ""
                    self.errors[f"{news.phase} at {news.peer.split('-')[0]}{cause}"] += 1
                elif news == "stall":
                    self.stalled = True
                else:
                    self._weights[news[0]] = functools.partial(tiny.make_model, news[1])


async def play(episode: Any, _: Any) -> None:
    for _ in range(_TURNS - 1):
        await episode.agenerate()
        await asyncio.sleep(0.1)
        episode.observe(*random_prompts(1, 20))
    await episode.agenerate()


class Chaos:
    """Sends waves of samples, with a fifth as many agents, and injects one fault into each."""

    def __init__(self, client: RolloutClient, weights: dict[int, Any], seed: int) -> None:
        self.client, self.weights, self._rng = client, weights, random.Random(seed)
        self._trainer = Trainer(client.status().name, weights)
        self.faults = Faults(client, self._trainer, self._wait, self._rng)

    def run(self, samples: int, faults: Sequence[str]) -> dict[str, Any]:
        client, first, order = self.client, self.client.version, self._rng.sample(faults, len(faults))
        samplings = [Sampling(n=_GROUP, max_tokens=64, seed=1, **settings) for settings in _SETTINGS]
        groups, trajectories, asked = -(-samples // (len(order) * _GROUP)), [], 0
        runs: list[tuple[int, Trajectory]] = []
        agents, tasks = ThreadPoolExecutor(1), max(groups // 5, 1)
        self._trainer.start()
        try:
            for wave, fault in enumerate(order):
                # Each fault lands after a fresh sync, whether or not the fleet has healed from the last.
                version = client.version
                self._wait(lambda version=version: client.version > version and self._serving())
                job = client.submit(
                    random_prompts(groups, 12, wave), [samplings[i % 4] for i in range(groups)]
                )
                played = agents.submit(self._play, tasks)
                tokens = self._rng.uniform(2, 12) * len(job)
                self._wait(lambda job=job, tokens=tokens: job.num_tokens > tokens or job.done())
                print(f"wave {wave}: {fault}", file=sys.stderr)
                self.faults.inject(fault)
                self._wait(job.done)
                self._wait(played.done)
                runs += [(wave, run) for run in played.result()]
                asked += len(job)
                trajectories += [(wave, sample) for sample in job.result()]
        finally:
            self._trainer.stop()
            agents.shutdown(wait=False)
        TrainerBridge(client, {}).close()  # ends a push that the last trainer may have left half done
        done = [sample for _, sample in trajectories]
        episodes = [run for _, run in runs]
        report = audit(done + episodes, self.weights, tokenizer=tiny.make_tokenizer())
        result = {
            "asked": asked,
            "returned": len(done),
            "distinct": len({(wave, t.prompt_index, t.sample_index) for wave, t in trajectories}),
            "agents_asked": len(order) * tasks * _GROUP,
            "agents_whole": len(
                {
                    (wave, t.prompt_index, t.sample_index)
                    for wave, t in runs
                    if len(t.turns) == _TURNS and not t.error
                }
            ),
            "finish_reasons": Counter(t.finish_reason for t in done),
            "errors": Counter(t.error for t in done + episodes if t.error),
            "faults": Counter(order),
            "complaints": self.faults.complaints,
            "syncs": client.version - first,
            "failed_syncs": self._trainer.errors,
            "carried_on_in_mid_request": sum(any(r.cause == "failover" for r in t.resumes) for t in done),
            "crossed_a_sync": sum(len(set(t.versions)) > 1 for t in done),
            "tokens": sum(sum(t.loss_mask) for t in done + episodes),
            "audit": report.summary(),
        }
        whole = asked == len(done) == result["distinct"] and set(result["finish_reasons"]) <= {
            "stop",
            "length",
        }
        whole &= result["agents_asked"] == len(runs) == result["agents_whole"]
        proven = report.ok and report.checked_tokens == result["tokens"]
        return result | {"ok": whole and proven and not self.faults.complaints}

    def _play(self, tasks: int) -> list[Trajectory]:
        sampling = Sampling(n=_GROUP, max_tokens=8, ignore_eos=True)
        with self.client.stream(
            random_prompts(tasks, 16), sampling, max_staleness=None, agent=play
        ) as stream:
            return [run for group in stream for run in group]

    def _serving(self) -> bool:
        return any(engine.state == "serving" for engine in self.client.status().engines)

    def _wait(self, condition: Callable[[], Any]) -> None:
        def holds() -> Any:
            self._trainer.listen()
            time.sleep(0.05)
            return condition()

        until(holds)


def run(samples: int, kills: int, seed: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    began, memory = time.monotonic(), psutil.virtual_memory()
    threshold = min((memory.total - memory.available + MEMORY_ROOM) / memory.total, 0.9)
    with tempfile.TemporaryDirectory() as folder, environment({THRESHOLD_VARIABLE: str(threshold)}):
        config = ServiceConfig(
            model=tiny.save_model(folder),
            engines=2,
            device="cpu",
            max_model_len=128,
            sync={"bucket_mb": 0.04, "timeout_s": 20},
            recovery={"stall_timeout_s": 20, "max_restarts": 4 * kills},
            engine_args={"max_num_seqs": 48, "block_size": 16, "num_gpu_blocks_override": 129},
        )
        with RolloutService.start(config) as service:
            chaos = Chaos(service.client(), {0: folder}, seed)
            result = chaos.run(samples, list(itertools.islice(itertools.cycle(FAULTS), kills)))
            ray_processes = [
                child
                for child in psutil.Process().children()
                if "multiprocessing" not in str(child.cmdline())
            ]
            chaos.faults.seen.update(process for child in ray_processes for process in family(child))
    left = [process.pid for process in chaos.faults.seen if is_running(process)]
    extra = {
        "processes_watched": len(chaos.faults.seen),
        "processes_left": left,
        "seconds": round(time.monotonic() - began),
    }
    return result | extra | {"ok": result["ok"] and not left}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--samples", 9000), ("--kills", 2 * len(FAULTS)), ("--seed", 0)):
        parser.add_argument(flag, type=int, default=default)
    outcome = run(**vars(parser.parse_args()))
    print(json.dumps(outcome, indent=2))
    sys.exit(not outcome["ok"])

"""Sample under continuous syncs while engines, engine cores, the controller and the trainer are killed.

Run: python -m benchmarks.chaos
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import json
import random
import sys
import tempfile
import time
from collections import Counter
from typing import Any

import psutil
import torch

from benchmarks.common import random_prompts, until
from rollout import RolloutClient, RolloutService, Sampling, ServiceConfig, SyncError
from rollout.alignment import audit
from rollout.cluster import family, is_running
from tests import tiny, trainer_process
from trainer_bridge import TrainerBridge

VICTIMS = ("engine", "core", "controller", "trainer")
_GROUP = 4
_SETTINGS: list[dict[str, Any]] = [{}, {"top_p": 0.9}, {"regex": "[a-z ]{30,60}"}, {"stop": ["ee", "t "]}]


def train(pipe: Any, address: str, name: str, first_seed: int) -> None:
    """Pushes for ever. Each attempt has its own weights, and says so first, so a mixed-up version would show."""
    client, model = RolloutClient.connect(name, address), tiny.make_model(0)
    bridge = TrainerBridge(client, model)
    for seed in itertools.count(first_seed):
        model.load_state_dict(tiny.make_model(seed).state_dict())
        pipe.send((client.version + 1, seed))
        try:
            bridge.sync(mode=("direct", "staged")[seed % 2], rolling=seed % 4 == 1)
        except SyncError as error:
            pipe.send(error)
        time.sleep(0.3)


class Chaos:
    def __init__(self, client: RolloutClient, weights: dict[int, Any], seed: int) -> None:
        self.client, self.weights, self._rng = client, weights, random.Random(seed)
        self._lives, self._errors, self.seen = itertools.count(1), Counter[str](), set[psutil.Process]()

    def run(self, samples: int, kills: int) -> dict[str, Any]:
        client, first = self.client, self.client.version
        victims = list(itertools.islice(itertools.cycle(VICTIMS), kills))
        self._rng.shuffle(victims)
        samplings = [Sampling(n=_GROUP, max_tokens=64, seed=1, **settings) for settings in _SETTINGS]
        groups, trajectories, asked = -(-samples // (kills * _GROUP)), [], 0
        self._start_trainer()
        try:
            for wave, victim in enumerate(victims):
                # Each kill lands in a wave of its own, after a fresh sync, whether or not the fleet has healed.
                version = client.version
                until(lambda version=version: self._listen() and client.version > version and self._engines())
                job = client.submit(
                    random_prompts(groups, 12, wave), [samplings[i % 4] for i in range(groups)]
                )
                tokens = self._rng.uniform(2, 12) * len(job)
                until(
                    lambda job=job, tokens=tokens: self._listen() and (job.num_tokens > tokens or job.done())
                )
                self._kill(victim)
                until(lambda job=job: self._listen() and job.done())
                asked += len(job)
                trajectories += [(wave, sample) for sample in job.result()]
        finally:
            self._stop_trainer()
        TrainerBridge(client, {}).close()  # ends a push that the last trainer may have left half done
        done = [sample for _, sample in trajectories]
        report = audit(done, self.weights, tokenizer=tiny.make_tokenizer())
        result = {
            "asked": asked,
            "returned": len(done),
            "distinct": len({(wave, t.prompt_index, t.sample_index) for wave, t in trajectories}),
            "finish_reasons": Counter(t.finish_reason for t in done),
            "kills": Counter(victims),
            "syncs": client.version - first,
            "failed_syncs": self._errors,
            "carried_on_in_mid_request": sum(any(r.cause == "failover" for r in t.resumes) for t in done),
            "crossed_a_sync": sum(len(set(t.versions)) > 1 for t in done),
            "tokens": sum(len(t.token_ids) for t in done),
            "audit": report.summary(),
        }
        whole = asked == len(done) == result["distinct"] and set(result["finish_reasons"]) <= {
            "stop",
            "length",
        }
        return result | {"ok": whole and report.ok and report.checked_tokens == result["tokens"]}

    def _engines(self) -> list[Any]:
        return [engine for engine in self.client.status().engines if engine.state == "serving"]

    def _kill(self, victim: str) -> None:
        if victim == "trainer":
            self._stop_trainer()
            return self._start_trainer()
        until(self._engines)
        status = self.client.status()
        up = [engine for engine in status.engines if engine.pid]
        for pid in [status.controller_pid, *(engine.pid for engine in up)]:
            self.seen.update(family(psutil.Process(pid)))
        engine = self._rng.choice([engine for engine in up if engine.active_requests] or up)
        pids = {"engine": engine.pid, "core": engine.core_pid, "controller": status.controller_pid}
        psutil.Process(pids[victim]).kill()

    def _start_trainer(self) -> None:
        name = self.client.status().name
        self._trainer, self._pipe = trainer_process.start(train, name, 100_000 * next(self._lives))

    def _stop_trainer(self) -> None:
        self._trainer.kill()
        self._trainer.join()
        self._listen()

    def _listen(self) -> bool:
        with contextlib.suppress(EOFError):
            while self._pipe.poll():
                if isinstance(news := self._pipe.recv(), SyncError):
                    self._errors[f"{news.phase} at {news.peer.split('-')[0]}"] += 1
                else:
                    self.weights[news[0]] = functools.partial(tiny.make_model, news[1])
        time.sleep(0.05)
        return True


def run(samples: int, kills: int, seed: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        config = ServiceConfig(model=tiny.save_model(folder), engines=2, device="cpu", max_model_len=128)
        config = config.replace(sync={"bucket_mb": 0.04, "timeout_s": 20}, engine_args={"max_num_seqs": 48})
        with RolloutService.start(config) as service:
            chaos = Chaos(service.client(), {0: folder}, seed)
            result = chaos.run(samples, kills)
            ray_processes = [
                child
                for child in psutil.Process().children()
                if "multiprocessing" not in str(child.cmdline())
            ]
            chaos.seen.update(process for child in ray_processes for process in family(child))
    left = [process.pid for process in chaos.seen if is_running(process)]
    extra = {
        "processes_watched": len(chaos.seen),
        "processes_left": left,
        "seconds": round(time.monotonic() - began),
    }
    return result | extra | {"ok": result["ok"] and not left}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--samples", 5000), ("--kills", 20), ("--seed", 0)):
        parser.add_argument(flag, type=int, default=default)
    outcome = run(**vars(parser.parse_args()))
    print(json.dumps(outcome, indent=2))
    sys.exit(not outcome["ok"])

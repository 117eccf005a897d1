"""What a weight sync costs under load: pause, stall, transfer, recomputation and memory."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from typing import Any

import psutil
import ray

from benchmarks import recipe
from benchmarks.common import change, interleave, judged, random_prompts, ratio, spread, trainer_model, until
from benchmarks.recipe import Broadcaster, RecipeEngine, scratch
from rollout import Job, RolloutService, Sampling, ServiceConfig
from rollout.client.client import service_info
from rollout.cluster import family
from rollout.controller.actor import Controller
from rollout.protocol.calls import call
from rollout.weights.transports.rendezvous import RendezvousServer
from trainer_bridge import TrainerBridge

_LOAD, _CONTEXT = 4, 64


class _Bench:
    def __init__(self, service: RolloutService) -> None:
        self.client = client = service.client()
        self.controller = service_info(client).controller
        self.engines, self.model = service.config.engines, trainer_model(client)
        self.bridge = TrainerBridge(client, self.model)
        first = self.bridge.sync()
        self.transport = first.transport
        self.nbytes, self.bucket_bytes = first.nbytes, service.config.sync.bucket_bytes
        self.device = next(self.model.parameters()).device
        self._rendezvous, ranks = RendezvousServer(ray.util.get_node_ip_address()), service.config.ranks
        usual = "nccl" if first.transport == "nccl" else "gloo"
        group, size = (list(self._rendezvous.address), usual), 1 + self.engines * ranks
        routes = self.controller.call(Controller.watch, None).engines.values()
        joins = [
            call(r.handle, RecipeEngine.join_baseline, *group, 1 + i * ranks, size)
            for i, r in enumerate(routes)
        ]
        self.baseline = Broadcaster(*group, 0, size, self.device)
        ray.get(joins)

    @contextlib.contextmanager
    def under_load(self) -> Iterator[dict[str, float]]:
        """Afterwards, `stall_s` is the longest wait between two arrivals of tokens at the client."""
        sampling = Sampling(max_tokens=service_info(self.client).model.max_model_len, ignore_eos=True)

        def submit() -> Job:
            return self.client.submit(random_prompts(1, _CONTEXT), sampling)

        jobs = [submit() for _ in range(_LOAD * self.engines)]
        until(lambda: min(job.num_tokens for job in jobs) >= 2)
        result, stop = {"stall_s": 0.0}, threading.Event()
        arrivals = [0] * len(jobs)

        def watch() -> None:
            seen = [(job.num_tokens, time.perf_counter()) for job in jobs]
            while not stop.wait(0.01):
                for i, job in enumerate(jobs):
                    if job.num_tokens != seen[i][0]:
                        result["stall_s"] = max(result["stall_s"], time.perf_counter() - seen[i][1])
                        seen[i] = job.num_tokens, time.perf_counter()
                        arrivals[i] += 1
                    if job.done():  # a GPU can fill the context while a large model is still being sent
                        if error := job.result()[0].error:
                            errors.append(error)
                            return
                        jobs[i], seen[i] = submit(), (0, time.perf_counter())

        errors: list[str] = []
        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield result
            before = list(arrivals)
            until(lambda: errors or all(now > then + 2 for now, then in zip(arrivals, before, strict=True)))
            if errors:
                raise RuntimeError(f"the load failed during a sync: {errors[0]}")
        finally:
            stop.set()
            watcher.join()
            for job in jobs:
                job.cancel()
            for job in jobs:
                job.result()

    def ours(self, mode: Any, clear_cache: bool, share: float = 1, loaded: bool = True) -> dict[str, float]:
        change(self.model.parameters(), share)
        until(lambda: self.client.status().kept)
        with self.under_load() if loaded else contextlib.nullcontext({}) as result:
            report = self.bridge.sync(mode=mode, clear_cache=clear_cache, rolling=False)
        until(lambda: self.client.status().kept)  # or its writing would slow the next rival
        figures = {
            "paused_s": report.paused_s,
            "total_s": report.total_s,
            "sent": report.sent_bytes / report.nbytes,
        }
        return result | figures | {"catch_up": 0} | dict(report.phases)

    def unread(self, clear_cache: bool) -> dict[str, float]:
        """A staged sync with no read-back."""
        ray.get(self.controller.on_engines(RecipeEngine.skip_read_back, True))
        result = self.ours("staged", clear_cache)
        ray.get(self.controller.on_engines(RecipeEngine.skip_read_back, False))
        return result

    def recipe(self, clear_cache: bool) -> dict[str, float]:
        source = self.bridge._target.policy
        with self.under_load() as result:
            began = time.perf_counter()
            pauses = self.controller.on_engines(
                RecipeEngine.recipe, [tuple(spec) for spec in source.specs], clear_cache
            )
            for _, tensor in source.tensors():
                self.baseline.broadcast(tensor.contiguous()).wait()
            result |= {"paused_s": max(ray.get(pauses)), "total_s": time.perf_counter() - began}
        return result

    def raw(self) -> dict[str, float]:
        """The same bytes to idle engines, in buckets that need no packing, checking or loading."""
        sizes = [min(self.bucket_bytes, self.nbytes - at) for at in range(0, self.nbytes, self.bucket_bytes)]
        data, began = scratch(sizes, self.device), time.perf_counter()
        self.controller.on_engines(RecipeEngine.post_raw, sizes)
        for bucket in data:
            self.baseline.broadcast(bucket).wait()
        return {"total_s": time.perf_counter() - began}

    def timings(self, rounds: int) -> dict[str, Any]:
        rivals: dict[str, Any] = {
            "raw": self.raw,
            "idle": functools.partial(self.ours, "staged", True, loaded=False),
        }
        deltas = next(self.model.parameters()).element_size() == 2
        for clear in (True, False):
            rivals[f"recipe, clear_cache={clear}"] = functools.partial(self.recipe, clear)
            for mode in ("direct", "staged"):
                rivals[f"{mode}, clear_cache={clear}"] = functools.partial(self.ours, mode, clear)
            rivals[f"unread, clear_cache={clear}"] = functools.partial(self.unread, clear)
            if deltas:
                rivals[f"delta, clear_cache={clear}"] = functools.partial(self.ours, "staged", clear, 0.01)
        rivals["copy"] = lambda: {
            "paused_s": max(ray.get(self.controller.on_engines(RecipeEngine.copy_once)))
        }
        runs = interleave(rivals, rounds)

        def over(ours: str, theirs: str, figure: str, **target: float) -> dict[str, Any]:
            """A rival with two settings of `clear_cache` gives two values a round."""
            sides = [[name for name in runs if name.startswith(side)] for side in (ours, theirs)]
            most = max(map(len, sides))
            values = [
                [run[figure] for name in names * (most // len(names)) for run in runs[name]]
                for names in sides
            ]
            return ratio(*values, **target)

        added = [
            (read["paused_s"] - unread["paused_s"]) / copy["paused_s"]
            for clear in (True, False)
            for read, unread, copy in zip(
                runs[f"staged, clear_cache={clear}"],
                runs[f"unread, clear_cache={clear}"],
                runs["copy"],
                strict=True,
            )
        ]
        kept_kv = [f"{mode}, clear_cache=False" for mode in ("staged", "direct")]
        result = {
            "bytes": self.nbytes,
            "transport": self.transport,
            "seconds": {
                name: {key: spread([r[key] for r in rs]) for key in rs[0]} for name, rs in runs.items()
            },
            "wait_over_recipe": over("staged", "recipe", "total_s"),
            "idle_wait_over_raw": over("idle", "raw", "total_s", at_most=3),
            "staged_pause_over_recipe": over("staged", "recipe", "paused_s"),
            "staged_pause_over_one_copy": over("staged", "copy", "paused_s"),
            "read_back_adds_to_pause_in_copies": spread(added),
            "direct_pause_over_recipe": over("direct", "recipe", "paused_s"),
            "staged_silence_over_direct": over(*kept_kv, "stall_s"),
        }
        if deltas:
            sent = [run["sent"] for name in runs if name.startswith("delta") for run in runs[name]]
            result |= {
                "delta_bytes_sent": judged(spread(sent), at_most=0.05),
                "delta_wait_over_recipe": over("delta", "recipe", "total_s"),
                "delta_pause_over_one_copy": over("delta", "copy", "paused_s"),
            }
        return result

    def recomputation(self) -> dict[str, Any]:
        client, groups, size, length = self.client, 2 * self.engines, 8, 256
        sampling = Sampling(n=size, max_tokens=256, ignore_eos=True)
        job = client.submit(random_prompts(groups, length), sampling)
        until(lambda: job.num_tokens)
        samples = [
            s
            for connection in client._loop._dispatcher.connections.values()
            for s in connection.samples.values()
        ]
        if len(samples) < len(job):
            raise RuntimeError(f"the engines cannot run {len(job)} samples at once: raise max_num_seqs")
        until(lambda: all(len(sample.columns) >= 3 for sample in samples))
        client.pause()
        before, counts = self.controller.totals()["prefill_tokens"], [len(s.columns) for s in samples]
        self.bridge.sync(clear_cache=True)
        client.resume()
        until(lambda: all(len(s.columns) >= n + 3 for s, n in zip(samples, counts, strict=True)))
        job.cancel()
        recomputed = self.controller.totals()["prefill_tokens"] - before
        return {
            "recomputed_tokens": recomputed,
            "whole_contexts": groups * size * length + sum(counts),
            "times_each_prompt": judged(
                spread([(recomputed - sum(counts)) / (groups * length)]), at_most=1.25
            ),
        }

    def memory(self, syncs: int) -> dict[str, Any]:
        """Resident memory above the level before the first direct sync. On a GPU this is host memory only."""
        engine = self.client.status().engines[0]
        sides = {"trainer": [psutil.Process()]}
        if engine.node == ray.util.get_node_ip_address():
            sides["engine"] = family(psutil.Process(engine.core_pid))

        def level() -> dict[str, int]:
            return {side: max(p.memory_info().rss for p in processes) for side, processes in sides.items()}

        self.bridge.close()
        self.bridge = TrainerBridge(self.client, self.model)
        start, stop, levels = level(), threading.Event(), []
        peak = dict(start)

        def watch() -> None:
            while not stop.wait(0.005):
                peak.update({side: max(peak[side], rss) for side, rss in level().items()})

        watcher = threading.Thread(target=watch)
        watcher.start()
        for _ in range(syncs):
            self.bridge.sync(mode="direct", rolling=False, delta=False)
            levels.append(level())
        stop.set()
        watcher.join()
        return {"syncs": syncs} | {
            side: {
                "peak_above_start_mb": round((peak[side] - start[side]) / 1e6, 1),
                "growth_after_tenth_sync_mb": round(
                    (levels[-1][side] - levels[min(9, syncs - 1)][side]) / 1e6, 1
                ),
            }
            for side in sides
        }


def run(config: ServiceConfig, rounds: int, syncs: int) -> dict[str, Any]:
    # A cluster's nodes have the package, but not this folder.
    ray.cloudpickle.register_pickle_by_value(recipe)
    if config.device == "cpu":  # the recipe has no shared memory, and both sides must use one wire
        config = config.replace(sync={"transport": "gloo"})
    with RolloutService._start(config, engine_class=RecipeEngine) as service:
        bench = _Bench(service)
        result = {"engines": config.engines, "memory": bench.memory(syncs)}
        return result | bench.timings(rounds) | {"recomputation": bench.recomputation()}

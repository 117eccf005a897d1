"""Runs the matrix of `rollout verify` on real engines."""

from __future__ import annotations

import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import ray
import torch

from rollout import cluster
from rollout.alignment import audit, replay_tails
from rollout.checks.matrix import DRILLS, Case, CaseResult, Matrix, plan, tight_config
from rollout.client.client import RolloutClient, service_info
from rollout.config import ServiceConfig
from rollout.controller.placement import demand
from rollout.engine.actor import EngineActor
from rollout.engine.worker.drills import LOAD_FAULTS
from rollout.errors import ServiceError
from rollout.models import checkpoint
from rollout.models.float32 import restore_float32
from rollout.models.pretrained import load_language_model
from rollout.sampling import Sampling
from rollout.service import RolloutService
from rollout.types import SyncReport, Trajectory
from scheduler_ext import core_calls

Push = Callable[..., SyncReport]
"""`push(client, model, clear_cache=...)`. It is handed in, since `rollout` does not import the bridge."""

# These prompts are short and repetitive, so that ngram drafts are accepted.
_PROMPTS = (
    "one two three one two three one two",
    "The cat sat on the mat. The cat sat",
    "def add(a, b):\n    return a +",
    "Q: Why is the sky blue?\nA:",
    "a b a b a b a b a b a b",
    "Once upon a time there was a",
    "1, 2, 3, 4, 1, 2, 3, 4, 1,",
)
_SAMPLINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 40},
)
_SCHEMA = {
    "type": "object",
    "properties": {"story": {"type": "string"}, "moral": {"type": "string"}, "stars": {"type": "integer"}},
    "required": ["story", "moral", "stars"],
}
_NOISE = 0.1


def verify(
    config: ServiceConfig,
    push: Push,
    *,
    address: str | None = None,
    samples: int | None = None,
    max_tokens: int | None = None,
    quick: bool = False,
    fault: str | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Matrix:
    plan(config, "cpu", quick, fault)  # refuses an unknown fault before anything starts
    cluster.acquire(address, trainer_gpus=config.trainer_gpus)
    try:
        device = demand.resolve_device(config, cluster.resources())
        if config.sync.transport in ("nccl", "ipc"):
            # `auto` is NCCL too wherever this process has a GPU to push from.
            config = config.replace(sync={"transport": "auto"})
        cases, skipped = plan(config, device, quick, fault)
        matrix = Matrix([], skipped)
        if device == "cpu":
            skipped.append("GPU kernels and CUDA graphs: the engines ran on the CPU")
        samples = samples or (4 if device == "cpu" else 64)
        max_tokens = max_tokens or (48 if device == "cpu" else 320)
        transports: set[str] = set()
        on_gpu = False
        for (async_scheduling, _), group in itertools.groupby(
            cases, lambda c: (c.async_scheduling, c.speculation)
        ):
            batch = list(group)
            tight, crowd = tight_config(config, device, batch[-1], samples, max_tokens)
            progress(f"Starting engines for {batch[0].name.partition(':')[0]}")
            switches = {
                "async_scheduling": async_scheduling,
                "drills": fault is not None,
                "kv_requests": samples,
            }
            try:
                service = RolloutService._start(tight, **switches)
            except ServiceError as error:
                if fault or not matrix.rows:
                    raise
                skipped.append(f"{batch[0].name.partition(':')[0]}, since its engines did not start: {error}")
                continue
            with service:
                runner = _Runner(service.client(), push, max_tokens)
                on_gpu = runner.device != "cpu"
                matrix.tokenizer = runner.tokenizer
                for case in batch:
                    progress(f"Running {case.name}")
                    matrix.rows.append(
                        runner.run(case, (crowd if case.preemption else samples) * config.engines)
                    )
                transports |= runner.transports
        if config.colocate and device == "cuda":
            skipped.append("CUDA IPC: the weights were pushed from host memory; `rollout doctor` tests it")
        elif "nccl" not in transports:
            lack = "there is no GPU" if device == "cpu" else "none of trainer_gpus is on this process's node"
            skipped.append("NCCL: no weights went over it" + ("" if on_gpu else f", since {lack}"))
        return matrix
    finally:
        cluster.release()


class _Runner:
    """Runs cases on one service. Version n is the checkpoint with noise seeded by n, made when needed."""

    def __init__(self, client: RolloutClient, push: Push, max_tokens: int) -> None:
        self._colocated = service_info(client).launch.config.colocate
        gpus = client.trainer_gpus() if torch.cuda.is_available() and not self._colocated else []
        self.device = f"cuda:{gpus[0]}" if gpus else "cpu"
        """The device that pushes and rescores. It is never an engine's GPU."""
        self.tokenizer = service_info(client).codec.tokenizer
        self.transports: set[str] = set()
        self._client, self._push, self._max_tokens = client, push, max_tokens
        self._args = service_info(client).launch.config.engine_args
        self._folder = checkpoint.locate_policy(service_info(client).launch.config)
        self._control: list[Trajectory] | None = None

    def run(self, case: Case, count: int) -> CaseResult:
        client, before, first = self._client, self._counters(), self._client.version
        samples, seconds = self._generate(case, count)
        growth = self._counters()
        growth.subtract(before)
        if case.fault in LOAD_FAULTS:
            growth["faults_fired"] += sum(self._on_engines(EngineActor.drill_load, None))
        weights: dict[int, Any] = {
            v: functools.partial(self._model, v) for v in range(first, client.version + 1)
        }
        if not first and service_info(client).model.quantization:
            weights[0] = (
                self._folder
            )  # a published one's bits need not come back from its dequantised weights
        comparable = not (case.grammar or case.preemption or case.fault)
        control = self._control if comparable else None
        report = audit(samples, weights, tokenizer=self.tokenizer, control=control)
        if self._control is None:
            self._control = samples
        if case.clear_cache and not case.grammar:
            replay = replay_tails(samples, client.generate)
            report.findings += replay.findings
            report.inconclusive += [f"in the replay, {reason}" for reason in replay.inconclusive]
        return CaseResult(case, report, sum(len(sample.token_ids) for sample in samples) / seconds, growth)

    def _generate(self, case: Case, count: int) -> tuple[list[Trajectory], float]:
        """The samples, and the seconds that they took, not counting the pause."""
        client, provoked_by = self._client, DRILLS[case.fault].provoked_by if case.fault else None
        prompts: list[Any] = [f"{i}. {_PROMPTS[i % len(_PROMPTS)]}" for i in range(count)]
        if case.fault == "grammar-rollback":
            prompts = [self._ending_everywhere()] * count
        began, held = time.perf_counter(), 0.0
        job = client.submit(prompts, [self._sampling(case, i) for i in range(count)])
        if case.clear_cache is not None or case.fault:
            while job.num_tokens < 2 * count and not job.done():
                time.sleep(0.002)
            client.pause()
            held = time.perf_counter()
            if case.fault in LOAD_FAULTS:
                self._on_engines(EngineActor.drill_load, case.fault)
            elif case.fault:
                self._on_engines(EngineActor.drill, core_calls.rollout_arm, case.fault)
            if provoked_by == "preempt":
                self._on_engines(EngineActor.drill, core_calls.rollout_preempt, 4)
            if sleeps := self._colocated and case.clear_cache and not case.fault:
                client.sleep()
            if case.clear_cache is not None:
                report = self._push(client, self._model(client.version + 1), clear_cache=case.clear_cache)
                self.transports.add(report.transport)
            if sleeps:
                client.wake()
            held = time.perf_counter() - held
            client.resume()
        return job.result(), time.perf_counter() - began - held

    def _ending_everywhere(self) -> list[int]:
        """A prompt in which EOS follows each digit, so that a drafter proposes it after any."""
        codec = service_info(self._client).codec
        digits = [codec.encode_text(digit, special_tokens=False)[-1] for digit in "0123456789" * 2]
        return [token for digit in digits for token in (digit, codec.model.eos_token_ids[0])]

    def _sampling(self, case: Case, position: int) -> Sampling:
        settings: dict[str, Any] = dict(
            _SAMPLINGS[position % len(_SAMPLINGS)], max_tokens=self._max_tokens, seed=0
        )
        if case.fault == "grammar-rollback":
            codec = service_info(self._client).codec
            settings["regex"] = "[0-9]+"  # it may end anywhere, and under this bias the model never ends it
            settings["logit_bias"] = dict.fromkeys(codec.model.eos_token_ids, -100)
        elif case.grammar and position % 3 == 2 and not case.preemption:
            settings["json_schema"] = _SCHEMA
        elif case.grammar:
            settings["regex"] = r"[ -~]+\x00"  # it ends only with a character that models do not choose
        return Sampling(**settings, ignore_eos=case.preemption or case.fault is not None)

    @torch.no_grad()
    def _model(self, version: int) -> torch.nn.Module:
        model = load_language_model(
            self._folder,
            dtype=getattr(torch, service_info(self._client).model.dtype),
            trust_remote_code=self._args.get("trust_remote_code", False),
        ).to(self.device)
        restore_float32(model, self._folder)
        generator = torch.Generator(self.device).manual_seed(version)
        if version:
            for weight in model.parameters():
                noise = torch.randn(weight.shape, generator=generator, device=self.device)
                weight.data = weight * (1 + _NOISE * noise).to(weight.dtype)
        return model

    def _on_engines(self, *call: Any) -> list[Any]:
        return ray.get(service_info(self._client).controller.on_engines(*call), timeout=300)

    def _counters(self) -> Counter[str]:
        totals = service_info(self._client).controller.totals()
        totals["restarts"] = self._client.status().restarts
        return totals

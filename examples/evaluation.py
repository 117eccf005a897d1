"""The reward on prompts that are never trained on: sampled before and after a run, and greedy while it goes on."""

from concurrent.futures import Future, ThreadPoolExecutor
from statistics import fmean, pstdev
from typing import Any

from tasks import Task

from rollout import RolloutClient, RolloutError, Sampling, Trajectory


class Evaluator:
    """Generates on a thread, ahead of the training samples and all under one version."""

    def __init__(self, client: RolloutClient, task: Task, max_tokens: int) -> None:
        self._client, self._task, self._max_tokens = client, task, max_tokens
        self._thread = ThreadPoolExecutor(1)
        self._running: list[Future[tuple[int, list[Trajectory]]]] = []

    def sampled(self, count: int, seed: int) -> dict[str, Any]:
        n = -(-count // len(self._task.unseen))
        print(f"Evaluating {n * len(self._task.unseen)} samples of unseen prompts", flush=True)
        return self._report(*self._generate(Sampling(n=n, max_tokens=self._max_tokens, seed=seed)))

    def begin_greedy(self) -> None:
        sampling = Sampling(max_tokens=self._max_tokens, temperature=0)
        self._running.append(self._thread.submit(self._generate, sampling))

    def collect(self) -> list[dict[str, Any]]:
        """Wait for the greedy evaluations that were begun."""
        running, self._running = self._running, []
        return [self._report(*each.result()) for each in running]

    def _generate(self, sampling: Sampling) -> tuple[int, list[Trajectory]]:
        with self._client.pin_version() as version:
            return version, self._client.generate(self._task.unseen, sampling, priority=1)

    def _report(self, version: int, samples: list[Trajectory]) -> dict[str, Any]:
        if error := next((sample.error for sample in samples if sample.error), None):
            raise RolloutError(f"an evaluation sample failed: {error}")
        rewards, example = (
            self._task.rewards(samples),
            samples[0].metadata["extra_info"]["text"] + samples[0].text,
        )
        print(
            f"  version {version} on unseen prompts: reward {fmean(rewards):.3f}, such as {example!r}",
            flush=True,
        )
        error_of_mean = pstdev(rewards) / len(rewards) ** 0.5
        return {
            "version": version,
            "reward": fmean(rewards),
            "standard_error": error_of_mean,
            "example": example,
        }

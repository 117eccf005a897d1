"""The runs that real and simulated engines are given. A seed fixes them, so every policy gets the same."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from typing import NamedTuple


class Step(NamedTuple):
    """One turn of a run, and the tool call after it."""

    sampled: int
    observed: int
    wait_s: float


@dataclass(frozen=True)
class Workload:
    """Lengths and waits are lognormal around these medians. A group shares its prompt, and how hard its task is."""

    prompt: int
    group_size: int
    batch: int
    """Groups in a training step."""
    context: int
    reply: int
    turns: int = 1
    observation: int = 0
    wait_s: float = 0.0
    staleness: int = 1

    @property
    def has_turns(self) -> bool:
        return self.turns > 1

    @property
    def max_tokens(self) -> int:
        return min(8 * self.reply, self.context) if self.has_turns else self.context - self.prompt

    def runs(self, index: int, seed: int) -> list[list[Step]]:
        rng = random.Random(f"{seed}-{index}")
        difficulty = rng.gauss(0, 1)
        return [self._run(rng, difficulty) for _ in range(self.group_size)]

    def _run(self, rng: random.Random, difficulty: float) -> list[Step]:
        def around(median: float, sigma: float) -> int:
            return max(round(median * rng.lognormvariate(0, sigma)), 1)

        if not self.has_turns:
            return [Step(min(around(self.reply * math.exp(0.8 * difficulty), 0.6), self.max_tokens), 0, 0)]
        steps, left = list[Step](), self.context - self.prompt
        for _ in range(around(self.turns * math.exp(0.25 * difficulty), 0.2)):
            sampled, observed = min(around(self.reply, 0.8), self.max_tokens), around(self.observation, 0.8)
            if (left := left - sampled - observed) < 0 and steps:
                break
            steps.append(Step(sampled, observed, self.wait_s * rng.lognormvariate(0, 1.2)))
        return [*steps[:-1], Step(steps[-1].sampled, 0, 0)]

    def length(self, run: list[Step]) -> int:
        return self.prompt + sum(step.sampled + step.observed for step in run)

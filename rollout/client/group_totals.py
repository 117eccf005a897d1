"""Sums up groups as flat metrics, in memory that does not grow with their number. Pure."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import get_args

from rollout.client.tree import failed
from rollout.storage.record import JUDGED, Fate, reward_of, sampled_tokens
from rollout.types import Trajectory


class GroupTotals:
    """A run is a sample, or an agent's trajectories that have one `sample_index`. One that failed has no reward."""

    def __init__(self) -> None:
        self._sums = defaultdict[str, float](float)
        self._parts = defaultdict[str, list[float]](lambda: [0.0, 0.0])
        """The sum and the count of each named part of the rewards."""
        self._longest = self._stalest = 0

    def add(self, fate: Fate, trajectories: Sequence[Trajectory], staleness: int = 0) -> None:
        sums = self._sums
        sums[fate] += 1
        for run in _runs(trajectories):
            tokens, results = sum(map(sampled_tokens, run)), [each for each in run if not failed(each)]
            sums["sampled"] += tokens
            for timing in (timing for each in run for timing in each.timings):
                sums["prefilled"] += timing.prefill_tokens
                sums["cached"] += timing.cached_tokens
            if fate != "dropped":
                sums["runs"] += 1
                sums["failed_runs"] += not results
            if fate == "taken" and results:
                sums["taken_runs"] += 1
                sums["taken_tokens"] += tokens
                sums["prompt_tokens"] += len(run[0]._stored("prompt_ids"))
                sums["turns"] += sum(len(each.turns) for each in run) or 1
                sums["forks"] += len(run) - 1
                sums["truncated"] += results[-1].finish_reason == "length"
                self._longest = max(self._longest, tokens)
        if fate == "taken":
            sums["staleness"] += staleness
            self._stalest = max(self._stalest, staleness)
        self.add_rewards(fate, trajectories)

    def add_rewards(self, fate: Fate, trajectories: Sequence[Trajectory], sign: int = 1) -> None:
        """With a `sign` of -1 it takes back those that it was given."""
        if fate not in JUDGED:
            return
        sums, rewards = self._sums, []
        for run in _runs(trajectories):
            rewarded = next((each for each in run if reward_of(each) is not None), None)
            if rewarded is None or (reward := reward_of(rewarded)) is None:
                continue
            rewards.append(reward)
            sums["all_reward"] += sign * reward
            sums["all_rewarded"] += sign
            if fate == "taken":
                sums["reward"] += sign * reward
                sums["squares"] += sign * reward * reward
                sums["rewarded"] += sign
                for name, value in rewarded.rewards.items():
                    self._parts[name][0] += sign * value
                    self._parts[name][1] += sign
        if len(rewards) > 1:
            sums["compared"] += sign
            sums["alike"] += sign * (min(rewards) == max(rewards))

    def metrics(self, seconds: float) -> dict[str, float]:
        """A mean of nothing is left out."""
        sums, fates = self._sums, get_args(Fate)
        groups = sum(sums[fate] for fate in fates)
        ratios = {
            **{f"groups/{fate}_share": (sums[fate], groups) for fate in fates if fate != "taken"},
            "runs/failed_share": (sums["failed_runs"], sums["runs"]),
            "runs/turns_mean": (sums["turns"], sums["taken_runs"]),
            "runs/forks_mean": (sums["forks"], sums["taken_runs"]),
            "reward/mean": (sums["reward"], sums["rewarded"]),
            "reward/unfiltered_mean": (sums["all_reward"], sums["all_rewarded"]),
            "reward/all_alike_share": (sums["alike"], sums["compared"]),
            **{f"reward/part/{name}": (*both,) for name, both in self._parts.items() if name != "reward"},
            "length/mean": (sums["taken_tokens"], sums["taken_runs"]),
            "length/prompt_mean": (sums["prompt_tokens"], sums["taken_runs"]),
            "length/truncated_share": (sums["truncated"], sums["taken_runs"]),
            "staleness/mean": (sums["staleness"], sums["taken"]),
            "tokens/sampled_per_s": (sums["sampled"], seconds),
            "tokens/taken_per_s": (sums["taken_tokens"], seconds),
            "cache/hit_rate": (sums["cached"], sums["cached"] + sums["prefilled"]),
        }
        metrics = {f"groups/{fate}": sums[fate] for fate in fates} | _quotients(ratios)
        metrics |= {f"tokens/{name}": sums[name] for name in ("sampled", "prefilled")}
        if sums["taken"]:
            metrics |= {"length/max": float(self._longest), "staleness/max": float(self._stalest)}
        if (mean := metrics.get("reward/mean")) is not None:
            metrics["reward/std"] = math.sqrt(max(sums["squares"] / sums["rewarded"] - mean * mean, 0))
        return metrics


def _quotients(ratios: Mapping[str, tuple[float, ...]]) -> dict[str, float]:
    return {name: total / count for name, (total, count) in ratios.items() if count > 0}


def _runs(trajectories: Sequence[Trajectory]) -> list[list[Trajectory]]:
    runs = defaultdict[int, list[Trajectory]](list)
    for each in trajectories:
        runs[each.sample_index].append(each)
    return list(runs.values())

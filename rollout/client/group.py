"""The samples of one prompt, as a stream hands them out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from rollout.client.agent_run import Reward, Run, as_rewards
from rollout.client.tree import failed
from rollout.errors import InputError
from rollout.types import Trajectory


class Group(list[Trajectory]):
    """The `n` samples of one prompt, or the trajectories of an agent's `n` runs."""

    prompt_index: int
    """The prompt's position in the stream."""
    metadata: dict[str, Any]
    """The other keys of a `{"prompt": ...}` item."""
    staleness: int
    """How many pushes had changed its weights, between its oldest token and when it was handed out."""
    runs: Sequence[Run] = ()
    """Of a stream that has an agent."""
    error: str | None = None
    """Set if it holds only failed samples. `keep` has not accepted such a group."""
    failed: Sequence[Trajectory] = ()
    """Of a stream that has `keep`: its failed samples, which are not in the list, nor their runs in `runs`."""
    _on_rewards: Callable[[], None] | None = None

    def set_rewards(self, rewards: Iterable[Reward | None]) -> None:
        """A number, or a mapping of named parts, for each sample or for each of `runs`. A failed one gets none.

        They become the trajectories' `rewards`, and reach the stream's metrics and its record. Call it in `keep`, or
        at any time after you have the group.
        """
        samples = [run.trajectories for run in self.runs] or [[each] for each in self]
        if isinstance(rewards, str | dict) or not isinstance(rewards, Iterable):
            raise InputError(f"set_rewards takes a sequence of rewards, not {rewards!r:.80}")
        if len(given := list(rewards)) != len(samples):
            raise InputError(
                f"the group has {len(samples)} {'runs' if self.runs else 'samples'}, and got {len(given)} rewards"
            )
        parts = [
            {} if all(map(failed, trajectories)) else as_rewards(reward)
            for trajectories, reward in zip(samples, given, strict=True)
        ]
        totals = [math.fsum(each.values()) if each else None for each in parts]
        for trajectories, named, total in zip(samples, parts, totals, strict=True):
            for each in trajectories:
                each.rewards = dict(named)
                if self.runs:
                    each.metadata.pop("reward", None)
                    each.metadata |= {} if total is None else {"reward": total}
        if self.runs:
            self.runs = [
                replace(run, reward=total, rewards=named)
                for run, named, total in zip(self.runs, parts, totals, strict=True)
            ]
        if self._on_rewards:
            self._on_rewards()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no stream."""
        return {name: value for name, value in vars(self).items() if name != "_on_rewards"}


def split_failed(whole: Group) -> tuple[Group, Group]:
    """Its results, and its failed samples."""
    results = Group(each for each in whole if not failed(each))
    errors = Group(filter(failed, whole))
    for part in (results, errors):
        vars(part).update(vars(whole))
    if whole.runs:
        results.runs = [run for run in whole.runs if run.error is None]
        errors.runs = [run for run in whole.runs if run.error is not None]
    causes = [*(run.error for run in errors.runs), *(each.error or each.finish_reason for each in errors)]
    results.failed, errors.error = list(errors), next(iter(causes), None)
    return results, errors

"""What an episode and a gateway session have in common, beside their tree of turns."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rollout.client.run_claims import RunClaims
from rollout.client.tree import failed
from rollout.common.plain import unwrap
from rollout.errors import InputError, one_line
from rollout.prompts.codec import Codec
from rollout.protocol.columns import TokenColumns
from rollout.types import Trajectory

Reward = float | Mapping[str, float]
"""A number, or named parts, which are summed."""


@dataclass(frozen=True)
class Run:
    """One run of an agent, in a `Group`. Its trajectories have its place in `group.runs` as their `sample_index`."""

    trajectories: list[Trajectory]
    reward: float | None
    forks: dict[str, int]
    error: str | None = None
    """Why it failed. Its trajectories then end as `error`, which keeps them out of a batch's loss."""
    timed_out: bool = False
    """It was cut off at `agent_timeout_s`, and has the stream's `timeout_reward`."""
    rewards: dict[str, float] = field(default_factory=dict)
    """The named parts of `reward`. A plain number is the one part `reward`."""


class AgentRun(abc.ABC):
    """One run of an agent: its labels, its reward and its trajectories."""

    def __init__(
        self,
        codec: Codec,
        prompt_index: int,
        sample_index: int,
        metadata: Mapping[str, Any],
        claims: RunClaims,
    ) -> None:
        self.metadata = dict(metadata)
        """Goes into each trajectory's."""
        self._codec, self._indices = codec, (prompt_index, sample_index)
        self._claims = claims
        self.run_id = claims.run_id
        """Each of its trajectories has it."""
        self._rewards: dict[str, float] = {}
        self._min_version = 0
        self._has_bad_prompt = False
        """Its first prompt was refused, so no run of its task can begin."""

    @property
    def reward(self) -> float | None:
        """Set it to a number, or to a mapping of named parts, whose sum it then is.

        Each trajectory has it as `metadata["reward"]`, unless the run has an `error`.
        """
        return math.fsum(self._rewards.values()) if self._rewards else None

    @reward.setter
    def reward(self, value: Any) -> None:
        self._rewards = as_rewards(value)

    @property
    def rewards(self) -> dict[str, float]:
        """The named parts of `reward`."""
        return dict(self._rewards)

    def reward_turn(self, value: float) -> None:
        """Add to the reward of the latest turn that has tokens. It is no part of the run's `reward`."""
        if not self._reward_turn(as_number(value, "a turn's reward")) and self.error is None:
            raise InputError("reward_turn rewards the latest turn, and none has been sampled")

    @property
    @abc.abstractmethod
    def error(self) -> str | None:
        """Why the service left a turn unanswered that no retry got past. All its trajectories have then failed."""

    @property
    @abc.abstractmethod
    def forks(self) -> dict[str, int]:
        """For each cause, how many trajectories it added to the first."""

    @abc.abstractmethod
    def trajectories(self) -> list[Trajectory]:
        """Everything so far. Each sampled token is in the loss mask of exactly one."""

    @abc.abstractmethod
    def _reward_turn(self, reward: float) -> bool:
        """False if there is no turn yet."""

    @abc.abstractmethod
    def _close(self, timed_out: bool = False) -> None:
        """Cancel what is being sampled, and take no more turns. After a timeout, a turn that is cut off is no fault."""

    def _conclude(self, error: str | None, reward: Any, timed_out: bool) -> Run:
        """End it for a stream. `error` is the agent's, and `reward` what it returned."""
        self._close(timed_out)
        return self._as_run(self._take_result(reward) or error, timed_out)

    def _as_run(self, error: str | None, timed_out: bool) -> Run:
        trajectories, error = self.trajectories() or [self._blank()], error or self.error
        if error is None and not any(each.turns for each in trajectories):
            error = trajectories[0].error or "the agent sampled nothing"
        elif error is None and (trajectories[-1].finish_reason == "error" or all(map(failed, trajectories))):
            error = (
                trajectories[-1].error or "the agent hung up on every reply: end a reply early with `stop`"
            )
        if error is not None:
            for each in trajectories:
                each.metadata = dict(self.metadata)  # without the reward
            return failed_run(trajectories, self.forks, error)
        if timed_out:
            last = next(each for each in reversed(trajectories) if not failed(each))
            last.finish_reason, last.stop_string = "length", None
        return Run(trajectories, self.reward, self.forks, timed_out=timed_out, rewards=self.rewards)

    def _take_result(self, reward: Any) -> str | None:
        """Returns what is wrong with the agent's reward or metadata, in which it may have left anything."""
        try:
            if reward is not None:
                self.reward = reward
            self.metadata = dict(self.metadata)
        except Exception as wrong:  # noqa: BLE001
            self.metadata = {}
            return f"the agent's reward or metadata is refused: {one_line(wrong)}"
        return None

    def _blank(self) -> Trajectory:
        """A trajectory with the labels and no token."""
        model = self._codec.model
        return Trajectory(
            [],
            **TokenColumns.empty().to_fields(),
            finish_reason="stop",
            prompt_index=self._indices[0],
            sample_index=self._indices[1],
            dtype=model.dtype,
            quantization=model.quantization,
            eos_token_ids=model.eos_token_ids,
            sampler=model.sampler,
            strict_json=True,
            run_id=self.run_id,
            **self._labels(self.error is None),
        )

    def _labels(self, is_sound: bool) -> dict[str, Any]:
        """A trajectory's `metadata` and `rewards`."""
        if is_sound and self._rewards:
            return {"metadata": self.metadata | {"reward": self.reward}, "rewards": self.rewards}
        return {"metadata": dict(self.metadata), "rewards": {}}

    def _completed(self, whole: Trajectory) -> Trajectory:
        """With its text, and with the run's error."""
        if (error := self.error) is not None:
            whole.turn_rewards = []
            if not failed(whole):
                whole.finish_reason, whole.error = "error", error
        return whole._replace(
            text=functools.partial(self._codec.backend.decode, whole._stored("token_ids")[:])
        )


def failed_run(trajectories: list[Trajectory], forks: dict[str, int], error: str) -> Run:
    ended = [
        each._replace(finish_reason="error", error=each.error or error, rewards={}, turn_rewards=[])
        for each in trajectories
    ]
    return Run(ended, None, forks, error)


def as_rewards(value: Any) -> dict[str, float]:
    """The named parts of a `Reward`. None has none."""
    if (reward := unwrap(value)) is None:
        return {}
    if not isinstance(reward, Mapping):
        return {"reward": as_number(reward, "a reward")}
    if not reward or not all(isinstance(name, str) and name.isprintable() for name in reward):
        raise InputError(f"a reward's parts must be one or more, with names for keys, not {reward!r:.80}")
    return {name: as_number(part, f"the reward {name!r:.80}") for name, part in reward.items()}


def as_number(value: Any, what: str) -> float:
    if not isinstance(number := unwrap(value), int | float) or not abs(number) < 1e300:
        raise InputError(f"{what} must be a finite number, not {number!r:.80}")
    return float(number)

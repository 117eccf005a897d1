"""What an episode and a gateway session have in common, beside their tree of turns."""

from __future__ import annotations

import abc
import functools
from collections.abc import Mapping
from typing import Any

from rollout.client.run_claims import RunClaims
from rollout.client.tree import failed
from rollout.common.plain import unwrap
from rollout.errors import InputError
from rollout.prompts.codec import Codec
from rollout.protocol.columns import TokenColumns
from rollout.types import Trajectory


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
        self._reward: float | None = None
        self._min_version = 0
        self._has_bad_prompt = False
        """Its first prompt was refused, so no run of its task can begin."""

    @property
    def reward(self) -> float | None:
        """If it is set, each trajectory has it as `metadata["reward"]`, unless the run has an `error`."""
        return self._reward

    @reward.setter
    def reward(self, value: Any) -> None:
        self._reward = as_reward(value)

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
    def _close(self) -> None:
        """Cancel what is being sampled, and take no more turns."""

    @abc.abstractmethod
    def _time_out(self) -> None:
        """The same, but a turn that is cut off is no fault."""

    def _blank(self) -> Trajectory:
        """A trajectory with the labels and no token."""
        model, is_rewarded = self._codec.model, self._reward is not None and self.error is None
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
            metadata=self.metadata | ({"reward": self._reward} if is_rewarded else {}),
            strict_json=True,
        )

    def _completed(self, whole: Trajectory) -> Trajectory:
        """With its text, and with the run's error."""
        if (error := self.error) is not None and not failed(whole):
            whole.finish_reason, whole.error = "error", error
        whole.text = functools.partial(self._codec.backend.decode, list(whole.token_ids))
        return whole


def as_reward(value: Any) -> float | None:
    if (reward := unwrap(value)) is None:
        return None
    if not isinstance(reward, int | float) or not abs(reward) < 1e300:
        raise InputError(f"a reward must be a finite number or None, not {reward!r:.80}")
    return float(reward)

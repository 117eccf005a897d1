"""The reference model of a KL term: a second service, or a frozen copy of the policy in this process."""

from collections.abc import Callable

import torch
from learner import load_policy

from rollout import RolloutClient, RolloutError, Trajectory
from trainer_bridge import padded_batch, token_logprobs

Reference = Callable[[list[Trajectory]], list[list[float]]]
"""Gives the logprobs of each sample's tokens."""


def served(client: RolloutClient) -> Reference:
    def logprobs(samples: list[Trajectory]) -> list[list[float]]:
        scores = client.score(samples)
        if error := next((score.error for score in scores if score.error), None):
            raise RolloutError(f"the reference could not score a sample: {error}")
        return [score.logprobs for score in scores]

    return logprobs


def frozen(name: str, device: str) -> Reference:
    model = load_policy(name).to(device)

    @torch.no_grad()
    def logprobs(samples: list[Trajectory]) -> list[list[float]]:
        batch = padded_batch(samples).to(device)
        return [
            row[mask].tolist()
            for row, mask in zip(token_logprobs(model, batch), batch.loss_mask, strict=True)
        ]

    return logprobs

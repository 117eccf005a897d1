"""The reference model of a KL term: a second service, or a frozen copy of the policy in this process."""

from collections.abc import Callable

import torch
from learner import MAX_TOKENS, batch_maker, load_policy

from rollout import RolloutClient, RolloutError, Trajectory
from trainer_bridge import micro_batches, token_logprobs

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
        rows: list[list[float]] = [[] for _ in samples]
        batches = micro_batches(samples, MAX_TOKENS, batch_maker(model))
        for batch, indices in zip(batches, batches.indices, strict=True):
            scores = token_logprobs(model, batch := batch.to(device))
            for index in indices:
                rows[index] = scores[batch.loss_mask & (batch.trajectory_index == index)].tolist()
        return rows

    return logprobs

"""The turns after tool calls in TRL's loop, and each row's whole trajectory once the loop has ended."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from rollout.client.client import RolloutClient, service_info
from rollout.client.job import wait
from rollout.client.tree import Node, failed, join
from rollout.errors import ServiceError
from rollout.sampling import sample_seed
from rollout.types import Trajectory


class ToolTurns:
    """TRL does not say which rows go on, so a turn is found again by its tokens. `budget` is for a whole row."""

    def __init__(self, client: RolloutClient, firsts: Sequence[Trajectory], budget: int) -> None:
        self._client, self._firsts, self._budget = client, firsts, budget
        self._turns: defaultdict[tuple[int, ...], list[Trajectory]] = defaultdict(list)
        self._rounds = 0

    def sample(self, contexts: Sequence[list[int]]) -> list[Trajectory]:
        """A context that has used up its budget gets an empty turn."""
        self._rounds += 1
        codec, wanted, firsts = service_info(self._client).codec, {}, iter(self._firsts)
        for row, ids in enumerate(contexts):  # they are in the order of their rows
            first = next(each for each in firsts if _begins(ids, each))
            if (room := min(len(first.prompt_ids) + self._budget, codec.model.max_model_len) - len(ids)) > 0:
                seed = sample_seed(first.sampling.seed or 0, self._rounds, row)
                sampling = first.sampling.model_copy(update={"n": 1, "max_tokens": room, "seed": seed})
                wanted[row] = codec.prepare(first.prompt_index, ids, sampling, seed)
                wanted[row].first_sample = first.sample_index
        turns = wait(self._client._loop.submit(list(wanted.values())))
        for turn in turns:
            self._turns[tuple(turn.prompt_ids)].append(turn)
        by_row = dict(zip(wanted, turns, strict=True))
        return [by_row.get(row) or Trajectory(ids, [], [], []) for row, ids in enumerate(contexts)]

    def joined(self, completions: Sequence[list[int]], masks: Sequence[list[int]]) -> list[Trajectory]:
        """From the ids that TRL will train on, which must be the ones that were sampled."""
        return [self._join(*row) for row in zip(self._firsts, completions, masks, strict=True)]

    def _join(self, first: Trajectory, ids: list[int], mask: list[int]) -> Trajectory:
        if failed(first) or len(ids) == len(first.token_ids):
            return first
        node, at, observed = Node.root(first.prompt_ids).child([], first, 0), len(first.token_ids), []
        for sampled, run in groupby(mask[at:]):
            part = ids[at : (at := at + len(list(run)))]
            if not sampled:
                observed = part
                continue
            turns = self._turns[(*node.ids(), *observed)]
            if (turn := next((each for each in turns if each.token_ids == part), None)) is None:
                raise ServiceError("TRL's tool loop has changed a sampled turn's tokens")
            if (turn.prompt_index, turn.sample_index) != (first.prompt_index, first.sample_index):
                # It was taken for a twin row's, so the checker could not derive its seed.
                turn = replace(turn, sampling=turn.sampling.model_copy(update={"seed": None}))
            node, observed = node.child(observed, _after(node, turn), 0), []
        if observed and (lost := next(filter(failed, self._turns[(*node.ids(), *observed)]), None)):
            node, observed = node.child(observed, lost, 0), []
        whole = join(node, first, observed)
        whole.text = service_info(self._client).codec.backend.decode(whole.token_ids)
        return whole


def _after(last: Node, turn: Trajectory) -> Trajectory:
    """With the time since the turn before, which the client could not know to be of the same run."""
    assert last.turn is not None
    pairs = zip(last.turn.timings, turn.timings, strict=True)
    return turn._replace(
        timings=[own._replace(outside_s=max(own.began_at - before.ended_at, 0)) for before, own in pairs]
    )


def _begins(ids: list[int], first: Trajectory) -> bool:
    head = first.prompt_ids + first.token_ids
    return not failed(first) and ids[: len(head)] == head

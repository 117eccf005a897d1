"""The turns of a multi-turn sample as a tree of token ids, and its paths as trajectories. Pure.

Episodes and gateway sessions both keep their turns here. A turn's context is the path above it, so what was sampled is
never tokenised again.
"""

from __future__ import annotations

import dataclasses
import math
from array import array
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from rollout.prompts.images import Encoded
from rollout.protocol.columns import TokenColumns
from rollout.protocol.expert_log import PathRouting, TurnRouting, apply
from rollout.types import FAILED, Experts, Image, Rerouting, Trajectory, Turn


@dataclass(slots=True, eq=False)
class Node:
    """A turn, with the ids that were observed before it. A root has only a prompt."""

    parent: Node | None
    observed: array[int]
    turn: Trajectory | None = None
    """Without its `prompt_ids`, which would make a long path's memory quadratic."""
    number: int = 0
    """The turn's, in its run. By this a later turn finds the path's KV."""
    version: int = 0
    """The newest on its path."""
    is_leaf: bool = True
    routing: PathRouting | None = None
    """None if a turn on its path had no experts."""
    images: Sequence[Image] = ()
    """All on its path."""
    fork: str | None = None
    """Why its line of turns left an earlier one."""
    reward: float = 0.0
    is_discarded: bool = False
    """The agent got this reply, and went on without it."""

    @classmethod
    def root(cls, prompt_ids: Sequence[int], images: Sequence[Image] = ()) -> Node:
        return cls(None, array("i", prompt_ids), images=images)

    def child(self, observed: Sequence[int], turn: Trajectory, number: int) -> Node:
        columns = TokenColumns.of(turn).to_fields()  # the caller has the turn too, and may change it
        stored = turn._replace(**columns, prompt_ids=[], text="", images=[], routed_experts=None, rerouted=[])
        node = Node(
            self, array("i", observed), stored, number, max([self.version, *columns["versions"][-1:]])
        )
        node.images = tuple(turn.images)
        if (own := turn._stored("routed_experts")) is not None and (self.routing or not self.turn):
            own = own if isinstance(own, TurnRouting) else TurnRouting(None, 0, own, b"")
            node.routing = PathRouting.after(self.routing, own, turn.rerouted)
        return node

    @property
    def reply(self) -> list[int]:
        return self.turn.token_ids if self.turn else []

    def path(self) -> list[Node]:
        """From its root down to it."""
        nodes = [self]
        while nodes[-1].parent is not None:
            nodes.append(nodes[-1].parent)
        return nodes[::-1]

    def ids(self) -> list[int]:
        """The prompt, and every token after it up to the end of this turn."""
        ids: list[int] = []
        for node in self.path():
            ids += node.observed
            ids += node.reply
        return ids

    def before(self) -> Iterator[int]:
        """The ids before its reply, backwards."""
        node = self
        yield from reversed(node.observed)
        while node.parent is not None:
            node = node.parent
            yield from reversed(node.reply)
            yield from reversed(node.observed)

    def context(self) -> Encoded:
        return Encoded(self.ids(), self.images)


def failed(turn: Trajectory) -> bool:
    return turn.finish_reason in FAILED


class Tree:
    """Turns that may share a past. Each leaf after the first counts as one fork."""

    def __init__(self) -> None:
        self.forks = Counter[str]()
        self.turns = self.tokens = 0
        self._leaves: dict[Node, None] = {}
        """In the order in which they ended."""

    def add(self, parent: Node, observed: Sequence[int], turn: Trajectory, number: int, why: str) -> Node:
        """`why` names the fork, if this makes one. A failed turn leaves its parent a leaf, to be trained on."""
        node, goes_on = parent.child(observed, turn, number), parent in self._leaves and not failed(turn)
        if goes_on:
            del self._leaves[parent]
            node.fork = parent.fork
        elif self._leaves:
            node.fork = turn.finish_reason if failed(turn) else why
            self.forks[node.fork] += 1
        parent.is_leaf &= failed(turn)
        self._leaves[node] = None
        self.turns += 1
        self.tokens += len(observed) + len(turn.token_ids) + (0 if parent.turn else len(parent.observed))
        return node

    def trajectories(self, blank: Trajectory) -> list[Trajectory]:
        """One for each leaf. A turn that several share is sampled in the last to end, and context in the others."""
        joined, taken = dict[Node, Trajectory](), set[Node]()
        for leaf in sorted(reversed(self._leaves), key=_worth):
            joined[leaf] = join(leaf, blank, masked=taken)
            taken.update(leaf.path())
        return [joined[leaf] for leaf in self._leaves]


def _worth(leaf: Node) -> tuple[bool, bool]:
    """Those that a trainer may leave out sort last, so that they take no shared turn with them."""
    return bool(leaf.turn and failed(leaf.turn)), leaf.is_discarded


def join(leaf: Node, blank: Trajectory, tail: Sequence[int] = (), masked: Container[Node] = ()) -> Trajectory:
    """A path as one sample, without its text. `blank` has the labels, and `tail` was observed after the last turn."""
    root, *nodes = leaf.path()
    columns = TokenColumns.observed(())
    whole = dataclasses.replace(
        blank, resumes=[], kept_kv=[], turns=[], digests={}, steps={}, turn_rewards=[], timings=[]
    )
    for node in nodes:
        columns.extend(TokenColumns.observed(node.observed))
        if node.turn is None or node in masked:
            columns.extend(TokenColumns.observed(node.reply))
        else:
            _take_in(whole, node.turn, len(columns))
            whole.turn_rewards.append(node.reward)
            columns.extend(TokenColumns.of(node.turn))
    columns.extend(TokenColumns.observed(tail))
    if leaf.routing:
        whole.routed_experts, whole.rerouted = _routing(nodes, masked)
    return dataclasses.replace(
        whole,
        **columns.to_fields(),
        prompt_ids=cast(Any, root.observed[:]),
        images=list(leaf.images),
        loss_mask=[],  # derived from the versions
        metadata=dict(blank.metadata),
        rewards=dict(blank.rewards),
        fork=leaf.fork,
        discarded=leaf.is_discarded,
    )


def _routing(turns: Sequence[Node], masked: Container[Node]) -> tuple[Experts, list[Rerouting]]:
    """The changes that came before any sampled token are applied to the first rows."""
    parts, changes, index, first = [], list[Rerouting](), 0, math.inf
    for node in turns:
        assert node.routing is not None
        index += len(node.observed)
        first = first if node in masked else min(first, index)
        parts.append(node.routing.rows)
        changes += [change._replace(index=index + change.index) for change in node.routing.changes]
        index += len(node.reply)
    rows = apply(np.concatenate(parts), (change for change in changes if change.index <= first))
    return rows, [change for change in changes if change.index > first]


def _take_in(whole: Trajectory, turn: Trajectory, start: int) -> None:
    """Record all but the columns of a turn that begins at `start`."""
    if not whole.turns:
        whole.sampling, whole.seed = turn.sampling, turn.seed
    whole.finish_reason, whole.error, whole.stop_string = turn.finish_reason, turn.error, turn.stop_string
    whole.resumes += [resume._replace(index=start + resume.index) for resume in turn.resumes]
    whole.kept_kv += [kept._replace(index=start + kept.index) for kept in turn.kept_kv]
    whole.turns.append(Turn(start, start + len(turn.token_ids), turn.sampling))
    whole.stale_kv |= turn.stale_kv
    whole.digests |= turn.digests
    whole.steps |= turn.steps
    whole.timings += turn.timings
    whole.thinking_ids = whole.thinking_ids or turn.thinking_ids
    if turn.ledger_index is not None:
        whole.ledger_index = start + turn.ledger_index

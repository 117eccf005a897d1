"""A trajectory as blocks to read: its prompt's messages, its turns, and what came between them. Pure."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from rollout.show.decoder import TokenDecoder
from rollout.show.roles import begins_a_message, find_roles, is_markup
from rollout.storage.record import reward_of
from rollout.types import ENVIRONMENT_VERSION, FAILED, Trajectory

Source = Literal["prompt", "sampled", "shared", "environment", "context"]
"""`shared` was sampled, and a fork of the same run has its logprobs. `context` is that or the environment's."""
NO_TOKENIZER = "It has no tokenizer, so tokens are shown as ids. Give the model's folder as --tokenizer."
_MOST_VERSIONS = 6


@dataclass(frozen=True)
class TextBlock:
    """Tokens that have one source and one role."""

    source: Source
    start: int
    """In `token_ids`, or in `prompt_ids` for the prompt."""
    pieces: list[str]
    role: str = ""
    """Such as `user`, `thinking` or `tool call`. It is `template` for a chat template's markers alone."""
    turn: int | None = None
    """Among the trajectory's own."""
    owner: int | None = None
    """The number of the trajectory that has a shared turn."""

    @property
    def end(self) -> int:
        return self.start + len(self.pieces)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def label(self) -> str:
        if self.source == "prompt" or self.role == "template":
            return self.role or "prompt"
        source = f"shared with trajectory {self.owner}" if self.source == "shared" else self.source
        return f"{self.role} · {source}" if self.role else source


class Transcript:
    """Trajectory `number` of `run`, which has the trajectories of one run by their numbers."""

    def __init__(self, number: int, run: Mapping[int, Trajectory], decoder: TokenDecoder) -> None:
        self.number, self.sample, self._run = number, run[number], run
        sample, offset = self.sample, len(self.sample.prompt_ids)
        prompt, output = decoder.pieces(sample.prompt_ids), decoder.pieces(sample.token_ids)
        for image in sample.images:
            pieces, ids, start = (
                (prompt, sample.prompt_ids, image.start)
                if image.start < offset
                else (output, sample.token_ids, image.start - offset)
            )
            places = [
                at for at in range(start, min(start + image.length, len(ids))) if ids[at] == image.token_id
            ]
            for at in places:
                pieces[at] = f"[image of {len(places):,} tokens]" if at == places[0] else ""
        self.blocks: list[TextBlock] = []
        role, own_start = "", sample.turns[0].start if sample.turns else 0
        for block in [TextBlock("prompt", 0, prompt), *self._by_source(output)]:
            is_reply = block.source in ("sampled", "shared")
            # A template may open the thinking itself, before the turn.
            first = ("thinking" if role == "thinking" else "assistant") if is_reply else ""
            parts = find_roles(block.text, first if decoder.has_text else "")
            if block.source == "environment" and block.start < own_start and _has_reply(block.text, parts):
                block = replace(block, source="context")
            self.blocks += _split(block, parts)
            role = parts[-1][1] if not is_reply else ""

    @property
    def facts(self) -> list[str]:
        """What heads it, after its number."""
        sample = self.sample
        facts = [f"prompt {sample.prompt_index}, sample {sample.sample_index}"]
        if len(self._run) > 1 and sample.run_id:
            facts.append(f"leaf {list(self._run).index(self.number) + 1} of {len(self._run)}")
        if sample.fork:
            facts.append(f"fork: {sample.fork}")
        if sample.discarded:
            facts.append("discarded")
        sampled = sum(len(block.pieces) for block in self.blocks if block.source == "sampled")
        turns = f" in {len(sample.turns):,} turns" if len(sample.turns) > 1 else ""
        facts.append(f"{sampled:,} sampled token{'s' * (sampled != 1)}{turns}")
        if versions := [str(each) for each in dict.fromkeys(sample.versions) if each != ENVIRONMENT_VERSION]:
            if len(versions) > _MOST_VERSIONS:
                versions[3:-2] = ["…"]
            facts.append(f"version {' → '.join(versions)}")
        if sample.adapter:
            facts.append(f"adapter {sample.adapter}")
        return [*facts, str(sample.finish_reason), *["stale KV"] * bool(sample.stale_kv)]

    def turn_facts(self, block: TextBlock) -> list[str]:
        """The number, reward and times of the turn that `block` begins, if it begins one."""
        sample, turn = self.sample, block.turn
        if turn is None or block.start != (sample.turns[turn].start if sample.turns else 0):
            return []
        facts = [f"turn {turn + 1}"] if len(sample.turns) > 1 else []
        if turn < len(sample.turn_rewards) and sample.turn_rewards[turn]:
            facts.append(f"reward {sample.turn_rewards[turn]:.4g}")
        if turn < len(sample.timings):
            timing = sample.timings[turn]
            times = {"tools": timing.outside_s, "queue": timing.queued_s}
            times |= {"prefill": timing.prefill_s, "decode": timing.decode_s}
            facts += [f"{name} {duration(seconds)}" for name, seconds in times.items() if seconds >= 0.005]
        return facts

    def _by_source(self, pieces: list[str]) -> Iterator[TextBlock]:
        sample, count = self.sample, len(pieces)
        given = np.zeros(count, bool)
        versions = sample.as_array("versions")[:count]
        given[: len(versions)] = versions == ENVIRONMENT_VERSION
        shared = [span for span in self._shared_turns() if given[span[0] : span[1]].all()]
        edges = {0, count, *(np.flatnonzero(np.diff(given)) + 1).tolist()}
        edges |= {edge for span in [*shared, *sample.turns] for edge in span[:2] if 0 < edge < count}
        turns = {turn.start: index for index, turn in enumerate(sample.turns)} or {0: 0}
        owners = {start: owner for start, _, owner in shared}
        for start, end in itertools.pairwise(sorted(edges)):
            own = pieces[start:end]
            if not given[start]:
                yield TextBlock("sampled", start, own, turn=turns.get(start))
            elif start in owners:
                yield TextBlock("shared", start, own, owner=owners[start])
            else:
                # Shared turns come first. Without the fork that has them, they look like an environment's tokens.
                yield TextBlock("context" if start == 0 and not shared else "environment", start, own)

    def _shared_turns(self) -> Iterator[tuple[int, int, int]]:
        """The start, end and trajectory of each turn that another leaf sampled on this one's path."""
        ids, offset = _all_ids(self.sample), len(self.sample.prompt_ids)
        for number, other in self._run.items():
            if number == self.number or not other.turns or len(other.prompt_ids) != offset:
                continue
            theirs = _all_ids(other)
            length = min(len(ids), len(theirs))
            differences = np.flatnonzero(ids[:length] != theirs[:length])
            same = (differences[0] if len(differences) else length) - offset
            yield from ((start, end, number) for start, end, _ in other.turns if start < end <= same)


def _all_ids(sample: Trajectory) -> np.ndarray:
    return np.concatenate([sample.as_array("prompt_ids"), sample.as_array("token_ids")])


def _has_reply(text: str, parts: list[tuple[int, str]]) -> bool:
    ends = [*(start for start, _ in parts[1:]), len(text)]
    return any(
        role in ("assistant", "thinking", "tool call") and not is_markup(text[start:end])
        for (start, role), end in zip(parts, ends, strict=True)
    )


def _split(block: TextBlock, parts: list[tuple[int, str]]) -> list[TextBlock]:
    """Cut it at the tokens where the parts begin. Markers alone join a neighbour, and no token is left out."""
    ends = list(itertools.accumulate(map(len, block.pieces)))
    starts = [0, *(bisect.bisect_right(ends, at) for at, _ in parts[1:]), len(ends)]
    found: list[TextBlock] = []
    waiting = 0  # the first token that no block has yet
    for (_, role), (start, end) in zip(parts, itertools.pairwise(starts), strict=True):
        text = "".join(block.pieces[start:end])
        if not is_markup(text):
            found.append(
                replace(block, start=block.start + waiting, pieces=block.pieces[waiting:end], role=role)
            )
            waiting = end
        elif found and waiting == start and not begins_a_message(text):
            found[-1].pieces.extend(block.pieces[start:end])
            waiting = end
    if rest := block.pieces[waiting:]:
        role = parts[0][1] if block.source in ("sampled", "shared") else "template"
        found.append(replace(block, start=block.start + waiting, pieces=rest, role=role))
    return found


def reward_text(sample: Trajectory, stored: float) -> str:
    """With its parts, if it has named ones. A failed sample has none."""
    reward = reward_of(sample) if math.isnan(stored) else stored
    if reward is None or sample.finish_reason in FAILED:
        return ""
    parts = ", ".join(f"{name} {value:.4g}" for name, value in sample.rewards.items())
    return f"reward {reward:.4g}" + ("" if list(sample.rewards) in ([], ["reward"]) else f" ({parts})")


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"

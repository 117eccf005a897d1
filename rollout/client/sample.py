"""One sample on the client: the tokens received so far, and the client's end of the ledger.

The client is the only holder of a sample's past, which is what lets it carry on after any engine's death.
"""

from __future__ import annotations

import math
from array import array
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from rollout.protocol.messages import EngineRequest
from rollout.protocol.outputs import Note
from rollout.sampling import Sampling
from rollout.types import Resume
from scheduler_ext.protocol import RECEIPT, RESUME, STALE_KV, pack_tokens, unpack_tokens

if TYPE_CHECKING:
    from rollout.client.job import Job


@dataclass(slots=True, eq=False)
class PromptRequest:
    """One prompt of a job."""

    index: int
    prompt_ids: list[int]
    sampling: Sampling
    max_tokens: int
    seed: int
    error: str | None = None
    engine: str | None = None
    """The engine that it should go to if it can, and afterwards the one that it went to."""
    min_version: int = 0
    first_sample: int = 0


@dataclass(slots=True, eq=False)
class Sample:
    job: Job
    ask: PromptRequest
    index: int
    slot: int
    """Its place in the job's result."""
    seed: int
    tokens: array[int] = field(default_factory=lambda: array("i"))
    logprobs: array[float] = field(default_factory=lambda: array("f"))
    changes: list[tuple[int, int]] = field(default_factory=list)
    """Each version that it has had, after the index of that version's first token."""
    resumes: list[Resume] = field(default_factory=list)
    stale_kv: bool = False
    base: int = 0
    """Tokens that it had when it was sent to its present engine."""
    failovers: int = 0
    lost_on: str | None = None
    ledger_index: int | None = None

    @property
    def min_version(self) -> int:
        return self.changes[-1][1] if self.changes else self.ask.min_version

    def extend(self, version: int, tokens: array[int], logprobs: array[float]) -> None:
        if tokens and (not self.changes or self.changes[-1][1] != version):
            self.changes.append((len(self.tokens), version))
        self.tokens += tokens
        self.logprobs += logprobs

    def versions(self) -> list[int]:
        """One for each token."""
        versions: list[int] = []
        for (start, version), (end, _) in pairwise([*self.changes, (len(self.tokens), 0)]):
            versions += [version] * (end - start)
        return versions

    def note(self, note: Note) -> None:
        """Take the scheduler's note on the tokens that are about to be appended."""
        if resume := note.get(RESUME):
            self.resume(*resume)
        self.stale_kv |= bool(note.get(STALE_KV))

    def resume(self, cause: Any, recomputed: bool) -> None:
        index = len(self.tokens)
        if self.resumes and self.resumes[-1].index == index:
            earlier = self.resumes.pop()
            cause, recomputed = earlier.cause, earlier.recomputed or recomputed
        self.resumes.append(Resume(index, cause, recomputed))

    def reconcile(self, note: Note) -> str | None:
        """Hold what arrived against the scheduler's receipt. Returns what is wrong, naming the position."""
        got = self.tokens[self.base :]
        if RECEIPT not in note:  # the engine core never saw it
            return self._finding(0, "tokens came from a request that was never admitted") if got else None
        if (receipt := note[RECEIPT]) is None:
            return self._finding(len(got), "the request ended without the scheduler's receipt")
        packed, cut = receipt["tokens"], note.get("cut")
        if cut:  # the scheduler ran on for a moment past a stop string
            packed = packed[: len(got) * got.itemsize]
        if receipt["error"]:
            if receipt["index"] is None:
                return receipt["error"]
            if not cut or receipt["index"] < len(got):
                return self._finding(receipt["index"], receipt["error"])
        if packed != pack_tokens(got):
            committed = unpack_tokens(packed)
            pairs = enumerate(zip(committed, got, strict=False))
            index = next((i for i, (a, b) in pairs if a != b), min(len(committed), len(got)))
            detail = f"the scheduler committed {len(committed)} tokens and the client received {len(got)}"
            return self._finding(index, f"{detail}, and they differ from here")
        if not math.isfinite(sum(self.logprobs)):
            index = next(i for i, logprob in enumerate(self.logprobs) if not math.isfinite(logprob))
            return self._finding(index - self.base, "its logprob is missing, not finite, or another token's")
        return None

    def _finding(self, index: int, detail: str) -> str:
        self.ledger_index = self.base + index
        return f"ledger failed at token {self.ledger_index}: {detail}"


def order_for(samples: list[Sample], ids: list[int]) -> EngineRequest:
    """The order for samples of one prompt. One that has tokens already travels alone, and carries them."""
    first, ask = samples[0], samples[0].ask
    done = first.base = len(first.tokens)
    prompt_ids = ask.prompt_ids + first.tokens.tolist() if done else ask.prompt_ids
    seeds = [(i, sample.seed) for i, sample in zip(ids, samples, strict=True)]
    return EngineRequest(prompt_ids, ask.sampling, ask.max_tokens - done, seeds, done, first.min_version)

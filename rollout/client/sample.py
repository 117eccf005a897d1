"""One sample on the client: the tokens received so far, and the client's end of the ledger.

The client is the only holder of a sample's past, which is what lets it carry on after any engine's death.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from rollout.client.job import Job
from rollout.prompts.codec import Codec
from rollout.prompts.request import PromptRequest
from rollout.protocol.columns import TokenColumns
from rollout.protocol.messages import EngineRequest
from rollout.protocol.outputs import Note
from rollout.types import FinishReason, Resume, ResumeCause, Trajectory
from scheduler_ext.protocol import pack_tokens, unpack_tokens


@dataclass(slots=True, eq=False)
class Sample:
    """An unfinished completion of a `PromptRequest`. It ends as a `Trajectory`."""

    job: Job
    request: PromptRequest
    index: int
    slot: int
    """Its place in the job's result."""
    seed: int
    columns: TokenColumns = field(default_factory=TokenColumns.empty)
    resumes: list[Resume] = field(default_factory=list)
    stale_kv: bool = False
    base: int = 0
    """How many tokens it had when it was sent to its present engine."""
    failovers: int = 0
    lost_on: str | None = None
    """The engine that its last failover was counted for."""
    ledger_index: int | None = None

    @property
    def min_version(self) -> int:
        """The oldest weights that may sample its next token."""
        return self.columns.versions[-1] if self.columns.versions else self.request.min_version

    def take_note(self, note: Note) -> None:
        """Record the scheduler's note on the tokens that are about to be appended."""
        if resume := note.get("resume"):
            self.resume(*resume)
        self.stale_kv |= note.get("stale_kv", False)

    def resume(self, cause: ResumeCause, recomputed: bool) -> None:
        index = len(self.columns)
        if self.resumes and self.resumes[-1].index == index:
            earlier = self.resumes.pop()
            cause, recomputed = earlier.cause, earlier.recomputed or recomputed
        self.resumes.append(Resume(index, cause, recomputed))

    def check_receipt(self, note: Note) -> str | None:
        """Compare what arrived with the scheduler's receipt. Returns what is wrong, naming the position."""
        got = self.columns.token_ids[self.base :]
        if "receipt" not in note:  # the engine core never saw it
            return self._finding(0, "tokens came from a request that was never admitted") if got else None
        if (receipt := note["receipt"]) is None:
            return self._finding(len(got), "the request ended without the scheduler's receipt")
        packed, received, cut = receipt["tokens"], pack_tokens(got), note.get("cut")
        if cut:  # the scheduler ran on for a moment past a stop string
            packed = packed[: len(received)]
        if receipt["error"]:
            if receipt["index"] is None:
                if not cut:  # after a cut, the sample had ended well before the error
                    return receipt["error"]
            elif not cut or receipt["index"] < len(got):
                return self._finding(receipt["index"], receipt["error"])
        if packed != received:
            committed = unpack_tokens(packed)
            pairs = enumerate(zip(committed, got, strict=False))
            index = next((i for i, (a, b) in pairs if a != b), min(len(committed), len(got)))
            detail = f"the scheduler committed {len(committed)} tokens and the client received {len(got)}"
            return self._finding(index, f"{detail}, and they differ from here")
        if not math.isfinite(sum(logprobs := self.columns.logprobs)):
            index = next(i for i, logprob in enumerate(logprobs) if not math.isfinite(logprob))
            return self._finding(index - self.base, "its logprob is missing, not finite, or another token's")
        return None

    def _finding(self, index: int, detail: str) -> str:
        self.ledger_index = self.base + index
        return f"ledger failed at token {self.ledger_index}: {detail}"

    def trajectory(self, codec: Codec, reason: FinishReason, error: str | None) -> Trajectory:
        request, length = self.request, len(self.columns)
        return Trajectory(
            prompt_ids=list(request.prompt_ids),
            **self.columns.to_fields(),
            text=codec.text(self.columns.token_ids, request.sampling, reason == "stop"),
            finish_reason=reason,
            error=error,
            prompt_index=request.index,
            sample_index=self.index,
            sampling=request.sampling,
            stale_kv=self.stale_kv,
            loss_mask=[1] * length,
            seed=self.seed,
            resumes=[resume for resume in self.resumes if resume.index < length],
            ledger_index=self.ledger_index,
            dtype=codec.model.dtype,
            eos_token_ids=codec.model.eos_token_ids,
        )


def engine_request(samples: Mapping[int, Sample]) -> EngineRequest:
    """The message for samples of one prompt, by their ids. A sample that has tokens must be the only one."""
    first = next(iter(samples.values()))
    request, done = first.request, len(first.columns)
    first.base = done
    prompt_ids = [*request.prompt_ids, *first.columns.token_ids] if done else request.prompt_ids
    seeds = {number: sample.seed for number, sample in samples.items()}
    return EngineRequest(
        prompt_ids, request.sampling, request.max_tokens - done, seeds, done, first.min_version
    )

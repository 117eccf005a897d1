"""One sample on the client: the tokens received so far, and the client's end of the ledger.

The client is the only holder of a sample's past, which is what lets it carry on after any engine's death.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, cast

import numpy as np

from rollout.client.job import Job
from rollout.client.kv_room import Claim
from rollout.client.run_claims import Context, RunClaims, new_run_id
from rollout.client.turn_clock import TurnClock
from rollout.prompts.codec import Codec, PromptRequest
from rollout.protocol.columns import TokenColumns
from rollout.protocol.expert_log import RoutingLog
from rollout.protocol.messages import EngineRequest
from rollout.protocol.outputs import Note
from rollout.types import FinishReason, KeptKv, Resume, ResumeCause, Trajectory
from scheduler_ext.ledger.steps import hash_output
from scheduler_ext.protocol import Receipt, RequestTimes, RunTurn, pack_tokens, unpack_tokens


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
    kept_kv: int = 0
    base: int = 0
    """How many tokens it had when it was sent to its present engine."""
    token_hash: int = 0
    """The sum of the hashes of the tokens from that engine, as the engine gave it with the last of them."""
    digests: dict[int, str] = field(default_factory=dict)
    steps: dict[int, int] = field(default_factory=dict)
    clock: TurnClock = field(default_factory=TurnClock)
    cached_tokens: int | None = None
    """Of its prompt, when it first ran."""
    other_weights_at: int | None = None
    """The first token from an engine that had another digest than an earlier one, for the same version."""
    stop_string: str | None = None
    routing: RoutingLog | None = None
    routing_shape: tuple[int, int, str] = (0, 0, "")
    failovers: int = 0
    lost_on: str | None = None
    """The engine that its last failover was counted for."""
    ledger_index: int | None = None
    run: RunClaims | None = None
    """Of the episode or session whose turn it is."""
    context: Context | None = None
    claim: Claim | None = None
    """Both are set once it is queued."""

    @property
    def indices(self) -> tuple[int, int]:
        return self.request.index, self.index

    @property
    def min_version(self) -> int:
        """The oldest weights that may sample its next token."""
        return self.columns.versions[-1] if self.columns.versions else self.request.min_version

    def take_note(self, note: Note, count: int) -> None:
        """Record the scheduler's note on the tokens that are about to be appended."""
        if resume := note.get("resume"):
            self.resume(*resume)
        self.stale_kv |= note.get("stale_kv", False)
        self.kept_kv = note.get("kept_kv", self.kept_kv)
        if (proof := note.get("digest")) and self.digests.setdefault(*proof) != proof[1]:
            self.other_weights_at = len(self.columns)
        if proof and "step" in note:
            self.steps[proof[0]] = note["step"]
        self.stop_string = note.get("stop_string")
        if self.cached_tokens is None and count:
            self.cached_tokens = note.get("cached_tokens", 0)
        if self.request.cached_tokens is None:
            self.request.cached_tokens = note.get("cached_tokens", 0)
        if count and "routed" in note:
            self._take_routing(note, count)
        if "scores" in note:
            self.request.scores = note["scores"]

    def _take_routing(self, note: Note, count: int) -> None:
        layers, k, dtype = self.routing_shape = note.get("routing_shape", self.routing_shape)
        (start, *data), index = note["routed"], len(self.columns)
        self.routing = self.routing or RoutingLog(self.request.routing)
        self.routing.routed_by = note.get("routed_by", self.routing.routed_by)
        rows = np.frombuffer(b"".join(data), dtype).reshape(-1, layers, k) if layers else None
        end = len(self.request.prompt_ids) + index + count - 1  # a stop string may have cut some tokens
        self.routing.write(index, start, None if rows is None else rows[: end - start])

    def _routing_fields(self) -> dict[str, Any]:
        first = self.routing.first() if self.routing else None
        if (
            not self.routing
            or not first
            or self.routing.length != len(self.request.prompt_ids) + len(self.columns) - 1
        ):
            return {}
        return {"routed_experts": first if self.run else first.rows, "rerouted": self.routing.rerouted}

    def resume(self, cause: ResumeCause, recomputed: bool) -> None:
        index = len(self.columns)
        if self.resumes and self.resumes[-1].index == index:
            earlier = self.resumes.pop()
            cause, recomputed = earlier.cause, earlier.recomputed or recomputed
        self.resumes.append(Resume(index, cause, recomputed))

    def leave_engine(self, note: Note) -> None:
        """`note` is its last one there, if there was one."""
        uncached = len(self.request.prompt_ids) + (self.base or -(self.cached_tokens or 0))
        self.clock.leave_engine(RequestTimes(*note["times"]) if "times" in note else None, uncached)

    def check_tokens(self, note: Note) -> str | None:
        """Check what came from the engine that it leaves. Returns what is wrong, naming the position.

        `note` is its last one there. It has no receipt if the engine died, or took the sample back.
        """
        return ("receipt" in note and self._check_receipt(note)) or self._check_hash() or self._check_values()

    def _check_receipt(self, note: Note) -> str | None:
        got = self.columns.token_ids[self.base :]
        if (receipt := note["receipt"]) is None:
            return self._finding(len(got), "the request ended without the scheduler's receipt")
        packed, received, cut = receipt["tokens"], pack_tokens(got), note.get("cut")
        if cut:  # the scheduler ran on for a moment past a stop string
            packed = packed[: len(received)]
        if receipt["error"]:
            if receipt["index"] is None:
                if not cut:  # after a cut, the sample had ended well before the error
                    return self._check_versions(receipt) or receipt["error"]
            elif not cut or receipt["index"] < len(got):
                return self._finding(receipt["index"], receipt["error"])
        if packed != received:
            committed = unpack_tokens(packed)
            pairs = enumerate(zip(committed, got, strict=False))
            index = next((i for i, (a, b) in pairs if a != b), min(len(committed), len(got)))
            detail = f"the scheduler committed {len(committed)} tokens and the client received {len(got)}"
            return self._finding(index, f"{detail}, and they differ from here")
        return self._check_versions(receipt)

    def _check_versions(self, receipt: Receipt) -> str | None:
        stamps, runs = self.columns.versions[self.base :], receipt["versions"]
        for (start, version), (end, _) in pairwise([*runs, (len(stamps), 0)]):
            if (run := stamps[start:end]) != array("i", [version]) * len(run):
                index = next(i for i in range(start, end) if stamps[i] != version)
                detail = f"it is stamped with version {stamps[index]}, and the worker had version {version}"
                return self._finding(index, detail)
        return None

    def _check_hash(self) -> str | None:
        tokens, versions, base = self.columns.token_ids, self.columns.versions, self.base
        prompt_ids = [*self.request.prompt_ids, *tokens[:base]] if base else self.request.prompt_ids
        if hash_output(prompt_ids, tokens[base:], versions[base:]) != self.token_hash:
            detail = (
                "the prompt, or the tokens or versions from here on, are not those that the scheduler hashed"
            )
            return self._finding(0, detail)
        return None

    def _check_values(self) -> str | None:
        if not math.isfinite(sum(logprobs := self.columns.logprobs)):
            index = next(i for i, logprob in enumerate(logprobs) if not math.isfinite(logprob))
            return self._finding(index - self.base, "its logprob is missing, not finite, or another token's")
        if self.other_weights_at is not None:
            return self._finding(
                self.other_weights_at - self.base, "two engines had different weights for its version"
            )
        return None

    def _finding(self, index: int, detail: str) -> str:
        self.ledger_index = self.base + index
        return f"ledger failed at token {self.ledger_index}: {detail}"

    def trajectory(self, codec: Codec, reason: FinishReason, error: str | None) -> Trajectory:
        request, length = self.request, len(self.columns)
        text: Any = codec.text(self.columns.token_ids, request.sampling, reason == "stop", request.needs_text)
        return Trajectory(
            prompt_ids=request.prompt_ids[:] if self.run else request.packed_ids(),
            **self.columns.to_fields(),
            text=text,
            finish_reason=reason,
            error=error,
            prompt_index=request.index,
            sample_index=self.index,
            sampling=request.sampling,
            stale_kv=self.stale_kv,
            kept_kv=[KeptKv(0, self.kept_kv)] if self.kept_kv else [],
            loss_mask=cast(Any, array("b", b"\1" * length)),
            seed=self.seed,
            resumes=[resume for resume in self.resumes if resume.index < length],
            ledger_index=self.ledger_index,
            dtype=codec.model.dtype,
            quantization=codec.model.quantization,
            eos_token_ids=codec.model.eos_token_ids,
            digests=self.digests,
            steps=self.steps,
            timings=[self.clock.timing(self.cached_tokens or 0)],
            sampler=codec.model.sampler,
            metadata=dict(request.metadata),
            stop_string=self.stop_string if reason == "stop" else None,
            thinking_ids=() if request.sampling.thinking_budget is None else codec.model.thinking_ids,
            strict_json=True,
            images=list(request.images),
            run_id=self.run.run_id if self.run else new_run_id(),
            **self._routing_fields(),
        )


def engine_request(samples: Mapping[int, Sample], stamp: int, failed_over: bool) -> EngineRequest:
    """The message for samples of one prompt, by their ids. A sample that has tokens must be the only one.

    `stamp` is the last version that changed their own weights, which is all that an engine knows of.
    `failed_over` says that the engine of their run's last turn has failed or left.
    """
    first = next(iter(samples.values()))
    request, done = first.request, len(first.columns)
    first.base, first.token_hash = done, 0
    prompt_ids = [*request.prompt_ids, *first.columns.token_ids] if done else request.prompt_ids
    seeds = {number: sample.seed for number, sample in samples.items()}
    run, computed = None, (len(prompt_ids) - 1 if done else 0, bool(done))
    if (context := first.context) is not None:
        run = RunTurn(context.claim.key, request.turn, 0 if done else request.follows)
        computed = computed if done else (context.computed, failed_over)
    return EngineRequest(
        prompt_ids,
        request.sampling,
        request.max_tokens - done,
        seeds,
        done,
        min(first.min_version, stamp),
        request.priority,
        request.scored,
        request.images,
        run,
        computed,
        (known.routed_by, known.length)
        if (known := request.routing) and known.routed_by and not done
        else None,
    )

"""What the scheduler and its caller agree on.

Notes ride in `EngineCoreOutput.kv_transfer_params`, so they arrive in order with the tokens:

    {"resume": ["pause", True]}     first tokens after a pause or a preemption; True if KV was recomputed
    {"stale_kv": True}              first tokens that attended to KV from older weights
    {"kept_kv": 6016}               with that, on a run's first tokens: the positions that have its earlier turns' KV
    {"adapter": [3, "c0ffee"]}      first tokens under a version of the request's adapter, with its digest
    {"receipt": {"tokens": b"...", "error": None, "index": None, "versions": [[0, 3]]}}     on every final output
    {"times": [0.1, 2.5, ...]}      with that: the request's `RequestTimes`
    {"logprobs": [-0.7]}            with `FLAT_LOGPROBS` and no recorded inputs, on every output that has tokens
    {"untruncated": [-0.9], "top_logprobs": [[[7]], [[-0.9]]], "kept": [b"..."]}     as `WANTED` asks
    {"routed": [12, b"..."]}        with `ROUTING`, the experts of the positions from 12 on that sampled these tokens
    {"routing_shape": [48, 8, "|u1"]}     with a context's `routed`: a row's layers, k and dtype
    {"routed_by": b"..."}           with that: int64 pairs of a position, and the admission that computed from there
    {"seals": [["id"], b"...", b"..."]}     if the workers record inputs, on a step's first output
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypedDict

RESUME = "resume"
STALE_KV = "stale_kv"
KEPT_KV = "kept_kv"
RECEIPT = "receipt"
TIMES = "times"
ADAPTER = "adapter"
LOGPROBS = "logprobs"
TOKEN_HASHES = "seals"
"""The step's request ids, where each one's hashes start, and the hash of each sampled token. Both are int64.
With `FLAT_LOGPROBS` those tokens' logprobs follow, as float32."""

UNTRUNCATED = "untruncated"
TOP_LOGPROBS = "top_logprobs"
KEPT = "kept"

ROUTED = "routed"
ROUTING_SHAPE = "routing_shape"
ROUTED_BY = "routed_by"
"""Also a key of `SamplingParams.extra_args`, with the `routed_by` of rows that the caller has, and their number. A
context's `routed` then leaves out those at its start that the cache still has. Otherwise it starts at 0."""

WANTED = "wanted"
"""Key of `SamplingParams.extra_args`, which asks for `UNTRUNCATED`. Its value is the number of `TOP_LOGPROBS`, and
whether to send `KEPT`."""

RESUMED_TOKENS = "resumed_tokens"
"""Key of `SamplingParams.extra_args`: how many of the prompt's last tokens were sampled, as grammar and penalties
must know."""

RUN = "run"
"""Key of `SamplingParams.extra_args`, for a turn of an agent's run. Its value is a `RunTurn`."""

COMPUTED = "computed"
"""Key of `SamplingParams.extra_args`: how many of the prompt's tokens had their KV computed before, and whether that
was on an engine that has failed them. It serves only the counts of recomputed tokens."""

DRILLS = "rollout_drills"
"""Key of vLLM's `additional_config`. Unless it is True, the fault code is not even loaded."""

FLAT_LOGPROBS = "rollout_flat_logprobs"
"""Key of vLLM's `additional_config`. If True, logprobs come as a note, where vLLM's front end cannot see them."""

ROUTING = "rollout_routing"
"""Key of vLLM's `additional_config`. If True, a mixture of experts reports its routing."""

KV_REQUESTS = "rollout_kv_requests"
"""Key of vLLM's `additional_config`. The scheduler hands out only the blocks that this many full-length requests
need. Unlike `num_gpu_blocks_override`, that leaves the workers' cache as it is in a real run."""

CONSTRAINT_BUDGET = "rollout_constraint_seconds_per_token"
"""Key of vLLM's `additional_config`. It is the time budget of each constraint, and 0.1 if left out."""

ADAPTER_STEPS = "rollout_adapters"
"""The workers' method for adapters. It takes a step's name and its arguments, and returns a `value` or an `error`."""

GAUGES = ("running", "waiting", "kv_usage", "recomputing", "kv_full")
"""The entries of `rollout_stats` that are levels. All the others are totals."""

STEP_TIMES = ("prefill_s", "recompute_s", "decode_s")
"""The totals that divide the time of the engine's steps. Here `prefill_s` leaves recomputation out."""

NO_VERSION = -2
"""What a worker's `InputRecorder` says while its weights are not whole. No token can rightly be stamped with this."""

Cause = Literal["pause", "preemption"]


class RunTurn(NamedTuple):
    """Names a request as the turn `number` of the run `key`. Its prompt extends the turn that it `follows`, or 0."""

    key: str
    number: int
    follows: int


class RequestTimes(NamedTuple):
    """A request's time on one engine. The fields are those of a trajectory's `Timing`."""

    prefill_s: float = 0.0
    decode_s: float = 0.0
    kv_wait_s: float = 0.0
    paused_s: float = 0.0
    recompute_s: float = 0.0
    prefill_tokens: int = 0


class Receipt(TypedDict):
    """The scheduler's account of a finished request."""

    tokens: bytes
    """The committed output ids. `unpack_tokens` reads them."""
    error: str | None
    index: int | None
    """The first output token that is in doubt, where the error has a position."""
    versions: Sequence[tuple[int, int]]
    """Each output index at which the worker's version changed, and that version.

    Empty unless the workers record their inputs.
    """


def pack_tokens(token_ids: Iterable[int]) -> bytes:
    return array("i", token_ids).tobytes()


def unpack_tokens(packed: bytes) -> list[int]:
    return array("i", packed).tolist()


def make_receipt(
    token_ids: Iterable[int],
    error: str | None = None,
    index: int | None = None,
    versions: Sequence[tuple[int, int]] = (),
) -> Receipt:
    return {"tokens": pack_tokens(token_ids), "error": error, "index": index, "versions": versions}


def scheduler_class(async_scheduling: bool) -> str:
    """The value for vLLM's `scheduler_cls`."""
    return "scheduler_ext.scheduler." + ("RolloutAsyncScheduler" if async_scheduling else "RolloutScheduler")


@dataclass(frozen=True)
class Fault:
    """A fault that `rollout_arm` can re-create."""

    provoked_by: Literal["pause", "preempt", "decoding"]
    """What makes it fire while requests are decoding: a keep-mode pause with `clear_cache=True`,
    the utility call `rollout_preempt`, or nothing more than going on."""
    needs_speculation: bool = False
    needs_grammar: bool = False
    needs_async: bool = False


ALL = -1
"""As a number of victims. `accepted-count-race` then strikes only as rows move, and its victims run to their ends."""
FAULTS: dict[str, Fault] = {
    # The first token after a cache reset is discarded, though no frame was in flight.
    "first-token-drop": Fault(provoked_by="pause", needs_async=True),
    # A second preemption overwrites the count of frames that the first left to discard.
    "stale-count-overwrite": Fault(provoked_by="preempt", needs_async=True),
    # A preempted request keeps its draft tokens.
    "stale-drafts": Fault(provoked_by="pause", needs_speculation=True),
    # Rolling back a draft that ended the grammar leaves it marked as ended.
    "grammar-rollback": Fault(provoked_by="decoding", needs_speculation=True, needs_grammar=True),
    # A hybrid model under speculation reads another row's accepted count. Any other goes on from a wrong token.
    "accepted-count-race": Fault(provoked_by="decoding"),
    # The engine core stamps tokens with the next version before the workers have it.
    "early-stamp": Fault(provoked_by="decoding"),
}

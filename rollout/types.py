"""What the service hands back. Plain data, with no dependency on Ray, torch or vLLM."""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.common.token_set import TokenSet
from rollout.errors import InputError
from rollout.sampling import Sampling

if TYPE_CHECKING:
    import PIL.Image

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Mapping[str, Any]
"""Text, chat messages or token ids, or a row that has one of them as its `prompt`."""

FinishReason = Literal["stop", "length", "aborted", "error"]
FAILED = ("error", "aborted")
"""The finish reasons of a sample that has no result."""
ResumeCause = Literal["pause", "preemption", "failover"]

Experts = NDArray[np.integer[Any]]
"""[positions, layers that have experts, experts for each token], with each token's in rising order."""

ENVIRONMENT_VERSION = -1
"""The version of a token that an environment wrote. Its logprob is 0 and its loss mask is 0."""


class Resume(NamedTuple):
    """Token `index` was the first one sampled after an interruption.

    `recomputed` says that the context's KV was built again, by the weights of that token. A sync is a
    `pause`; with `clear_cache=True` it is recomputed.
    """

    index: int  # type: ignore[assignment]
    cause: ResumeCause
    recomputed: bool


class KeptKv(NamedTuple):
    """The turn that begins at token `index` took its first `positions` from its run's KV of before a sync."""

    index: int  # type: ignore[assignment]
    positions: int


class Turn(NamedTuple):
    """In an episode, `token_ids[start:end]` came from one `generate` call, with this sampling."""

    start: int
    end: int
    sampling: Sampling


class Timing(NamedTuple):
    """Where a turn's time went. `queued_s`, `prefill_s` and `decode_s` add up to its whole length."""

    queued_s: float = 0.0
    """All the time for which no engine worked on it: before its prefill, and whenever it was interrupted."""
    prefill_s: float = 0.0
    decode_s: float = 0.0
    outside_s: float = 0.0
    """Since the end of the turn that it continues: the agent's tools. It is 0 for a first turn."""
    prefill_tokens: int = 0
    """Context tokens computed for it, recomputation included."""
    cached_tokens: int = 0
    """Prompt tokens whose KV was in the cache."""
    engine: str | None = None
    """The last one that it was sent to."""
    began_at: float = 0.0
    """When it was asked for, in Unix time."""
    kv_wait_s: float = 0.0
    """The part of `queued_s` for which it lacked room in the KV cache."""
    paused_s: float = 0.0
    """The part of `queued_s` for which its engine was paused or asleep, as in a sync."""
    recompute_s: float = 0.0
    """The part of `prefill_s` that went to KV which had been computed before."""

    @property
    def ended_at(self) -> float:
        return self.began_at + self.queued_s + self.prefill_s + self.decode_s


class Rerouting(NamedTuple):
    """The context was computed again before token `index`, and the positions from `start` on then went to `experts`."""

    index: int  # type: ignore[assignment]
    start: int
    experts: Experts


@dataclass(frozen=True)
class Image:
    """An image that a model saw. Its embeddings replace each `token_id` in `(prompt_ids + token_ids)[start:end]`."""

    start: int
    length: int
    token_id: int
    data: bytes = field(repr=False)
    """The file, as it was given. A PIL image is kept as PNG."""
    settings: str = field(repr=False)
    """The image processor and its keywords, as JSON, so that a trainer gets the same pixels as the engine."""

    @property
    def end(self) -> int:
        return self.start + self.length

    def open(self) -> PIL.Image.Image:
        """Upright and in RGB, as the processor was given it."""
        from rollout.common.image_files import decode

        return decode(self.data)


def misplaced_image(images: Sequence[Image], ids: Sequence[int]) -> Image | None:
    """The first image that overlaps an earlier one, or does not begin and end on its placeholder in `ids`."""
    edge = 0
    for image in images:
        inside = edge <= image.start < image.end <= len(ids)
        if not (inside and ids[image.start] == ids[image.end - 1] == image.token_id):
            return image
        edge = image.end
    return None


class _Lazy:
    """A field that can be given a call instead, which runs when the field is first read."""

    def __init__(self, name: str, default: Any) -> None:
        self._name, self._default = name, default

    def __get__(self, owner: Trajectory | None, _: type | None = None) -> Any:
        if owner is None:
            return self._default
        if callable(value := vars(owner).get(self._name, self._default)):
            value = vars(owner)[self._name] = value()
        return value

    def __set__(self, owner: Trajectory, value: Any) -> None:
        vars(owner)[self._name] = value


class _List:
    """A list of numbers that can be given as an `array`, and stays one until it is first read."""

    def __init__(self, name: str) -> None:
        self._name, self._packed = name, _PACKED[name]

    def __get__(self, owner: Trajectory | None, _: type | None = None) -> Any:
        """Python asks only while the instance has no list."""
        if owner is None:
            return self
        if (packed := vars(owner).get(self._packed)) is not None:
            vars(owner).setdefault(self._name, packed.tolist())
            vars(owner).pop(self._packed, None)
        return vars(owner)[self._name]


NUMBER_FIELDS = {
    "prompt_ids": "i",
    "token_ids": "i",
    "logprobs": "d",
    "versions": "i",
    "loss_mask": "b",
    "untruncated_logprobs": "d",
}
"""A trajectory's lists of numbers, each with the typecode of an array that holds it."""
_PACKED = {name: f"_{name}" for name in NUMBER_FIELDS}


def packed(values: Any, typecode: str) -> Any:
    """As an array, if one can hold them. The ids of a bad prompt can be any integers."""
    if type(values) is list:
        with contextlib.suppress(TypeError, OverflowError):
            return array(typecode, values)
    return values


@dataclass
class Trajectory:
    """One sample. `token_ids`, `logprobs`, `versions` and `loss_mask` have one length.

    A sample that crossed a sync after its second token has `versions == [0, 0, 1, 1]` and
    `resumes == [Resume(2, "pause", True)]`.

    Its lists of numbers take a few bytes a token until they are read, and about 30 each after that.
    """

    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    """Of the distribution really sampled from: after grammar, penalties, temperature and truncation."""
    versions: list[int]
    text: str = ""
    finish_reason: FinishReason = "length"
    error: str | None = None
    prompt_index: int = 0
    sample_index: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    stale_kv: bool = False
    """Some token attended to KV from older weights, which `clear_cache=False` allows."""
    loss_mask: list[int] = field(default_factory=list)
    """1 on sampled tokens, 0 on those that an environment wrote. Derived from `versions` if left out."""
    seed: int | None = None
    """The sample's own seed."""
    resumes: list[Resume] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    """Empty, unless the trajectory came from an episode."""
    ledger_index: int | None = None
    """The first token on which worker, scheduler and client disagreed. The sample is then an `error`."""
    dtype: str | None = None
    """The engine's dtype, such as `bfloat16`, which sets the checker's tolerance."""
    eos_token_ids: tuple[int, ...] = ()
    """The model's EOS ids, which the checker needs to replay a grammar."""
    digests: dict[int, str] = field(default_factory=dict)
    """For each version in `versions`, the digest of the weights that the engine read back from its model."""
    sampler: str | None = None
    """Names the seeded noise that the tokens were drawn with. None if the checker cannot replay it."""
    untruncated_logprobs: list[float] = field(default_factory=list)
    """Of the model's own softmax at the sample's temperature. Empty if it was stored without them."""
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    """If the sampling asked: for each token, the likeliest ids of that softmax, best first."""
    kept_ids: list[TokenSet] = field(default_factory=list)
    """If the sampling asked: for each token, the ids that it was drawn among."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """Every key of its row but the prompt's."""
    stop_string: str | None = None
    """The one of `sampling.stop` that ended it."""
    thinking_ids: tuple[tuple[int, ...], ...] = ()
    """The markers that open and close thinking, which the checker needs to replay a `thinking_budget`."""
    strict_json: bool = False
    """A schema's bounded strings could not hold control characters. The checker needs it to replay the schema."""
    routed_experts: Experts | None = field(default=None, compare=False, repr=False)
    """For a mixture of experts: row `p` is for position `p` of `prompt_ids + token_ids`, up to the one that predicted
    the last sampled token. A row that predicted a sampled token is from the very pass that sampled it."""
    rerouted: list[Rerouting] = field(default_factory=list, compare=False, repr=False)
    """Where later tokens saw other rows than those, in order."""
    quantization: str | None = None
    """The engine's scheme, such as `fp8-128x128`, by which the checker quantises its reference."""
    images: list[Image] = field(default_factory=list)
    """Those of its prompt and of its observations, in order."""
    kept_kv: list[KeptKv] = field(default_factory=list)
    """Which the checker needs to replay an agent's `stale_kv`."""
    run_id: str | None = field(default=None, compare=False)
    """Unique to its sample, episode or session, across restarts too. A run's forks share it."""
    fork: str | None = None
    """Why it is not a part of its run's first trajectory. None for that one."""
    discarded: bool = False
    """The agent got its last reply, and then went on without it, as when it asks again after a bad one."""
    rewards: dict[str, float] = field(default_factory=dict)
    """The named parts of its run's reward. A plain number is the one part `reward`."""
    turn_rewards: list[float] = field(default_factory=list)
    """For each of `turns`, what `reward_turn` gave it. Empty if the run failed."""
    timings: list[Timing] = field(default_factory=list, compare=False)
    """One for each of `turns`, or just one for a plain sample."""
    steps: dict[int, int] = field(default_factory=dict)
    """For each version in `versions`, the `step` that the trainer gave in its sync, if it gave one."""

    def __post_init__(self) -> None:
        if not self.loss_mask:
            is_sampled = self.as_array("versions") != ENVIRONMENT_VERSION
            self.loss_mask = array("b", is_sampled.tobytes())  # type: ignore[assignment]
        own, whole = self._stored("logprobs"), self._stored("untruncated_logprobs")
        if type(own) is type(whole) is array and len(own) == len(whole) and own.tobytes() == whole.tobytes():
            self.untruncated_logprobs = own  # type: ignore[assignment]
        self._put_away_arrays()

    def as_array(self, name: str) -> NDArray[Any]:
        """One of its lists of numbers, read-only and in the smallest dtype at hand. It makes no Python list."""
        if name not in NUMBER_FIELDS:
            raise InputError(f"as_array takes one of {', '.join(NUMBER_FIELDS)}, not {name!r:.80}")
        if type(values := packed(self._stored(name), NUMBER_FIELDS[name])) is array:
            return np.frombuffer(memoryview(values).toreadonly(), values.typecode)
        return np.array(values)

    def _stored(self, name: str) -> Any:
        """A field as it is held. An array must not be changed, since trajectories share them."""
        fields = vars(self)
        values = fields.get(_PACKED.get(name, name))
        return fields.get(name, values)

    def _replace(self, **changes: Any) -> Trajectory:
        """`dataclasses.replace`, without reading any field."""
        vars(other := object.__new__(Trajectory)).update(vars(self), **changes)
        other._put_away_arrays()
        return other

    def _put_away_arrays(self) -> None:
        fields = vars(self)
        for name, hidden in _PACKED.items():
            if type(fields.get(name)) is array:
                fields[hidden] = fields.pop(name)
            elif name in fields:
                fields.pop(hidden, None)

    @property
    def adapter(self) -> str | None:
        """The one that it was sampled with. None is the base model."""
        return self.sampling.adapter

    def __getstate__(self) -> dict[str, Any]:
        fields = vars(self) | {"text": self.text, "routed_experts": self.routed_experts}
        for name in NUMBER_FIELDS.keys() & fields.keys():
            if type(values := packed(fields[name], NUMBER_FIELDS[name])) is array:
                fields[_PACKED[name]] = values
                del fields[name]
        return fields


for _name in NUMBER_FIELDS:
    setattr(Trajectory, _name, _List(_name))
for _name in ("text", "routed_experts"):
    setattr(Trajectory, _name, _Lazy(_name, getattr(Trajectory, _name)))


def images_in(sample: Trajectory) -> tuple[list[Image], Image | None]:
    """The images that a sample still holds whole if its last tokens were cut, and the first that has lost its place."""
    if not sample.images:
        return [], None
    ids, offset = (
        [*sample._stored("prompt_ids"), *sample._stored("token_ids")],
        len(sample._stored("prompt_ids")),
    )
    whole = [image for image in sample.images if image.end <= len(ids)]
    if (stray := misplaced_image(whole, ids)) or len(whole) == len(sample.images):
        return whole, stray
    cut = next(image for image in sample.images if image.end > len(ids))
    given = [True] * offset + [version == ENVIRONMENT_VERSION for version in sample.versions]
    before = slice(whole[-1].end if whole else 0, cut.start)
    moved = cut.start < offset or (cut.token_id, True) in zip(ids[before], given[before], strict=False)
    return whole, cut if moved else None


EngineState = Literal["starting", "restoring", "serving", "draining"]
IdleCause = Literal[
    "no_work",
    "tools",
    "kv_room",
    "queued",
    "stragglers",
    "syncing",
    "paused",
    "asleep",
    "stalled",
    "starting",
    "restoring",
    "draining",
]


@dataclass(frozen=True)
class EngineStatus:
    """One engine, in a `ServiceStatus`."""

    id: str
    state: EngineState
    """`serving` when it takes requests. It does under a user's pause too, and holds them."""
    version: int
    pid: int | None
    """The actor's process."""
    active_requests: int
    core_pid: int | None = None
    """vLLM's engine core, a child of the actor."""
    node: str | None = None
    kv_usage: float = 0.0
    counters: Mapping[str, float] = field(default_factory=dict)
    """Totals since the engine started: tokens, preemptions, drafts, repairs and so on."""
    kv_claimed: float = 0.0
    """The share of its KV cache that all clients' runs are expected to need."""
    tokens_per_second: float = 0.0
    """Sampled, over the last five seconds."""
    prefill_tokens_per_second: float = 0.0
    queued_requests: int = 0
    """Those of `active_requests` that are not in vLLM's batch."""
    idle: IdleCause | None = None
    """Why it is not generating, or None if it is."""
    idle_s: float = 0.0
    """Since it last was."""

    @property
    def draft_acceptance(self) -> float | None:
        """The share of its draft tokens that were accepted. None if it has proposed none."""
        proposed = self.counters.get("drafts_proposed")
        return self.counters["drafts_accepted"] / proposed if proposed else None


@dataclass(frozen=True)
class TrainerGpus:
    """The GPUs of one node that are the trainer's, and that no engine takes."""

    node: str
    """Its address."""
    node_id: str
    """Ray's id for it."""
    ids: tuple[str, ...]
    """As `CUDA_VISIBLE_DEVICES` spells them."""


@dataclass(frozen=True)
class ClientStatus:
    """A process that has work for the service, with a count of its runs in each state."""

    host: str
    pid: int
    running: int = 0
    queued: int = 0
    """They wait for a place on an engine."""
    kv_room: int = 0
    """They wait for room in a KV cache."""
    tools: int = 0
    """They are between two turns."""
    paused: int = 0
    backlog: int = 0
    """Its samples that are on no engine yet."""
    waiting: int = 0
    """Its runs that wait in the client. The others of `queued` and `kv_room` wait on an engine."""


@dataclass(frozen=True)
class GatewayStatus:
    """A gateway or a trainer's endpoint, in a `ServiceStatus`."""

    server: Literal["gateway", "endpoint"]
    url: str
    """Without an endpoint's secret."""
    sessions: int = 0
    """Those that are open."""
    active_requests: int = 0


@dataclass(frozen=True)
class ServiceStatus:
    """What `RolloutClient.status` returns."""

    name: str
    model: str
    version: int
    engines: list[EngineStatus]
    paused: bool = False
    """A user's pause is in place."""
    digest: str | None = None
    """Of the base's committed weights. None while they are the checkpoint's."""
    target_engines: int = 0
    restarts: int = 0
    controller_pid: int | None = None
    last_failure: str | None = None
    trainer_gpus: Sequence[TrainerGpus] = ()
    step: int | None = None
    """What the trainer gave as `step` in the sync that made this version."""
    kept: bool = True
    """This version would outlive the loss of every engine: its kept copy is written, or it is the checkpoint."""
    adapters: Mapping[str, int] = field(default_factory=dict)
    """The version of each adapter's last push."""
    asleep: bool = False
    syncing: bool = False
    tokens_per_second: float = 0.0
    """Sampled by all engines, over the last five seconds."""
    idle: IdleCause | None = None
    """Why no engine is generating, or None if one is."""
    clients: Sequence[ClientStatus] = ()
    gateways: Sequence[GatewayStatus] = ()
    sessions: int = 0
    """Those that are open on all gateways."""


@dataclass(frozen=True)
class SyncReport:
    """What `TrainerBridge.sync` returns."""

    version: int
    mode: Literal["direct", "staged"]
    transport: Literal["nccl", "ipc", "shm", "gloo", "ray"]
    paused_s: float
    """The longest that any engine stood still. Recomputing KV afterwards is not part of it."""
    total_s: float
    nbytes: int
    digest: str
    phases: Mapping[str, float]
    """Seconds in each phase, in order."""
    clear_cache: bool = True
    rolling: bool = False
    step: int | None = None
    lost_engines: tuple[str, ...] = ()
    """Engines that failed during the sync. They are being restored or replaced."""
    recomputed_tokens: int = 0
    """Context tokens whose KV this sync cleared, and which the engines now compute again."""
    merge_loss: float | None = None
    """The norm of what rounding to the engine's dtype removed from the LoRA update, over the update's norm.

    It is None if no LoRA was merged.
    """
    sent_bytes: int = 0
    """What one engine was sent. For a delta it is far less than `nbytes`, the size of the weights."""
    adapter: str | None = None
    """The adapter that was pushed, if it was one. `nbytes` is then its size."""

    def metrics(self, prefix: str = "sync/") -> dict[str, float]:
        """Flat numbers for a logger, without those that are None. Each phase is `phase/NAME_s`."""
        names = "version step total_s paused_s nbytes sent_bytes recomputed_tokens merge_loss"
        figures = {name: getattr(self, name) for name in names.split()}
        figures["lost_engines"] = len(self.lost_engines)
        figures |= {f"phase/{phase}_s": seconds for phase, seconds in self.phases.items()}
        return {prefix + name: float(value) for name, value in figures.items() if isinstance(value, Real)}

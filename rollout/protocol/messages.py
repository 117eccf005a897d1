"""What clients, engines, the controller and the bridge say to each other. None of it is public."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import msgspec
import xxhash

from rollout.config import ServiceConfig
from rollout.errors import RolloutError, ServiceError, SyncError
from rollout.models.layout import Layout, TensorSpec
from rollout.models.vision import Vision
from rollout.protocol.kv_room import KvCache
from rollout.protocol.manifest import Transport, WeightManifest
from rollout.protocol.metrics import Measurements
from rollout.sampling import ConstraintKind, Sampling
from rollout.types import Image, TrainerGpus
from scheduler_ext.protocol import RunTurn

NAMESPACE = "rollout"
UNSYNCED = "unsynced"
"""The key under which the controller keeps the values of `ModelInfo.unsynced`."""
Constraint = tuple[ConstraintKind, str]
"""As `Sampling.constraint` gives it."""
TRIALS_AT_ONCE = 4
"""On one engine. With more than one, a constraint that takes long to compile does not hold up the others."""


class Rendezvous(NamedTuple):
    """Where the ranks of an engine on several nodes meet, and which of those nodes this is."""

    host: str
    port: int
    node: int


@dataclass(frozen=True)
class Launch:
    """A config made concrete for one cluster, with the switches that no config file can reach."""

    config: ServiceConfig
    service_id: str
    device: Literal["cuda", "cpu"]
    threads: int
    loopback: bool
    """The whole cluster is this machine's loopback interface."""
    drills: bool = False
    async_scheduling: bool = True
    engine_class: type | None = None
    """Lets a benchmark put synthetic engines behind the real controller and client."""
    kv_requests: int | None = None
    """Lets `rollout verify` keep the scheduler to the KV blocks that this many full-length requests need."""
    kv_cache_bytes: int | None = None
    """The size of the KV cache that an earlier engine measured."""
    trainer_hint: TrainerGpus | None = None
    """The node of the process that started the service, and its GPUs if it can see only some of that node's."""
    rendezvous: Rendezvous | None = None
    gpu_ids: tuple[str, ...] = ()
    """For a colocated engine, which Ray gives no GPU: those that it is to use on this node."""
    fingerprint: str | None = None
    """Of the service's checkpoint, for an engine that can do without it, since a later version is committed."""

    def for_clients(self) -> Launch:
        """A client may have no vLLM, so objects in `engine_args` become text. A bridge applies `hf_overrides`."""
        args = {
            key: value
            if key == "hf_overrides"
            else json.loads(json.dumps(value, default=repr, skipkeys=True))
            for key, value in self.config.engine_args.items()
        }
        return replace(self, config=self.config.model_copy(update={"engine_args": args}), engine_class=None)


@dataclass(frozen=True)
class ModelInfo:
    """What a client or a bridge needs to know of the model, without reading the checkpoint."""

    vocab_size: int
    max_model_len: int
    dtype: str
    eos_token_ids: tuple[int, ...]
    max_num_seqs: int
    block_size: int
    tokenizer_json: str
    tokenizer_settings: dict[str, Any]
    """With these, a client rebuilds the transformers tokenizer for chat templates."""
    files: dict[str, bytes]
    """The checkpoint without its weights."""
    layout: Layout
    draft_layout: Layout | None
    fingerprint: str
    sharding: bytes = b""
    """The encoded `EngineSharding`: which part of each tensor each rank of an engine holds."""
    sampler: str | None = None
    thinking_ids: tuple[tuple[int, ...], ...] = ()
    """Both as in a `Trajectory`."""
    mtp_layout: Layout | None = None
    """The checkpoint's MTP layers, whether the engines speculate with them or not."""
    vision: Vision | None = None
    why_no_images: str = "its service was started without them"
    adaptable: tuple[str, ...] = ()
    """The checkpoint's layers that an adapter may have factors for."""
    rounded_hashes: Mapping[str, int] = field(default_factory=dict)
    """For each of the checkpoint's tensors that a trainer must keep in float32, a hash of what a cast leaves of it."""
    published_in_fp8: bool = False
    kv_cache: KvCache = field(default_factory=KvCache)
    """That of the first engine. Each one reports its own number of blocks."""

    @property
    def quantization(self) -> str | None:
        return str(self.layout.fp8) if self.layout.fp8 else None

    @property
    def unsynced(self) -> list[TensorSpec]:
        """The checkpoint's tensors that the engines use, and that a sync may leave out."""
        towers = [spec for spec in self.layout.tensors if self.vision and spec.name in self.layout.optional]
        uses_mtp = self.mtp_layout is not None and self.mtp_layout == self.draft_layout
        return [*towers, *(self.mtp_layout.tensors if self.mtp_layout and uses_mtp else ())]


@dataclass(frozen=True)
class EngineInfo:
    """What an engine reports once it has started."""

    pid: int
    core_pid: int | None
    node: str
    staging: str
    uuids: list[str | None]
    """The GPU of each rank."""
    kv_cache_bytes: int | None = None
    machine: str = ""
    """As `memory_domain` names it. It is empty for an engine on several nodes."""
    from_folder: bool = False
    """It started from a folder of the user's, and not from the hub or a stand-in."""


class EngineRequest(NamedTuple):
    """Samples of one prompt. After a failover, the prompt ends with `resumed` tokens already delivered."""

    prompt_ids: list[int]
    sampling: Sampling
    max_tokens: int
    seeds: dict[int, int]
    """Each sample's seed, by its id in the session."""
    resumed: int = 0
    min_version: int = 0
    priority: int = 0
    scored: int = 0
    """How many of the prompt's last tokens to give the logprobs of."""
    images: Sequence[Image] = ()
    run: RunTurn | None = None
    computed: tuple[int, bool] = (0, False)
    """As the scheduler's `COMPUTED`."""
    routed_by: tuple[bytes, int] | None = None
    """As its `ROUTED_BY`."""


class Digests(NamedTuple):
    """Of the weights that an engine read back. A sample gets the one for the weights that it passed through."""

    text: str
    with_towers: str


class SessionLost(RolloutError):
    """The engine gave up on a silent client, and dropped its requests."""


class ClientProcess(NamedTuple):
    """A process that uses the service: Ray's ids for it and its node, and how a user would find it."""

    worker_id: str
    node_id: str
    host: str
    pid: int
    job_id: str = ""
    """Given only for a Ray task."""

    def __str__(self) -> str:
        return f"pid {self.pid} on {self.host}"


class Pause(NamedTuple):
    """Whether users want generation paused. Of two, the one with the higher `serial` was asked for later."""

    serial: int = 0
    paused: bool = False
    sleep: int = 0
    """The serial of the `sleep` call that is in force, or 0. Each call frees whatever the engines have taken since."""
    paused_by: tuple[ClientProcess, ...] = ()
    slept_by: tuple[ClientProcess, ...] = ()
    """Who asked. Each ends once all of those have died."""

    @property
    def stopped(self) -> bool:
        return self.paused or bool(self.sleep)

    def then(
        self, *, paused: bool | None = None, asleep: bool | None = None, by: Sequence[ClientProcess] = ()
    ) -> Pause:
        """The next request, which changes only what is given."""
        later = self._replace(serial=self.serial + 1)
        if paused is not None:
            holders = tuple(dict.fromkeys([*self.paused_by, *by])) if paused else ()
            later = later._replace(paused=paused, paused_by=holders)
        if asleep is not None:
            holders = tuple(dict.fromkeys([*self.slept_by, *by])) if asleep else ()
            later = later._replace(sleep=later.serial if asleep else 0, slept_by=holders)
        return later


class NoMemory(ServiceError):
    """A sleeping engine could not get its memory back. It is unharmed, and sleeps on."""


class UpdateId(NamedTuple):
    """Orders the syncs and restores of a service, across restarts of its controller."""

    incarnation: int = 0
    serial: int = 0


@dataclass(frozen=True)
class Health:
    """An engine's answer to the controller's ping."""

    active: int = 0
    stalled_s: float = 0.0
    failure: str | None = None
    stats: dict[str, Any] = field(default_factory=dict)
    version: int | None = 0
    """None while its weights are not valid."""
    pause: Pause = field(default_factory=Pause)
    read_back_error: str | None = None
    """Why its weights are not valid, if they failed read-back."""
    adapters: Mapping[str, int] = field(default_factory=dict)
    """The version of each that it holds."""
    kv_claimed: float = 0.0
    vllm: Measurements = field(default_factory=Measurements)
    """The totals that vLLM has metrics for, and `stats` lacks."""
    measured_at: float = 0.0
    """By the engine's own monotonic clock."""


class EngineRoute(NamedTuple):
    """How a client reaches one engine."""

    handle: Any
    version: int
    """It has the base as it was at this version."""
    open: bool
    """It takes new requests."""
    adapters: frozenset[str] = frozenset()
    """Those whose committed version it has."""

    def serves(self, adapter: str | None, min_version: int) -> bool:
        return min_version <= self.version and (adapter is None or adapter in self.adapters)


class Versions(NamedTuple):
    """What is committed. The base's pushes and the adapters' take their versions from one counter."""

    base: int = 0
    adapters: Mapping[str, int] = {}
    pushes: Sequence[tuple[int, str]] = ()
    """The version and the name of each adapter's push that was asked for, as far as they are remembered."""
    removed: int = 0
    """The latest version of an adapter that has been removed. Its number is not used again."""
    steps: Mapping[int, int] = {}
    """The trainer's step for the base's version, and for each adapter's."""

    @property
    def latest(self) -> int:
        return max([self.base, self.removed, *self.adapters.values()])

    def stamp(self, adapter: str | None) -> int:
        """That of a token which is sampled now."""
        return self.base if adapter is None else max(self.base, self.adapters.get(adapter, 0))


@dataclass(frozen=True)
class FleetView:
    """The fleet, as clients need it for routing."""

    revision: tuple[int, int]
    versions: Versions
    engines: dict[str, EngineRoute]
    fatal: str | None = None
    """Why no request can be served, now or by waiting."""
    restarts: int = 0
    last_failure: str | None = None
    lost_adapters: Mapping[str, str] = field(default_factory=dict)
    """Why no engine can be given each of these."""


@dataclass(frozen=True)
class Committed:
    """The weights that every serving engine holds. Version 0 has no manifest: it is the checkpoint."""

    version: int = 0
    key: str = ""
    """Names the push that brought it."""
    manifest: WeightManifest | None = None
    path: str | None = None
    """What the paths of the kept copy begin with, on the controller's node."""
    step: int | None = None
    """The trainer's label for it."""
    parts: int = 0
    """The kept copy's number of files."""
    adapters: dict[str, int] = field(default_factory=dict)
    """The version that each adapter had when this was committed."""

    @property
    def paths(self) -> list[str]:
        return [] if self.path is None else kept_paths(self.path, self.parts)

    @property
    def kept_key(self) -> str:
        """Names the kept copy. It differs from `key` once an engine has written the copy again."""
        return self.key if self.path is None else os.path.basename(self.path)


@dataclass(frozen=True)
class AdapterVersion:
    """An adapter's committed push."""

    name: str
    version: int
    key: str
    digest: str
    base: int
    """The version that the base had when this was committed."""
    step: int | None = None

    def fits(self, base: Committed) -> bool:
        """Whether the two were, or are, the committed ones at the same time."""
        return base.version >= self.base and self.version >= base.adapters.get(self.name, 0)


def why_removed(adapter: str) -> str:
    return f"adapter {adapter!r} was removed"


def kept_paths(stem: str, parts: int) -> list[str]:
    return [f"{stem}.{part}.weights" for part in range(parts)]


@dataclass(frozen=True)
class SyncRequest:
    """A bridge's request to push the next version."""

    key: str
    mode: str
    clear_cache: bool
    rolling: bool
    trainer_uuids: list[str | None]
    """The GPU of each sender."""
    endpoints: dict[str, str]
    """The engines that the bridge still has a group with, and each group's transport."""
    step: int | None = None
    machines: Sequence[str] = ()
    """Of the senders, as `memory_domain` names them."""


@dataclass(frozen=True)
class AdapterRequest:
    """A bridge's request to push an adapter, whose packed bytes have `digest`."""

    name: str
    key: str
    digest: str
    clear_cache: bool
    step: int | None = None


@dataclass(frozen=True)
class SyncPlan:
    """The controller's answer to a `SyncRequest`: how to send the weights, and to which engines."""

    version: int
    mode: Literal["direct", "staged"]
    transport: Transport
    engines: list[str]
    unlinked: list[str]
    """Those of them that need a new group."""
    base: str | None
    """The key of the push that all of them hold, if there is one."""
    no_staging: bool
    """Some have no staging space."""
    asleep: bool = False


@dataclass(frozen=True)
class Delivery:
    """What a bridge sent. Each engine that it was sent to has verified it, except those in `failures`."""

    manifest: WeightManifest | None
    """None if every engine failed before the end."""
    failures: dict[str, SyncError]


class EnginesLost(SyncError):
    """Every engine of a sync died. Another try would succeed, since the kept copy needs none."""


class CommitResult(NamedTuple):
    """What a commit cost one engine."""

    paused_s: float
    recomputed_tokens: int


@dataclass
class SyncOutcome:
    """What the controller saw of a sync that committed."""

    paused_s: float = 0.0
    phases: dict[str, float] = field(default_factory=dict)
    lost_engines: list[str] = field(default_factory=list)
    recomputed_tokens: int = 0
    kept: list[str] = field(default_factory=list)
    """The files that the senders are to write."""


class AdapterOutcome(NamedTuple):
    """The controller's answer to an `AdapterRequest`. The digest is that of the base with the adapter on it."""

    version: int
    digest: str
    outcome: SyncOutcome


class HeldWeights(NamedTuple):
    """What an engine was last given. A controller that has lost its state learns it again from this."""

    committed: Committed
    pause: Pause
    update_id: UpdateId
    adapters: Sequence[AdapterVersion] = ()
    removed: int = 0
    """As in `Versions`."""


def constraint_key(constraint: Constraint) -> bytes:
    """Names a constraint in a cache of verdicts, which should not hold its text."""
    return xxhash.xxh3_128_digest(":".join(constraint).encode(errors="surrogatepass"))


class TrialNews(msgspec.Struct):
    """One line from a trial process. Without an error, it says that the trial's next stage has begun."""

    pid: int
    error: str | None = None

"""The trainer's side of one sync: get a plan, seal, join, send, and wait for the commit.

Every rank that sends runs this code together. Only the first talks to the controller.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import logging
import operator
import time
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import ray

from rollout import cluster
from rollout.config import SyncConfig
from rollout.controller.coordinator import SyncCoordinator
from rollout.controller.handle import CoordinatorHandle
from rollout.controller.liveness import this_process
from rollout.controller.state import BASE
from rollout.errors import SENDER, RolloutError, SyncError, one_line
from rollout.protocol.manifest import WeightManifest
from rollout.protocol.messages import Delivery, EnginesLost, SyncOutcome, SyncPlan, SyncRequest
from rollout.types import SyncReport
from rollout.weights import kept_copy
from rollout.weights.kept_writer import KeptWriter
from rollout.weights.sender import Base, TrainerWeights, WeightSender
from rollout.weights.sharding import EngineSharding
from rollout.weights.transports.rendezvous import RendezvousServer
from rollout.weights.transports.sender import SenderGroups

log = logging.getLogger("rollout.bridge")
_WRITE_BYTES = 4 << 20


class SyncSession:
    """The first trainer rank's calls to the controller during one sync.

    While it is used, the controller hears that the trainer lives, and says which engines have failed.
    """

    def __init__(self, coordinator: CoordinatorHandle, bridge: str, key: str) -> None:
        self._coordinator, self._bridge, self.key = coordinator, bridge, key
        self._losses: Mapping[str, SyncError] = {}
        self._asking: Future[dict[str, SyncError]] | None = None
        self._announced: Future[list[str]] | None = None

    def begin(self, request: SyncRequest) -> SyncPlan:
        """It waits while the version is pinned. A pin ends with its client, so that is no endless wait."""
        while (plan := self._coordinator.call(SyncCoordinator.begin, self._bridge, request)) is None:
            pass
        return plan

    def check(self) -> Mapping[str, SyncError]:
        """The engines that have failed. It does not block, and raises if the sync has been given up."""
        if self._asking is not None and self._asking.done():
            self._losses, self._asking = self._coordinator.result(self._asking, "losses"), None
        if self._asking is None:
            self._asking = self._coordinator.start(
                SyncCoordinator.losses, self._bridge, self.key, list(self._losses)
            )
        return self._losses

    def join(self, invitations: dict[str, dict[str, Any]]) -> None:
        self._coordinator.call(SyncCoordinator.join, self._bridge, self.key, invitations)

    def reserve(self) -> list[str]:
        return self._coordinator.call(SyncCoordinator.reserve, self._bridge, self.key)

    def transfer(self, direct: bool, planned: list[str]) -> list[str]:
        """The engines to send to. Only a direct push changes them, so any other does not wait for the answer."""
        if direct:
            return self._coordinator.call(SyncCoordinator.transfer, self._bridge, self.key, True)
        self._announced = self._coordinator.start(SyncCoordinator.transfer, self._bridge, self.key, False)
        return planned

    def finish(self, delivery: Delivery) -> SyncOutcome:
        if self._announced is not None:  # Ray does not keep the order of calls
            self._coordinator.result(self._announced, "transfer")
        return self._coordinator.call(SyncCoordinator.finish, self._bridge, self.key, delivery)

    def abandon(self, error: BaseException) -> None:
        ours = error if isinstance(error, SyncError) else SyncError(one_line(error), "transfer", SENDER)
        with contextlib.suppress(RolloutError):
            self._coordinator.start(SyncCoordinator.abandon, self.key, ours.cause, ours.phase, ours.peer)


class SyncClient:
    """Runs a bridge's syncs on one rank. On the first, `attach` fences out the service's earlier bridge."""

    def __init__(self, sharding: EngineSharding, defaults: SyncConfig) -> None:
        self.sharding, self._defaults = sharding, defaults
        self._id, self._count = uuid.uuid4().hex[:12], itertools.count()
        self._coordinator: CoordinatorHandle | None = None
        self._session: SyncSession | None = None
        self.last: tuple[WeightManifest, int, int | None] | None = None
        """On the first rank: the manifest, version and step of the last sync that was committed."""
        self._rendezvous: RendezvousServer | None = None
        self._sender: SenderGroups | None = None
        self._weight_sender: WeightSender | None = None
        self._writer: KeptWriter | None = None
        self._situation: object = None

    def attach(self, coordinator: CoordinatorHandle, force: bool = True) -> None:
        coordinator.call(SyncCoordinator.attach, self._id, BASE, this_process(), force)
        self._coordinator = coordinator

    def push(
        self, weights: TrainerWeights, options: SyncConfig, step: int | None, began: float
    ) -> SyncReport:
        self._phases, self._since = dict[str, float](), began
        self._has_read = False
        try:
            self._prepare(weights, options)
            self._lap("check")
            try:
                report = self._attempt(weights, options, step, began)
            except SyncError as error:
                # The next try is a full push, since this one has left no base.
                if not (isinstance(error, EnginesLost) or (self._is_delta and error.phase == "verify")):
                    raise
                log.warning("%s; trying again", error)
                report = self._attempt(weights, options, step, began)
        except BaseException as error:
            if self._coordinator is not None:
                log.warning("%s (step %s)", one_line(error), step)
            if self._weight_sender is not None:
                self._weight_sender.packer.release()
            raise
        if self._coordinator is not None:
            self._coordinator.start(SyncCoordinator.record_sync, replace(report, step=as_label(step)))
            log.info(
                "sync to version %d (step %s): %s over %s in %.3f s, paused for %.3f s, %d tokens to recompute",
                *(report.version, step, report.mode, report.transport),
                *(report.total_s, report.paused_s, report.recomputed_tokens),
            )
        return report

    def close(self) -> None:
        """Wait for the kept copy, and leave the groups. A controller that is slow or gone is not waited for."""
        self._disconnect()
        if self._coordinator is None:
            return
        with contextlib.suppress(RolloutError):
            detached = self._coordinator.start(SyncCoordinator.detach, self._id)
            concurrent.futures.wait([detached], timeout=2)
            if detached.done() and self._coordinator.result(detached, "detach"):
                self._coordinator.call(SyncCoordinator.await_kept)

    def _prepare(self, weights: TrainerWeights, options: SyncConfig) -> None:
        """Plan the route at the first sync, and again if the trainer has resharded or moved its weights.

        A rank that has lost the store starts anew too.
        """
        rank_group, situation = weights.rank_group, (weights.source_slices, weights.uuids)
        planned = self._weight_sender is not None and self._situation == situation
        connected = self._sender is not None and not self._sender.store.connection.broken
        if all(rank_group.gather(lambda: planned and connected)):
            return

        def host() -> Any:
            self._rendezvous = RendezvousServer(ray.util.get_node_ip_address())
            return self._rendezvous.address

        def plan() -> None:
            self._sender = SenderGroups(
                address, rank_group.rank, rank_group.size, weights.device, options.timeout_s
            )
            keeps_last_sent = options.keep or self._defaults.delta
            self._weight_sender = WeightSender(
                self.sharding, weights, self._sender, options.bucket_bytes, keeps_last_sent
            )

        self._disconnect()
        address, self._situation = rank_group.decide(host), situation
        rank_group.gather(plan)
        self._machines = rank_group.gather(cluster.memory_domain)

    def _attempt(
        self, weights: TrainerWeights, options: SyncConfig, step: int | None, began: float
    ) -> SyncReport:
        rank_group, weight_sender, sender = weights.rank_group, self._weight_sender, self._sender
        assert weight_sender is not None and sender is not None
        self._is_delta = False
        try:
            key, plan, writing = rank_group.decide(lambda: self._begin(weights, options, step))
            direct = plan.mode == "direct" and bool(plan.engines)
            self._make_way(weights, direct, writing)
            with contextlib.ExitStack() as stack:
                self._is_delta = self._read(weights, stack, plan, options.delta)
                if self._is_delta:
                    direct = False  # a delta is always staged
                if direct and not weights.views and weight_sender.packer.last_sent is not None:
                    weight_sender.packer.pack_all(self._check)  # finds any NaN before the pause
                self._lap("seal")
                self._join(weights, plan, key)
                self._lap("join")
                engines = rank_group.decide(lambda: self._lead.transfer(direct, plan.engines))
                sums, failures = weight_sender.send(key, engines, direct, self._check)
            if not plan.engines:
                self._keep_now(weights, key)
            self._lap("transfer")

            def finish() -> tuple[SyncOutcome, str, int]:
                manifest = None if sums is None else self.sharding.manifest(sums, weights.specs)
                outcome = self._lead.finish(Delivery(manifest, failures))
                assert manifest is not None  # or the controller would have raised
                self.last = manifest, plan.version, as_label(step)
                return outcome, manifest.digest, manifest.nbytes

            outcome, digest, nbytes = rank_group.decide(finish)
        except BaseException as error:
            sender.drop(sender.endpoints)
            weight_sender.base = None
            if self._session is not None:
                self._session.abandon(error)
            raise
        if plan.asleep:
            # The next sleep would end the groups anyway, and their buffers are in the engines' way.
            sender.drop(sender.endpoints)
        assert sums is not None
        weight_sender.base = Base(key, sums) if weight_sender.packer.last_sent is not None else None
        if plan.engines:
            self._keep(key, outcome.kept)
        if direct:  # its wait for the engines to catch up came before the transfer
            self._phases["transfer"] -= outcome.phases.get("catch_up", 0)
        phases, total_s = rank_group.decide(
            lambda: (self._phases | outcome.phases, time.perf_counter() - began)
        )
        return SyncReport(
            version=plan.version,
            mode=plan.mode,
            transport=plan.transport,
            paused_s=outcome.paused_s,
            total_s=total_s,
            nbytes=nbytes,
            digest=digest,
            phases=phases,
            clear_cache=options.clear_cache,
            rolling=options.rolling,
            step=step,
            lost_engines=tuple(outcome.lost_engines),
            recomputed_tokens=outcome.recomputed_tokens,
            sent_bytes=weight_sender.nbytes if plan.engines else 0,
        )

    def _begin(
        self, weights: TrainerWeights, options: SyncConfig, step: int | None
    ) -> tuple[str, SyncPlan, bool]:
        assert self._coordinator is not None and self._sender is not None
        key = f"{self._id}-{next(self._count)}"
        self._session = SyncSession(self._coordinator, self._id, key)
        endpoints: dict[str, str] = {
            engine: each.group.transport for engine, each in self._sender.endpoints.items()
        }
        flags = options.mode, options.clear_cache, options.rolling
        plan = self._session.begin(
            SyncRequest(key, *flags, weights.uuids, endpoints, as_label(step), self._machines)
        )
        return key, plan, self._writer is not None and self._writer.running

    def _read(
        self, weights: TrainerWeights, stack: contextlib.ExitStack, plan: SyncPlan, delta: bool
    ) -> bool:
        """Begin the pass over the weights, which `stack` ends. Returns whether it has found a delta to send."""
        weight_sender = self._weight_sender
        assert weight_sender is not None
        if weights.once and self._has_read:
            weight_sender.resume()
            return False
        self._has_read, base = True, weight_sender.base
        has_base = delta and bool(plan.engines) and base is not None and base.key == plan.base
        if weights.gathers:
            return weight_sender.read_whole(weights, has_base, plan.no_staging, self._check)
        weight_sender.begin(weights, stack.enter_context(weights.open_pass()))
        return has_base and weight_sender.scan(plan.no_staging, self._check)

    def _make_way(self, weights: TrainerWeights, direct: bool, writing: bool) -> None:
        """Free `last_sent`. Weights with a NaN must cost neither a pause nor the last version's kept copy."""
        weight_sender, writer = self._weight_sender, self._writer
        assert weight_sender is not None

        def test_and_wait() -> None:
            if weights.once or weights.gathers:  # it is tested as it is read into `last_sent`
                weight_sender.packer.keep_last_sent()
            elif weights.views or (direct and weight_sender.packer.last_sent is None):
                weight_sender.refuse_unless_finite(weights, self._check)
            if direct and writer is not None:  # the copy is what mends the engines if this push fails
                writer.wait(self._check)

        if direct or writing:
            weights.rank_group.gather(test_and_wait)
        if writer is not None:
            writer.cancel()

    def _join(self, weights: TrainerWeights, plan: SyncPlan, key: str) -> None:
        rank_group, sender = weights.rank_group, self._sender
        assert sender is not None
        sender.drop(sender.endpoints.keys() - set(plan.engines))

        def invite() -> dict[str, dict[str, Any]]:
            names = {e: [f"{e} rank {rank}" for rank in range(self.sharding.ranks)] for e in plan.unlinked}
            return {
                engine: sender.invite(engine, ranks, plan.transport, key) for engine, ranks in names.items()
            }

        if plan.unlinked:
            invitations = rank_group.gather(invite)[0]
            rank_group.decide(lambda: self._lead.join(invitations))
            rank_group.gather(lambda: sender.connect(plan.unlinked, self._check))

    def _keep(self, key: str, paths: list[str]) -> None:
        """Start to write `last_sent` to this rank's file."""
        weight_sender, sender = self._weight_sender, self._sender
        assert weight_sender is not None and sender is not None
        if not paths or (last_sent := weight_sender.packer.last_sent) is None:
            return

        def writes() -> Iterator[tuple[int, bytes | memoryview]]:
            schedule = weight_sender.packer.schedule.encode()
            yield from kept_copy.writes(
                last_sent.numpy().data, schedule, self.sharding.fingerprint, _WRITE_BYTES
            )

        def upload(part: int, offset: int, data: bytes) -> None:
            assert self._coordinator is not None
            self._coordinator.call(SyncCoordinator.write_kept, key, part, offset, data)

        def report_failure() -> None:
            if self._coordinator is not None:
                with contextlib.suppress(RolloutError):
                    self._coordinator.start(SyncCoordinator.kept_copy_failed, key)

        mailboxes = (sender.store if sender.senders == 1 else sender.store.clone()).within(f"kept/{key}")
        self._writer = KeptWriter(
            paths, sender.rank, writes(), mailboxes, upload, report_failure, self._defaults.timeout_s
        )

    def _keep_now(self, weights: TrainerWeights, key: str) -> None:
        """With no engine to hold the weights, the commit waits for the kept copy."""

        def write() -> None:
            self._keep(key, paths)
            assert self._writer is not None
            self._writer.wait(self._check)
            if self._writer.failure is not None:
                raise self._writer.failure

        paths = weights.rank_group.decide(lambda: self._lead.reserve())
        weights.rank_group.gather(write)

    def _disconnect(self) -> None:
        if self._sender is not None:
            self._sender.drop(self._sender.endpoints)
        if self._writer is not None:
            self._writer.wait()
        if self._rendezvous is not None:
            self._rendezvous.close()
        self._rendezvous = self._sender = self._weight_sender = self._writer = None

    @property
    def _lead(self) -> SyncSession:
        assert self._session is not None
        return self._session

    def _check(self) -> Mapping[str, SyncError]:
        return {} if self._session is None else self._session.check()

    def _lap(self, phase: str) -> None:
        now = time.perf_counter()
        self._phases[phase], self._since = self._phases.get(phase, 0) + now - self._since, now


def as_label(step: Any) -> int | None:
    """`step` only labels a sync, so one that is no integer is left out of the status, and is not an error."""
    try:
        number = operator.index(step)
    except TypeError:
        return None
    return number if abs(number) < 2**63 else None

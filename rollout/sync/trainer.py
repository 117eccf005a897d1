"""The trainer's side of one sync: seal and keep, get a plan, send, and wait for the commit."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import logging
import operator
import os
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
import torch

from rollout.config import SyncConfig
from rollout.controller.actor import Controller
from rollout.controller.handle import ControllerHandle
from rollout.controller.trainers import this_process
from rollout.errors import SENDER, RolloutError, SyncError, one_line
from rollout.models.layout import TensorSpec
from rollout.protocol.messages import SyncOutcome, SyncPlan, SyncRequest
from rollout.sync.buckets import seal
from rollout.sync.manifest import WeightManifest
from rollout.sync.transports.channel import device_uuid
from rollout.sync.transports.sender import Sender
from rollout.types import SyncReport

log = logging.getLogger(__name__)

Tensors = Iterator[tuple[str, torch.Tensor]]
Passes = Callable[[], contextlib.AbstractContextManager[Tensors]]
"""Opens one pass over the trainer's weights."""


class SyncClient:
    """Runs a bridge's syncs. Making one fences out the service's earlier one."""

    def __init__(self, controller: ControllerHandle, force: bool = True) -> None:
        self._controller, self._id, self._count = controller, uuid.uuid4().hex[:12], itertools.count()
        self._sender: Sender | None = None
        self._epoch: int | None = None
        self._device: torch.device | None = None
        controller.call(Controller.attach, self._id, this_process(), force)

    def push(
        self,
        specs: Sequence[TensorSpec],
        passes: Passes,
        device: torch.device,
        options: SyncConfig,
        step: int | None,
        began: float,
    ) -> SyncReport:
        key, checked = f"{self._id}-{next(self._count)}", time.perf_counter()
        with self._kept_copy_writer(key) as keep, passes() as tensors:
            manifest = seal(specs, tensors, options.bucket_bytes, keep)
        sealed = time.perf_counter()
        if device != self._device:  # an offloading trainer moves its weights
            self.close()
        flags = options.mode, options.clear_cache, options.rolling
        request = SyncRequest(key, manifest, *flags, device_uuid(device), self._epoch, _integer(step))
        try:
            plan: SyncPlan = self._controller.call(Controller.begin, self._id, request)
            outcome = self._send(key, plan, manifest, passes, device, options.timeout_s)
        except BaseException as error:
            self.close()
            log.warning("%s (step %s)", one_line(error), step)
            raise
        phases = {"check": checked - began, "seal": sealed - checked} | outcome.phases
        self._controller.start(Controller.record_sync, outcome.paused_s, phases)
        report = SyncReport(
            version=plan.version,
            mode=plan.mode,
            transport=plan.transport,
            paused_s=outcome.paused_s,
            total_s=time.perf_counter() - began,
            nbytes=manifest.nbytes,
            digest=manifest.digest,
            phases=phases,
            clear_cache=options.clear_cache,
            rolling=options.rolling,
            step=step,
            lost_engines=tuple(outcome.lost_engines),
            recomputed_tokens=outcome.recomputed_tokens,
        )
        log.info(
            "sync to version %d (step %s): %s over %s in %.3f s, paused for %.3f s, %d tokens to recompute",
            *(report.version, step, report.mode, report.transport),
            *(report.total_s, report.paused_s, report.recomputed_tokens),
        )
        return report

    def close(self) -> None:
        if self._sender is not None:
            self._sender.close()
        self._sender = self._epoch = self._device = None

    def detach(self) -> None:
        """Tell the controller that the bridge is closed. One that is slow or gone is not waited for."""
        with contextlib.suppress(RolloutError):
            concurrent.futures.wait([self._controller.start(Controller.detach, self._id)], timeout=2)

    def _send(
        self,
        key: str,
        plan: SyncPlan,
        manifest: WeightManifest,
        passes: Passes,
        device: torch.device,
        timeout_s: float,
    ) -> SyncOutcome:
        reply: concurrent.futures.Future[Any] | None = None

        def check() -> None:
            if reply is not None and reply.done():
                self._controller.result(reply, "finish")

        try:
            rebuild = plan.epoch != self._epoch
            if rebuild:
                self.close()
            if rebuild and plan.peers:
                host = ray.util.get_node_ip_address()
                self._sender = Sender(host, plan.peers, plan.transport, device, timeout_s)
                self._epoch, self._device = plan.epoch, device
            reply = self._controller.start(
                Controller.finish, self._id, key, self._sender.invitation if self._sender else None
            )
            if self._sender is not None:
                if rebuild:
                    self._sender.connect(check)
                with passes() as tensors:
                    self._sender.send(manifest, tensors, check)
        except BaseException as error:
            self.close()
            ours = error if isinstance(error, SyncError) else SyncError(one_line(error), "transfer", SENDER)
            with contextlib.suppress(RolloutError):
                self._controller.start(Controller.abandon, key, ours.cause, ours.phase, ours.peer)
            if reply is None or not isinstance(error, Exception):
                raise
            # The controller has the last word: it knows who died, and whether the commit began all the same.
        return self._controller.result(reply, "finish")

    @contextlib.contextmanager
    def _kept_copy_writer(self, key: str) -> Iterator[Callable[[int, memoryview], None] | None]:
        """Writes the kept copy: straight to its file if that is visible here, else through the controller."""
        path = self._controller.call(Controller.reserve, self._id, key)
        if path is None:
            yield None
            return
        try:
            if os.path.exists(path):
                with open(path, "r+b") as file:

                    def write(offset: int, data: memoryview) -> None:
                        file.seek(offset)
                        file.write(data)

                    yield write
            else:
                flying: deque[concurrent.futures.Future[Any]] = deque()

                def upload(offset: int, data: memoryview) -> None:
                    flying.append(self._controller.start(Controller.write_kept, key, offset, bytes(data)))
                    if len(flying) > 1:
                        self._controller.result(flying.popleft(), "write_kept")

                yield upload
                for reply in flying:
                    self._controller.result(reply, "write_kept")
        except OSError as error:
            with contextlib.suppress(OSError):  # the controller stores its state on the same disk
                os.truncate(path, 0)
            raise SyncError(
                f"cannot write the kept copy: {one_line(error)}", "seal", "sync.keep_dir"
            ) from None


def _integer(step: Any) -> int | None:
    """`step` only labels a sync, so one that is no integer is left out of the status, and is not an error."""
    try:
        number = operator.index(step)
    except TypeError:
        return None
    return number if abs(number) < 2**63 else None

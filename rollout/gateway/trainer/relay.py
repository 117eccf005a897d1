"""The worker that a trainer believes it broadcasts to. It passes the tensors on to the engines as they arrive."""

from __future__ import annotations

import threading
from typing import Any

import torch

from rollout.client.client import RolloutClient, service_info
from rollout.errors import ConfigError, InputError, one_line
from rollout.gateway.trainer.bridges import RelayBridges
from rollout.gateway.trainer.broadcast import BroadcastReceiver
from rollout.gateway.trainer.packing import Release
from rollout.gateway.trainer.update import WeightUpdate
from rollout.sources.weight import Named
from rollout.types import SyncReport


class WeightRelay:
    """The steps of vLLM's weight transfer. Each blocks, and is safe from any thread and in any order.

    Example:
        relay.join(init_info)
        relay.start(clear_cache=None)
        relay.receive(update_info)  # once or more
        report = relay.finish()
    """

    def __init__(self, client: RolloutClient, device: torch.device, release: Release | None) -> None:
        self.device, self.bridges = device, RelayBridges(client)
        self._service, self._release = service_info(client), release
        self._timeout_s = self._service.launch.config.sync.timeout_s
        self._lock = threading.RLock()
        self._receiver: BroadcastReceiver | None = None
        self._update: WeightUpdate | None = None
        self._is_receiving = False

    def join(self, init_info: Any) -> None:
        receiver = BroadcastReceiver(init_info, self.device, self._timeout_s)
        with self._lock:
            self.leave("the trainer began a new weight-transfer group")
            self._receiver = receiver
        receiver.join(self._service.model.layout.tensors, self._release)
        self.bridges.take_over()

    def start(self, clear_cache: bool | None) -> None:
        """An update that is still open is given up."""

        def sync(tensors: Named) -> SyncReport:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            return self.bridges.sync_stream(tensors, clear_cache)

        with self._lock:
            if self._is_receiving:
                self.leave("the trainer began another update in the middle of a broadcast")
            self._joined().check_open()
            if self._update is not None:
                self._update.abandon("the trainer began another update")
            self._update = WeightUpdate(sync, self._timeout_s)

    def receive(self, update_info: Any) -> None:
        """Return once the broadcast has ended, whatever became of its tensors."""
        with self._lock:
            try:
                if self._is_receiving:
                    raise InputError("another /update_weights is under way")
                if (update := self._update) is None or not update.is_open:
                    raise InputError("no update is open: call /start_weight_update first")
                tensors = self._joined().expect(update_info)
            except InputError as error:
                # Its broadcast may be on its way, and must not be taken for a later one.
                self.leave(str(error))
                raise
            self._is_receiving = True
        try:
            update.pass_on(tensors)
        finally:
            self._is_receiving = False

    def finish(self) -> SyncReport:
        if (update := self._update) is None:
            raise InputError("there is no update to finish: call /start_weight_update first")
        return update.finish()

    def leave(self, why: str) -> None:
        """End the group, and give up any update that has not been finished."""
        with self._lock:
            if self._update is not None:
                self._update.abandon(why)
            if self._receiver is not None:
                self._receiver.close(why)

    def close(self) -> None:
        self.leave("the endpoint was closed")
        self.bridges.close()

    def _joined(self) -> BroadcastReceiver:
        if self._receiver is None:
            raise InputError("there is no weight-transfer group: call /init_weight_transfer_engine first")
        return self._receiver


def choose_device(client: RolloutClient, given: str | torch.device | None) -> torch.device:
    """NCCL takes one rank for each GPU, and a trainer sends from its first. So by default this is its last."""
    count = torch.cuda.device_count()
    if given is None:
        if not count:
            return torch.device("cpu")
        reserved = client.trainer_gpus()
        return torch.device("cuda", reserved[-1] if len(reserved) > 1 else count - 1)
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"the relay's device: {one_line(error)}") from None
    if device.type != "cuda" or device.index is None or device.index >= count:
        raise ConfigError(
            f"the relay's device must be cuda:N, and this process sees {count} GPUs: not {given}"
        )
    return device

"""What each vLLM worker does in each step of a sync. `rollout.engine.loader` is the only caller.

Every step is short, and returns its error as a value: a call that raised would leave the other ranks'
replies unread. The loader imports this file too, so vLLM is imported only where it is used.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import torch

from rollout.common.threads import spawn
from rollout.engine.worker.adapter_slots import AdapterSlots
from rollout.engine.worker.drills import NO_MEMORY, LoadDrill, WakeDrill
from rollout.engine.worker.sleep import Memory
from rollout.errors import ConfigError, SyncError, one_line
from rollout.models.headers import read_tensors
from rollout.models.layout import DRAFT_PREFIX
from rollout.protocol.manifest import WeightManifest
from rollout.weights import buffers
from rollout.weights.receiver import ShareWriter, load_kept, send_to_peer
from rollout.weights.sharding import Corrupt, Sums
from rollout.weights.tensors import NamedTensors
from rollout.weights.transports.group import device_uuid
from scheduler_ext.protocol import NO_VERSION

if TYPE_CHECKING:
    from rollout.engine.worker.transfer_engine import VllmTransferEngine


_SLICE_S = 0.1
_BATCH_BYTES = 1 << 30
_READ_BACK_S = 0.1
"""How long a paused GPU engine waits for its read-back. That keeps the GPU as busy as a step does, and once the engine
decodes, asking for the result takes up to two steps."""


class WorkerSteps:
    """One rank's side of each step of a sync."""

    def __init__(self, worker: Any) -> None:
        from scheduler_ext.worker.inputs import InputRecorder

        self.worker = worker
        self.transfer_engine: VllmTransferEngine = worker.weight_transfer_engine
        self.receiver, self.placement = self.transfer_engine.receiver, self.transfer_engine.receiver.placement
        specs = self.placement.sharding.specs
        self._draft = frozenset(i for i, spec in enumerate(specs) if spec.name.startswith(DRAFT_PREFIX))
        optional = [specs[index] for index in sorted(self.transfer_engine.optional)]
        tensors = read_tensors(worker.vllm_config.model_config.model, optional) if optional else ()
        self._original = {name: self.placement.cut(name, tensor) for name, tensor in tensors}
        """The checkpoint's values of the tensors that a push may lack. Its folder may be gone when they are needed."""
        self._not_original = self.transfer_engine.optional.intersection(self.placement.via_host)
        """Those of them for which the placement may hold other values."""
        self._reading: Iterator[None] = iter(())
        self._updating = self._draft_pushed = self._draft_partly_loaded = False
        self._input_recorder = InputRecorder()
        self._drill: LoadDrill | WakeDrill | None = None
        self._reading_back: Future[Sums] | None = None
        self._keeping: ShareWriter | None = None
        self.adapters = AdapterSlots(worker.model_runner) if worker.vllm_config.lora_config else None
        self._memory = Memory(worker, self.receiver, self.transfer_engine.reserve_space)

    def run(self, step: str, phase: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            with self.transfer_engine.base_layers.alone():
                return {"value": getattr(self, step)(*args, **kwargs)}
        except SyncError as error:
            failure = error
        except Exception as error:  # noqa: BLE001 - returned to the loader, which raises it
            failure = SyncError(
                one_line(error), "verify" if isinstance(error, Corrupt) else phase, self.receiver.name
            )
        if self.receiver.endpoint is not None and step not in (
            self.send_to_peer.__name__,
            self.read_back.__name__,
            self.kept_writes.__name__,
        ):
            self.receiver.endpoint.fail(failure.cause, failure.phase)
        return {"error": [failure.cause, failure.phase, failure.peer]}

    def describe(self, engine_id: str) -> dict[str, Any]:
        self.receiver.name = f"{engine_id} rank {self.worker.rank}"
        transfer_engine = self.transfer_engine
        if transfer_engine.refusal:
            raise ConfigError(transfer_engine.refusal)
        runner = self.worker.model_runner
        self._input_recorder.watch(
            runner, transfer_engine.routers, self.adapters.versions_at if self.adapters else None
        )
        if (extensible := getattr(runner, "extensible_kv_cache", None)) is not None:
            kv_bytes = extensible.physical_bytes
        else:  # each tensor states the size of the one allocation that holds them all
            kv_bytes = max((tensor.size for tensor in runner.kv_cache_config.kv_cache_tensors), default=0)
        return {
            "staging": transfer_engine.staging,
            "uuid": device_uuid(transfer_engine.device),
            "kv_cache_bytes": kv_bytes,
            "sharding": b"" if self.worker.rank else self.placement.sharding.encode(),
            "covered": []
            if self.worker.rank
            else sorted(transfer_engine.read_back.tensors - transfer_engine.towers),
            "towers": [] if self.worker.rank else sorted(transfer_engine.towers),
            "adaptable": self.adapters.adaptable(self.placement.sharding.specs) if self.adapters else [],
        }

    def arm(self, fault: str | None) -> bool:
        """Arm a drill, or disarm. Returns whether the last one had fired."""
        if (last := self._drill) is not None:
            last.disarm()
        if fault == NO_MEMORY:
            self._drill = WakeDrill(self.worker)
        else:
            self._drill = None if fault is None else LoadDrill(self.worker, fault)
        return last is not None and last.fired

    # The group.

    def call_senders(self, invitations: list[dict[str, Any]], paced: bool, blocked_s: float) -> None:
        """There is one invitation for all ranks, or one for each."""
        if len(invitations) > 1:
            invitation, receiver = invitations[self.worker.rank], 0
        else:
            invitation, receiver = invitations[0], self.worker.rank
        if invitation["transport"] == "nccl":
            torch.cuda.empty_cache()  # NCCL allocates outside torch, whose cache may have grown into its room
        self.worker.init_weight_transfer_engine(
            {"invitation": invitation, "receiver": receiver, "paced": paced, "blocked_s": blocked_s}
        )

    def gathered(self) -> bool:
        return self.receiver.joined_endpoint().gathered()

    def open(self) -> None:
        """Making a communicator must not overlap a decoding step's collectives. Every rank has called by now."""
        from vllm.utils.nccl import unpinned_nccl_env

        with unpinned_nccl_env():
            self.receiver.open_now()

    def joined(self) -> bool:
        return self.receiver.joined_endpoint().joined()

    def leave(self) -> bool:
        """End whatever an earlier call left unfinished. Says whether that is done."""
        if not self.receiver.leave(_SLICE_S):
            return False
        self._reading = iter(())
        if self._updating:
            self._updating = False
            # Finishing refuses half a model, yet ends the update, so that the next one starts clean.
            with contextlib.suppress(Exception):
                self.worker.finish_weight_update()
        return True

    # A push.

    def stage(self, key: str, post: int) -> tuple[bool, int | None]:
        """Post as far as every rank has room. Says whether all has arrived, and how far we now have room."""
        room = self.receiver.pace(key, post)
        return self.receiver.arrived(key) is not None, room

    def admit(self, key: str) -> None:
        self._open_update(False)
        self._not_original = self.transfer_engine.optional
        self.receiver.admit(key)

    def received(self, key: str) -> bool:
        return self.receiver.arrived(key, _SLICE_S) is not None

    def sums(self, key: str | None) -> bytes | None:
        """The checksums of a push that has arrived, or without a key, of the placement."""
        with contextlib.suppress(SyncError):
            sums = self.placement.sums if key is None else self.receiver.arrived(key)
            return None if sums is None else sums.tobytes()
        return None

    def load(self, key: str, version: int) -> None:
        if not self._updating:
            self._open_update(False)
        self.receiver.load(key)
        self.complete(version)

    def traffic(self) -> dict[str, int]:
        staging_buffer = self.receiver.space.staging_buffer
        return {
            "received": self.receiver.loaded_bytes,
            "staged": 0 if staging_buffer is None else len(staging_buffer),
        }

    # After any load.

    def begin_read_back(self, version: int) -> bytes | None:
        """It runs on a thread, so that the engine can decode meanwhile. Returns the checksums if it has passed."""
        buffers.drain(self.placement.device)
        held, sums, ended = (
            self._input_recorder.version,
            self.transfer_engine.expected_sums(version),
            threading.Event(),
        )

        def read() -> Sums:
            if held != version or sums is None:
                raise Corrupt(f"it has not loaded version {version}")
            return self.transfer_engine.read_back.run(sums)

        self._reading_back = reading = spawn("read-back", read)
        reading.add_done_callback(lambda _: ended.set())
        passed = (
            ended.wait(_READ_BACK_S if self.placement.device.type == "cuda" else 0)
            and not reading.exception()
        )
        return self.read_back() if passed else None

    def read_back(self) -> bytes | None:
        """The checksums that the model's parameters have, once they are known to be right."""
        assert self._reading_back is not None
        if not self._reading_back.done():
            return None
        if self._reading_back.exception():
            self.placement.sums, self._input_recorder.version = (
                None,
                NO_VERSION,
            )  # no base for a delta or a peer
        return self._reading_back.result().tobytes()

    # Sleep.

    def unread(self) -> bool:
        """Whether no thread is reading the weights, for a read-back, a peer or the kept copy."""
        self.stop_keeping()
        return all(each.done() for each in filter(None, [self._reading_back, *self.placement.readers]))

    def free_memory(self) -> None:
        if self.adapters:
            self.adapters.forget_slots()
        self._memory.free()

    def take_memory(self, everything: bool) -> None:
        self._memory.take(everything)

    # Writing the kept copy.

    def begin_keeping(self, paths: list[str], timeout_s: float) -> None:
        self.stop_keeping()
        self._keeping = ShareWriter(self.placement, paths[self.worker.rank], timeout_s)

    def kept_writes(self) -> list[tuple[int, bytes]] | None:
        return None if self._keeping is None else self._keeping.take()

    def stop_keeping(self) -> None:
        if self._keeping is not None:
            self._keeping.stop()
        self._keeping = None

    # A restore.

    def send_to_peer(self, key: str, host: str, bucket_bytes: int, timeout_s: float) -> dict[str, Any]:
        if self.transfer_engine.parallel_config.node_rank:  # `host` is the engine's first node
            host = os.environ["VLLM_HOST_IP"]
        return send_to_peer(self.placement, key, self.receiver.name, host, bucket_bytes, timeout_s)

    def begin_kept(self, paths: list[list[str]], manifest: bytes) -> None:
        """`paths` has those of each node."""
        self._open_update(False)
        self._not_original = self.transfer_engine.optional
        self._reading = load_kept(
            self.placement,
            paths[self.transfer_engine.parallel_config.node_rank],
            WeightManifest.decode(manifest),
        )

    def begin_checkpoint(self) -> None:
        self._open_update(False, from_checkpoint=True)
        self.placement.sums, self._not_original = None, self.transfer_engine.optional
        self._reading = self._load_checkpoint(False)

    def read(self) -> bool:
        """Load for a moment. Says whether the files are at their end."""
        end = time.monotonic() + _SLICE_S
        return all(time.monotonic() < end for _ in self._reading)

    def complete_checkpoint(self) -> None:
        self._close_update(False)
        self.transfer_engine.fill_host_copy()
        if self._draft_pushed:
            self._restore_draft()
        self._input_recorder.version = 0

    def complete(self, version: int) -> None:
        """Finish the update of a model whose placement holds a whole push."""
        placement, optional = self.placement, self.transfer_engine.optional
        for index in self._not_original - placement.pushed:
            placement.write_parts(index, self._original[placement.sharding.specs[index].name])
        self._not_original = optional & placement.pushed
        via_host = [index for index in placement.via_host if index in placement.pushed or index in optional]
        self._load_host_copy([index for index in via_host if index not in self._draft])
        self.transfer_engine.plan.mark_loaded()
        self._close_update(False)
        if self.transfer_engine.has_draft and (
            draft := [index for index in via_host if index in self._draft]
        ):
            if not self.worker.supports_draft_weight_updates():
                raise SyncError("it has no draft model that can be updated", "check", self.receiver.name)
            self._open_update(True)
            self._load_host_copy(draft)
            self._close_update(True)
        elif self._draft_partly_loaded:
            self._restore_draft()
        self._input_recorder.version = version

    def _open_update(self, draft: bool, from_checkpoint: bool = False) -> None:
        self.transfer_engine.from_checkpoint = from_checkpoint
        if draft:
            self._draft_pushed = self._draft_partly_loaded = True
            self.worker.start_draft_weight_update()
        else:
            self.worker.start_weight_update()
        self._updating, self._input_recorder.version = True, NO_VERSION
        buffers.drain(self.placement.device)  # a direct push writes on another stream

    def _close_update(self, draft: bool) -> None:
        self._updating = False
        self.worker.finish_weight_update()
        self._draft_partly_loaded &= not draft

    def _load_host_copy(self, tensors: Sequence[int]) -> None:
        for batch in _in_batches(self.transfer_engine.plan.from_host_copy(self.placement, tensors)):
            self.worker.update_weights({"tensors": batch})

    def _restore_draft(self) -> None:
        self._open_update(True)
        for _ in self._load_checkpoint(True):
            pass
        self._close_update(True)

    def _load_checkpoint(self, draft: bool) -> Iterator[None]:
        from vllm.model_executor.model_loader import get_model_loader
        from vllm.model_executor.model_loader.utils import get_draft_load_config

        config = self.worker.vllm_config
        model = self.worker.get_draft_model() if draft else self.worker.get_model()
        model_config = config.speculative_config.draft_model_config if draft else config.model_config
        loader = get_model_loader(get_draft_load_config(config) if draft else config.load_config)
        for batch in _in_batches(loader.get_all_weights(model_config, model)):
            self.worker.update_weights({"tensors": batch})
            yield


def _in_batches(tensors: NamedTensors) -> Iterator[NamedTensors]:
    """Each batch is lazy, since a checkpoint's reader may reuse its memory."""
    source = iter(tensors)

    def batch(first: tuple[str, torch.Tensor], room: int) -> NamedTensors:
        for name, tensor in itertools.chain([first], source):
            yield name, tensor
            if (room := room - tensor.nbytes) <= 0:
                return

    return (batch(first, _BATCH_BYTES) for first in source)

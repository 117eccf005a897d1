"""What each vLLM worker does in each step of a sync. `rollout.sync.loader` is the only caller.

Every step is short, and returns its error as a value: a call that raised would leave the other ranks'
replies unread. The loader imports this file too, so vLLM's model code is imported only where it is used.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from rollout.errors import ConfigError, SyncError, one_line
from rollout.models.headers import read_tensors
from rollout.models.layout import DRAFT_PREFIX, TensorSpec
from rollout.sync import feeds
from rollout.sync.buckets import CorruptBucket
from rollout.sync.manifest import Bucket, WeightManifest
from rollout.sync.transports.channel import POLL_S, device_uuid
from rollout.sync.transports.member import GroupMember
from rollout.sync.transports.receiver import BucketReceiver, check_room

if TYPE_CHECKING:
    from rollout.sync.receiver import Receiver

_SLICE_S = 0.1


class WorkerSteps:
    """One rank's side of each step of a sync."""

    def __init__(self, worker: Any) -> None:
        self.worker = worker
        self.receiver: Receiver = worker.weight_transfer_engine
        self.name = f"rank {worker.rank}"
        self._old_members: list[GroupMember] = []
        self._incoming: BucketReceiver | None = None
        self._staged: WeightManifest | None = None
        self._feeds: dict[bool, feeds.Feed] = {}
        self._policy_specs: list[TensorSpec] = []
        self._updating = False
        self._draft_pushed = self._draft_torn = False

    def run(self, step: str, phase: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            return {"value": getattr(self, step)(*args, **kwargs)}
        except SyncError as error:
            failure = error
        except Exception as error:  # noqa: BLE001 - returned to the loader, which raises it
            failure = SyncError(
                one_line(error), "verify" if isinstance(error, CorruptBucket) else phase, self.name
            )
        if self._incoming is not None:
            self._incoming.member.fail(failure.cause, failure.phase)
        return {"error": [failure.cause, failure.phase, failure.peer]}

    def describe(self, engine_id: str) -> dict[str, Any]:
        self.name = f"{engine_id} rank {self.worker.rank}"
        receiver = self.receiver
        if receiver.refusal:
            raise ConfigError(receiver.refusal)
        runner = self.worker.model_runner
        if (extensible := getattr(runner, "extensible_kv_cache", None)) is not None:
            kv_bytes = extensible.physical_bytes
        else:  # each tensor states the size of the one allocation that holds them all
            kv_bytes = max((tensor.size for tensor in runner.kv_cache_config.kv_cache_tensors), default=0)
        return {"staging": receiver.staging, "uuid": device_uuid(receiver.device), "kv_cache_bytes": kv_bytes}

    def call_sender(self, invitation: dict[str, Any], first_rank: int) -> None:
        self._leave_group()
        join = {"invitation": invitation, "rank": first_rank + self.worker.rank, "name": self.name}
        self.worker.init_weight_transfer_engine(join)

    def gathered(self) -> bool:
        self._old_members = [member for member in self._old_members if not member.channel.quiet.is_set()]
        return (
            self._member().gathered() and not self._old_members
        )  # until quiet, those may write to our space

    def open(self) -> None:
        from vllm.utils.nccl import unpinned_nccl_env

        member = self._member()
        if member.channel.transport == "gloo":
            return member.open()
        torch.cuda.empty_cache()  # NCCL allocates outside torch, whose cache may have grown into its room
        # Making a communicator must not overlap a decoding step's collectives. Every rank has called
        # by now, so the wait is short, and the member's deadline bounds it.
        with unpinned_nccl_env():
            member.open()
            while not member.joined():
                time.sleep(POLL_S)

    def joined(self) -> bool:
        return self._member().joined()

    def begin_stage(self, manifest: dict[str, Any]) -> int:
        self._reset()
        self._staged = None
        member = self._member()
        paced = member.channel.transport == "nccl"
        self._incoming = BucketReceiver(
            member, WeightManifest.from_plain(manifest), self.receiver.space, True, paced
        )
        return self._incoming.room() if paced else 0

    def stage(self, post: int) -> tuple[bool, int]:
        """Post as far as every rank has room. Says whether all is staged, and how far we now have room."""
        assert self._incoming is not None
        self._incoming.post(post)
        if finished := self._incoming.finished():
            self._staged = self._incoming.manifest
        return finished, self._incoming.room() if self._member().channel.transport == "nccl" else 0

    def begin_staged(self, digest: str) -> list[bool]:
        self._reset()
        image = self.receiver.space.image
        if self._staged is None or image is None or self._staged.digest != digest:
            raise SyncError(f"weights {digest} are not staged", "load", self.name)
        return self._begin(self._staged, partial(feeds.from_image, image))

    def begin_direct(self, manifest: dict[str, Any]) -> list[bool]:
        self._reset()
        self._incoming = BucketReceiver(
            self._member(), WeightManifest.from_plain(manifest), self.receiver.space, False, False
        )
        return self._begin(self._incoming.manifest, partial(feeds.from_wire, self._incoming))

    def begin_file(self, path: str, manifest: dict[str, Any]) -> list[bool]:
        self._reset()
        kept, space = WeightManifest.from_plain(manifest), self.receiver.space
        check_room(kept, space, False, self.name)
        for member in filter(None, [*self._old_members, self.receiver.member]):
            if member.failure is not None and not member.channel.quiet.wait(member.timeout_s):
                raise SyncError("its last group could not be aborted", "load", self.name)
        return self._begin(kept, partial(feeds.from_file, path, kept, space.buffers[0]))

    def begin_checkpoint(self) -> list[bool]:
        self._reset()
        drafts = [False, True] if self._draft_pushed else [False]
        self._feeds = {draft: self._checkpoint(draft) for draft in drafts}
        return drafts

    def open_update(self, draft: bool) -> None:
        if draft:
            self._draft_pushed = self._draft_torn = True
            self.worker.start_draft_weight_update()
        else:
            self.worker.start_weight_update()
        self._updating = True
        if self._policy_specs and not draft:
            self.receiver.announce(self._policy_specs)

    def load(self, draft: bool) -> bool:
        """Load for a moment. Says whether the feed is at its end."""
        end = time.monotonic() + _SLICE_S
        for batch in self._feeds[draft]:
            if batch is not None:
                self.worker.update_weights({"tensors": batch})
            if time.monotonic() > end:
                return False
        return True

    def close_update(self, draft: bool) -> None:
        self._updating = False
        self.worker.finish_weight_update()
        self._draft_torn &= not draft

    def give_up(self) -> None:
        self._reset()

    def leave(self) -> None:
        self._leave_group()
        self._staged = None

    def _begin(self, manifest: WeightManifest, feed: Callable[[Sequence[Bucket]], feeds.Feed]) -> list[bool]:
        """Returns the updates to run, in order: False for the policy's, True for the draft model's."""
        sections = feeds.sections(manifest, feed)
        self._policy_specs = [spec for spec in manifest.specs if not spec.name.startswith(DRAFT_PREFIX)]
        if lacking := self.receiver.optional.lacking(self._policy_specs):
            frozen = read_tensors(self.worker.vllm_config.model_config.model, lacking)
            sections[False] = itertools.chain(sections[False], feeds.in_batches(frozen))
            self._policy_specs += lacking
        if True in sections and not self.worker.supports_draft_weight_updates():
            raise SyncError("it has no draft model that can be updated", "check", self.name)
        if self._draft_torn and True not in sections:
            sections[True] = self._checkpoint(True)
        self._feeds = sections
        return list(sections)

    def _checkpoint(self, draft: bool) -> feeds.Feed:
        from vllm.model_executor.model_loader import get_model_loader
        from vllm.model_executor.model_loader.utils import get_draft_load_config

        config = self.worker.vllm_config
        model = self.worker.get_draft_model() if draft else self.worker.get_model()
        model_config = config.speculative_config.draft_model_config if draft else config.model_config
        loader = get_model_loader(get_draft_load_config(config) if draft else config.load_config)
        yield from feeds.in_batches(loader.get_all_weights(model_config, model))

    def _member(self) -> GroupMember:
        if self.receiver.member is None:
            raise SyncError("it is in no group", "join", self.name)
        return self.receiver.member

    def _leave_group(self) -> None:
        self._reset()
        if (member := self.receiver.member) is not None:
            member.close()
            self._old_members.append(member)
            self.receiver.member = None

    def _reset(self) -> None:
        """End whatever an earlier call left unfinished."""
        if self._incoming is not None:
            self._incoming.abandon()
        self._incoming, self._feeds, self._policy_specs = None, {}, []
        if self._updating:
            self._updating = False
            # Finishing refuses half a model, yet ends the update, so that the next one starts clean.
            with contextlib.suppress(Exception):
                self.worker.finish_weight_update()

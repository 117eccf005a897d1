"""Both ends of the wire without vLLM, each usable in the test's process or in one of its own."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from rollout.models.layout import TensorSpec
from rollout.weights import buffers, kept_copy, receiver
from rollout.weights.placement import Placement
from rollout.weights.plan import SourceSlice
from rollout.weights.receiver import WeightReceiver, load_kept
from rollout.weights.sender import Base, SingleRank, TrainerWeights, WeightSender
from rollout.weights.sharding import EngineSharding, Rect, blocks_of, extent, rects_of, slices, whole
from rollout.weights.transports.group import indexed
from rollout.weights.transports.rendezvous import RendezvousServer
from rollout.weights.transports.sender import SenderGroups
from tests import waiting

BUCKET = 1 << 16
PATIENCE_S = 60
until = partial(waiting.until, timeout=PATIENCE_S)
SPECS = [
    TensorSpec("embed", (3000, 33), "bfloat16"),  # larger than a bucket, and cast
    TensorSpec("odd", (7,), "float16"),
    TensorSpec("scalar", (), "float32"),
    TensorSpec("empty", (0, 4), "float32"),
    TensorSpec("steps", (5,), "int64"),
    *[TensorSpec(f"layer.{i}", (31, 29), "float32") for i in range(8)],  # strided
    TensorSpec("head", (320, 256), "float32"),
    TensorSpec("experts", (3, 8, 6), "bfloat16"),
]


def split(specs, ranks):
    """As tensor parallelism does: some matrices by rows, some by columns, and the rest not at all."""

    def box(index, shape, rank):
        if len(shape) < 2:
            return whole(shape)
        dim = index % len(shape)
        cut = shape[dim] * rank // ranks, shape[dim] * (rank + 1) // ranks
        return tuple(cut if d == dim else (0, size) for d, size in enumerate(shape))

    return EngineSharding.divide(
        specs, [{s.name: [box(i, s.shape, r)] for i, s in enumerate(specs)} for r in range(ranks)]
    )


def masters(seed, device="cpu", specs=SPECS):
    """What a trainer holds: fp32, some of it strided."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape, dtype in specs:
        tensor = (10 * torch.randn(shape, generator=generator)).to(device)
        if name.startswith("layer"):
            tensor = tensor.T.contiguous().T
        tensors[name] = tensor.long() if dtype == "int64" else tensor
    return tensors


def nudged(tensors, seed, share=0.01):
    generator = torch.Generator().manual_seed(seed)

    def nudge(tensor):
        chosen = (torch.rand(tensor.shape, generator=generator) < share).to(tensor.device)
        return tensor + chosen if tensor.element_size() > 1 else (tensor.float() * ~chosen).to(tensor.dtype)

    return {name: nudge(tensor) for name, tensor in tensors.items()}


def same_bits(one, other):
    return (
        one.cpu()
        .reshape(-1)
        .clone()
        .view(torch.uint8)
        .equal(other.cpu().reshape(-1).clone().view(torch.uint8))
    )


class Rank:
    """What a worker does, with bare tensors for a model. Each lies within a wider one, as fused weights do."""

    def __init__(
        self, sharding, rank=0, device="cpu", where="device", engine="engine", bucket=BUCKET, via_host=()
    ):
        self.rank, self.sharding, self.bucket, device = rank, sharding, bucket, indexed(torch.device(device))

        def home(box, dtype):
            wider = torch.zeros(
                [size + 2 for size in extent(box)], dtype=getattr(torch, dtype), device=device
            )
            return wider[(slice(1, -1),) * len(box)] if len(box) < 3 else wider.new_zeros(extent(box))

        live = {
            name: [home(box, dtype) for box in boxes]
            for (name, _, dtype), boxes in zip(sharding.specs, sharding.boxes[rank], strict=True)
            if name not in via_host
        }
        self.placement = Placement(sharding, rank, device, live)
        space = buffers.Space.reserve(where, buffers.staging_bytes(sharding, rank), bucket, device)
        self.receiver = WeightReceiver(self.placement, space, f"{engine} rank {rank}")

    def join(self, invitation, paced=False, receiver=None):
        self.close()
        self.receiver.join(invitation, self.rank if receiver is None else receiver, paced)
        if not self.receiver.endpoint.opens_itself:
            until(self.receiver.endpoint.gathered)
            self.receiver.open_now()
        until(self.receiver.endpoint.joined)

    def receive(self, key, direct=False):
        room = 0

        def arrived():
            nonlocal room
            room = self.receiver.pace(key, room) or 0
            return self.receiver.arrived(key) is not None

        if direct:
            self.receiver.admit(key)
        until(arrived)

    def load(self, key):
        self.receiver.load(key)

    def load_from_peer(self, peer):
        key = uuid.uuid4().hex
        self.join(
            receiver.send_to_peer(peer.placement, key, "the lender", "127.0.0.1", self.bucket, PATIENCE_S),
            receiver=0,
        )
        self.receive(key, direct=True)
        self.load(key)

    def load_kept(self, paths, manifest):
        for _ in load_kept(self.placement, paths, manifest):
            pass

    def holds(self, tensors):
        """Whether its boxes have the bits of these tensors once cast. A number stands for `masters` of it."""
        tensors = masters(tensors) if isinstance(tensors, int) else tensors
        specs = self.sharding.specs

        def expected(tensor, rect):
            name, shape, dtype = specs[tensor]
            (matrix,) = blocks_of(tensors[name], whole(shape), shape)
            return rect.within(Rect(0, len(matrix), 0, matrix.shape[1]), matrix).to(getattr(torch, dtype))

        pairs = zip(self.placement.target_slices, self.placement.parts, strict=True)
        return all(
            same_bits(part.read(), expected(target_slice.tensor, target_slice.rect))
            for target_slice, part in pairs
        )

    def close(self):
        until(lambda: self.receiver.leave(0.1))


def verified(ranks, manifest):
    ranks[0].sharding.verify(np.concatenate([rank.placement.sums for rank in ranks]), manifest)
    return True


class Threads:
    """One rank of a team whose ranks are threads."""

    def __init__(self, rank, size, barrier, slots):
        self.rank, self.size, self._barrier, self._slots = rank, size, barrier, slots

    @classmethod
    def rank_group(cls, size):
        barrier, slots = threading.Barrier(size, timeout=PATIENCE_S), [None] * size
        return [cls(rank, size, barrier, slots) for rank in range(size)]

    def gather(self, work):
        try:
            self._slots[self.rank] = work(), None
        except Exception as error:  # noqa: BLE001
            self._slots[self.rank] = None, error
        self._barrier.wait()
        values, errors = zip(*self._slots, strict=True)
        self._barrier.wait()
        for error in filter(None, errors):
            raise error
        return list(values)

    def decide(self, work):
        return self.gather(lambda: None if self.rank else work())[0]


class Trainer:
    """`boxes[sender]` lists the (tensor, box) that each sender holds. By default one sender holds everything."""

    def __init__(
        self,
        sharding,
        timeout_s=PATIENCE_S,
        device="cpu",
        boxes=None,
        bucket=BUCKET,
        transport="gloo",
    ):
        specs, self.sharding, self.transport = sharding.specs, sharding, transport
        self.boxes = boxes or [[(index, whole(spec.shape)) for index, spec in enumerate(specs)]]
        self.device, self.server = indexed(torch.device(device)), RendezvousServer("127.0.0.1")
        rank_groups = Threads.rank_group(len(self.boxes)) if len(self.boxes) > 1 else [SingleRank()]
        source_slices = [
            [SourceSlice(i, r) for i, box in own for r in rects_of(box, specs[i].shape)] for own in self.boxes
        ]
        self.weights = [
            TrainerWeights(
                rank_group,
                specs,
                source_slices,
                [None] * len(rank_groups),
                self.device,
                contextlib.nullcontext,
                False,
            )
            for rank_group in rank_groups
        ]
        self.senders = [
            SenderGroups(self.server.address, rank_group.rank, rank_group.size, self.device, timeout_s)
            for rank_group in rank_groups
        ]
        self.weight_senders = [
            WeightSender(sharding, *each, bucket, True)
            for each in zip(self.weights, self.senders, strict=True)
        ]
        self.was_delta = self.manifest = None

    def invite(self, engine="engine"):
        key, names = uuid.uuid4().hex, [f"{engine} rank {rank}" for rank in range(self.sharding.ranks)]
        return [sender.invite(engine, names, self.transport, key) for sender in self.senders][0]  # noqa: RUF015

    def connect(self, *engines):
        """Returns the engines that failed."""
        self._each(lambda rank: self.senders[rank].connect(engines or ["engine"], dict))
        return self.senders[0].failures

    def send(self, key, tensors, direct=False, delta=False, midway=None, check=dict):
        """Returns the engines that failed. `midway` is a function, or a signal for this process."""
        tensors = masters(tensors, self.device) if isinstance(tensors, int) else tensors
        action = partial(os.kill, os.getpid(), midway) if isinstance(midway, int) else midway

        def blocks(rank):
            for index, box in self.boxes[rank]:
                name, shape, _ = self.sharding.specs[index]
                if action and name == "head":
                    action()
                fleeting = tensors[name][slices(box)].clone()
                yield from blocks_of(fleeting, box, shape)
                fleeting.zero_()  # a block need be valid only until the next is pulled

        def push(rank):
            weight_sender = self.weight_senders[rank]
            weight_sender.begin(self.weights[rank], blocks(rank))
            self.was_delta = delta and weight_sender.scan(False, check)
            sent = weight_sender.send(key, list(self.senders[rank].endpoints), direct, check)
            weight_sender.base = Base(key, sent.sums)
            return sent

        sums, failures = self._each(push)[0]
        self.manifest = None if sums is None else self.sharding.manifest(sums, self.sharding.specs)
        return failures

    def keep(self, folder):
        paths = [str(folder / f"{rank}.weights") for rank in range(len(self.weight_senders))]
        for path, weight_sender in zip(paths, self.weight_senders, strict=True):
            last_sent, schedule = (
                weight_sender.packer.last_sent.numpy().data,
                weight_sender.packer.schedule.encode(),
            )
            with open(path, "wb") as file:
                for offset, data in kept_copy.writes(last_sent, schedule, self.sharding.fingerprint, 1000):
                    kept_copy.write_at(file.fileno(), offset, data)
        return paths

    def _each(self, work):
        with ThreadPoolExecutor(len(self.senders)) as pool:
            return list(pool.map(work, range(len(self.senders))))

    def close(self):
        for sender in self.senders:
            sender.drop(sender.endpoints)
        self.server.close()


class ExpandingTrainer(Trainer):
    """One whose allocator has expandable segments, as FSDP users often set. Give it a process of its own."""

    def __init__(self, *args, **kwargs):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        super().__init__(*args, **kwargs)

    def expands(self):
        return any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def _serve(pipe, kind, args, kwargs):
    torch.set_num_threads(1)
    end = kind(*args, **kwargs)
    while call := pipe.recv():
        try:
            pipe.send((getattr(end, call[0])(*call[1], **call[2]), None))
        except Exception as error:  # noqa: BLE001
            pipe.send((None, error))
    end.close()


class Remote:
    """An end in a process of its own. Its methods block, like a local one's."""

    def __init__(self, kind, *args, **kwargs):
        context = multiprocessing.get_context("forkserver")  # imports torch once, and never touches CUDA
        context.set_forkserver_preload(["pytest", "rollout.weights.sender", "rollout.weights.receiver"])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, kind, args, kwargs), daemon=True)
        self.process.start()
        theirs.close()
        self.call("__repr__")  # wait until it is up, so that no deadline covers its start

    def call(self, method, *args, **kwargs):
        self.pipe.send((method, args, kwargs))
        value, error = self.pipe.recv()
        if error:
            raise error
        return value

    def __getattr__(self, method):
        return partial(self.call, method)

    def wake(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def close(self):
        self.process.kill()
        self.process.join()


class Rig:
    """Makes ends, runs their calls side by side, and leaves nothing behind."""

    transport = "gloo"
    """For a trainer that is given none."""

    def __init__(self):
        self.ends, self.pool, self._keys = [], ThreadPoolExecutor(16), itertools.count()
        self.start = self.pool.submit

    def local(self, kind, *args, **kwargs):
        if Trainer in (kind, *args[:1]):
            kwargs.setdefault("transport", self.transport)
        self.ends.append(kind(*args, **kwargs))
        return self.ends[-1]

    def remote(self, kind, *args, **kwargs):
        return self.local(Remote, kind, *args, **kwargs)

    def connect(self, trainer, ranks, engine="engine", paced=False):
        invitation = trainer.invite(engine)
        joins = [self.start(rank.join, invitation, paced) for rank in ranks]
        assert trainer.connect(engine) == {}
        for join in joins:
            join.result(PATIENCE_S)

    def push(self, trainer, ranks, tensors, direct=False, delta=False):
        key = f"push-{next(self._keys)}"
        receipts = [self.start(rank.receive, key, direct) for rank in ranks]
        assert (failures := trainer.send(key, tensors, direct, delta)) == {}, failures
        for rank, receipt in zip(ranks, receipts, strict=True):
            receipt.result(PATIENCE_S)
            rank.load(key)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for end in self.ends:
            end.close()
        self.pool.shutdown()

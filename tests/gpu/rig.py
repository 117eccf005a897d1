"""Both ends of the wire without vLLM, each usable in the test's process or in one of its own."""

import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from rollout.models.layout import TensorSpec
from rollout.sync import feeds, staging
from rollout.sync.buckets import seal
from rollout.sync.transports.member import GroupMember
from rollout.sync.transports.receiver import BucketReceiver
from rollout.sync.transports.sender import Sender
from tests import waiting

BUCKET = 8192
PATIENCE_S = 60
until = partial(waiting.until, timeout=PATIENCE_S)
SPECS = [
    TensorSpec("embed", (300, 33), "bfloat16"),  # larger than a bucket, and cast
    TensorSpec("odd", (7,), "float16"),
    TensorSpec("scalar", (), "float32"),
    TensorSpec("empty", (0, 4), "float32"),
    TensorSpec("steps", (5,), "int64"),
    *[TensorSpec(f"layer.{i}", (31, 29), "float32") for i in range(8)],  # strided
    TensorSpec("head", (640, 512), "float32"),  # sent as it is
    TensorSpec("norm", (33,), "float32"),
    TensorSpec("draft::fc", (9, 9), "bfloat16"),
]


def masters(seed, device="cpu"):
    """What a trainer holds: fp32, some of it strided."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape, dtype in SPECS:
        tensor = (100 * torch.randn(shape, generator=generator)).to(device)
        if name.startswith("layer"):
            tensor = tensor.T.contiguous().T
        tensors[name] = tensor.long() if dtype == "int64" else tensor
    return tensors


def sealed(seed, device="cpu"):
    return seal(SPECS, masters(seed, device).items(), BUCKET)


def holds(received, seed):
    wanted = masters(seed)
    return list(received) == list(wanted) and all(
        torch.equal(received[name].cpu(), wanted[name].to(getattr(torch, dtype))) for name, _, dtype in SPECS
    )


def calm():
    """A `check` that never raises."""


class Rank:
    """What a worker does, with a dict for a model. `where` is the device of its staging copy."""

    def __init__(self, number, device="cpu", where=None, shared=None, share=(0, 1)):
        self.number, self.device = number, torch.device(device)
        manifest = sealed(0)
        if shared:
            image = staging.open_shared(shared, manifest.file_bytes)
        else:
            image = staging.allocate(manifest.file_bytes, torch.device(where or device))
        largest = max(bucket.nbytes for bucket in manifest.buckets)
        self.space = staging.Space.reserve(largest, self.device, image, share)
        self.member, self.model = None, {}

    def join(self, invitation):
        self.close()
        self.member = GroupMember(invitation, self.number, f"rank {self.number}", self.device)
        until(self.member.gathered)
        self.member.open()
        until(self.member.joined)

    def receive(self, manifest, mode):
        """`mode` is direct, staged, or paced: staged as it is under NCCL."""
        incoming = BucketReceiver(
            self.member, manifest, self.space, staged=mode != "direct", paced=mode == "paced"
        )
        self.model = {}
        if mode == "direct":
            return self._load(manifest, partial(feeds.from_wire, incoming))
        until(lambda: (mode == "paced" and incoming.post(incoming.room())) or incoming.finished())

    def load_staged(self, manifest):
        self._load(manifest, partial(feeds.from_image, self.space.image))

    def holds(self, seed):
        return holds(self.model, seed)

    def _load(self, manifest, feed):
        for section in feeds.sections(manifest, feed).values():
            for batch in section:
                self.model |= {name: tensor.cpu().clone() for name, tensor in batch or ()}

    def close(self):
        if self.member:
            self.member.close()
            assert self.member.channel.quiet.wait(PATIENCE_S)


class Trainer:
    def __init__(self, ranks, timeout_s, device="cpu"):
        self.device = device
        peers = [f"rank {number + 1}" for number in range(ranks)]
        self.sender = Sender("127.0.0.1", peers, "gloo", torch.device(device), timeout_s)

    def invitation(self):
        return self.sender.invitation

    def connect(self):
        self.sender.connect(calm)

    def send(self, manifest, seed, signal_midway=None):
        def tensors():
            for name, tensor in masters(seed, self.device).items():
                if signal_midway and name == "layer.5":
                    os.kill(os.getpid(), signal_midway)
                yield name, tensor

        self.sender.send(manifest, tensors(), calm)

    def close(self):
        self.sender.close()


def _serve(pipe, kind, args, kwargs):
    torch.set_num_threads(1)
    end = kind(*args, **kwargs)
    while call := pipe.recv():
        try:
            pipe.send((getattr(end, call[0])(*call[1:]), None))
        except Exception as error:  # noqa: BLE001
            pipe.send((None, error))
    end.close()


class Remote:
    """An end in a process of its own. Its methods block, like a local one's."""

    def __init__(self, kind, *args, **kwargs):
        context = multiprocessing.get_context("forkserver")  # imports torch once, and never touches CUDA
        context.set_forkserver_preload(["pytest", "rollout.sync.transports.sender", "rollout.sync.feeds"])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, kind, args, kwargs), daemon=True)
        self.process.start()
        theirs.close()
        self.call("__repr__")  # wait until it is up, so that no deadline covers its start

    def call(self, *call):
        self.pipe.send(call)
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

    def __init__(self):
        self.ends, self.pool = [], ThreadPoolExecutor(8)
        self.start = self.pool.submit

    def local(self, kind, *args, **kwargs):
        self.ends.append(kind(*args, **kwargs))
        return self.ends[-1]

    def remote(self, kind, *args, **kwargs):
        return self.local(Remote, kind, *args, **kwargs)

    def connect(self, trainer, *ranks):
        invitation = trainer.invitation()
        joins = [self.start(rank.join, invitation) for rank in ranks]
        trainer.connect()
        for join in joins:
            join.result(PATIENCE_S)

    def push(self, trainer, ranks, seed, mode, manifest=None):
        manifest = manifest or sealed(seed)
        receipts = [self.start(rank.receive, manifest, mode) for rank in ranks]
        trainer.send(manifest, seed)
        for receipt in receipts:
            receipt.result(PATIENCE_S)
        for rank in ranks if mode != "direct" else ():
            rank.load_staged(manifest)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for end in self.ends:
            end.close()
        self.pool.shutdown()

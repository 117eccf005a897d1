"""NCCL's ways of failing, with a stand-in for `ProcessGroupNCCL` that behaves as torch's and NCCL's source say.

Everything above it is real, and the bytes travel over gloo.
"""

import contextlib
import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from rollout import ServiceConfig
from rollout.engine.args import engine_env
from rollout.errors import SyncError
from rollout.models.layout import TensorSpec
from rollout.protocol.messages import Launch
from rollout.sync import staging
from rollout.sync.transports.channel import Channel
from tests.gpu.rig import PATIENCE_S, SPECS, Rank, Rig, Trainer, masters, split, until

ONE = split(SPECS, 1)
ERROR = """NCCL error in: c10d/NCCLUtils.cpp:94, unhandled cuda error. Run with NCCL_DEBUG
ncclUnhandledCudaError: Call to CUDA function failed.
Last error:
Cuda failure 2 'out of memory'
Exception raised from create at NCCLUtils.cpp:94 (most recent call first):
frame #0: c10::Error::Error"""


class Work:
    """On a GPU `synchronize` makes the stream wait. Here the calling thread stands for the stream."""

    def __init__(self, work):
        self.is_completed, self.wait, self.synchronize = work.is_completed, work.wait, work.wait


@pytest.fixture
def nccl(monkeypatch):
    class Group:
        """`hooks[rank, method]` runs inside that call."""

        hooks, made = {}, []

        @staticmethod
        def Options(is_high_priority_stream):
            return SimpleNamespace(
                high_priority=is_high_priority_stream, config=SimpleNamespace(blocking=None)
            )

        def __init__(self, store, rank, size, options):
            self.store, self.rank, self.size, self.options = store, rank, size, options
            self.gloo, self.inside, self.aborted, self.unsafe, self.launches = None, False, False, False, []
            self.made.append(self)

        @contextlib.contextmanager
        def call(self, method):
            self.inside = True
            try:
                self.hooks.get((self.rank, method), lambda: None)()
                yield
            finally:
                self.inside = False

        def eager_connect_single_device(self, _):
            """torch registers the communicator only once this is through, so an abort before then finds nothing."""
            with self.call("connect"):
                self.channel = Channel("gloo", self.rank, 1, self.size, torch.device("cpu"), PATIENCE_S)
                self.gloo = self.channel._gloo(self.store, "127.0.0.1")

        def alltoall_base(self, *args):
            with self.call("launch"):
                self.launches.append(threading.current_thread())
                return Work(self.gloo.alltoall_base(*args, timedelta(seconds=PATIENCE_S)))

        def abort(self):
            self.unsafe |= self.inside
            self.hooks.get((self.rank, "abort"), lambda: None)()
            if self.gloo is not None:
                self.channel._abort(self.gloo)
                self.aborted = True

    monkeypatch.delenv("TORCH_NCCL_USE_COMM_NONBLOCKING", raising=False)
    monkeypatch.setattr(dist, "ProcessGroupNCCL", Group, raising=False)
    yield Group
    assert not any(group.unsafe for group in Group.made), "a group was aborted under a call"


@pytest.fixture
def rig(nccl):
    with Rig() as rig:
        yield rig


def connected(rig, shares=ONE, paced=False, **options):
    rank, trainer = (
        rig.local(Rank, shares, **options),
        rig.local(Trainer, shares, transport="nccl", **options),
    )
    rig.connect(trainer, [rank], paced=paced)
    return rank, trainer


def fail():
    raise RuntimeError(ERROR)


def test_a_hung_init_frees_the_engine_early_and_a_late_one_is_aborted_before_it_launches(rig, nccl):
    rank, trainer = rig.local(Rank, ONE), rig.local(Trainer, ONE, 10 * PATIENCE_S, transport="nccl")
    late = threading.Event()
    nccl.hooks[1, "connect"] = late.wait
    rank.intake.join(trainer.invite(), 0, paced=True)
    connecting = rig.start(trainer.connect)
    until(rank.intake.member.gathered)
    with pytest.raises(SyncError, match=r"not made within 0\.2 s"):
        rank.intake.open_now(patience_s=0.2)
    assert connecting.result(PATIENCE_S)["engine"].peer == "engine rank 0"
    assert rank.intake.leave(PATIENCE_S)  # so the engine can take the next sync
    late.set()
    until(lambda: all(group.aborted for group in nccl.made))
    assert [group.launches for group in nccl.made] == [[], []]


def test_a_hung_init_holds_up_no_other_engine(rig, nccl):
    trainer, hung = rig.local(Trainer, ONE, transport="nccl"), threading.Event()
    nccl.hooks[1, "connect"] = hung.wait
    ranks = {engine: rig.local(Rank, ONE, engine=engine) for engine in "ab"}
    joins = [rig.start(rank.join, trainer.invite(engine), True) for engine, rank in ranks.items()]
    connecting = rig.start(trainer.connect, "a", "b")
    until(lambda: len(nccl.made) == 2)
    assert not ranks["b"].intake.member.gathered()  # it is not told to open, and so goes on decoding
    hung.set()
    assert connecting.result(PATIENCE_S) == {} and [join.result(PATIENCE_S) for join in joins] == [None, None]


def test_an_abort_that_raises_is_the_engines_failure(rig, nccl):
    rank, _ = connected(rig)
    nccl.hooks[1, "abort"] = fail
    with pytest.raises(SyncError, match=r"could not be aborted.*out of memory") as caught:
        rank.close()
    assert (caught.value.phase, caught.value.peer) == ("abort", "engine rank 0")
    rig.ends.remove(rank)


def test_an_abort_that_raises_on_the_trainer_blocks_no_later_sync(rig, nccl):
    rank, trainer = connected(rig)
    nccl.hooks[0, "abort"] = fail
    rig.connect(trainer, [rank])
    rig.push(trainer, [rank], 1)
    assert rank.holds(1)


@pytest.mark.parametrize(("culprit", "name"), [(0, "the trainer"), (1, "engine rank 0")])
def test_an_error_keeps_its_cause_and_names_the_rank_that_had_it(rig, nccl, culprit, name):
    rank, trainer = connected(rig)
    nccl.hooks[culprit, "launch"] = fail
    receipt = rig.start(rank.receive, "key")
    for error in (trainer.send("key", 1)["engine"], receipt.exception(PATIENCE_S)):
        assert (
            error.peer == name
            and "Cuda failure 2 'out of memory'" in error.cause
            and "frame" not in error.cause
        )


def test_host_staging_moves_many_rounds_for_each_call_and_only_calls_launch(rig, nccl):
    shares = split([TensorSpec("w", (200, 512), "bfloat16")], 1)
    rank, trainer = connected(rig, shares, paced=True, bucket=1024)
    # As on a GPU engine, a round arrives in a buffer and is then copied to the image.
    make, intake, rank.placement._threads = rank.intake._cargo, rank.intake, 1
    intake._cargo = lambda *args: (cargo := make(*args), setattr(cargo, "_in_place", False))[0]
    tensors, calls, room = masters(1, specs=shares.specs), 0, 0
    sending = rig.start(trainer.send, "key", tensors)
    inbox = until(lambda: intake._inbox("key"))
    while intake.arrived("key") is None:
        intake.pace("key", room)
        until(lambda: inbox._done == inbox._launched)  # the wire is quicker than a decoding step
        room, calls = inbox.room(), calls + 1
        until(lambda: inbox._done < 200 or inbox.ended.is_set())
    assert sending.result(PATIENCE_S) == {} and len(inbox.cargo.schedule.rounds) == 200 and calls <= 12
    (group,) = [group for group in nccl.made if group.rank == 1]
    assert set(group.launches[1:]) == {threading.current_thread()}
    rank.load("key")
    assert rank.holds(tensors)


def test_few_receives_wait_for_a_slow_sender_and_each_on_few_multiprocessors(rig, nccl):
    rank, trainer = connected(rig)
    (group,) = [group for group in nccl.made if group.rank == 1]

    def stall():
        member = rank.intake.member
        until(lambda: member.done == trainer.senders[0].links["engine"]._posted)
        waiting.append(len(group.launches) - member.done)

    waiting = []
    assert trainer.send("key", 1, midway=stall) == {} and waiting[0] <= 2
    options = group.options
    assert (options.config.max_ctas, options.config.blocking, options.high_priority) == (8, 0, True)
    launch = Launch(ServiceConfig(model="m"), "id", "cuda", 1, True)
    assert engine_env(launch)["NCCL_LAUNCH_ORDER_IMPLICIT"] == "1"


def test_users_can_switch_non_blocking_mode_off(rig, nccl, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_USE_COMM_NONBLOCKING", "0")
    connected(rig)
    assert [group.options.config.blocking for group in nccl.made] == [None, None]


def test_syncs_never_get_the_decoding_stream(monkeypatch):
    dealt, used = {0: 0, -1: 0}, set()

    def stream(device=None, priority=0):
        """torch deals from a pool of 32 for each priority, in turn."""
        dealt[priority] += 1
        return priority, dealt[priority] % 32

    monkeypatch.setattr(torch.cuda, "Stream", stream)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: contextlib.nullcontext(used.add(stream)))
    decoding = stream()
    for _ in range(64):
        with staging.beside_decoding(torch.device("cuda", 7)):
            pass
    staging._side_stream.cache_clear()
    assert len(used) == 1 and decoding not in used

"""NCCL's ways of failing, with a stand-in for its calls that behaves as its source says.

Everything above the bindings is real, and the bytes are really copied. `tests/rehearsal/test_wire.py` has the timing.
"""

import contextlib
import ctypes
import itertools
import queue
import threading
from types import SimpleNamespace

import pytest
import torch
from nccl.bindings import nccl as bindings

from rollout.errors import SyncError
from rollout.weights import buffers
from rollout.weights.sharding import whole
from rollout.weights.transports import nccl as ours
from rollout.weights.transports import receiver, sender
from rollout.weights.transports.group import TransferGroup, plain_cause
from tests.gpu.rig import PATIENCE_S, SPECS, Rank, Rig, Trainer, split, until

ONE, TWO = split(SPECS, 1), split(SPECS, 2)
NEVER_S = 10 * PATIENCE_S
HALVES = [
    [(i, whole(spec.shape)) for i, spec in enumerate(SPECS) if (i < 5) == first] for first in (True, False)
]


class Library:
    """A non-blocking NCCL. `hooks[rank, call]` runs in that call, and `hung` ranks never finish connecting."""

    Comm, Config, DataType, Result = bindings.Comm, bindings.Config, bindings.DataType, bindings.Result
    NCCLError, check_status = bindings.NCCLError, staticmethod(bindings.check_status)

    def __init__(self):
        self.hooks, self.hung, self.made, self.unsafe = {}, set(), [], False
        self._names, self._wires, self._thread = itertools.count(), {}, threading.local()

    def get_unique_id(self):
        return next(self._names).to_bytes(128)

    def comm_init_rank_scalable(self, size, rank, count, name, config):
        config = bindings.Config.from_ptr(config)
        comm = SimpleNamespace(
            name=bytes(name), rank=rank, aborted=False, inside=False, messages=[], launches=[]
        )
        comm.size, comm.settings = size, (config.blocking, config.max_ctas)
        self.made.append(comm)
        return comm

    def comm_get_async_error(self, comm):
        with self._call(comm, "ask"):
            ranks = {other.rank for other in self.made if other.name == comm.name} - self.hung
            return self.Result.Success if len(ranks) == comm.size else self.Result.InProgress

    def group_start(self):
        self._thread.calls = []

    def send(self, address, size, kind, peer, comm, stream):
        self._thread.calls.append((comm, (comm.rank, peer), address, size))

    def recv(self, address, size, kind, peer, comm, stream):
        self._thread.calls.append((comm, (peer, comm.rank), address, size))

    def group_end(self):
        """A send completes at once, and a receive when its event is next asked."""
        for comm, pair, address, size in self._thread.calls:
            with self._call(comm, "launch"):
                comm.messages.append((*pair, size))
                comm.launches.append(threading.current_thread())
                wire = self._wires.setdefault((comm.name, pair), queue.SimpleQueue())
                if pair[0] == comm.rank:
                    wire.put(ctypes.string_at(address, size))
                else:
                    self._thread.pending = [
                        *getattr(self._thread, "pending", ()),
                        (comm, wire, address, size),
                    ]

    def record_event(self):
        pending, self._thread.pending = getattr(self._thread, "pending", []), []

        def query():
            while pending and (pending[0][0].aborted or not pending[0][1].empty()):
                comm, wire, address, size = pending.pop(0)
                if not comm.aborted:
                    data = wire.get()
                    assert len(data) == size
                    ctypes.memmove(address, data, size)
            return not pending

        return SimpleNamespace(query=query)

    def comm_abort(self, comm):
        with self._call(comm, "abort"):
            comm.aborted = True

    def get_last_error(self, comm):
        return "Cuda failure 2 'out of memory'"

    @contextlib.contextmanager
    def _call(self, comm, name):
        self.unsafe |= comm.inside or comm.aborted
        comm.inside = True
        try:
            self.hooks.get((comm.rank, name), lambda: None)()
            yield
        finally:
            comm.inside = False


@pytest.fixture
def nccl(monkeypatch):
    library = Library()
    stream = SimpleNamespace(
        cuda_stream=0,
        wait_stream=lambda _: None,
        record_event=library.record_event,
        wait_event=lambda event: until(event.query),
    )
    monkeypatch.setattr(ours, "_library", lambda: library)
    monkeypatch.setattr(ours, "_stream", lambda *_: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    yield library
    assert not library.unsafe, "a communicator was called during another call, or after its abort"


@pytest.fixture
def rig(nccl):
    with Rig() as rig:
        rig.transport = "nccl"
        yield rig


def connected(rig):
    rank, trainer = rig.local(Rank, ONE), rig.local(Trainer, ONE)
    rig.connect(trainer, [rank])
    return rank, trainer


def fail():
    bindings.check_status(bindings.Result.UnhandledCudaError)


@pytest.mark.parametrize("paced", [False, True])
def test_only_senders_and_receivers_are_connected_and_no_message_is_empty(rig, nccl, paced):
    ranks, trainer = [rig.local(Rank, TWO, rank) for rank in (0, 1)], rig.local(Trainer, TWO, boxes=HALVES)
    rig.connect(trainer, ranks, paced=paced)
    rig.push(trainer, ranks, 1)
    assert all(rank.holds(1) for rank in ranks)
    messages = [message for comm in nccl.made for message in comm.messages]
    assert {message[:2] for message in messages} == {(0, 2), (0, 3), (1, 2), (1, 3)}
    assert min(size for *_, size in messages) > 0
    assert {comm.settings for comm in nccl.made} == {(0, 8)}


def test_a_paced_rank_launches_only_from_the_call_that_posts(rig, nccl):
    rank, trainer = rig.local(Rank, ONE), rig.local(Trainer, ONE)
    rig.connect(trainer, [rank], paced=True)
    sending = rig.start(trainer.send, "key", 1)
    rank.receive("key")
    (comm,) = [comm for comm in nccl.made if comm.rank == 1]
    assert sending.result(PATIENCE_S) == {} and set(comm.launches[1:]) == {threading.current_thread()}


def test_a_hung_connect_is_aborted_on_both_sides_at_the_deadline(rig, nccl):
    rank, trainer = rig.local(Rank, ONE), rig.local(Trainer, ONE, 1)
    nccl.hung.add(1)
    joining = rig.start(rank.join, trainer.invite(), True)
    assert "no progress for 1 s" in trainer.connect()["engine"].cause
    assert isinstance(joining.exception(PATIENCE_S), SyncError)
    until(lambda: [comm.aborted for comm in nccl.made] == [True, True])
    assert [comm.launches for comm in nccl.made] == [[], []]
    nccl.hung.clear()
    rig.connect(trainer := rig.local(Trainer, ONE), [rank])
    rig.push(trainer, [rank], 1)
    assert rank.holds(1)


def test_a_slow_connect_has_until_the_syncs_deadline_while_every_rank_answers(rig, nccl, monkeypatch):
    for module in (sender, receiver):
        monkeypatch.setattr(module, "CONNECT_SILENT_S", 1.5)
    rank, trainer = rig.local(Rank, ONE), rig.local(Trainer, ONE, NEVER_S)
    nccl.hung.add(1)
    connecting = rig.start(rig.connect, trainer, [rank], paced=True)
    until(lambda: len(nccl.made) == 2 and rank.receiver.endpoint._beat > 20)  # four seconds of heartbeats
    nccl.hung.clear()
    connecting.result(PATIENCE_S)


@pytest.mark.parametrize("stuck", [0, 1])
def test_an_engine_does_not_wait_out_the_deadline_for_a_trainer_rank_that_stops_as_it_connects(
    rig, nccl, monkeypatch, stuck
):
    for module in (sender, receiver):
        monkeypatch.setattr(module, "CONNECT_SILENT_S", 1.5)
    rank, trainer = rig.local(Rank, ONE), rig.local(Trainer, ONE, NEVER_S, boxes=HALVES)
    nccl.hung.add(stuck)
    joining = rig.start(rank.join, trainer.invite(), True)

    def stop():
        if len(nccl.made) == 3:
            joining.exception(PATIENCE_S)
        return {}

    connecting = [
        rig.start(s.connect, ["engine"], stop if s.rank == stuck else dict) for s in trainer.senders
    ]
    assert joining.exception(PATIENCE_S).peer == ("the trainer", "trainer rank 1")[stuck]
    assert [each.result(PATIENCE_S) for each in connecting] == [None, None]
    until(lambda: all(comm.aborted for comm in nccl.made))


def test_a_hung_connect_holds_up_no_other_engine(rig, nccl):
    trainer, ranks = rig.local(Trainer, ONE), {engine: rig.local(Rank, ONE, engine=engine) for engine in "ab"}
    nccl.hung.add(1)
    joins = [rig.start(rank.join, trainer.invite(engine), True) for engine, rank in ranks.items()]
    connecting = rig.start(trainer.connect, "a", "b")
    until(lambda: len(nccl.made) == 2)
    assert not ranks["b"].receiver.endpoint.gathered()  # it is not told to open, and so goes on decoding
    nccl.hung.clear()
    assert connecting.result(PATIENCE_S) == {} and [join.result(PATIENCE_S) for join in joins] == [None, None]


def test_an_engine_whose_bindings_are_missing_says_so_at_once(rig, nccl, monkeypatch):
    def load():
        if next(loads):
            raise ModuleNotFoundError("No module named 'nccl'")
        return nccl

    loads, rank, trainer = itertools.count(), rig.local(Rank, ONE), rig.local(Trainer, ONE, NEVER_S)
    monkeypatch.setattr(ours, "_library", load)
    rank.receiver.join(trainer.invite(), 0)
    connecting = rig.start(trainer.connect)
    until(lambda: nccl.made and rank.receiver.endpoint.gathered())
    with pytest.raises(SyncError, match="No module named 'nccl'"):
        rank.receiver.open_now()
    assert connecting.result(PATIENCE_S)["engine"].peer == "engine rank 0"


def test_an_abort_that_raises_is_the_engines_failure(rig, nccl):
    rank, _ = connected(rig)
    nccl.hooks[1, "abort"] = fail
    with pytest.raises(SyncError, match=r"could not be aborted.*unhandled cuda error") as caught:
        rank.close()
    assert (caught.value.phase, caught.value.peer) == ("abort", "engine rank 0")
    rig.ends.remove(rank)


def test_an_abort_that_raises_on_the_trainer_blocks_no_later_sync(rig, nccl):
    rank, trainer = connected(rig)
    nccl.hooks[0, "abort"] = fail
    rig.connect(trainer, [rank])
    rig.push(trainer, [rank], 1)
    assert rank.holds(1)


@pytest.mark.parametrize("call", ["launch", "ask"])
@pytest.mark.parametrize(("culprit", "name"), [(0, "the trainer"), (1, "engine rank 0")])
def test_an_error_keeps_its_cause_and_names_the_rank_that_had_it(rig, nccl, culprit, name, call):
    rank, trainer = connected(rig)
    nccl.hooks[culprit, call] = fail
    receipt = rig.start(rank.receive, "key")
    for error in (trainer.send("key", 1)["engine"], receipt.exception(PATIENCE_S)):
        assert error.peer == name and "Cuda failure 2 'out of memory'" in error.cause


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu has the case with a GPU")
def test_the_real_library_takes_our_calls_as_far_as_the_missing_driver(rig, monkeypatch):
    monkeypatch.setattr(ours, "_library", lambda: bindings)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    group = TransferGroup("nccl", 0, 1, 1, torch.device("cpu"), PATIENCE_S)
    with pytest.raises(RuntimeError) as caught:
        group.open(torch.distributed.HashStore(), "127.0.0.1")
    assert plain_cause(caught.value).startswith("NCCL failed with UnhandledCudaError")
    group.close()
    assert group.quiet.wait(PATIENCE_S)


def test_syncs_never_get_the_decoding_stream(monkeypatch):
    dealt, used = {0: 0, -1: 0}, set()

    def stream(device=None, priority=0):
        """torch deals from a pool of 32 for each priority, in turn."""
        dealt[priority] += 1
        return priority, dealt[priority] % 32

    monkeypatch.setattr(torch.cuda, "Stream", stream)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: contextlib.nullcontext(used.add(stream)))
    decoding, device = stream(), torch.device("cuda", 7)
    groups = [ours.NcclGroup(device, lambda: None) for _ in range(64)]
    for _ in groups:
        with buffers.beside_decoding(device):
            pass
    wires = [ours._stream(device, group._number) for group in groups]
    buffers._side_stream.cache_clear()
    ours._stream.cache_clear()
    assert len(used) == 1 and len({decoding, *used, *wires}) == 10
    assert len(set(wires[:8])) == 8  # a small fleet's groups do not wait for each other

"""The wire between real processes, without vLLM."""

import contextlib
import errno
import os
import signal
import socket

import msgspec
import psutil
import pytest

from rollout.errors import SyncError
from rollout.weights.sharding import whole
from rollout.weights.transports.rendezvous import RendezvousServer, RendezvousStore, Request
from tests.gpu import cases
from tests.gpu.rig import PATIENCE_S, SPECS, Rank, Rig, Trainer, split, until

SHORT_S = 2
NEVER_S = 10 * PATIENCE_S
"""A deadline that a test does not outlast, so that a failure must have been noticed some other way."""
MODES = pytest.mark.parametrize("direct", [True, False], ids=["direct", "staged"])
ONE, TWO = split(SPECS, 1), split(SPECS, 2)


@pytest.fixture(params=["gloo", pytest.param("shm", marks=pytest.mark.slow)])
def rig(request):
    with Rig() as rig:
        rig.transport = request.param
        yield rig


def failure(call):
    error = call.exception(PATIENCE_S)
    assert isinstance(error, SyncError), repr(error)
    return error


def recovers(rig, rank, direct):
    trainer = Trainer(ONE)
    rig.connect(trainer, [rank])
    rig.push(trainer, [rank], 7, direct)
    trainer.close()
    return rank.holds(7)


class TestWire(cases.WireCases):
    device, transport = "cpu", "gloo"


class TestSharedMemory(cases.SharedMemoryCases):
    device, transport = "cpu", "shm"


@MODES
@pytest.mark.parametrize(("blow", "timeout_s"), [(signal.SIGKILL, NEVER_S), (signal.SIGSTOP, SHORT_S)])
def test_a_killed_or_frozen_sender_is_named(rig, direct, blow, timeout_s):
    rank, trainer = rig.local(Rank, ONE), rig.remote(Trainer, ONE, timeout_s)
    rig.connect(trainer, [rank])
    rig.start(trainer.send, "key", 1, direct, midway=blow)
    error = failure(rig.start(rank.receive, "key", direct))
    assert (error.phase, error.peer) == ("transfer", "the trainer")
    assert ("it is gone" if blow == signal.SIGKILL else "it stopped answering") in error.cause
    assert recovers(rig, rank, direct)


def test_a_frozen_sender_that_wakes_cannot_write_into_a_later_sync(rig):
    rank, trainer = rig.local(Rank, ONE), rig.remote(Trainer, ONE, SHORT_S)
    rig.connect(trainer, [rank])
    sending = rig.start(trainer.send, "key", 1, midway=signal.SIGSTOP)
    failure(rig.start(rank.receive, "key"))
    later = rig.local(Trainer, ONE)
    rig.connect(later, [rank])
    assert later.send("later", 7) == {}
    trainer.wake()
    assert list(sending.result(PATIENCE_S)) == ["engine"]
    rank.load("later")
    assert rank.holds(7)


@MODES
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_rank_is_named_and_the_other_engine_gets_the_push(rig, direct, blow):
    healthy = [rig.local(Rank, TWO, rank, engine="a") for rank in (0, 1)]
    bystander, victim = rig.local(Rank, TWO, 0, engine="b"), rig.remote(Rank, TWO, 1, engine="b")
    trainer = rig.local(Trainer, TWO, SHORT_S)
    rig.connect(trainer, healthy, "a")
    rig.connect(trainer, [bystander, victim], "b")
    *receipts, third, _ = [rig.start(rank.receive, "key", direct) for rank in (*healthy, bystander, victim)]
    failures = trainer.send("key", 1, direct, midway=lambda: os.kill(victim.process.pid, blow))
    assert {engine: (error.phase, error.peer) for engine, error in failures.items()} == {
        "b": ("transfer", "b rank 1")
    }
    assert failure(third).peer == "b rank 1"
    for rank, receipt in zip(healthy, receipts, strict=True):
        receipt.result(PATIENCE_S)
        rank.load("key")
        assert rank.holds(1)
    rig.push(trainer, healthy, 2, direct)  # with the same group


def test_a_stuck_rank_of_the_trainer_is_named(rig):
    boxes = [
        [(i, whole(spec.shape)) for i, spec in enumerate(SPECS) if (i < 5) == first]
        for first in (True, False)
    ]
    rank, trainer = rig.local(Rank, ONE), rig.local(Trainer, ONE, SHORT_S, boxes=boxes)
    rig.connect(trainer, [rank])
    receipt = rig.start(rank.receive, "key")
    (error,) = trainer.send("key", 1, midway=lambda: receipt.exception(PATIENCE_S)).values()
    assert error.peer == failure(receipt).peer == "trainer rank 1"


def test_a_peer_that_never_joins_is_named_by_everyone(rig):
    rank, trainer = rig.local(Rank, TWO), rig.local(Trainer, TWO, SHORT_S)
    joining = rig.start(rank.join, trainer.invite())
    for error in (trainer.connect()["engine"], failure(joining)):
        assert (error.phase, error.peer) == ("join", "engine rank 1") and "never joined" in error.cause


def test_a_receiver_that_fails_tells_the_sender_why(rig):
    rank, trainer = rig.local(Rank, ONE), rig.local(Trainer, ONE, NEVER_S)
    rig.connect(trainer, [rank])

    def fail():
        until(lambda: rank.receiver.endpoint.posted > 1)
        rank.receiver.endpoint.fail("out of memory", "load")

    assert trainer.send("key", 1, midway=fail)["engine"].args == ("out of memory", "load", "engine rank 0")


def test_a_receiver_that_left_while_idle_is_noticed_at_once(rig):
    rank, trainer = rig.local(Rank, ONE), rig.local(Trainer, ONE, NEVER_S)
    rig.connect(trainer, [rank])
    rank.close()
    assert trainer.send("key", 1)["engine"].peer == "engine rank 0"


def test_what_check_raises_propagates_and_reaches_the_receivers(rig):
    rank, trainer = rig.local(Rank, ONE), rig.local(Trainer, ONE, NEVER_S)
    rig.connect(trainer, [rank])
    receipt, raised = rig.start(rank.receive, "key"), SyncError("it restarted", "transfer", "the controller")

    def check():
        raise raised

    trainer.senders[0]._refreshed_at = 0
    assert failure(rig.start(trainer.send, "key", 1, check=check)) is raised
    assert failure(receipt).args == raised.args


def test_a_direct_push_writes_nothing_until_it_is_admitted(rig):
    rank, trainer = rig.local(Rank, ONE), rig.local(Trainer, ONE, SHORT_S)
    rig.connect(trainer, [rank])
    rig.push(trainer, [rank], 1, direct=True)
    assert trainer.send("another", 2, direct=True)["engine"].peer == "engine rank 0"
    assert rank.holds(1)


@pytest.mark.parametrize(
    ("where", "bucket", "what"), [("none", 1 << 16, "staging"), ("host", 1 << 30, "a round")]
)
def test_a_push_larger_than_the_reserved_space_is_refused(rig, where, bucket, what):
    rank, trainer = rig.local(Rank, ONE, where=where), rig.local(Trainer, ONE, bucket=bucket)
    rig.connect(trainer, [rank])
    error = trainer.send("key", 1)["engine"]
    assert error.cause.startswith(f"{what} needs") and error.peer == "engine rank 0"


def test_rebuilding_the_group_leaks_no_sockets_or_threads(rig):
    rank = rig.remote(Rank, ONE)
    process = psutil.Process(rank.process.pid)
    assert recovers(rig, rank, False)
    descriptors, threads = process.num_fds(), process.num_threads()
    for _ in range(8):
        assert recovers(rig, rank, True)
    until(lambda: process.num_fds() <= descriptors and process.num_threads() <= threads)


def test_only_the_given_host_is_listened_on_and_closing_frees_the_port(rig):
    def listening():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}

    before = listening()
    rank, trainer = rig.local(Rank, ONE), rig.local(Trainer, ONE, NEVER_S)
    rig.connect(trainer, [rank])
    assert {address.ip for address in listening() - before} == {"127.0.0.1"}
    trainer.close()
    rank.close()
    until(lambda: not listening() - before)


def test_an_invitation_to_another_hubs_port_is_refused(rig):
    stale = rig.local(Trainer, ONE, NEVER_S).invite()
    stale["store"][1] = rig.local(Trainer, ONE, NEVER_S).server.address.port
    assert "refused the secret" in failure(rig.start(rig.local(Rank, ONE).join, stale)).cause


def test_the_hub_neither_tells_nor_takes_anything_without_its_secret(rig):
    rank, trainer = rig.local(Rank, ONE), rig.local(Trainer, ONE)
    rig.connect(trainer, [rank])
    address, keys = trainer.server.address, list(trainer.server.table.values)
    request = msgspec.msgpack.encode(Request(put={"planted": b"x"}, get=keys))
    for greeting in (b"", b"0" * len(address.secret)):
        with socket.create_connection(address[:2], PATIENCE_S) as line, contextlib.suppress(ConnectionError):
            line.sendall(greeting + len(request).to_bytes(8) + request)
            assert line.recv(1) == b""
    with pytest.raises(RuntimeError, match="refused the secret"):
        RendezvousStore.connect(address._replace(secret=address.secret[::-1]), PATIENCE_S)
    assert not RendezvousStore.connect(address, PATIENCE_S).check(["planted"])
    with socket.create_connection(address[:2]):  # one that says nothing holds nobody up
        rig.connect(trainer, [rank])
        rig.push(trainer, [rank], 1)
    assert rank.holds(1)


@pytest.mark.parametrize("refusals", [2, 100])
def test_a_busy_port_is_retried_and_then_a_clear_error(monkeypatch, refusals):
    create, tries = socket.create_server, []
    with create(("127.0.0.1", 0)) as busy:

        def collide(address, **options):
            tries.append(address)
            return create(busy.getsockname() if len(tries) <= refusals else address, **options)

        monkeypatch.setattr(socket, "create_server", collide)
        if refusals == 2:
            RendezvousServer("127.0.0.1").close()
            assert len(tries) == 3
        else:
            with pytest.raises(SyncError, match=f"cannot open a port on 127.0.0.1.*{errno.EADDRINUSE}"):
                RendezvousServer("127.0.0.1")


def test_memory_and_the_hub_stay_flat_over_a_hundred_pushes(rig):
    rank, trainer = rig.remote(Rank, ONE), rig.local(Trainer, ONE)
    rig.connect(trainer, [rank])

    def after(pushes):
        for _ in range(pushes):
            rig.push(trainer, [rank], 1, direct=True)
        return psutil.Process(rank.process.pid).memory_info().rss, len(trainer.server.table.values)

    (memory, keys), (later_memory, later_keys) = after(10), after(100)
    assert later_memory - memory < 20 * ONE.nbytes(0)  # the allocator's slack; a copy kept each time is 100
    assert later_keys == keys

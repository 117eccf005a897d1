"""The wire between real processes, without vLLM."""

import errno
import os
import signal
import socket

import psutil
import pytest
import torch

from rollout.errors import SyncError, WeightsError
from rollout.sync import staging
from rollout.sync.buckets import seal
from rollout.sync.transports.sender import Sender
from tests.gpu import cases
from tests.gpu.rig import PATIENCE_S, SPECS, Rank, Rig, Trainer, calm, masters, sealed, until

SHORT_S = 2
NEVER_S = 10 * PATIENCE_S
"""A deadline that a test does not outlast, so that a failure must have been noticed some other way."""
MODES = pytest.mark.parametrize("mode", ["direct", "staged"])


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


def failure(call):
    error = call.exception(PATIENCE_S)
    assert isinstance(error, SyncError), repr(error)
    return error


def recovers(rig, rank, mode):
    trainer = rig.local(Trainer, 1, PATIENCE_S)
    rig.connect(trainer, rank)
    rig.push(trainer, [rank], 7, mode)
    return rank.holds(7)


class TestWire(cases.WireCases):
    device, transport = "cpu", "gloo"


@MODES
@pytest.mark.parametrize(("blow", "timeout_s"), [(signal.SIGKILL, NEVER_S), (signal.SIGSTOP, SHORT_S)])
def test_a_killed_or_frozen_sender_is_named(rig, mode, blow, timeout_s):
    rank, trainer = rig.local(Rank, 1), rig.remote(Trainer, 1, timeout_s)
    rig.connect(trainer, rank)
    rig.start(trainer.send, sealed(1), 1, blow)
    error = failure(rig.start(rank.receive, sealed(1), mode))
    assert (error.phase, error.peer) == ("transfer", "the trainer")
    assert ("it is gone" if blow == signal.SIGKILL else "it stopped answering") in error.cause
    assert recovers(rig, rank, mode)


def test_a_frozen_sender_that_wakes_cannot_write_into_a_later_sync(rig):
    rank, trainer = rig.local(Rank, 1), rig.remote(Trainer, 1, SHORT_S)
    rig.connect(trainer, rank)
    sending = rig.start(trainer.send, sealed(1), 1, signal.SIGSTOP)
    failure(rig.start(rank.receive, sealed(1), "staged"))
    assert recovers(rig, rank, "staged")
    trainer.wake()
    failure(sending)
    rank.load_staged(sealed(7))
    assert rank.holds(7)


@MODES
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_receiver_is_named_by_everyone(rig, mode, blow):
    healthy, victim = rig.local(Rank, 1), rig.remote(Rank, 2)
    trainer, manifest = rig.local(Trainer, 2, SHORT_S), sealed(1)
    rig.connect(trainer, healthy, victim)

    def tensors():
        for name, tensor in masters(1).items():
            if name == "layer.5":
                os.kill(victim.process.pid, blow)
            yield name, tensor

    rig.start(victim.receive, manifest, mode)
    receipt = rig.start(healthy.receive, manifest, mode)
    error = failure(rig.start(trainer.sender.send, manifest, tensors(), calm))
    assert (error.phase, error.peer) == ("transfer", "rank 2")
    if receipt.exception(PATIENCE_S):  # gloo may have finished serving the healthy rank
        assert failure(receipt).peer == "rank 2"
    assert recovers(rig, healthy, mode)


def test_a_peer_that_never_joins_is_named_by_everyone(rig):
    rank = rig.local(Rank, 1)
    trainer = rig.local(Trainer, 2, SHORT_S)
    for call in [rig.start(rank.join, trainer.invitation()), rig.start(trainer.connect)]:
        error = failure(call)
        assert (error.phase, error.peer) == ("join", "rank 2")
        assert "never joined" in error.cause
    assert "closed" in failure(rig.start(trainer.connect)).cause


def test_a_receiver_that_fails_tells_the_sender_why(rig):
    rank, trainer = rig.local(Rank, 1), rig.local(Trainer, 1, NEVER_S)
    rig.connect(trainer, rank)
    sending = rig.start(trainer.send, sealed(1), 1)
    rank.member.fail("out of memory", "load")
    assert failure(sending).args == ("out of memory", "load", "rank 1")


def test_what_check_raises_propagates_and_reaches_the_receivers(rig):
    rank, trainer = rig.local(Rank, 1), rig.local(Trainer, 1, NEVER_S)
    rig.connect(trainer, rank)
    receipt, raised = rig.start(rank.receive, sealed(1), "staged"), SyncError("it died", "pause", "engine-9")

    def check():
        raise raised

    assert failure(rig.start(trainer.sender.send, sealed(1), masters(1).items(), check)) is raised
    assert failure(receipt).args == raised.args


def test_tensors_that_run_out_in_the_second_pass_are_refused(rig):
    rank, trainer = rig.local(Rank, 1), rig.local(Trainer, 1, NEVER_S)
    rig.connect(trainer, rank)
    receipt = rig.start(rank.receive, sealed(1), "direct")
    with pytest.raises(WeightsError, match="expected norm next"):
        trainer.sender.send(sealed(1), list(masters(1).items())[:-2], calm)
    assert "expected norm next" in failure(receipt).cause


def test_a_tensor_need_only_be_valid_until_the_next_is_pulled(rig):
    rank, trainer = rig.local(Rank, 1), rig.local(Trainer, 1, PATIENCE_S)
    rig.connect(trainer, rank)

    def fleeting():
        for name, tensor in masters(1).items():
            yield name, tensor
            tensor.zero_()

    manifest = seal(SPECS, fleeting(), 8192)
    receipt = rig.start(rank.receive, manifest, "direct")
    trainer.sender.send(manifest, fleeting(), calm)
    receipt.result(PATIENCE_S)
    assert rank.holds(1)


def test_a_shipment_larger_than_the_reserved_space_is_refused(rig):
    rank, trainer = rig.local(Rank, 1), rig.local(Trainer, 1, PATIENCE_S)
    rig.connect(trainer, rank)
    with pytest.raises(SyncError, match=r"a bucket needs \d+ bytes, and \d+ were reserved"):
        rank.receive(seal(SPECS, masters(1).items(), 1 << 30), "direct")


def test_ranks_fill_one_shared_copy_that_has_no_name(rig):
    path = staging.create_shared(sealed(0).file_bytes)
    assert os.stat(path).st_nlink == 0
    ranks = [rig.remote(Rank, number + 1, shared=path, share=(number, 2)) for number in range(2)]
    trainer = rig.local(Trainer, 2, PATIENCE_S)
    rig.connect(trainer, *ranks)
    rig.push(trainer, ranks, 1, "staged")
    assert all(rank.holds(1) for rank in ranks)
    os.close(int(path.rpartition("/")[2]))


def test_rebuilding_the_group_leaks_no_sockets_or_threads(rig):
    rank = rig.remote(Rank, 1)
    process = psutil.Process(rank.process.pid)
    assert recovers(rig, rank, "direct")
    descriptors, threads = process.num_fds(), process.num_threads()
    for _ in range(5):
        assert recovers(rig, rank, "direct")
    until(lambda: process.num_fds() <= descriptors and process.num_threads() <= threads)


def test_only_the_given_host_is_listened_on_and_closing_frees_the_port(rig):
    def listening():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}

    before = listening()
    rank, trainer = rig.local(Rank, 1), rig.local(Trainer, 1, NEVER_S)
    rig.connect(trainer, rank)
    assert {address.ip for address in listening() - before} == {"127.0.0.1"}
    trainer.close()
    rank.close()
    until(lambda: not listening() - before)


def test_an_invitation_to_another_senders_port_is_refused(rig):
    stale = rig.local(Trainer, 1, NEVER_S).invitation() | {
        "port": rig.local(Trainer, 1, NEVER_S).invitation()["port"]
    }
    assert "another store has taken port" in failure(rig.start(rig.local(Rank, 1).join, stale)).cause


@pytest.mark.parametrize("refusals", [2, 100])
def test_a_busy_port_is_retried_and_then_a_clear_error(monkeypatch, refusals):
    create, tries = socket.create_server, []
    with create(("127.0.0.1", 0)) as busy:

        def collide(address, **options):
            tries.append(address)
            return create(busy.getsockname() if len(tries) <= refusals else address, **options)

        monkeypatch.setattr(socket, "create_server", collide)
        arguments = "127.0.0.1", ["rank 1"], "gloo", torch.device("cpu"), PATIENCE_S
        if refusals == 2:
            Sender(*arguments).close()
            assert len(tries) == 3
        else:
            with pytest.raises(SyncError, match=f"cannot open a port on 127.0.0.1.*{errno.EADDRINUSE}"):
                Sender(*arguments)


def test_memory_stays_flat_over_a_hundred_pushes(rig):
    rank, trainer, manifest = rig.remote(Rank, 1), rig.remote(Trainer, 1, PATIENCE_S), sealed(1)
    rig.connect(trainer, rank)

    def resident_after(pushes):
        for _ in range(pushes):
            rig.push(trainer, [rank], 1, "direct", manifest)
        return [psutil.Process(end.process.pid).memory_info().rss for end in (rank, trainer)]

    for before, after in zip(resident_after(10), resident_after(100), strict=True):
        assert after - before < 20 * manifest.nbytes  # the allocator's slack; a copy kept each time is 100

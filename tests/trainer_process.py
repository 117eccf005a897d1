"""Trainers in processes of their own. They are forked from one server, so the imports are paid once."""

import multiprocessing
import os
import pickle
import subprocess
import sys
from pathlib import Path

import psutil
import ray
import torch

from rollout import RolloutClient, RolloutError
from rollout.weights.transports.sender import SenderGroups
from tests import tiny
from trainer_bridge import TrainerBridge


def start(target, *args):
    """Returns the process, and the pipe on which it reports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.trainer_process", "transformers.models.llama.modeling_llama"])
    ours, theirs = context.Pipe()
    address = ray.get_runtime_context().gcs_address
    process = context.Process(target=_run, args=(target, theirs, address, dict(os.environ), *args))
    process.start()
    theirs.close()
    return process, ours


def on_two_ranks(name, rendezvous, work):
    """What each rank of a trainer reports, once both have ended."""
    ranks = [start(as_rank, name, rank, rendezvous, work) for rank in (0, 1)]
    try:
        return [pipe.recv() for _, pipe in ranks]
    finally:
        for process, _ in ranks:
            process.join(60)
            process.kill()


def run_module_as_two_ranks(module, folder, *arguments):
    """Runs `python -m MODULE FOLDER RANK ARGUMENTS` for each rank, and returns what each pickled into the folder."""
    command, root = [sys.executable, "-m", module, str(folder)], Path(__file__).parents[1]
    processes = [subprocess.Popen([*command, str(rank), *arguments], cwd=root) for rank in range(2)]
    try:
        assert [process.wait(timeout=400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(2)]


def _run(target, pipe, address, environment, *args):
    os.environ.update(environment)
    torch.set_num_threads(1)
    target(pipe, address, *args)
    os._exit(0)


def midway(bridge, action):
    """Run `action(bytes of a round)` when each transfer is half done. It may return the bytes to send instead."""
    client = bridge._target.sync_client
    prepare = client._prepare

    def interrupted(engines, orders, sizes, data_of, *rest):
        def data(number):
            found = data_of(number)
            instead = action(found) if number == len(sizes) // 2 else None
            return found if instead is None else instead

        SenderGroups.send(client._sender, engines, orders, sizes, data, *rest)

    def prepare_and_patch(*args):
        prepare(*args)
        client._sender.send = interrupted

    client._prepare = prepare_and_patch


def damage(data):
    return data ^ 1


def push_and_signal_self(pipe, address, name, seed, mode, signal):
    bridge = TrainerBridge(RolloutClient.connect(name, address), tiny.make_model(seed))

    def stop(_):
        pipe.send("midway")
        pipe.recv()
        os.kill(os.getpid(), signal)

    midway(bridge, stop)
    try:
        pipe.send(bridge.sync(mode=mode))
    except RolloutError as error:
        pipe.send(error)


def hold_a_bridge(pipe, address, name, folder):
    """Stay idle with an open bridge, and sync when asked."""
    bridge = TrainerBridge(RolloutClient.connect(name, address), folder)
    pipe.send("attached")
    while pipe.recv():
        pipe.send(bridge.sync())


def _join(address, name, rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    return RolloutClient.connect(name, address) if rank == 0 else None, torch.distributed.group.WORLD


def as_rank(pipe, address, name, rank, rendezvous, work):
    """Report `work(client, group)`, as one of two ranks."""
    pipe.send(work(*_join(address, name, rank, rendezvous)))
    torch.distributed.barrier()


def push_as_rank(pipe, address, name, rank, rendezvous, kinds, folder):
    from tests.trainers import RANK_KINDS

    client, group = _join(address, name, rank, rendezvous)
    for seed, kind in enumerate(kinds, 200):
        model = RANK_KINDS[kind](seed=seed).model
        with TrainerBridge(client, model, group=group) as bridge:
            report = bridge.sync(mode=("direct", "staged")[seed % 2])
            bridge.snapshot(folder)
            pipe.send((report, ray.is_initialized(), len(psutil.Process().children())))
            pipe.recv()
    model = RANK_KINDS["fsdp2"](seed=1).model
    with TrainerBridge(client, model, group=group) as bridge:
        if rank == 1:
            model.model.layers[0].mlp.up_proj.weight.data.to_local().fill_(float("nan"))
        try:
            pipe.send(bridge.sync())
        except RolloutError as error:
            pipe.send(error)

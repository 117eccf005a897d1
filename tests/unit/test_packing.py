"""Which layout the endpoint takes a trainer's broadcast to have."""

import socket
import subprocess
import sys

import pytest
import torch

from rollout.gateway.trainer import packing

SPECS = [([5], torch.bfloat16), ([8], torch.float32), ([4], torch.float32), ([3], torch.bfloat16)]
LISTENER = """
import mmap, socket, sys
with open(sys.argv[1], "rb") as file, socket.create_server(("127.0.0.1", 0)) as listener:
    loaded = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    print(listener.getsockname()[1], flush=True)
    sys.stdin.read()
"""


def test_an_older_chunk_ends_with_the_tensor_that_takes_it_over_the_size():
    found = [
        (each.nbytes, [p.offset for p in each.pieces]) for each in packing.whole_tensor_chunks(SPECS, 42)
    ]
    assert found == [(58, [0, 10, 42]), (6, [0])]


@pytest.mark.parametrize(
    ("specs", "size", "alike"),
    [(SPECS[1:], 64, True), (SPECS[1:], 32, False), (SPECS, 1024, False), (SPECS[1:3], 48, True)],
    ids=["one chunk", "cut", "padded", "exactly full"],
)
def test_the_layouts_agree_only_within_one_unpadded_chunk(specs, size, alike):
    assert packing.packed_alike(specs, size) is alike


def test_a_release_that_is_newer_or_has_no_number_has_no_known_layout():
    major, minor = packing.INSTALLED
    releases = [
        (0, 34),
        (0, 35),
        (major, minor),
        (major, minor + 1),
        packing.release_of("0.1.dev7+g1234"),
        None,
    ]
    assert list(map(packing.packing_of, releases)) == [
        packing.whole_tensor_chunks,
        *[packing.chunks] * 2,
        *[None] * 3,
    ]


@pytest.mark.parametrize("library", ["vllm/_C.abi3.so", "torch/lib/libtorch_cpu.so"])
@pytest.mark.parametrize(
    ("version", "handshake", "release"),
    [
        ("0.33.1", {"packed_num_buffers": 2}, (0, 33)),
        ("0.34.1rc1.dev80+g1234", {}, None),
        ("0.36.0", {}, (0, 36)),
        ("0.36.0", {"packed_num_buffers": 2, "use_load_plan": False}, (0, 36)),
        ("0.36.0", {"packed_num_buffers": 2}, None),
    ],
)
def test_a_local_trainers_release_is_read_from_its_own_environment(
    tmp_path, library, version, handshake, release
):
    (tmp_path / library).parent.mkdir(parents=True)
    (tmp_path / library).write_bytes(b"\0")
    (info := tmp_path / f"vllm-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    command = [sys.executable, "-S", "-c", LISTENER, tmp_path / library]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        where = {"master_address": "127.0.0.1", "master_port": int(trainer.stdout.readline())}
        assert packing.find_release(where | handshake) == release


def test_a_port_of_the_same_number_on_another_address_is_not_the_trainers():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert packing.find_release({"master_address": "127.0.0.1", "master_port": port}) == packing.INSTALLED
        assert packing.find_release({"master_address": "127.0.0.2", "master_port": port}) is None

"""The background write of the kept copy, by senders that can and cannot see its files."""

import itertools
import threading

import pytest
import torch.distributed as dist

from rollout.controller.kept_store import WeightStore
from rollout.weights import kept_copy
from rollout.weights.kept_writer import KeptWriter


def writes(sender):
    return kept_copy.writes(memoryview(bytes([sender]) * 999), b"schedule", 0, 100)


def start(tmp_path, each_writes, sees=(True,)):
    store, mailboxes = WeightStore(tmp_path), dist.HashStore()
    stem = store.reserve("key", len(sees))
    writers = []
    for sender, visible in enumerate(sees):
        paths = [f"{stem if visible else tmp_path / 'elsewhere'}.{part}.weights" for part in range(len(sees))]
        upload = None if sender else lambda *args: store.write("key", *args)  # only the first is on Ray
        writers.append(KeptWriter(paths, sender, each_writes(sender), mailboxes, upload, list, 30))
    return store, writers


@pytest.mark.parametrize("sees", list(itertools.product([False, True], repeat=3)), ids=str)
def test_every_file_is_written_whoever_can_see_the_folder(tmp_path, sees):
    store, writers = start(tmp_path, writes, sees)
    for writer in writers:
        writer.wait()
    assert store.fault("key") is None and not any(writer.failure for writer in writers)
    for sender in range(3):
        assert store.read("key", sender, kept_copy.DATA_START) == bytes([sender]) * 999 + b"schedule"


def test_a_cancelled_write_is_never_marked_complete(tmp_path):
    cancelled = threading.Event()
    store, (writer,) = start(tmp_path, lambda s: (w for w in writes(s) if w[0] or cancelled.wait(30)))
    writer.cancel()
    cancelled.set()
    writer.wait()
    assert (store.fault("key"), writer.failure) == ("it was not written to its end", None)


def test_a_full_disk_is_a_warning_and_gets_its_room_back(tmp_path, monkeypatch, caplog):
    def pwrite(descriptor, data, offset, real=kept_copy.os.pwrite):
        if offset > kept_copy.DATA_START:
            raise OSError(28, "No space left on device")
        return real(descriptor, data, offset)

    monkeypatch.setattr(kept_copy.os, "pwrite", pwrite)
    store, (writer,) = start(tmp_path, writes)
    writer.wait()
    assert "No space left" in writer.failure.cause and "Only the engines hold this version" in caplog.text
    assert store.read("key", 0, 0) == b""

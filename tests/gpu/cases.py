"""Test bodies that hold on any device. A subclass sets `device`."""

import os
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist

from rollout.errors import SyncError, WeightsError
from rollout.models.layout import TensorSpec
from rollout.sync import feeds, staging
from rollout.sync.buckets import CorruptBucket, as_bytes, seal
from rollout.sync.checksum import checksums
from rollout.sync.transports.channel import Channel
from tests.gpu.rig import BUCKET, PATIENCE_S, SPECS, Rank, Rig, Trainer, holds, masters, sealed

ALGORITHMS = pytest.mark.parametrize("algorithm", ["mix64", "xxh3"])


def mix64_in_python(raw):
    total = len(raw)
    for position, start in enumerate(range(0, len(raw), 8), 1):
        word = (int.from_bytes(raw[start : start + 8], "little") + position * 0x9E3779B97F4A7C15) % 2**64
        word ^= word >> 32
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            word = word * multiplier % 2**64
            word ^= word >> 32
        total += word
    return total % 2**64


class SealCases:
    device: str

    def noise(self, count, dtype=torch.uint8):
        generator = torch.Generator().manual_seed(count)
        if dtype == torch.uint8:
            return torch.randint(256, (count,), dtype=dtype, generator=generator).to(self.device)
        return torch.randn(count, generator=generator).to(self.device, dtype)

    @pytest.mark.parametrize("length", [0, 1, 7, 8, 9, 1001, (1 << 19) + 13])
    @pytest.mark.parametrize("offset", [0, 3])
    def test_mix64_is_the_same_as_in_plain_python(self, length, offset):
        data = self.noise(length + offset)[offset:]
        assert checksums("mix64", [data]) == [mix64_in_python(bytes(data.tolist()))]

    @ALGORITHMS
    def test_a_checksum_does_not_depend_on_the_device_and_covers_the_end(self, algorithm):
        data = self.noise((1 << 23) + 21)
        (before,) = checksums(algorithm, [data])
        assert [before] == checksums(algorithm, [data.cpu()])
        data[-1] ^= 1
        assert [before] != checksums(algorithm, [data])

    @ALGORITHMS
    def test_every_bit_flip_shows(self, algorithm):
        data = self.noise(43)
        variants = [data.clone() for _ in range(8 * len(data))]
        for bit, variant in enumerate(variants):
            variant[bit // 8] ^= 1 << bit % 8
        assert len(set(checksums(algorithm, [data, *variants]))) == len(variants) + 1

    @ALGORITHMS
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    @pytest.mark.parametrize("constant", [False, True])
    def test_every_pair_of_sign_flips_shows(self, algorithm, dtype, constant):
        values = self.noise(40, dtype)
        if constant:
            values.fill_(1)
        variants = [values]
        for pair in torch.combinations(torch.arange(len(values))).tolist():
            variants.append(values.clone())
            variants[-1][pair] *= -1
        assert len(set(checksums(algorithm, [as_bytes(v) for v in variants]))) == len(variants)

    @ALGORITHMS
    def test_swapped_and_zeroed_ranges_show(self, algorithm):
        data, chance = self.noise(1 << 20), random.Random(0)
        variants = [data, data.roll(1 << 19), data.roll(8), data[:-8], torch.cat([data, data.new_zeros(1)])]
        for size in (4, 8, 16, 256, 4096) * 2:
            a, b = (slice(n * size, (n + 1) * size) for n in chance.sample(range(len(data) // size), 2))
            swapped, zeroed = data.clone(), data.clone()
            swapped[a], swapped[b], zeroed[a] = data[b], data[a], 0
            variants += [swapped, zeroed]
        assert len(set(checksums(algorithm, variants))) == len(variants)

    def test_the_algorithm_follows_the_device(self):
        assert sealed(0, self.device).algorithm == ("xxh3" if self.device == "cpu" else "mix64")

    @pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
    @pytest.mark.parametrize("name", ["embed", "scalar", "layer.7"])
    def test_a_value_that_is_not_finite_is_refused_by_name(self, name, value):
        tensors = masters(0, self.device)
        tensors[name][(-1,) * tensors[name].ndim] = value
        with pytest.raises(WeightsError, match=f"{name} holds NaN or infinity$"):
            seal(SPECS, tensors.items(), BUCKET)

    def test_finiteness_is_judged_after_the_cast_and_not_by_a_sum(self):
        specs, ones = [TensorSpec("w", (100,), "float16")], torch.ones(100, device=self.device)
        assert seal(specs, [("w", 6e4 * ones)], BUCKET).nbytes == 200
        with pytest.raises(WeightsError, match="w holds NaN or infinity once cast to float16"):
            seal(specs, [("w", 7e4 * ones)], BUCKET)

    def test_the_kept_copy_loads_and_is_verified(self, tmp_path):
        path = tmp_path / "kept"
        with path.open("wb") as file:
            tensors = masters(1, self.device).items()
            manifest = seal(SPECS, tensors, BUCKET, lambda at, data: (file.seek(at), file.write(data)))
        buffer = staging.allocate(manifest.file_bytes, torch.device(self.device))

        def load():
            sections = feeds.sections(manifest, partial(feeds.from_file, str(path), manifest, buffer))
            return {n: t.clone() for feed in sections.values() for batch in feed for n, t in batch}

        raw = bytearray(path.read_bytes())
        assert len(raw) == manifest.file_bytes
        assert holds(load(), 1)
        raw[-1] ^= 1
        path.write_bytes(raw)
        with pytest.raises(CorruptBucket, match="is damaged: draft::fc"):
            load()
        path.write_bytes(raw[:-1])
        with pytest.raises(CorruptBucket, match=f"holds {len(raw) - 1} bytes, not {len(raw)}"):
            load()


class WireCases:
    device: str
    transport: str
    """That of the one-rank group. Two ranks always use gloo, since they share the one GPU."""

    def test_a_one_rank_group_broadcasts_and_aborts(self, monkeypatch):
        monkeypatch.delenv("TORCH_NCCL_BLOCKING_WAIT", raising=False)
        for _ in range(2):  # a new group works after an aborted one
            channel = Channel(self.transport, 0, 1, torch.device(self.device), PATIENCE_S)
            channel.open(dist.HashStore(), "127.0.0.1")
            assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ
            data = torch.ones(1 << 20, dtype=torch.uint8, device=self.device)
            work = channel.broadcast(data)
            channel.wait(work)
            assert work.is_completed()
            assert data.all()
            work = channel.broadcast(data)
            channel.close()
            assert channel.quiet.wait(PATIENCE_S)
            for call in (partial(channel.wait, work), partial(channel.broadcast, data)):
                with pytest.raises(RuntimeError, match="closed"):
                    call()

    @pytest.mark.parametrize("mode", ["direct", "staged", "paced"])
    def test_pushes_arrive_whole_in_another_process(self, mode):
        with Rig() as rig:
            ranks = [rig.remote(Rank, 1, self.device), rig.local(Rank, 2, self.device, where="cpu")]
            trainer = rig.local(Trainer, 2, PATIENCE_S, self.device)
            rig.connect(trainer, *ranks)
            for seed, sealed_on in enumerate([self.device, "cpu", self.device], 1):
                rig.push(trainer, ranks, seed, mode, sealed(seed, sealed_on))
                assert all(rank.holds(seed) for rank in ranks)

    @pytest.mark.parametrize("mode", ["direct", "staged"])
    def test_a_corrupted_bucket_is_never_used(self, mode):
        with Rig() as rig:
            rank, manifest = rig.local(Rank, 1, self.device), sealed(1, self.device)
            trainer = rig.remote(Trainer, 1, PATIENCE_S, self.device)
            rig.connect(trainer, rank)
            receipt = rig.start(rank.receive, manifest, mode)
            with pytest.raises(SyncError) as caught:
                trainer.send(manifest, 2)
            for error in (caught.value, receipt.exception(PATIENCE_S)):
                assert (error.phase, error.peer) == ("verify", "rank 1")
                assert "embed does not match its checksum" in error.cause
            assert not rank.model

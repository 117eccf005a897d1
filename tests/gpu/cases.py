"""Test bodies that hold on any device. A subclass sets `device`."""

import itertools
import math
import random
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist

from rollout.errors import SyncError, WeightsError
from rollout.models.fp8 import Fp8
from rollout.models.layout import TensorSpec
from rollout.weights import delta, kept_copy, receive_loop
from rollout.weights.parts import INTERLEAVE, Part, describe, describe_packed, narrow
from rollout.weights.plan import padded
from rollout.weights.sharding import Corrupt, EngineSharding, Rect, whole
from rollout.weights.table import Table, checksums
from rollout.weights.transports.group import TransferGroup
from tests.gpu.rig import PATIENCE_S, SPECS, Rank, Rig, Trainer, masters, nudged, split, verified


def mix64_in_python(matrix, row=0, col=0):
    words = matrix.cpu().contiguous().view(torch.int8 if matrix.element_size() == 1 else torch.int16)
    col *= words.shape[1] // matrix.shape[1]

    def row_key(index):
        key = (index + 1) * 0x9E3779B97F4A7C15 % 2**64
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            key = (key ^ key >> 32) * multiplier % 2**64
        return key ^ key >> 32 | 1

    def col_key(index):
        key = index + 1
        for multiplier in (0x1CE4E5B9, 0x133111EB):
            key = (key ^ key >> 16) * multiplier % 2**32
        return ((key ^ key >> 16) + 2**31) % 2**32 - 2**31

    cells = ((r, c, word) for r, line in enumerate(words.tolist()) for c, word in enumerate(line))
    return sum(word * row_key(row + r) * col_key(col + c) for r, c, word in cells) % 2**64


def sums_of(*matrices):
    return [value % 2**64 for value in checksums([Part(matrix, 0, 0) for matrix in matrices]).tolist()]


def random_boxes(chance, shape, parts):
    """Boxes that tile a shape. Some may be empty."""
    boxes = [whole(shape)]
    while shape and len(boxes) < parts:
        box, dim = boxes.pop(chance.randrange(len(boxes))), chance.randrange(len(shape))
        cut = chance.randint(*box[dim])
        boxes += [(*box[:dim], half, *box[dim + 1 :]) for half in ((box[dim][0], cut), (cut, box[dim][1]))]
    return boxes


def random_layout(chance, specs, ranks):
    """For each rank, the boxes of each tensor that it holds. Some are held by several ranks."""
    held = [{spec.name: [] for spec in specs} for _ in range(ranks)]
    for name, shape, _ in specs:
        for box in dict.fromkeys(random_boxes(chance, shape, chance.randint(1, ranks + 1))):
            for rank in chance.sample(held, chance.choice([1, 1, 1, ranks])):
                rank[name].append(box)
    return held


class ChecksumCases:
    device: str

    def noise(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(self.device, dtype)

    @pytest.mark.parametrize("shape", [(1, 1), (9, 1), (3, 31), (5, 64), (2, 201)])
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn])
    def test_mix64_is_the_same_as_in_plain_python(self, shape, dtype):
        matrix = self.noise(shape[0], shape[1] + 3, dtype=dtype)[:, 3:]
        assert checksums([Part(matrix, 5000, 7)]).item() % 2**64 == mix64_in_python(matrix, 5000, 7)

    def test_the_parts_of_a_large_matrix_add_up_and_its_end_counts(self):
        matrix, chance = self.noise(2051, 4099), random.Random(0)
        (before,) = sums_of(matrix)
        rects = [Rect(r, rs - r, c, cs - c) for (r, rs), (c, cs) in random_boxes(chance, matrix.shape, 9)]
        parts = [Part(r.within(Rect(0, 2051, 0, 4099), matrix), r.row, r.col) for r in rects if r.size]
        assert [sum(checksums(parts).tolist()) % 2**64] == [before] == sums_of(matrix.cpu())
        matrix.view(torch.int16)[-1, -1] ^= 1
        assert sums_of(matrix) != [before]

    def test_every_bit_flip_shows(self):
        data = self.noise(3, 35).view(torch.int16)
        variants = [data.clone() for _ in range(16 * data.numel())]
        for bit, variant in enumerate(variants):
            variant.view(-1).view(torch.uint8)[bit // 8] ^= 1 << bit % 8
        assert len(set(sums_of(data, *variants))) == len(variants) + 1

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    @pytest.mark.parametrize("constant", [False, True])
    def test_every_pair_of_sign_flips_shows(self, dtype, constant):
        values = (
            torch.ones(5, 8, dtype=dtype, device=self.device) if constant else self.noise(5, 8, dtype=dtype)
        )
        variants = [values]
        for pair in itertools.combinations(range(40), 2):
            variants.append(values.clone())
            variants[-1].view(-1)[list(pair)] *= -1
        assert len(set(sums_of(*variants))) == len(variants)

    def test_moved_and_zeroed_rows_and_columns_show(self):
        data = self.noise(64, 64)
        variants = [data, data.T.contiguous(), data.flip(0), data.flip(1)]
        for dim, size in itertools.product((0, 1), (1, 8, 32)):
            variants += [data.roll(size, dim), data.clone()]
            variants[-1].narrow(dim, 9, size).zero_()
        assert len(set(sums_of(*variants))) == len(variants)

    @pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
    @pytest.mark.parametrize("name", ["embed", "scalar", "layer.7", "head"])
    @pytest.mark.parametrize("delta", [False, True])
    def test_a_value_that_is_not_finite_is_refused_by_name(self, name, value, delta):
        tensors = masters(0, self.device)
        with Rig() as rig:
            trainer = rig.local(Trainer, split(SPECS, 2), device=self.device)
            trainer.send("fine", tensors)
            tensors[name][(-1,) * tensors[name].ndim] = value
            with pytest.raises(WeightsError, match=f"{name} holds NaN or infinity"):
                trainer.send("broken", tensors, delta=delta)

    def test_finiteness_is_judged_after_the_cast_and_not_by_a_sum(self):
        ones = torch.ones(100, device=self.device)
        with Rig() as rig:
            trainer = rig.local(Trainer, split([TensorSpec("w", (100,), "float16")], 1), device=self.device)
            trainer.send("fine", {"w": 6e4 * ones})
            assert trainer.manifest.nbytes == 200
            with pytest.raises(WeightsError, match="w holds NaN or infinity"):
                trainer.send("broken", {"w": 7e4 * ones})


class TableCases:
    device: str

    @staticmethod
    def random_part(chance, memory):
        """Somewhere in `memory`: plain, transposed or interleaved, and with rows that are aligned or not."""
        rows, cols = chance.choice([1, 5, 70, 130]), chance.choice([1, 7, 48, 272])
        interleaved = chance.choice([None, 0, 1]) if memory.element_size() <= 2 else chance.choice([None, 0])
        transposed = interleaved == 1 or (memory.element_size() <= 2 and chance.random() < 0.3)
        pad, start = chance.choice([(0, 0), (16, 32), (3, 1)])
        strides = (1, 2 * rows + INTERLEAVE + pad) if transposed else (cols + pad, 1)
        view = memory.as_strided((rows, cols), strides, start)
        return Part(view, chance.randrange(5000), chance.randrange(50), interleaved)

    def random_round(self, seed):
        """Parts in memories of their own, and a round that holds a rectangle of each."""
        chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)

        def noise(count):
            return torch.randint(256, (count,), generator=generator, dtype=torch.uint8).to(self.device)

        dtypes = chance.choices([torch.int16, torch.int16, torch.int8, torch.int32], k=4)
        memories = [noise(200_000 * dtype.itemsize).view(dtype) for dtype in dtypes]
        parts, rects, starts = [self.random_part(chance, memory) for memory in memories], [], [0]
        for part in parts:
            top, left = (chance.choice([0, 0, chance.randrange(size)]) for size in part.data.shape)
            rects.append(
                Rect(part.row + top, len(part.data) - top, part.col + left, part.data.shape[1] - left)
            )
            starts.append(padded(starts[-1] + rects[-1].size * part.data.element_size()))
        packed, device = describe_packed(starts[:-1], rects, dtypes), memories[0].device

        def written(data):
            """By torch, to copies of the memories."""
            for part, memory, rect, start in zip(parts, memories, rects, starts, strict=False):
                view = memory.clone().as_strided(
                    part.data.shape, part.data.stride(), part.data.storage_offset()
                )
                values = (twin := part._replace(data=view)).read().clone()
                piece = data[start:].view(memory.dtype)[: rect.size].view(rect.rows, rect.cols)
                values[rect.row - part.row :, rect.col - part.col :] = piece
                twin.write(values)
                yield view.as_strided(memory.shape, (1,), 0)

        tables = Table(packed, device), Table(narrow(describe(parts), packed), device)
        return *tables, noise(starts[-1]), parts, memories, written

    def sums(self, table, buffer=None):
        sums = torch.zeros(table.count, dtype=torch.int64, device=self.device)
        table.add_checksums(sums, buffer)
        return sums

    @pytest.mark.parametrize("seed", range(12))
    def test_a_copy_writes_its_parts_and_nothing_else_and_keeps_their_checksums(self, seed):
        packed, targets, data, parts, memories, written = self.random_round(seed)
        expected = list(written(data))
        packed.copy_to(targets, data)
        assert all(map(torch.equal, memories, expected))
        assert self.sums(targets).equal(self.sums(packed, data))
        by_python = [mix64_in_python(part.read(), part.row, part.col) for part in parts]
        assert [value % 2**64 for value in checksums(parts).tolist()] == by_python

    @pytest.mark.parametrize("seed", range(12))
    def test_a_patch_foretells_its_checksums_and_then_writes_what_a_copy_would(self, seed):
        packed, targets, data, _, memories, written = self.random_round(seed)
        packed.copy_to(targets, data)
        words, chance = data.view(torch.int16), random.Random(seed)
        places = sorted(chance.sample(range(len(words)), len(words) // chance.choice([1, 3, 50])))
        places, before, sums = (
            torch.tensor(places, device=self.device),
            list(written(data)),
            self.sums(targets),
        )
        words[places] ^= -32767
        changes = torch.stack([places.short(), (places >> 16).short(), words[places]], 1).flatten()
        packed.patch(targets, changes, sums)
        assert sums.equal(self.sums(packed, data)) and all(map(torch.equal, memories, before))
        expected = list(written(data))
        packed.patch(targets, changes, None)
        assert all(map(torch.equal, memories, expected))

    @pytest.mark.parametrize("seed", range(4))
    def test_a_patch_of_noise_writes_nothing_outside_its_parts(self, seed):
        packed, targets, data, _, memories, written = self.random_round(seed)
        expected, noise = list(written(data)), data.view(torch.int16)[: len(data) // 6 * 3].clone()
        noise[1::3] %= 3
        noise[1::6] -= 1
        packed.patch(targets, noise, None)
        packed.copy_to(targets, data)
        assert all(map(torch.equal, memories, expected))

    @pytest.mark.parametrize(
        "dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn]
    )
    def test_just_the_parts_that_are_not_finite_are_marked(self, dtype):
        most = torch.finfo(dtype).max  # in a wide type, its lower words look like NaN
        values = torch.tensor([most, -most, 0, math.nan, math.inf, -math.inf], dtype=torch.float64)
        data = torch.zeros(6, 3, 272, dtype=torch.float64)
        data[:, 2, 270] = values[[0, 1, 2, 3, 3, 3]] if dtype.itemsize == 1 else values
        data, size = data.to(dtype).to(self.device), 3 * 272 * dtype.itemsize
        parts = describe_packed(range(0, 6 * size, size), [Rect(0, 3, 0, 272)] * 6, [dtype] * 6, True)
        sums, broken = torch.zeros(2, 6, dtype=torch.int64, device=self.device)
        Table(parts, data.device).add_checksums(sums, data, broken)
        assert broken.tolist() == [0, 0, 0, 1, 1, 1]


class WireCases:
    device: str
    transport: str
    """That of the one-rank group. Two ranks never use NCCL, since they share the one GPU."""

    def test_a_one_rank_group_exchanges_and_aborts(self):
        if self.transport == "nccl":
            pytest.importorskip("nccl.bindings")
        for _ in range(2):  # a new group works after an aborted one
            group = TransferGroup(self.transport, 0, 1, 1, torch.device(self.device), PATIENCE_S)
            group.open(dist.HashStore(), "127.0.0.1")
            nothing = torch.ones(0, dtype=torch.uint8, device=self.device)
            work = group.exchange(nothing, [])
            group.follow(work)
            group.wait(work)
            group.close()
            assert group.quiet.wait(PATIENCE_S)
            for call in (partial(group.wait, work), partial(group.exchange, nothing, [])):
                with pytest.raises(RuntimeError, match="closed"):
                    call()

    @pytest.mark.parametrize("mode", ["direct", "staged", "paced"])
    def test_pushes_and_deltas_arrive_whole_in_another_process(self, mode):
        sharding = split(SPECS, 2)
        with Rig() as rig:
            ranks = [
                rig.remote(Rank, sharding, 0, self.device),
                rig.local(Rank, sharding, 1, self.device, "host"),
            ]
            trainer = rig.local(Trainer, sharding, device=self.device)
            rig.connect(trainer, ranks, paced=mode == "paced")
            for seed in (1, 2):
                rig.push(trainer, ranks, seed, direct=mode == "direct")
                assert all(rank.holds(seed) for rank in ranks)
                tensors = nudged(masters(seed), seed)
                rig.push(trainer, ranks, tensors, delta=True)
                assert trainer.was_delta and trainer.weight_senders[0].nbytes < 0.06 * trainer.manifest.nbytes
                assert all(rank.holds(tensors) for rank in ranks)

    def test_a_first_push_in_inference_mode_spoils_no_later_one(self, monkeypatch):
        sharding = split(SPECS, 1)
        with Rig() as rig:
            ranks, tensors = [rig.local(Rank, sharding, 0, self.device)], masters(1, self.device)
            with torch.inference_mode():
                trainer = rig.local(Trainer, sharding, device=self.device)
            rig.connect(trainer, ranks)
            with monkeypatch.context() as patch:
                patch.setattr(trainer, "_each", lambda work: [torch.inference_mode()(work)(0)])
                rig.push(trainer, ranks, tensors)
            for later in (nudged(tensors, 1), 2):
                rig.push(trainer, ranks, later, delta=True)
                assert ranks[0].holds(later)

    @pytest.mark.parametrize("dense", [0, 5, 19])
    def test_a_search_that_gives_up_midway_goes_on_as_a_full_push(self, dense):
        specs = [TensorSpec(f"t{i:02}", (64, 64), "bfloat16") for i in range(20)]
        sharding, tensors = split(specs, 1), masters(0, self.device, specs)
        with Rig() as rig:
            trainer = rig.local(Trainer, sharding, device=self.device, bucket=1 << 13)
            ranks = [rig.local(Rank, sharding, 0, self.device, "device", "engine", 1 << 13)]
            rig.connect(trainer, ranks)
            rig.push(trainer, ranks, tensors)
            for shift in (1, 0):
                tensors = nudged(tensors, shift)
                tensors[specs[dense].name] += shift
                rig.push(trainer, ranks, tensors, delta=True)
                assert trainer.was_delta == (not shift) and ranks[0].holds(tensors)

    @pytest.mark.parametrize("end", ["trainer", "engine"])
    def test_a_delta_for_which_there_is_no_memory_gives_way_to_a_full_push(self, end, monkeypatch):
        def run_out(*_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        sharding, tensors = split(SPECS, 1), nudged(masters(1, self.device), 1)
        with Rig() as rig:
            rank, trainer = (
                rig.local(Rank, sharding, 0, self.device),
                rig.local(Trainer, sharding, device=self.device),
            )
            rig.connect(trainer, [rank])
            rig.push(trainer, [rank], 1)
            if end == "trainer":
                monkeypatch.setattr(delta, "find_changes", run_out)
                rig.push(trainer, [rank], tensors, delta=True)
                assert not trainer.was_delta and rank.holds(tensors)
            else:  # the bridge sends everything after a failure in this phase
                monkeypatch.setattr(receive_loop.DeltaSink, "__init__", run_out)
                assert trainer.send("key", tensors, delta=True)["engine"].phase == "verify" and rank.holds(1)

    @pytest.mark.parametrize("seed", range(12))
    def test_any_mix_of_updates_gives_the_trainers_bits_and_digest(self, seed, tmp_path):
        chance = random.Random(seed)
        dtypes = ["bfloat16"] * 4 + ["float32", "float16", "int64"] + ["float8_e4m3fn"] * (seed % 3 == 2)
        shapes = [
            tuple(chance.choice([1, 2, 5, 37, 64]) for _ in range(chance.randint(0, 3))) for _ in range(7)
        ]
        specs = [
            TensorSpec(f"t{i}", s, chance.choice(dtypes)) for i, s in enumerate([*shapes, (0, 3), (96, 128)])
        ]
        sharding = EngineSharding.divide(specs, random_layout(chance, specs, chance.randint(1, 3)))
        bucket = chance.choice([1 << 14, 1 << 16, 1 << 26])

        def new_engine():
            where, via_host = chance.choice(["device", "host"]), [s.name for s in chance.sample(specs, 2)]
            return [
                rig.local(Rank, sharding, r, self.device, where, "engine", bucket, via_host)
                for r in range(sharding.ranks)
            ]

        with Rig() as rig:
            layout = random_layout(chance, specs, chance.randint(1, 3))
            boxes = [[(i, box) for i, spec in enumerate(specs) for box in own[spec.name]] for own in layout]
            trainer = rig.local(Trainer, sharding, device=self.device, boxes=boxes, bucket=bucket)
            plain, ranks = rig.local(Trainer, split(specs, 1)), new_engine()
            rig.connect(trainer, ranks)
            steps = chance.sample(["staged", "direct", "peer", "kept", "too many", "nothing"], 6)
            for number, step in enumerate(["staged", *(each for one in steps for each in (one, "delta"))]):
                if step in ("staged", "direct"):
                    tensors = masters(number, self.device, specs)
                    rig.push(trainer, ranks, tensors, direct=step == "direct")
                elif step in ("peer", "kept"):
                    ranks, old = new_engine(), ranks
                    for rank, peer in zip(ranks, old, strict=True):
                        rank.load_from_peer(peer) if step == "peer" else rank.load_kept(
                            trainer.keep(tmp_path), trainer.manifest
                        )
                    rig.connect(trainer, ranks)
                else:
                    tensors = nudged(tensors, number, {"delta": 0.005, "too many": 0.9, "nothing": 0}[step])
                    rig.push(trainer, ranks, tensors, delta=True)
                    if step != "delta":
                        assert trainer.was_delta == (step == "nothing")
                plain.send("unsharded, on the host", {name: tensor.cpu() for name, tensor in tensors.items()})
                assert all(rank.holds(tensors) for rank in ranks), step
                assert verified(ranks, plain.manifest) and trainer.manifest.digest == plain.manifest.digest

    @pytest.mark.parametrize("ranks", [1, 2])
    def test_fp8_is_quantised_alike_on_every_device_and_goes_as_a_delta(self, ranks):
        weight = torch.randn(1024, 1280, generator=torch.Generator().manual_seed(0))
        specs = [TensorSpec("w", (1024, 1280), "float8_e4m3fn"), TensorSpec("s", (8, 10), "float32")]
        sharding = split(specs, ranks)
        with Rig() as rig:
            trainer = rig.local(Trainer, sharding, device=self.device, bucket=1 << 19)
            engine = [
                rig.local(Rank, sharding, r, self.device, "host", "engine", 1 << 19) for r in range(ranks)
            ]
            rig.connect(trainer, engine)
            for as_delta in (False, True):
                weight.view(-1)[::97] *= -0.5
                tensors = dict(zip("ws", Fp8().quantise(weight.to(self.device)), strict=True))
                for ours, theirs in zip(tensors.values(), Fp8().quantise(weight), strict=True):
                    assert ours.cpu().view(torch.uint8).equal(theirs.view(torch.uint8))
                rig.push(trainer, engine, tensors, delta=as_delta)
                assert trainer.was_delta == as_delta and all(rank.holds(tensors) for rank in engine)
                fresh = rig.local(Trainer, split(specs, 1))
                fresh.send("whole", {name: tensor.cpu() for name, tensor in tensors.items()})
                assert verified(engine, fresh.manifest)

    @pytest.mark.parametrize("kind", ["direct", "staged", "delta"])
    @pytest.mark.parametrize("byte", [0, 4])  # of a change, its position and its value
    def test_damage_on_the_way_fails_that_engine_alone(self, kind, byte):
        sharding, tensors = split(SPECS, 1), nudged(masters(1), 1)
        with Rig() as rig:
            trainer = rig.local(Trainer, sharding, device=self.device)
            ranks = {engine: rig.local(Rank, sharding, 0, self.device, engine=engine) for engine in "ab"}
            for engine, rank in ranks.items():
                rig.connect(trainer, [rank], engine)
            rig.push(trainer, list(ranks.values()), 1)
            link = trainer.senders[0].endpoints["b"]

            def post(data, sizes):
                del link.post
                data = data.clone()
                data[byte] ^= 1
                link.post(data, sizes)

            link.post = post
            receipts = [rig.start(rank.receive, "key", kind == "direct") for rank in ranks.values()]
            (failure,) = trainer.send("key", tensors, kind == "direct", kind == "delta").values()
            assert (failure.phase, failure.peer) == (
                "verify",
                "b rank 0",
            ) and "embed does not match" in failure.cause
            receipts[0].result(PATIENCE_S)
            ranks["a"].load("key")
            assert ranks["a"].holds(tensors) and (kind == "direct" or ranks["b"].holds(1))

    @pytest.mark.parametrize("wrong", ["engine's base", "engine's weights", "trainer's shadow"])
    def test_a_delta_against_other_weights_than_the_engines_is_refused(self, wrong):
        sharding, tensors = split(SPECS, 1), nudged(masters(1), 1)
        with Rig() as rig:
            rank, trainer = (
                rig.local(Rank, sharding, 0, self.device),
                rig.local(Trainer, sharding, device=self.device),
            )
            rig.connect(trainer, [rank])
            rig.push(trainer, [rank], 1)
            if wrong == "engine's base":
                rank.placement.sums = rank.placement.sums + 1
            elif wrong == "engine's weights":
                rank.placement.parts[0].data.mul_(2)
            else:  # it takes the new weights for the old, and so would send nothing
                other = rig.local(Trainer, sharding)
                other.send("key", tensors)
                trainer.weight_senders[0].packer.last_sent.copy_(other.weight_senders[0].packer.last_sent)
            (failure,) = trainer.send("key", tensors, delta=True).values()
            assert trainer.was_delta and failure.phase == "verify"

    def test_a_kept_copy_with_any_damage_is_refused(self, tmp_path):
        sharding = split(SPECS, 1)
        with Rig() as rig:
            rank, trainer = (
                rig.local(Rank, sharding, 0, self.device),
                rig.local(Trainer, sharding, device=self.device),
            )
            trainer.send("key", 1)
            paths, path = trainer.keep(tmp_path), tmp_path / "0.weights"
            raw = path.read_bytes()

            def flipped(at):
                return raw[:at] + bytes([raw[at] ^ 1]) + raw[at + 1 :]

            for content, cause in [
                (flipped(kept_copy.DATA_START), "embed does not match its checksum"),
                (flipped(len(raw) - 1), "schedule does not match"),
                (flipped(8), "it has format 3"),
                (flipped(16), "divide the weights in another way"),
                (raw[:-1], f"holds {len(raw) - 1} bytes, not {len(raw)}"),
                (bytes(kept_copy.DATA_START) + raw[kept_copy.DATA_START :], "not written to its end"),
                (b"", "not written to its end"),
            ]:
                path.write_bytes(content)
                with pytest.raises(Corrupt, match=cause):
                    rank.load_kept(paths, trainer.manifest)
                    verified([rank], trainer.manifest)


class SharedMemoryCases:
    device: str
    transport: str

    @pytest.mark.parametrize("direct", [True, False])
    def test_sharded_senders_reach_ranks_in_other_processes(self, direct):
        sharding, layout = split(SPECS, 2), random_layout(random.Random(0), SPECS, 3)
        boxes = [[(i, box) for i, spec in enumerate(SPECS) for box in held[spec.name]] for held in layout]
        with Rig() as rig:
            trainer = rig.local(Trainer, sharding, device=self.device, boxes=boxes, transport=self.transport)
            ranks = [rig.remote(Rank, sharding, rank, self.device) for rank in (0, 1)]
            for seed in (1, 2):  # the second group follows one that was aborted
                rig.connect(trainer, ranks)
                rig.push(trainer, ranks, seed, direct)
                rig.push(trainer, ranks, tensors := nudged(masters(seed), seed), delta=True)
                assert trainer.was_delta and all(rank.holds(tensors) for rank in ranks)

    @pytest.mark.parametrize(("blow", "timeout_s"), [(signal.SIGKILL, PATIENCE_S), (signal.SIGSTOP, 5)])
    def test_a_rank_outlives_a_sender_whose_memory_it_has_mapped(self, blow, timeout_s):
        sharding = split(SPECS, 1)
        with Rig() as rig:
            rank = rig.local(Rank, sharding, 0, self.device)
            first, second = (
                rig.remote(Trainer, sharding, timeout_s, self.device, transport=self.transport) for _ in "12"
            )
            rig.connect(first, [rank])
            rig.start(first.send, "key", 1, midway=blow)
            with pytest.raises(SyncError, match="at the trainer"):
                rank.receive("key", False)
            rig.connect(second, [rank])
            rig.push(second, [rank], 2)
            assert rank.holds(2)

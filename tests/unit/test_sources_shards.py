"""Finding the checkpoint's tensors in each rank's own shards. The ranks are played one after another."""

import contextlib
import math
import random

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from rollout.models.headers import read_layout
from rollout.models.layout import TensorSpec
from rollout.sources import WeightSource
from rollout.sources.flat import FlatShard, flat_boxes
from rollout.sources.shards import NoView
from rollout.weights.sender import EvenShares
from rollout.weights.sharding import EngineSharding, extent, slices, tiles
from tests import tiny


@contextlib.contextmanager
def as_rank(rank, shape):
    dist.init_process_group("fake", rank=rank, world_size=shape[0] * shape[1], store=FakeStore())
    try:
        yield init_device_mesh("cpu", shape)
    finally:
        dist.destroy_process_group()


def sharded(model, mesh, seed):
    rng = random.Random(seed)
    return {
        name: distribute_tensor(
            weight.detach(),
            mesh,
            [rng.choice([Replicate(), *map(Shard, range(weight.ndim))]) for _ in range(2)],
            src_data_rank=None,
        )
        for name, weight in model.named_parameters()
    }


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt2"])
def test_the_ranks_shards_are_exactly_the_checkpoint_under_any_placements(tmp_path, kind, seed):
    model = tiny.make_model(seed, kind, vocab_size=331)
    model.save_pretrained(tmp_path)
    layout, stored = read_layout(str(tmp_path), "float32"), load_file(tmp_path / "model.safetensors")
    built = {spec.name: torch.full(spec.shape, torch.nan) for spec in layout.tensors}
    shape = random.Random(seed).choice([(1, 3), (3, 2), (5, 1)])
    for rank in range(shape[0] * shape[1]):
        with as_rank(rank, shape) as mesh:
            source = WeightSource(sharded(model, mesh, seed), layout)
            source.check()
            boxes, shards = source.find_shards(rank == 0), list(source.shards())
        assert [(name, box) for name, box, _ in shards] == boxes
        for name, box, view in shards:
            assert view.equal(stored[name][slices(box)])
            built[name][slices(box)] = view
    torch.testing.assert_close(built, stored, rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [1, 3, 7])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt2"])
def test_slices_of_one_flat_buffer_are_exactly_the_checkpoint(tmp_path, kind, ranks):
    model = tiny.make_model(ranks, kind, vocab_size=331)
    model.save_pretrained(tmp_path)
    layout, stored = read_layout(str(tmp_path), "float32"), load_file(tmp_path / "model.safetensors")
    flat = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    shards = torch.nn.functional.pad(flat, (0, -len(flat) % ranks)).chunk(ranks)
    built = {name: torch.zeros_like(tensor) for name, tensor in stored.items()}
    for rank, shard in enumerate(shards):
        with as_rank(rank, (ranks, 1)):
            weights, offset, mesh = {}, 0, init_device_mesh("cpu", (ranks,))
            for name, weight in model.named_parameters():
                weights[name], offset = FlatShard(shard, offset, weight.shape, mesh), offset + weight.numel()
            source = WeightSource(weights, layout)
            source.check()
            source.find_shards(rank == 0)
            for name, box, view in source.shards():
                built[name][slices(box)] += view
    torch.testing.assert_close(built, stored, rtol=0, atol=0)


def test_the_boxes_of_a_flat_range_hold_its_elements_in_order():
    rng = random.Random(0)
    for _ in range(300):
        shape = tuple(rng.randint(1, 4) for _ in range(rng.randint(0, 4)))
        positions = torch.arange(math.prod(shape)).view(shape)
        start, stop = sorted(rng.randint(0, positions.numel()) for _ in range(2))
        boxes = flat_boxes(start, stop, shape)
        assert [n for box in boxes for n in positions[slices(box)].flatten().tolist()] == [
            *range(start, stop)
        ]
        assert len(boxes) <= max(2 * len(shape) - 1, 1)


def test_even_shares_cover_each_tensor_once_and_are_about_equal():
    rng = random.Random(0)
    for ranks in (1, 2, 5, 32):
        shapes = [
            (),
            (3,),
            (0, 4),
            (3, 900, 50),
            *((rng.randint(1, 5000), 8) for _ in range(400)),
            (50_000, 64),
        ]
        specs = [TensorSpec(str(index), shape, "float32") for index, shape in enumerate(shapes)]
        shares, loads = EvenShares(EngineSharding.divide(specs, [{}]), ranks), [0] * ranks
        for name, shape, _ in specs:
            boxes = {rank: box for rank in range(ranks) if (box := shares.box(name, rank)) is not None}
            assert tiles(boxes.values(), shape)
            for rank, box in boxes.items():
                loads[rank] += math.prod(extent(box))
        assert max(loads) < 1.2 * sum(loads) / ranks


def test_a_transform_must_gather(tmp_path):
    layout = read_layout(tiny.save_model(tmp_path), "float32")
    with as_rank(0, (1, 2)) as mesh, pytest.raises(NoView, match="transformed"):
        source = WeightSource(sharded(tiny.make_model(), mesh, 0), layout, transform=iter)
        source.check()
        source.find_shards(True)

"""Finding the checkpoint's tensors in each rank's own shards. The ranks are played one after another."""

import contextlib
import random

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from rollout.models.headers import read_layout
from rollout.sources import WeightSource
from rollout.sources.shards import NoView
from rollout.weights.sharding import slices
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


def test_a_transform_must_gather(tmp_path):
    layout = read_layout(tiny.save_model(tmp_path), "float32")
    with as_rank(0, (1, 2)) as mesh, pytest.raises(NoView, match="transformed"):
        source = WeightSource(sharded(tiny.make_model(), mesh, 0), layout, transform=iter)
        source.check()
        source.find_shards(True)

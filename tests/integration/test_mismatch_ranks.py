"""On two gloo ranks, a run that checks the mismatch trains exactly as one that does not."""

import pickle
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy

from rollout.models.headers import read_layout
from rollout.sources import WeightSource
from tests import tiny, trainers
from tests.trainer_process import run_module_as_two_ranks
from trainer_bridge import MismatchProbe, check_batch, padded_batch, token_logprobs

GRAD_OP = partial(trainers.fsdp1, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)
WRAPS = {
    "fsdp1": trainers.fsdp1,
    "fsdp1_own_parameters": partial(trainers.fsdp1, use_orig_params=True),
    "fsdp1_mixed": partial(trainers.fsdp1, mixed_precision=MixedPrecision(torch.bfloat16)),
    "fsdp1_grad_op": GRAD_OP,
    "fsdp1_grad_op_own_parameters": partial(GRAD_OP, use_orig_params=True),
    "fsdp2": trainers.fsdp2,
    "ddp": trainers.ddp,
}


def train(kind, layout, check_at):
    """The losses, and the last weights."""
    samples = [trainers.scored(tiny.make_model(0), 3, n, seed=n + dist.get_rank()) for n in (4, 7)]
    batch, losses, is_zero3 = padded_batch(samples), [], kind == "zero3"
    model = (trainers.zero3 if is_zero3 else WRAPS[kind])(tiny.make_model(0))
    optimizer = model if is_zero3 else torch.optim.SGD(model.parameters(), 0.05)

    def check(place):
        if place == check_at:
            check_batch(model, batch, 0)
            MismatchProbe(None, samples).check(model)

    for _ in range(3):
        check("first")
        loss = -token_logprobs(model, batch)[batch.loss_mask].mean()
        losses.append(loss.item())
        check("before the backward pass")
        (model.backward if is_zero3 else torch.Tensor.backward)(loss)
        check("before the step")
        optimizer.step()
        optimizer.zero_grad()
    return losses, {name: tensor.clone() for name, tensor in WeightSource(model, layout).tensors()}


def on_two_ranks(folder, model_folder, kinds):
    return run_module_as_two_ranks("tests.integration.test_mismatch_ranks", folder, str(model_folder), *kinds)


def assert_same_training(ranks, kind):
    for (losses, weights), *checked in (seen[kind] for seen in ranks):
        assert len(set(losses)) == 3
        for other_losses, other_weights in checked:
            assert other_losses == losses
            torch.testing.assert_close(other_weights, weights, rtol=0, atol=0)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, tiny_folder):
    return on_two_ranks(tmp_path_factory.mktemp("ranks"), tiny_folder, WRAPS)


@pytest.mark.parametrize("kind", WRAPS)
def test_a_check_changes_no_loss_and_no_weight(ranks, kind):
    assert_same_training(ranks, kind)


@pytest.mark.slow
@pytest.mark.skipif(not trainers.DEEPSPEED.exists(), reason="`make test-all` installs DeepSpeed")
def test_a_check_changes_nothing_under_zero3(tmp_path, tiny_folder):
    assert_same_training(on_two_ranks(tmp_path, tiny_folder, ["zero3"]), "zero3")


if __name__ == "__main__":
    folder, rank, layout = Path(sys.argv[1]), int(sys.argv[2]), read_layout(sys.argv[3], "float32")
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timeout=timedelta(seconds=120), world_size=2, rank=rank)
    places = None, "first", "before the backward pass", "before the step"
    seen = {kind: [train(kind, layout, place) for place in places] for kind in sys.argv[4:]}
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()

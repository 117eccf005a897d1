"""Two real gloo ranks run every scenario in one spawn. The tests read what each of them saw."""

import pickle
import random
import sys
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from rollout import Trajectory
from rollout.errors import InputError, WeightsError
from rollout.models.headers import read_layout
from rollout.sources import WeightSource, lockstep
from tests import trainers
from tests.trainer_process import run_module_as_two_ranks
from tests.trainers import RANK_KINDS, fsdp2, make_model
from tests.unit.test_tree_batch import groups_of
from trainer_bridge import micro_batches, packed_batch, padded_batch, token_logprobs, tree_batch
from trainer_bridge.mismatch import check_batch

UP = "model.layers.1.mlp.up_proj.weight"


def outcome(model, layout, **options):
    """The names that came, and the error that ended the pass."""
    names = []
    try:
        for name, _ in WeightSource(model, layout, **options).tensors():
            names.append(name)
    except WeightsError as error:
        return names, str(error)
    return names, None


def worst_error(trainer, folder):
    trainer.reference.save_pretrained(folder)  # only rank 0 writes
    dist.barrier()
    source = WeightSource(trainer.model, read_layout(str(folder), "float32"))
    got, want = dict(source.tensors()), load_file(folder / "model.safetensors")
    assert got.keys() == want.keys() and {type(tensor) for tensor in got.values()} == {torch.Tensor}
    return max((got[name] - want[name]).abs().max().item() for name in want)


def fail_on_rank_1(at, tensors):
    for name, tensor in tensors:
        yield name, tensor
        if name == at and dist.get_rank() == 1 and not tensor.is_meta:
            raise MemoryError("no room")


def head_of_its_own(model):
    """As torchtitan shards: the head is freed as soon as it has run."""
    from torch.distributed.fsdp import fully_shard

    fully_shard(model.lm_head, reshard_after_forward=True)
    return fsdp2(model)


def gradient_error(wrap, kind="qwen3", lora=False):
    """Of two ranks' mean over tree micro-batches, against one process's padded batch. Rank 1 has one failed sample."""
    by_rank = groups_of(random.Random(0), 2, 3, 20, 6), [Trajectory([], [], [], [], finish_reason="error")]
    whole, model = (make_model(1, kind, **trainers.UNTIED).train() for _ in range(2))
    model.gradient_checkpointing_enable()
    if lora:
        whole, model = (trainers.with_lora(each, 2) for each in (whole, model))
    (token_logprobs(whole, padded_batch(by_rank[0])).sum() / 2).backward()
    wrapped = wrap(model)
    for batch in (batches := micro_batches(by_rank[dist.get_rank()], 40, tree_batch, group=dist.group.WORLD)):
        token_logprobs(wrapped, batch).sum().backward()
    assert len(batches) > 2
    with FSDP.summon_full_params(wrapped, with_grads=True) if isinstance(wrapped, FSDP) else nullcontext():
        pairs = zip(model.parameters(), whole.parameters(), strict=True)
        grads = [(ours.grad, theirs.grad) for ours, theirs in pairs if theirs.requires_grad]
        gaps = [
            (ours.full_tensor() if hasattr(ours, "full_tensor") else ours) - theirs for ours, theirs in grads
        ]
        return max(
            float(gap.abs().max() / theirs.abs().max()) for gap, (_, theirs) in zip(gaps, grads, strict=True)
        )


TREES = {
    "fsdp2": {"wrap": fsdp2},
    "fsdp2_lora": {"wrap": fsdp2, "lora": True},
    "fsdp2_head_softcap": {"wrap": head_of_its_own, "kind": "gemma2"},
    "fsdp1": {"wrap": partial(trainers.fsdp1, use_orig_params=True)},
    "ddp": {"wrap": trainers.ddp},
}


def scenarios(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy
    from torch.distributed.tensor import DTensor

    rank = dist.get_rank()
    seen = {kind: worst_error(build(), folder / kind) for kind, build in RANK_KINDS.items()}
    layout = read_layout(str(folder / "fsdp2"), "float32")

    mixed = trainers.plain(wrap=partial(fsdp2, mp_policy=MixedPrecisionPolicy(torch.bfloat16)))
    with torch.no_grad():
        mixed.model(torch.tensor([[5, 6]]))
    seen["after_forward"] = worst_error(mixed, folder / "mixed")

    lockstep._BYTES_PER_VOTE = 40_000  # so that a tiny model takes several votes
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    model, hybrid = fsdp2(make_model(1)), fsdp2(make_model(1), mesh=mesh)
    seen["midway"] = outcome(model, layout, transform=partial(fail_on_rank_1, UP), group=dist.new_group())
    seen["at_the_end"] = outcome(model, layout, transform=partial(fail_on_rank_1, "lm_head.weight"))
    seen["hybrid"] = outcome(hybrid, layout, transform=partial(fail_on_rank_1, UP))
    seen["untied"] = outcome(fsdp2(make_model(1, **trainers.UNTIED)), layout)
    seen["fsdp1_parameters"] = outcome(dict(trainers.fsdp1(make_model(1)).named_parameters()), layout)
    for own in (False, True):
        policy = MixedPrecision(torch.bfloat16)
        mixed = trainers.plain(wrap=partial(trainers.fsdp1, mixed_precision=policy, use_orig_params=own))
        mixed.model(torch.tensor([[5, 6]]))  # which leaves the root gathered, in bfloat16
        seen[f"fsdp1_mixed_{own}"] = worst_error(mixed, folder / f"mixed_{own}")
    if rank == 0:  # neither may wait for rank 1
        WeightSource(model, layout, transform=lambda ts: ((n, t + t.max().item()) for n, t in ts)).check()
    replica = trainers.ddp(make_model(1))
    seen["ddp_alone"] = outcome(replica, layout, group=dist.group.WORLD) if rank == 0 else None

    gathers, gather = [], DTensor.full_tensor
    DTensor.full_tensor = lambda self: gathers.append(self.nbytes) or gather(self)
    seen["ahead"], taken = [], 0
    for _, tensor in WeightSource(model, layout).tensors():
        taken += tensor.nbytes
        seen["ahead"].append(sum(gathers) - taken)
    DTensor.full_tensor = gather

    # Only rank 0 has tokens to compare, and the check comes between the backward pass and the step.
    trainer = trainers.plain(wrap=fsdp2)
    sample = trainers.scored(trainer.reference, 3, 5)
    batch = packed_batch([sample])
    for each in (trainer.model, trainer.reference):
        token_logprobs(each, batch).sum().backward()
    seen["mismatch"] = check_batch(trainer.model, batch, version=rank)
    for each in (trainer.model, trainer.reference):
        torch.optim.SGD(each.parameters(), lr=0.01).step()
    seen["mismatch_after_step"] = check_batch(
        trainer.model, packed_batch([trainers.scored(trainer.reference, 3, 5)]), 0
    )
    seen["after_step"] = worst_error(trainer, folder / "stepped")
    seen["trees"] = {name: gradient_error(**settings) for name, settings in TREES.items()}
    try:
        micro_batches([sample], 4 if rank else 40, group=dist.group.WORLD)
    except InputError as error:
        seen["too_long"] = str(error)
    return seen


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_module_as_two_ranks("tests.integration.test_sources_ranks", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(
    "kind",
    [*RANK_KINDS, "after_forward", "after_step", "fsdp1_mixed_False", "fsdp1_mixed_True"],
)
def test_every_rank_gets_the_reference_weights(ranks, kind):
    assert max(seen[kind] for seen in ranks) < 1e-6


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("midway", "trainer rank 1: the transform failed: MemoryError: no room"),
        ("at_the_end", "trainer rank 1: the transform failed"),
        ("hybrid", "trainer rank 1: the transform failed"),
        ("untied", "lm_head.weight differs from model.embed_tokens.weight"),
        ("fsdp1_parameters", "FSDP1"),
    ],
)
def test_all_ranks_raise_the_same_error_at_the_same_tensor(ranks, scenario, message):
    assert ranks[0][scenario] == ranks[1][scenario]
    names, error = ranks[0][scenario]
    assert message in error and bool(names) == ("rank 1" in message)


def test_one_rank_of_an_unsharded_trainer_can_run_a_pass_alone(ranks):
    names, error = ranks[0]["ddp_alone"]
    assert UP in names and error is None


def test_gathering_stays_just_ahead_of_the_consumer(ranks):
    largest = 320 * 64 * 4
    assert 0 < max(ranks[0]["ahead"]) < 40_000 + largest and ranks[0]["ahead"][-1] == 0


def test_a_sharded_model_checks_batches_and_keeps_no_stale_weights(ranks):
    assert [seen["mismatch"].tokens for seen in ranks] == [5, 0]
    assert ranks[0]["mismatch"].max_abs_error < 1e-4
    assert ranks[0]["mismatch_after_step"].max_abs_error < 1e-4


@pytest.mark.parametrize("kind", TREES)
def test_tree_micro_batches_give_a_sharded_trainer_the_right_gradient(ranks, kind):
    assert max(seen["trees"][kind] for seen in ranks) < 1e-3


def test_a_sample_that_is_too_long_on_one_rank_raises_on_all(ranks):
    assert ranks[0]["too_long"] == ranks[1]["too_long"] == "trajectory 0 takes 8 tokens, and max_tokens is 4"


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timeout=timedelta(seconds=120), world_size=2, rank=rank)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(scenarios(folder)))
    dist.barrier()
    dist.destroy_process_group()

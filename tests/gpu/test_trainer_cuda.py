"""A tree's attention and a head's logprobs against plain torch, on the CPU and on a GPU's kernels."""

import pytest
import torch

from rollout.models import tree_attention
from rollout.models.logprobs import LogitTransform, Targets, linear_logprobs
from rollout.models.prefixes import PrefixTree

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = [
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])]),
    pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16]),
]


def assert_same_with_gradients(ours, theirs, inputs, dtype):
    weights = torch.randn_like(theirs)
    results = [(each, *torch.autograd.grad((each * weights).sum(), inputs)) for each in (ours, theirs)]
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).norm() < (1e-4 if dtype == torch.float32 else 2e-2) * wanted.norm()


@pytest.mark.parametrize("window", [None, 300])
def test_a_trees_attention_is_that_of_each_path(device, dtype, window):
    torch.manual_seed(0)
    tree = PrefixTree([700, 1301, 650, 9, 700], [0, 600, 649, 0, 700], [0, 0, 1, 0, 0])
    inputs = [
        torch.randn(1, heads, tree.tokens, 64, device=device, requires_grad=True) for heads in (4, 2, 2)
    ]
    visible = torch.zeros(tree.tokens, tree.tokens, dtype=torch.bool, device=device)
    for path in torch.from_numpy(tree.places).to(device).split(tree.lengths):
        seen = torch.ones(len(path), len(path), dtype=torch.bool, device=device).tril()
        visible[path[:, None], path] = seen if window is None else seen.triu(1 - window)
    query, key, value = (each.repeat_interleave(4 // each.shape[1], 1) for each in inputs)
    wanted = (query @ key.mT / 8).masked_fill(~visible, -torch.inf).softmax(-1) @ value
    with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
        found, _ = tree_attention._attention(
            torch.nn.Module(), *inputs, tree_attention.TreeMask(tree, window)
        )
    assert_same_with_gradients(found.float(), wanted.transpose(1, 2), inputs, dtype)


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, 3.0)])
def test_a_heads_logprobs_are_those_of_its_logits(device, dtype, transform):
    torch.manual_seed(0)
    inputs = [(torch.randn(rows, 32, device=device) / 2).requires_grad_() for rows in (300, 9000)]
    targets = Targets(torch.randint(9000, (300,), device=device), torch.rand(300, device=device) + 0.5)
    scores = transform(inputs[0] @ inputs[1].T) / targets.temperatures[:, None]
    with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
        found = linear_logprobs(*inputs, None, targets, transform)
    wanted = scores.log_softmax(1).gather(1, targets.ids[:, None])[:, 0]
    assert_same_with_gradients(found, wanted, inputs, dtype)

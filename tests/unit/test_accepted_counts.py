"""The guard on accepted counts, against a model of how vLLM moves a request's states between blocks."""

import random

import numpy as np
import pytest

from scheduler_ext.ledger.accepted_counts import AcceptedCounts
from scheduler_ext.ledger.steps import Inputs, Ledger


def steps(rng, block):
    """Each step's first position, tokens fed, tokens sampled, and the counts before and after vLLM's move."""
    first, fed, count, column = 0, rng.randint(1, 20), 1, -1
    for number in range(40):
        sampled, new_column = rng.randint(1, fed) if number else 1, (first + fed - 1) // (block or 1)
        yield first, fed, sampled, [count, 1 if block and column not in (-1, new_column) else count]
        computed, count, column = first + (sampled if number else fed), sampled, new_column
        edge = block and computed // block * block
        if block and edge >= computed - sampled + 1 and edge // block - 1 == column:
            count = 1
        first, fed = computed, rng.randint(1, 4)


@pytest.mark.parametrize("block", [None, 8])
@pytest.mark.parametrize("seed", range(20))
def test_exactly_the_wrong_count_is_found(seed, block):
    rng, guard, found = random.Random(seed), AcceptedCounts(block), []
    wrong_at, which = rng.randrange(40), rng.randrange(2)
    for number, (first, fed, sampled, counts) in enumerate(steps(rng, block)):
        if number == wrong_at:
            counts[which] = rng.choice([other for other in range(1, 5) if other != counts[which]])
        inputs = Inputs(
            0, np.zeros(fed, int), first + np.arange(fed), np.array([0, fed]), np.array([counts]).T
        )
        found += [number for _ in guard.check(Ledger().begin(["a"], [[0] * sampled]), inputs, ())]
    assert found == [wrong_at]

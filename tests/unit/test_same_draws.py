"""The comparison of seeded runs that the integration tests rely on, at a tie that a real engine decided both ways."""

from dataclasses import replace

import pytest

from rollout import Sampling
from rollout.common.seeded_noise import CPU
from rollout.sampling import sample_seed
from tests import tiny
from tests.rig import assert_same_draws, prompts
from tests.step_sampler import teacher_forced

MODEL = tiny.make_model(1189)
START = [124, 115, 148, 44, 94, 132]  # next, ids 55 and 60 finish their race 2e-7 nats apart


def sample(*rest):
    tokens = [*START, *rest]
    made = teacher_forced(MODEL, prompts(4)[3], [(tokens, [])], Sampling(max_tokens=len(tokens)))
    return replace(made, seed=sample_seed(7, 3, 0), sampler=CPU)


def test_runs_may_part_at_a_tie():
    assert_same_draws([sample(60, 218, 309, 87, 14)], [sample(55, 218, 309, 87, 15)], {0: MODEL})


@pytest.mark.parametrize("rest", [(56,), (55, 218, 309, 87, 14), (60, 218, 309, 87, 15), (55, 218)])
def test_and_nowhere_else(rest):
    with pytest.raises(AssertionError):
        assert_same_draws([sample(*rest)], [sample(55, 218, 309, 87, 15)], {0: MODEL})

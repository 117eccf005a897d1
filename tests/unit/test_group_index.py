"""The index of a stream's groups, against reading them all."""

import random

import pytest

from rollout.client.group_index import GroupIndex


@pytest.mark.parametrize("seed", range(5))
def test_it_answers_as_a_search_of_every_group_would(seed):
    rng, index, groups = random.Random(seed), GroupIndex(), {}
    for _ in range(1000):
        position, born = rng.randrange(12), rng.randrange(4)
        if rng.random() < 0.3:
            index.remove(position)
            groups.pop(position, None)
        else:
            groups[position] = born, rng.random() < 0.5
            index.put(position, *groups[position])
        ready = [(at, position) for position, (at, is_ready) in groups.items() if is_ready]
        older = [at for at, is_ready in groups.values() if not is_ready and at < born]
        assert (index.ready, index.oldest_ready()) == (len(ready), min(ready, default=None))
        assert sorted(index.running(born.__gt__)) == sorted(older)

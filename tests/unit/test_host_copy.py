"""The compiled copy that loads a CPU engine's weights."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.sync import host_kernels


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40), st.integers(0, 200)), max_size=3))
def test_it_writes_its_targets_and_nothing_beside_them_at_any_alignment(pieces):
    source, memory = torch.arange(1, 241).short(), torch.zeros(3, 250, dtype=torch.int16)
    expected, sources, targets = memory.clone(), [], []
    for row, (start, place, count) in enumerate(pieces):
        sources.append(source[start : start + count])
        targets.append(memory[row, place : place + count])
        expected[row, place : place + count] = sources[-1]
    host_kernels.copy(sources, targets)
    assert torch.equal(memory, expected)

"""`GrammarGuard`, around a grammar that wants 0, 1, 2, 3 and then ends."""

import threading

import numpy as np
import pytest

from scheduler_ext.grammar.budget import Budget, Budgets
from scheduler_ext.grammar.guard import GrammarGuard
from scheduler_ext.grammar.masks import MaskComputer


class Counting:
    def __init__(self):
        self.reset()

    def reset(self):
        self.num_processed_tokens, self.ended = 0, False

    def validate_tokens(self, tokens):
        wanted = range(self.num_processed_tokens, 4)
        good = 0
        while good < min(len(tokens), len(wanted)) and tokens[good] == wanted[good]:
            good += 1
        return tokens[:good]

    def accept_tokens(self, request_id, tokens):
        if self.ended or self.validate_tokens(tokens) != tokens:
            return False
        self.num_processed_tokens += len(tokens)
        self.ended = self.num_processed_tokens == 4
        return True

    def rollback(self, count):
        self.num_processed_tokens -= count
        self.ended = False

    def is_terminated(self):
        return self.ended

    def fill_bitmask(self, bitmask, index):
        raise MemoryError("too\nlarge")


class StaysEnded(Counting):
    def rollback(self, count):
        self.num_processed_tokens -= count


class RollsBackTooLittle(Counting):
    def rollback(self, count):
        super().rollback(count - 1)


class CannotReset(StaysEnded):
    def reset(self):
        self.__dict__ = {"num_processed_tokens": 0, "ended": False} | self.__dict__


def guarded(grammar, on_repair=print, budget=None):
    return GrammarGuard(grammar, "a", on_repair, budget or Budget(60), np.zeros((4, 3), np.int32))


def after_drafts_that_end_it(grammar):
    repairs = []
    guard = guarded(grammar, lambda *repair: repairs.append(repair))
    assert guard.accept_tokens("a", [0, 1])
    guard.begin_trial()
    assert not guard.accept_tokens("a", [9]), "a draft may break the grammar"
    assert guard.accept_tokens("a", [2, 3]) and guard.is_terminated()
    guard.rollback(2)
    guard.end_trial()
    return guard, len(repairs)


@pytest.mark.parametrize(("kind", "expected"), [(Counting, 0), (StaysEnded, 1), (RollsBackTooLittle, 1)])
def test_drafts_leave_no_trace(kind, expected):
    guard, repairs = after_drafts_that_end_it(kind())
    assert repairs == expected and not guard.is_terminated()
    assert guard.accept_tokens("a", [2]) and guard.error is None


def test_a_grammar_that_cannot_be_restored_refuses_the_next_commit():
    guard, repairs = after_drafts_that_end_it(CannotReset())
    assert repairs == 0 and "could not be restored" in guard.error
    assert not guard.accept_tokens("a", [2, 3]) and guard.refused == 2


def test_only_the_refused_part_of_a_frame_is_withheld():
    guard = guarded(Counting())
    assert not guard.accept_tokens("a", [0, 1, 7, 2])
    assert guard.refused == 2 and guard.error == "the grammar refused token id 7"


def test_an_exception_becomes_an_error_and_leaves_a_mask_that_can_be_sampled():
    guard, bitmask = guarded(Counting()), np.zeros((2, 3), np.int32)
    guard.fill_bitmask(bitmask, 1)
    assert bitmask.tolist() == [[0, 0, 0], [-1, -1, -1]]
    assert guard.error == "the grammar failed: MemoryError: too large"
    assert not guard.accept_tokens("a", [0]) and guard.refused == 1


class Masking(Counting):
    calls = 0

    def fill_bitmask(self, bitmask, index):
        self.calls += 1
        bitmask[index] = 1 << self.num_processed_tokens


@pytest.mark.parametrize("drafts", [[], [1, 2], [1, 9, 3], [1, -1, -1], [1, 2, 3]])
def test_masks_computed_ahead_are_those_of_each_draft_position(drafts):
    grammar, bitmask = Masking(), np.zeros((4, 3), np.int32)
    guard = guarded(grammar)
    assert guard.accept_tokens("a", [0])
    MaskComputer(60).compute([(guard, drafts)])
    calls, accepted = grammar.calls, 0
    guard.begin_trial()
    for draft in [*drafts, -1]:  # as vLLM walks them
        if not guard.is_terminated():
            guard.fill_bitmask(bitmask, accepted)
            assert bitmask[accepted, 0] == 2 << accepted
        if draft < 0 or not guard.accept_tokens("a", [draft]):
            break
        accepted += 1
    guard.rollback(accepted)
    guard.end_trial()
    assert grammar.calls == calls and guard.error is None
    assert guard.accept_tokens("a", [1])
    guard.fill_bitmask(bitmask, 0)
    assert bitmask[0, 0] == 4, "the last step's mask was used again"


def test_a_mask_that_hangs_fails_its_constraints_requests_and_no_other():
    class Hanging(Masking):
        def fill_bitmask(self, bitmask, index):
            release.wait()
            bitmask[index] = 0

    release, shared, bitmask = threading.Event(), Budget(60), np.zeros((3, 3), np.int32)
    guards = [guarded(Hanging(), budget=shared), guarded(Hanging(), budget=shared), guarded(Masking())]
    try:
        MaskComputer(0.5).compute([(guard, []) for guard in guards])
    finally:
        release.set()
    for index, guard in enumerate(guards):
        guard.fill_bitmask(bitmask, index)
    assert bitmask[:, 0].tolist() == [-1, -1, 1]
    assert [guard.accept_tokens("a", [0]) for guard in guards] == [False, False, True]
    assert all("too slow" in guard.error and guard.out_of_time for guard in guards[:2])


@pytest.mark.parametrize(
    ("costs", "spent"),
    [([1] * 999, False), ([15, *[0] * 20] * 9, False), ([2] * 21, True), ([0] * 999 + [22], True)],
)
def test_a_budget_allows_slow_tokens_among_quick_ones_and_saves_nothing_up(costs, spent):
    budget = Budget(1)
    for cost in costs:
        budget.charge(cost)
    assert budget.spent == spent


def test_only_a_spent_budget_outlives_its_requests():
    budgets = Budgets(1)
    budgets.of("forgotten").spent = True
    budgets.ban(banned := budgets.of("banned"))
    banned.spent = True
    del banned
    assert (budgets.of("forgotten").spent, budgets.of("banned").spent) == (False, True)


@pytest.mark.parametrize("distinct", [1, 64])
@pytest.mark.parametrize(("cost", "threads", "spent"), [(0.8, 1, True), (0.8, 8, False), (0.1, 1, False)])
def test_samples_that_are_each_within_budget_may_not_stall_the_steps_together(distinct, cost, threads, spent):
    budgets = Budgets(1)
    crowd, quick = [budgets.of(i % distinct) for i in range(64)], budgets.of("quick")
    for step in range(30):
        budgets.step.begin(65, threads)
        for budget in crowd:
            budget.charge(0 if budget.spent else cost)
        quick.charge(0.001)
        assert step or not any(budget.spent for budget in crowd), "one slow step is allowed"
    assert not quick.spent and any(budget.spent for budget in crowd) == spent
    assert sum(cost for budget in crowd if not budget.spent) / threads <= 10.5

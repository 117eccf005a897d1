"""`GrammarGuard`, around a grammar that wants 0, 1, 2, 3 and then ends."""

import numpy as np
import pytest

from scheduler_ext.grammar import GrammarGuard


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


def after_drafts_that_end_it(grammar):
    repairs = []
    guard = GrammarGuard(grammar, "a", lambda *repair: repairs.append(repair))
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
    guard = GrammarGuard(Counting(), "a", print)
    assert not guard.accept_tokens("a", [0, 1, 7, 2])
    assert guard.refused == 2 and guard.error == "the grammar refused token id 7"


def test_an_exception_becomes_an_error_and_leaves_a_mask_that_can_be_sampled():
    guard, bitmask = GrammarGuard(Counting(), "a", print), np.zeros((2, 3), np.int32)
    guard.fill_bitmask(bitmask, 1)
    assert bitmask.tolist() == [[0, 0, 0], [-1, -1, -1]]
    assert guard.error == "the grammar failed: MemoryError: too large"
    assert not guard.accept_tokens("a", [0]) and guard.refused == 1

"""A run against a control run: token by token, and in the shape of the whole."""

import math
from dataclasses import replace

import pytest

from rollout.alignment import audit, compare, fleet_signs, replay_tails, tail_of
from rollout.errors import InputError
from rollout.sampling import Sampling
from rollout.types import Resume, Trajectory
from tests.plant import corrupt
from tests.unit.test_alignment_support import found, generate, model, prompts

RUN = Trajectory(
    [1],
    list(range(10, 22)),
    [-1 - i / 7 for i in range(12)],
    [0] * 12,
    sampling=Sampling(temperature=0),
    resumes=[Resume(4, "pause", True)],
)


def test_equal_runs_pass_and_empty_ones_do_not():
    report = compare([RUN], [RUN])
    assert (report.ok, report.checked_tokens) == (True, 12)
    assert compare([], []).verdict == "inconclusive"


@pytest.mark.parametrize("index", [4, 11])
@pytest.mark.parametrize(
    ("fault", "kind"), [("dropped", "lost"), ("doubled", "doubled"), ("shifted_logprob", "diverged")]
)
def test_a_difference_is_diagnosed_by_its_shift(fault, kind, index):
    (finding,) = compare([corrupt(RUN, fault, index)], [RUN]).findings
    assert (finding.index, finding.kind, finding.level) == (index, kind, "replay")
    assert finding.resume_distance == index - 4


def test_a_greedy_near_tie_is_allowed_and_nothing_else():
    def parted(logprob, base=RUN):
        ids, logprobs = [*base.token_ids[:4], *range(50, 58)], [*base.logprobs[:4], logprob, *[-3.0] * 7]
        return compare([replace(base, token_ids=ids, logprobs=logprobs)], [base])

    report = parted(RUN.logprobs[4] + 1e-5)
    assert (report.ok, report.unchecked) == (True, {"the runs part at a greedy near-tie": 8})
    assert found(parted(RUN.logprobs[4] + 0.1)) == [(0, 4, "diverged")]
    confident = replace(RUN, logprobs=[math.log(0.9)] * 12)  # two tokens cannot both have 90%
    assert found(parted(math.log(0.9), confident)) == [(0, 4, "diverged")]
    assert found(compare([corrupt(RUN, "replaced", 4, token=99)], [RUN])) == [(0, 4, "diverged")]


def test_an_aborted_sample_is_compared_as_far_as_it_goes():
    assert compare([replace(corrupt(RUN, "dropped", 11), finish_reason="aborted")], [RUN]).ok


def test_runs_must_pair_up():
    with pytest.raises(InputError, match="control run of 2"):
        compare([RUN], [RUN, RUN])
    with pytest.raises(InputError, match="different prompts"):
        compare([RUN], [replace(RUN, prompt_ids=[2])])


def test_tails_are_replayed_on_the_new_weights():
    models = {0: model(0), 1: model(1)}
    samples = generate(models, [0] * 4 + [1] * 8, prompts(2), temperature=0)
    tail = tail_of(samples[0])
    assert (tail.start, tail.version, tail.sampling.max_tokens) == (4, 1, 8)
    assert tail.prompt_ids == samples[0].prompt_ids + samples[0].token_ids[:4]

    def service(version):
        return lambda batch, samplings: generate(
            models, [version] * samplings[0].max_tokens, batch, temperature=0
        )

    unreplayable = [RUN, replace(samples[0], stale_kv=True), replace(samples[0], sampling=Sampling())]
    report = replay_tails(samples + unreplayable, service(1))
    assert (report.ok, report.checked_tokens, list(report.unchecked.values())) == (True, 16, [12] * 3)
    assert found(replay_tails([samples[0], corrupt(samples[1], "dropped", 4)], service(1))) == [
        (1, 4, "lost")
    ]
    assert replay_tails(samples, service(0)).verdict == "inconclusive"


def test_signs_are_flagged_only_beyond_chance():
    def run(short, total):
        lengths = [40] * short + [256] * (total - short)
        return [Trajectory([1], [5] * n, [-1.0] * n, [0] * n) for n in lengths]

    signs = {sign.name: sign for sign in fleet_signs(run(1, 12), run(9, 12))}
    assert signs["under 64"].p_value == pytest.approx(0.002759, rel=1e-3)  # the textbook table
    assert [signs[f"under {n}"].count for n in (32, 64, 128, 256)] == [0, 1, 1, 1]
    assert not any(sign.flagged for sign in signs.values())
    flagged = [sign.name for sign in fleet_signs(run(20, 200), run(0, 200)) if sign.flagged]
    assert flagged == ["under 64", "under 128", "under 256"]

    samples = generate({0: model(0)}, [0] * 3, prompts(20))
    assert audit(samples, {0: model(0)}, control=samples).ok
    report = audit(samples, {0: model(0)}, control=run(0, 20))
    assert (report.verdict, report.findings) == ("fail", [])
    assert "under 32: 20 of 20, against 0 of 20" in report.summary()

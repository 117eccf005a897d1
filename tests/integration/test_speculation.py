"""The suffix drafter and a draft count by batch size, through the service."""

import pytest

from rollout import Sampling
from scheduler_ext import core_calls
from tests import tiny
from tests.hybrids import make_hybrid, rounding, save_hybrid
from tests.rig import Rig, prompts
from tests.waiting import until

pytestmark = [pytest.mark.usefixtures("ray_cluster"), pytest.mark.slow]
SETTINGS = {
    "name": "speculation",
    "max_model_len": 128,
    "engine_args": {"max_num_seqs": 4},
    "sync": {"timeout_s": 120},
    "recovery": {"stall_timeout_s": 180, "client_timeout_s": 60},
}
BY_BATCH_SIZE = {"num_speculative_tokens_per_batch_size": [[1, 1, 3], [2, 2, 1], [3, 4, 0]]}
SUFFIX = {"method": "suffix", "suffix_decoding_max_tree_depth": 4}
FEW = dict.fromkeys((40, 41), 30)  # so that the output repeats itself


def sampling(length, **options):
    return Sampling(max_tokens=length, logit_bias=FEW, ignore_eos=True, seed=1, **options)


def cross_a_sync_and_a_preemption(rig, model):
    """Requests of unequal lengths, so that the batch shrinks through every range."""
    job = rig.hold(prompts(3, 26), [sampling(length) for length in (12, 20, 32)], tokens=2)
    rig.sync(model)
    earlier = rig.total("preemptions")
    rig.drill(core_calls.rollout_preempt, 2)
    rig.client.resume()
    samples = job.result()
    assert rig.total("preemptions") > earlier
    assert all(set(each.versions) == {0, 1} for each in samples)
    assert_exact(rig, samples)


def assert_exact(rig, samples):
    report = rig.assert_sound(samples)
    assert report.max_error < rounding(rig.config.model)
    assert report.checked_tokens == sum(len(each.token_ids) for each in samples)
    assert rig.total("ledger_findings") == rig.total("repairs") == 0


@pytest.mark.parametrize("stages", [1, 2])
def test_suffix_drafts_by_batch_size_pass_the_audit(tiny_folder, stages):
    with Rig(tiny_folder, speculative=SUFFIX | BY_BATCH_SIZE, pipeline_parallel=stages, **SETTINGS) as rig:
        cross_a_sync_and_a_preemption(rig, tiny.make_model(1))
        assert 0 < rig.total("drafts_accepted") < rig.total("drafts_proposed")


@pytest.mark.parametrize("drafter", [SUFFIX, {"method": "mtp"}], ids=["suffix", "mtp"])
def test_a_hybrid_model_keeps_its_state_when_the_count_changes(tmp_path, drafter):
    with Rig(save_hybrid(tmp_path), speculative=drafter | BY_BATCH_SIZE, **SETTINGS) as rig:
        cross_a_sync_and_a_preemption(rig, make_hybrid(1))
        # The hard case: a step with no drafts has to go on from the state after several that were accepted.
        greedy = Sampling(max_tokens=24, temperature=0, ignore_eos=True)
        rig.client.generate(prompts(1, 4), greedy)  # suffix then drafts the same response without a miss
        first = rig.hold(prompts(1, 4), greedy, tokens=2)
        others = rig.client.submit(prompts(2, 6), sampling(4))
        until(lambda: rig.active() == 3)
        rig.client.resume()
        assert_exact(rig, [*first.result(), *others.result()])
        assert 0 < rig.total("drafts_accepted") < rig.total("drafts_proposed")

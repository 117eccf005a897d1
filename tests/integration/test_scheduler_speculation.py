"""The guards under speculation, on vLLM's GPU model runner. Its interpreter is slow, so runs are short."""

from itertools import pairwise
from unittest import mock

import pytest
import torch

from tests.scheduler_rig import RemoteRig, first_misaligned, prompts, regex_matcher
from tests.tiny import EOS, make_model, make_tokenizer, save_model
from tests.tiny_drafts import save_draft_model, save_eagle_head

DRAFTS = 2
REGEX = "[ -~]{15}"  # about a third of the vocabulary, so some drafts fit it and some break it
# These end just short of a block, so that they soon need another one each, which the cache lacks.
PROMPTS = [prompt + make_tokenizer().encode("abababab")[1:] for prompt in prompts(3, length=18)]
KV_BLOCKS = 6
GREEDY = {"temperature": 0, "max_tokens": 18}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def process():
    remote = RemoteRig("triton")
    yield remote
    remote.close()


@pytest.fixture(scope="module")
def plain():
    """Greedy decoding with transformers and xgrammar alone: with the grammar, with it, and without."""
    return [greedy(prompt, regex) for prompt, regex in zip(PROMPTS, (REGEX, REGEX, None), strict=True)]


def greedy(prompt, regex):
    model, ids, matcher = make_model(), list(prompt), regex and regex_matcher(regex)
    while len(ids) < len(prompt) + GREEDY["max_tokens"] and not (regex and ids[-1] == EOS):
        with torch.no_grad():
            ranking = model(torch.tensor([ids])).logits[0, -1].argsort(descending=True).tolist()
        ids.append(next(token for token in ranking if not regex or matcher.accept_token(token)))
    return ids[len(prompt) :]


def speculative_config(method, folder):
    config = {"method": method, "num_speculative_tokens": DRAFTS}
    if method == "ngram":
        return config | {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    if method == "suffix":
        return config | {"suffix_decoding_max_tree_depth": 4}
    return config | {"model": (save_eagle_head if method == "eagle" else save_draft_model)(folder)}


@pytest.fixture(scope="class")
def engine(request, process, target, tmp_path_factory):
    drafter = speculative_config(request.cls.method, tmp_path_factory.mktemp("drafter"))
    process.start(
        target,
        speculative_config=drafter | {"num_speculative_tokens_per_batch_size": request.cls.ranges},
        async_scheduling=request.cls.async_scheduling,
        num_gpu_blocks_override=KV_BLOCKS,
        max_model_len=64,
        max_num_seqs=4,
        max_num_batched_tokens=128,
    )
    return process


def add_all(rig):
    return rig.add(PROMPTS[:2], regex=REGEX, **GREEDY) + rig.add(PROMPTS[2:], **GREEDY)


def drafts_by_step(rig, ids):
    """Runs requests to their end. Returns, for each step, how many drafts each of its requests was given."""
    scheduler, steps = rig.core.scheduler, []
    schedule = scheduler.schedule

    def watched(*args, **kwargs):
        step = schedule(*args, **kwargs)
        drafts = step.scheduled_spec_decode_tokens
        steps.append({each: len(drafts.get(each, ())) for each in step.num_scheduled_tokens})
        return step

    with mock.patch.object(scheduler, "schedule", watched):
        rig.run(ids)
    return [step for step in steps if step]


class Speculation:
    async_scheduling = True
    ranges = None

    @pytest.fixture
    def rig(self, engine):
        yield engine
        engine.call("rollout_arm", None)

    def test_greedy_output_survives_drafts_grammar_preemption_and_pauses(self, rig, plain):
        with rig.counting() as growth:
            earlier = rig.call("rollout_stats")["preemptions"]
            ids = add_all(rig)
            rig.run(ids[:1], until=2)
            rig.swap(clear_cache=False)
            rig.run(ids[:1], until=9)
            pressure = rig.call("rollout_stats")["preemptions"]
            rig.swap(clear_cache=True)
            rig.call("rollout_preempt", 2)
            samples = rig.run(ids)
        assert [sample.tokens for sample in samples] == plain
        assert all(sample.whole for sample in samples)
        assert pressure > earlier, "KV pressure must have preempted a request"
        assert 0 < growth["drafts_accepted"] < growth["drafts_proposed"]
        assert growth["frames_in_flight_at_preemption"] >= growth["frames_discarded"] > 0
        assert growth["repairs"] == growth["ledger_findings"] == 0

    def check_processed_logprobs(self, rig):
        for options in ({"temperature": 0.7, "top_k": 5}, {"temperature": 0.3, "regex": REGEX}):
            with rig.counting() as growth:
                samples = rig.generate(PROMPTS[:2], max_tokens=10, **options)
            assert 0 < growth["drafts_accepted"] < growth["drafts_proposed"]
            assert [first_misaligned(sample, **options) for sample in samples] == [None, None]

    def check_repair(self, rig, plain, fault):
        with rig.counting() as growth:
            ids = rig.add(PROMPTS[:2], regex=REGEX, temperature=0, max_tokens=10)
            rig.call("rollout_arm", fault)
            rig.run(ids, until=2)
            if fault == "stale-drafts":
                rig.swap(clear_cache=True)
            elif fault == "stale-count-overwrite":
                rig.call("rollout_preempt", 2)
            samples = rig.run(ids)
        assert growth["faults_fired"] == growth["repairs"] == 1 and growth["ledger_findings"] == 0
        assert [sample.tokens for sample in samples] == [tokens[:10] for tokens in plain[:2]]
        assert all(sample.whole for sample in samples)


class TestEagle(Speculation):
    method = "eagle"

    def test_processed_logprobs_stay_right(self, rig):
        self.check_processed_logprobs(rig)

    def test_drafts_that_outlive_a_preemption_are_removed(self, rig, plain):
        self.check_repair(rig, plain, "stale-drafts")

    @pytest.mark.slow
    def test_an_overwritten_count_of_draft_frames_is_repaired(self, rig, plain):
        self.check_repair(rig, plain, "stale-count-overwrite")

    @pytest.mark.slow
    @pytest.mark.parametrize("fault", ["first-token-drop", "accepted-count-race"])
    def test_rescoring_catches_a_fault(self, rig, fault):
        ids = rig.add([prompt[:6] for prompt in PROMPTS[:2]], max_tokens=30)
        rig.run(ids, until=2)
        rig.call("rollout_arm", fault)
        if fault == "first-token-drop":
            rig.swap(clear_cache=True)
        victim, other = rig.run(ids, until=14)
        rig.call("rollout_finish", ids)
        at = rig.call("rollout_victims")[ids[0]]
        if fault == "first-token-drop":
            assert victim.receipt["index"] == first_misaligned(victim) == at
        else:
            assert at < first_misaligned(victim) <= at + 1 + DRAFTS
        assert first_misaligned(other) is None


class TestNgram(Speculation):
    method = "ngram"

    def test_a_grammar_that_a_draft_has_ended_is_repaired(self, rig):
        digits = make_tokenizer().encode("01234")[1:]
        options = {"regex": "[0-4]+", "logit_bias": {EOS: -100}, "temperature": 0, "max_tokens": 8}
        rig.call("rollout_arm", "grammar-rollback")
        with rig.counting() as growth:
            rig.generate([digits * 2], **options)
        assert growth["drafts_proposed"] > growth["faults_fired"] == 0, "no draft is EOS here"
        with rig.counting() as growth:
            (sample,) = rig.generate([[token for digit in digits for token in (digit, EOS)]], **options)
        assert growth["faults_fired"] == growth["repairs"] == 1
        assert sample.whole and len(sample.tokens) == 8 and set(sample.tokens) <= set(digits)


class TestDraftModel(Speculation):
    method = "draft_model"

    @pytest.mark.slow
    def test_processed_logprobs_stay_right(self, rig):
        self.check_processed_logprobs(rig)


@pytest.mark.slow
class TestEagleWithAsyncOff(Speculation):
    method = "eagle"
    async_scheduling = False

    def test_drafts_that_outlive_a_preemption_are_removed(self, rig, plain):
        self.check_repair(rig, plain, "stale-drafts")


class TestSuffix(Speculation):
    method = "suffix"

    def test_it_drafts_from_finished_responses_even_after_a_sync(self, rig):
        def accepted():
            with rig.counting() as growth:
                (sample,) = rig.generate(prompts(1, seed=5), temperature=0, max_tokens=13)
            assert sample.whole and first_misaligned(sample) is None
            return growth["drafts_accepted"]

        first = accepted()
        rig.swap(clear_cache=True)
        assert first < accepted() == 8  # all but the first token, and the last of each step

    def test_drafts_from_an_earlier_response_leave_the_logprobs_right(self, rig):
        options = {"temperature": 0.3, "top_k": 3}
        rig.generate(prompts(1, seed=6), temperature=0, max_tokens=10)
        with rig.counting() as growth:
            samples = rig.generate(prompts(1, seed=6) * 3, max_tokens=10, **options)
        assert 0 < growth["drafts_accepted"] < growth["drafts_proposed"]
        assert [first_misaligned(sample, **options) for sample in samples] == [None] * 3


class CountByBatchSize(Speculation):
    ranges = [(1, 1, 2), (2, 2, 1), (3, 4, 0)]  # noqa: RUF012 - vLLM takes only a list

    def test_the_count_follows_the_batch(self, rig):
        """The first request has no grammar, since with async off vLLM drops the drafts that would break one."""
        free, constrained = {"temperature": 0.3}, {"temperature": 0.3, "regex": REGEX}
        short = prompts(3, length=4)
        with rig.counting() as growth:
            ids = rig.add(short[:1], max_tokens=27, **free)
            rig.run(ids, until=2)
            ids += rig.add(short[1:2], max_tokens=7, **constrained)
            ids += rig.add(short[2:], max_tokens=3, **constrained)
            steps = rig.apply(drafts_by_step, ids)
        # A step verifies the drafts of the step before it.
        counts = {(len(before), step[ids[0]]) for before, step in pairwise(steps) if ids[0] in step}
        assert counts == {(1, 2), (2, 1), (3, 0)}
        assert growth["repairs"] == growth["ledger_findings"] == 0
        for sample, options in zip(rig.run(ids), (free, constrained, constrained), strict=True):
            assert sample.whole and first_misaligned(sample, **options) is None


class TestSuffixByBatchSize(CountByBatchSize):
    method = "suffix"


@pytest.mark.slow
class TestEagleByBatchSize(CountByBatchSize):
    method = "eagle"


@pytest.mark.slow
class TestDraftModelByBatchSizeWithAsyncOff(CountByBatchSize):
    method = "draft_model"
    async_scheduling = False

"""The ledger, the notes, the KV rule and the faults that need no speculation, on a real engine core."""

import re

import pytest

from scheduler_ext.protocol import RESUMED_TOKENS, unpack_tokens
from tests import scheduler_probes as probes
from tests.scheduler_rig import RemoteRig, first_misaligned, logprob_errors, prompts
from tests.tiny import EOS, make_tokenizer, save_model

PROMPTS = prompts(4)
LENGTH = 40
KV_BLOCKS = 24


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [save_model(tmp_path_factory.mktemp(f"tiny{seed}"), seed) for seed in (0, 1)]


@pytest.fixture(scope="module")
def process():
    remote = RemoteRig("torch")
    yield remote
    remote.close()


@pytest.fixture(scope="class")
def engine(request, process, folders):
    process.start(folders[0], num_gpu_blocks_override=KV_BLOCKS, **request.cls.options)
    return process


@pytest.fixture(scope="class")
def plain(engine):
    return tokens(engine.generate(PROMPTS, max_tokens=LENGTH))


def tokens(samples):
    return [sample.tokens for sample in samples]


def nothing_reported(growth):
    return growth["repairs"] == growth["ledger_findings"] == growth["faults_fired"] == 0


class Engine:
    """The tests that hold for every scheduler. Each subclass has an engine of its own."""

    @pytest.fixture
    def rig(self, engine, plain, folders):
        yield engine
        if self.options.get("drills", True):
            engine.call("rollout_arm", None)
        engine.swap(folder=folders[0], version=0)
        assert engine.apply(probes.leftovers) == {}

    @pytest.mark.parametrize("clear_cache", [True, False])
    @pytest.mark.parametrize("position", [1, LENGTH // 2, LENGTH - 2, LENGTH - 1])
    def test_a_pause_changes_no_output(self, rig, plain, position, clear_cache):
        with rig.counting() as growth:
            ids = rig.add(PROMPTS, max_tokens=LENGTH)
            rig.run(ids, until=position)
            lengths = rig.swap(clear_cache)
            samples = rig.run(ids)
        assert tokens(samples) == plain
        assert nothing_reported(growth)
        for request_id, sample in zip(ids, samples, strict=True):
            at = lengths[request_id]
            assert sample.whole and sample.finish == "length" and not sample.stale_from
            assert sample.resumes == ([(at, "pause", clear_cache)] if at < LENGTH else [])

    def test_kv_pressure_changes_no_output(self, rig):
        crowd = prompts(16, length=28)
        alone = [*rig.generate(crowd[:8], max_tokens=30), *rig.generate(crowd[8:], seed=8, max_tokens=30)]
        with rig.counting() as growth:
            samples = rig.generate(crowd, max_tokens=30)
        assert tokens(samples) == tokens(alone) and all(sample.whole for sample in samples)
        resumes = [resume for sample in samples for resume in sample.resumes]
        assert len(resumes) == growth["preemptions"] > 0
        assert {resume[1:] for resume in resumes} == {("preemption", True)}
        assert (growth["frames_in_flight_at_preemption"] > 0) == self.options.get("async_scheduling", True)
        assert growth["frames_discarded"] == 0 and nothing_reported(growth)

    def test_a_stop_token_ends_the_request_whole(self, rig, plain):
        stop = plain[0][9]
        [sample] = rig.generate(PROMPTS[:1], max_tokens=LENGTH, stop_token_ids=[stop])
        assert sample.whole and sample.finish == "stop"
        assert sample.tokens == plain[0][: plain[0].index(stop) + 1]

    @pytest.mark.parametrize("paused", [False, True])
    def test_finish_gives_a_receipt_for_each_live_request(self, rig, plain, paused):
        ids = rig.add(PROMPTS, max_tokens=LENGTH)
        rig.run(ids, until=5)
        if paused:
            rig.pause(True)
        queued = rig.add(PROMPTS[:1], max_tokens=LENGTH)
        rig.call("rollout_finish", [ids[0], *queued, "unknown"])
        rig.call("rollout_finish", [ids[0]])
        cut, unstarted = rig.run([ids[0], *queued], until=0)
        assert cut.whole and cut.finish == "abort" and cut.tokens == plain[0][: len(cut.tokens)] != []
        assert unstarted.whole and unstarted.finish == "abort" and unstarted.tokens == []
        rig.call("resume_scheduler")
        assert tokens(rig.run(ids[1:])) == plain[1:]

    def test_a_token_that_the_scheduler_alters_fails_its_request_at_once(self, rig, plain):
        with rig.counting() as growth:
            ids = rig.add(PROMPTS, max_tokens=LENGTH)
            rig.apply(probes.alter_token, ids[1], 6)
            samples = rig.run(ids)
        victim = samples.pop(1)
        assert victim.finish == "error" and len(victim.tokens) == 7
        assert victim.receipt["index"] == 6 and "token 6 differs" in victim.receipt["error"]
        assert tokens(samples) == [plain[0], *plain[2:]] and growth["ledger_findings"] == 1


class TestAsync(Engine):
    options = {}  # noqa: RUF012

    def test_vllm_still_has_the_private_names_that_we_use(self, engine):
        assert engine.apply(probes.moved_names) == [], "a vLLM upgrade moved these; scheduler_ext must follow"

    # The KV rule

    def test_only_running_requests_keep_older_kv(self, rig, folders):
        [prompt] = prompts(1, length=70)
        [kept] = rig.add([prompt], max_tokens=60)
        rig.run([kept], until=4)
        rig.pause(False)
        [queued] = rig.add([prompt], max_tokens=4)
        at = rig.swap(False, folders[1], 1)[kept]
        [waited] = rig.run([queued])
        [stale] = rig.run([kept])
        assert stale.stale_from == [at] and stale.versions == [0] * at + [1] * (60 - at)
        assert max(logprob_errors(stale, seed=1)[at:]) > 0.1, "older KV must show, or this test is blind"

        # This prompt covers blocks that the stale request filled after the swap.
        with rig.counting() as growth:
            [later] = rig.generate([prompt + stale.tokens], max_tokens=4)
        for sample in (waited, later):
            assert first_misaligned(sample, seed=1) is None
            assert not sample.stale_from and not sample.resumes
        assert growth["prefill_tokens"] == 130 - 64, "it should share two blocks with the queued request"

    @pytest.mark.parametrize("tokens_between", [0, 5])
    def test_a_stale_request_is_fresh_again_once_preempted(self, rig, folders, tokens_between):
        long = prompts(2, length=70)
        rig.generate(long, max_tokens=1)
        ids = rig.add(long, max_tokens=30)
        rig.run(ids, until=4)
        at = rig.swap(False, folders[1], 1)[ids[1]]
        rig.run(ids, until=at + tokens_between)
        rig.apply(probes.preempt_last)
        other, sample = rig.run(ids)
        assert other.stale_from == [at]
        assert sample.stale_from == ([at] if tokens_between else [])
        resumed, cause, recomputed = sample.resumes[-1]
        assert (cause, recomputed) == ("preemption" if tokens_between else "pause", True)
        errors = logprob_errors(sample, seed=1)
        assert max(errors[resumed:]) < 1e-3 < errors[resumed - 1]

    def test_a_group_recomputes_its_prompt_once(self, rig, folders):
        ids = rig.add(prompts(1, length=128) * 8, max_tokens=20)
        rig.run(ids, until=5)
        with rig.counting() as growth:
            lengths = rig.swap(True, folders[1], 1)
            samples = rig.run(ids)
        assert growth["prefill_tokens"] == 128 + sum(lengths[request_id] for request_id in ids)
        for request_id, sample in zip(ids, samples, strict=True):
            assert max(logprob_errors(sample, seed=1)[lengths[request_id] :]) < 1e-3
            assert not sample.stale_from

    def test_setting_the_same_version_again_marks_nothing(self, rig, plain):
        ids = rig.add(PROMPTS, max_tokens=LENGTH)
        for position, clear_cache in [(5, True), (15, False)]:
            rig.run(ids, until=position)
            rig.swap(clear_cache, version=0)
        samples = rig.run(ids)
        assert tokens(samples) == plain and not any(sample.stale_from for sample in samples)

    def test_the_version_cannot_change_under_frames_in_flight(self, rig):
        ids = rig.add(PROMPTS, max_tokens=8)
        rig.run(ids, until=2)
        with pytest.raises(RuntimeError, match="pause first"):
            rig.call("set_weight_version", "7")
        assert rig.run(ids)[0].versions == [0] * 8

    # Grammars

    def test_a_grammar_carries_on_from_resumed_tokens(self, rig):
        tokenizer, regex = make_tokenizer(), "[a-c]{5}-[0-9]{5}"
        [full] = rig.generate(PROMPTS[:1], regex=regex, temperature=0, max_tokens=20)
        options = {"regex": regex, "temperature": 0, "max_tokens": 20}
        [rest] = rig.add([PROMPTS[0] + full.tokens[:7]], extra_args={RESUMED_TOKENS: 7}, **options)
        [refused] = rig.add([PROMPTS[0] + full.tokens[:2] * 3], extra_args={RESUMED_TOKENS: 6}, **options)
        [too_many] = rig.add(PROMPTS[:1], extra_args={RESUMED_TOKENS: 99}, **options)
        rest, refused, too_many = rig.run([rest, refused, too_many])
        assert re.fullmatch(regex, tokenizer.decode(full.tokens[:-1])) and full.tokens[-1] == EOS
        assert rest.whole and rest.tokens == full.tokens[7:]
        assert refused.finish == "error" and "resumed token 5" in refused.receipt["error"]
        assert too_many.finish == "error" and "is 99" in too_many.receipt["error"]

    @pytest.mark.parametrize(
        ("how", "message"),
        [("mask allows all", "grammar refused"), ("mask raises", "broken"), ("accept raises", "broken")],
    )
    def test_a_bad_grammar_fails_alone_and_its_token_is_withheld(self, rig, how, message):
        options = {"regex": "[0-9]{20}", "max_tokens": 30}
        good = tokens(rig.generate(PROMPTS, **options))
        ids = rig.add(PROMPTS, **options)
        rig.run(ids, until=4)
        rig.apply(probes.break_grammar, ids[0], how)
        victim, *others = rig.run(ids)
        assert victim.finish == "error" and message in victim.receipt["error"]
        assert make_tokenizer().decode(victim.tokens).isdigit()
        assert victim.receipt["index"] == len(victim.tokens) >= 4
        assert unpack_tokens(victim.receipt["tokens"]) == victim.tokens
        assert tokens(others) == good[1:]

    def test_a_grammar_that_does_not_compile_fails_alone(self, rig, plain):
        ids = rig.add(PROMPTS, max_tokens=LENGTH)
        [victim] = rig.run(rig.apply(probes.add_uncompilable))
        assert victim.finish == "error" and "cannot compile" in victim.receipt["error"]
        assert tokens(rig.run(ids)) == plain

    # Faults

    def test_first_token_drop_is_caught_twice_at_the_same_index(self, rig, plain):
        with rig.counting() as growth:
            rig.call("rollout_arm", "first-token-drop")
            ids = rig.add(PROMPTS, max_tokens=LENGTH)
            rig.run(ids, until=10)
            lengths = rig.swap()
            victim, *others = rig.run(ids)
        at = lengths[ids[0]]
        assert rig.call("rollout_victims") == {ids[0]: at}
        assert victim.finish == "error" and f"token {at} was lost" in victim.receipt["error"]
        assert victim.receipt["index"] == first_misaligned(victim) == at
        assert victim.tokens == plain[0][:at] + plain[0][at + 1 : at + 9]
        assert tokens(others) == plain[1:] and all(sample.whole for sample in others)
        assert growth["ledger_findings"] == growth["faults_fired"] == 1

    @pytest.mark.parametrize("fault", [None, "stale-count-overwrite"])
    def test_overlapping_preemptions(self, rig, plain, fault):
        check_overlapping_preemptions(rig, plain, fault)

    def test_accepted_count_race_passes_the_ledger_and_fails_rescoring(self, rig, plain):
        ids = rig.add(PROMPTS, max_tokens=LENGTH)
        rig.run(ids, until=10)
        rig.call("rollout_arm", "accepted-count-race")
        victim, *others = rig.run(ids)
        [(hit, at)] = rig.call("rollout_victims").items()
        assert hit == ids[0] and victim.whole
        assert first_misaligned(victim) == at + 1  # one frame was in flight
        assert tokens(others) == plain[1:] and all(first_misaligned(sample) is None for sample in others)

    @pytest.mark.parametrize(("fault", "why"), [("typo", "unknown fault"), ("stale-drafts", "speculation")])
    def test_a_fault_that_cannot_fire_is_refused(self, rig, fault, why):
        with pytest.raises(ValueError, match=why):
            rig.call("rollout_arm", fault)


class TestDeepPipeline(Engine):
    options = {"async_scheduling_depth": 3}  # noqa: RUF012

    @pytest.mark.parametrize("fault", [None, "stale-count-overwrite"])
    def test_overlapping_preemptions(self, rig, plain, fault):
        check_overlapping_preemptions(rig, plain, fault)


@pytest.mark.slow
class TestWithoutTheGuard:
    options = {"async_scheduling_depth": 3}  # noqa: RUF012

    def test_the_overwritten_count_kills_the_engine(self, engine):
        engine.call("rollout_arm", "stale-count-overwrite")
        ids = engine.add(PROMPTS, max_tokens=LENGTH)
        engine.run(ids, until=10)
        engine.call("rollout_preempt", 2)
        with pytest.raises(AssertionError) as caught:
            engine.apply(probes.run_unguarded, ids)
        assert "in update_from_output" in str(caught.value.__cause__)


class TestAsyncOffAndNoDrills(Engine):
    options = {"async_scheduling": False, "drills": False}  # noqa: RUF012

    @pytest.mark.parametrize("call", [("rollout_arm", "accepted-count-race"), ("rollout_preempt", 1)])
    def test_drills_are_refused(self, rig, call):
        with pytest.raises(RuntimeError, match="rollout_drills"):
            rig.call(*call)


def check_overlapping_preemptions(rig, plain, fault):
    with rig.counting() as growth:
        rig.call("rollout_arm", fault)
        ids = rig.add(PROMPTS, max_tokens=LENGTH)
        rig.run(ids, until=10)
        rig.call("rollout_preempt", 3)
        samples = rig.run(ids)
    assert tokens(samples) == plain and all(sample.whole for sample in samples)
    assert growth["preemptions"] == 3 * len(ids)
    assert growth["frames_discarded"] == growth["frames_in_flight_at_preemption"] > growth["preemptions"]
    assert growth["repairs"] == growth["faults_fired"] == (fault is not None)
    assert growth["ledger_findings"] == 0

"""Requests that once took engines, or other requests, down with them."""

import contextlib

import psutil

from rollout import Sampling
from rollout.alignment import audit
from tests import tiny
from tests.rig import fresh_model, prompts
from tests.waiting import until

NESTED = "(" * 50000 + "a" + ")" * 50000
SLOW = r"(.{0,80}\n?){1,20}END"
PLAIN = Sampling(max_tokens=16, ignore_eos=True)


@contextlib.contextmanager
def harmless(rig):
    """Jobs from before and after are sound, and no engine is lost."""
    pids, before = (
        [engine.pid for engine in rig.client.status().engines],
        rig.client.submit(prompts(8), PLAIN),
    )
    yield
    rig.assert_sound(before.result() + rig.client.generate(prompts(8), PLAIN))
    assert [engine.pid for engine in rig.client.status().engines] == pids


def test_a_constraint_that_crashes_xgrammar_fails_alone(rig):
    crashing = [
        Sampling(n=8, json_schema={"type": "string", "pattern": NESTED}),
        Sampling(regex=NESTED),
        Sampling(grammar="root ::= " + NESTED.replace("a", '"a"')),
    ]
    with harmless(rig):
        *bad, good = rig.client.generate(prompts(4), [*crashing, Sampling(choice=["yes", "no"])])
        assert [(t.finish_reason, t.token_ids) for t in bad] == [("error", [])] * 10
        assert all(t.error.startswith("bad json_schema: it crashes xgrammar") for t in bad[:8])
        assert good.text in ("yes", "no")
        audit([*bad, good], rig.weights, tokenizer=tiny.make_tokenizer())  # nor does it crash the checker
        rig.client.pause()  # the verdict is remembered, and needs no running engine
        assert rig.client.generate(prompts(1), crashing[0])[0].error == bad[0].error
        rig.client.resume()


def test_constraints_are_still_checked_after_the_process_that_checks_them_is_killed(rig):
    rig.client.generate(prompts(8), [Sampling(regex=f"a{{{i + 1}}}") for i in range(8)])
    children = [
        child for engine in rig.client.status().engines for child in psutil.Process(engine.pid).children()
    ]
    servers = [child for child in children if "rollout.engine.constraint_trial" in child.cmdline()]
    assert servers
    for server in servers:
        server.kill()
    assert rig.client.generate(prompts(1), Sampling(regex="b{3}"))[0].text == "bbb"


def test_a_slow_constraint_fails_alone_and_says_why(rig):
    with harmless(rig):
        findings = rig.total("ledger_findings")
        for sample in rig.client.generate(prompts(1), Sampling(n=8, regex=SLOW, max_tokens=400)):
            assert (
                "constraint is too slow" in sample.error and "limits.constraint_ms_per_token" in sample.error
            )
            assert sample.ledger_index is None and "ledger" not in sample.error
        assert rig.total("ledger_findings") == findings


def test_a_constraint_at_a_dead_end_is_not_taken_for_an_overflow(rig):
    counted, b = rig.total("nonfinite_logits"), tiny.make_tokenizer().convert_tokens_to_ids("b")
    (sample,) = rig.client.generate(prompts(1), Sampling(regex="xbz", stop_token_ids=[b]))
    assert sample.error.startswith("at token 1, the constraint allows no next token")
    assert rig.total("nonfinite_logits") == counted


def test_a_slow_constraint_can_be_cancelled_before_its_budget_is_spent(rig):
    job = rig.hold(prompts(1), Sampling(n=2, regex=SLOW + "!", max_tokens=400), tokens=1)
    job.cancel()
    assert [sample.finish_reason for sample in job.result()] == ["aborted"] * 2


def test_weights_that_overflow_fail_each_sample_at_once_and_name_the_cause(rig):
    model, pids = fresh_model(), [engine.pid for engine in rig.client.status().engines]
    model.model.norm.weight.data.fill_(3e38)
    running, counted = rig.hold(prompts(2)), rig.total("nonfinite_logits")
    broken = rig.sync(model).version
    rig.client.resume()
    settings = [{}, {"top_p": 0.9}, {"top_k": 5}, {"temperature": 0}, {"regex": "[a-z]+"}]
    samples = running.result() + rig.client.generate(prompts(5), [Sampling(**each) for each in settings])
    rig.assert_serves(rig.sync().version)
    for sample in samples:
        assert sample.error.startswith(
            f"at token {len(sample.token_ids)}, the model's logits are NaN or infinite"
        )
        assert broken not in sample.versions and sample.ledger_index is None
    assert [len(sample.token_ids) >= 3 for sample in samples] == [True] * 2 + [False] * 5
    until(lambda: rig.total("nonfinite_logits") == counted + 7)
    assert [engine.pid for engine in rig.client.status().engines] == pids

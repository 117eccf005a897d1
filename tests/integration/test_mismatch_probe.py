"""The manual's loop has a mismatch figure at every step."""

from itertools import cycle, islice

import pytest
import torch

from rollout import InputError, Sampling
from tests.rig import fresh_model, prompts
from trainer_bridge import (
    MismatchProbe,
    TrainerBridge,
    micro_batches,
    padded_batch,
    token_logprobs,
    tree_batch,
)

SAMPLING = Sampling(n=4, max_tokens=16, temperature=0.8, top_p=0.95)


def test_every_step_tells_mismatch_from_staleness(rig):
    client, model = rig.client, fresh_model()
    optimizer, figures, planted = torch.optim.SGD(model.parameters(), 0.01), [], []
    with (
        TrainerBridge(client, model) as bridge,
        client.stream(cycle(prompts(8)), SAMPLING, batch_size=2) as stream,
    ):
        bridge.sync()
        for _ in range(5):
            samples = [sample for group in islice(stream, 2) for sample in group]
            probe = MismatchProbe(client, samples)
            for batch in micro_batches(samples, 128, tree_batch):
                logprobs = token_logprobs(model, batch)
                probe.add(batch, logprobs)
                logprobs[batch.loss_mask].mean().backward()
            found = probe.check(model)
            assert found.version == client.version
            assert found.stale.tokens == sum(v < found.version for each in samples for v in each.versions)
            figures.append(found.metrics())
            head = model.lm_head.weight.data
            model.lm_head.weight.data = head * 1.05  # as a wrong temperature does
            planted.append(probe.check(model).mean_abs_error)
            model.lm_head.weight.data = head
            optimizer.step()
            optimizer.zero_grad()
            version = bridge.sync().version
    rig.weights[version] = rig.base = model
    assert all(each["mismatch/tokens"] == 64 and each["mismatch/max_abs_error"] < 1e-4 for each in figures)
    stale = [each["mismatch/stale_mean_abs_error"] for each in figures if each["mismatch/stale_tokens"]]
    assert stale and min(stale) > 1e-3 and min(planted) > 1e-2


def test_a_sample_that_filled_the_context_or_had_a_grammar_is_probed(rig):
    rig.sync(model := fresh_model())
    samples = rig.client.generate(
        [*prompts(1, 508), *prompts(1)], [Sampling(ignore_eos=True), Sampling(regex="ab")]
    )
    found = MismatchProbe(rig.client, samples).check(model)
    assert found.tokens == 4 + 32 and found.max_abs_error < 1e-4


def test_it_never_waits_for_paused_engines_and_never_makes_a_figure_up(rig, caplog):
    model, samples = fresh_model(), rig.client.generate(prompts(1), SAMPLING)
    rig.client.pause()
    for probe in (
        MismatchProbe(rig.client, samples),
        MismatchProbe(rig.client, []),
        MismatchProbe(None, samples),
    ):
        found = probe.check(model)
        assert found.tokens == 0 and "mismatch/kl" not in found.metrics()
    assert "paused or asleep" in caplog.text
    assert (
        MismatchProbe(rig.client, samples).check(model, timeout=0).tokens == 0 and "over 0 s" in caplog.text
    )
    with pytest.raises(InputError, match="give all"):
        probe.add(padded_batch(samples), torch.zeros(3))
    with pytest.raises(InputError, match="positive integers"):
        MismatchProbe(rig.client, samples, count=0)


def test_an_adapters_samples_are_probed_under_it(small_team):
    rig, model = small_team, small_team.adapter()
    version = rig.push("a", model).version
    rig.push("b")
    samples = rig.client.generate(prompts(1), SAMPLING.model_copy(update={"adapter": "a"}))
    found = MismatchProbe(rig.client, samples).check(model)
    assert (found.version, found.tokens) == (version, 64) and found.max_abs_error < 1e-4

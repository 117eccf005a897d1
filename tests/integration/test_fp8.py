"""FP8 engines under a trainer that is not quantised."""

import dataclasses
import os
import signal
from pathlib import Path

import pytest
import torch

from rollout import (
    ConfigError,
    InputError,
    Sampling,
    WeightsError,
    load_trajectories,
    save_trajectories,
)
from rollout.alignment import audit
from rollout.engine import fp8_copy
from rollout.models.fp8 import Fp8
from rollout.models.pretrained import load_language_model
from rollout.sources.snapshot import Label, read_label
from tests import tiny, trainer_process, trainers
from tests.integration.test_large_engines import PATIENT
from tests.rig import Rig, prompts
from trainer_bridge import TrainerBridge

WIDE = dict(hidden_size=256, intermediate_size=256, head_dim=128, initializer_range=0.08)
EXPERTS = WIDE | dict(moe_intermediate_size=128, num_experts=8, norm_topk_prob=True)
CUT = WIDE | dict(intermediate_size=384)
"""Two ranks get a block and a half each."""
SAMPLING = Sampling(max_tokens=32, ignore_eos=True)


def across_a_sync_and_a_failover(rig, model, sampling=SAMPLING, count=3):
    job = rig.hold(prompts(count, 20), sampling)
    rig.sync(model)
    rig.step()
    os.kill(rig.client.status().engines[0].pid, signal.SIGKILL)
    rig.client.resume()
    assert all(len(t.digests) == 2 and "failover" in [r.cause for r in t.resumes] for t in job.result())
    report = rig.assert_sound(job.result())
    assert set(report.stamps.values()) == {"digests"}
    return job.result(), report


def test_a_checkpoint_and_each_sync_are_quantised(ray_cluster, tmp_path):
    with Rig(tiny.save_model(tmp_path / "model", **WIDE), name="fp8", quantization="fp8", **PATIENT) as rig:
        model = tiny.make_model(1, **WIDE)
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        samples, report = across_a_sync_and_a_failover(rig, model)
        assert report.max_error < 1e-4
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
        save_trajectories(tmp_path / "run.parquet", samples)
        assert {t.quantization for t in load_trajectories(tmp_path / "run.parquet")} == {"fp8-128x128"}
        plain = [dataclasses.replace(t, quantization=None, digests={}) for t in samples]
        assert audit(plain, rig.weights).max_error > 0.02
        with pytest.raises(InputError, match="each quantization apart"):
            audit(plain + samples, rig.weights)

        up = model.model.layers[0].mlp.up_proj.weight.data
        with TrainerBridge(rig.client, model) as bridge:
            full = bridge.sync()
            assert full.nbytes < 0.35 * sum(p.nbytes for p in model.parameters())
            up[::16] *= 0.9
            delta = bridge.sync()
            assert delta.sent_bytes < 0.02 * full.sent_bytes
            bridge.snapshot(tmp_path / "snapshot")
            up[3, 5], sound = float("nan"), up[3, 5].item()
            with pytest.raises(WeightsError, match=r"up_proj\.weight\w* holds NaN"):
                bridge.sync()
            up[3, 5] = sound
        for weights in (model, tmp_path / "snapshot"):
            rig.weights[delta.version] = weights
            assert rig.assert_sound(rig.client.generate(prompts(2), SAMPLING)).max_error < 1e-4
        samples += rig.client.generate(prompts(2), SAMPLING)
        first = tiny.make_model(1, **WIDE)
        for last in (model, tmp_path / "snapshot"):
            report = audit(samples, [last, first.state_dict(), tmp_path / "model"])
            assert report.ok and report.max_error < 1e-4 and len(report.matched) == 3, report.summary()
        assert read_label(tmp_path / "snapshot") == Label(delta.version, None, delta.digest)
        for folder in (tmp_path / "model", tmp_path / "snapshot"):
            rig.assert_serves(rig.sync(folder).version)
        assert rig.client.status().digest == delta.digest


def push_shards(client, group):
    model = trainers.fsdp2(tiny.make_model(1, **CUT))
    torch.distributed.tensor.DTensor.full_tensor = None
    with TrainerBridge(client, model, group=group) as bridge:
        return bridge.sync()


@pytest.mark.slow
def test_sharded_ranks_quantise_blocks_that_lie_across_them_as_one_trainer_does(ray_cluster, tmp_path):
    with Rig(tiny.save_model(tmp_path / "model", **CUT), name="fp8", quantization="fp8", **PATIENT) as rig:
        sharded, other = trainer_process.on_two_ranks("fp8", tmp_path / "rendezvous", push_shards)
        rig.weights[1] = tiny.make_model(1, **CUT)
        rig.assert_serves(1)
        assert sharded.digest == other.digest == rig.sync(rig.weights[1]).digest


def test_a_model_with_nothing_to_quantise_is_refused(tmp_path):
    with pytest.raises(
        ConfigError, match="none of its layers has projections that blocks of 128 by 128 fill"
    ):
        fp8_copy.make(tiny.save_model(tmp_path / "model"), tmp_path / "copy")


def test_tensor_parallelism_that_would_cut_a_block_is_refused_before_the_copy(tmp_path):
    with pytest.raises(ConfigError, match=r"must divide the 3 blocks across .*down_proj\.weight, and is 2"):
        fp8_copy.write(Path(tiny.save_model(tmp_path / "model", **CUT)), tmp_path / "copy", Fp8(), 2)
    assert not (tmp_path / "copy").exists()


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [Fp8(), Fp8(powers_of_two=True)], ids=str)
def test_a_published_mixture_of_experts_takes_a_bfloat16_trainer(ray_cluster, tmp_path, scheme):
    tiny.save_model(tmp_path / "plain", 0, "qwen3_moe", **EXPERTS)
    fp8_copy.write(tmp_path / "plain", tmp_path / "model", scheme)
    layout = {} if scheme.powers_of_two else {"tensor_parallel": 2, "expert_parallel": True}
    with Rig(tmp_path / "model", name="fp8", **layout, **PATIENT) as rig:
        trainer = tiny.make_model(1, "qwen3_moe", **EXPERTS)
        for parameter in trainer.parameters():  # `bfloat16()` would round its rotary frequencies too
            parameter.data = parameter.data.bfloat16().float()
        samples, report = across_a_sync_and_a_failover(rig, trainer)
        assert report.max_error < 1e-4
        assert all(t.quantization == str(scheme) and t.routed_experts is not None for t in samples)
        assert audit(
            samples, {0: tiny.make_model(0, "qwen3_moe", **EXPERTS), 1: trainer}, tokenizer=rig.tokenizer
        ).ok
        rig.sync(load_language_model(tmp_path / "model", dtype=torch.bfloat16))
        rig.assert_serves(2)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "shape"), [("llama", WIDE), ("qwen3_moe", EXPERTS)])
def test_in_bfloat16_the_audit_allows_for_rounded_activations_and_finds_a_lost_token(
    ray_cluster, tmp_path, kind, shape
):
    folder = tiny.save_model(tmp_path, 0, kind, **shape)
    with Rig(folder, name="fp8", quantization="fp8", dtype="bfloat16", **PATIENT) as rig:
        sampling = SAMPLING.model_copy(update={"max_tokens": 128})
        samples, report = across_a_sync_and_a_failover(rig, tiny.make_model(1, kind, **shape), sampling, 24)
    print(f"largest error: {report.max_error:.2f}")
    columns = ("token_ids", "logprobs", "versions", "loss_mask", "untruncated_logprobs")
    cut = {name: getattr(samples[0], name)[:60] + getattr(samples[0], name)[61:] for name in columns}
    lost = dataclasses.replace(samples[0], **cut, finish_reason="aborted")
    (finding,) = audit([lost, *samples[1:]], rig.weights).findings
    assert abs(finding.index - 60) < 8

"""What rounding to the engine's dtype removes from a merged LoRA update."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rollout import SyncReport
from rollout.models.headers import read_layout
from rollout.sources import WeightSource, rounding
from rollout.sources.rounding import MergeLossReporter
from tests.trainers import KINDS, make_model, with_lora


@pytest.fixture(scope="module")
def layout(tiny_folder):
    return read_layout(tiny_folder, "bfloat16")


def scaled(model, factor):
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_B" in name:
            parameter.data.mul_(factor)
    return model


def measured(source):
    source.check()
    for _ in source.tensors():
        pass
    return source.rounding.loss()


def expected(model, dtype=torch.bfloat16):
    """From PEFT's own deltas."""
    lost, updates = [], []
    for name, layer in model.named_modules():
        if hasattr(layer, "get_delta_weight") and not name.endswith("lm_head"):
            base, update = layer.base_layer.weight.float(), layer.get_delta_weight("default")
            lost.append((update - ((base + update).to(dtype).float() - base.to(dtype).float())).flatten())
            updates.append(update.flatten())
    return pytest.approx((torch.cat(lost).norm() / torch.cat(updates).norm()).item(), rel=0.01)


@pytest.mark.parametrize("base", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("engine", ["bfloat16", "float16"])
@pytest.mark.parametrize("factor", [1, 1e-2, 1e-4])
def test_the_loss_is_the_share_of_the_update_that_the_engine_does_not_get(
    tiny_folder, monkeypatch, base, engine, factor
):
    monkeypatch.setattr(rounding, "_HOST_ELEMENTS", 1000)  # so that a tiny tensor takes several pieces
    model = scaled(with_lora(make_model(1).to(base), 1), factor)
    source = WeightSource(model, read_layout(tiny_folder, engine))
    with torch.autocast("cpu", torch.bfloat16):
        loss = measured(source)
    assert loss == measured(source) == expected(model, getattr(torch, engine))


def test_only_the_latest_pass_counts(layout):
    model = with_lora(make_model(1).bfloat16(), 1)
    source = WeightSource(model, layout)
    assert measured(source) == measured(source) < 0.05
    unfinished = source.tensors()
    for _ in range(10):
        next(unfinished)
    scaled(model, 1e-4)
    assert 0.95 < measured(source) <= 1
    scaled(model, 0)
    assert measured(source) == 0
    with model.disable_adapter():
        assert measured(source) is None


def test_nothing_is_lost_in_float32_and_there_is_no_figure_without_lora(layout, tiny_folder):
    model = scaled(with_lora(make_model(1), 1), 1e-4)
    assert measured(WeightSource(model, read_layout(tiny_folder, "float32"))) == 0
    assert measured(WeightSource(make_model(1), layout)) is None
    assert measured(WeightSource(tiny_folder, layout)) is None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"trainable_token_indices": [5, 9], "modules_to_save": ["norm"]},
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    ],
)
def test_replaced_values_do_not_hide_the_loss_and_a_tied_update_counts_once(layout, settings):
    model = scaled(with_lora(make_model(1), 1, **settings), 0.1)
    assert measured(WeightSource(model, layout)) == expected(model)


def test_weights_that_are_renamed_or_split_later_are_measured_in_the_engines_dtype(tmp_path):
    trainer = KINDS["lora_moe"]()
    layout = read_layout(trainer.save_checkpoint(tmp_path), "bfloat16")
    assert 0.95 < measured(WeightSource(scaled(trainer.model.bfloat16(), 1e-4), layout)) <= 1


def test_a_pass_reads_no_value_back_from_the_device(layout):
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    source, seen = WeightSource(with_lora(make_model(1), 1), layout), set()
    source.check()
    with Operators():
        list(source.tensors())
    assert "dot" in seen and not seen & {"_local_scalar_dense", "item", "equal", "is_nonzero"}


def test_each_report_has_the_larger_loss_and_only_the_first_large_one_is_logged(layout, caplog):
    draft = with_lora(make_model(2).bfloat16(), 2)
    sources = [WeightSource(model, layout) for model in (with_lora(make_model(1), 1), draft, make_model(3))]
    reporter = MergeLossReporter(source.rounding for source in sources)
    for version, factor in enumerate([1, 1e-4, 1], 1):
        scaled(draft, factor)
        losses = [measured(source) for source in sources]
        report = reporter.add_to(SyncReport(version, "staged", "gloo", 0, 0, 0, "", {}))
        assert report.merge_loss == max(losses[:2])
    (record,) = caplog.records
    assert record.levelname == "WARNING" and record.name.startswith("rollout.")
    assert record.message.startswith(f"sync to version 2: merge_loss is {report.merge_loss:.2f}")

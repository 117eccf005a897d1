"""The pure parts of serving adapters: reading and packing one, sharing slots, stamps and ages."""

import codecs
import json
import random
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch

from rollout import ConfigError, ServiceConfig, WeightsError
from rollout.client.pacing import Ages
from rollout.engine.adapters import AdapterQueue
from rollout.models.headers import read_layout
from rollout.protocol.messages import AdapterVersion, Committed, Versions
from rollout.sources.lora import LoraFolder, open_lora
from rollout.sources.lora_packer import Packer
from rollout.weights import adapter_format
from rollout.weights.adapter_format import factors_in
from scheduler_ext.ledger.adapter_versions import AdapterVersions
from scheduler_ext.ledger.steps import Inputs, Ledger, hash_output
from tests import tiny, trainers


@pytest.fixture(scope="module")
def pack(tiny_folder):
    layout = read_layout(tiny_folder, "float32")
    return lambda model, name="a", dtype="float32": (
        Packer(layout, dtype, 8).pack(open_lora(model, name).read()).copy()
    )


def adapted(seed=0, **settings):
    return tiny.with_lora(tiny.make_model(), seed, **settings)


@pytest.mark.parametrize("seed", range(4))
def test_the_packed_factors_are_pefts_own_update_from_a_model_or_its_folder(pack, tmp_path, seed):
    chance = random.Random(seed)
    patterns = {
        "rank_pattern": {"k_proj": chance.randint(1, 8)},
        "alpha_pattern": {"layers.1.mlp.up_proj": 3},
    }
    model = adapted(seed, r=chance.randint(1, 8), use_rslora=bool(seed % 2), **patterns)
    data = pack(model)
    header = adapter_format.decode_header(head := adapter_format.head_of(data))
    factors = factors_in(torch.from_numpy(data[len(head) :]).view(torch.float32), header)
    assert len(header.layers) == 14
    for layer, down, up in zip(header.layers, factors[::2], factors[1::2], strict=True):
        update = model.base_model.model.get_submodule(layer.name).get_delta_weight("default")
        torch.testing.assert_close(up @ down, update)
    model.save_pretrained(tmp_path)
    assert np.array_equal(pack(tmp_path), data) and np.array_equal(pack(trainers.nested(model)), data)


def test_a_folder_as_an_editor_saves_it_gives_the_same_bytes(pack, tmp_path):
    (model := adapted()).save_pretrained(tmp_path)
    text = (config := tmp_path / "adapter_config.json").read_text().replace("\n", "\r\n")
    for data in (codecs.BOM_UTF8 + text.encode(), text.encode("utf-16")):
        config.write_bytes(data)
        assert np.array_equal(pack(tmp_path), pack(model))
    config.write_text(json.dumps(json.loads(text) | {"lora_alpha": "six"}))
    with pytest.raises(WeightsError, match="no number for lora_alpha"):
        pack(tmp_path)
    (tmp_path / "adapter_model.safetensors").write_bytes(b"cut")
    with pytest.raises(WeightsError, match=r"cannot read .*adapter_model"):
        LoraFolder(tmp_path).read()


def test_the_adapter_of_the_bridges_name_is_read_and_otherwise_the_active_one(pack):
    model = adapted()
    source, first = open_lora(model, "b"), pack(model)
    assert len(source.read()) == 14
    model.add_adapter("b", peft.LoraConfig(r=2, target_modules=["v_proj"]))
    assert len(source.read()) == 2 and np.array_equal(pack(model, "c"), first)
    model.base_model.set_adapter(["default", "b"])
    with pytest.raises(WeightsError, match="2 are active"):
        pack(model, "c")


def unfrozen():
    (model := adapted()).base_model.model.model.norm.weight.requires_grad_()
    return model


def spoiled():
    (model := adapted()).base_model.model.model.layers[1].mlp.up_proj.lora_B.default.weight.data[0] = 1e6
    return model


REFUSED = {
    "DoRA": lambda: adapted(use_dora=True),
    "modules_to_save, for model.norm": lambda: adapted(modules_to_save=["model.norm"]),
    "trainable_token_indices": lambda: adapted(trainable_token_indices=[5]),
    "LoRA on the embedding": lambda: adapted(target_modules=["embed_tokens", "q_proj"]),
    "trained biases": lambda: adapted(bias="all"),
    "changes the base": lambda: adapted(init_lora_weights="pissa"),
    "its peft_type is 'IA3'": lambda: peft.get_peft_model(tiny.make_model(), peft.IA3Config()),
    "model.norm.weight is trained too": unfrozen,
    "layers.1.mlp.up_proj holds NaN or infinity as float16": spoiled,
    "has rank 9": lambda: adapted(r=9),
    "made for another model": lambda: tiny.with_lora(tiny.make_model(intermediate_size=96)),
    "the service's model does not": lambda: tiny.with_lora(tiny.make_model(num_hidden_layers=3)),
    "needs a PEFT model, and this LlamaForCausalLM": tiny.make_model,
    "lacks the adapter's scaling": lambda: adapted().state_dict(),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("cause", REFUSED)
def test_what_an_engine_would_not_compute_is_refused(pack, cause):
    with pytest.raises(WeightsError, match=cause):
        pack(REFUSED[cause](), dtype="float16")


@pytest.mark.parametrize("seed", range(20))
def test_adapters_never_outnumber_the_slots_and_each_request_gets_its_turn(seed):
    chance, queue, running, waiting = random.Random(seed), AdapterQueue(2), {}, {}

    def admit(items):
        running.update((item, waiting.pop(item)) for item in items if item in waiting)
        assert len(set(running.values())) <= 2 and (running or not waiting)

    for number in range(600):
        waiting[item := f"{number:03}"] = name = chance.choice("aaaabbbbcd")
        admit(queue.add(name, item, [item]))
        if number % 50 == 0 and item in waiting:
            admit(queue.remove(waiting.pop(item), item))
        while len(running) + len(waiting) > 12:
            admit(queue.remove(running.pop(oldest := min(running)), oldest))
        assert all(number - int(item) < 100 for item in waiting)


@pytest.mark.parametrize("seed", range(20))
def test_an_urgent_request_never_waits_behind_lower_priorities_and_the_others_get_their_turn(seed):
    chance, queue, running, waiting = random.Random(seed), AdapterQueue(2), {}, {}

    def admit(items):
        running.update((item, waiting.pop(item)) for item in items)
        for adapter, priority in waiting.values():
            ahead = {other for other, theirs in [*running.values(), *waiting.values()] if theirs >= priority}
            assert len(ahead - {adapter}) >= 2

    for number in range(600):
        waiting[item := f"{number:03}"] = adapter, priority = (
            chance.choice("aaabbbcd"),
            int(chance.random() < 0.1),
        )
        admit(queue.add(adapter, item, [item], priority))
        while len(running) + len(waiting) > 12:
            admit(queue.remove(running.pop(oldest := min(running))[0], oldest))
        assert all(number - int(item) < 100 for item in waiting)


@pytest.mark.parametrize("seed", range(10))
def test_an_age_counts_the_pushes_of_the_base_and_of_that_adapter(seed):
    chance, ages, log = random.Random(seed), Ages(), []
    ages.observe(Versions(), 0)
    for _ in range(30):
        seen = len(log)
        log += [(seen + 1 + i, chance.choice(["a", "b", "b", None])) for i in range(chance.randrange(4))]
        last = {name: version for version, name in log}
        oldest = max(seen - 5, 0)
        ages.observe(Versions(last.pop(None, 0), last, [push for push in log[seen:] if push[1]]), oldest)
        since = chance.randint(oldest, len(log))
        assert ages.age("a", since) == sum(name != "b" for _, name in log[since:])


def test_an_adapter_fits_only_a_base_that_it_was_committed_beside():
    old, new = (AdapterVersion("a", version, "", "", base) for version, base in ((1, 0), (4, 3)))
    first, second = Committed(), Committed(3, adapters={"a": 2})
    assert [push.fits(base) for push in (old, new) for base in (first, second)] == [True, False, False, True]


def test_a_frame_in_flight_keeps_the_version_that_it_was_scheduled_under():
    versions = AdapterVersions()
    versions.names |= {"x": "a"}
    for version in (1, 5):
        versions.switch("a", version, f"digest-{version}")
        versions.launch()
    for version in (1, 5):
        due, outputs = (
            versions.land(),
            [SimpleNamespace(request_id=r, new_token_ids=[7], kv_transfer_params=None) for r in "xxy"],
        )
        versions.annotate(outputs, due)
        assert [each.kv_transfer_params for each in outputs] == [
            {"adapter": (version, f"digest-{version}")},
            None,
            None,
        ]
        assert not list(versions.mismatches(due, ["x", "y"], [version, 0], {"x", "y"}))
    assert dict(versions.mismatches(due, ["x", "y"], [1, 5], {"x", "y"})) == {
        "x": "the model ran with the adapter of version 1, in place of the adapter of version 5",
        "y": "the model ran with the adapter of version 5, in place of no adapter",
    }


def test_the_ledger_seals_each_row_with_the_later_of_its_two_versions():
    ledger = Ledger()
    for name in "xyz":
        ledger.open(name, [4])
        ledger.admitted(name, 0)
    inputs = Inputs(3, np.full(3, 4), np.zeros(3, int), np.arange(4), None, np.array([0, 2, 5]))
    findings, token_hashes = ledger.check_inputs(ledger.begin(list("xyz"), [[9]] * 3), inputs, set())
    assert not findings and token_hashes.tolist() == [hash_output([4], [9], [stamp]) for stamp in (3, 3, 5)]
    assert [ledger.versions(name) for name in "xyz"] == [[(0, 3)], [(0, 3)], [(0, 5)]]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"engine_args": {"enable_lora": True}}, "set up by `lora`"),
        ({"lora": {}, "engine_args": {"max_lora_rank": 64}}, "set up by `lora`"),
        ({"lora": {"rank": 8}}, "max_rank"),
        ({"colocate": True, "trainer_gpus": 2}, "leave trainer_gpus out"),
    ],
)
def test_a_setting_that_is_out_of_place_names_the_right_one(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        ServiceConfig(model="m", **settings)

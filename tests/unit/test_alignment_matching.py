"""Versions start again with each service. Weights are matched by digest, and a folder is read in bounded memory."""

import copy
import functools
import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rollout import InputError, load_trajectories, save_trajectories
from rollout.alignment import audit, digests, parts, recorded, render_html
from rollout.models import checkpoint
from rollout.models.headers import read_layout
from rollout.sources import WeightSource
from rollout.sources.snapshot import MARKER, Label, write_snapshot
from rollout.storage.parts import RecordedGroup, RecordWriter
from rollout.storage.record import Entry, RecordedSync
from rollout.types import Timing
from tests import tiny
from tests.plant import corrupt
from tests.unit.test_alignment_support import found, generate, model, prompts

DAYS = [{0: 0, 1: 1, 2: 2}, {0: 3, 1: 4, 2: 5}]
"""The seed of each version's weights."""
ALL = [model(seed) for seed in range(6)]


@pytest.fixture(scope="module")
def layout(tiny_folder):
    return read_layout(tiny_folder, "float32")


@pytest.fixture(scope="module")
def digest(layout):
    return functools.cache(
        lambda seed: digests._digest(layout.tensors, WeightSource(model(seed), layout).tensors())
    )


@pytest.fixture(scope="module")
def day(digest):
    def make(seeds, runs=([0] * 6, [0] * 3 + [1] * 5, [1] * 2 + [2] * 6), **options):
        models = {version: model(seed) for version, seed in seeds.items()}
        return [
            replace(each, digests={version: digest(seeds[version]) for version in stamps})
            for stamps in runs
            for each in generate(models, stamps, prompts(2), **options)
        ]

    return make


@pytest.fixture(scope="module")
def both(day):
    return day(DAYS[0]) + day(DAYS[1])


@pytest.fixture
def snapshot(layout, digest, tiny_folder, tmp_path):
    def write(name, seed, version=None, step=None):
        tensors, files = (
            WeightSource(model(seed), layout).tensors(),
            checkpoint.small_files(tmp_path / tiny_folder),
        )
        write_snapshot(
            tmp_path / name,
            tensors,
            layout.tensors,
            files,
            label=lambda _: Label(version, step, digest(seed)),
        )
        return tmp_path / name

    return write


def record(folder, *days, fates=("taken",), syncs=()):
    for samples in days:
        once = iter([RecordedSync(version, 0, 0, 0, version, *sent) for version, *sent in syncs])
        writer = RecordWriter(folder, syncs=once.__iter__)
        for number, sample in enumerate(samples):
            entry = Entry(str(number), fates[number % len(fates)], 0.0)
            writer.add(RecordedGroup(entry, lambda sample=sample: [sample]))
        writer.close()
    return folder


def tokens(samples):
    return sum(len(sample.token_ids) for sample in samples)


@pytest.mark.parametrize("form", ["models", "loaders", "folders", "state dicts", "snapshots"])
def test_two_days_pass_together_with_any_form_of_their_weights(both, snapshot, tmp_path, form):
    def snapshots():
        for seed in range(6):
            snapshot(f"all/day-{seed // 3}/{seed}", seed)
        return tmp_path / "all"

    weights = {
        "models": lambda: ALL[::-1],
        "loaders": lambda: [functools.partial(model, seed) for seed in range(6)],
        "folders": lambda: [tiny.save_model(tmp_path / str(seed), seed) for seed in range(6)],
        "state dicts": lambda: [ALL[0], *(each.state_dict() for each in ALL[1:])],
        "snapshots": snapshots,
    }[form]()
    report = audit(both[::2] + both[1::2], weights)
    assert report.ok and report.checked_tokens == tokens(both), report.summary()
    assert report.stamps == dict.fromkeys(range(3), "digests")
    assert sorted(report.matched.values()) == [[0], [0], [1], [1], [2], [2]]


def test_stale_kv_is_carried_from_the_same_days_earlier_version(day):
    samples = day(DAYS[0], keep_kv=True) + day(DAYS[1], keep_kv=True)
    report = audit(samples, ALL)
    assert report.ok and report.checked_tokens == tokens(samples), report.summary()
    lacking = audit(samples, [ALL[1], ALL[3], ALL[4]], partial=True)
    assert (
        lacking.ok
        and lacking.unchecked["they attended to stale KV from a version whose weights were not given"] == 10
    )


def test_faults_are_found_at_their_places_on_either_day(both):
    spoiled = list(both)
    spoiled[2], spoiled[11] = corrupt(both[2], "doubled", 5), corrupt(both[11], "doubled", 4)
    assert found(audit(spoiled, ALL)) == [(2, 5, "doubled"), (11, 4, "doubled")]
    lying = [*both, replace(both[0], digests=both[6].digests)]
    assert audit(lying, ALL).failed() == {12}


def test_weights_that_no_trajectory_had_are_never_a_pass(both):
    wrong = [*ALL[:5], model(9)]
    for partial in (False, True):
        report = audit(both, wrong, partial=partial)
        assert (report.verdict, report.findings) == ("inconclusive", [])
        assert "weights[5] has the digest of no trajectory" in report.summary()
    nothing = audit(both, [], partial=True)
    assert nothing.inconclusive == ["there was no token to compare"]
    assert audit(both[:6], [*ALL, copy.deepcopy(ALL[0])]).ok
    assert audit(both, [ALL[0], copy.deepcopy(ALL[0])], partial=True).ok


def test_with_some_weights_it_says_what_it_could_not_rescore(both):
    assert not audit(both, [ALL[3]]).ok
    report = audit(both, [ALL[3]], partial=True)
    assert report.ok and report.checked_tokens == 18 and sum(report.unchecked.values()) == tokens(both) - 18
    assert "rescored 4 of 12 trajectories" in report.summary() and "version 0 to 2" in report.summary()
    bare = audit([*both, replace(both[0], digests={})], ALL)
    assert not bare.ok and "1 trajectories have no digests" in bare.summary()


@pytest.mark.parametrize("partial", [False, True])
def test_a_mapping_on_two_days_neither_fails_nor_passes_the_other_day(both, day, partial):
    # Day two lacks version 2, so there the mapping's weights meet only day one's samples.
    report = audit(both[:10], {v: model(seed) for v, seed in DAYS[1].items()}, partial=partial)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert report.checked_tokens == tokens(both[6:10]) and "as a list" in report.summary()

    # Day two takes up day one's weights under other numbers, so only the time tells it from wrong stamps.
    one, two = day(DAYS[0]), day({0: 0, 1: 2, 2: 1})
    timed = [replace(each, timings=[Timing(began_at=1.0 + i)]) for i, each in enumerate(one + two)]
    report = audit(timed, dict(enumerate(ALL[:3])), partial=partial)
    assert (report.verdict, report.findings) == ("inconclusive", [])


@pytest.fixture(scope="module")
def served(day):
    """Two samples of a version and step, from the weights of a seed."""
    return lambda version, seed: [
        replace(each, steps={version: version}) for each in day({version: seed}, [[version] * 6])
    ]


def wrong_versions(*positions):
    return [(position, 0, "wrong_version") for position in positions]


@pytest.mark.parametrize(
    "weights", [ALL[:1], ALL[:2], [*ALL[:2], model(9)], {0: ALL[0]}, dict(enumerate(ALL[:2]))]
)
def test_two_digests_for_one_version_of_one_writer_are_a_finding(served, tmp_path, weights):
    samples = served(0, 0) + served(1, 9) + served(1, 1) * 2
    report = audit(record(tmp_path, samples, served(1, 1)), weights, partial=True)
    assert report.failed() == report.failed("digest") == {2, 3} and "restart" not in report.summary()
    assert [each.kind for each in report.findings if each.level == "digest"] == ["wrong_version"] * 2


def test_a_mapping_or_a_recorded_sync_outweighs_the_commoner_digest(served, digest, tmp_path):
    samples = served(0, 0) + served(1, 1) + served(1, 9) * 2
    assert audit(record(tmp_path / "a", samples), dict(enumerate(ALL[:2]))).failed() == {4, 5, 6, 7}
    folder = record(tmp_path / "b", samples, syncs=[(1, digest(1))])
    assert found(audit(folder, ALL[:1], partial=True)) == wrong_versions(4, 5, 6, 7)


def test_a_digest_is_compared_only_with_those_of_the_same_tensors(served, digest, tmp_path):
    def sample(version, claimed, adapter=None):
        each = served(version, 1)[0]
        sampling = each.sampling.model_copy(update={"adapter": adapter})
        return replace(each, digests={version: claimed}, sampling=sampling, dtype=None)

    base, towers = digest(1), "f" * 32
    syncs = [(1, base), (2, f"{base}+a2", "a"), (3, "+b3", "b")]
    sound = [sample(1, base), sample(1, towers), sample(1, f"{base}+a0", "a"), sample(1, f"{base}+b0", "b")]
    sound += [sample(2, f"{base}+a2", "a"), sample(2, f"{towers}+a2", "a"), sample(3, f"{base}+b3", "b")]
    assert not audit(record(tmp_path / "sound", sound, syncs=syncs), []).findings
    wrong = [sample(2, f"{base}+a0", "a"), sample(3, f"{base}+b0", "b"), sample(1, f"{digest(0)}+a0", "a")]
    wrong += [sample(1, towers[:-1] + "0"), sample(1, f"{base}+a9", "a")]
    assert found(audit(record(tmp_path / "wrong", sound + wrong, syncs=syncs), [])) == wrong_versions(
        *range(7, 12)
    )


@pytest.mark.parametrize("partial", [False, True])
def test_a_step_that_was_served_with_other_weights_than_its_snapshots(
    served, snapshot, digest, tmp_path, partial
):
    weights = [snapshot(f"step-{step}", step, step, step) for step in (0, 1)]
    stale = served(0, 0) + served(1, 0)
    for samples in (stale, stale + served(2, 1), record(tmp_path / "no syncs", stale)):
        report = audit(samples, weights, partial=partial)
        assert report.verdict == "inconclusive" and "has the weights of version 1, step 1" in report.summary()
    report = audit(record(tmp_path / "synced", stale, syncs=[(1, digest(1))]), weights, partial=partial)
    assert found(report) == wrong_versions(2, 3) and "recorded sync" in report.summary()

    redone = served(0, 0) + served(1, 2)
    folder = record(tmp_path / "redone", redone, syncs=[(1, digest(2))])
    assert audit(folder, [*weights, ALL[2]], partial=partial).ok
    assert audit(redone, [*weights, snapshot("again", 2, 1, 1)], partial=partial).ok


def test_a_snapshot_is_read_only_if_wanted_and_its_digest_is_verified(both, snapshot, monkeypatch):
    folders = [snapshot(f"all/{seed}", seed) for seed in range(7)]
    next(folders[6].glob("*.safetensors")).write_bytes(b"never read")
    report = audit(both, folders[0].parent)
    assert report.ok and f"not used: {folders[6]}" in report.caveats

    tensors = load_file(file := next(folders[4].glob("*.safetensors")))
    tensors["model.norm.weight"].view(torch.int32)[0] ^= 1
    save_file(tensors, file, {"format": "pt"})
    report = audit(both, folders, partial=True)
    assert not report.ok and not report.findings and f"{folders[4]} was changed" in report.summary()


@pytest.mark.parametrize("given", [".", "out"])
def test_a_trainers_output_folder_stands_for_its_checkpoints_too(both, tmp_path, given):
    for name, seed in {"out": 9, "out/checkpoint-1": 0, "out/checkpoint-2": 8, "out/.unfinished": 1}.items():
        tiny.save_model(tmp_path / name, seed)
    (other := tmp_path / "out/checkpoint-1/pooling").mkdir()
    (other / "config.json").write_text("{}")
    report = audit(both[:6], tmp_path / given, partial=True)
    assert report.ok and report.matched == {str(tmp_path / "out/checkpoint-1"): [0]}, report.summary()
    assert f"not used: {tmp_path / 'out'}, {tmp_path / 'out/checkpoint-2'}" in report.summary()
    assert f"skipped: {other}: cannot load" in report.summary()
    assert not audit(both[:6], tmp_path / given).ok
    assert not audit(both[:6], [ALL[0], tmp_path / "out/checkpoint-2"], partial=True).ok


def test_another_model_or_dtype_on_day_two(both, tmp_path):
    other = tiny.make_model(7, "gpt2").bfloat16()
    layout = read_layout(tiny.save_model(tmp_path, 7, "gpt2"), "bfloat16")
    claimed = {0: digests._digest(layout.tensors, WeightSource(other, layout).tensors())}
    samples = both[:2] + [
        replace(each, digests=claimed) for each in generate({0: other}, [0] * 6, prompts(2))
    ]
    report = audit(samples, [tmp_path, ALL[0]])
    assert report.ok and report.checked_tokens == 24 and not report.caveats, report.summary()


def test_a_longer_context_on_day_two_does_not_make_day_ones_samples_short(day, tmp_path):
    short = day(DAYS[0], [[0] * 6], max_tokens=12)
    longer = day(DAYS[0], [[0] * 12])
    assert audit(record(tmp_path / "two", short, longer), ALL[:1]).ok
    assert found(audit(record(tmp_path / "one", short + longer), ALL[:1])) == [(0, 6, "lost"), (1, 6, "lost")]


def test_a_writers_context_holds_for_all_its_versions(day, tmp_path):
    folder = record(tmp_path, day(DAYS[0], [[0] * 12]) + day(DAYS[0], [[1] * 6], max_tokens=12))
    for weights in (ALL[:2], dict(enumerate(ALL[:2]))):
        assert found(audit(folder, weights)) == [(2, 6, "lost"), (3, 6, "lost")]


def test_dropped_failed_and_repeated_samples_of_a_record_are_no_findings(day, tmp_path):
    whole = [replace(each, seed=5) for each in day(DAYS[0])]
    cut = [
        replace(
            s,
            token_ids=s.token_ids[:n],
            logprobs=s.logprobs[:n],
            versions=s.versions[:n],
            loss_mask=[],
            **end,
        )
        for s in whole[:2]
        for n in (0, 3)
        for end in ({"finish_reason": "aborted"}, {"finish_reason": "error", "error": "engine lost"})
    ]
    refused = replace(cut[1], prompt_ids=[10**9], digests={}, dtype=None)
    samples = [*cut, refused, *whole, *whole]
    folder = record(tmp_path, samples, samples, fates=("dropped", "failed", "filtered", "taken"))
    for weights in (ALL[:3], dict(enumerate(ALL[:3]))):
        report = audit(folder, weights)
        assert report.ok and report.checked_tokens == 2 * tokens(samples), report.summary()


@pytest.mark.parametrize("by_version", [False, True])
def test_a_folder_in_many_rounds_has_the_report_of_its_list(both, tmp_path, monkeypatch, by_version):
    samples = (both[:6] if by_version else both) * 3
    samples[14] = corrupt(samples[14], "doubled", 5)
    samples[16] = replace(samples[16], ledger_index=7, finish_reason="error")
    folder = record(tmp_path / "run", *(samples[at : at + 6] for at in range(0, len(samples), 6)))
    weights = {0: ALL[0], 1: ALL[1]} if by_version else [ALL[0], ALL[1], ALL[5]]
    whole = audit(load_trajectories(folder), weights, partial=True, control=both)
    monkeypatch.setattr(parts, "ROUND_BYTES", 15_000)
    monkeypatch.setattr(parts, "_UNSCORED_BYTES", 5_000)
    monkeypatch.setattr(recorded, "HELD_BYTES", 5_000)
    save_trajectories(tmp_path / "control.parquet", both)
    report = audit(folder, weights, partial=True, control=tmp_path / "control.parquet")

    assert found(report) == found(whole) and report.failed() == {14, 16}
    for name in ("checked_tokens", "unchecked", "stamps", "signs", "matched", "caveats"):
        assert getattr(report, name) == getattr(whole, name)
    assert [report.trajectories[each.trajectory] for each in report.findings] == [samples[14], samples[16]]
    assert list(report.trajectories) == report.trajectories[:] == whole.trajectories
    for ours, theirs in zip(report.errors, whole.errors, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert json.loads(report.to_json())["trajectories"] == len(samples) and "doubled" in render_html(report)


def test_the_parts_share_the_chance_of_a_false_alarm(both, monkeypatch):
    from rollout.alignment.given import GivenWeights
    from rollout.alignment.matching import Matcher

    monkeypatch.setattr(parts, "ROUND_BYTES", 30_000)
    given = GivenWeights(ALL, (), None, "float32")
    rounds = list(parts.divide((("", each) for each in both * 3 + both[:1]), given, Matcher(given), True))
    assert len(rounds) > 4 and sum(each.false_alarms * len(each.parts) for each in rounds) == pytest.approx(1)


def test_memory_does_not_grow_with_the_folder(both, tmp_path, monkeypatch):
    for module, name in ((parts, "ROUND_BYTES"), (parts, "_UNSCORED_BYTES"), (recorded, "HELD_BYTES")):
        monkeypatch.setattr(module, name, 200_000)

    def peak(count):
        save_trajectories(file := tmp_path / f"{count}.parquet", both[:1] + both[6:] * count)
        tracemalloc.start()
        try:
            assert audit(file, ALL[:1], partial=True).ok
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(400) < 1.3 * peak(80)


def test_bad_weights_are_refused_by_name(both, snapshot, tmp_path):
    (tmp_path / "empty").mkdir()
    (later := snapshot("later", 0) / MARKER).write_text('{"format": 3}')
    (damaged := snapshot("damaged", 0) / MARKER).write_text('{"format": 2, "digest": 5}')
    for weights, message in [
        ([tmp_path / "absent"], "no checkpoint folder"),
        ([tmp_path / "empty"], "has none in it"),
        ([ALL[0], 5], r"weights\[1\]: expected a model"),
        ([ALL[0].state_dict()], "is a state dict, so another"),
        ([{"x": torch.ones(1)}, ALL[0]], "differs from"),
        ([later.parent], "upgrade"),
        ([damaged.parent], "is damaged"),
    ]:
        with pytest.raises(InputError, match=message):
            audit(both, weights)
    with pytest.raises(InputError, match="no trajectory file"):
        audit(tmp_path / "empty", ALL)

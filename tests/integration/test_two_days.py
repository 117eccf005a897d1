"""Audits of runs whose versions start again, on real services."""

import copy
import json
from itertools import count, islice

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from rollout import Sampling, load_trajectories, save_trajectories
from rollout.alignment import audit
from rollout.cli import build
from rollout.sources.snapshot import Label, read_label
from tests import tiny
from tests.plant import corrupt
from tests.rig import Rig, fresh_model, prompts
from trainer_bridge import TrainerBridge

SAMPLING = Sampling(n=2, max_tokens=24, ignore_eos=True, seed=1)


def run_a_day(start, folder, first_step):
    """Two steps, and a job that crosses a sync with its KV. Returns the trainer's model and that job's samples."""
    model = fresh_model()
    with Rig(start, name="days") as rig, TrainerBridge(rig.client, model) as bridge:
        job = rig.hold(prompts(2), SAMPLING.model_copy(update={"max_tokens": 64}))
        with rig.client.stream(prompts(64), SAMPLING, batch_size=2, record=folder / "run") as stream:
            for step in (first_step, first_step + 1):
                model.load_state_dict(fresh_model().state_dict())
                bridge.snapshot(snapshot := folder / "snapshots" / f"step-{step}")
                assert (unsynced := read_label(snapshot)).version is None
                report = bridge.sync(step, clear_cache=False)
                bridge.snapshot(snapshot)
                assert read_label(snapshot) == Label(report.version, step, unsynced.digest)
                assert unsynced.digest == report.digest
                rig.client.resume()
                crossed = job.result()
                list(islice(stream, 4))
    assert all(each.stale_kv for each in crossed)
    save_trajectories(folder / "run" / f"crossed-{first_step}.parquet", crossed)
    return model


def test_two_services_are_audited_together(ray_cluster, tiny_folder, tmp_path):
    run, snapshots = tmp_path / "run", tmp_path / "snapshots"
    run_a_day(tiny_folder, tmp_path, 10)
    model = run_a_day(str(snapshots / "step-11"), tmp_path, 20)
    samples = load_trajectories(run)
    meanings = {pair for each in samples for pair in each.digests.items()}
    assert sorted(version for version, _ in meanings) == [0, 0, 1, 1, 2, 2]

    report = audit(run, [tiny_folder, snapshots])
    assert report.ok and report.checked_tokens == sum(len(each.token_ids) for each in samples), (
        report.summary()
    )
    assert report.matched[str(snapshots / "step-11")] == [0, 2] and set(report.stamps.values()) == {"digests"}

    def command(*arguments):
        return CliRunner().invoke(build(), ["audit", str(run), *map(str, arguments)])

    whole = command("-w", tiny_folder, "-w", snapshots, "--html", tmp_path / "page.html")
    assert whole.exit_code == 0 and (tmp_path / "page.html").exists(), whole.output
    assert command("-w", snapshots / "step-21").exit_code == 1
    some = command("-w", snapshots / "step-21", "--partial", "--json")
    assert some.exit_code == 0 and json.loads(some.stdout)["unchecked"], some.output

    by_version = audit(run, {0: snapshots / "step-11", 1: snapshots / "step-20", 2: model})
    assert (by_version.verdict, by_version.findings) == ("inconclusive", []) and by_version.checked_tokens

    position = max(
        i for i, each in enumerate(samples) if set(each.versions) == {2} and len(each.versions) > 9
    )
    samples[position] = corrupt(samples[position], "replaced", 5, token=samples[position].token_ids[5] ^ 1)
    found = audit(samples, [tiny_folder, snapshots]).findings
    assert [(each.trajectory, each.index) for each in found] == [(position, 5)]

    model.model.norm.weight.data[0] *= 1 + 1e-6
    wrong = audit(run, [tiny_folder, *sorted(snapshots.iterdir())[:-1], model], partial=True)
    assert not wrong.ok and "weights[4] has the digest of no trajectory" in wrong.summary()


@pytest.mark.parametrize("with_agent", [False, True])
def test_no_fate_of_a_group_is_a_finding(rig, tmp_path, with_agent):
    async def play(episode, _):
        for _ in range(2):
            await episode.agenerate(short)
            episode.observe([7, 8])
        if next(runs) % 5 == 0:
            raise RuntimeError("the sandbox broke")
        return 1.0

    models, runs, short = (
        [fresh_model() for _ in range(4)],
        count(),
        Sampling(max_tokens=20, ignore_eos=True, seed=1),
    )
    options = {"agent": play} if with_agent else {}
    rows = [*prompts(1, 600), *prompts(200)]  # the first is too long
    rig.sync(models[0])
    with rig.client.stream(
        rows,
        SAMPLING,
        max_staleness=0,
        batch_size=4,
        stragglers="drop",
        keep=lambda group: group.prompt_index % 3,
        record=tmp_path,
        **options,
    ) as stream:
        for model in models[1:]:
            list(islice(stream, 3))
            rig.sync(model)
        next(stream)
    assert set(pq.read_table(tmp_path)["fate"].to_pylist()) == {"taken", "filtered", "dropped", "failed"}
    sampled = sum(sum(each.loss_mask) for each in load_trajectories(tmp_path))
    for weights in (models, rig.weights):
        report = audit(tmp_path, weights)
        assert report.ok and report.checked_tokens >= sampled and not report.unchecked, report.summary()


@pytest.mark.parametrize("form", ["models", "snapshots"])
def test_an_adapter_is_put_on_the_base_that_its_digest_names(small_team, tmp_path, form):
    rig, short = small_team, Sampling(max_tokens=6, ignore_eos=True)
    rig.sync(first := fresh_model())
    adapted = rig.adapter()
    with TrainerBridge(rig.client, adapted, adapter="a") as bridge:
        bridge.snapshot(tmp_path / "a")
        assert (unsynced := read_label(tmp_path / "a")).version is None
        report = bridge.sync(3)
        bridge.snapshot(tmp_path / "a")
    rig.weights[report.version] = adapted
    assert read_label(tmp_path / "a") == Label(report.version, 3, report.digest)
    assert report.digest.endswith(unsynced.digest)

    def sample():
        return rig.client.generate(prompts(2), [short, short.model_copy(update={"adapter": "a"})])

    samples = sample()
    rig.sync(second := fresh_model())
    samples += sample()
    decoy = tiny.with_lora(copy.deepcopy(first), 1)
    weights = [decoy, second, adapted] if form == "models" else [tmp_path / "a", second, first]
    found = audit(samples, weights)
    assert found.ok and found.checked_tokens == 24 and found.max_error < 1e-4, found.summary()
    assert set(found.stamps.values()) == {"digests"}
    assert not (lacking := audit(samples, [decoy, second])).ok and lacking.checked_tokens == 12

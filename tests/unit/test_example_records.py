import json
import runpy
from pathlib import Path
from types import SimpleNamespace

records = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "records.py")))


def test_a_new_run_keeps_the_logs_of_those_that_ended_before_a_checkpoint(tmp_path):
    for run in range(3):
        log, _ = records.open_run(tmp_path, resume=False)
        records.write_log(tmp_path, log | {"steps": [run]})
    steps = {file.name: json.loads(file.read_text())["steps"] for file in tmp_path.iterdir()}
    assert steps == {"log-1.json": [0], "log-2.json": [1], "log.json": [2]}


def test_a_new_run_gets_a_new_record_and_a_resumed_one_keeps_its_own(tmp_path):
    for _ in range(2):
        records.open_run(tmp_path)
        (tmp_path / "record").mkdir()
    first_format = {"format": 1, "steps": [{"reward": 0.5, "paused_s": None}]}
    records.write_checkpoint(tmp_path, first_format, Path.mkdir)
    log, _ = records.open_run(tmp_path, resume=True)
    assert sorted(folder.name for folder in tmp_path.glob("record*")) == ["record", "record-1"]
    assert log["steps"][0]["reward/mean"] == 0.5


def test_a_checkpoint_replaces_the_one_before(tmp_path):
    def save(folder):
        folder.mkdir()
        (folder / "weights").write_text(folder.name)

    log, _ = records.open_run(tmp_path, resume=False)
    for steps in ([0], [0, 1]):
        records.write_checkpoint(tmp_path, log | {"steps": steps}, save)
    (latest,) = tmp_path.iterdir()
    assert records.open_run(tmp_path, resume=True) == (log | {"steps": [0, 1]}, latest)

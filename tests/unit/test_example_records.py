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


def test_a_checkpoint_replaces_the_one_before(tmp_path):
    def save(folder):
        folder.mkdir()
        (folder / "weights").write_text(folder.name)

    log, _ = records.open_run(tmp_path, resume=False)
    for steps in ([0], [0, 1]):
        records.write_checkpoint(tmp_path, log | {"steps": steps}, save)
    (latest,) = tmp_path.iterdir()
    assert records.open_run(tmp_path, resume=True) == (log | {"steps": [0, 1]}, latest)

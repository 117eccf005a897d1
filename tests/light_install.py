"""Trainers' environments, which the Makefile builds with the light install, and a user who works in one."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from tests import tiny
from tests.integration.test_operations import ROOT, User

PACKAGES = ("rollout", "scheduler_ext", "trainer_bridge")


def environment(name):
    """`light` has verl's transformers and peft. `verl` has verl itself."""
    stamp = Path(".venv", name, ".installed")
    if not (ROOT / stamp).exists():
        pytest.skip(f"`make {stamp}` builds this environment")
    return ROOT / stamp.parent


def command(env, function, *arguments):
    """The command that calls a function of `tests.light_trainer` in that environment."""
    given = json.dumps(arguments, default=str)
    code = f"import json, tests.light_trainer as t; t.{function}(*json.loads({given!r}))"
    return [env / "bin/python", "-c", code]


def copy_checkout(folder):
    """A build leaves files in its source tree, so it gets a copy."""
    for name in (*PACKAGES, "light"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "build"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


class Trainer(User):
    """A user whose commands run in a trainer's environment. `service` is the `rollout` command of the full one."""

    def __init__(self, name):
        self.prefix = environment(name)
        super().__init__()
        self.config, self.service = self.root / "service.yaml", Path(sys.executable).with_name("rollout")
        self.env["PATH"] = f"{self.prefix / 'bin'}:{os.defpath}"

    def write_config(self, kind):
        settings = {"model": tiny.save_model(self.root / kind, kind=kind), "name": "light", "cpu_threads": 1}
        settings |= {"max_model_len": 512, "lora": {"max_rank": 8}}
        settings["engine_args"] = {"max_num_seqs": 8, "kv_cache_memory_bytes": 1 << 26}
        self.config.write_text(yaml.safe_dump(settings))

    def call(self, function, *arguments):
        return self.run(*command(self.prefix, function, *arguments))[0]

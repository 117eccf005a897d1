"""Builds a trainer's environment with the light install and verl. As a script, it only fills uv's cache."""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PACKAGES = ("rollout", "scheduler_ext", "trainer_bridge")
VERL = "verl==0.9.1"


def project(folder):
    return tomllib.loads((ROOT / folder / "pyproject.toml").read_text())


def requirements(folder):
    """The dependencies of the distribution in that folder, by name."""
    listed = map(Requirement, project(folder)["project"]["dependencies"])
    return {canonicalize_name(each.name): each for each in listed}


def modules_outside(wanted):
    """The top-level modules here that an environment with only these requirements would lack."""
    brought, queue = set(), list(wanted)
    while queue:
        requirement = queue.pop()
        for extra in ("", *requirement.extras):
            if (key := (canonicalize_name(requirement.name), extra)) not in brought:
                brought.add(key)
                needs = map(Requirement, metadata.requires(requirement.name) or ())
                queue += [each for each in needs if not each.marker or each.marker.evaluate({"extra": extra})]
    names = {name for name, _ in brought}
    return sorted(
        module
        for module, owners in metadata.packages_distributions().items()
        if names.isdisjoint(map(canonicalize_name, owners)) and module not in (*PACKAGES, "tests")
    )


def copy_checkout(folder):
    """A build leaves files in its source tree, so it gets a copy."""
    for name in (*PACKAGES, "light"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "build"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def uv(*arguments, cwd=None):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], cwd=cwd, check=True)


def build(folder):
    """Run the manual's command in a new environment, and return that environment's folder."""
    env, ray = folder / "env", f"ray=={metadata.version('ray')}"
    uv("venv", "--python", sys.executable, env)
    uv("pip", "install", "--python", env, "./light", ray, VERL, cwd=copy_checkout(folder / "checkout"))
    return env


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        build(Path(scratch))

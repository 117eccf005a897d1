"""Holds every use of vLLM that can be seen in our source against the installed vLLM's signatures.

The uses are found in the source, so a new one is checked with no entry here. What signatures cannot show is left to
the tests on real engines, and to `tests/unit/test_private_names.py`.
"""

import ast
import importlib
import inspect
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pkgutil import resolve_name

import pytest

from rollout.engine import vllm_patches
from rollout.engine.cpu import engine_env
from rollout.engine.cpu import patches as cpu_patches
from scheduler_ext import patches
from scheduler_ext.patches import Patch, PatchError

ROOT = Path(__file__).parents[2]
SOURCES = {
    path: path.read_text() for name in ("rollout", "scheduler_ext") for path in (ROOT / name).rglob("*.py")
}
PATCHES = [
    (module.__name__.rpartition(".")[2], name, patch)
    for module in (patches, vllm_patches, cpu_patches)
    for name, patch in vars(module).items()
    if isinstance(patch, Patch)
]


def imported(tree):
    """What each name that a module imports from vLLM stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.partition(".")[0] == "vllm":
            for alias in node.names:
                yield alias.asname or alias.name, node.module, alias.name


def faults_in(source):
    """The imports, calls and overrides in some source that do not fit vLLM."""
    tree, names = ast.parse(source), {}
    for local, module, name in imported(tree):
        try:
            owner = importlib.import_module(module)
            names[local] = getattr(owner, name) if hasattr(owner, name) else resolve_name(f"{module}.{name}")
        except (ImportError, AttributeError):
            yield f"{module} has no {name}"
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in names:
            yield from call_faults(node, names[node.func.id])
        elif isinstance(node, ast.ClassDef):
            for base in filter(None, (names.get(getattr(each, "id", None)) for each in node.bases)):
                yield from override_faults(node, base)


def call_faults(call, function):
    given = [each for each in call.args if not isinstance(each, ast.Starred)]
    keywords = {each.arg: None for each in call.keywords if each.arg}
    complete = len(given) + len(keywords) == len(call.args) + len(call.keywords)
    try:
        signature = inspect.signature(function)
        (signature.bind if complete else signature.bind_partial)(*given, **keywords)
    except TypeError as error:
        yield f"{call.func.id}: {error}"


def override_faults(subclass, base):
    """A method that calls `super()` must exist in the base, and each override must take what the base's takes."""
    for method in subclass.body:
        if not isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef) or method.name.startswith("__"):
            continue
        theirs = inspect.getattr_static(base, method.name, None)
        if theirs is None and f"super().{method.name}(" in ast.unparse(method):
            yield f"{base.__name__} has no {method.name}"
        if not inspect.isfunction(theirs := getattr(theirs, "__func__", theirs)):
            continue
        ours = method.args
        by_place, by_name = len(ours.args), {each.arg for each in ours.args + ours.kwonlyargs}
        for place, (name, parameter) in enumerate(inspect.signature(theirs).parameters.items()):
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if not (variadic or place < by_place or name in by_name or ours.vararg or ours.kwarg):
                yield f"{subclass.name}.{method.name} does not take {name}"


def survey(sources):
    os.environ.update(engine_env("triton"))
    found = {name: sorted(set(faults_in(source))) for name, source in sources.items()}
    for _, name, patch in PATCHES:
        try:
            patch.stock()
        except PatchError as error:
            found[name] = [str(error)]
    return {name: faults for name, faults in found.items() if faults}


OUTDATED = """
from vllm.v1.engine import EngineCoreOutput, Gone
from vllm.v1.core.sched.scheduler import Scheduler

EngineCoreOutput("id", [], new_logprobs=None)

class Ours(Scheduler):
    def add_request(self): ...
    def moved(self):
        super().moved()
"""


@pytest.fixture(scope="module")
def faults():
    """In a process of its own, since vLLM picks its platform at import."""
    sources = {str(path.relative_to(ROOT)): source for path, source in SOURCES.items()}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(survey, sources | {"outdated": OUTDATED}).result()


def test_each_import_call_override_and_patch_fits_the_installed_vllm(faults):
    assert {name: found for name, found in faults.items() if name != "outdated"} == {}


def test_source_that_was_written_for_another_vllm_is_found_out(faults):
    assert faults["outdated"] == [
        "EngineCoreOutput: got an unexpected keyword argument 'new_logprobs'",
        "Ours.add_request does not take request",
        "Scheduler has no moved",
        "vllm.v1.engine has no Gone",
    ]


def test_each_patch_is_declared_once_and_applied():
    source = "".join(SOURCES.values())
    assert [name for module, name, _ in PATCHES if not re.search(rf"\b{module}\.{name}\b", source)] == []
    assert len({patch.target for *_, patch in PATCHES}) == len(PATCHES)


@pytest.mark.parametrize(
    ("target", "takes", "cause"),
    [
        ("json:moved", None, "lacks json:moved, needed to test"),
        ("json.moved:dumps", None, "lacks"),
        ("json:JSONEncoder.moved", "", "lacks"),
        ("json:JSONEncoder.encode", "o, indent", r"takes \(o\)"),
        ("json:dumps", "obj", r"takes \(obj, skipkeys"),
        ("json:dumps", "value, ...", "takes"),
    ],
)
def test_a_patch_of_something_that_moved_or_changed_is_refused(target, takes, cause):
    with pytest.raises(PatchError, match=cause):
        Patch(target, takes, "to test").apply(None)

"""The shape of the source: which way imports run, and that each class says what it is."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ("scheduler_ext", "rollout", "trainer_bridge")
"""Each may import those before it."""
PLAYS_THE_TRAINER = {"rollout.cli.demo", "rollout.cli.operate", "rollout.cli.checks"}
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): (
        path,
        ast.parse(path.read_text()),
    )
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}


def imports(module):
    """The project's modules that it imports anywhere: also inside functions, and for type checking."""
    path, tree = TREES[module]
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            parts = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            base = ".".join(filter(None, [*parts, node.module]))
            found |= {name if (name := f"{base}.{alias.name}") in TREES else base for alias in node.names}
    return found & TREES.keys()


def test_no_imports_form_a_circle():
    assert set(
        graphlib.TopologicalSorter({module: imports(module) for module in TREES}).static_order()
    ) == set(TREES)


def test_imports_run_from_the_bridge_to_the_service_to_the_scheduler():
    def level(module):
        return PACKAGES.index(module.partition(".")[0])

    upward = {module for module in TREES if any(level(other) > level(module) for other in imports(module))}
    assert upward == PLAYS_THE_TRAINER


def test_each_class_has_a_docstring():
    classes = [
        (module, node)
        for module, (_, tree) in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    ]
    assert [f"{module}.{node.name}" for module, node in classes if not ast.get_docstring(node)] == []

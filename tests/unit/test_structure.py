"""The shape of the source: which way imports run, and that each class says what it is."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ("scheduler_ext", "rollout", "trainer_bridge")
ORDER = """
    scheduler_ext errors common sampling types config storage show models protocol weights sources prompts cluster
    engine controller client service rollout alignment checks trainer_bridge gateway cli __main__
""".split()  # noqa: SIM905
"""The packages, and the folders and modules of `rollout`. Each may import only those before it."""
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


def folder(module):
    package, *rest = module.split(".")
    return rest[0] if package == "rollout" and rest else package


def test_each_folder_imports_only_those_before_it():
    upward = [
        (module, other)
        for module in TREES
        for other in imports(module)
        if ORDER.index(folder(other)) > ORDER.index(folder(module))
    ]
    assert upward == []


def test_the_code_that_moves_weights_knows_neither_ray_nor_vllm():
    def libraries(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in (
                    [node.module] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
                ):
                    yield name.partition(".")[0]

    used = {
        name for module, (_, tree) in TREES.items() if folder(module) == "weights" for name in libraries(tree)
    }
    assert "torch" in used and not used & {"ray", "vllm"}


def test_each_class_name_has_one_meaning():
    names = Counter(
        node.name.lstrip("_")
        for _, tree in TREES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_each_class_has_a_docstring():
    classes = [
        (module, node)
        for module, (_, tree) in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    ]
    assert [f"{module}.{node.name}" for module, node in classes if not ast.get_docstring(node)] == []

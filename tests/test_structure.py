"""Imports run one way, and private interfaces of other libraries stay in their files."""

import ast
from pathlib import Path

import pytest

import normkit

SOURCE = Path(normkit.__file__).parent
# A module may import from its own line and from those below it. The longest name that matches counts.
LEVELS = [
    "__main__ _cli",
    "torch",  # its __init__, and the tools
    "torch._convert",
    "torch._fusions",
    "torch._layers numpy",
    "torch._modules",
    "torch.functional",
    "torch._run",
    "_backends",
    "torch._compat",
    "_core _moved __init__",
]
NEVER = {
    "numpy": ("torch", "_backends.triton", "_backends.cpu.joint"),
    "torch": ("numpy",),
    "_backends.cpu": ("_backends.triton", "torch"),
    "_backends.triton": ("_backends.cpu",),
}
PRIVATE_FILES = {"torch._compat.private", "torch._compat.patches", "_backends.cpu.compiler", "_backends.triton.runtime"}
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text("utf-8")
    )
    for path in SOURCE.rglob("*.py")
}


def level(module):
    names = {name: place for place, line in enumerate(LEVELS) for name in line.split()}
    return names[max((name for name in names if f"{module}.".startswith(f"{name}.")), key=len)]


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(tree):
    for name in imports(tree):
        if name.startswith("normkit."):
            name = name.removeprefix("normkit.")
            yield name if name in MODULES else name.rpartition(".")[0]


def test_imports_run_downwards():
    pairs = [(module, other) for module, tree in MODULES.items() for other in own_imports(tree)]
    assert len(pairs) > len(MODULES)
    assert [(module, other) for module, other in pairs if level(other) < level(module)] == []
    assert [
        (a, b) for a, b in pairs for part, others in NEVER.items() if a.startswith(part) and b.startswith(others)
    ] == []


def test_there_are_no_cycles():
    import graphlib

    graph = {module: set(own_imports(tree)) for module, tree in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize("library", ["torch", "numba", "triton"])
def test_private_names_of_other_libraries_stay_in_their_files(library):
    def private_names(tree):
        dotted = [*imports(tree), *(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))]
        return [name for name in dotted if name.startswith(f"{library}.") and "._" in name.replace(".__", "")]

    assert {module for module, tree in MODULES.items() if private_names(tree)} <= PRIVATE_FILES

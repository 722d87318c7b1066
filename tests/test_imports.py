"""Imports run downwards, as docs/architecture.md draws them."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "src" / "haloconv"
LAYERS = [  # from the top; "" is the package itself
    "__main__",
    "_cli",
    "_export",
    "_bench",
    "",
    "torch vulkan",
    "_api",
    "_autodiff",
    "_runtime",
    "_arguments _planning",
    "_arrays",
    "_backends",
    "_core",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split() or [""]}
FILES = {str(path.relative_to(PACKAGE)): path for path in sorted(PACKAGE.rglob("*.py"))}


def imported(path):
    """The parts after "haloconv" of each name that it imports, at its top or anywhere else."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((start + alias.name).split(".") for alias in node.names)
            yield from (parts[1:] or [""] for parts in names if parts[0] == "haloconv")


@pytest.mark.parametrize("folder", sorted({Path(name).parts[0] for name in FILES}))
def test_imports_run_downwards(folder):
    own = "" if folder == "__init__.py" else folder.removesuffix(".py")
    for name, path in FILES.items():
        if Path(name).parts[0] == folder:
            upwards = [parts for parts in imported(path) if parts[0] != own and DEPTH[parts[0]] <= DEPTH[own]]
            assert not upwards, name


@pytest.mark.parametrize("backend", ["cpu", "cuda", "vulkan"])
def test_back_ends_do_not_import_each_other(backend):
    others = {"cpu", "cuda", "vulkan"} - {backend}
    for path in (PACKAGE / "_backends" / backend).rglob("*.py"):
        assert not [parts for parts in imported(path) if parts[0] == "_backends" and others & set(parts[1:2])], path

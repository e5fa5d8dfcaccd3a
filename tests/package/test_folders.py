"""The order of the package's folders, which no tool checks."""

import ast
import graphlib

import rigs

PACKAGE = rigs.ROOT / "jax_moe_comm"
# Each imports only from itself and from those before it.
ORDER = [
    "_base",
    *("_plan", "_stored", "_route", "_quantized", "_layouts"),
    "_runtime",
    "_transports",
    "_ops",
    "_collectives",
    "_group",
    "_matmul",
    "_parts",
    "_experts",
    "_checkpoints",
    "_layer",
    "__init__",
    "nnx",
    "_doctor",
    "__main__",
]
MODULES = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}


def imported_by(module):
    """Also from inside functions. A name that is no module counts for the one that it is in."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), module
            prefix = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
            for alias in node.names:
                package, *parts = *prefix, *alias.name.split(".")
                if package == "jax_moe_comm":
                    owners = parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]
                    yield next(tuple(owner) for owner in owners if tuple(owner) in MODULES)


def test_each_folder_imports_only_those_before_it():
    assert {module[0] for module in MODULES} == set(ORDER)
    for module in MODULES:
        later = {
            other for other in imported_by(module) if ORDER.index(other[0]) > ORDER.index(module[0])
        }
        assert not later, module


def test_no_modules_import_each_other():
    graph = {module: set(imported_by(module)) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_nnx_imports_flax():
    users = {
        module[0]
        for module, path in MODULES.items()
        if "import flax" in path.read_text() or "from flax" in path.read_text()
    }
    assert users == {"nnx"}

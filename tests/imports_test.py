"""The package's layers, as docs/architecture.md has them. Bazel's visibility does this for C++."""

import ast
from pathlib import Path

import pocketpod

TOP_TO_BOTTOM = [
    "pytest_plugin",
    "__main__ cli",
    "__init__ planning",
    "launch",
    "inspection testing",
    "activation exiting plugin startup",
    "report",
    "hosts",
    "sharding transfer",
    "engine",
    "executors",
    "compiler",
    "analysis",
    "compat",
    "tpu",
    "file_guard",
    """_native config dtypes errors forking hlo import_hooks os_hooks shared_modules topology
    version""",
]
DEPTH = {name: depth for depth, names in enumerate(TOP_TO_BOTTOM) for name in names.split()}


def imports():
    """Each as its file's layer, its place, and the parts of the name that it imports."""
    root = Path(pocketpod.__file__).parent
    files = [*root.rglob("*.py")]
    assert {file.relative_to(root).parts[0] for file in files} >= {"compat", "engine"}
    for file in files:
        layer = file.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
                for alias in node.names:
                    yield layer, f"{file}:{node.lineno}", start + alias.name.split(".")


def test_no_module_imports_from_a_layer_above_it():
    upward = [
        place
        for layer, place, name in imports()
        if name[0] == "pocketpod" and name[1:] and DEPTH[name[1]] < DEPTH[layer]
    ]
    assert upward == []


def test_only_compat_imports_what_is_private_to_jax():
    layers = {
        layer
        for layer, _, name in imports()
        if name[0] == "jaxlib" or (name[0] == "jax" and any(part[0] == "_" for part in name))
    }
    assert layers == {"compat"}

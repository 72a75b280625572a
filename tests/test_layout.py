"""The package's layers import in one direction, and only the bridge imports ms-swift."""

import ast
from pathlib import Path

import pytest

import swift_ext

PACKAGE = Path(swift_ext.__file__).parent
LAYERS = [
    "errors",
    "geometry",
    "settings",
    "launch",
    "ledger",
    "tags",
    "media",
    "cells",
    "records",
    "modeling",
    "families",
    "batching",
    "bridge",
    "check",
    "chat",
    "demo",
    "plugin",
    "cli",
    "__main__",
]
FILES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")


def imports(file):
    for node in ast.walk(ast.parse((PACKAGE / file).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


@pytest.mark.parametrize("file", FILES, ids=str)
def test_imports(file):
    layer = file.parts[0].removesuffix(".py")
    for top, *rest in imports(file):
        assert top != "swift" or layer == "bridge"
        assert top not in ("torch", "PIL", "transformers") or layer != "geometry"
        if top == "swift_ext" and rest and rest[0] not in swift_ext.__all__:
            assert LAYERS.index(rest[0]) <= LAYERS.index(layer)
            if len(file.parts) == 3 and layer == rest[0] == "families":
                assert rest[1] in ("base", file.parts[1])

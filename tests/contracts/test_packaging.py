"""What someone who has only the wheel needs of it: every package that it imports, and messages that stand alone."""

import ast
import re
import sys
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT

tomllib = pytest.importorskip("tomllib")

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TREES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in ROOT.glob("swift_ext/**/*.py")}


def names(requirements):
    return {canonicalize_name(Requirement(each).name) for each in requirements}


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_imported_package_is_declared():
    extras = (each for extra, listed in PROJECT["optional-dependencies"].items() if extra != "test" for each in listed)
    declared, providers = names([*PROJECT["dependencies"], *extras]), packages_distributions()
    # vLLM loads our plugin for it, from an environment of its own. Its pins keep it from being an extra.
    declared.add("vllm")
    undeclared = {
        module: str(path)
        for path, tree in TREES.items()
        for module in set(imported(tree)) - {"swift_ext", *sys.stdlib_module_names}
        if not declared & names(providers.get(module, [module]))
    }
    assert not undeclared


def test_what_a_documented_flag_needs_is_declared():
    """ms-swift imports jieba for --predict_with_generate, and does not declare it."""
    assert "jieba" in names(PROJECT["dependencies"])


def test_no_message_cites_a_page_that_the_wheel_lacks():
    citing = []
    for path, tree in TREES.items():
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        texts = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in docstrings)
        citing += [f"{path}:{node.lineno}" for node in texts if re.search(r"docs/[\w-]+\.md", str(node.value))]
    assert not citing

"""pyproject.toml against what the code imports."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
MODULES = {"PyYAML": "yaml"}
PEERS = {"liger_kernel", "unsloth"}  # The benchmarks compare with them where they are installed.


def declared(extra):
    found = set()
    for requirement in PROJECT["dependencies"] + PROJECT["optional-dependencies"][extra]:
        name, inner = re.match(r"([\w-]+)(?:\[(\w+)\])?", requirement).groups()
        found |= declared(inner) if name == "distfuse" else {MODULES.get(name, name)}
    return found


def imported(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("folder", "extra"), [("distfuse", "qlora"), ("launch", "train"), ("benchmarks", "qlora"), ("tests", "dev")]
)
def test_every_package_that_is_imported_is_declared(folder, extra):
    ours = {"distfuse", "tests"} | {path.stem for name in ("launch", "benchmarks") for path in (ROOT / name).iterdir()}
    assert set(imported(folder)) - sys.stdlib_module_names - ours - PEERS - declared(extra) == set()

"""The package as a whole: its layers, its imports, and its wheel."""

import ast
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import distfuse
from distfuse.hf.patches import PATCHES

ROOT = Path(__file__).parent.parent
LAYERS = [
    "internals",
    "kernels",
    "compile",
    "mesh",
    "capture",
    "hf",
]  # The rest lies above them all.


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def height(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def test_layers_import_only_downwards_and_private_names_only_in_internals():
    wrong = []
    for path in (ROOT / "distfuse").rglob("*.py"):
        layer = path.relative_to(ROOT).parts[1]
        for name in imports_of(path):
            package, *rest = name.split(".")
            upwards = package == "distfuse" and height(rest[0] if rest else "") > height(layer)
            private = package in ("torch", "triton") and any(part.startswith("_") for part in rest)
            wrong += [f"{path}: {name}"] * (upwards or (private and layer != "internals"))
    assert wrong == []


OTHERS = re.compile(r"transformers|peft|accelerate|\btrl|bitsandbytes|\blora_|base_layer", re.IGNORECASE)


def names_and_strings_of(path):
    """All of its code but comments and docstrings."""
    tree = ast.parse(path.read_text())
    prose = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if node not in prose:
            yield from (value for _, value in ast.iter_fields(node) if isinstance(value, str))


def test_only_hf_knows_the_hugging_face_libraries():
    paths = [path for path in (ROOT / "distfuse").rglob("*.py") if path.relative_to(ROOT).parts[1] != "hf"]
    found = {(path.name, text) for path in paths for text in names_and_strings_of(path) if OTHERS.search(text)}
    assert found == {("run.py", "an accelerate config to honour"), ("run.py", "distfuse.hf.accelerate_config")}


def test_no_two_modules_of_hf_import_each_other():
    paths = (ROOT / "distfuse").rglob("*.py")
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    edges = {(name, x) for name, path in modules.items() for i in imports_of(path) for x in (i, i.rpartition(".")[0])}
    assert sorted(pair for pair in edges if pair[::-1] in edges and pair[0].startswith("distfuse.hf")) == []


@pytest.mark.parametrize("target", PATCHES)
def test_what_the_table_of_patches_lists_exists(target):
    assert callable(pkgutil.resolve_name(target))


def test_a_compiled_module_that_the_first_release_pickled_loads_and_compiles_again():
    model, x, want = torch.load(ROOT / "tests" / "released" / "compiled_module.pt", weights_only=False)
    torch.testing.assert_close(model(x), want)
    torch.testing.assert_close(distfuse.jit(model, strict=True)(x), want)


def test_the_public_surface_is_listed_in_the_docs():
    listed = (ROOT / "docs" / "interface.md").read_text()
    assert [name for name in distfuse.__all__ if f"`{name}" not in listed] == []


TRAIN = """
import sys
import distfuse, torch
assert distfuse.__file__.startswith(sys.argv[1])
assert not {"transformers", "peft", "accelerate", "mpi4py"} & set(sys.modules)
torch.manual_seed(0)
model = distfuse.jit(torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)), strict=True)
optimizer, x, losses = torch.optim.SGD(model.parameters(), 0.1), torch.randn(32, 4), []
error = torch.compile(lambda y: (y - x.sum(1, keepdim=True)).square().mean(), backend="distfuse")
for _ in range(20):
    optimizer.zero_grad()
    losses.append(error(model(x)))
    losses[-1].backward()
    optimizer.step()
assert losses[-1] < losses[0] / 5 and distfuse.explain(model).fusions
"""


def test_installed_from_a_wheel_it_trains_a_model_with_only_torch_and_triton_imported(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "distfuse", source / "distfuse")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
    subprocess.run([*install, "--target", site, source], check=True)
    environment = os.environ | {"PYTHONPATH": str(site), "DISTFUSE_EXECUTOR": "interpreter"}
    subprocess.run([sys.executable, "-c", TRAIN, site], cwd=tmp_path, env=environment, check=True)

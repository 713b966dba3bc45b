"""The package as a whole: its layers, its imports, and its wheel."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import distfuse

ROOT = Path(__file__).parent.parent
LAYERS = ["internals", "kernels", "compile", "mesh"]  # Whatever else is in the package lies above them all.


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
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    environment = os.environ | {"PYTHONPATH": str(site), "DISTFUSE_EXECUTOR": "interpreter"}
    subprocess.run([sys.executable, "-c", TRAIN, site], cwd=tmp_path, env=environment, check=True)

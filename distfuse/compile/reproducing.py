"""A failure of the compiler leaves a script that fails in the same way. It holds ops and shapes, and no tensor."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import triton

from distfuse.compile import ops
from distfuse.compile.errors import CompileError
from distfuse.compile.extents import Atom, Polynomial, render
from distfuse.compile.ir import Graph
from distfuse.compile.target import Target

_HEAD = """from math import inf, nan

import torch

from distfuse.compile.extents import maximum, minimum, symbol
from distfuse.compile.ir import Graph, Origin, TensorType, located
from distfuse.compile.ops import OPS, Foreign, Operand, PlanDevice
from distfuse.compile.pipeline import compile_graph
from distfuse.compile.runtime.building import build
from distfuse.compile.target import Target
"""
_TAIL = """for plan in filter(None, (program.forward, program.backward)):
    for kernel in plan.kernels.values() if plan.target.executor == "triton" else ():
        build(kernel, plan.target)
"""


@contextmanager
def leaving_script(script: Callable[[], str]) -> Iterator[None]:
    """Write the script if a stage fails inside, and name it in the error. The innermost one is kept."""
    try:
        yield
    except CompileError as error:
        if getattr(error, "stage", None) and not hasattr(error, "script"):
            with suppress(OSError):  # The failure itself matters more.
                error.script = path = _saved(script())  # type: ignore[attr-defined]
                error.args = (f"{error} (the script {path} reproduces this: it holds Python numbers, and no tensor)",)
        raise


def _saved(script: str) -> str:
    versions = f"torch {torch.__version__} and triton {triton.__version__}"
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="distfuse_", suffix=".py", delete=False) as file:
        file.write(f"# A failure of distfuse, with {versions}. Script format 1.\n{script}")
    return file.name


def script_of(graph: Graph, target: Target, results: int | None = None, mutated: Sequence[int] = ()) -> str:
    """Builds the graph and compiles it, on any machine."""
    names = {value: f"v{number}" for number, value in enumerate(graph.values)}
    lines = [_HEAD]
    for value in graph.values:
        attrs = {"type": value.type, **value.attrs} if value.op == "input" else value.attrs
        arguments = [*(names[arg] for arg in value.args), *(f"{key}={_spelled(x)}" for key, x in attrs.items())]
        line = f"{names[value]} = OPS[{value.op!r}].build({', '.join(arguments)})"
        checkpoint = value.origin and value.origin.checkpoint
        lines.append(f"with located(Origin(checkpoint={checkpoint})):\n    {line}" if checkpoint else line)
    inputs, outputs = (", ".join(map(names.__getitem__, values)) for values in (graph.inputs, graph.outputs))
    lines.append(f"graph = Graph.of([{inputs}], [{outputs}], {graph.symbols!r})")
    lines.append(f"program, _ = compile_graph(graph, {_spelled(target)}, {results}, {list(mutated)})")
    return "\n".join([*lines, _TAIL])


def _spelled(thing: Any) -> str:
    if isinstance(thing, Polynomial):
        return render(thing, _spelled_atom)
    if isinstance(thing, tuple | list):
        return f"({', '.join(map(_spelled, thing))}{',' * (len(thing) == 1)})"
    if isinstance(thing, dict):
        return f"{{{', '.join(f'{key!r}: {_spelled(x)}' for key, x in thing.items())}}}"
    if isinstance(thing, torch.device):
        return f"torch.{thing!r}"
    if isinstance(thing, ops.Foreign):
        return "Foreign(print)"  # Compiling never calls it.
    if isinstance(thing, None | int | float | complex | str | torch.dtype | torch.layout | torch.memory_format):
        return repr(thing)
    if type(thing).__module__.startswith("distfuse.") and dataclasses.is_dataclass(thing):
        fields = (_spelled(getattr(thing, field.name)) for field in dataclasses.fields(thing))
        return f"{type(thing).__name__}({', '.join(fields)})"
    return repr(type(thing).__name__)  # Only passed on to torch, and it might hold data.


def _spelled_atom(atom: Atom) -> str:
    if atom.kind == "symbol":
        return f"symbol({atom.text!r}, {atom.hint}, {atom.signed})"
    a, b = map(_spelled, atom.operands)
    return f"{atom.kind}imum({a}, {b})" if atom.kind in ("min", "max") else f"(({a}) {atom.kind} ({b}))"

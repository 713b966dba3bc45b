"""Which of the user's functions a fusion comes from."""

from __future__ import annotations

import ast
import functools
import linecache
from collections import Counter

from distfuse.compile.ir import Value
from distfuse.compile.ops import Kind, kind_of
from distfuse.compile.schedule.steps import Launch


def function_of(step: Launch | Value) -> str:
    """The one with most of its source lines, then most of its ops. Empty for a library call, or without a source."""
    values = () if isinstance(step, Value) else (value for fusion in step for value in fusion.values)
    places = Counter((x.origin.file, x.origin.line) for x in values if x.origin and kind_of(x) is not Kind.VIEW)
    ops: dict[str, list[int]] = {}
    for (file, line), count in places.items():
        if name := _names("".join(linecache.getlines(file))).get(line):
            ops.setdefault(name, []).append(count)
    return max(ops, key=lambda name: (len(ops[name]), sum(ops[name])), default="")


@functools.lru_cache(maxsize=64)
def _names(source: str) -> dict[int, str]:
    """The innermost function of each line. A module's `forward` goes by the name of its class."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    names: dict[int, str] = {}
    for parent in ast.walk(tree):  # Outer ones come first.
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.FunctionDef):
                name = f"{parent.name}.{node.name}" if isinstance(parent, ast.ClassDef) else node.name
                names |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), name.removesuffix(".forward"))
    return names

"""Moves a loop out of a method that also calls modules or a cache, so that the loop alone can stay one call."""

from __future__ import annotations

import ast
import copy
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from distfuse.capture.loops import definition_of, loops_in, method_as_one_call
from distfuse.internals.comptime_api import is_traced_by_distfuse

_BUILTINS = {"range", "len", "min", "max"}
_SIMPLE = ast.Assign, ast.AugAssign, ast.Expr, ast.For, ast.If


def with_its_loop_apart(method: Any) -> Callable[..., Any] | None:
    """The same method, with one call for the statements around its loop. None if those do more than compute."""
    code, tree = method.__code__, copy.deepcopy(definition_of(method))
    body, loops, own = tree.body, loops_in(tree), code.co_varnames[0]
    first, end = _around([n for n, x in enumerate(body) if not set(ast.walk(x)).isdisjoint(loops)], body)
    before, stretch, parameters = body[:first], body[first:end], set(inspect.signature(method).parameters)
    given = sorted(_names(stretch, ast.expr_context) & (parameters | _names(before, ast.Store)) - {own})
    results = sorted(_names(stretch, ast.Store) & _names(body[end:], ast.Load))
    is_bound = set(given) <= parameters | _always_set(before) and set(results) <= {*given} | _always_set(stretch)
    if not (is_bound and _can_move(stretch, method) and _only_computes(stretch, own)):
        return None
    arguments, returned = ", ".join([own, *given]), f"({''.join(f'{x}, ' for x in results)})"
    loop: Any = _statement(f"def loop_in_{tree.name}({arguments}): return {returned}", stretch[0])
    loop.body[:0] = stretch
    name = f"_distfuse_loop_{id(method)}"
    tree.body = [*before, _statement(f"{returned} = {name}({arguments})", stretch[0]), *body[end:]]
    plain = _defined(loop, method)
    plain.__qualname__ = f"{method.__qualname__}.loop"
    if (whole := method_as_one_call(plain, loop)) is None:
        return None
    # Dynamo 2.11 would look for a stand-in's closure on the method itself.
    method.__globals__[name] = lambda *args: (whole if is_traced_by_distfuse() else plain)(*args)
    outlined = _defined(tree, method)
    outlined.__defaults__, outlined.__kwdefaults__ = method.__defaults__, method.__kwdefaults__
    return outlined


def calls_its_object(method: Any) -> bool:
    return method.__code__.co_varnames[0] in _callees(definition_of(method).body)


def _around(places: Sequence[int], body: Sequence[ast.stmt]) -> tuple[int, int]:
    """The statements at these places, from the making of what they fill to the joining of their lists."""
    nodes = [x for n in places for x in ast.walk(body[n])]
    lists = _names([x.value for x in nodes if isinstance(x, ast.Attribute) and x.attr == "append"], ast.Load)
    written = _names([x.value for x in nodes if isinstance(x, ast.Subscript) and type(x.ctx) is ast.Store], ast.Load)
    first, last = min(places), max(places)
    first = next((n for n in range(first) if (lists | written) & _names([body[n]], ast.Store)), first)
    for n in range(last + 1, len(body)):
        last = n if lists & _names([body[n]], ast.Load) else last
        lists -= _always_set([body[n]])
    return first, last + 1


def _names(trees: Iterable[ast.AST], use: type) -> set[str]:
    return {x.id for tree in trees for x in ast.walk(tree) if isinstance(x, ast.Name) and isinstance(x.ctx, use)}


def _always_set(statements: Iterable[ast.stmt]) -> set[str]:
    return _names([target for x in statements if isinstance(x, ast.Assign) for target in x.targets], ast.Store)


def _can_move(statements: Sequence[ast.stmt], method: Any) -> bool:
    """Whether all names mean the same outside the method and its class, which renames those like `__this`."""
    code = method.__code__
    is_local = _names(statements, ast.Store) <= set(code.co_varnames) and not code.co_freevars + code.co_cellvars
    return is_local and not inspect.isgeneratorfunction(method) and all("__" not in x.strip("_") for x in code.co_names)


def _only_computes(statements: Sequence[ast.stmt], own: str) -> bool:
    """Whether they leave by their end, and call no module, and no function that a library op might stand for."""
    nodes = [x for statement in statements for x in ast.walk(statement)]
    functions = {x.func.id for x in nodes if isinstance(x, ast.Call) and isinstance(x.func, ast.Name)}
    is_simple = all(isinstance(x, _SIMPLE) for x in nodes if isinstance(x, ast.stmt))
    return is_simple and functions <= _BUILTINS and own not in _callees(statements)


def _callees(statements: Sequence[ast.stmt]) -> set[str]:
    """The first word of each call."""
    calls = (x for statement in statements for x in ast.walk(statement) if isinstance(x, ast.Call))
    return {ast.unparse(x.func).partition(".")[0] for x in calls}


def _statement(text: str, place: ast.stmt) -> ast.stmt:
    (statement,) = ast.parse(text).body
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


def _defined(tree: ast.FunctionDef, like: Any) -> Any:
    """In the file of `like`. Decorators and defaults are not evaluated again."""
    tree.decorator_list, tree.returns, signature = [], None, tree.args
    signature.defaults, signature.kw_defaults = [], [None] * len(signature.kwonlyargs)
    for argument in (x for x in ast.walk(signature) if isinstance(x, ast.arg)):
        argument.annotation = None
    scope: dict[str, Any] = {}
    exec(compile(ast.Module([tree], []), like.__code__.co_filename, "exec"), like.__globals__, scope)
    return scope[tree.name]

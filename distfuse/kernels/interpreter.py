"""Runs an ordinary `@triton.jit` function on CPU tensors, in a process that may also compile it."""

import ast
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from distfuse.internals.triton_api import BUILDER, Handle, Patch, parse_type, patched, stock_patches, to_tensor
from distfuse.kernels.emulation import block, bounds_checks, corrections
from distfuse.kernels.signature import pointer_type


def interpret(function: triton.JITFunction, grid: tuple[int, ...], *args: object, **constants: object) -> None:
    """Run every program of `grid` in turn. A tensor stands for the address of its first element, as on a GPU."""
    if len(grid) > 3:
        raise ValueError(f"a grid has at most three dimensions, not {len(grid)}")
    bound = function.signature.bind(*args, **constants)
    bound.apply_defaults()
    spans = [_span(value) for value in bound.arguments.values() if isinstance(value, torch.Tensor)]
    extents = (*grid, 1, 1, 1)[:3]
    with patched(_patches() + bounds_checks(spans)):
        values = [_argument(parameter, bound.arguments[parameter.name]) for parameter in function.params]
        body = _as_python(function)
        BUILDER.set_grid_dim(*extents)
        for program in itertools.product(*map(range, extents)):
            BUILDER.set_grid_idx(*program)
            body(*values)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    if tensor.device.type != "cpu":
        raise ValueError(f"the interpreter runs on CPU tensors, but one is on {tensor.device}: move it with .cpu()")
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _argument(parameter: Any, value: Any) -> object:
    if parameter.is_constexpr or value is None:
        return value
    if isinstance(value, torch.Tensor):
        dtype = parse_type(pointer_type(value.dtype))
        return tl.tensor(Handle(np.array([value.data_ptr()], np.uint64), dtype), dtype)
    if parameter.annotation_type:
        dtype = parse_type(parameter.annotation_type)
    elif isinstance(value, bool):
        dtype = tl.int1
    elif isinstance(value, int):
        dtype = tl.int32 if -(2**31) <= value < 2**31 else tl.int64
    else:
        dtype = tl.float32
    if dtype.is_int() and not dtype.get_int_min_value() <= value <= dtype.get_int_max_value():
        raise OverflowError(f"{parameter.name}={value} does not fit {dtype}: annotate it with a wider type")
    return block(np.array(value), dtype)


@functools.cache
def _patches() -> list[Patch]:
    def method(function: triton.JITFunction) -> Callable[..., object]:
        return lambda *args, **kwargs: function(*args, **kwargs)

    members = {name: member for name, member in vars(tl.tensor).items() if isinstance(member, triton.JITFunction)}
    patches = [
        *stock_patches(),
        *corrections(),
        *((tl.tensor, name, method(member)) for name, member in members.items()),
        (tl, "range", _range),
        (triton.JITFunction, "__call__", lambda self, *args, **kwargs: _as_python(self)(*args, **kwargs)),
    ]
    return list({(id(owner), name): (owner, name, value) for owner, name, value in patches}.values())


def _range(*bounds: Any, step: Any = None, **_hints: object) -> Iterator[tl.tensor]:
    """A loop whose counter is a tensor of the widest bound's type, as it is when compiled."""
    tensors = [to_tensor(bound) for bound in (bounds if step is None else (*bounds, step))]
    dtype = tl.int64 if any(tensor.dtype.primitive_bitwidth == 64 for tensor in tensors) else tl.int32
    return (block(np.array(index), dtype) for index in range(*tensors))


def _assigned(value: Any) -> object:
    """A number becomes a tensor when it is assigned, unless the name is annotated `tl.constexpr`."""
    return tuple(map(_assigned, value)) if type(value) is tuple else to_tensor(value, False)


def _condition(value: Any) -> bool:
    if isinstance(value, tl.tensor) and value.handle.data.size != 1:
        raise TypeError("`if` needs a scalar condition: use tl.where on a block, and in a reduction's combiner")
    return bool(value)


class _TritonSemantics(ast.NodeTransformer):
    """Rewrites the statements that mean something else to Triton's compiler than to Python."""

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = ast.Call(ast.Name("__assigned", ast.Load()), [node.value], [])
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        node.test = ast.Call(ast.Name("__condition", ast.Load()), [node.test], [])
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.annotation = None
        return node


def _as_python(function: triton.JITFunction) -> Callable[..., object]:
    # Kept on the function, so that it is freed with a generated kernel.
    body = vars(function).get("distfuse_body")
    if body is None:
        tree = _TritonSemantics().visit(function.parse())
        tree.body[0].returns = None
        decorators = next(n for n, line in enumerate(function.raw_src) if line.lstrip().startswith("def "))
        ast.increment_lineno(ast.fix_missing_locations(tree), function.starting_line_number + decorators - 1)
        scope = {**function.get_capture_scope(), "range": _range, "__assigned": _assigned, "__condition": _condition}
        defined: dict[str, Any] = {}
        exec(compile(tree, function.fn.__code__.co_filename, "exec"), scope, defined)
        body = vars(function)["distfuse_body"] = defined[tree.body[0].name]
    return body

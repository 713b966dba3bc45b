"""The table of `fd.ops`. A row is one function: its signature is the op's, and its body builds the IR.

Each parameter's annotation names the kind of argument that it takes. The row's `typed` gets the same arguments as
refs when the op is defined, and gives the rank and dtype of each result.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Extent, Shape, hint
from distfuse.compile.ir import TensorType, Value
from distfuse.nvfuser.definition import Typed
from distfuse.nvfuser.dtypes import PYTHON_DTYPES, category, python_type
from distfuse.nvfuser.sizes import Misfit, Scalar, Sizes

Rule = TypeVar("Rule", bound=Callable[..., Any])
Operand = Value | Scalar
Vector = Sequence[Scalar]
Ints = Sequence[int]
Dims = Sequence[int] | None
REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Row:
    lower: Callable[..., Any]
    typed: Callable[..., Typed | list[Typed]]
    names: tuple[str, ...]
    kinds: tuple[str, ...]
    defaults: tuple[Any, ...]
    on_host: Callable[..., Any] | None


ROWS: dict[str, Row] = {}


def row(
    typed: Callable[..., Typed | list[Typed]], name: str = "", on_host: Callable[..., Any] | None = None
) -> Callable[[Rule], Rule]:
    """`on_host` is a quick way to compute the op on Python numbers."""

    def register(lower: Rule) -> Rule:
        parameters = list(inspect.signature(lower).parameters.values())[1:]
        columns = zip(*((parameter.name, parameter.annotation, parameter.default) for parameter in parameters))
        names, kinds, defaults = columns
        ROWS[name or lower.__name__.rstrip("_")] = Row(lower, typed, names, kinds, defaults, on_host)
        return lower

    return register


def axis(dim: int, rank: int, what: str = "dim") -> int:
    if not -max(rank, 1) <= dim < max(rank, 1):
        raise Misfit(f"{what} must lie in [{-rank}, {rank}) for a tensor of rank {rank}, but is {dim}")
    return dim % max(rank, 1)


def need(condition: object, problem: str) -> None:
    if not condition:
        raise Misfit(problem)


def shown(shape: Shape) -> list[int]:
    return [hint(size) for size in shape]


@dataclass
class Context:
    """What a row's function works with. `dtype` is that of the op's first result.

    `hosts` are the inputs that carry scalars, with the Python that gives each. `layouts` holds, for a value that
    should be returned in a certain order, that order or another value whose order it follows.
    """

    sizes: Sizes
    device: torch.device
    sharded: bool = False
    dtype: torch.dtype = torch.float32
    hosts: dict[str, Value] = field(default_factory=dict)
    layouts: dict[Value, tuple[int, ...] | Value] = field(default_factory=dict)

    def value(self, operand: Operand, dtype: torch.dtype) -> Value:
        if isinstance(operand, Value):
            return tensors.to(operand, dtype)
        if operand.constant:
            if dtype.is_complex:
                return ops.constant(value=complex(operand.value), dtype=dtype)  # type: ignore[arg-type]
            return tensors.full((), operand.value.real if operand.dtype.is_complex else operand.value, dtype)
        wide = PYTHON_DTYPES[python_type(operand.dtype)] if category(operand.dtype) else torch.int64
        code = self.sizes.spell(operand)
        if code not in self.hosts:
            self.hosts[code] = ops.input_(TensorType((), wide, host=True), ())
        return tensors.to(ops.from_host(self.hosts[code]), dtype)

    def shape(self, vector: Vector) -> Shape:
        return tuple(self.sizes.size(self.sizes.extent(size)) for size in vector)

    def common_shape(self, shapes: Sequence[Shape]) -> Shape:
        """By NumPy's rules of broadcasting."""
        common = tensors.common_shape(shapes)
        for shape in shapes:
            for dim in range(-len(shape), 0):
                if shape[dim] != 1 and shape[dim] != common[dim]:
                    listed = " and ".join(str(shown(shape)) for shape in shapes if shape)
                    self.sizes.same(common[dim], shape[dim], f"the sizes at dimension {dim} of {listed}")
        return common

    def together(self, operands: Sequence[Operand], dtypes: Sequence[torch.dtype]) -> list[Value]:
        values = list(map(self.value, operands, dtypes))
        shape = self.common_shape([value.shape for value in values])
        return [tensors.expand(value, shape) for value in values]

    def expanded(self, x: Value, shape: Sequence[Extent], dims: Sequence[int], what: str) -> Value:
        for size, dim in zip(x.shape, dims):
            if size != 1:
                self.sizes.same(size, shape[dim], f"dimension {dim} of {shown(tuple(shape))} and that of {what}")
        return ops.broadcast(x, shape=shape, dims=dims)

    def expanded_right(self, x: Value, shape: Sequence[Extent], what: str) -> Value:
        need(x.rank <= len(shape), f"{what} of shape {shown(x.shape)} does not broadcast to {shown(tuple(shape))}")
        return self.expanded(x, shape, range(len(shape) - x.rank, len(shape)), what)


def alias(x: Value) -> Value:
    """The same elements as a value of their own, which can be given another layout or sharding."""
    return ops.reshape(x, shape=x.shape)


def foreign(
    function: ops.Foreign, arguments: Sequence[Any], results: Sequence[TensorType], ordered: bool = False
) -> list[Value]:
    return tensors.call(function, arguments, results, ordered=ordered)  # type: ignore[arg-type]

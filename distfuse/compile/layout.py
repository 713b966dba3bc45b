"""Where a value's elements lie in memory, and in which order they would best lie."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from distfuse.compile.extents import Extent, Shape, hint, product
from distfuse.compile.ir import Graph, Value
from distfuse.compile.ops import Kind, kind_of
from distfuse.compile.tensors import dense_strides

Order = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    strides: Shape
    offset: Extent = 0


def in_memory(value: Value) -> bool:
    return kind_of(value) not in (Kind.VIEW, Kind.INLINE)


def own_strides(value: Value) -> Shape:
    """The strides of a value that is in memory."""
    if value.op == "item":
        return tuple(value.args[0].attrs["strides"][value.attrs["index"]])
    if value.op == "scatter" and in_memory(value.args[0]):
        return densely(value.shape, own_strides(value.args[0]))  # It works on a copy, whose elements must not overlap.
    return tuple(value.attrs["strides"]) if "strides" in value.attrs else dense_strides(value.shape)


def views_of(value: Value) -> tuple[Value, list[Value]]:
    """The value that is no view, and the views that lead from it to this one."""
    chain = []
    while kind_of(value) is Kind.VIEW:
        chain.append(value)
        value = value.args[0]
    return value, chain[::-1]


def through(chain: Sequence[Value], layout: Layout) -> Layout | None:
    """The layout after these views, or None if no strides express it."""
    for view in chain:
        strides, attrs, (x,) = layout.strides, view.attrs, view.args
        if view.op == "permute":
            layout = Layout(tuple(strides[dim] for dim in attrs["order"]), layout.offset)
        elif view.op == "slice":
            dim = attrs["dim"]
            stepped = (*strides[:dim], strides[dim] * attrs["step"], *strides[dim + 1 :])
            layout = Layout(stepped, layout.offset + attrs["start"] * strides[dim])
        elif view.op == "broadcast":
            kept = {dim: stride for dim, stride, size in zip(attrs["dims"], strides, x.shape) if size != 1}
            layout = Layout(tuple(kept.get(dim, 0) for dim in range(view.rank)), layout.offset)
        elif (reshaped := _reshaped(x.shape, strides, view.shape)) is not None:
            layout = Layout(reshaped, layout.offset)
        else:
            return None
    return layout


def reshape_groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new dimensions that hold the same elements. Sizes of 1 are in no run."""
    left, right = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (old, new))
    while left and right:
        ends = {product(new[dim] for dim in right[:count]): count for count in range(1, len(right))}
        sizes = ((count, product(old[dim] for dim in left[:count])) for count in range(1, len(left)))
        a, b = next(((count, ends[size]) for count, size in sizes if size in ends), (len(left), len(right)))
        yield left[:a], right[:b]
        left, right = left[a:], right[b:]


def _reshaped(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    result = list(dense_strides(new))
    for sources, targets in reshape_groups(old, new):
        if any(strides[outer] != strides[inner] * old[inner] for outer, inner in itertools.pairwise(sources)):
            return None
        step = strides[sources[-1]]
        for dim in reversed(targets):
            result[dim], step = step, step * new[dim]
    return tuple(result)


def same_layout(shape: Shape, a: Sequence[Extent], b: Sequence[Extent]) -> bool:
    return all(size == 1 or x == y for size, x, y in zip(shape, a, b, strict=True))


def order_of(shape: Shape, strides: Sequence[Extent]) -> Order:
    """The dimensions from the outermost in memory to the innermost. Those without a say keep their places."""
    placed = [dim for dim in range(len(shape)) if shape[dim] != 1 and strides[dim] != 0]
    ranked = iter(sorted(placed, key=lambda dim: -abs(hint(strides[dim]))))
    return tuple(next(ranked) if dim in placed else dim for dim in range(len(shape)))


def densely(shape: Shape, strides: Sequence[Extent]) -> Shape:
    """Strides in the same order, without gaps or repeats."""
    return dense_strides(shape, order_of(shape, strides))


def natural_strides(graph: Graph) -> Mapping[Value, Shape]:
    """The strides that each tensor would have if every op kept its operands' order, as eager PyTorch's do."""
    natural: dict[Value, Shape] = {}
    for value in graph.values:
        if len(value.types) != 1 or "operand_strides" in value.attrs:
            continue
        if in_memory(value):
            natural[value] = own_strides(value)
        elif kind_of(value) is Kind.VIEW:
            (x,) = value.args
            layout = through([value], Layout(natural[x])) or through([value], Layout(densely(x.shape, natural[x])))
            natural[value] = layout.strides if layout else dense_strides(value.shape)
        else:
            models = () if value.op in ("gather", "dequantize", "thin_matmul") else value.args
            model = next((x for x in models if not repeats(x.shape, natural[x])), None)
            natural[value] = dense_strides(value.shape, order_of(model.shape, natural[model]) if model else None)
    return natural


def repeats(shape: Shape, strides: Sequence[Extent]) -> bool:
    return any(size != 1 and stride == 0 for size, stride in zip(shape, strides))

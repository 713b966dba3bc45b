"""Which elements of its operands one element of a value is computed from."""

from collections.abc import Iterator, Sequence

from distfuse.compile.extents import Extent, Shape, dot, is_nonnegative
from distfuse.compile.ir import Value
from distfuse.compile.layout import reshape_groups
from distfuse.compile.ops import Kind, kind_of
from distfuse.compile.tensors import dense_strides

Index = tuple[Extent, ...]


def unflatten(position: Extent, sizes: Sequence[Extent]) -> list[Extent]:
    """The index, into a contiguous block of these sizes, of the element at `position`."""
    index: list[Extent] = [0] * len(sizes)
    dims = [dim for dim, size in enumerate(sizes) if size not in (0, 1)]
    for dim in reversed(dims[1:]):
        index[dim], position = position % sizes[dim], position // sizes[dim]
    if dims:
        index[dims[0]] = position
    return index


def spread(shape: Shape, *runs: tuple[Extent, Sequence[int]]) -> Index:
    """An index into `shape`. Each run is a position and the dimensions, outermost first, that it counts through."""
    index: list[Extent] = [0] * len(shape)
    for position, dims in runs:
        for dim, part in zip(dims, unflatten(position, [shape[dim] for dim in dims])):
            index[dim] = part
    return tuple(index)


def under_view(view: Value, index: Index) -> Index:
    """The index into a view's operand."""
    (x,), attrs = view.args, view.attrs
    if view.op == "broadcast":
        return tuple(0 if size == 1 else index[dim] for size, dim in zip(x.shape, attrs["dims"]))
    if view.op == "permute":
        return tuple(index[attrs["order"].index(dim)] for dim in range(x.rank))
    if view.op == "slice":
        dim = attrs["dim"]
        return (*index[:dim], attrs["start"] + index[dim] * attrs["step"], *index[dim + 1 :])
    runs = [
        (dot((index[dim] for dim in targets), dense_strides([view.shape[dim] for dim in targets])), sources)
        for sources, targets in reshape_groups(x.shape, view.shape)
    ]
    return spread(x.shape, *runs)


def without_views(value: Value, index: Index) -> tuple[Value, Index]:
    while kind_of(value) is Kind.VIEW:
        value, index = value.args[0], under_view(value, index)
    return value, index


def pieces_of(cat: Value, index: Index) -> Iterator[tuple[Value, Index, Extent]]:
    """Each piece that this element may come from, the index into it, and the position along the joined dimension."""
    dim = cat.attrs["dim"]
    position = index[dim]
    for piece in cat.args:
        size = piece.shape[dim]
        if not (is_nonnegative(position - size) or is_nonnegative(-1 - position)):
            yield piece, (*index[:dim], 0 if size == 1 else position, *index[dim + 1 :]), position
        position = position - size

"""The two-dimensional space that a fusion runs over, and what each stored value reads at a point of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from distfuse.compile.extents import Extent, Shape, atoms_of, dot, hint, product, variable, variables_of
from distfuse.compile.indexing import Index, pieces_of, spread, without_views
from distfuse.compile.ir import Value
from distfuse.compile.layout import in_memory, order_of, own_strides, views_of
from distfuse.compile.schedule.stores import reduces_innermost

AXES = ("row", "col")


@dataclass(frozen=True)
class Space:
    """Columns are the inner axis in memory. `axis` is the one that the fusion reduces whole, if it does."""

    rows: Extent
    cols: Extent
    axis: int | None = None

    @property
    def extents(self) -> tuple[Extent, Extent]:
        return self.rows, self.cols

    @property
    def point(self) -> tuple[Extent, Extent]:
        return variable(AXES[0], self.rows), variable(AXES[1], self.cols)


@dataclass(frozen=True)
class Mapped:
    """One stored value laid over a space.

    At each point it consumes the element `inner` of `operand`, and contributes to its own element `outer`.
    `contracts` is the axis along which contributions are combined; `spans` are the axes that it runs along.
    """

    value: Value
    operand: Value
    inner: Index
    outer: Index
    spans: tuple[int, ...] = (0, 1)
    contracts: int | None = None
    reads: dict[tuple[Value, Index | None], None] = field(default_factory=dict)
    products: dict[tuple[Value, Index], None] = field(default_factory=dict)


def tiled_operand(value: Value) -> Value:
    return value.args[{"partial_matmul": value.attrs.get("tiled"), "scatter": 1}.get(value.op) or 0]


def _runs(value: Value, natural: Mapping[Value, Shape]) -> tuple[list[int], list[int], int]:
    """For a reduction or a partial product: the operand's dimensions along rows and columns, and the axis combined."""
    x = tiled_operand(value)
    order = order_of(x.shape, natural[x])
    if value.op == "partial_matmul":
        return [order[0]], [order[1]], order.index(1 - value.attrs["tiled"])
    kept = [dim for dim in order if dim not in value.attrs["dims"]]
    dropped = [dim for dim in order if dim in value.attrs["dims"]]
    return (kept, dropped, 1) if reduces_innermost(value, natural) else (dropped, kept, 0)


def spaces_for(value: Value, natural: Mapping[Value, Shape]) -> list[Space]:
    """The spaces that suit a value: just one if it combines elements, or else every split of its dimensions."""
    x = tiled_operand(value)
    if value.op in ("store", "scatter"):
        sizes = [x.shape[dim] for dim in order_of(x.shape, natural[x])]
        splits = range(max(len(sizes), 1))
        return list(dict.fromkeys(Space(product(sizes[:split]), product(sizes[split:])) for split in splits))
    *runs, axis = _runs(value, natural)
    rows, cols = (product(x.shape[dim] for dim in run) for run in runs)
    return [Space(rows, cols, axis if value.op == "reduce" else None)]


def lay_over(value: Value, space: Space, natural: Mapping[Value, Shape]) -> Mapped | None:
    """None if the value cannot be computed in this space."""
    x, (row, col) = tiled_operand(value), space.point
    if value.op in ("store", "scatter"):
        order = order_of(x.shape, natural[x])
        if x.numel == space.rows * space.cols:
            index = spread(x.shape, (row * space.cols + col, order))
            mapped = Mapped(value, x, index, index)
        elif space.axis is not None and x.numel == space.extents[1 - space.axis]:
            index = spread(x.shape, (space.point[1 - space.axis], order))
            mapped = Mapped(value, x, index, index, spans=(1 - space.axis,))
        else:
            return None
    elif [space] == spaces_for(value, natural):
        along_rows, along_cols, axis = _runs(value, natural)
        index = spread(x.shape, (row, along_rows), (col, along_cols))
        dropped = along_cols if axis else along_rows
        mapped = Mapped(value, x, index, tuple(i for dim, i in enumerate(index) if dim not in dropped), contracts=axis)
    else:
        return None
    _follow(mapped, [(x, mapped.inner), *((i, mapped.inner) for i in value.args[2:])])
    if value.op in ("scatter", "partial_matmul"):
        mapped.reads[views_of(value.args[0] if x is not value.args[0] else value.args[1])[0], None] = None
    whole_tiles = all(product_axes(index) for _, index in mapped.products) and space.axis is None
    return mapped if whole_tiles or not mapped.products else None


def product_axes(index: Index) -> tuple[int, int] | None:
    """The axes along which a product's two dimensions run, if each follows one axis of its own."""
    used = [sorted(variables_of(position)) for position in index]
    return (0, 1) if used == [["row"], ["col"]] else (1, 0) if used == [["col"], ["row"]] else None


def _follow(mapped: Mapped, pending: list[tuple[Value, Index]]) -> None:
    """Fill in what is read from memory. An index of None says that it is not the element at this point."""
    seen = set()
    while pending:
        value, index = key = without_views(*pending.pop())
        if key in seen:
            continue
        seen.add(key)
        if in_memory(value):
            mapped.reads[key] = None
        elif value.op == "cat":
            pending += [(piece, inside) for piece, inside, _ in pieces_of(value, index)]
        elif value.op == "thin_matmul":
            mapped.products[key] = None
            mapped.reads.update({(views_of(arg)[0], None): None for arg in value.args})
        elif value.op == "gather":
            if in_memory(table := views_of(value.args[0])[0]):
                mapped.reads[table, None] = None
            pending += [(arg, index) for arg in value.args[1:]]
        else:
            pending += [(arg, index) for arg in value.args]


def stores_its_factor(members: Sequence[Mapped]) -> bool:
    """Whether a tile is both stored and multiplied along its rows, and comes from no product: a norm's result, say."""
    own = {member.value for member in members}
    factors = {views_of(m.operand)[0] for m in members if m.value.op == "partial_matmul"}
    return not own.isdisjoint(factors) and not any(member.products or member.contracts == 0 for member in members)


def addresses(members: Sequence[Mapped]) -> list[Extent]:
    """The offsets at which these values read and write, where they are known ahead."""
    reads = [(value, index) for mapped in members for value, index in mapped.reads if index is not None]
    writes = [(mapped.value, mapped.outer) for mapped in members if mapped.value.op == "store"]
    return [dot(index, own_strides(value)) for value, index in (*reads, *writes)]


def awkwardness(members: Sequence[Mapped], space: Space) -> tuple[int, int]:
    """Lower is better: few divisions for each element, and then long rows."""
    divisions = {atom for address in addresses(members) for atom in atoms_of(address) if atom.kind == "//"}
    by_size = sum(4 if not isinstance(atom.operands[1], int) else 1 for atom in divisions if "col" in atom.variables)
    return by_size + 3 * (hint(space.cols) < 64), -hint(space.cols)

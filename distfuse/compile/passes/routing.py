"""Rows that a sort sends to their experts, and back, are read where they lie rather than moved.

A scatter by a permutation is a gather by its inverse, and the gradient of sending a token to k experts is a sum of k
gathers. Those need no table of zeros and no atomics. A gather of what nothing else reads takes its operands instead.
"""

from collections.abc import Mapping, Sequence

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Extent, hint
from distfuse.compile.ir import HALVES, Graph, Value, rebuild, with_args
from distfuse.compile.layout import reshape_groups
from distfuse.compile.library.grouped import ADAPTED_GROUPED_MATMUL
from distfuse.compile.passes.thin import LONGEST_INNER
from distfuse.compile.passes.tokenwise import call_behind, number_in, vector_of
from distfuse.compile.pointwise import POINTWISE

_ELEMENTWISE = (POINTWISE.keys() - {"uniform"}) | {"cast"}
# Our kernel multiplies up to a fifth slower than torch's. Over longer sums, that outweighs the traffic that it saves.
LONGEST_FOLDED = 2560
# For each dimension of a table: a vector with an index for each row of the result, or None for the result's columns.
Indices = Sequence[Value | None]


def fold_adapters(graph: Graph) -> Graph:
    """The product of the experts' adapters continues the sums of the experts' own, and is never written."""
    users = graph.users()

    def replace(value: Value, new: Mapping[Value, Value]) -> Value | None:
        if value.op != "add" or value.dtype not in HALVES:
            return None
        if not all(x.op == "item" and x.args[0].op == "grouped_matmul" and users[x] == [value] for x in value.args):
            return None
        thin, main = sorted((new[x].args[0] for x in value.args), key=lambda call: hint(call.args[0].shape[1]))
        rank = thin.args[0].shape[1]
        if thin.args[2] is not main.args[2] or not isinstance(rank, int) or not 0 < rank <= LONGEST_INNER:
            return None
        if hint(main.args[0].shape[1]) > LONGEST_FOLDED:
            return None
        options = {"factors_transposed": thin.attrs["options"]["transposed"], **main.attrs["options"]}
        return ADAPTED_GROUPED_MATMUL(*main.args[:2], *thin.args, **options)[0]

    return rebuild(graph, replace)


def fuse_routing(graph: Graph) -> Graph:
    if not any(map(_is_sorting, graph.values)):
        return graph
    users, inverses, shared = graph.users(), dict[Value, Value](), set[Value]()

    def inverse_of(order: Value) -> Value:
        if order not in inverses:
            zeros = tensors.full(order.shape, 0, torch.int64)
            inverses[order] = ops.scatter(zeros, ops.iota(size=order.numel), order, accumulate=False)
        return inverses[order]

    def replace(value: Value, new: Mapping[Value, Value]) -> Value:
        result = with_args(value, [new[arg] for arg in value.args])
        if order := _inverted_by(result):
            inverses[order], inverses[result] = result, order
        elif result.op == "gather" and (order := _rows(result.args[0], result.args[1:])) and _is_permutation(order):
            result = _taken(result.args[0], [order, None], result.shape, shared)
        elif result.op == "scatter" and (found := _sources(result)):
            (table, updates, *_), (order, copies) = result.args, found
            rows = _taken(updates, [inverse_of(order), None], updates.shape, shared)
            if result.attrs["accumulate"]:
                rows = tensors.reduce(tensors.view(rows, (table.shape[0], copies, table.shape[1])), "sum", [1])
                rows = rows if number_in(table) == 0 else tensors.add(table, rows)
            result = rows
        shared.update([result] * (len(set(users[value])) > 1))
        return result

    return rebuild(graph, replace)


def _is_sorting(value: Value) -> bool:
    return value.op == "item" and value.rank == 1 and call_behind(value, "sort", 1) is not None


def _inverted_by(value: Value) -> Value | None:
    """The permutation, if this is `inverse[permutation] = arange(n)`."""
    if value.op != "scatter" or value.rank != 1 or value.attrs["accumulate"] or value.dtype != torch.int64:
        return None
    counter, order = (vector_of(x)[0] for x in value.args[1:])
    fit = counter.op == "iota" and counter.shape == order.shape == value.shape == value.args[1].shape
    return order if fit and _is_sorting(order) else None


def _is_permutation(vector: Value) -> bool:
    return _is_sorting(vector) or _inverted_by(vector) is not None


def _rows(table: Value, indices: Sequence[Value]) -> Value | None:
    """The vector of rows, if the indices name whole rows of a matrix."""
    if table.rank != 2 or indices[0].rank != 2:
        return None
    (rows, down), (columns, across) = map(vector_of, indices)
    fit = (down, across) == (0, 1) and columns.op == "iota" and columns.shape == table.shape[1:]
    return rows if fit and (*rows.shape, *columns.shape) == indices[0].shape else None


def _sources(scatter: Value) -> tuple[Value, Extent] | None:
    """The permutation and k, if update i goes to row `permutation[i] // k` and so each row gets k of them."""
    table, _, *indices = scatter.args
    if (order := _rows(table, indices)) is None:
        return None
    copies = 1
    if order.op in ("floor_divide", "trunc_divide") and scatter.attrs["accumulate"]:
        order, copies = vector_of(order.args[0])[0], number_in(order.args[1])
    fit = isinstance(copies, int) and order.shape == (table.shape[0] * copies,) and _is_permutation(order)
    return (order, copies) if fit and order.numel == indices[0].shape[0] else None


def _taken(x: Value, indices: Indices, shape: Sequence[Extent], shared: set[Value]) -> Value:
    """`x[indices]` as a matrix, gathered from as far back as no value would be computed twice."""
    if x.rank == 0:
        return tensors.expand(x, shape)
    if x.op in _ELEMENTWISE and x not in shared:
        return ops.OPS[x.op].build(*(_taken(arg, indices, shape, shared) for arg in x.args), **x.attrs)
    zero = tensors.full(shape[:1], 0, torch.int64)
    if x.op == "broadcast":
        kept = [indices[dim] if size != 1 else zero for dim, size in zip(x.attrs["dims"], x.args[0].shape)]
        return _taken(x.args[0], kept, shape, shared)
    if x.op == "reshape" and x not in shared and (before := _before_reshape(x, indices, zero)):
        return _taken(x.args[0], before, shape, shared)
    if None not in indices:
        return ops.broadcast(ops.gather(x, *filter(None, indices)), shape=shape, dims=[0])
    spread = (
        ops.broadcast(index, shape=shape, dims=[0]) if index else tensors.positions(shape, 1) for index in indices
    )
    return ops.gather(x, *spread)


def _before_reshape(x: Value, indices: Indices, zero: Value) -> Indices | None:
    """None unless it only joins dimensions, other than the columns."""
    old = x.args[0].shape
    before: list[Value | None] = [zero] * len(old)
    for sources, targets in reshape_groups(old, x.shape):
        index = indices[targets[0]]
        if len(targets) > 1 or (index is None and len(sources) > 1):
            return None
        for dim in sources[:0:-1]:
            assert index is not None
            before[dim], index = (tensors.apply(name, index, old[dim]) for name in ("fmod", "trunc_divide"))
        before[sources[0]] = index
    return before

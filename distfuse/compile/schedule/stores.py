"""Which values get memory. Everything else is computed inside whichever kernel needs it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from distfuse.compile import ops
from distfuse.compile.extents import Shape, hint, is_nonnegative, product, symbol
from distfuse.compile.ir import Graph, Value, rebuild, with_args
from distfuse.compile.layout import (
    Layout,
    densely,
    in_memory,
    natural_strides,
    order_of,
    own_strides,
    same_layout,
    through,
    views_of,
)
from distfuse.compile.ops import Kind, kind_of
from distfuse.compile.pointwise import POINTWISE
from distfuse.compile.target import Target
from distfuse.compile.tensors import dense_strides

LARGEST_EXPRESSION = 96  # In ops. It also bounds how deep code generation recurses.
LARGEST_REPEATED = 24  # What is worth computing twice rather than storing.
LARGEST_BROADCAST = 6  # What is worth computing again for every element that it is spread over.
MOST_INLINE_PIECES = 6


@dataclass(frozen=True)
class Need:
    """An operand must be in memory: in any layout that `accepts`, or else as a copy with these `strides`."""

    strides: Shape
    accepts: Callable[[Shape], bool]


def split_reductions(graph: Graph, target: Target) -> Graph:
    """A reduction with too few results to fill the GPU is done in two rounds."""
    natural, numbers = natural_strides(graph), itertools.count()

    def replace(value: Value, new: Mapping[Value, Value]) -> Value | None:
        if value.op != "reduce" or value.args[0].op == "partial_matmul":
            return None
        (x,), how, dims = value.args, value.attrs["how"], value.attrs["dims"]
        length, results = product(x.shape[dim] for dim in dims), value.numel
        along_rows = reduces_innermost(value, natural)
        programs = hint(results) if along_rows else hint(results) // 64
        long = hint(length) >= (16384 if along_rows else 256) or (
            isinstance(results, int) and not isinstance(length, int)
        )
        if not long or programs >= 2 * target.processors or (along_rows and not isinstance(results, int)):
            return None
        partial = ops.partial_reduce(new[x], how=how, dims=dims, parts=symbol(f"q{next(numbers)}", 32))
        return ops.reduce(partial, how=how, dims=[0])

    return rebuild(graph, replace)


def assemble_operands(graph: Graph) -> Graph:
    """The pieces of a concatenated matrix are written straight into it, and their other users read them there."""
    strides: dict[Value, Shape] = {}
    assembled: set[Value] = set()
    dense = {x for x in graph.values if x.op == "store" and own_strides(x) == dense_strides(x.shape)} - {*graph.outputs}
    for cat in (
        x for value in graph.values if value.op == "matmul" or value in dense for x in value.args if x.op == "cat"
    ):
        if len({piece for piece in cat.args if piece not in strides and not in_memory(piece)}) == len(cat.args):
            strides |= dict.fromkeys(cat.args, dense_strides(cat.shape))
            assembled.add(cat)

    def replace(value: Value, new: Mapping[Value, Value]) -> Value:
        if value in dense and value.args[0] in assembled:
            return new[value.args[0]]
        result = with_args(value, [new[arg] for arg in value.args])
        if value in assembled:
            result = ops.assemble(*result.args, dim=value.attrs["dim"], strides=dense_strides(value.shape))
        return ops.store(result, strides=strides[value]) if value in strides else result

    return rebuild(graph, replace)


def reduces_innermost(reduction: Value, natural: Mapping[Value, Shape]) -> bool:
    x = reduction.args[0]
    order = [dim for dim in order_of(x.shape, natural[x]) if x.shape[dim] != 1]
    return not order or order[-1] in reduction.attrs["dims"]


@dataclass(frozen=True)
class Placement:
    """The values that get memory, the operands that get a copy, and the stores that would only copy a whole buffer."""

    stored: Mapping[Value, Shape]
    copies: Mapping[tuple[Value, int], Shape]
    dropped: set[Value]
    pieces: set[Value]  # Stores that have their place in an assembled buffer.


def decide_stores(graph: Graph) -> Placement:
    natural, users = natural_strides(graph), graph.users()
    stored: dict[Value, Shape] = {}
    copies: dict[tuple[Value, int], Shape] = {}
    pieces = {piece for value in graph.values if value.op == "assemble" for piece in value.args}
    claimed = pieces | {views_of(output)[0] for output in graph.outputs}
    dropped: set[Value] = set()

    def as_view(operand: Value, accepts: Callable[[Shape], bool]) -> bool:
        """Give memory to the value under the views, if the operand then has a layout that is accepted."""
        base, chain = views_of(operand)
        strides = own_strides(base) if in_memory(base) else densely(base.shape, natural[base])
        layout = through(chain, Layout(strides))
        if layout is None or not all(map(is_nonnegative, layout.strides)) or not accepts(layout.strides):
            return False
        if not in_memory(base):
            if base not in stored and hint(base.numel) > hint(operand.numel):
                return False
            stored[base] = strides
        return True

    for value in graph.values:
        for position, need in _needs(value, natural).items():
            if not as_view(value.args[position], need.accepts):
                copies[value, position] = need.strides
        if value.op == "store" and value not in pieces:
            base, chain = views_of(value.args[0])
            whole = all(view.op in ("reshape", "permute") for view in chain) and _is_its_own(base)
            if whole and base not in claimed and as_view(value.args[0], _exactly(value, own_strides(value)).accepts):
                claimed.add(base)
                dropped.add(value)
    _store_where_it_pays(graph, users, natural, stored)
    return Placement(stored, copies, dropped, pieces)


def place_stores(graph: Graph) -> Graph:
    placement = decide_stores(graph)
    stored, copies, dropped = placement.stored, placement.copies, placement.dropped
    made: dict[tuple[Value, Shape], Value] = {}

    def replace(value: Value, new: Mapping[Value, Value]) -> Value:
        args = [new[arg] for arg in value.args]
        for position, arg in enumerate(args):
            if (strides := copies.get((value, position))) is not None:
                if (arg, strides) not in made:
                    made[arg, strides] = _in_own_memory(arg, strides)
                args[position] = made[arg, strides]
        if value.op == "scatter":
            args[0] = ops.store(args[0], strides=own_strides(value))
        if value.op == "store" and value not in placement.pieces:
            return args[0] if value in dropped else _in_own_memory(args[0], own_strides(value))
        return _in_own_memory(with_args(value, args), stored[value]) if value in stored else with_args(value, args)

    return rebuild(graph, replace)


def _is_its_own(value: Value) -> bool:
    """Whether the value's memory is the plan's to hand out. An unknown op may return its operand's."""
    return value.op not in ("input", "pack") and not (value.op == "item" and value.args[0].attrs.get("aliases"))


def _in_own_memory(value: Value, strides: Shape) -> Value:
    if value.op == "reshape" and value.args[0].op == "permute" and strides == dense_strides(value.shape):
        # In the shape from before the reshape, the copy is seen to be a transposition, and is tiled as one.
        return ops.reshape(ops.store(value.args[0], strides=dense_strides(value.args[0].shape)), shape=value.shape)
    if value.op != "cat":
        return ops.store(value, strides=strides)
    pieces = (ops.store(piece, strides=strides) for piece in value.args)
    return ops.assemble(*pieces, dim=value.attrs["dim"], strides=strides)


def _exactly(value: Value, strides: Shape) -> Need:
    return Need(strides, lambda found: same_layout(value.shape, found, strides))


def _needs(value: Value, natural: Mapping[Value, Shape]) -> dict[int, Need]:
    def anyhow(x: Value) -> Need:
        return Need(densely(x.shape, natural[x]), lambda _: True)

    def matrix(x: Value) -> Need:
        return Need(dense_strides(x.shape), lambda found: 1 in found[-2:] and 0 not in found[-2:])

    def rows(x: Value) -> Need:
        order = [dim for dim in order_of(x.shape, natural[x]) if dim != x.rank - 1] + [x.rank - 1]
        return Need(dense_strides(x.shape, order), lambda found: x.shape[-1] == 1 or found[-1] == 1)

    if "operand_strides" in value.attrs:
        wanted = zip(value.args, value.attrs["operand_strides"])
        return {n: rows(x) if strides is None else _exactly(x, strides) for n, (x, strides) in enumerate(wanted)}
    if value.op in ("matmul", "thin_matmul"):
        return {n: (matrix if value.op == "matmul" else anyhow)(x) for n, x in enumerate(value.args)}
    if value.op == "partial_matmul":
        return {1 - value.attrs["tiled"]: anyhow(value.args[1 - value.attrs["tiled"]])}
    if value.op == "gather" and value.args[0].op != "iota":
        return {0: anyhow(value.args[0])}
    return {}


def _store_where_it_pays(
    graph: Graph, users: Mapping[Value, list[Value]], natural: Mapping[Value, Shape], stored: dict[Value, Shape]
) -> None:
    """A store that only its own kernel reads is never written, so sharing a value costs nothing there."""
    before_reductions = _linears_before_reductions(graph, users)
    cost: dict[Value, int] = {}
    reads: dict[Value, frozenset[Value]] = {}
    for value in graph.values:
        if not in_memory(value):
            operands = {"thin_matmul": (), "gather": value.args[1:]}.get(value.op, value.args)
            own = (
                POINTWISE[value.op].cost
                if value.op in POINTWISE
                else int(kind_of(value) is Kind.INLINE and bool(value.args))
            )
            cost[value] = own + sum(cost[arg] for arg in dict.fromkeys(operands))
            reads[value] = frozenset().union(*(reads[arg] for arg in operands))
            if kind_of(value) is Kind.VIEW or not value.args or value.op == "from_host":
                continue
            large = sum(2 * hint(read.numel) >= hint(value.numel) for read in reads[value])
            uses, spread = _uses(value, users)
            if (
                value in before_reductions
                or cost[value] > LARGEST_EXPRESSION
                or (uses > 1 and (large > 1 or cost[value] > LARGEST_REPEATED))
                or (spread and cost[value] > LARGEST_BROADCAST)
                or (value.op == "cat" and len(value.args) > MOST_INLINE_PIECES)
            ):
                stored.setdefault(value, densely(value.shape, natural[value]))
        if in_memory(value) or value in stored:
            cost[value], reads[value] = 0, frozenset([value])


def _uses(value: Value, users: Mapping[Value, list[Value]]) -> tuple[int, bool]:
    """How many ops use the value, through views; and whether one of them repeats its elements."""
    count, spread = 0, False
    for user in dict.fromkeys(users[value]):
        if kind_of(user) is Kind.VIEW and user is not value:
            more, spreads = _uses(user, users)
            count, spread = count + more, spread or spreads or user.op == "broadcast"
        else:
            count += 1
    return count, spread


def _linears_before_reductions(graph: Graph, users: Mapping[Value, list[Value]]) -> set[Value]:
    """A kernel that holds whole rows has no room for tiles of a product, so a linear's result is stored first."""
    reduced: set[Value] = set()
    for value in reversed(graph.values):
        if value.op in ("reduce", "scatter") or (value in reduced and not in_memory(value)):
            reduced.update(value.args)

    ends = set()
    for value in graph.values:
        if value.op == "thin_matmul" and value in reduced:
            end = value
            while len(users[value]) == 1 and users[value][0].op in ("add", "mul", "cast", "reshape", "permute"):
                value = users[value][0]
                end = value if value.op == "add" else end
            ends.add(end)
    return ends

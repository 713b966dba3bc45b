"""Moves a graph's widest token-wise stretch, such as an MLP's inside, into a loop over chunks of its tokens.

Nothing here needs to know what a token is. Any axis will do along which every op of the stretch can be cut, and the
rows of the widest product are tried.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Extent, Shape, ceil_divide, hint, minimum, product, symbol
from distfuse.compile.ir import MATMULS, Graph, TensorType, Value, ancestors, located, with_args
from distfuse.compile.layout import in_memory
from distfuse.compile.loops import COUNT, START, Loop
from distfuse.compile.ops import Kind, kind_of
from distfuse.compile.pointwise import POINTWISE
from distfuse.compile.weights import from_weights

FEWEST_CHUNKS, MOST_TOKENS, TILE = 4, 4096, 32

# How a value is cut: along these dimensions, which together count the tokens. `SUMMED` has a term from each chunk.
Cut = tuple[int, ...]
WHOLE: Cut = ()
SUMMED: Cut = (-1,)
_PRODUCTS = (*MATMULS, "fp8_matmul")


def chunk_widest_stretch(graph: Graph, plan: Callable[[Graph], Any]) -> Graph:
    """`plan` makes the loop's body runnable. The graph stays as it is if it has no such stretch."""
    weights = from_weights(graph)
    linears = [x for x in graph.values if x.op in ("matmul", "fp8_matmul") and x.args[0].rank == 2]
    linears = [x for x in linears if x.args[1] in weights and x.args[0] not in weights]
    if not (widest := max(linears, key=lambda x: x.nbytes, default=None)):
        return graph
    tokens, cuts = widest.args[0].shape[0], dict[Value, tuple[Cut, Sequence[Cut]]]()
    for value in _stretch(graph, widest, weights):
        known = {n: cuts[arg][0] for n, arg in enumerate(value.args) if arg in cuts}
        fitting = (x for x in _ways(value, tokens) if all(x[1][n] == cut for n, cut in known.items()))
        if (known or value.op in _PRODUCTS) and (way := next(fitting, None)):
            cuts[value] = way
    users = graph.users()
    results = [x for x in cuts if any(user is x or user not in cuts for user in users[x])]
    if not results or any("parts" in x.attrs or "operand_strides" in x.attrs for x in results):
        return graph
    body = _Body(tokens, cuts, weights)
    outputs = [body.part(x, cuts[x][0]) for x in results]
    if not ancestors(x for x, _ in body.inputs).keys().isdisjoint(cuts):  # It would need its own results.
        return graph
    stored = [ops.store(x, strides=tensors.dense_strides(x.shape)) for x in outputs]
    inner = ops.check(Graph.of(body.inputs.values(), stored, [*graph.symbols, COUNT, START]))

    def outer(x: Value, cut: Cut) -> Extent | None:
        return None if cut in (WHOLE, SUMMED) else product(x.shape[: cut[0]])

    before = [outer(*given) for given in body.inputs], [outer(x, cuts[x][0]) for x in results]
    loop = Loop(plan(inner), tokens, body.most, *map(tuple, before))
    return _with_loop(graph, loop, [x for x, _ in body.inputs], results, widest)


def _stretch(graph: Graph, widest: Value, weights: set[Value]) -> list[Value]:
    """The values around this product that are wider than its input, those that read them, and all in between."""
    users, narrow = graph.users(), hint(widest.args[0].numel)
    wide, pending = set[Value](), [widest]
    while pending:
        value = pending.pop()
        sizes = [hint(product(kind.shape)) for kind in value.types if kind]
        if value not in wide and value not in weights and value.op != "input" and max(sizes, default=0) > narrow:
            wide.add(value)
            pending += [*value.args, *users[value]]
    readers = {user for value in wide for user in users[value]}
    readers |= {user for x in readers if x.op in ("partial_matmul", "fp8_matmul") for user in users[x]}
    upstream, after = ancestors(readers), set(wide)
    for value in graph.values:
        after.update([value] * (not after.isdisjoint(value.args)))
    return [value for value in graph.values if value in after and value in upstream]


def _runs(shape: Shape, tokens: Extent) -> list[Cut]:
    """The runs of dimensions that hold as many elements as there are tokens. Sizes of 1 are in none."""
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    runs = (tuple(dims[first:end]) for first in range(len(dims)) for end in range(first + 1, len(dims) + 1))
    return [run for run in runs if product(shape[dim] for dim in run) == tokens]


def _ways(value: Value, tokens: Extent) -> Iterator[tuple[Cut, Sequence[Cut]]]:
    """Each way to cut the value, with how its operands must then be cut."""
    op, attrs, args = value.op, value.attrs, value.args
    if op == "fp8_matmul":
        if args[0].shape[0] == tokens:
            yield (0,), [(0,), WHOLE] * (len(args) // 2)
    elif op in _PRODUCTS and args[0].rank == 2:
        sizes, first = (args[0].shape[0], args[1].shape[1], args[0].shape[1]), int(op == "partial_matmul")
        own: list[Cut] = [(first,), (first + 1,), SUMMED]
        of_operands: list[list[Cut]] = [[(0,), WHOLE], [WHOLE, (1,)], [(1,), (0,)]]
        yield from ((cut, demands) for cut, demands, size in zip(own, of_operands, sizes) if size == tokens)
    elif op == "reduce":
        kept = [dim for dim in range(args[0].rank) if dim not in attrs["dims"]]
        if args[0].op == "partial_matmul":
            yield SUMMED, [SUMMED]
        for run in _runs(args[0].shape, tokens):
            if set(run) <= set(kept):
                yield tuple(map(kept.index, run)), [run]
            elif attrs["how"] == "sum" and set(run).isdisjoint(kept):
                yield SUMMED, [run]
    elif kind_of(value) is not Kind.LIBRARY and op != "input":
        for run in _runs(value.shape, tokens):
            if (cut := _operands_cut(value, run, tokens)) is not None:
                yield run, [cut] * len(args)


def _operands_cut(value: Value, run: Cut, tokens: Extent) -> Cut | None:
    op, attrs = value.op, value.attrs
    if op in POINTWISE or op in ("cast", "bitcast", "store") or (op == "item" and value.args[0].op == "fp8_matmul"):
        return run
    if op in ("slice", "cat"):
        return None if attrs["dim"] in run else run
    if op not in ("reshape", "permute", "broadcast"):
        return None
    (x,), runs = value.args, _runs(value.args[0].shape, tokens)
    if op == "reshape":
        return next((own for own in runs if product(x.shape[: own[0]]) == product(value.shape[: run[0]])), None)
    if op == "permute":
        own = tuple(attrs["order"][dim] for dim in run)
    elif not (own := tuple(n for n, dim in enumerate(attrs["dims"]) if dim in run and x.shape[n] != 1)):
        return WHOLE
    return own if own in runs else None


class _Body:
    """Builds one chunk's part of each value. What it does not compute becomes one of its `inputs`."""

    def __init__(self, tokens: Extent, cuts: dict[Value, tuple[Cut, Sequence[Cut]]], weights: set[Value]) -> None:
        self.tokens, self.cuts, self.weights = tokens, cuts, weights
        self.most = minimum(ceil_divide(tokens, FEWEST_CHUNKS * TILE) * TILE, MOST_TOKENS)
        self.count, self.start = symbol(COUNT, hint(self.most)), symbol(START, hint(self.most))
        self.inputs: dict[tuple[Value, Cut], Value] = {}
        self._made: dict[tuple[Value, Cut], Value] = {}
        for value, (cut, _) in cuts.items():  # In order, so that nothing recurses far.
            self.part(value, cut)

    def part(self, value: Value, cut: Cut) -> Value:
        if (value, cut) not in self._made:
            with located(value.origin):
                self._made[value, cut] = self._make(value, cut)
        return self._made[value, cut]

    def _make(self, value: Value, cut: Cut) -> Value:
        if value in self.cuts and self.cuts[value][0] == cut:
            return self._rebuilt(value, cut, self.cuts[value][1])
        if cut == WHOLE:
            if not in_memory(value) and (value in self.weights or kind_of(value) is Kind.VIEW):
                return with_args(value, [self.part(arg, WHOLE) for arg in value.args])
        elif value.op == "reshape" and value.args[0].op == "iota" and product(value.shape[: cut[0]]) == 1:
            width = product(value.shape[cut[-1] + 1 :])  # Dropout's positions, which must stay those of the batch.
            positions = tensors.add(ops.iota(size=self.count * width), self.start * width)
            return tensors.view(positions, self._shape(value.shape, cut))
        elif _is_better_computed(value) and (demands := dict(_ways(value, self.tokens)).get(cut)):
            return self._rebuilt(value, cut, demands)
        kind = TensorType(self._shape(value.shape, cut), value.dtype, value.type.host)
        return self.inputs.setdefault((value, cut), ops.input_(kind, tensors.dense_strides(kind.shape)))

    def _rebuilt(self, value: Value, cut: Cut, demands: Sequence[Cut]) -> Value:
        args, attrs = [self.part(*demand) for demand in zip(value.args, demands)], dict(value.attrs)
        if "shape" in attrs:
            attrs["shape"] = self._shape(value.shape, cut)
        if value.op == "store":
            attrs["strides"] = tensors.dense_strides(args[0].shape)
        return ops.OPS[value.op].build(*args, **attrs)

    def _shape(self, shape: Shape, cut: Cut) -> Shape:
        return tuple(size if dim not in cut else self.count if dim == cut[-1] else 1 for dim, size in enumerate(shape))


def _is_better_computed(value: Value) -> bool:
    """Than handed to the loop: a view is, and what is made from next to nothing, as dropout's mask is."""
    sources = filter(in_memory, ancestors([value], filter(in_memory, ancestors([value]))))
    return kind_of(value) is Kind.VIEW or all(4 * x.nbytes < value.nbytes for x in sources)


def _with_loop(graph: Graph, loop: Loop, operands: Sequence[Value], results: Sequence[Value], widest: Value) -> Graph:
    """The loop stands where its first result was, and takes along the operands that came later."""
    new: dict[Value, Value] = {value: value for value in graph.inputs}

    def copy(values: Sequence[Value]) -> None:
        for value in sorted(ancestors(values, new).keys() - new.keys(), key=lambda x: x.serial):
            new[value] = with_args(value, [new[arg] for arg in value.args])

    needed = ancestors(operands)
    inside, last = ancestors(results, needed), max((x.serial for x in needed if x.attrs.get("ordered")), default=-1)
    copy([x for x in graph.values if x.serial < results[0].serial and x not in inside])
    copy([*operands, *(x for x in graph.values if x.attrs.get("ordered") and x.serial < last)])
    with located(widest.origin):
        kinds = tuple(
            TensorType(x.shape, torch.float32) if n is None else x.type for x, n in zip(results, loop.results)
        )
        strides, given = (tuple(tensors.dense_strides(x.shape) for x in each) for each in (results, operands))
        call = ops.loop(
            *map(new.__getitem__, operands), body=loop, results=kinds, strides=strides, operand_strides=given
        )
        new |= {x: tensors.to(ops.item(call, index=n), x.dtype) for n, x in enumerate(results)}
    copy(graph.outputs)
    return Graph.of(graph.inputs, map(new.__getitem__, graph.outputs), graph.symbols)

"""Moves a graph's widest token-wise stretch, such as an MLP's inside, into a loop over chunks of its tokens.

The rows of the widest product count as the tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Extent, ceil_divide, hint, minimum, product, symbol
from distfuse.compile.ir import Graph, TensorType, Value, ancestors, located, with_args
from distfuse.compile.layout import in_memory
from distfuse.compile.loops import COUNT, START, Loop
from distfuse.compile.ops import Kind, kind_of
from distfuse.compile.passes.cutting import PRODUCTS, SUMMED, WHOLE, Cut, Part, Way, way_after
from distfuse.compile.weights import from_weights

FEWEST_CHUNKS, MOST_TOKENS, TILE = 4, 4096, 32


def chunk_widest_stretch(graph: Graph, plan: Callable[[Graph], Any]) -> Graph:
    """`plan` makes the loop's body runnable. The graph stays as it is if it has no such stretch."""
    weights = from_weights(graph)
    linears = [x for x in graph.values if x.op in ("matmul", "fp8_matmul") and x.args[0].rank == 2]
    linears = [x for x in linears if x.args[1] in weights and x.args[0] not in weights]
    if not (widest := max(linears, key=lambda x: x.nbytes, default=None)):
        return graph
    tokens, cuts = widest.args[0].shape[0], dict[Value, Way]()
    for value in _stretch(graph, widest, weights):
        follows = value.op in PRODUCTS or not cuts.keys().isdisjoint(value.args)
        if follows and (way := way_after(value, tokens, cuts)):
            cuts[value] = way
    users = graph.users()
    results = [x for x in cuts if any(user is x or user not in cuts for user in users[x])]
    if not results or any("parts" in x.attrs or "operand_strides" in x.attrs for x in results):
        return graph
    body = _Chunk(tokens, cuts, weights)
    outputs = [body.of(x, cuts[x][0]) for x in results]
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


class _Chunk(Part):
    """What it does not compute becomes one of its `inputs`."""

    def __init__(self, tokens: Extent, cuts: dict[Value, Way], weights: set[Value]) -> None:
        self.most = minimum(ceil_divide(tokens, FEWEST_CHUNKS * TILE) * TILE, MOST_TOKENS)
        super().__init__(tokens, cuts, symbol(START, hint(self.most)), symbol(COUNT, hint(self.most)))
        self.weights, self.inputs = weights, dict[tuple[Value, Cut], Value]()
        for value, (cut, _) in cuts.items():  # In order, so that nothing recurses far.
            self.of(value, cut)

    def given(self, value: Value, cut: Cut) -> Value:
        if cut == WHOLE and not in_memory(value) and (value in self.weights or kind_of(value) is Kind.VIEW):
            return with_args(value, [self.of(arg, WHOLE) for arg in value.args])
        kind = TensorType(self.shape(value.shape, cut), value.dtype, value.type.host)
        return self.inputs.setdefault((value, cut), ops.input_(kind, tensors.dense_strides(kind.shape)))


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

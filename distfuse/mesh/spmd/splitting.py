"""Builds one rank's graph: each op on its own parts, and a collective wherever a value's placement changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Extent
from distfuse.compile.ir import Graph, TensorType, Value, located, with_args
from distfuse.compile.library import LIBRARY
from distfuse.mesh.spmd import exchange
from distfuse.mesh.spmd.merging import ALL_REDUCE, merge_all_reduces
from distfuse.mesh.spmd.placements import Mesh, Placement, Shard, disjoint, quotient
from distfuse.mesh.spmd.propagation import Choice, choose
from distfuse.mesh.world import init

_NAMES = ("reduce_scatter", "all_gather", "all_to_all", "broadcast", "send", "receive", "wait_tensor")
_TARGETS = {getattr(exchange, name): ops.Foreign(getattr(exchange, name)) for name in _NAMES}
_TARGETS[exchange.all_reduce] = ALL_REDUCE


def for_rank(
    graph: Graph, given: Mapping[Value, Placement], parts: Mapping[Value, Value], rank: int, labels: Sequence[str]
) -> tuple[list[Value], list[Placement], list[Value]]:
    """The rank's outputs, their placements, and what must run for other ranks' sake. `parts` are its own inputs.

    An output that lies on other ranks only is empty here. `labels` has one for each line of the values' origins.
    """
    choices = choose(graph, given)
    builder = _Builder(choices, rank)
    for value in graph.values:
        builder.label = labels[value.origin.line - 1] if value.origin else "an update of an input"
        with located(value.origin):
            if value.op == "input":
                builder.local[value] = parts.get(value, value) if choices[value].result().includes(rank) else None
            else:
                builder.local[value] = builder.compute(value, value in given)
    outputs = [builder.local[x] or tensors.full((0,) * max(x.rank, 1), 0, x.dtype) for x in graph.outputs]
    inputs = [parts.get(value, value) for value in graph.inputs]
    own = Graph.of(inputs, [*outputs, *builder.effects], graph.symbols)
    if len({choice.mesh for choice in choices.values() if choice.mesh}) == 1 and not builder.sends:
        own = merge_all_reduces(own)
    placements = [choices[x].result() for x in graph.outputs]
    return list(own.outputs[: len(outputs)]), placements, list(own.outputs[len(outputs) :])


class _Builder:
    def __init__(self, choices: Mapping[Value, Choice], rank: int) -> None:
        self.choices, self.rank = choices, rank
        self.local: dict[Value, Value | None] = {}
        self.moved: dict[tuple[Value, Placement], Value | None] = {}
        self.effects: list[Value] = []
        self.label = ""
        self.sends = False  # Whether any rank does. Their collectives then differ.

    def call(self, function: Callable[..., Any], arguments: Sequence[Any], result: TensorType) -> Value:
        (made,) = tensors.call(_TARGETS[function], arguments, [result], ordered=True, label=self.label)  # type: ignore[arg-type]
        strides = (tensors.dense_strides(result.shape),)
        layouts: dict[str, Any] = {"results": (result,), "strides": strides, "operand_strides": strides}
        wait = ops.call(
            made, target=_TARGETS[exchange.wait_tensor], arguments=(ops.Operand(0),), aliases=True, **layouts
        )
        self.effects.append(wait)  # Also on a rank that has no use for the result: the others wait for it there.
        return ops.item(wait, index=0)

    def effect(self, function: Callable[..., Any], x: Value, *arguments: Any) -> None:
        layouts: dict[str, Any] = {"results": (), "strides": (), "operand_strides": (tensors.dense_strides(x.shape),)}
        templates = (ops.Operand(0), *arguments)
        self.effects.append(ops.call(x, target=_TARGETS[function], arguments=templates, ordered=True, **layouts))

    def compute(self, value: Value, given: bool) -> Value | None:
        choice = self.choices[value]
        operands = [self.placed(arg, choice.operand(n)) for n, arg in enumerate(value.args)]
        if not choice.result().includes(self.rank):
            return None
        args = [x for x in operands if x]
        if given:
            return args[0]
        terms = Placement(choice.mesh, tuple(strategy.result for strategy in choice.strategies))
        result = self._same_op(value, args, terms)
        if value.op == "item" and value.args[0].attrs.get("ordered") and not value.args[0].args:
            # One seed for all, and positions in the whole tensor: shards draw differently, and replicas alike.
            return self.call(exchange.broadcast, [result, 0], result.type)
        shards = list(terms.shards)
        for axis, strategy in enumerate(choice.strategies):
            if strategy.combine and choice.mesh:
                line, shard = choice.mesh.line(self.rank, axis), choice.scattered.get(axis)
                if len(line) > 1 and shard:
                    stack = _stacked(result, shard, len(line), shards, choice.mesh)
                    result = self.call(exchange.reduce_scatter, [stack, line, strategy.combine], _part_of(stack))
                elif len(line) > 1 and result.numel != 0:
                    result = self.call(exchange.all_reduce, [result, line, strategy.combine], result.type)
                shards[axis] = shard
        return result

    def _same_op(self, value: Value, args: Sequence[Value], placement: Placement) -> Value:
        if not args or value.op == "call":
            return with_args(value, args)
        # Its terms may have to be combined, so a library op with one result stands for that result.
        if value.op in LIBRARY and len(value.types) == 1:
            return ops.item(ops.OPS[value.op].build(*args, **value.attrs), index=0)
        if value.op == "item" and value.args[0].op in LIBRARY and len(value.args[0].types) == 1:
            return args[0]
        attrs = dict(value.attrs)
        if "shape" in attrs:
            attrs["shape"] = placement.local_shape(value.shape)
        if value.op == "store":
            attrs["strides"] = tensors.dense_strides(args[0].shape)
        return ops.OPS[value.op].build(*args, **attrs)

    def placed(self, value: Value, wanted: Placement) -> Value | None:
        have = self.choices[value].result()
        if have == wanted or len(value.types) != 1 or value.op == "call":
            return self.local[value]
        if (value, wanted) not in self.moved:
            x = self.local[value]
            if have.mesh != wanted.mesh:
                x = self._sent(self.placed(value, _copies(have)), value.type, have.mesh, wanted.mesh)
                have = _copies(wanted)
            self.moved[value, wanted] = x and self._resharded(x, have, wanted)
        return self.moved[value, wanted]

    def _sent(self, x: Value | None, whole: TensorType, source: Mesh | None, target: Mesh | None) -> Value | None:
        """A whole value, from one mesh to another."""
        everyone = range(init().size)
        holders, takers = (mesh.ranks if mesh else everyone for mesh in (source, target))
        lacking = [rank for rank in takers if rank not in holders]
        self.sends |= bool(lacking)
        if 0 in whole.shape:
            x = tensors.full(whole.shape, 0, whole.dtype)
        elif len(lacking) > 1 and len(lacking) == len(everyone) - 1:
            x = self.call(exchange.broadcast, [x or tensors.full(whole.shape, 0, whole.dtype), holders[0]], whole)
        elif self.rank in lacking:
            sender = holders[lacking.index(self.rank) % len(holders)]
            x = self.call(exchange.receive, [whole.shape, whole.dtype, ops.PlanDevice(), sender], whole)
        elif x and (mine := lacking[holders.index(self.rank) :: len(holders)]):
            self.effect(exchange.send, x, tuple(mine))
        return x if self.rank in takers else None

    def _resharded(self, x: Value, have: Placement, wanted: Placement) -> Value:
        mesh, shards = have.mesh, list(have.shards)
        if mesh is None or x.numel == 0:
            return x
        for axis, (old, new) in enumerate(zip(have.shards, wanted.shards)):
            if old is None or old == new:
                continue
            line, shards[axis] = mesh.line(self.rank, axis), None
            if len(line) == 1:
                continue
            if new and new.dim != old.dim and disjoint([*shards[:axis], new, *shards[axis + 1 :]], mesh.shape):
                stack = _stacked(x, new, len(line), shards, mesh)
                x = _joined(self.call(exchange.all_to_all, [stack, line], stack.type), old, shards, mesh)
                shards[axis] = new
            else:
                stack = self.call(exchange.all_gather, [x, line], replace(x.type, shape=(len(line), *x.shape)))
                x = _joined(stack, old, shards, mesh)
        for axis, new in enumerate(wanted.shards):
            if new and shards[axis] is None and mesh.shape[axis] > 1:
                stack = _stacked(x, new, mesh.shape[axis], shards, mesh)
                x, shards[axis] = tensors.select(stack, 0, mesh.coordinates(self.rank)[axis]), new
        return x


def _copies(placement: Placement) -> Placement:
    return Placement(placement.mesh, (None,) * len(placement.shards))


def _part_of(stack: Value) -> TensorType:
    return replace(stack.type, shape=stack.shape[1:])


def _local_outer(shard: Shard, others: Sequence[Shard | None], mesh: Mesh) -> Extent:
    """What is left of `shard.outer` on a rank, where other axes divide it."""
    outer = shard.outer
    for other, ranks in zip(others, mesh.shape):
        if other and other.dim == shard.dim and quotient(shard.outer, other.outer * ranks) is not None:
            outer = outer // ranks
    return outer


def _stacked(x: Value, shard: Shard, ranks: int, others: Sequence[Shard | None], mesh: Mesh) -> Value:
    """Each rank's part, along a new first dimension."""
    dim, outer = shard.dim, _local_outer(shard, others, mesh)
    before, size, after = x.shape[:dim], x.shape[dim] // ranks, x.shape[dim + 1 :]
    split = ops.reshape(x, shape=(*before, outer, ranks, size // outer, *after))
    order = [dim + 1, *range(dim + 1), *range(dim + 2, split.rank)]
    return ops.reshape(ops.permute(split, order=order), shape=(ranks, *before, size, *after))


def _joined(stack: Value, shard: Shard, others: Sequence[Shard | None], mesh: Mesh) -> Value:
    dim, outer = shard.dim, _local_outer(shard, others, mesh)
    ranks, before, size, after = stack.shape[0], stack.shape[1 : dim + 1], stack.shape[dim + 1], stack.shape[dim + 2 :]
    split = ops.reshape(stack, shape=(ranks, *before, outer, size // outer, *after))
    order = [*range(1, dim + 2), 0, *range(dim + 2, split.rank)]
    return ops.reshape(ops.permute(split, order=order), shape=(*before, ranks * size, *after))

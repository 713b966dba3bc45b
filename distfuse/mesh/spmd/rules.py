"""Each op's sharding rule: how a division of one operand, or of the result, divides all the others."""

from __future__ import annotations

from dataclasses import dataclass

from distfuse.compile.extents import Shape, product
from distfuse.compile.ir import Value
from distfuse.compile.library import LIBRARY
from distfuse.compile.library.table import Labels, apply_rule
from distfuse.compile.pointwise import POINTWISE
from distfuse.mesh.spmd.placements import Shard, Shards, fits, quotient

RESULT = -1


@dataclass(frozen=True)
class Strategy:
    """How an op runs along one axis of a mesh. With `combine`, each rank's result is a term of that reduction."""

    operands: Shards
    result: Shard | None
    combine: str | None = None


def _labels(value: Value) -> list[Labels] | None:
    """As in an einsum, for each operand and then the result. A dimension labelled None must be whole."""
    op, attrs, args = value.op, value.attrs, value.args
    if op in LIBRARY and (rule := LIBRARY[op].sharding):
        return apply_rule(rule, value)
    if op == "item" and (of_call := _labels(args[0])):
        return [range(len(of_call[-1]))] * 2
    if op in ("call", "item", *LIBRARY) or not args:
        return None
    dims = list(range(value.rank))
    if op in POINTWISE or op in ("cast", "bitcast", "store"):
        return [dims] * (len(args) + 1)
    if op in ("slice", "cat"):
        return [[None if dim == attrs["dim"] else dim for dim in dims]] * (len(args) + 1)
    if op == "broadcast":
        return [[dim if size == value.shape[dim] else None for dim, size in zip(attrs["dims"], args[0].shape)], dims]
    if op == "permute":
        return [dims, attrs["order"]]
    if op == "reduce":
        return [range(args[0].rank), [dim for dim in range(args[0].rank) if dim not in attrs["dims"]]]
    if op == "matmul":
        return [labels[-value.rank :] for labels in ("bmk", "bkn", "bmn")]
    if op == "gather":
        return [[None] * args[0].rank, *[dims] * len(args)]
    return None


def shape_of(value: Value) -> Shape:
    """For an op with several results, the first one's: they share the dimensions that can be divided."""
    return next((t.shape for t in value.types if t), ())


def _reshaped(shard: Shard, ranks: int, old: Shape, new: Shape) -> Shard | None:
    if old == new:
        return shard
    before = product(old[: shard.dim]) * shard.outer
    for dim in range(len(new)):
        outer = quotient(before, product(new[:dim]))
        # On a single rank any place fits, so take the one where a longer axis would be.
        innermost = ranks == 1 and old[shard.dim] != 1 and new[dim] == outer
        if outer is not None and not innermost and fits(Shard(dim, outer), ranks, new):
            return Shard(dim, outer)
    return None


def strategy_of(value: Value, position: int, shard: Shard, ranks: int) -> Strategy | None:
    """The strategy under which operand `position`, or the result, is divided by `shard`; None if there is none."""
    shapes = [shape_of(x) for x in (*value.args, value)]
    if value.op == "reshape":
        other = _reshaped(shard, ranks, shapes[position], shapes[RESULT - position])
        if other is None:
            return None
        return Strategy((other,), shard) if position == RESULT else Strategy((shard,), other)
    labels = _labels(value)
    if labels is None or shard.dim >= len(labels[position]) or (label := labels[position][shard.dim]) is None:
        return None
    shards = [Shard(list(own).index(label), shard.outer) if label in own else None for own in labels]
    if not all(fits(found, ranks, shape) for found, shape in zip(shards, shapes) if found):
        return None
    return Strategy(tuple(shards[:-1]), shards[-1], None if shards[-1] else value.attrs.get("how", "sum"))

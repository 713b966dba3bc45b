"""Cuts ops along their tokens, so that a stretch of a graph can run on some of them at a time.

Nothing here needs to know what a token is. Any axis will do along which every op of the stretch can be cut.
"""

from __future__ import annotations

import abc
from collections.abc import Iterator, Mapping, Sequence

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Extent, Shape, product
from distfuse.compile.ir import MATMULS, Value, ancestors, located
from distfuse.compile.layout import in_memory
from distfuse.compile.ops import Kind, kind_of
from distfuse.compile.pointwise import POINTWISE

# How a value is cut: along these dimensions, which together count the tokens. `SUMMED` has a term from each part.
Cut = tuple[int, ...]
WHOLE: Cut = ()
SUMMED: Cut = (-1,)
Way = tuple[Cut, Sequence[Cut]]  # A value's cut, and its operands'.
PRODUCTS = (*MATMULS, "fp8_matmul")


def way_after(value: Value, tokens: Extent, cuts: Mapping[Value, Way]) -> Way | None:
    """The first way to cut the value that takes its operands as they are cut already."""
    known = {n: cuts[arg][0] for n, arg in enumerate(value.args) if arg in cuts}
    return next((x for x in ways(value, tokens) if all(x[1][n] == cut for n, cut in known.items())), None)


def runs_of(shape: Shape, tokens: Extent) -> list[Cut]:
    """The runs of dimensions that hold as many elements as there are tokens. Sizes of 1 are in none."""
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    runs = (tuple(dims[first:end]) for first in range(len(dims)) for end in range(first + 1, len(dims) + 1))
    return [run for run in runs if product(shape[dim] for dim in run) == tokens]


def ways(value: Value, tokens: Extent) -> Iterator[Way]:
    """Each way to cut the value, with how its operands must then be cut."""
    op, attrs, args = value.op, value.attrs, value.args
    if op == "fp8_matmul":
        if args[0].shape[0] == tokens:
            yield (0,), [(0,), WHOLE] * (len(args) // 2)
    elif op in PRODUCTS and args[0].rank == 2:
        sizes, first = (args[0].shape[0], args[1].shape[1], args[0].shape[1]), int(op == "partial_matmul")
        own: list[Cut] = [(first,), (first + 1,), SUMMED]
        of_operands: list[list[Cut]] = [[(0,), WHOLE], [WHOLE, (1,)], [(1,), (0,)]]
        yield from ((cut, demands) for cut, demands, size in zip(own, of_operands, sizes) if size == tokens)
    elif op == "reduce":
        kept = [dim for dim in range(args[0].rank) if dim not in attrs["dims"]]
        if args[0].op == "partial_matmul":
            yield SUMMED, [SUMMED]
        for run in runs_of(args[0].shape, tokens):
            if set(run) <= set(kept):
                yield tuple(map(kept.index, run)), [run]
            elif attrs["how"] == "sum" and set(run).isdisjoint(kept):
                yield SUMMED, [run]
    elif kind_of(value) is not Kind.LIBRARY and op != "input":
        for run in runs_of(value.shape, tokens):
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
    (x,), runs = value.args, runs_of(value.args[0].shape, tokens)
    if op == "reshape":
        return next((own for own in runs if product(x.shape[: own[0]]) == product(value.shape[: run[0]])), None)
    if op == "permute":
        own = tuple(attrs["order"][dim] for dim in run)
    elif not (own := tuple(n for n, dim in enumerate(attrs["dims"]) if dim in run and x.shape[n] != 1)):
        return WHOLE
    return own if own in runs else None


class Part(abc.ABC):
    """Builds the values of a stretch, which `cuts` holds, for `count` of the tokens from `start` on."""

    def __init__(self, tokens: Extent, cuts: Mapping[Value, Way], start: Extent, count: Extent) -> None:
        self.tokens, self.cuts, self.start, self.count = tokens, cuts, start, count
        self._made: dict[tuple[Value, Cut], Value] = {}

    @abc.abstractmethod
    def given(self, value: Value, cut: Cut) -> Value:
        """This part of a value that is computed outside the stretch."""

    def of(self, value: Value, cut: Cut) -> Value:
        if (value, cut) not in self._made:
            with located(value.origin):
                self._made[value, cut] = self._make(value, cut)
        return self._made[value, cut]

    def _make(self, value: Value, cut: Cut) -> Value:
        if value in self.cuts and self.cuts[value][0] == cut:
            return self.rebuilt(value, cut, self.cuts[value][1])
        if cut == WHOLE:
            return self.given(value, cut)
        if value.op == "reshape" and value.args[0].op == "iota" and product(value.shape[: cut[0]]) == 1:
            width = product(value.shape[cut[-1] + 1 :])  # Dropout's positions, which must stay those of the batch.
            positions = tensors.add(ops.iota(size=self.count * width), self.start * width)
            return tensors.view(positions, self.shape(value.shape, cut))
        if _is_better_computed(value) and (demands := dict(ways(value, self.tokens)).get(cut)):
            return self.rebuilt(value, cut, demands)
        return self.given(value, cut)

    def rebuilt(self, value: Value, cut: Cut, demands: Sequence[Cut]) -> Value:
        args, attrs = [self.of(*demand) for demand in zip(value.args, demands)], dict(value.attrs)
        if "shape" in attrs:
            attrs["shape"] = self.shape(value.shape, cut)
        if value.op == "store":
            attrs["strides"] = tensors.dense_strides(args[0].shape)
        return ops.OPS[value.op].build(*args, **attrs)

    def shape(self, shape: Shape, cut: Cut) -> Shape:
        return tuple(size if dim not in cut else self.count if dim == cut[-1] else 1 for dim, size in enumerate(shape))


def _is_better_computed(value: Value) -> bool:
    """Than taken from its whole: a view is, and what is made from next to nothing, as dropout's mask is."""
    sources = filter(in_memory, ancestors([value], filter(in_memory, ancestors([value]))))
    return kind_of(value) is Kind.VIEW or all(4 * x.nbytes < value.nbytes for x in sources)

"""Local rules, and the merging of equal values."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Extent, Polynomial
from distfuse.compile.ir import Graph, Value, rebuild, with_args
from distfuse.compile.layout import views_of

Rule = Callable[..., Value | None]
RULES: dict[str, list[Rule]] = {}
IDENTITY = {"sum": 0, "prod": 1}
LONGEST_UNROLLED = 4


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule for these ops. It gets the value and its operands, and gives a replacement or None."""

    def register(function: Rule) -> Rule:
        for name in names:
            RULES.setdefault(name, []).append(function)
        return function

    return register


def simplify(graph: Graph) -> Graph:
    known: dict[Hashable, Value] = {}
    settled: dict[Value, Value] = {value: value for value in graph.inputs}

    def settle(value: Value) -> Value:
        """Recurses only through the few values that a rule has just made."""
        if value not in settled:
            result = with_args(value, [settle(arg) for arg in value.args])
            replacements = (function(result, *result.args) for function in RULES.get(value.op, ()))
            if replacement := next(filter(None, replacements), None):
                result = settle(replacement)
            elif value.op != "store" and not value.attrs.get("ordered"):
                result = known.setdefault((value.op, result.args, repr(value.attrs)), result)
            settled[value] = settled[result] = result
        return settled[value]

    def replace(value: Value, new: Mapping[Value, Value]) -> Value:
        return settle(with_args(value, [new[arg] for arg in value.args]))

    return rebuild(graph, replace)


def constant_of(value: Value) -> Any:
    """The number that fills a value, or None."""
    base, _ = views_of(value)
    return base.attrs["value"] if base.op == "constant" else None


@rule("reshape", "broadcast")
def drop_same_shape(view: Value, x: Value) -> Value | None:
    return x if x.shape == view.shape else None


@rule("reshape", "permute", "slice", "broadcast")
def view_of_a_scalar(view: Value, x: Value) -> Value | None:
    base, _ = views_of(x)
    return tensors.expand(base, view.shape) if base.rank == 0 and (base is not x or view.op != "broadcast") else None


@rule("reshape")
def join_reshapes(view: Value, x: Value) -> Value | None:
    return ops.reshape(x.args[0], shape=view.shape) if x.op == "reshape" else None


@rule("broadcast")
def broadcast_that_repeats_nothing(view: Value, x: Value) -> Value | None:
    return ops.reshape(x, shape=view.shape) if x.rank and x.numel == view.numel != 0 else None


@rule("permute")
def join_permutes(view: Value, x: Value) -> Value | None:
    order = view.attrs["order"]
    if x.op == "permute":
        return ops.permute(x.args[0], order=[x.attrs["order"][dim] for dim in order])
    return x if list(order) == sorted(order) else None


@rule("slice")
def drop_whole_slice(view: Value, x: Value) -> Value | None:
    return x if view.shape == x.shape and view.attrs["start"] == 0 and view.attrs["step"] == 1 else None


@rule("slice")
def slice_that_is_a_piece(view: Value, x: Value) -> Value | None:
    if x.op != "cat" or x.attrs["dim"] != view.attrs["dim"] or view.attrs["step"] != 1:
        return None
    return next(
        (piece for start, piece in _placed(x) if (start, piece.shape) == (view.attrs["start"], view.shape)), None
    )


def _placed(cat: Value) -> list[tuple[Extent, Value]]:
    starts: list[Extent] = [0]
    for piece in cat.args:
        starts.append(starts[-1] + piece.shape[cat.attrs["dim"]])
    return list(zip(starts, cat.args))


@rule("cat")
def drop_empty_pieces(cat: Value, *pieces: Value) -> Value | None:
    kept = [piece for piece in pieces if piece.shape[cat.attrs["dim"]] != 0] or [pieces[0]]
    return kept[0] if len(kept) == 1 else ops.cat(*kept, **cat.attrs) if len(kept) < len(pieces) else None


@rule("cat")
def swap_halves_by_indexing(cat: Value, *pieces: Value) -> Value | None:
    """Two halves that change places, as in a rotary embedding, are one read rather than two masked ones."""
    halves = [piece.args[0] if piece.op == "neg" else piece for piece in pieces]
    dim, size = cat.attrs["dim"], pieces[0].shape[cat.attrs["dim"]]
    wanted = [{"dim": dim, "start": start, "size": size, "step": 1} for start in (size, 0)]
    if [half.attrs for half in halves] != wanted or halves[0].args != halves[1].args:
        return None
    if halves[0].args[0].shape != cat.shape:
        return None
    paired = ops.reshape(halves[0].args[0], shape=(*cat.shape[:dim], 2, size, *cat.shape[dim + 1 :]))
    swapped = ops.reshape(ops.slice_(paired, dim=dim, start=1, size=2, step=-1), shape=cat.shape)
    first, second = (ops.pointwise("neg", swapped) if piece.op == "neg" else swapped for piece in pieces)
    return tensors.where(tensors.apply("lt", tensors.positions(cat.shape, dim), size), first, second)


@rule("add")
def join_padded_pieces(total: Value, a: Value, b: Value) -> Value | None:
    """The gradients of slices arrive padded with zeros. Where they do not overlap, their sum is a concatenation."""
    if a.op != "cat" or b.op != "cat" or a.attrs != b.attrs:
        return None
    dim = a.attrs["dim"]
    spans = [(start, piece) for cat in (a, b) for start, piece in _placed(cat) if constant_of(piece) != 0]
    if not spans or any(isinstance(x, Polynomial) for start, piece in spans for x in (start, piece.shape[dim])):
        return None
    pieces: list[Value] = []
    end: Any = 0
    for start, piece in sorted(spans, key=lambda span: span[0]):  # type: ignore[arg-type,return-value]
        if start < end:
            return None
        pieces += tensors.pad(piece, dim, start - end, 0).args
        end = start + piece.shape[dim]
    return ops.cat(*pieces[:-1], *tensors.pad(pieces[-1], dim, 0, total.shape[dim] - end).args, dim=dim)


@rule("cast")
def drop_round_trip(cast: Value, x: Value) -> Value | None:
    """Widening a float changes no bit, so what follows may start from the narrow one."""
    if x.op != "cast" or not (x.dtype.is_floating_point and x.args[0].dtype.is_floating_point):
        return x if x.dtype == cast.dtype else None
    return tensors.to(x.args[0], cast.dtype) if x.dtype.itemsize > x.args[0].dtype.itemsize >= 2 else None


@rule("cast")
def cast_a_constant(cast: Value, x: Value) -> Value | None:
    number = constant_of(x)
    if number is None or isinstance(number, Polynomial):
        return None
    return tensors.full(cast.shape, tensors.rounded(number, x.dtype), cast.dtype)


@rule("mul", "div")
def drop_factor_of_one(result: Value, a: Value, b: Value) -> Value | None:
    return a if constant_of(b) == 1 else b if result.op == "mul" and constant_of(a) == 1 else None


@rule("div")
def multiply_by_the_reciprocal(_: Value, a: Value, b: Value) -> Value | None:
    """Exact for a power of two."""
    number = constant_of(b)
    if isinstance(number, float) and 2**-60 < number < 2**60 and number.hex().startswith("0x1.0000000000000p"):
        return tensors.mul(a, 1 / number)
    return None


@rule("not")
def invert_bytes_by_xor(_: Value, x: Value) -> Value | None:
    """Triton's interpreter cannot invert an unsigned integer."""
    return None if x.dtype != torch.uint8 else tensors.apply("xor", x, 255)


@rule("where")
def decide_constant_condition(_: Value, condition: Value, a: Value, b: Value) -> Value | None:
    truth = constant_of(condition)
    return None if truth is None else a if truth else b


@rule("reduce")
def reduce_few(result: Value, x: Value) -> Value | None:
    """Nothing, one element or a few need no loop, and then fuse like any pointwise op."""
    how, dims = result.attrs["how"], result.attrs["dims"]
    if x.numel == 0 and how in IDENTITY:
        return tensors.full(result.shape, IDENTITY[how], result.dtype)
    long = [dim for dim in dims if x.shape[dim] != 1]
    if not long:
        return ops.reshape(x, shape=result.shape)
    size = x.shape[long[0]]
    if len(long) > 1 or not isinstance(size, int) or not 0 < size <= LONGEST_UNROLLED:
        return None
    combine = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}[how]
    total = tensors.narrow(x, long[0], 0, 1)
    for position in range(1, size):
        total = ops.pointwise(combine, total, tensors.narrow(x, long[0], position, 1))
    return ops.reshape(total, shape=result.shape)


@rule("matmul")
def product_over_no_element_or_one(result: Value, a: Value, b: Value) -> Value | None:
    if a.shape[-1] == 0:
        return tensors.full(result.shape, 0, result.dtype)
    return tensors.mul(a, b) if a.shape[-1] == 1 else None


@rule("scatter")
def scatter_of_one_per_row(result: Value, table: Value, updates: Value, *indices: Value) -> Value | None:
    """One element set in each row, as in a loss's gradient, is a comparison and needs no pass of its own."""
    free = [dim for dim, index in enumerate(indices) if not _counts_along(index, dim)]
    if len(free) != 1 or updates.shape != tuple(1 if d in free else size for d, size in enumerate(table.shape)):
        return None
    if result.attrs["accumulate"] or table.shape[free[0]] == 1:
        return None
    # Gathering each position from the list of positions keeps the check that it is in range.
    target = ops.gather(ops.iota(size=table.shape[free[0]]), indices[free[0]])
    return tensors.where(tensors.apply("eq", tensors.positions(table.shape, free[0]), target), updates, table)


def _counts_along(index: Value, dim: int) -> bool:
    base, chain = views_of(index)
    only_spread = all(view.op == "broadcast" and view.attrs["dims"] == (dim,) for view in chain) or (
        [view.op for view in chain] == ["reshape"] and index.numel == index.shape[min(dim, index.rank - 1)]
    )
    return base.op == "iota" and dim < index.rank and only_spread and base.shape[0] == index.shape[dim]

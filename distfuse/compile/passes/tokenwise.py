"""Proves that a block treats each token by itself, but for attention under a mask that is known.

Such a graph gives a token the same result wherever it stands, so it may run on any selection of a batch's tokens.
The proof follows each value's `Form` through the ops, with one rule for each op that can reach across a dimension.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Extent, Polynomial, Shape, atoms_of, divide_exactly
from distfuse.compile.ir import Graph, Value, ancestors, rebuild
from distfuse.compile.passes.halves import IN_HALVES
from distfuse.compile.pointwise import POINTWISE


class NotTokenwise(Exception):
    """Says what a graph does that packing would change."""


@dataclass(frozen=True)
class Batch:
    """A graph's symbols for the numbers of rows and of tokens in a row. `rows` may be 1."""

    rows: Extent
    length: Extent

    def varies(self, extent: object) -> bool:
        symbols = (str(self.rows), str(self.length))
        return isinstance(extent, Polynomial) and any(atom.text in symbols for atom in atoms_of(extent))

    def dims(self, shape: Shape) -> list[int]:
        return [dim for dim, size in enumerate(shape) if self.varies(size)]

    def factors(self, shape: Shape) -> list[Extent] | None:
        """The sizes that make up an element's number, outermost first. In one dimension, tokens come first."""
        found: list[Extent] = [1]
        for size in shape:
            for factor in (self.rows, self.length):
                if self.varies(factor) and (rest := divide_exactly(size, factor)) is not None and rest != 0:
                    found, size = [*found, factor, 1], rest
            if self.varies(size):
                return None
            found[-1] *= size
        return found

    def has_each_token_once(self, shape: Shape) -> bool:
        """What has no rows is the same for all of them."""
        return (self.factors(shape) or [])[1::2] in ([self.length], [self.rows, self.length])


@dataclass(frozen=True)
class Form:
    """How a value depends on the batch. That of tokens has the `sort` by which they are ordered, if any."""

    kind: str
    sort: Value | None = None


FIXED = Form("the same for any batch")
REPEATED = Form("the same for each token")
TOKENS = Form("each token's own")
SUMMED = Form("a sum over tokens")


@dataclass(frozen=True)
class Mixed:
    """Any other value. Only patterns such as routing may use it. `cause` is the op that first made it so."""

    cause: Value


Forms = Mapping[Value, Form | Mixed]
Rule = Callable[[Value, Forms, Batch], Form | None]
RULES: dict[str, Rule] = {}
ATTENTIONS = ("attention", "attention_backward", "modified_attention", "modified_attention_backward")
# These read all earlier tokens of a row, as causal attention does, but need them to stand right before their own.
RECURRENCES = ("causal_convolution", "delta_rule", "delta_rule_backward")
_BY_ELEMENT = ("_c10d_functional.all_reduce.default", "_c10d_functional.all_gather_into_tensor.default", IN_HALVES)
# Each row goes to an expert on some rank, and comes back. Backward also gives the gradients of the experts' weights.
_THROUGH_EXPERTS = ("distfuse_collective.experts.default", "distfuse_collective.experts_backward.default")


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def prove_tokenwise(joint: Graph, batch: Batch, mask: Value | None, groups: Collection[str]) -> None:
    """The first output is the block's result, and the others are gradients. Without a `mask`, attention is causal.

    The ranks of each of `groups` hold the same tokens.
    """
    joint = _within_the_rank(joint, groups) if joint.has_collectives else joint
    forms: dict[Value, Form | Mixed] = {}
    for value in joint.values:
        if value.op in ATTENTIONS:
            _check_mask(value, mask)
        if value.op in RECURRENCES and mask is not None:
            raise NotTokenwise(f"{_describe(value)} also reads the tokens that the block's mask hides")
        form = None if value is mask else _form(value, forms, batch)
        causes = (found for arg in value.args if isinstance(found := forms[arg], Mixed))
        forms[value] = form or next(causes, Mixed(value))
    for output in joint.outputs:
        if isinstance(found := forms[output], Mixed):
            raise NotTokenwise(f"{_describe(found.cause)} may mix tokens, or depend on their number or place")
    summed = (x for x in ancestors(joint.outputs[:1]) if forms[x] == SUMMED)
    if cause := min(summed, key=operator.attrgetter("serial"), default=None):
        raise NotTokenwise(f"{_describe(cause)} sums over tokens")
    if not _scaled_by_tangents(joint).issuperset(joint.outputs[1:]):
        raise NotTokenwise("it adds gradients of its own, as for a router's balancing loss")


def prove_apart(forward: Graph, batch: Batch, groups: Collection[str]) -> None:
    """That no token reads another, even by attention."""
    if mixing := next((value for value in forward.values if value.op in (*ATTENTIONS, *RECURRENCES)), None):
        raise NotTokenwise(f"{_describe(mixing)} mixes tokens")
    prove_tokenwise(forward, batch, None, groups)


def _within_the_rank(graph: Graph, groups: Collection[str]) -> Graph:
    """These collectives only join each element with the same one of other ranks, so their operand stands for them."""

    def replace(value: Value, new: Mapping[Value, Value]) -> Value | None:
        call = value.args[0] if value.op == "item" else value
        target = call.attrs.get("target")
        is_shared = target in _BY_ELEMENT and call.attrs["arguments"][-1] in groups
        if value.op == "item" and (is_shared or target == ops.WAIT):
            return tensors.expand(new[call.args[0]], value.shape)
        return None

    return rebuild(graph, replace)


def _describe(value: Value) -> str:
    name = "an argument" if value.op == "input" else f"`{value.attrs.get('target', value.attrs.get('how', value.op))}`"
    return f"{name} ({value.origin})" if value.origin and value.origin.file else name


def _form(value: Value, forms: Forms, batch: Batch) -> Form | None:
    shapes = [kind.shape for kind in value.types if kind]
    has_tokens = any(map(batch.dims, shapes))
    if value.op == "slice" and value.attrs["size"] == 0:
        return REPEATED if has_tokens else FIXED
    if any(batch.dims(shape) and not batch.has_each_token_once(shape) for shape in shapes):
        return None
    if value.is_collective:
        return _joined(value.args, forms) if value.attrs["target"] in _THROUGH_EXPERTS else None
    if any(map(batch.varies, _leaves(value.attrs.get(name) for name in ("value", "start", "step", "arguments")))):
        return None
    if not has_tokens and (given := {forms[arg] for arg in value.args}) <= {FIXED, SUMMED}:
        return SUMMED if SUMMED in given else FIXED
    found = RULES[value.op](value, forms, batch) if value.op in RULES else None
    return found if value.op == "item" or has_tokens != (found == SUMMED) else None


def _leaves(things: Any) -> Iterator[Any]:
    for thing in things:
        yield from _leaves(thing) if isinstance(thing, tuple | list) else (thing,)


def _joined(values: Sequence[Value], forms: Forms) -> Form | None:
    """The form of what is computed, token by token, from these."""
    given = {forms[value] for value in values} - {FIXED, REPEATED}
    if len(given) > 1:
        return None
    form = given.pop() if given else REPEATED
    return form if isinstance(form, Form) and form != SUMMED else None


@rule("input")
def _input(value: Value, _: Forms, batch: Batch) -> Form | None:
    return TOKENS if all(value.shape[dim] in (batch.rows, batch.length) for dim in batch.dims(value.shape)) else None


@rule(*(POINTWISE.keys() - {"uniform", "lt"}), "cast", "bitcast", "permute", "broadcast", "store")
def _elementwise(value: Value, forms: Forms, _: Batch) -> Form | None:
    return _joined(value.args, forms)


@rule("item")
def _item(value: Value, forms: Forms, batch: Batch) -> Form | None:
    form = forms[value.args[0]]
    if isinstance(form, Form) and value.args[0].attrs.get("target") == _THROUGH_EXPERTS[1]:
        return form if batch.dims(value.shape) else SUMMED
    is_permutation = isinstance(form, Form) and form.sort is value.args[0] and value.attrs["index"] == 1
    return form if isinstance(form, Form) and not is_permutation else None


@rule("reshape")
def _reshape(value: Value, forms: Forms, batch: Batch) -> Form | None:
    old, new, form = value.args[0].shape, value.shape, _joined(value.args, forms)
    if form is None or form == REPEATED:
        return form
    # Neighbours in a sorted dimension are different tokens, so it must stay whole.
    whole = not form.sort or [old[dim] for dim in batch.dims(old)] == [new[dim] for dim in batch.dims(new)]
    return form if whole and batch.factors(old) == batch.factors(new) else None


@rule("slice", "cat")
def _along_a_dimension(value: Value, forms: Forms, batch: Batch) -> Form | None:
    pieces = [x.shape[value.attrs["dim"]] for x in value.args]
    whole = [size for size in pieces if size != 0] == [value.shape[value.attrs["dim"]]]
    moves = any(map(batch.varies, pieces)) and not (whole and value.attrs.get("step", 1) == 1)
    return None if moves else _joined(value.args, forms)


@rule("reduce")
def _reduce(value: Value, forms: Forms, batch: Batch) -> Form | None:
    form, of_tokens = _joined(value.args, forms), set(batch.dims(value.args[0].shape))
    if form is None or of_tokens.isdisjoint(value.attrs["dims"]):
        return form
    return SUMMED if value.attrs["how"] == "sum" else None


@rule("matmul")
def _matmul(value: Value, forms: Forms, batch: Batch) -> Form | None:
    form = _joined(value.args, forms)
    return SUMMED if form and batch.varies(value.args[0].shape[-1]) else form


@rule("uniform")
def _uniform(value: Value, forms: Forms, batch: Batch) -> Form | None:
    """Dropout. Its elements' numbers can be worked out from the place that each token had."""
    factors = batch.factors(value.shape) or []
    tokens_first = factors[:-1] == (batch.factors((batch.rows, batch.length)) or [])[:-1]
    return TOKENS if tokens_first and counter_of(value) and forms[value.args[0]] == REPEATED else None


def counter_of(uniform: Value) -> Value | None:
    """The `iota` that numbers its elements."""
    counter = uniform.args[1]
    counter = counter.args[0] if counter.op == "reshape" else counter
    return counter if counter.op == "iota" else None


@rule(*ATTENTIONS)
def _attention(value: Value, forms: Forms, batch: Batch) -> Form | None:
    if value.op.startswith("modified") and any(value.attrs["slots"][-3:-1]):
        return None  # A bias and dropout go by the places of both tokens.
    operands = value.args[: sum(value.attrs["slots"][:-1])]
    fit = all((x.shape[0], x.shape[2]) == (batch.rows, batch.length) for x in operands)
    return TOKENS if fit and _joined(operands, forms) == TOKENS else None


@rule("causal_convolution")
def _convolution(value: Value, forms: Forms, batch: Batch) -> Form | None:
    x, taps, *segments = value.args
    fit = x.shape[:2] == (batch.rows, batch.length) and forms[taps] == FIXED and not segments
    return TOKENS if fit and forms[x] == TOKENS else None


@rule("delta_rule", "delta_rule_backward")
def _delta_rule(value: Value, forms: Forms, batch: Batch) -> Form | None:
    """A state that comes in or goes out is one for each row, and so has no form."""
    fit = (value.args[0].shape[0], value.args[0].shape[2]) == (batch.rows, batch.length)
    return (
        TOKENS
        if fit and all(batch.has_each_token_once(x.shape) for x in value.args) and _joined(value.args, forms) == TOKENS
        else None
    )


def _check_mask(attention: Value, mask: Value | None) -> None:
    """Views that start at zero and keep the rank can change nothing of a square mask that fits the scores."""
    given = attention.args[-1] if attention.attrs["slots"][-1] else None
    while given is not None and given.args and given.args[0].rank == 4:
        source, attrs = given.args[0], given.attrs
        cuts_nothing = given.op == "slice" and (attrs["start"], attrs["step"]) == (0, 1)
        cuts_nothing = cuts_nothing and (isinstance(attrs["size"], Polynomial) or given.shape == source.shape)
        widens = given.op == "cast" and given.dtype.is_floating_point and source.dtype.is_floating_point
        if not (cuts_nothing or widens or given.op == "broadcast"):
            break
        given = source
    if given is not mask or attention.attrs["options"]["causal"] != (mask is None):
        expected = "causal" if mask is None else "under just the mask that the block is given"
        raise NotTokenwise(f"{_describe(attention)} is not {expected}")


# The torch ops that work along one dimension: where that stands among their arguments, and its default.
_ALONG = {"sort.default": (1, -1), "sort.stable": (1, -1), "topk.default": (2, -1), "cumsum.default": (1, 0)}
_ELEMENTWISE = ("view_as_real.default", "view_as_complex.default", "_to_copy.default")


@rule("call")
def _call(value: Value, forms: Forms, batch: Batch) -> Form | None:
    (library, _, name), form = str(value.attrs["target"]).partition("."), _joined(value.args, forms)
    if form is None or value.attrs["ordered"] or library != "aten":
        return None
    if name not in _ALONG:
        pointwise = name in _ELEMENTWISE or torch.Tag.pointwise in operator.attrgetter(name)(torch.ops.aten).tags
        return form if pointwise else None
    (position, default), arguments, keywords = _ALONG[name], value.attrs["arguments"], dict(value.attrs["keywords"])
    if not batch.varies(value.args[0].shape[(*arguments[position:], keywords.get("dim", default))[0]]):
        return form
    ascends = name.startswith("sort") and not any(arguments[2:]) and not keywords.get("descending")
    return Form(TOKENS.kind, value) if ascends and form == TOKENS and value.args[0].rank == 1 else None


# Routing: tokens are sorted by expert, multiplied group by group, and put back.


def vector_of(value: Value) -> tuple[Value, int | None]:
    """What is repeated or renumbered to give this value, and the one dimension along which that runs, if known."""
    x = value.args[0] if value.args else value
    if value.op == "broadcast":
        source, dim = vector_of(x)
        return source, None if dim is None else value.attrs["dims"][dim]
    if value.op == "reshape" and [n for n in value.shape if n != 1] == [n for n in x.shape if n != 1]:
        (source, dim), (old, new) = vector_of(x), ([d for d, n in enumerate(y.shape) if n != 1] for y in (x, value))
        return source, dict(zip(old, new)).get(dim)  # type: ignore[arg-type]
    keeps = value.op == "cast" and value.dtype in (torch.int32, torch.int64, torch.float32)
    if keeps or (value.op == "slice" and value.shape == x.shape and value.attrs["step"] == 1):
        return vector_of(x)
    if value.op == "where" and x.op == "lt" and x.args[0] is value.args[2] and number_in(x.args[1]) == 0:
        return vector_of(value.args[2])  # It wraps negative indices, and those of these patterns never are.
    return value, 0 if value.rank == 1 else None


def number_in(value: Value) -> Any:
    while value.op in ("broadcast", "reshape", "cast", "slice", "permute", "store"):
        value = value.args[0]
    return value.attrs["value"] if value.op == "constant" else None


def call_behind(value: Value, name: str, index: int = 0) -> Value | None:
    item = vector_of(value)[0]
    fits = item.op == "item" and item.attrs["index"] == index
    return item.args[0] if fits and str(item.args[0].attrs.get("target")).startswith(f"aten.{name}.") else None


def _sort_behind(value: Value, forms: Forms, index: int = 1) -> Value | None:
    """The sort of tokens whose permutation this is, or with an `index` of 0, whose sorted keys."""
    sort = call_behind(value, "sort", index)
    return sort if sort and forms[sort] == Form(TOKENS.kind, sort) else None


def _reordering(index: Value, size: Extent, forms: Forms) -> tuple[Form, Form] | None:
    """If each index names a row of its own token, among `size`: the form of those rows, and that of the indices."""
    source, _ = vector_of(index)
    if source.op in ("floor_divide", "trunc_divide") and isinstance(repeats := number_in(source.args[1]), int):
        source, size = source.args[0], size * repeats
    elif source.op == "scatter" and source.rank == 1 and not source.attrs["accumulate"]:
        sort, inverts = _sort_behind(source.args[2], forms), vector_of(source.args[1])[0].op == "iota"
        return (Form(TOKENS.kind, sort), TOKENS) if sort and inverts and source.shape == (size,) else None
    sort = _sort_behind(source, forms)
    return (TOKENS, Form(TOKENS.kind, sort)) if sort and sort.args[0].shape == (size,) else None


def _indexed(table: Value, indices: Sequence[Value], forms: Forms, batch: Batch) -> tuple[Form | None, Form] | None:
    """For a table of tokens: the forms that it and the indexed elements must have. None is for any that they share."""
    dims = batch.dims(table.shape)
    if [vector_of(indices[dim])[1] for dim in dims] != batch.dims(indices[0].shape):
        return None
    if all(vector_of(indices[dim])[0].attrs == {"size": table.shape[dim]} for dim in dims):
        return None, REPEATED
    return _reordering(indices[dims[0]], table.shape[dims[0]], forms) if len(dims) == 1 else None


def _moved(table: Value, indices: Sequence[Value], updates: Sequence[Value], forms: Forms, batch: Batch) -> Any:
    """The forms of the table and of the indexed elements, if each element stays with its token."""
    if (orders := _indexed(table, indices, forms, batch)) is None:
        return None, None
    elements = [*updates, *(x for dim, x in enumerate(indices) if dim not in batch.dims(table.shape))]
    if orders[0] is None:
        return (_joined([table, *elements], forms),) * 2
    fit = forms[table] in (orders[0], REPEATED) and _joined(elements, forms) in (orders[1], REPEATED)
    return orders if fit else (None, None)


@rule("gather")
def _gather(value: Value, forms: Forms, batch: Batch) -> Form | None:
    table, *indices = value.args
    return _joined(indices, forms) if forms[table] == FIXED else _moved(table, indices, (), forms, batch)[1]


@rule("scatter")
def _scatter(value: Value, forms: Forms, batch: Batch) -> Form | None:
    table, updates, *indices = value.args
    if not batch.dims(table.shape):
        adds = value.attrs["accumulate"] and forms[table] in (FIXED, SUMMED)
        return SUMMED if adds and _joined([updates, *indices], forms) else None
    return _moved(table, indices, [updates], forms, batch)[0]


def _grouping(ends: Value, forms: Forms) -> Form | None:
    """The form of sorted rows, if `ends` counts the keys of their sort. A row's group is then its own key."""
    total = call_behind(ends, "cumsum")
    counts = total and call_behind(total.args[0], "histc")
    if not counts or counts.attrs["arguments"][1:] != (ends.shape[0], 0, ends.shape[0] - 1):
        return None
    return Form(TOKENS.kind, sort) if (sort := _sort_behind(counts.args[0], forms, 0)) else None


@rule("grouped_matmul", "grouped_outer")
def _grouped(value: Value, forms: Forms, _: Batch) -> Form | None:
    x, y, ends = value.args
    if (form := _grouping(ends, forms)) is None or forms[x] != form:
        return None
    if value.op == "grouped_outer":
        return SUMMED if forms[y] == form else None
    return form if forms[y] == FIXED else None


@rule("lt")
def _less(value: Value, forms: Forms, _: Batch) -> Form | None:
    """`arange(rows) < ends[-1]` tells whether a sorted row's own key names a group."""
    last = vector_of(value.args[1])[0]
    while last.op in ("reshape", "cast") and last.numel == 1:
        last = last.args[0]
    if vector_of(value.args[0])[0].op == "iota" and last.op == "slice" and last.shape == (1,):
        form = _grouping(last.args[0], forms)
        if form and form.sort and vector_of(value.args[0])[0].shape == form.sort.args[0].shape:
            return form
    return _joined(value.args, forms)


# The ops that give zero where all of these operands are zero, and those that do where one is.
_ALL_OF = {"add": slice(2), "sub": slice(2), "where": slice(1, 3), "cat": slice(None), "scatter": slice(2)}
_ANY_OF = dict.fromkeys(("mul", "matmul", "grouped_outer", "call"), slice(2)) | dict.fromkeys(
    itertools.chain(
        ("div", "neg", "cast", "store", "item", "reduce", "gather", "grouped_matmul"),
        ("attention_backward", "modified_attention_backward"),
        ("broadcast", "reshape", "permute", "slice", "causal_convolution", "delta_rule_backward"),
    ),
    slice(1),
)


def _scaled_by_tangents(joint: Graph) -> set[Value]:
    """The values to which a token adds nothing if its result gets no gradient."""
    found = set[Value]()
    for value in joint.values:
        if (
            value.attrs.get("role") == "tangent"
            or (value.op == "constant" and value.attrs["value"] == 0)
            or (value.op in _ALL_OF and found.issuperset(value.args[_ALL_OF[value.op]]))
            or (value.op in _ANY_OF and not found.isdisjoint(value.args[_ANY_OF[value.op]]))
        ):
            found.add(value)
    return found

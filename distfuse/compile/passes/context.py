"""Splits a packed row among ranks. Each holds a stretch of its tokens, and attends to all with some of the heads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Extent, hint, product
from distfuse.compile.ir import Graph, TensorType, Value, rebuild
from distfuse.compile.library import LIBRARY
from distfuse.compile.passes.tokenwise import ATTENTIONS, RECURRENCES, NotTokenwise

_LABEL = "the exchange of heads for tokens"


def split_row(packed: Graph, group: str, ranks: int) -> Graph:
    """For a graph from `pack_tokens`. Its spans become those of all ranks' stretches; other inputs are this rank's."""
    if any(value.op in RECURRENCES for value in packed.values):
        raise NotTokenwise("cp cannot split a recurrence")
    shape = (*packed.inputs[0].shape[:3], packed.inputs[0].shape[3] * ranks)
    spans = ops.input_(TensorType(shape, packed.inputs[0].dtype), tensors.dense_strides(shape))
    by_heads, by_tokens = dict[Value, Value](), dict[Value, Value]()  # Of attention's operands and results.
    users = packed.users()

    def replace(value: Value, new: Mapping[Value, Value]) -> Value | None:
        if value.op not in ATTENTIONS:
            return by_tokens.get(value)
        operands = value.args[:-1]
        if hint(operands[0].shape[1]) % ranks:
            raise NotTokenwise(f"cp={ranks} does not divide its {operands[0].shape[1]} heads")
        for alike in _by_dtype([x for x in dict.fromkeys(operands) if x not in by_heads]):
            by_heads.update(zip(alike, _for_all_tokens([new[x] for x in alike], group, ranks)))
        slots, options = value.attrs["slots"], value.attrs["options"]
        call = LIBRARY[value.op].build(*(by_heads[x] for x in operands), spans, slots=slots, options=options)
        by_heads.update({x: ops.item(call, index=x.attrs["index"]) for x in users[value]})
        for alike in _by_dtype([x for x in users[value] if any(user.op not in ATTENTIONS for user in users[x])]):
            own = _for_own_tokens([by_heads[x] for x in alike], group, ranks)
            by_tokens.update({x: _without_repeats(y, x.shape[1]) for x, y in zip(alike, own)})
        return None

    split = rebuild(packed, replace)
    return ops.check(Graph.of([spans, *split.inputs[1:]], split.outputs, split.symbols))


def _by_dtype(values: Sequence[Value]) -> list[list[Value]]:
    return [[x for x in values if x.dtype == dtype] for dtype in dict.fromkeys(x.dtype for x in values)]


def _for_all_tokens(operands: Sequence[Value], group: str, ranks: int) -> list[Value]:
    """From [1, all heads, own tokens, ...] to [1, own heads, all tokens, ...]. Too few heads of keys are repeated."""
    sent = []
    for x in operands:
        heads, tokens, size = hint(x.shape[1]), x.shape[2], product(x.shape[3:])
        repeats = math.lcm(heads, ranks) // heads
        repeated = tensors.expand(tensors.view(x, (heads, 1, tokens, size)), (heads, repeats, tokens, size))
        sent.append(tensors.transpose(tensors.view(repeated, (ranks, heads * repeats // ranks, tokens, size)), 1, 2))
    return [
        _heads_first(tensors.view(x, (ranks * x.shape[1], *x.shape[2:])), like)
        for x, like in zip(_all_to_all(sent, group, ranks), operands)
    ]


def _for_own_tokens(results: Sequence[Value], group: str, ranks: int) -> list[Value]:
    """The other way."""
    shapes = [(x.shape[1], ranks, x.shape[2] // ranks, product(x.shape[3:])) for x in results]
    sent = [ops.permute(tensors.view(x, shape), order=(1, 2, 0, 3)) for x, shape in zip(results, shapes)]
    return [
        _heads_first(tensors.view(tensors.transpose(x, 0, 1), (x.shape[1], ranks * x.shape[2], x.shape[3])), like)
        for x, like in zip(_all_to_all(sent, group, ranks), results)
    ]


def _heads_first(x: Value, like: Value) -> Value:
    """From [tokens, heads, size]."""
    return tensors.transpose(tensors.view(x, (1, *x.shape[:2], *like.shape[3:])), 1, 2)


def _without_repeats(gradient: Value, heads: Extent) -> Value:
    if gradient.shape[1] == heads:
        return gradient
    repeated = tensors.view(gradient, (1, heads, gradient.shape[1] // heads, *gradient.shape[2:]))
    return tensors.to(tensors.reduce(repeated, "sum", [2]), gradient.dtype)


def _all_to_all(parts: Sequence[Value], group: str, ranks: int) -> list[Value]:
    """Of several [ranks, tokens, heads, size] at once."""
    widths = [product(x.shape[2:]) for x in parts]
    flat = [tensors.view(x, (*x.shape[:2], width)) for x, width in zip(parts, widths)]
    sent = ops.cat(*flat, dim=2) if flat[1:] else flat[0]
    arguments = [sent, [1] * ranks, [1] * ranks, group]
    started = tensors.call("_c10d_functional.all_to_all_single.default", arguments, [sent.type], (), True, _LABEL)
    (received,) = tensors.call(ops.WAIT, started, [sent.type], aliases=True)
    starts = itertools.accumulate(widths, initial=0)
    return [tensors.view(tensors.narrow(received, 2, *span), x.shape) for x, *span in zip(parts, starts, widths)]

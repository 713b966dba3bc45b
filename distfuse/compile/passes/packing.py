"""Rewrites a block for a batch of rows into one for a single row, into which that batch's tokens are packed."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Extent, Polynomial, divide_exactly, substitute, symbol
from distfuse.compile.ir import Graph, TensorType, Value, located
from distfuse.compile.library import LIBRARY
from distfuse.compile.passes.tokenwise import ATTENTIONS, RECURRENCES, Batch, counter_of
from distfuse.kernels.mask_tiles import COLUMN, LOW, SPAN_ROWS

UNIT = 32  # A packed row's length is a multiple of this, which kernels can then rely on.


def pack_tokens(
    joint: Graph, batch: Batch, mask: Value | None, dense: Collection[Value], sizes: Mapping[str, int], units: int
) -> Graph:
    """For a graph that `prove_tokenwise` has passed. Its one symbol is its length in `UNIT`s, which is about `units`.

    It takes the row's spans, each token's place in the flattened batch, and then the old inputs but for the mask.
    Those in `dense` become contiguous. `sizes` fix the symbols that are not the batch's.
    """
    tokens = symbol("s0", units) * UNIT
    known: dict[str, Extent] = {**sizes, str(batch.rows): 1, str(batch.length): tokens}
    spans, places = (
        ops.input_(TensorType(shape, torch.int32), tensors.dense_strides(shape))
        for shape in ((1, 1, SPAN_ROWS, tokens), (tokens,))
    )
    new: dict[Value, Value] = {}
    for value in joint.values:
        types, attrs = _resized(value.types, known), _resized(dict(value.attrs), known)
        args = [new[arg] for arg in value.args]
        with located(value.origin):
            if value in dense:
                attrs["strides"] = tensors.dense_strides(types[0].shape)
            if value.op in ATTENTIONS:
                slots, options = attrs["slots"][:-1], attrs["options"] | {"causal": False}
                new[value] = LIBRARY[value.op].build(*args[: sum(slots)], spans, slots=[*slots, True], options=options)
                continue
            if value.op in RECURRENCES:
                new[value] = _in_segments(value, args, spans)
                continue
            if value.op == "uniform" and (counter := counter_of(value)) and batch.dims(value.shape):
                args[1] = tensors.view(_numbers(places, divide_exactly(new[counter].numel, tokens)), args[1].shape)
            new[value] = Value(value.op, tuple(args), attrs, types)
    inputs = [spans, places, *(new[value] for value in joint.inputs if value is not mask)]
    return ops.check(Graph.of(inputs, [new[value] for value in joint.outputs], ["s0"]))


def _in_segments(recurrence: Value, args: list[Value], spans: Value) -> Value:
    """It starts anew at each row of the batch. The tokens of a row stand together, from its first one on."""

    def line(number: int) -> Value:
        return tensors.view(ops.slice_(spans, dim=2, start=number, size=1, step=1), (1, spans.shape[3]))

    slots = list(recurrence.attrs["slots"])
    if recurrence.op == "causal_convolution":
        args, slots = [*args, line(LOW.value)], [True] * 3
    else:
        is_first = tensors.view(tensors.apply("eq", line(COLUMN.value), 0), (*args[-2].shape[:2], 1))
        args[-2] = tensors.where(is_first, -math.inf, args[-2])
    return LIBRARY[recurrence.op].build(*args, slots=slots, options=recurrence.attrs["options"])


def _numbers(places: Value, width: Any) -> Value:
    """Those that each token's elements had in the batch, so that dropout hides the same ones."""
    first = tensors.mul(tensors.to(places, torch.int64), width)
    return tensors.add(tensors.view(first, (*first.shape, 1)), ops.iota(size=width))


def _resized(thing: Any, known: Mapping[str, Extent]) -> Any:
    if isinstance(thing, Polynomial):
        return substitute(thing, lambda atom: known.get(atom.text, atom.hint))
    if isinstance(thing, TensorType):
        return replace(thing, shape=_resized(thing.shape, known))
    if isinstance(thing, dict):
        return {key: _resized(part, known) for key, part in thing.items()}
    return tuple(_resized(part, known) for part in thing) if isinstance(thing, tuple) else thing

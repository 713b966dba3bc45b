"""Runs the work around an all-reduce in halves on one half of the tokens at a time, which hides the other's transfer.

    product 1 | start 1 | product 2 | start 2 | wait 1 | MLP 1 | start 3 | wait 2 | MLP 2 | start 4 | wait 3 | ...

Whether a sum goes in halves is settled before, alike on all ranks. This pass changes neither the collectives nor their
order, so it may find more to cut on one rank than on another.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Extent, hint, product, symbol
from distfuse.compile.ir import Graph, Value, ancestors, located, with_args
from distfuse.compile.layout import in_memory, own_strides
from distfuse.compile.passes.cutting import SUMMED, WHOLE, Cut, Part, Way, way_after
from distfuse.compile.weights import from_weights

IN_HALVES = "distfuse_collective.all_reduce_in_halves.default"


def pipeline_halves(graph: Graph) -> Graph:
    """Replaces each all-reduce in halves by two plain ones. One with an empty half has nothing to hide, and stays."""
    while sums := [x for x in graph.values if x.attrs.get("target") == IN_HALVES and hint(_tokens_of(x)) > 1]:
        tokens = _tokens_of(sums[0])
        graph = _in_halves(graph, tokens, _stretch(graph, [x for x in sums if _tokens_of(x) == tokens], tokens))
    return graph


def _tokens_of(call: Value) -> Extent:
    return product(call.args[0].shape[:-1])


def _stretch(graph: Graph, sums: Sequence[Value], tokens: Extent) -> dict[Value, Way]:
    """The sums, the products that make their terms, and what lies between them and can be cut as they are."""
    weights, upstream, cuts = from_weights(graph), ancestors(sums), dict[Value, Way]()
    before = ancestors((x.args[0] for x in sums), filter(in_memory, graph.values))
    products = {x.args[0] if x.op == "item" else x for x in before}
    for value in graph.values:
        if value in sums:
            rows = tuple(dim for dim, size in enumerate(value.args[0].shape[:-1]) if size != 1)
            cuts[value] = rows, [rows]
        elif value.op == "item" and value.args[0] in sums:
            cuts[value] = cuts[value.args[0]]
        elif value.op in ("matmul", "fp8_matmul") and value in products and value not in weights:
            if (way := way_after(value, tokens, cuts)) and way[0] == (0,):
                cuts[value] = way
        elif value in upstream and not cuts.keys().isdisjoint(value.args):
            way = way_after(value, tokens, cuts)
            cuts.update({value: way} if way and way[0] != SUMMED else {})
    return cuts


class _Half(Part):
    def __init__(
        self, tokens: Extent, cuts: Mapping[Value, Way], second: bool, whole: Callable[[Value], Value]
    ) -> None:
        first = tokens // 2
        super().__init__(tokens, cuts, *((first, tokens - first) if second else (0, first)))
        self._whole, self._name, self._started = whole, "ab"[second], dict[Value, Value]()

    def start_sum(self, call: Value) -> None:
        term, group = self.of(call.args[0], self.cuts[call][0]), call.attrs["arguments"][-1]
        (self._started[call],) = tensors.call(
            "_c10d_functional.all_reduce.default",
            [term, "sum", group],
            [term.type],
            ordered=True,
            label=call.attrs["label"],
        )

    def rebuilt(self, value: Value, cut: Cut, demands: Sequence[Cut]) -> Value:
        if value.op == "item" and (total := self._started.get(value.args[0])):
            return tensors.call(ops.WAIT, [total], [total.type], aliases=True)[0]
        made = super().rebuilt(value, cut, demands)
        if (parts := value.attrs.get("parts")) is None:
            return made
        # Tiling decides their number for each half.
        return ops.OPS[value.op].build(
            *made.args, **{**made.attrs, "parts": symbol(f"{parts}{self._name}", hint(parts))}
        )

    def given(self, value: Value, cut: Cut) -> Value:
        if cut == WHOLE:
            return self._whole(value)
        own = ops.slice_(_with_one_dim(self._whole(value), cut), dim=cut[0], start=self.start, size=self.count, step=1)
        return tensors.view(own, self.shape(value.shape, cut))


def _with_one_dim(x: Value, cut: Cut) -> Value:
    """For the tokens."""
    return tensors.view(x, (*x.shape[: cut[0]], product(x.shape[cut[0] : cut[-1] + 1]), *x.shape[cut[-1] + 1 :]))


def _in_halves(graph: Graph, tokens: Extent, cuts: Mapping[Value, Way]) -> Graph:
    """A half of a value is computed once something needs it, which is what interleaves the two."""
    new = {value: value for value in graph.inputs}

    def whole(value: Value) -> Value:
        if value not in new:
            cut = cuts[value][0]
            pieces = [_with_one_dim(half.of(value, cut), cut) for half in halves]
            new[value] = tensors.view(ops.cat(*pieces, dim=cut[0]), value.shape)
        return new[value]

    halves = [_Half(tokens, cuts, second, whole) for second in (False, True)]
    for value in graph.values[len(graph.inputs) :]:
        with located(value.origin):
            if value not in cuts:
                new[value] = with_args(value, [*map(whole, value.args)])
            elif value.attrs.get("target") == IN_HALVES:
                for half in halves:
                    half.start_sum(value)
    outputs = [ops.store(whole(x), strides=own_strides(x)) if x in cuts else new[x] for x in graph.outputs]
    return Graph.of(graph.inputs, outputs, graph.symbols)

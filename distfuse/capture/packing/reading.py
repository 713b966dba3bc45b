"""Proves that a step reads its blocks' result only at the positions that its losses score, and in lazy logits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, fx

from distfuse.capture.packing.layout import Flags, Integers
from distfuse.capture.patterns.matching import CASTS, bound, example, is_ever_written, name_of, reads_only_sizes
from distfuse.capture.patterns.scoring import Scoring, read_loss, slices_of
from distfuse.capture.step_graph import StepGraph, ancestors, extract, head, invoke
from distfuse.internals.torch_api import tree_leaves

_ELEMENTWISE = (*CASTS, "add", "sub", "mul", "div", "pow", "square", "sqrt", "rsqrt", "neg", "tanh", "gelu", "silu")
_BY_ROW = (*_ELEMENTWISE, "relu", "dropout", "contiguous", "clone", "linear", "layer_norm", "rms_norm")
_REDUCTIONS, _RESHAPES = ("mean", "sum", "var"), ("view", "reshape")


@dataclass(frozen=True)
class Scores:
    """`labels` makes those of each loss from the step's arguments. `hiddens` count among the body's results.

    If it `returns_more`, other results have a row for each token too, and are not lazy.
    """

    labels: fx.GraphModule
    slices: Sequence[Sequence[tuple[Any, ...]]]
    ignored: Sequence[int]
    hiddens: Sequence[int]
    returns_more: bool

    def scored(self, labels: Sequence[Integers], rows: int, length: int) -> Flags:
        found = np.zeros(rows * length, bool)
        for own, slices, ignored in zip(labels, self.slices, self.ignored):
            places = np.arange(rows * length).reshape(rows, length, 1)
            for index in slices:
                places = places[index]
            found[places.ravel()[own.ravel() != ignored]] = True
        return found.reshape(rows, length)


def scores_of(graph: StepGraph) -> Scores | None:
    source = graph.source.graph
    last = source.find_nodes(op="call_function", target=invoke)[-1]
    states = {x for x in last.users if x.args[1] == 0}  # These have a row for each token. Logits may be among them.
    others, losses = set[fx.Node](), list[Scoring]()  # What else is made of them, up to a loss.
    for node in source.nodes:
        of_states, of_others = (not some.isdisjoint(node.all_input_nodes) for some in (states, others))
        if name_of(node) in ("cross_entropy", "nll_loss"):
            if not isinstance(loss := read_loss(node), Scoring) or loss.chain[-1] not in states:
                return None
            losses.append(loss)
        elif (of_states or of_others) and not reads_only_sizes(node):
            (states if not of_others and _keeps_rows(node, states) else others).add(node)
    labels, slices = [loss.labels for loss in losses], [slices_of(loss.chain) for loss in losses]
    ignored, code = [loss.options["ignore_index"] for loss in losses], ancestors(labels)
    known = None not in slices and not any(isinstance(x, fx.Node) for x in tree_leaves([_bounds(slices), ignored]))
    leaks = not others.isdisjoint(graph.results) or any(loss.class_weight in others for loss in losses)
    if not losses or not known or leaks or any(map(_cannot_run_ahead, code)) or is_ever_written([*states, *code]):
        return None
    nodes = [x for x in source.nodes if x in code and x.op.startswith("call_")]
    function = extract(graph.source, nodes, labels, list(source.find_nodes(op="placeholder")))[0]
    hiddens = [n for n, x in enumerate(graph.results) if x in states]
    heads = {x.args[1] for x in states if x.target is head}
    return Scores(function, slices, ignored, hiddens, any(graph.results[n] not in heads for n in hiddens))  # type: ignore[arg-type]


def _bounds(slices: Any) -> list[Any]:
    return [(x.start, x.stop, x.step) for x in tree_leaves(slices) if isinstance(x, slice)]


def _cannot_run_ahead(node: fx.Node) -> bool:
    """Whether it needs the blocks, or might give other labels a second time."""
    random = any(word in name_of(node) for word in ("rand", "bernoulli", "multinomial", "dropout"))
    return random or node.target is invoke


def _keeps_rows(node: fx.Node, states: set[fx.Node]) -> bool:
    """Whether each token's row of the result comes from that token's rows alone."""
    name, result = name_of(node), example(node)
    given = [example(x) for x in node.all_input_nodes if x in states]
    if (
        not isinstance(result, Tensor)
        or result.dim() != 3
        or any(str(x.shape[:2]) != str(result.shape[:2]) for x in given)
    ):
        return False
    if name in _REDUCTIONS:
        return tree_leaves(bound(node, "input", dim=None)["dim"]) in ([-1], [2])
    if name == "getitem":
        return all(isinstance(x, slice) or x is Ellipsis for x in tree_leaves(node.args[1]))
    if name.endswith("_norm") and len(bound(node, "input", "normalized_shape")["normalized_shape"]) != 1:
        return False
    return name in (*_BY_ROW, *_RESHAPES) or node.target is head

"""Proves that a step reads its blocks' result only at the positions that its losses score, and in lazy logits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, fx

from distfuse.capture.packing.layout import Flags, Integers
from distfuse.capture.patterns.matching import CASTS, bound, example, name_of, reads_only_sizes
from distfuse.capture.patterns.scoring import Scoring, read_loss, slices_of
from distfuse.capture.step_graph import StepGraph, ancestors, extract, head, invoke, writes
from distfuse.internals.torch_api import tree_leaves

_ELEMENTWISE = (*CASTS, "add", "sub", "mul", "div", "pow", "square", "sqrt", "rsqrt", "neg", "tanh", "gelu", "silu")
_BY_ROW = (*_ELEMENTWISE, "relu", "dropout", "contiguous", "clone", "linear", "layer_norm", "rms_norm")
_REDUCTIONS, _RESHAPES = ("mean", "sum", "var"), ("view", "reshape")


@dataclass(frozen=True)
class Scores:
    """`labels` makes those of each loss from the step's arguments. `hiddens` count among the body's results."""

    labels: fx.GraphModule
    slices: Sequence[Sequence[tuple[Any, ...]]]
    ignored: Sequence[int]
    hiddens: Sequence[int]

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
    states = {x for x in last.users if x.args[1] == 0}  # These have a row for each token.
    logits, losses = set[fx.Node](), list[Scoring]()
    for node in source.nodes:
        of_states, of_logits = (not some.isdisjoint(node.all_input_nodes) for some in (states, logits))
        is_loss = name_of(node) in ("cross_entropy", "nll_loss")
        if not (of_states or of_logits or is_loss or node.target is head) or reads_only_sizes(node):
            continue
        if node.target is head and not of_states:
            return None
        if of_states and node.target is not head:
            if of_logits or not _keeps_rows(node, states):
                return None
            states.add(node)
        elif is_loss:
            loss = read_loss(node)
            if not isinstance(loss, Scoring) or loss.chain[-1].target is not head or loss.class_weight in logits:
                return None
            losses.append(loss)
        else:
            logits.add(node)
    labels, slices = [loss.labels for loss in losses], [slices_of(loss.chain) for loss in losses]
    ignored, code = [loss.options["ignore_index"] for loss in losses], ancestors(labels)
    known = None not in slices and not any(isinstance(x, fx.Node) for x in tree_leaves([_bounds(slices), ignored]))
    heads = {x.args[1] for x in logits if x.target is head}
    leaks = any(x in logits or (x in states and x not in heads) for x in graph.results)
    if not losses or not known or leaks or any(x.target is invoke for x in code) or _may_change(code, source):
        return None
    nodes = [x for x in source.nodes if x in code and x.op.startswith("call_")]
    function = extract(graph.source, nodes, labels, list(source.find_nodes(op="placeholder")))[0]
    return Scores(function, slices, ignored, [n for n, x in enumerate(graph.results) if x in states])  # type: ignore[arg-type]


def _bounds(slices: Any) -> list[Any]:
    return [(x.start, x.stop, x.step) for x in tree_leaves(slices) if isinstance(x, slice)]


def _may_change(code: set[fx.Node], graph: fx.Graph) -> bool:
    """Whether running this code a second time, by itself, might give other labels."""
    random = any(word in name_of(node) for node in code for word in ("rand", "bernoulli", "multinomial", "dropout"))
    return random or any(
        writes(node) and not code.isdisjoint(ancestors(node.all_input_nodes[:1])) for node in graph.nodes
    )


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
    return name in (*_BY_ROW, *_RESHAPES) and not writes(node)

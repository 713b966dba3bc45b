"""Makes one op of all that `ep` does between sending rows to their experts and getting the results back.

Only the router knows how many rows a rank gets, and a plan's sizes are fixed before it runs. So the experts' code is a
graph of its own, for any number of rows, which that op calls. To the block's plan it is a collective of fixed size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from distfuse.capture.calling import CompiledGraph
from distfuse.capture.convention import Lowered
from distfuse.capture.patterns.matching import example, name_of
from distfuse.capture.routed_experts import RoutedExperts
from distfuse.capture.step_graph import extract
from distfuse.compile.errors import Unsupported
from distfuse.compile.tensors import dense_strides
from distfuse.internals import dynamo_api
from distfuse.internals.torch_api import stand_in
from distfuse.mesh.collectives import AxisGroup
from distfuse.mesh.experts import FEWEST_ROWS, combine, dispatch, experts_of

# From a function, its arguments and their examples, to its traced graph and its compiled one.
Compile = Callable[[Callable[..., Any], Sequence[Any], Sequence[Any]], tuple[Lowered, CompiledGraph]]


def outline_experts(module: fx.GraphModule, examples: Sequence[Any], compile_graph: Compile) -> None:
    """Works in place. `examples` are those of the graph's arguments."""
    known = dict(zip(module.graph.find_nodes(op="placeholder"), examples))
    for last in module.graph.find_nodes(op="call_function", target=combine):
        _outline(module, last, lambda node: known.get(node, example(node)), compile_graph)


def keep_rows_here(module: fx.GraphModule) -> None:
    """In place, for comparing two spellings of a graph on one rank: its own experts stand in for all."""

    def stay(sent: Sequence[Tensor], total: int, axis: Sequence[Any], _modes: Any) -> tuple[Tensor | None, ...]:
        _, rows, keys, scales = sent
        return rows, keys[:, None] % (total // AxisGroup(*axis).size), scales, None

    for marker, local in ((dispatch, stay), (combine, lambda results, *_: results)):
        for node in module.graph.find_nodes(op="call_function", target=marker):
            node.target = local


def _outline(module: fx.GraphModule, last: Any, example_of: Callable[[fx.Node], Any], compile_graph: Compile) -> None:
    first, nodes = last.args[1].args[0], list(module.graph.nodes)
    assert first.target is dispatch
    sent, total, axis, (grad, autocast) = first.args
    ep = AxisGroup(*axis)
    inside = [x for x in nodes[nodes.index(first) + 1 : nodes.index(last)] if x.op.startswith("call_")]
    if any(user not in inside and user is not last for x in inside for user in x.users):
        raise Unsupported("a tensor from inside experts that ep splits is read outside them, as by a hook")
    code = [x for x in inside if not name_of(x).startswith("_assert_scalar")]
    body, (_, *sources) = extract(module, [x for x in code if x is not last.args[1]], [last.args[0]], [first])
    given = {x: _fixed(example_of(x)) for x in sources}
    weights = [x for x in sources if isinstance(given[x], Tensor)]

    def function(_count: Any, rows: Tensor, stops: Tensor, scales: Tensor, *own: Tensor) -> list[Tensor]:
        # With copies, which cost nothing, the code may write to what it is given, or return that.
        received = rows.clone(), experts_of(rows, stops, total // ep.size), scales.clone()
        (results,) = fx.Interpreter(body).run(received, *(given | dict(zip(weights, own))).values())
        return [results.clone(memory_format=torch.contiguous_format)]

    (rows, index, scales, _), usual = example(first), max(dynamo_api.hint(example(sent[1]).shape[0]), FEWEST_ROWS)
    stops, others = _like(index, [total]), [given[x] for x in weights]
    arguments = [usual, _like(rows, [usual, int(rows.shape[1])]), stops, _like(scales, [usual, 1]), *others]
    examples = [rows.shape[0], rows, stops, scales, *others]
    with torch.set_grad_enabled(grad), torch.autocast(rows.device.type, autocast, autocast is not None):
        lowered, graph = compile_graph(function, arguments, examples)
    if not graph.returns_new_tensors() or any(x.attrs.get("ordered") for x in lowered.graph.values):
        raise Unsupported("experts that ep splits draw random numbers, or write to a tensor from outside them")
    last.target, last.args = RoutedExperts(graph, total, ep, usual).apply, (*sent, *weights)
    last.meta |= {key: first.meta[key] for key in ("stack_trace", "nn_module_stack") if key in first.meta}
    for node in reversed([first, *inside]):
        module.graph.erase_node(node)


def _fixed(thing: Any) -> Any:
    """With a guard on each number that might vary."""
    if isinstance(thing, Tensor):
        dense = torch.empty_like(thing)
        return nn.Parameter(_like(thing, [*map(int, thing.shape)], [*map(int, dense.stride())]), thing.requires_grad)
    if isinstance(thing, torch.SymInt):
        return int(thing)
    return float(thing) if isinstance(thing, torch.SymFloat) else thing


def _like(x: Tensor, shape: Sequence[int], strides: Sequence[int] | None = None) -> Tensor:
    return stand_in(shape, strides or dense_strides(tuple(shape)), 0, x, x.requires_grad)  # type: ignore[arg-type]

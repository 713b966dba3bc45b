"""`DISTFUSE_VERIFY=1` for the rewrites that come before autodiff: the graph is also traced without them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from distfuse.capture.convention import Computed, Lowered
from distfuse.capture.dtensors import Function, with_local_tensors
from distfuse.capture.floats import unwrap_floats
from distfuse.capture.patterns import REWRITES, rewrite_coarsely
from distfuse.capture.patterns.matching import example, name_of
from distfuse.capture.routing import keep_rows_here
from distfuse.compile import tensors
from distfuse.compile.errors import CompileError
from distfuse.compile.ir import Graph
from distfuse.compile.verifying.comparing import warn_unchecked
from distfuse.compile.verifying.rewrites import Version, verify_rewrites
from distfuse.internals.torch_api import without_autocast

Lower = Callable[[Function, Sequence[Any], Sequence[Any]], tuple[Lowered, torch.device]]


def with_rewrites_verified(
    compiled: Function, module: fx.GraphModule, arguments: Sequence[Any], lower: Lower, device: torch.device
) -> Function:
    """`compiled` takes this rank's plain tensors in place of the DTensors among `arguments`."""
    stages = dict(_stages(module))
    if len(stages) == 1:
        return compiled
    what = f"the rewrites {', '.join(list(stages)[1:])}"
    try:
        traces = [_traced(stage, arguments, lower) for stage in stages.values()]
    except CompileError as error:
        warn_unchecked(what, f"the graph cannot be traced without them ({error})")
        return compiled
    if len({_signature(trace) for trace in traces}) > 1:
        warn_unchecked(what, "they change which of the graph's results share memory or have gradients")
        return compiled
    if any(x.op == "modified_attention" and x.attrs["options"]["dropout"] for x in traces[-1].graph.values):
        warn_unchecked(what, "attention draws its dropout in another way after them")
        return compiled
    getting = sorted({position for trace in traces for position in trace.convention.getting_gradients})
    history = [Version(name, _comparable(x, getting), x.convention.constants) for name, x in zip(stages, traces)]
    convention, results = traces[0].convention, len(history[0].graph.outputs) - len(getting)

    def call(*args: Any) -> Sequence[Any]:
        inputs, sizes = [args[n] for n in convention.tensors], [args[n] for n in convention.sizes]
        with torch.no_grad(), without_autocast():
            verify_rewrites(history, results, inputs, sizes, device)
        return compiled(*args)

    return call


def _stages(module: fx.GraphModule) -> Iterator[tuple[str, fx.GraphModule]]:
    """The graph as it was captured, and then after each kind of rewrite that changes it."""
    last = None
    for count in range(len(REWRITES) + 1):
        stage = rewrite_coarsely(module, [], REWRITES[:count])
        if stage.code != last:
            last = stage.code
            yield REWRITES[count - 1].__name__ if count else "", stage


def _traced(module: fx.GraphModule, arguments: Sequence[Any], lower: Lower) -> Lowered:
    for node in module.graph.nodes:
        if name_of(node) == "scaled_dot_product_attention":
            node.target, node.args = _attention_in_float64, (example(node).dtype, *node.args)
    keep_rows_here(module)
    found = []

    def lower_locally(function: Function, arguments: Sequence[Any], examples: Sequence[Any]) -> Function:
        found.append(lower(function, arguments, examples)[0])
        return function

    with_local_tensors(fx.Interpreter(module).run, arguments, unwrap_floats(module), lower_locally)
    return found[0]


def _attention_in_float64(dtype: torch.dtype, *args: Any, **kwargs: Any) -> Tensor:
    """By torch's own plain spelling: its fused kernels take no float64."""

    def wide(x: Any) -> Any:
        return x.double() if isinstance(x, Tensor) and x.is_floating_point() else x

    with sdpa_kernel(SDPBackend.MATH):
        out = F.scaled_dot_product_attention(*map(wide, args), **{key: wide(x) for key, x in kwargs.items()})
    return out.to(dtype)


def _computed(trace: Lowered) -> dict[int, int]:
    """For each of the function's results that the graph computes, the number of that output."""
    results = enumerate(trace.convention.results)
    return {n: result.position for n, result in results if isinstance(result, Computed) and not result.of_argument}


def _signature(trace: Lowered) -> str:
    types = {n: trace.graph.outputs[position].type for n, position in _computed(trace).items()}
    return repr((types, trace.convention.differentiable))


def _comparable(trace: Lowered, getting: Sequence[int]) -> Graph:
    """With an output for each result, and then one for each of these arguments' gradients, even if it is None."""
    graph, convention = trace.graph, trace.convention
    arguments = dict(zip(convention.tensors, graph.inputs))
    gradients = {n: tensors.full(arguments[n].shape, 0, arguments[n].dtype) for n in getting}
    gradients.update(zip(convention.getting_gradients, graph.outputs[trace.forward_outputs :]))
    results = [graph.outputs[position] for position in _computed(trace).values()]
    return Graph.of(graph.inputs, [*results, *gradients.values()], graph.symbols)

"""Traces a block without running it, and proves that it gives each token a result that depends on no other token."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from distfuse.capture.backend import Captured, TracingBackend, Variants
from distfuse.capture.invoking import Observer
from distfuse.capture.log import CompileLog
from distfuse.capture.region import Region, intercepted
from distfuse.compile.errors import CompileError
from distfuse.compile.extents import Polynomial
from distfuse.compile.ir import Graph
from distfuse.compile.passes.tokenwise import Batch, NotTokenwise, prove_apart


class _Traced(BaseException):
    """Carries a graph and its arguments out of the block's call."""


class _Stopper(Observer):
    def calling(self, captured: Captured, arguments: Sequence[Any]) -> Sequence[Any]:
        raise _Traced(captured.variants, arguments)


class _OneGraph(Region):
    one_graph = True


class Tracer:
    """Blocks that pass the same guards share one trace."""

    def __init__(self, any_sizes: bool) -> None:
        self._any_sizes, self._regions = any_sizes, dict[type, Region]()

    def trace(self, block: nn.Module, hidden: Tensor, args: Any, kwargs: Any) -> tuple[Variants, Sequence[Any]]:
        """The graph of its class's forward, and that graph's arguments. Raises `CompileError` unless it is one."""
        if (kind := type(block)) not in self._regions:
            log = CompileLog(strict=True)
            self._regions[kind] = _OneGraph(kind.forward, kind.__name__, log, TracingBackend(log, kind.__name__))
            self._regions[kind].any_sizes = self._any_sizes
        try:
            with intercepted(_Stopper()):
                self._regions[kind](block, hidden, *args, **kwargs)
        except _Traced as traced:
            return traced.args[0], traced.args[1]
        raise AssertionError("a block ran in place of being traced")


class Prover:
    """The ranks of each of `groups` hold the same tokens."""

    def __init__(self, groups: Collection[str]) -> None:
        self._groups, self._tracer, self._proved = groups, Tracer(any_sizes=True), weakref.WeakSet[Graph]()

    def __deepcopy__(self, _memo: dict[int, Any]) -> Prover:
        return self

    def prove(self, block: nn.Module, hidden: Tensor, args: Any, kwargs: Any) -> None:
        """Raises `NotTokenwise`. `hidden` is the block's first argument, as [rows, length, ...]."""
        try:
            with torch.no_grad():
                variants, arguments = self._tracer.trace(block, hidden, args, kwargs)
        except CompileError as error:
            reason = error.__cause__ or error
            raise NotTokenwise(f"it cannot be traced to show that it keeps tokens apart: {reason}") from None
        if (graph := variants.lowered.graph) in self._proved:
            return
        states = next((x for n, x in zip(variants.convention.tensors, graph.inputs) if arguments[n] is hidden), None)
        if states is None or not isinstance(states.shape[1], Polynomial):
            raise NotTokenwise("its code depends on the number of tokens")
        for output in graph.outputs:
            prove_apart(Graph.of(graph.inputs, [output], graph.symbols), Batch(*states.shape[:2]), self._groups)
        self._proved.add(graph)

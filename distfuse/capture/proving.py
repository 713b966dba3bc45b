"""Proves, without running it, that a block gives each token a result that depends on no other token."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from distfuse.capture.backend import Captured
from distfuse.capture.invoking import Observer
from distfuse.capture.log import CompileLog
from distfuse.capture.region import Region, intercepted
from distfuse.compile.errors import CompileError
from distfuse.compile.extents import Polynomial
from distfuse.compile.ir import Graph
from distfuse.compile.passes.tokenwise import Batch, NotTokenwise, prove_apart


class _Traced(BaseException):
    """Carries a graph and its arguments out of the block's call."""


class _Tracer(Observer):
    any_sizes = True

    def calling(self, captured: Captured, arguments: Sequence[Any]) -> Sequence[Any]:
        raise _Traced(captured, arguments)


class Prover:
    """Blocks that pass the same guards share one trace. The ranks of `groups` all hold the same tokens."""

    def __init__(self, groups: Collection[str]) -> None:
        self._groups, self._regions = groups, dict[Any, Region]()
        self._proved = weakref.WeakSet[Captured]()

    def __deepcopy__(self, _memo: dict[int, Any]) -> Prover:
        return self

    def prove(self, forward: Callable[..., Any], block: Any, hidden: Tensor, args: Any, kwargs: Any) -> None:
        """Raises `NotTokenwise`. `hidden` is [rows, length, ...], and the first argument of `forward` but one."""
        if forward not in self._regions:
            self._regions[forward] = Region(forward, type(block).__name__, CompileLog(strict=True))
        try:
            with intercepted(_Tracer()), torch.no_grad():
                self._regions[forward](block, hidden, *args, **kwargs)
        except CompileError as error:
            raise NotTokenwise(f"it cannot be traced to show that it keeps tokens apart: {error}") from None
        except _Traced as traced:
            captured, arguments = traced.args
            if captured not in self._proved:
                self._check(captured, [x is hidden for x in arguments])
                self._proved.add(captured)

    def _check(self, captured: Captured, is_hidden: list[bool]) -> None:
        assert captured.variants is not None
        graph, positions = captured.variants.lowered.graph, captured.variants.convention.tensors
        states = next((x for n, x in zip(positions, graph.inputs) if is_hidden[n]), None)
        if states is None or not isinstance(states.shape[1], Polynomial):
            raise NotTokenwise("its code depends on the number of tokens")
        for output in graph.outputs:
            prove_apart(Graph.of(graph.inputs, [output], graph.symbols), Batch(*states.shape[:2]), self._groups)

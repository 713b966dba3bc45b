"""The two ops with which a plan sends rows through the experts of all ranks of `ep`, forward and backward.

Forward gives the results, then the route, on the host, and then what the experts' graph saves. That has as many rows as
the router sent here, and only nominally as many as the plan says. Both ops end with a collective that the plan awaits.

Where a plan replays, they run between its CUDA graphs, and what they save stays outside its memory.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distfuse.capture.calling import CompiledGraph
from distfuse.compile.extents import evaluate
from distfuse.compile.layout import own_strides
from distfuse.compile.runtime import collectives
from distfuse.compile.runtime.memory import conform, whole_span
from distfuse.internals import distributed_api as api
from distfuse.internals.torch_api import borrowed, reinterpret
from distfuse.mesh.collectives import AxisGroup
from distfuse.mesh.experts import FEWEST_ROWS, find_route, route_of

# The op takes the layer's number, the rows, their experts, their scales, and from this place on the weights. The
# experts' graph takes how many rows came, those, their runs' stops, their scales and the weights. A count is no input.
_WEIGHTS = 4

_known: dict[str, RoutedExperts] = {}  # Plans are cached, so they hold only a name, which is made from the content.


def _name(graph: CompiledGraph, total: int, ep: AxisGroup) -> str:
    """Equal only where either can run the other's backward pass. What is saved depends on the usual size."""
    program, constants = graph.program, [x.tolist() for x in graph.convention.constants]
    plans = [x.schedule.graph.text(origins=False) for x in (program.forward, program.backward) if x]
    content = plans, program.saved_inputs, graph.convention, constants, program.forward.target, total, ep.group, ep.size
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


class RoutedExperts:
    """`graph` is planned for about so many `usual` rows."""

    def __init__(self, graph: CompiledGraph, total: int, ep: AxisGroup, usual: int) -> None:
        self.name, self._graph, self._total, self._ep, self._usual = _name(graph, total, ep), graph, total, ep, usual
        program, convention = graph.program, graph.convention
        self.getting = convention.getting_gradients
        self._weights = program.forward.schedule.graph.inputs[_WEIGHTS - 1 : len(convention.tensors)]
        self._result = program.forward.schedule.graph.outputs[0]
        # Backward is given the weights again, so that autograd watches them. Constants stay here.
        self._lasting = {place: n - _WEIGHTS + 1 for place, n in enumerate(program.saved_inputs) if n >= _WEIGHTS - 1}
        inputs = program.backward_graph.inputs if program.backward_graph else ()
        saved = enumerate(inputs[: len(program.saved_inputs) + program.saved])
        self._saved = {place: x for place, x in saved if place not in self._lasting}
        _known[self.name] = self

    def apply(self, *operands: Tensor) -> Tensor:
        return _ThroughExperts.apply(self, *operands)

    def blank_results(self, rows: Tensor) -> Tensor:
        return rows.new_empty(rows.shape[0], *self._result.shape[1:], dtype=self._result.dtype)  # type: ignore[arg-type]

    def blank_saved(self, like: Tensor, rows: Any) -> list[Tensor]:
        """The route, and then vectors as long as for so many rows."""
        sizes = self._sizes(self._usual)
        widths = [(-(-evaluate(x.numel, sizes) // self._usual), x.dtype) for x in self._saved.values()]
        route = torch.empty(2, self._ep.size, dtype=torch.int64, device="cpu")
        return [route, *(like.new_empty(rows * width, dtype=dtype) for width, dtype in widths)]

    def blank_gradients(self, rows: Tensor, given: Sequence[Tensor]) -> list[Tensor]:
        """Those of the arguments that are `getting` one."""
        inputs = self._graph.program.forward.schedule.graph.inputs
        sent = [inputs[n - 1] for n in self.getting if n < _WEIGHTS]
        own = [given[n - _WEIGHTS] for n in self.getting if n >= _WEIGHTS]
        return [*(rows.new_empty(rows.shape[0], x.shape[1], dtype=x.dtype) for x in sent), *map(torch.empty_like, own)]  # type: ignore[arg-type]

    def forward(self, results: Tensor, *operands: Tensor) -> list[Tensor]:
        """Starts to fill `results`. Gives the route and what is saved."""
        (layer, rows, keys, scales), weights = operands[:_WEIGHTS], self._laid_out(operands[_WEIGHTS:])
        route, stops = find_route(keys, layer, self._total, self._ep)
        rows, scales = route.send([rows, scales], FEWEST_ROWS)
        (own,), saved, _ = self._graph.run_forward([rows.shape[0], rows, stops, scales, *weights])
        route.back().start(own, results)
        return [route.as_tensor(), *(whole_span(saved[place]) for place in self._saved)]

    def backward(self, sent: Sequence[Tensor], grad: Tensor, saved: list[Tensor], *weights: Tensor) -> list[Tensor]:
        """Fills `sent`, the gradients of what has travelled, the first only once it is awaited. Gives the others."""
        route = route_of(saved[0], self._ep.group)
        (tangent,) = route.send([grad], FEWEST_ROWS)
        sizes, lasting = self._sizes(len(tangent)), [*self._laid_out(weights), *self._graph.convention.constants]
        inputs = {place: lasting[n] for place, n in self._lasting.items()}
        for (place, value), flat in zip(self._saved.items(), saved[1:]):
            shape, strides = ([evaluate(x, sizes) for x in each] for each in (value.shape, own_strides(value)))
            inputs[place] = reinterpret(flat, shape, strides, 0)
        found = self._graph.run_backward([inputs[place] for place in sorted(inputs)], [tangent], [len(tangent)])
        gradients = [x for x in found if x is not None]
        for gradient, result in reversed(list(zip(gradients, sent))):  # In the order of eager autograd.
            route.back().start(gradient, result)
        for result in sent[1:]:
            api.wait_for(result)
        return gradients[len(sent) :]

    def _sizes(self, rows: int) -> dict[str, int]:
        return dict.fromkeys(self._graph.program.forward.schedule.graph.symbols, rows)

    def _laid_out(self, weights: Sequence[Tensor]) -> list[Tensor]:
        return [conform(x, own_strides(value)) for x, value in zip(weights, self._weights)]  # type: ignore[arg-type]

    @property
    def travelling(self) -> int:
        """How many of the gradients go back to other ranks."""
        return sum(n < _WEIGHTS for n in self.getting)


class _ThroughExperts(torch.autograd.Function):
    """For tracing."""

    @staticmethod
    def forward(ctx: Any, experts: RoutedExperts, *operands: Tensor) -> Tensor:
        sent, weights = operands[:_WEIGHTS], operands[_WEIGHTS:]
        results, *saved = torch.ops.distfuse_collective.experts(sent, weights, experts.name)
        ctx.experts, ctx.count = experts, len(saved)
        ctx.save_for_backward(*saved, *weights)
        return api.wait_for(results)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        experts, saved, weights = ctx.experts, ctx.saved_tensors[: ctx.count], ctx.saved_tensors[ctx.count :]
        first, *rest = torch.ops.distfuse_collective.experts_backward(grad.contiguous(), saved, weights, experts.name)
        found = dict(zip(experts.getting, [api.wait_for(first), *rest]))
        return None, *map(found.get, range(_WEIGHTS + len(weights)))


@dataclass(eq=False)
class _Replayed:
    """What the last replay of a forward op has saved. It lasts as long as the route that its capture gave."""

    saved: list[Tensor]


_replayed: weakref.WeakValueDictionary[int, _Replayed] = weakref.WeakValueDictionary()  # By that route's address.


def _forward(sent: list[Tensor], weights: list[Tensor], name: str) -> list[Tensor]:
    experts, operands, rows = _known[name], (*sent, *weights), sent[1]
    results = experts.blank_results(rows)
    if not collectives.are_postponed():
        return [results, *experts.forward(results, *operands)]
    blanks, lent = experts.blank_saved(rows, 0), [*map(borrowed, operands)]
    kept = _replayed[blanks[0].data_ptr()] = _Replayed([])
    # Only the route holds it. A plan that recomputes drops that, and its replays then keep nothing.
    vars(blanks[0].untyped_storage())["replayed"], if_needed = kept, weakref.ref(kept)

    def start(results: Tensor) -> None:
        saved = found.saved if (found := if_needed()) else []
        saved.clear()
        saved += experts.forward(results, *lent)

    collectives.postpone(start, results)
    return [results, *blanks]


def _backward(grad: Tensor, saved: list[Tensor], weights: list[Tensor], name: str) -> list[Tensor]:
    experts, kept = _known[name], _replayed.get(saved[0].data_ptr())
    blanks, count = experts.blank_gradients(grad, weights), experts.travelling
    if not collectives.are_postponed():
        return [*blanks[:count], *experts.backward(blanks[:count], grad, kept.saved if kept else saved, *weights)]
    assert kept is not None
    (_, *others), (grad, *weights), route = map(borrowed, blanks), map(borrowed, (grad, *weights)), saved[0]

    def start(first: Tensor, _route: Tensor = route) -> None:  # The capture lets go of it, and its address must last.
        gradients = [first, *others]
        for place, own in zip(gradients[count:], experts.backward(gradients[:count], grad, kept.saved, *weights)):
            place.copy_(own)
        kept.saved.clear()

    collectives.postpone(start, blanks[0])
    return blanks


def _define(name: str, arguments: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _OPS.define(f"{name}({arguments}, Tensor[] weights, str name) -> Tensor[]")
    _OPS.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"distfuse_collective::{name}", fake, lib=_OPS)
    collectives.REPLAYABLE[f"distfuse_collective.{name}.default"] = lambda _op, *args: run(*args)


def _fake_forward(sent: list[Tensor], _weights: Any, name: str) -> list[Tensor]:
    rows = sent[1]
    return [_known[name].blank_results(rows), *_known[name].blank_saved(rows, rows.shape[0])]


def _fake_backward(grad: Tensor, _saved: Any, weights: list[Tensor], name: str) -> list[Tensor]:
    return _known[name].blank_gradients(grad, weights)


_OPS = torch.library.Library("distfuse_collective", "FRAGMENT")
_define("experts", "Tensor[] sent", _forward, _fake_forward)
_define("experts_backward", "Tensor grad, Tensor[] saved", _backward, _fake_backward)

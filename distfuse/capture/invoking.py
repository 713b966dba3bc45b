"""Calls a step's blocks through their own guards, and notes what each of them ran."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn

from distfuse.capture.backend import Captured, recomputing
from distfuse.capture.calling import CompiledGraph
from distfuse.capture.region import Region, intercepted
from distfuse.capture.step_graph import Declined, Invoke, Part
from distfuse.compile.errors import CompileError
from distfuse.internals.torch_api import stand_in, tree_leaves, tree_map

if TYPE_CHECKING:
    from distfuse.capture.step import Step


class Block(Protocol):
    """What a token's `owner` refers to, weakly."""

    module: nn.Module

    def call_in_step(self, args: Any, kwargs: Any, recompute: bool, cached: bool) -> Sequence[Any]:
        """Calls its region once, on these tensors in this order. Gives the result, and perhaps keys and values."""


@dataclass(frozen=True)
class Call:
    """How a block called a graph. `picks` index its tensors followed by `own`, and `taken` the graph's results."""

    graph: CompiledGraph
    captured: Captured
    own: list[Any]
    picks: list[int]
    taken: list[int]
    sizes: Sequence[int]
    stand_ins: Any  # For the block's arguments.


class _DeclinedThisTime(Declined):
    lasting = False


class _Checked(BaseException):
    """Carries the answer of a region's guards out of the block's call."""


@dataclass
class Observer:
    """Follows one block's call of its region, and stops it before anything runs that could not run twice."""

    any_sizes = False
    tensors: list[Tensor] = field(default_factory=list)
    call: tuple[Captured, CompiledGraph, Sequence[Any], Sequence[Any]] | None = None
    region: str = ""

    def entering(self, region: Region, args: Any, kwargs: Any) -> None:
        self.tensors, self.region = tensors_in((args[1:], kwargs)), region.name

    def uncompiled(self) -> None:
        raise Declined(f"{self.region} is not one graph")

    def calling(self, captured: Captured, arguments: Sequence[Any]) -> Sequence[Any]:
        if captured.impurity:
            raise Declined(f"{self.region} {captured.impurity}")
        results = captured.function(*arguments)
        self.call = captured, captured.graph(), arguments, results
        return results


class _Checker:
    """Ends a block's call at its region's guards, so that stand-ins will do for its tensors."""

    def __init__(self, passed: Any, any_sizes: bool) -> None:
        self.passed, self.any_sizes = passed, any_sizes

    def entering(self, region: Region, args: Any, kwargs: Any) -> None:
        raise _Checked(region.passing_guard(args, kwargs, self.passed))


def tensors_in(things: Any) -> list[Tensor]:
    return [x for x in tree_leaves(things) if isinstance(x, Tensor)]


def call_block(block: Block, piece: Invoke, given: Any, interceptor: Any) -> Sequence[Any]:
    with intercepted(interceptor), recomputing(piece.recompute):
        return block.call_in_step(given[0], given[1], piece.recompute, piece.cached)


def passing_guard(block: Block, piece: Invoke, given: Any, passed: Any = None, any_sizes: bool = False) -> Any:
    try:
        call_block(block, piece, given, _Checker(passed, any_sizes))
    except _Checked as answer:
        return answer.args[0]
    raise AssertionError("a block of a step did not reach its region")


def run_through_guards(step: Step, args: Sequence[Any], calls: dict[int, Any] | None) -> Sequence[Any]:
    """Notes in `calls` what each piece ran."""

    def run(number: int, *given: Any) -> Sequence[Any]:
        if isinstance(piece := step.graph.pieces[number], Part):
            if calls is not None:
                graph = step.parts[number].graph()
                calls[number] = graph, graph.sizes(given)
            return step.call_part(number, *given)
        hidden, observer = given[0][0], Observer()
        results = call_block(args[piece.token].owner(), piece, given, observer)
        if type(results[0]) is not Tensor or (results[0].shape, results[0].dtype) != (hidden.shape, hidden.dtype):
            raise Declined(f"{observer.region} does not return one tensor like its first argument")
        if piece.is_read and torch.is_grad_enabled() and not results[0].requires_grad:
            raise Declined("gradients are on, but its blocks give none")
        if any(x.dtype != hidden.dtype for x in results[1:]):
            raise Declined("its key-value cache has another dtype than its hidden states: pass use_cache=False")
        if calls is not None:
            calls[number] = _describe_call(observer, given, results)
        return results

    rewind = random_state(args)
    try:
        results = step.graph.body.forward(run, *args)
        step.has_run()
        return results
    except (Declined, CompileError) as reason:
        rewind()
        raise _DeclinedThisTime(str(reason)) from None


def random_state(args: Sequence[Any]) -> Callable[[], object]:
    """Gives the function that takes the generators back to now, so that a run that is thrown away leaves no trace."""
    gpus = {x.get_device() for x in args if isinstance(x, Tensor) and x.is_cuda}
    generators = [torch.cuda.default_generators[gpu] for gpu in gpus] or [torch.default_generator]
    states = [generator.get_state() for generator in generators]
    return lambda: [generator.set_state(state) for generator, state in zip(generators, states)]


def _describe_call(observer: Observer, given: Any, results: Sequence[Any]) -> Call | None:
    """None if the graph's arguments and results are not plainly the block's."""
    assert observer.call is not None
    captured, graph, arguments, outputs = observer.call
    places = {id(x): n for n, x in enumerate(observer.tensors)}
    own = [x for x in arguments if id(x) not in places]
    places |= {id(x): n for n, x in enumerate(own, len(observer.tensors))}
    made = {id(x): n for n, x in enumerate(outputs)}
    plain = captured.is_plain and len(observer.tensors) == len(tensors_in(given))
    if not (plain and all(id(x) in made for x in results)):
        return None
    stand_ins = {
        id(x): stand_in(x.shape, x.stride(), x.storage_offset(), x, x.requires_grad) for x in tensors_in(given)
    }
    picks, taken = [places[id(x)] for x in arguments], [made[id(x)] for x in results]
    sizes = graph.sizes(arguments)
    return Call(graph, captured, own, picks, taken, sizes, tree_map(lambda x: stand_ins.get(id(x), x), given))

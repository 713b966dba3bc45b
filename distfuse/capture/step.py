"""Captures a model's whole forward as one graph that invokes its blocks, and runs it.

At new sizes, each block goes through its own guards. When sizes repeat, the step is *bound*: it remembers which graph
each block ran, and on which weights. From then on one guard checks them all, and the step may replay as CUDA graphs.
A batch with padding or shared prefixes goes to `packing` instead.

Only graphs without side effects run in a step, so it can be declined at any point and start again block by block.
"""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from distfuse.capture.backend import Backend, Captured, Excuse
from distfuse.capture.binding import Bound, Shelf, run_as_it_is
from distfuse.capture.calling import picker
from distfuse.capture.log import Compilation, CompileLog
from distfuse.capture.packing.chain import Chain, chain_of
from distfuse.capture.packing.packer import Packer, Request
from distfuse.capture.patterns.loss import STAY_APART
from distfuse.capture.region import Region
from distfuse.capture.step_graph import WRITES, Declined, Invoke, Part, StepGraph, split
from distfuse.compile.errors import CompileError
from distfuse.internals import dynamo_api
from distfuse.internals.torch_api import stand_in


class Unpacked(BaseException):
    """Under cp, a step that is traced for whole rows can only run packed, and this batch will not be."""


class _Local(threading.local):
    call: tuple[Bindings, Request] | None = None
    tracing: StepRegion | None = None


_local = _Local()


@torch.compiler.assume_constant_result
def is_tracing_step() -> bool:
    """For code that Dynamo is tracing. It needs no guard, since a step's graphs serve nothing else."""
    return _local.tracing is not None


@torch.compiler.assume_constant_result
def change_that_blocks_would_miss() -> str:
    """While a step is traced. Dynamo makes the code's changes to Python objects only once its graph has run."""
    assert _local.tracing is not None
    changed = dynamo_api.changed_objects(_local.tracing.excused)
    return f"it changes {changed[0]} before a block, which might read that" if changed else ""


class StepRegion(Region):
    """A forward that Dynamo must take whole. `excused` are the side effects that no block can notice."""

    one_graph = True
    most_graphs = 12  # The slower tier is little worse than compiling on and on.

    def __init__(self, function: Callable[..., Any], name: str, log: CompileLog, excused: Excuse) -> None:
        super().__init__(function, name, log, _StepBackend(log, name), evaluates=True)
        self.excused = excused

    def run(self, bindings: Bindings, request: Request, /, *args: Any, **kwargs: Any) -> Any:
        before, _local.call = _local.call, (bindings, request)
        try:
            return self(*args, **kwargs)
        finally:
            _local.call = before

    def _convert(self, code: types.CodeType, convert: Callable[[], Any]) -> Any:
        _local.tracing = self
        try:
            return super()._convert(code, convert)
        finally:
            _local.tracing = None

    def _give_up(self, reason: str, source: str = "", cause: Exception | None = None) -> None:
        raise Declined(reason + f" ({source})" * bool(source))


class _StepBackend(Backend):
    def __call__(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Callable[..., Sequence[Any]]:
        self.graphs_received += 1
        if dynamo_api.hooks_tensors():
            raise Declined("it puts a hook on a tensor")
        graph = split(module)
        given = dict(zip((node.name for node in module.graph.find_nodes(op="placeholder")), arguments))
        log = CompileLog(strict=True)
        # Their kernels compile in the background while the blocks are captured.
        backend = Backend(log, self.region, owns_weights=True, waits=False)
        parts: dict[int, Captured] = {}
        for number, part in enumerate(graph.pieces):
            if isinstance(part, Part):
                known = set(log.fallbacks)
                parts[number] = _compile_part(backend, part, given)
                for fallback in [x for x in log.fallbacks if x not in known and part.before_the_blocks]:
                    log.outside[f"{fallback.name} before the blocks, which {fallback.reason}"] = None
                    del log.fallbacks[fallback]
        return Step(graph, parts, log, self).__call__


def _compile_part(backend: Backend, part: Part, given: dict[str, Any]) -> Captured:
    def argument(source: fx.Node, placeholder: fx.Node) -> Any:
        like = placeholder.meta["example_value"]
        if source.op == "placeholder" or not isinstance(like, Tensor):
            return given.get(source.name, like)
        shape, strides = ([dynamo_api.hint(size) for size in sizes] for sizes in (like.shape, like.stride()))
        return stand_in(shape, strides, 0, like, like.requires_grad)

    try:
        captured = backend.capture(
            part.module, list(map(argument, part.inputs, part.module.graph.find_nodes(op="placeholder")))
        )
    except CompileError as error:
        raise Declined(f"the code around its blocks cannot be compiled: {error.__cause__ or error}") from None
    if captured.graph().convention.mutated:
        raise Declined(WRITES)
    return captured


class Step:
    """What Dynamo calls. Copies of a model share it, and each has its own `Bindings`."""

    def __init__(self, graph: StepGraph, parts: dict[int, Captured], own: CompileLog, whole: Backend) -> None:
        self.graph, self.parts, self.log, self.was_bound = graph, parts, whole.log, False
        self._unlogged: tuple[CompileLog, str, str] | None = own, whole.region, whole.why
        arguments = graph.body.graph.find_nodes(op="placeholder")[1:]
        self.tokens = picker([piece.token for piece in graph.pieces if isinstance(piece, Invoke)])
        self.used = sorted({*graph.first_use, *(n for n, node in enumerate(arguments) if node.users)})
        self._made = {n: [k for k, x in enumerate(graph.pieces[n].inputs) if x.op != "placeholder"] for n in parts}  # type: ignore[union-attr]

    def __call__(self, *args: Any) -> Sequence[Any]:
        assert _local.call is not None
        bindings, request = _local.call
        return bindings.run(self, args, request)

    @functools.cached_property
    def chain(self) -> Chain | str:
        return chain_of(self.graph)

    def call_part(self, number: int, *args: Any) -> Sequence[Any]:
        """A part takes what earlier pieces made as contiguous."""
        dense = list(args)
        for n in self._made[number]:
            dense[n] = dense[n].contiguous() if isinstance(dense[n], Tensor) else dense[n]
        return self.parts[number].function(*dense)

    def has_run(self) -> None:
        """Only now does it count in `explain`."""
        if self._unlogged:
            (own, name, why), log = self._unlogged, self.log
            for graph in (graph for compilation in own.compilations for graph in compilation.graphs or ()):
                graph.wait_for_kernels()
            whole = Compilation.joining(name, own.compilations)
            log.compilations.append(replace(whole, why=why, stages={"step": self.graph.body.code.strip()}))
            log.fallbacks |= own.fallbacks
            log.outside |= own.outside
            log.declined |= dict.fromkeys(note for note in whole.notes if note.startswith(STAY_APART))
            self._unlogged = None


class Bindings:
    """One model's bound steps, padded and packed. Evaluation keeps those of training, and the other way round."""

    def __init__(self) -> None:
        self._shelves = {grad: Shelf[Bound]() for grad in (False, True)}
        self._packers = {grad: Packer() for grad in (False, True)}

    def run(self, step: Step, args: Sequence[Any], request: Request) -> Sequence[Any]:
        shelf = self._shelves[torch.is_grad_enabled()]
        if (outputs := self._packers[torch.is_grad_enabled()].run(step, args, request)) is not None:
            shelf.clear()
            return outputs
        if request.packs and request.peers.cp:
            raise Unpacked
        return step.graph.finish.forward(*args, *step.graph.with_shared_loss(args, run_as_it_is(shelf, step, args)))

    def drop(self) -> None:
        """For a call that runs in another way, and needs their memory."""
        self._shelves[torch.is_grad_enabled()].clear()
        self._packers[torch.is_grad_enabled()].shelf.clear()

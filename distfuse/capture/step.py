"""Captures a model's whole forward as one graph that invokes its blocks, and runs it.

At new sizes, each block goes through its own guards. When sizes repeat, the step is *bound*: it remembers which graph
each block ran, and on which weights. From then on one guard checks them all, and the step may replay as CUDA graphs.

Only graphs without side effects run in a step, so it can be declined at any point and start again block by block.
"""

from __future__ import annotations

import gc
import threading
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import get_gradient_edge

from distfuse.capture.backend import Backend, Captured, Excuse, recomputing
from distfuse.capture.calling import CompiledGraph, picker
from distfuse.capture.guard import ModuleGuard
from distfuse.capture.log import Compilation, CompileLog
from distfuse.capture.patterns.loss import STAY_APART
from distfuse.capture.region import Region, intercepted
from distfuse.capture.replay import Replayer
from distfuse.capture.step_graph import WRITES, Declined, Invoke, Part, StepGraph, split
from distfuse.compile.errors import CompileError
from distfuse.compile.runtime.cuda_graph import is_on_default_stream, waits_for_labels
from distfuse.internals import dynamo_api
from distfuse.internals.torch_api import stand_in, tree_leaves, tree_map

MOST_MISSES = 2  # A bound step whose guard fails may hold again: adapters are switched off and on.
LONGEST_PATIENCE = 64
RUNS_BEFORE_TRUST = 3  # After so many in a row, a bound step starts before its guard is asked.


class Block(Protocol):
    """What a token's `owner` refers to, weakly."""

    module: nn.Module

    def call_in_step(self, args: Any, kwargs: Any, recompute: bool, cached: bool) -> Sequence[Any]:
        """Calls its region once, on these tensors in this order. Gives the result, and perhaps keys and values."""


class _Local(threading.local):
    bindings: Bindings | None = None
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

    def run(self, bindings: Bindings, /, *args: Any, **kwargs: Any) -> Any:
        before, _local.bindings = _local.bindings, bindings
        try:
            return self(*args, **kwargs)
        finally:
            _local.bindings = before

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
        return _Step(graph, parts, log, self).__call__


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


class _Step:
    """What Dynamo calls. Copies of a model share it, and each has its own `Bindings`."""

    def __init__(self, graph: StepGraph, parts: dict[int, Captured], own: CompileLog, whole: Backend) -> None:
        self.graph, self.parts, self.was_bound = graph, parts, False
        self._unlogged: tuple[CompileLog, CompileLog, str, str] | None = own, whole.log, whole.region, whole.why
        arguments = graph.body.graph.find_nodes(op="placeholder")[1:]
        self.tokens = picker([piece.token for piece in graph.pieces if isinstance(piece, Invoke)])
        self.used = sorted({*graph.first_use, *(n for n, node in enumerate(arguments) if node.users)})
        self._made = {n: [k for k, x in enumerate(graph.pieces[n].inputs) if x.op != "placeholder"] for n in parts}  # type: ignore[union-attr]

    def __call__(self, *args: Any) -> Sequence[Any]:
        assert _local.bindings is not None
        return self.graph.finish.forward(*args, *_local.bindings.run(self, args))

    def call_part(self, number: int, args: Sequence[Any]) -> Sequence[Any]:
        """A part takes what earlier pieces made as contiguous."""
        dense = list(args)
        for n in self._made[number]:
            dense[n] = dense[n].contiguous() if isinstance(dense[n], Tensor) else dense[n]
        return self.parts[number].function(*dense)

    def has_run(self) -> None:
        """Only now does it count in `explain`."""
        if self._unlogged:
            own, log, name, why = self._unlogged
            for graph in (graph for compilation in own.compilations for graph in compilation.graphs or ()):
                graph.wait_for_kernels()
            whole = Compilation.joining(name, own.compilations)
            log.compilations.append(replace(whole, why=why, stages={"step": self.graph.body.code.strip()}))
            log.fallbacks |= own.fallbacks
            log.outside |= own.outside
            log.declined |= dict.fromkeys(note for note in whole.notes if note.startswith(STAY_APART))
            self._unlogged = None


@dataclass(frozen=True)
class _Call:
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
class _Observer:
    """Follows one block's call of its region, and stops it before anything runs that could not run twice."""

    tensors: list[Tensor] = field(default_factory=list)
    call: tuple[Captured, CompiledGraph, Sequence[Any], Sequence[Any]] | None = None
    region: str = ""

    def entering(self, region: Region, args: Any, kwargs: Any) -> None:
        self.tensors, self.region = _tensors_in((args[1:], kwargs)), region.name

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

    def __init__(self, passed: Any = None) -> None:
        self.passed = passed

    def entering(self, region: Region, args: Any, kwargs: Any) -> None:
        raise _Checked(region.passing_guard(args, kwargs, self.passed))


def _tensors_in(things: Any) -> list[Tensor]:
    return [x for x in tree_leaves(things) if isinstance(x, Tensor)]


def _call_block(block: Block, piece: Invoke, given: Any, interceptor: Any) -> Sequence[Any]:
    with intercepted(interceptor), recomputing(piece.recompute):
        return block.call_in_step(given[0], given[1], piece.recompute, piece.cached)


def _passing_guard(block: Block, piece: Invoke, call: _Call, passed: Any = None) -> Any:
    try:
        _call_block(block, piece, call.stand_ins, _Checker(passed))
    except _Checked as answer:
        return answer.args[0]
    raise AssertionError("a block of a step did not reach its region")


def _run_through_guards(step: _Step, args: Sequence[Any], calls: dict[int, Any] | None) -> Sequence[Any]:
    """Notes in `calls` what each piece ran."""

    def run(number: int, *given: Any) -> Sequence[Any]:
        if isinstance(piece := step.graph.pieces[number], Part):
            if calls is not None:
                graph = step.parts[number].graph()
                calls[number] = graph, graph.sizes(given)
            return step.call_part(number, given)
        hidden, observer = given[0][0], _Observer()
        results = _call_block(args[piece.token].owner(), piece, given, observer)
        if type(results[0]) is not Tensor or (results[0].shape, results[0].dtype) != (hidden.shape, hidden.dtype):
            raise Declined(f"{observer.region} does not return one tensor like its first argument")
        if piece.is_read and torch.is_grad_enabled() and not results[0].requires_grad:
            raise Declined("gradients are on, but its blocks give none")
        if any(x.dtype != hidden.dtype for x in results[1:]):
            raise Declined("its key-value cache has another dtype than its hidden states: pass use_cache=False")
        if calls is not None:
            calls[number] = _describe_call(observer, given, results)
        return results

    rewind = _random_state(args)
    try:
        results = step.graph.body.forward(run, *args)
        step.has_run()
        return results
    except (Declined, CompileError) as reason:
        rewind()
        raise _DeclinedThisTime(str(reason)) from None


def _random_state(args: Sequence[Any]) -> Callable[[], object]:
    """Gives the function that takes the generators back to now, so that a run that is thrown away leaves no trace."""
    gpus = {x.get_device() for x in args if isinstance(x, Tensor) and x.is_cuda}
    generators = [torch.cuda.default_generators[gpu] for gpu in gpus] or [torch.default_generator]
    states = [generator.get_state() for generator in generators]
    return lambda: [generator.set_state(state) for generator, state in zip(generators, states)]


def _describe_call(observer: _Observer, given: Any, results: Sequence[Any]) -> _Call | None:
    """None if the graph's arguments and results are not plainly the block's."""
    assert observer.call is not None
    captured, graph, arguments, outputs = observer.call
    places = {id(x): n for n, x in enumerate(observer.tensors)}
    own = [x for x in arguments if id(x) not in places]
    places |= {id(x): n for n, x in enumerate(own, len(observer.tensors))}
    made = {id(x): n for n, x in enumerate(outputs)}
    plain = captured.is_plain and len(observer.tensors) == len(_tensors_in(given))
    if not (plain and all(id(x) in made for x in results)):
        return None
    stand_ins = {
        id(x): stand_in(x.shape, x.stride(), x.storage_offset(), x, x.requires_grad) for x in _tensors_in(given)
    }
    picks, taken = [places[id(x)] for x in arguments], [made[id(x)] for x in results]
    sizes = graph.sizes(arguments)
    return _Call(graph, captured, own, picks, taken, sizes, tree_map(lambda x: stand_ins.get(id(x), x), given))


class _Bound:
    """A step at fixed sizes, with each block's graph and weights. It takes the step's arguments and then those."""

    def __init__(self, step: _Step, args: Sequence[Any], calls: dict[int, Any]) -> None:
        pieces: dict[int, Any] = {n: x for n, x in enumerate(step.graph.pieces) if isinstance(x, Invoke)}
        blocks = {n: args[piece.token].owner() for n, piece in pieces.items()}
        self.guard = ModuleGuard([block.module for block in blocks.values()])
        self.misses = self.runs = self.streak = 0
        # Blocks that ran one graph, and share all that the guard cannot see into, need only one of them to show
        # Dynamo that classes and globals are as they were.
        kinds = {(calls[n].captured, opaque): n for n, opaque in zip(blocks, self.guard.opaque)}
        leaders = [(blocks[n], pieces[n], calls[n]) for n in kinds.values()]
        self._leaders = [(*leader, _passing_guard(*leader)) for leader in leaders]
        held = {id(x): (n, x) for n in reversed(blocks) for x in calls[n].own if isinstance(x, Tensor)}
        self.is_sound = held.keys() <= self.guard.tensors.keys() and all(x[-1] is not None for x in self._leaders)
        self._weights = [x for _, x in held.values()]
        # Autograd would make these anew at each step. They know their parameters' shapes, and must go if those change.
        trained = [x for x in self._weights if x.requires_grad and x.is_leaf and torch.is_grad_enabled()]
        self.accumulators = [get_gradient_edge(x).node for x in trained if is_on_default_stream(x.device)]
        groups: list[list[int]] = [[] for _ in step.graph.pieces]
        for position, (n, _) in enumerate(held.values(), len(step.used)):
            groups[n].append(position)
        for position, n in enumerate(step.used):
            if isinstance(args[n], nn.Parameter) and id(args[n]) not in held:
                groups[step.graph.first_use.get(n, 0)].append(position)
        sizes = [position for position, n in enumerate(step.used) if not isinstance(args[n], Tensor)]
        runs = [(calls[n].graph, calls[n].sizes) if n in blocks else calls[n] for n in sorted(calls)]
        front, self._back, self._step = step.graph.body, None, step
        if len(runs) - 1 not in blocks and waits_for_labels(runs[-1][0].forward.plan, runs[-1][1]):
            (front, self._back), runs = step.graph.cut_before_last_piece(), runs[:-1]
        function = _without_guards(step, front, len(args), {n: calls[n] for n in blocks}, list(held))
        self.replayer = Replayer(function, lambda _: runs, runs[0][0].device, sizes, groups, warm=True)
        self._used = picker(step.used)

    def drop(self) -> None:
        self.accumulators = []
        self.replayer.drop()

    def holds(self, tensors_are_checked: bool = False) -> bool:
        return self.guard.holds(tensors_are_checked) and all(
            _passing_guard(*leader) is leader[-1] for leader in self._leaders
        )

    def __call__(self, args: Sequence[Any]) -> Sequence[Any]:
        self.misses, self.runs, self.streak = 0, self.runs + 1, self.streak + 1
        results = self.replayer(*self._used(args), *self._weights)
        if self._back is None:
            return results
        return self._back.forward(lambda number, *given: self._step.call_part(number, given), *args, *results)


def _without_guards(
    step: _Step, body: fx.GraphModule, count: int, calls: dict[int, _Call], weights: list[int]
) -> Callable[..., Any]:
    positions = {identity: n for n, identity in enumerate(weights, len(step.used))}
    sources = {n: [positions.get(id(x)) for x in call.own] for n, call in calls.items()}

    def function(*flat: Any) -> Sequence[Any]:
        def run(number: int, *given: Any) -> Sequence[Any]:
            if (call := calls.get(number)) is None:
                return step.call_part(number, given)
            values = [*_tensors_in(given), *(x if n is None else flat[n] for n, x in zip(sources[number], call.own))]
            outputs = call.graph(*map(values.__getitem__, call.picks))
            return [outputs[n] for n in call.taken]

        return body.forward(run, *map(dict(zip(step.used, flat)).get, range(count)))

    return function


class _Shelf:
    """The bound steps for the last call's graph, sizes and blocks."""

    def __init__(self) -> None:
        self.key: Any = None
        self.bound: list[_Bound] = []
        self.unbound_runs, self.patience = 0, 1

    def remove(self, leaving: list[_Bound]) -> None:
        """Binding costs about ten steps, so what keeps changing is bound ever later."""
        if leaving:
            brief = any(bound.runs < LONGEST_PATIENCE // 4 for bound in leaving)
            self.patience = min(2 * self.patience, LONGEST_PATIENCE) if brief else 1
            self.bound = [bound for bound in self.bound if bound not in leaving]
            for bound in leaving:
                bound.drop()


class Bindings:
    """One model's bound steps. Evaluation keeps those of training, and the other way round."""

    def __init__(self) -> None:
        self._shelves = {grad: _Shelf() for grad in (False, True)}
        self._lock = threading.RLock()

    def run(self, step: _Step, args: Sequence[Any]) -> Sequence[Any]:
        shelf = self._shelves[torch.is_grad_enabled()]
        sizes = [x for x in args if not isinstance(x, Tensor)]
        key = step, sizes, [token.owner for token in step.tokens(args)]
        trusted = next((x for x in shelf.bound if x.streak >= RUNS_BEFORE_TRUST), None)
        # With its weights as they were, a step can do no harm. So the GPU works while the host checks the rest.
        if trusted and key == shelf.key and trusted.guard.has_same_tensors():
            rewind, results = _random_state(args), trusted(args)
            with self._lock:
                if trusted.holds(tensors_are_checked=True):
                    return results
            del results
            rewind()
        with self._lock:
            bound = self._find(shelf, key)
            shelf.unbound_runs += bound is None
            binds = bound is None and shelf.unbound_runs > shelf.patience
        if bound:
            return bound(args)
        calls: dict[int, Any] | None = {} if binds else None
        results = _run_through_guards(step, args, calls)
        if calls:
            if not step.was_bound:  # Or Python would stop some later step for half a second, to free what tracing left.
                step.was_bound = True
                gc.collect()
            new = _Bound(step, args, calls) if all(calls.values()) else None
            with self._lock:
                shelf.unbound_runs = 0
                if new and new.is_sound and shelf.key == key:
                    shelf.bound.append(new)
                else:
                    shelf.patience = min(8 * shelf.patience, LONGEST_PATIENCE**2)
        return results

    def drop(self) -> None:
        """For a call that runs in another way, and needs their memory."""
        with self._lock:
            shelf = self._shelves[torch.is_grad_enabled()]
            shelf.remove(shelf.bound)

    def _find(self, shelf: _Shelf, key: Any) -> _Bound | None:
        if key != shelf.key:
            shelf.remove(shelf.bound)
            shelf.key, shelf.unbound_runs = key, 0
            return None
        found = next(filter(_Bound.holds, shelf.bound), None)
        for other in (other for other in shelf.bound if other is not found):
            other.misses, other.streak = other.misses + 1, 0
            other.accumulators = []
        shelf.remove([other for other in shelf.bound if other is not found and other.misses > MOST_MISSES])
        return found

"""Dynamo's backend: from a captured graph to a callable that runs it compiled."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from distfuse.capture.calling import CompiledGraph
from distfuse.capture.convention import Lowered, lower_joint
from distfuse.capture.dtensors import with_local_tensors
from distfuse.capture.floats import unwrap_floats
from distfuse.capture.log import Compilation, CompileLog, Fallback
from distfuse.capture.overlap import guard_against_overlap
from distfuse.capture.patterns import rewrite_coarsely
from distfuse.capture.replay import Replayer
from distfuse.capture.reproducing import script_of_capture
from distfuse.capture.routing import outline_experts
from distfuse.capture.verifying import with_rewrites_verified
from distfuse.compile.errors import CompileError, Unsupported, stage
from distfuse.compile.lowering.table import is_library_call, lowering_for
from distfuse.compile.partition import Saving, checkpointed
from distfuse.compile.pipeline import compile_graph
from distfuse.compile.reproducing import leaving_script, script_of
from distfuse.compile.runtime.memory import can_be_moved
from distfuse.compile.runtime.tuning import start_tuning
from distfuse.compile.target import target_for
from distfuse.internals import dynamo_api, tracing_api, writes_api

# Beyond torch's core set.
DECOMPOSED = (
    *("native_layer_norm", "native_group_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_functional"),
    *("_native_batch_norm_legit_no_training", "_batch_norm_with_update_functional", "_batch_norm_no_update"),
    *("native_batch_norm", "cudnn_batch_norm", "batch_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward"),
    *("elu", "leaky_relu", "hardtanh", "isinf", "addmv", "logaddexp", "round"),
    *("linalg_vector_norm", "std", "std_mean", "fmax", "fmin", "nll_loss_forward", "nll_loss_backward"),
)

Function = Callable[..., Sequence[Any]]
# Whether setting these attributes of this object is a side effect that the region's caller looks after.
Excuse = Callable[[Any, Any], bool]


def no_excuse(_thing: Any, _attributes: Any) -> bool:
    return False


class _Interception(threading.local):
    current: Any = None
    recomputes = False
    runner: Callable[[Variants, Sequence[Any]], Sequence[Any]] | None = None  # Picks a variant, and calls it.


INTERCEPTION = _Interception()


@contextlib.contextmanager
def recomputing(recomputes: bool) -> Iterator[None]:
    """Activation checkpointing, by the partitioner: the graphs that are called inside save only their inputs."""
    before, INTERCEPTION.recomputes = INTERCEPTION.recomputes, recomputes
    try:
        yield
    finally:
        INTERCEPTION.recomputes = before


class Variants(dict[Saving, CompiledGraph]):
    """A traced graph, planned for each way of saving once that is wanted."""

    def __init__(self, lowered: Lowered, why: str, plan: Callable[[Lowered, Saving, str], CompiledGraph]) -> None:
        self.lowered, self.convention, self._why, self._plan = lowered, lowered.convention, why, plan
        self._checkpointed = Saving.ONLY_INPUTS if lowered.graph.has_collectives else Saving.INPUTS

    def __missing__(self, saving: Saving) -> CompiledGraph:
        why = "its memory is short" if INTERCEPTION.runner else "activation checkpointing was switched on or off"
        return self.setdefault(saving, self._plan(self.lowered, saving, why if self else self._why))

    def rewritten(self, lowered: Lowered, why: str) -> Variants:
        return Variants(lowered, why, self._plan)

    def current(self) -> CompiledGraph:
        return self[self._checkpointed if INTERCEPTION.recomputes and self.convention.differentiable else Saving.ALL]

    def __call__(self, *args: Any) -> Sequence[Any]:
        if INTERCEPTION.runner and self.convention.differentiable:
            return INTERCEPTION.runner(self, args)
        return self.current()(*args)


@dataclass(eq=False)
class Captured:
    """What runs a captured graph. `impurity` says what its region does beside running it, if anything.

    If it `is_plain`, calling its `graph()` does the same as calling it, and its only numbers are its tensors' sizes.
    """

    function: Function
    variants: Variants | None = None
    impurity: str = "is not one graph"
    is_plain: bool = False

    def graph(self) -> CompiledGraph:
        assert self.variants is not None
        return self.variants.current()

    def call(self, *arguments: Any) -> Sequence[Any]:
        interceptor = INTERCEPTION.current
        return interceptor.calling(self, arguments) if interceptor else self.function(*arguments)


@dataclass(eq=False)
class Backend:
    """The backend of one region. With `owns_weights`, its parameters may be moved side by side.

    With `replays`, its graphs become CUDA graphs by themselves. Unless it `waits` for kernels, the caller must.
    """

    log: CompileLog
    region: str
    owns_weights: bool = False
    replays: bool = False
    waits: bool = True
    excused: Excuse = no_excuse
    fp8: bool = False
    why: str = ""
    at_the_start: bool = False  # Whether Dynamo is capturing the region's own code, and not what follows a break.
    graphs_received: int = 0

    def __call__(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Function:
        self.graphs_received += 1
        captured = self.capture(module, arguments)
        if self.at_the_start and captured.variants is not None and not dynamo_api.graph_break_of(module):
            changed = dynamo_api.changed_objects(self.excused, restoring_counts=False)
            writes = "writes to a tensor in place" if captured.variants.convention.mutated else ""
            captured.impurity = f"changes {changed[0]}" if changed else writes
            captured.is_plain &= dynamo_api.takes_only_tensors_and_their_sizes(module)
        return captured.call

    def capture(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Captured:
        if found := dynamo_api.graph_break_of(module):
            self.log.graph_breaks[f"{found[0].splitlines()[0]} ({describe_frame(found[1])})"] = None
        notes: list[str] = []
        compiled: list[Variants] = []

        def compile_on_bases(function: Function, bases: Sequence[Any]) -> Function:
            self.why = "its arguments share memory in a new way"
            return self._or_eagerly(function, lambda: self.compile(function, bases, bases, notes))

        @leaving_script(lambda: script_of_capture(module, arguments))
        def attempt() -> Function:
            function, examples = self._rewritten(module, notes)

            def compile_locally(function: Function, local: Sequence[Any], examples: Sequence[Any]) -> Function:
                compiled.append(variants := self.compile(function, local, examples, notes))
                graph, guarded = (
                    variants.current(),
                    guard_against_overlap(variants, module, compile_on_bases, self._give_up),
                )
                if not graph.program.forward.target.verifies:
                    return guarded
                return with_rewrites_verified(guarded, module, arguments, self._lower, graph.device)

            return with_local_tensors(function, arguments, examples, compile_locally)

        function = self._or_eagerly(module.forward, attempt)
        if not compiled:
            return Captured(function)
        graph, plain = compiled[0].current(), function is compiled[0]
        if plain and self.replays and graph.returns_new_tensors() and graph.can_be_captured():
            weights = [[n for n, x in enumerate(arguments) if isinstance(x, torch.nn.Parameter)]]
            numbers = [n for n, x in enumerate(arguments) if not isinstance(x, Tensor)]
            function = Replayer(graph, lambda args: [(graph, graph.sizes(args))], graph.device, numbers, weights)
        return Captured(function, compiled[0], is_plain=plain)

    def guard_failed(self, reason: str) -> None:
        # Dynamo reports on every graph that it has, and the newest, which comes last, tells most.
        self.why = reason.splitlines()[0].partition(": ")[2].partition("  #")[0].strip()

    def _rewritten(self, module: fx.GraphModule, notes: list[str]) -> tuple[Function, list[Any]]:
        """The function to trace, and its arguments' examples."""
        if len(module.graph.nodes) > dynamo_api.MOST_CAPTURED_OPS:  # It was captured by torch.compile.
            raise Unsupported(dynamo_api.too_large())
        with stage("rewritten before autodiff"):
            if writes_api.writes_through_expand_in_nested_graph(module):
                raise Unsupported(writes_api.REFUSAL)
            rewritten = rewrite_coarsely(module, notes)
            examples = unwrap_floats(rewritten)
            outline_experts(rewritten, examples, self._compile_experts)
            return fx.Interpreter(rewritten).run, examples

    def _compile_experts(
        self, function: Function, arguments: Sequence[Any], examples: Sequence[Any]
    ) -> tuple[Lowered, CompiledGraph]:
        backend = Backend(self.log, f"the experts of {self.region}", fp8=self.fp8, why=self.why)
        variants = backend._trace(function, arguments, examples, [])
        return variants.lowered, variants[Saving.ALL]

    def _give_up(self, reason: str) -> None:
        self.log.give_up(self.region, reason)

    def _or_eagerly(self, function: Function, attempt: Callable[[], Function]) -> Function:
        try:
            return attempt()
        except CompileError as error:
            self.log.give_up(self.region, str(error), cause=error)
            self.log.compilations.append(Compilation(self.region, self.why, None))
            return function
        finally:
            self.why = ""

    def compile(
        self, function: Function, arguments: Sequence[Any], examples: Sequence[Any], notes: list[str]
    ) -> Variants:
        """`examples` are like `arguments`, with symbolic sizes where those vary."""
        variants = self._trace(function, arguments, examples, notes)
        variants.current()
        return variants

    def _trace(
        self, function: Function, arguments: Sequence[Any], examples: Sequence[Any], notes: list[str]
    ) -> Variants:
        started = time.perf_counter()
        traced, device = self._lower(function, arguments, examples)
        unlogged = {"trace": time.perf_counter() - started}

        def plan(lowered: Lowered, saving: Saving, why: str) -> CompiledGraph:
            graph, cached, seconds = self._plan(lowered, device, saving)
            seconds = {"trace": unlogged.pop("trace", 0)} | seconds
            self.log.compilations.append(
                Compilation(self.region, why, (graph,), (*notes, *graph.program.notes), cached, seconds)
            )
            for name, origin in lowered.unknown_ops.items():
                self.log.fallbacks[Fallback(name, "runs through torch", str(origin or ""))] = None
            return graph

        return Variants(traced, self.why, plan)

    def _plan(
        self, lowered: Lowered, device: torch.device, saving: Saving
    ) -> tuple[CompiledGraph, bool, dict[str, float]]:
        started, convention, target = time.perf_counter(), lowered.convention, target_for(device, self.fp8)
        joint, target = checkpointed(lowered.graph, saving), replace(target, chunks=saving.chunks)
        mutated = [convention.tensors.index(position) for position in convention.mutated]
        with leaving_script(lambda: script_of(joint, target, lowered.forward_outputs, mutated)):
            program, cached = compile_graph(joint, target, lowered.forward_outputs, mutated)
            planned = time.perf_counter()
            graph = CompiledGraph(program, convention, device)
            for executable in () if cached else filter(None, (graph.forward, graph.backward)):
                start_tuning(executable)
            if self.waits:  # A failure must come now, while running eagerly is still a choice.
                graph.wait_for_kernels()
        return graph, cached, {"plan": planned - started, "kernels": time.perf_counter() - planned}

    def _lower(
        self, function: Function, arguments: Sequence[Any], examples: Sequence[Any]
    ) -> tuple[Lowered, torch.device]:
        with stage("traced"), tracing_api.fake_tensors() as mode:
            with mode:
                fakes = [_fake(argument, example) for argument, example in zip(arguments, examples)]
            joint = tracing_api.trace_joint(
                function, fakes, mode, tracing_api.decompositions(DECOMPOSED, _is_kept_whole)
            )
            if isinstance(joint, str):
                raise Unsupported(joint)
        device = _device_of(joint.module)
        with stage("lowered"):
            return lower_joint(joint, fakes, arguments, [*map(self._role, arguments)], device), device

    def _role(self, argument: Any) -> str:
        if not isinstance(argument, torch.nn.Parameter):
            return "data"
        return "weight" if self.owns_weights and can_be_moved(argument) else "parameter"


class TracingBackend(Backend):
    """Plans nothing before it is called, as its graphs are there to be rewritten. It has no eager way out."""

    def capture(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Captured:
        notes: list[str] = []
        function, examples = self._rewritten(module, notes)
        variants = self._trace(function, arguments, examples, notes)
        return Captured(variants, variants, is_plain=not variants.convention.at_storage_start)


def torch_compile_backend(module: fx.GraphModule, arguments: Sequence[Any], **_options: Any) -> Function:
    """The entry point behind `torch.compile(x, backend="distfuse")`."""
    return Backend(TORCH_COMPILE_LOG, "a graph from torch.compile", replays=True)(module, arguments)


# Dynamo does not tell a backend which call to torch.compile a graph belongs to.
TORCH_COMPILE_LOG = CompileLog()


def describe_frame(frame: Any) -> str:
    return f"{frame.filename}:{frame.lineno}: {frame.line}" if frame else ""


def _is_kept_whole(name: str) -> bool:
    return lowering_for(name) is not None or is_library_call(name) or name.startswith("aten::as_strided")


def _fake(argument: Any, example: Any) -> Any:
    """A fresh tensor, so that the graph is that of arguments which share no memory."""
    if not isinstance(example, Tensor):
        return example
    if type(argument) not in (Tensor, torch.nn.Parameter) and not isinstance(argument, torch.nn.Parameter):
        raise Unsupported(f"an argument is a {type(argument).__name__}, a tensor subclass that distfuse does not know")
    if argument.layout != torch.strided or argument.is_conj() or argument.is_neg():
        raise Unsupported("an argument is sparse, or a lazily conjugated or negated view")
    fake = torch.empty_strided(example.shape, example.stride(), dtype=argument.dtype, device=argument.device)
    fake.requires_grad_(argument.requires_grad)
    # Dynamo has no guard on being a leaf, and only a tensor that is none may be written to.
    return tracing_api.as_non_leaf(fake) if argument.requires_grad and not argument.is_leaf else fake


def _device_of(module: fx.GraphModule) -> torch.device:
    examples = (node.meta.get("val") for node in module.graph.nodes)
    return next((x.device for x in examples if isinstance(x, Tensor) and x.device.type != "cpu"), torch.device("cpu"))

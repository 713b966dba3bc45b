"""Dynamo's backend: from a captured graph to a callable that runs it compiled."""

from __future__ import annotations

import threading
import time
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from distfuse.capture.calling import CompiledGraph
from distfuse.capture.convention import Lowered, lower_joint
from distfuse.capture.dtensors import with_local_tensors
from distfuse.capture.floats import unwrap_floats
from distfuse.capture.log import Compilation, CompileLog, Fallback
from distfuse.capture.overlap import guard_against_overlap
from distfuse.capture.patterns import rewrite_coarsely
from distfuse.capture.reproducing import script_of_capture
from distfuse.capture.verifying import with_rewrites_verified
from distfuse.compile.errors import CompileError, Unsupported, stage
from distfuse.compile.lowering.table import is_library_call, lowering_for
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


class Call(NamedTuple):
    graph: Function
    arguments: Sequence[Any]
    results: Sequence[Any]


@dataclass(eq=False)
class Backend:
    """The backend of one region. With `owns_weights`, its parameters may be moved side by side."""

    log: CompileLog
    region: str
    owns_weights: bool = False
    why: str = ""
    code: weakref.ref[types.CodeType] | None = None  # The region's own. Weak, as Dynamo keeps us on it.
    excused: Excuse = no_excuse
    observer: threading.local = field(default_factory=threading.local)

    def __call__(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Function:
        if found := dynamo_api.graph_break_of(module):
            self.log.graph_breaks[f"{found[0].splitlines()[0]} ({describe_frame(found[1])})"] = None
        notes: list[str] = []

        def compile_on_bases(function: Function, bases: Sequence[Any]) -> Function:
            self.why = "its arguments share memory in a new way"
            return self._or_eagerly(function, lambda: self.compile(function, bases, bases, notes))

        @leaving_script(lambda: script_of_capture(module, arguments))
        def attempt() -> Function:
            if len(module.graph.nodes) > dynamo_api.MOST_CAPTURED_OPS:  # It was captured by torch.compile.
                raise Unsupported(dynamo_api.too_large())
            with stage("rewritten before autodiff"):
                if writes_api.writes_through_expand_in_nested_graph(module):
                    raise Unsupported(writes_api.REFUSAL)
                rewritten = rewrite_coarsely(module, notes)
                examples = unwrap_floats(rewritten)
                function = fx.Interpreter(rewritten).run

            def compile_locally(function: Function, local: Sequence[Any], examples: Sequence[Any]) -> Function:
                graph = self.compile(function, local, examples, notes)
                guarded = guard_against_overlap(graph, module, compile_on_bases, self._give_up)
                if not graph.program.forward.target.verifies:
                    return guarded
                return with_rewrites_verified(guarded, module, arguments, self._lower, graph.device)

            return with_local_tensors(function, arguments, examples, compile_locally)

        whole = not found and self.code and dynamo_api.pure_frame_being_captured(self.excused) is self.code()
        compiled = self._or_eagerly(module.forward, attempt)
        return self._observable(compiled) if whole else compiled

    def _observable(self, graph: Function) -> Function:
        """For a graph that is all that the region does: its calls go to the observer's list, while there is one."""
        observer = self.observer

        def call(*arguments: Any) -> Sequence[Any]:
            results = graph(*arguments)
            if (calls := getattr(observer, "calls", None)) is not None:
                calls.append(Call(graph, arguments, results))
            return results

        return call

    def guard_failed(self, reason: str) -> None:
        # Dynamo reports on every graph that it has, and the newest tells most.
        self.why = self.why or reason.splitlines()[0].partition(": ")[2].partition("  #")[0].strip()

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
    ) -> CompiledGraph:
        """`examples` are like `arguments`, with symbolic sizes where those vary."""
        started = time.perf_counter()
        lowered, device = self._lower(function, arguments, examples)
        traced = time.perf_counter()
        convention, target = lowered.convention, target_for(device)
        mutated = [convention.tensors.index(position) for position in convention.mutated]
        with leaving_script(lambda: script_of(lowered.graph, target, lowered.forward_outputs, mutated)):
            program, cached = compile_graph(lowered.graph, target, lowered.forward_outputs, mutated)
            planned = time.perf_counter()
            graph = CompiledGraph(program, convention, device)
            executables = list(filter(None, (graph.forward, graph.backward)))
            for executable in () if cached else executables:
                start_tuning(executable)
            for executable in executables:  # A failure must come now, while running eagerly is still a choice.
                executable.binaries()
        seconds = {"trace": traced - started, "plan": planned - traced, "kernels": time.perf_counter() - planned}
        self.log.compilations.append(
            Compilation(self.region, self.why, graph, (*notes, *program.notes), cached, seconds)
        )
        for name, origin in lowered.unknown_ops.items():
            self.log.fallbacks[Fallback(name, "runs through torch", str(origin or ""))] = None
        return graph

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
            return lower_joint(joint, fakes, [self._role(argument) for argument in arguments], device), device

    def _role(self, argument: Any) -> str:
        if not isinstance(argument, torch.nn.Parameter):
            return "data"
        return "weight" if self.owns_weights and can_be_moved(argument) else "parameter"


def torch_compile_backend(module: fx.GraphModule, arguments: Sequence[Any], **_options: Any) -> Function:
    """The entry point behind `torch.compile(x, backend="distfuse")`."""
    return Backend(TORCH_COMPILE_LOG, "a graph from torch.compile")(module, arguments)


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

"""Dynamo's frame hook, as it is in torch 2.11 to 2.16. It imports slowly."""

from __future__ import annotations

import contextlib
import gc
import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest import mock

import torch
import torch._dynamo
from torch import fx
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, set_eval_frame
from torch._dynamo import convert_frame, exc, guards, side_effects, symbolic_convert, trace_rules
from torch._dynamo.hooks import Hooks
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.source import AttrSource, TensorPropertySource, TypeSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, ConstDictVariable, nn_module
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import LoggingLoggerVariable
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size

from distfuse.internals.loops_api import Forecast

__all__ = ["set_eval_frame"]

F = TypeVar("F", bound=Callable[..., Any])
MOST_CAPTURED_OPS = 50_000
_OPS_BETWEEN_FORECASTS = 500
_NEVER = 2**30
DYNAMO_SETTINGS = {
    # We count each region's graphs ourselves.
    "recompile_limit": 2**30,
    "accumulated_recompile_limit": 2**30,
    # By default a hook that is added after capture is silently never called.
    "skip_nnmodule_hook_guards": False,
    # By default a parameter that is frozen, cast or moved in place can pass for the one that was captured.
    "skip_tensor_guards_with_matching_dict_tags": False,
    # Blocks are small enough for DDP to overlap its buckets with, as they are.
    "optimize_ddp": False,
    "suppress_errors": False,
    # It would collect while its own objects are alive, and so move them to the oldest generation.
    "run_gc_after_compile": False,
}


@dataclass(frozen=True)
class FrameEvents:
    """What a region hears from Dynamo. `gave_up` may raise.

    `convert` gets the code and a function that captures it, and gives that one's result, or None to run the code as it
    is. `varying` gets the code and its arguments, and names tensors to capture for any sizes.
    """

    convert: Callable[[Any, Callable[[], Any]], Any]
    varying: Callable[[Any, Mapping[str, Any]], list[str]]
    guard_failed: Callable[[str], None]
    gave_up: Callable[[Any, Exception], None]


def _on_a_large_stack(function: Callable[..., Any], *arguments: Any) -> Any:
    """Python keeps frames in chunks of 16 KiB, and maps and unmaps one whenever a call crosses the end of another.

    That is a tenth of the time of tracing. This frame is too large for such a chunk, and gets one with room to spare.
    """
    return function(*arguments)


_on_a_large_stack.__code__ = _on_a_large_stack.__code__.replace(co_stacksize=2**16)


class _Callback:
    """Dynamo calls this for each frame that has no graph with passing guards, and for no other."""

    def __init__(self, backend: Callable[..., Any], events: FrameEvents, one_graph: bool) -> None:
        hooks = Hooks(guard_fail_fn=lambda failure: events.guard_failed(failure.reason))
        converter = convert_frame.convert_frame(backend, hooks)
        inner = convert_frame.convert_frame_assert(backend, one_graph=one_graph)
        self._converter = converter._inner_convert = _Converter(inner, events)  # type: ignore[assignment]
        # Dynamo follows this attribute to the backend, which keys the graphs that it keeps for a code object.
        self._torchdynamo_orig_backend = convert_frame.catch_errors_wrapper(converter, hooks)

    def __call__(self, *frame: Any) -> Any:
        # Sizes that are equal by chance must not become one symbol.
        with (
            torch._dynamo.config.patch(DYNAMO_SETTINGS),
            shapes_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            _collecting_rarely(),
        ):
            try:
                return _on_a_large_stack(self._torchdynamo_orig_backend, *frame)
            finally:
                # Dynamo's objects hold the call's arguments in cycles: a key-value cache, say, and its autograd graph.
                if self._converter.left_garbage:
                    self._converter.left_garbage = False
                    gc.collect(1)


class _Converter:
    def __init__(self, convert: Any, events: FrameEvents) -> None:
        self._convert, self._events, self.left_garbage = convert, events, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._convert, name)

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        converted = self._events.convert(frame.f_code, lambda: self._capture(frame, *args, **kwargs))
        return converted or convert_frame.ConvertFrameReturn(apply_to_code=False)

    def _capture(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        varying, self.left_garbage = self._events.varying(frame.f_code, frame.f_locals), True
        try:
            with (
                _without_asides(),
                _unseen_by_other_threads(),
                _with_any_sizes(varying),
                _within_the_limit(),
                _logging_once(),
                _reading_floats_at_the_top(),
                _guarding_forwards(),
            ):
                return self._convert(frame, *args, **kwargs)
        except exc.BackendCompilerFailed as error:
            raise error.inner_exception from error.inner_exception.__cause__
        except Exception as error:
            self._events.gave_up(frame.f_code, error)
            if isinstance(error, exc.Unsupported | exc.UserError):
                raise
            # Often the program's own mistake. Running it eagerly raises torch's usual error, or else works.
            return None


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Python's usual search for garbage takes a tenth of a capture. Nothing gets old meanwhile."""
    young, middle, _ = gc.get_threshold()
    if middle == _NEVER:  # Another thread's capture will restore them.
        yield
        return
    gc.set_threshold(young and max(young, 500_000), _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle)


@contextlib.contextmanager
def _without_asides() -> Iterator[None]:
    """Dynamo finds these out only for its logs."""
    with (
        mock.patch.object(guards, "profile_guard_manager", lambda *_: 0.0, create=True),
        mock.patch.object(symbolic_convert, "get_funcname", lambda *_: None, create=True),  # It tokenizes the file.
        mock.patch.object(side_effects, "get_stack_above_dynamo", traceback.StackSummary, create=True),
    ):
        yield


def _unseen_by_other_threads() -> Any:
    """torch 2.13 tells all threads that they are being compiled, and libraries then keep their state in globals."""
    return mock.patch.object(torch.compiler, "_compile_session_context", contextlib.nullcontext, create=True)


def _logging_once() -> Any:
    """Dynamo breaks its graph at any logging. A message that comes only once may as well come while it traces."""
    call_method = LoggingLoggerVariable.call_method

    def log_now(logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if not name.endswith("_once") or kwargs or not all(x.is_python_constant() for x in args):
            return call_method(logger, tx, name, args, kwargs)
        getattr(logger.value, name)(*(x.as_python_constant() for x in args))
        return ConstantVariable.create(None)

    return mock.patch.object(LoggingLoggerVariable, "call_method", log_now)


def _reading_floats_at_the_top() -> Any:
    """Dynamo reads a varying float in the first subgraph that uses it, such as a checkpoint, and reuses it outside."""
    wrap = VariableBuilder.wrap_symfloat

    def wrap_at_the_top(builder: Any, value: float) -> Any:
        output = builder.tx.output
        output.tracers.append(output.root_tracer)
        try:
            return wrap(builder, value)
        finally:
            output.tracers.pop()

    return mock.patch.object(VariableBuilder, "wrap_symfloat", wrap_at_the_top)


def _guarding_forwards() -> Any:
    """Dynamo has no guard on the `forward` of a class, and one on an instance's that no copy of the module passes."""
    guard_instance = nn_module.guard_to_detect_forward_monkeypatching

    def guard(source: Any, module: Any) -> None:
        if source and inspect.isfunction(type(module).forward) and not type(module).__module__.startswith("torch."):
            guards.install_guard(AttrSource(TypeSource(source), "forward").make_guard(guards.GuardBuilder.ID_MATCH))
        if source and type(vars(module).get("forward")).__module__.startswith("distfuse."):
            # It traces ours, and so guards on all that they read.
            guards.install_guard(AttrSource(source, "forward").make_guard(guards.GuardBuilder.TYPE_MATCH))
        else:
            guard_instance(source, module)

    return mock.patch.object(nn_module, "guard_to_detect_forward_monkeypatching", guard)


def _with_any_sizes(names: list[str]) -> Any:
    patterns = [torch.compiler.config.dynamic_sources, *(f"{re.escape(name)}$" for name in names)]
    return torch.compiler.config.patch(dynamic_sources=",".join(patterns))  # type: ignore[attr-defined]


def let_rows_vary(tensor: torch.Tensor) -> None:
    """A graph that is captured with this tensor takes any size of its first dimension."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def only_inlined(function: F) -> F:
    """Dynamo traces it whole, as a part of its caller, or else only the functions that it calls."""
    torch._dynamo.eval_frame.skip_code(function.__code__)
    return function


def unknown_size(like: Any, least: int) -> Any:
    """A new size without a value, for the fake tensors of the capture that `like` belongs to."""
    size = like.fake_mode.shape_env.create_unbacked_symint()
    _constrain_range_for_size(size, min=least)
    return size


class _TooLarge(BaseException):
    """No `Exception`, which Dynamo would take for a graph break."""


@contextlib.contextmanager
def _within_the_limit() -> Iterator[None]:
    """Ends a capture as soon as its graph is too large, or a loop is on its way to make it so."""
    create_node, forecast = SubgraphTracer.create_node, Forecast()

    def counted(tracer: Any, *args: Any, **kwargs: Any) -> Any:
        ops = len(tracer.graph.nodes)
        if ops and ops % _OPS_BETWEEN_FORECASTS == 0:
            ops = forecast.ops_at_the_end(tracer.output_graph.current_tx, ops)
        if ops >= MOST_CAPTURED_OPS:
            raise _TooLarge
        return create_node(tracer, *args, **kwargs)

    try:
        with mock.patch.object(SubgraphTracer, "create_node", counted), forecast.following_branches():
            yield
    except _TooLarge:
        raise exc.Unsupported(too_large()) from None


def too_large() -> str:
    return f"it has more ops than the limit of {MOST_CAPTURED_OPS}: compile it in parts"


def frame_callback(backend: Callable[..., Any], events: FrameEvents, one_graph: bool = False) -> Any:
    """What to give `set_eval_frame` to have frames captured for `backend`."""
    torch._dynamo.optimize("eager")(lambda: None)  # Applies Dynamo's one-time patches.
    torch._dynamo.mutation_guard.install_generation_tagging_init()
    # A call gets the oldest graph that fits. Activation checkpointing must get the same one again in backward, even if
    # a more general one has been captured since.
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    return _Callback(backend, events, one_graph)


def dynamo_skips(function: Any) -> bool:
    return trace_rules.check(function)


def changed_objects(excused: Callable[[Any, Any], bool], restoring_counts: bool = True) -> list[str]:
    """While Dynamo traces: the Python objects that the code has changed so far, beside its own `**kwargs`.

    `excused` is asked about each object, with the names of the attributes that are set on it.
    """
    frame = InstructionTranslator.current_tx()
    effects, keywords = frame.output.side_effects, inspect.getargs(frame.f_code).varkw

    def is_harmless(thing: Any) -> bool:
        stores, real = effects.store_attr_mutations.get(thing, {}), vars(thing).get("value")
        # It only sets attributes to the constants that they already hold, as after a `try ... finally`.
        constants = bool(stores) and all(value.is_python_constant() for value in stores.values())
        restores = constants and all(getattr(real, name, ...) is x.as_python_constant() for name, x in stores.items())
        if type(thing) is ConstDictVariable and isinstance(real := _value_of(frame, thing), dict):
            entries = [
                (key.vt.as_python_constant() if key.vt.is_python_constant() else ..., x)
                for key, x in thing.items.items()
            ]
            restores = [key for key, _ in entries] == [*real] and all(
                _value_of(frame, x) is real[key] for key, x in entries
            )
        own = getattr(thing.source, "local_name", ...) == keywords
        return own or excused(real, stores) or (restores and not restoring_counts)

    things = [x for x in effects.id_to_variable.values() if effects.is_modified(x) and not is_harmless(x)]
    names = [x.source.name if x.source else "an object" for x in things if "Existing" in type(x.mutation_type).__name__]
    return names + ["a tensor's hooks"] * hooks_tensors()


def hooks_tensors() -> bool:
    effects = InstructionTranslator.current_tx().output.side_effects
    return bool(effects.tensor_hooks or effects.save_for_backward)


def _value_of(frame: Any, variable: Any) -> Any:
    """The object that a variable was read from, or `...` for one that the code has made."""
    if variable.source is None:
        return ...
    return eval(
        variable.source.name,
        {**guards._get_closure_vars(), "L": frame.output.local_scope, "G": frame.output.global_scope},
    )


def takes_only_tensors_and_their_sizes(module: fx.GraphModule) -> bool:
    """Dynamo also passes a graph the Python numbers that have varied, and has no guard on their values."""
    nodes = module.graph.find_nodes(op="placeholder")
    numbers = [
        node.meta["grapharg"].source for node in nodes if not isinstance(node.meta["example_value"], torch.Tensor)
    ]
    return all(isinstance(source, TensorPropertySource) for source in numbers)


def guards_of(code: Any) -> list[Any]:
    """One for each of its graphs. `check` takes the code's local variables by name."""
    return [entry.guard_manager for entry in _debug_get_cache_entry_list(code)]


def is_plain_checkpoint(node: fx.Node) -> bool:
    return node.target is torch.ops.higher_order.tag_activation_checkpoint and node.kwargs.keys() <= {"use_reentrant"}


def hint(size: Any) -> int:
    """Without the guard that `int` would add."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def last_user_frame(error: Exception) -> Any:
    stack = getattr(error, "real_stack", None)
    return stack[-1] if stack else None


def graph_break_of(module: fx.GraphModule) -> tuple[str, Any] | None:
    """Why this graph ends before its function does, and at which line."""
    reason = getattr(module, "compile_subgraph_reason", None)
    return (
        (reason.reason, reason.user_stack[-1] if reason.user_stack else None) if reason and reason.graph_break else None
    )


def came_from_torch_compile(compiled: Any) -> bool:
    return isinstance(compiled, torch._dynamo.OptimizedModule) or hasattr(compiled, "_torchdynamo_orig_callable")

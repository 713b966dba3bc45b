"""A region: a function that Dynamo captures for our backend, with graphs and a limit of its own."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from distfuse.capture.backend import INTERCEPTION, Backend, TracingBackend, describe_frame
from distfuse.capture.log import CompileLog
from distfuse.capture.optional_tensors import OptionalTensors
from distfuse.compile.errors import Unsupported
from distfuse.internals import dynamo_api
from distfuse.internals.dynamo_api import set_eval_frame
from distfuse.internals.torch_api import GLOBAL_HOOKS, is_transformed

MOST_GRAPHS = 32
_numbers = itertools.count()


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@contextlib.contextmanager
def intercepted(interceptor: Any) -> Iterator[None]:
    """A region tells it when it is `entering` and before anything runs `uncompiled`, and leaves it the `calling`.

    One that wants `any_sizes` gets graphs that are traced for those, and not yet planned.
    """
    before, INTERCEPTION.current = INTERCEPTION.current, interceptor
    try:
        yield
    finally:
        INTERCEPTION.current = before


class Region:
    """With `evaluates`, calls without gradients have graphs of their own, each for any sizes from the start.

    A model's evaluation seldom keeps its sizes, and must not make those of its training pass for varying.
    """

    one_graph = any_sizes = False
    most_graphs: int | None = None

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        log: CompileLog,
        backend: Backend | None = None,
        evaluates: bool = False,
    ) -> None:
        self.name, self.log, self._function = name, log, function
        traceable = isinstance(function, types.FunctionType) and not dynamo_api.dynamo_skips(function)

        def copy() -> Any:
            return _with_own_code(function) if traceable else types.MethodType(_with_own_code(_call), function)

        training = copy()
        self._functions = (copy() if evaluates else training), training  # By grad mode.
        self._backend = backend or Backend(log, name, replays=True)
        self._captures: Counter[types.CodeType] = Counter()
        self._optional: dict[types.CodeType, OptionalTensors] = defaultdict(OptionalTensors)
        self._starts_uncompiled = False
        events = dynamo_api.FrameEvents(self._convert, self._varying, self._backend.guard_failed, self._gave_up)
        self._callback = dynamo_api.frame_callback(self._backend, events, self.one_graph)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self._functions[torch.is_grad_enabled()]
        if interceptor := INTERCEPTION.current:
            if interceptor.any_sizes and not self.any_sizes:
                return self._for_any_sizes(*args, **kwargs)
            interceptor.entering(self, args, kwargs)
            if self._starts_uncompiled:
                interceptor.uncompiled()
        if any(GLOBAL_HOOKS):  # Dynamo has no guard on them.
            self._give_up("a hook for all modules is registered: remove it, or hook single modules")
            return function(*args, **kwargs)
        if is_transformed():  # Dynamo would give up on the function for good.
            self._give_up("it is called under torch.func: transform an uncompiled copy")
            return function(*args, **kwargs)
        before = set_eval_frame(self._callback)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(before)

    def passing_guard(self, args: Any, kwargs: Any, expected: Any = None) -> Any:
        """The guard of the graph that these arguments would run, if any. With `expected`, it tries no other."""
        function = self._functions[torch.is_grad_enabled()]
        if isinstance(function, types.MethodType):
            args, function = (function.__self__, *args), function.__func__
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        cells = zip(function.__code__.co_freevars, function.__closure__ or ())
        variables = {name: cell.cell_contents for name, cell in cells} | bound.arguments
        guards = (x for x in dynamo_api.guards_of(function.__code__) if expected is None or x is expected)
        return next((guard for guard in guards if guard.check(variables)), None)

    @functools.cached_property
    def _for_any_sizes(self) -> Region:
        own = self._backend
        backend = TracingBackend(self.log, self.name, own.owns_weights, excused=own.excused, fp8=own.fp8)
        return _RegionForAnySizes(self._function, self.name, self.log, backend)

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(getattr(self._functions[0], "__func__", self._functions[0]))

    def _convert(self, code: types.CodeType, convert: Callable[[], Any]) -> Any:
        """Dynamo has no graph for this call of the code. None runs it as it is."""
        own = any(code is function.__code__ for function in self._functions)
        if self.one_graph and not own:
            return None
        backend, converted = self._backend, None
        backend.why, backend.at_the_start, compiled = "", own, backend.graphs_received
        if self._captures[code] == (most := self.most_graphs or MOST_GRAPHS):
            reason = f"it already has {most} graphs: distfuse.explain says what differs between them"
            self._give_up(reason, f"{code.co_filename}:{code.co_firstlineno}")
        else:
            self._captures[code] += 1
            converted = convert()
        if own and backend.graphs_received == compiled:
            self._starts_uncompiled = True
            if INTERCEPTION.current:
                INTERCEPTION.current.uncompiled()
        return converted

    def _varying(self, code: types.CodeType, arguments: Mapping[str, Any]) -> list[str]:
        evaluating = code is self._functions[0].__code__ and code is not self._functions[1].__code__
        return self._optional[code].among(arguments, everything=evaluating or self.any_sizes)

    def _gave_up(self, code: types.CodeType, error: Exception) -> None:
        source = describe_frame(dynamo_api.last_user_frame(error)) or f"{code.co_filename}:{code.co_firstlineno}"
        reason = " ".join(str(error).strip().partition("\n  Hint")[0].partition("\n\n")[0].split())
        self._starts_uncompiled |= self._backend.at_the_start
        self._give_up(f"Dynamo could not capture it: {reason}", source, error)

    def _give_up(self, reason: str, source: str = "", cause: Exception | None = None) -> None:
        self.log.give_up(self.name, reason, source, cause)
        if INTERCEPTION.current:
            INTERCEPTION.current.uncompiled()


class _RegionForAnySizes(Region):
    """What it cannot take is left to the region that it belongs to."""

    one_graph = any_sizes = True

    def _give_up(self, reason: str, source: str = "", cause: Exception | None = None) -> None:
        raise Unsupported(reason + f" ({source})" * bool(source)) from cause


def _with_own_code(function: Any) -> Callable[..., Any]:
    """Dynamo keeps graphs on the code object, and remembers which sizes varied under the code's name."""
    code = function.__code__.replace(co_name=f"{function.__code__.co_name}_{next(_numbers)}")
    copy = types.FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy

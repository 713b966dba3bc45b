"""A region: a function that Dynamo captures for our backend, with graphs and a limit of its own."""

from __future__ import annotations

import itertools
import types
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from distfuse.capture.backend import Backend, Call, Excuse, describe_frame, no_excuse
from distfuse.capture.log import CompileLog
from distfuse.capture.optional_tensors import Newcomers
from distfuse.internals import dynamo_api
from distfuse.internals.dynamo_api import set_eval_frame
from distfuse.internals.torch_api import GLOBAL_HOOKS, is_transformed

MOST_GRAPHS = 32
_numbers = itertools.count()


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Region:
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        log: CompileLog,
        owns_weights: bool = False,
        excused: Excuse = no_excuse,
    ) -> None:
        self.name, self.log = name, log
        traceable = isinstance(function, types.FunctionType) and not dynamo_api.dynamo_skips(function)
        self._function = _with_own_code(function) if traceable else types.MethodType(_with_own_code(_call), function)
        self._backend = Backend(log, name, owns_weights, code=weakref.ref(self._function.__code__), excused=excused)
        self._captures: Counter[types.CodeType] = Counter()
        self._newcomers: dict[types.CodeType, Newcomers] = defaultdict(Newcomers)
        events = dynamo_api.FrameEvents(self._may_capture, self._varying, self._backend.guard_failed, self._gave_up)
        self._callback = dynamo_api.frame_callback(self._backend, events)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self._function
        if any(GLOBAL_HOOKS):  # Dynamo has no guard on them.
            self.log.give_up(self.name, "a hook for all modules is registered: remove it, or hook single modules")
            return function(*args, **kwargs)
        if is_transformed():  # Dynamo would give up on the function for good.
            self.log.give_up(self.name, "it is called under torch.func: transform an uncompiled copy")
            return function(*args, **kwargs)
        before = set_eval_frame(self._callback)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(before)

    def observed(self, *args: Any, **kwargs: Any) -> tuple[Any, Call | None]:
        """The result, and the call of a graph if that was all that the region did."""
        observer, calls = self._backend.observer, list[Call]()
        before, observer.calls = getattr(observer, "calls", None), calls
        try:
            return self(*args, **kwargs), calls[0] if len(calls) == 1 else None
        finally:
            observer.calls = before

    def _may_capture(self, code: types.CodeType) -> bool:
        self._backend.why = ""
        if self._captures[code] == MOST_GRAPHS:
            reason = f"it already has {MOST_GRAPHS} graphs: see why in distfuse.explain, and keep that the same"
            self.log.give_up(self.name, reason, f"{code.co_filename}:{code.co_firstlineno}")
            return False
        self._captures[code] += 1
        return True

    def _varying(self, code: types.CodeType, arguments: Mapping[str, Any]) -> list[str]:
        return self._newcomers[code].among(arguments)

    def _gave_up(self, code: types.CodeType, error: Exception) -> None:
        source = describe_frame(dynamo_api.last_user_frame(error)) or f"{code.co_filename}:{code.co_firstlineno}"
        reason = " ".join(str(error).strip().partition("\n  Hint")[0].partition("\n\n")[0].split())
        self.log.give_up(self.name, f"Dynamo could not capture it: {reason}", source, error)


def _with_own_code(function: Any) -> Callable[..., Any]:
    """Dynamo keeps graphs on the code object, and remembers which sizes varied under the code's name."""
    code = function.__code__.replace(co_name=f"{function.__code__.co_name}_{next(_numbers)}")
    copy = types.FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy

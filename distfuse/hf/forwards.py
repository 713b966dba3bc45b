"""What stands in the `forward` of a compiled module, and what Dynamo sees of it while it traces a whole step."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from distfuse.capture.budget.planner import current_planner
from distfuse.capture.heads import LazyHead
from distfuse.capture.step import change_that_blocks_would_miss, is_tracing_step
from distfuse.capture.step_graph import Declined, head, invoke
from distfuse.hf.blocks import CHECKPOINT, checkpoints_itself, collects_from_inside, is_checkpointing
from distfuse.hf.device_map import on_its_device
from distfuse.hf.kv_cache import WithoutCache, blank_place, is_cache, left_in
from distfuse.hf.patches import temporarily
from distfuse.internals.comptime_api import refuse
from distfuse.internals.torch_api import apply_function, is_transformed
from distfuse.mesh.layers import LOCAL_PARAMETERS

OWN_FORWARD, _WRAPPED_FORWARDS = "_distfuse_own_forward", "_distfuse_wrapped_forwards"
_CACHE = "<the key-value cache>"
_PASSED_ON = (Tensor, type(None), bool, int, float, str, tuple, list, dict)


class CompiledForward:
    """A copy of the module shares its graphs; a pickled one loads uncompiled."""

    remake: Callable[..., CompiledForward]  # For a module in this role, and its eager forward.
    enter: Callable[..., Any] | None = None  # For a model: it gets this object and the arguments, in place of `run`.

    def __init__(self, module: nn.Module, eager: Callable[..., Any], *parts: Any) -> None:
        self.module, self.eager, self.compiled, self._parts = module, eager, parts[0], parts
        # An input of the step's graph, which so learns whose forward it calls, and serves copies of the model too.
        self.token = torch.empty(0, device="cpu")
        vars(self.token)["owner"] = weakref.ref(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if is_tracing_step():
                return self.in_step(args, kwargs)
            return on_its_device(self.module, self.run_eagerly, args, kwargs)
        self.follow_its_class()
        return on_its_device(self.module, functools.partial(self.enter, self) if self.enter else self.run, args, kwargs)

    def follow_its_class(self) -> None:
        """The forward of the module's class may have been replaced."""
        if self.eager is not _call_own_forward and self.eager is not type(self.module).forward:
            vars(self).update(vars(self.remake(self.module, type(self.module).forward)))
            vars(self.token)["owner"] = weakref.ref(self)

    def by_name(self, args: Any, kwargs: Any) -> dict[str, Any]:
        if args and "_names" not in vars(self):
            self._names = list(self.__signature__.parameters)
        return dict(zip(self._names, args)) | kwargs if args else kwargs

    def run_eagerly(self, args: Any, kwargs: Any) -> Any:
        # Dynamo, which traces this, does not come by `follow_its_class`.
        forward = self.eager if self.eager is _call_own_forward else type(self.module).forward
        return forward(self.module, *args, **kwargs)

    in_step = run_eagerly

    def run(self, args: Any, kwargs: Any) -> Any:
        return self.compiled(self.module, *args, **kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps this, and binds the result to the module. On a copy of that, it must run the copy."""
        forwards = vars(self.module).setdefault(_WRAPPED_FORWARDS, [])
        forwards += [self] * (self not in forwards)
        number = forwards.index(self)

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(module, _WRAPPED_FORWARDS)[number](*args, **kwargs)

        own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = inspect.Signature([own, *self.__signature__.parameters.values()])
        return forward

    def __getattr__(self, name: str) -> Any:
        if name not in ("__self__", "__name__", "__qualname__", "__code__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return types.MethodType(self.eager, self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(vars(self.module).get(OWN_FORWARD) or self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledForward:
        twin = type(self)(copy.deepcopy(self.module, memo), self.eager, *self._parts)
        twin.remake, twin.enter = self.remake, self.enter
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.eager, self.module)


class HeadForward(CompiledForward):
    def in_step(self, args: Any, kwargs: Any) -> Any:
        module: Any = self.module
        hidden = (*args, *kwargs.values())[0]
        if hasattr(module, "tp_share"):
            return head(self.token, hidden, None, None, module.tp_share.extent)
        if isinstance(self.compiled, LazyHead) and hasattr(module, "cp_group"):
            return head(self.token, hidden, None, None, len(module.weight))
        if isinstance(self.compiled, LazyHead):
            return head(self.token, hidden, module.weight, module.bias, 0)
        logits = self.run_eagerly(args, kwargs)
        return head(self.token, logits, None, None, 0) if isinstance(logits, Tensor) else logits

    def lazy_logits(self, hidden: Tensor, scored: bool) -> Tensor:
        module: Any = self.module
        if hasattr(module, "tp_share"):
            return self.eager(module, hidden)
        return (
            self.compiled(module, hidden, scored=scored)
            if isinstance(self.compiled, LazyHead)
            else self.compiled.defer(hidden)
        )


class BlockForward(CompiledForward):
    def __init__(self, module: nn.Module, eager: Any, compiled: Any, cache: WithoutCache, one_of_several: bool) -> None:
        super().__init__(module, eager, compiled, cache, one_of_several)
        self.cache, self.one_of_several, self.checkpoints_itself = cache, one_of_several, checkpoints_itself(eager)

    def run(self, args: Any, kwargs: Any) -> Any:
        if (
            self.one_of_several
            and args
            and type(args[0]) is Tensor
            and args[0].requires_grad != torch.is_grad_enabled()
        ):
            args = (_as_in_later_blocks(args[0], self.module), *args[1:])
        if (planner := current_planner()) and args and isinstance(args[0], Tensor):
            with planner.in_block(self.module, args[0]):
                return self.compiled(self.module, *args, **kwargs)
        return self.compiled(self.module, *args, **kwargs)

    def in_step(self, args: Any, kwargs: Any) -> Any:
        if not args or not isinstance(args[0], Tensor):
            refuse("a block's first argument is no tensor")
        if change := change_that_blocks_would_miss():
            refuse(change)
        if collects_from_inside():
            refuse("attentions or router logits are collected from inside the blocks")
        recompute = self.checkpoints_itself and is_checkpointing(self.module)
        if recompute:
            function = getattr(self.module, CHECKPOINT)
            if function.func is not checkpoint or len(function.keywords) > ("use_reentrant" in function.keywords):
                refuse("its activation checkpointing offloads, or has options of its own")
        caches = [x for x in (*args, *kwargs.values()) if not isinstance(x, _PASSED_ON)]
        if not caches:
            return invoke(self.token, args, kwargs, recompute, False)[0]
        if not all([is_cache(x) for x in caches]):
            refuse("its blocks share an object that is neither a tensor nor a key-value cache")
        number = self.cache.place_for_step(self.module, caches[0])
        if number is None or recompute or len(caches) > 1:
            refuse("its key-value cache is filled already, or of a special kind")
        args = tuple([_CACHE if is_cache(x) else x for x in args])
        kwargs = {name: _CACHE if is_cache(x) else x for name, x in kwargs.items()}
        hidden, keys, values = invoke(self.token, args, kwargs, False, True)
        caches[0].update(keys, values, number)
        return hidden

    def call_in_step(self, args: Any, kwargs: Any, recompute: bool, cached: bool) -> Sequence[Any]:
        place = blank_place(self.cache.number(self.module)) if cached else None
        args, kwargs = _real((args, kwargs), place)
        # A step runs no hook of a block.
        local, stack = LOCAL_PARAMETERS.get(self.module), vars(self.module).get("cp_stack")
        flags = {"gradient_checkpointing": False} if self.checkpoints_itself and recompute else {}
        with local.lasting() if local else contextlib.nullcontext():
            if stack:
                stack.prove(self.module, args, kwargs)
            with temporarily(self.module, **flags):
                result = self.run(args, kwargs)
        if cached and not left_in(place):
            raise Declined(f"{type(self.module).__name__} leaves nothing in its key-value cache")
        return (result, *left_in(place)) if cached else (result,)


def _real(x: Any, cache: Any) -> Any:
    """FX has its own kinds of lists and dictionaries, which would cost the block a graph."""
    if isinstance(x, dict):
        return {name: _real(part, cache) for name, part in x.items()}
    if isinstance(x, list) or type(x) is tuple:
        return (tuple if type(x) is tuple else list)(_real(part, cache) for part in x)
    return cache if type(x) is str and x == _CACHE else x


def _call_own_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """For a module whose `forward` was replaced on the instance, as accelerate's hooks do."""
    return getattr(module, OWN_FORWARD)(*args, **kwargs)


def take_forward(module: nn.Module) -> Callable[..., Any]:
    """What runs the module's forward once that has been replaced, given the module."""
    if "forward" not in vars(module):
        return type(module).forward
    vars(module)[OWN_FORWARD] = module.forward
    return _call_own_forward


def restore_forward(module: nn.Module) -> None:
    forward = vars(module).get("forward")
    if isinstance(forward, CompiledForward) or getattr(forward, "func", None) is _call_own_forward:  # Or unpickled.
        del vars(module)["forward"]
        if OWN_FORWARD in vars(module):
            vars(module)["forward"] = vars(module).pop(OWN_FORWARD)


def _as_in_later_blocks(hidden: Tensor, block: nn.Module) -> Tensor:
    """Ask for a gradient that nobody reads: one more product in backward is cheaper than a graph for one block."""
    if hidden.requires_grad:  # Without gradients, from the hook of `enable_input_require_grads`.
        return hidden.detach()
    if is_transformed() or not hidden.is_floating_point() or not _trains(block):
        return hidden
    return apply_function(_Unread, hidden, torch.empty(0, requires_grad=True))


def _trains(module: nn.Module) -> bool:
    """`parameters()` takes several times as long, to make names."""
    own = any(parameter is not None and parameter.requires_grad for parameter in module._parameters.values())
    return own or any(part is not None and _trains(part) for part in module._modules.values())


class _Unread(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, hidden: Tensor, _anchor: Tensor) -> Tensor:
        return hidden.detach()

    @staticmethod
    def backward(_ctx: Any, _grad: Tensor) -> tuple[None, None]:
        return None, None
